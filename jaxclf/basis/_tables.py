"""Scaled rows in batches, ready to train on. Dense and sparse tables feed the same step.

States and parameters here have a leading axis of starts. Weights are scaled so that a batch's
cost estimates the mean cost, which keeps its size apart from the number of rows.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from scipy import sparse

from jaxclf._sharding import place_rows
from jaxclf._tiling import aligned_empty, bucket, pad_rows
from jaxclf._tuning import basis as tuning
from jaxclf.basis import _network as network
from jaxclf.basis._batches import Batches, cost_and_gradient, deal, total_loss
from jaxclf.basis._data import Data
from jaxclf.basis._descent import SOLVERS, State, primed, searches_lines, step
from jaxclf.basis._params import Params
from jaxclf.basis._scaling import Scaling, copy_scaled


class Table:
    """What both kinds share: which row goes where, with which label and weight."""

    def __init__(self, data: Data, batch_size: int, n_classes: int, dtype: Any, n_shards: int = 1):
        padded = bucket(len(data.rows), tuning.SMALLEST_TILE)
        size = min(batch_size, padded)
        self.n_batches = -(-len(data.rows) // size)
        self.dtype = np.dtype(dtype)
        self.batch_size = size
        dealt = deal(data.rows, self.n_batches, size, n_shards, fill=-1)
        spare_batches = -(-padded // size) - self.n_batches
        self._rows = np.pad(dealt, [(0, 0), (0, spare_batches), (0, 0)], constant_values=-1)
        codes = data.codes[self._rows].astype(np.int32)
        self._y = 2 * codes - 1 if n_classes == 2 else codes
        shares = data.weights[self._rows] / data.total_weight * self.n_batches
        self._weights = np.where(self._rows < 0, 0, shares).astype(dtype)

    def step_work(self, params: Params) -> int:
        """Roughly the multiply-adds of one step."""
        return self.batch_size * (params.V.size + params.w.size)

    def start(self, solver: str, params: Params, l2: float) -> State:
        return _start(solver, params, None, self.dtype.type(l2))

    def advance(
        self, solver: str, state: State, order: np.ndarray, step_sizes: np.ndarray, l2: float
    ) -> tuple[State, np.ndarray]:
        """Take a step on each batch in ``order``; costs have a row for each step."""
        raise NotImplementedError

    def mean_cost(self, params: Params, l2: float, n_batches: int) -> np.ndarray:
        """The mean cost of each start, estimated on the first ``n_batches`` batches."""
        raise NotImplementedError


class DenseTable(Table):
    """Lives on the device, or in equal shares on several."""

    def __init__(
        self,
        data: Data,
        scaling: Scaling,
        batch_size: int,
        n_classes: int,
        dtype: Any,
        mesh: Mesh | None,
    ):
        super().__init__(data, batch_size, n_classes, dtype, 1 if mesh is None else mesh.size)
        X = aligned_empty((*self._rows.shape, data.X.shape[1]), self.dtype)
        X[:, self.n_batches :] = 0
        for rows, target in zip(self._rows, X, strict=True):
            used = slice(self.n_batches)
            copy_scaled(data, scaling, rows[used].ravel(), target[used].reshape(-1, X.shape[-1]))
        self._batches = place_rows(Batches(X, self._y, self._weights), mesh)

    def start(self, solver: str, params: Params, l2: float) -> State:
        # Only a line search reads the rows, so other solvers compile once for all their sizes.
        batches = self._batches if solver == "lbfgs" else None
        return _start(solver, params, batches, self.dtype.type(l2))

    def advance(
        self, solver: str, state: State, order: np.ndarray, step_sizes: np.ndarray, l2: float
    ) -> tuple[State, np.ndarray]:
        count = len(order)
        order = pad_rows(order.astype(np.int32), tuning.MOST_STEPS_A_CALL)
        step_sizes = pad_rows(step_sizes.astype(self.dtype), tuning.MOST_STEPS_A_CALL)
        state, costs = _advance(
            solver, state, self._batches, order, step_sizes, np.int32(count), self.dtype.type(l2)
        )
        return state, np.asarray(costs).T[:count]

    def mean_cost(self, params: Params, l2: float, n_batches: int) -> np.ndarray:
        costs = _mean_cost(params, self._batches, np.int32(n_batches), self.dtype.type(l2))
        return np.asarray(costs)


class SparseTable(Table):
    """Stays on the host, where SciPy forms V Xᵀ and D X for each step."""

    def __init__(self, data: Data, scaling: Scaling, batch_size: int, n_classes: int, dtype: Any):
        super().__init__(data, batch_size, n_classes, dtype)
        X = (sparse.csr_array(data.X) @ sparse.diags_array(scaling.factor)).astype(dtype)
        self._X = [X[rows] for rows in self._rows[0, : self.n_batches]]
        self._shift = (scaling.centre * scaling.factor).astype(dtype)

    def advance(
        self, solver: str, state: State, order: np.ndarray, step_sizes: np.ndarray, l2: float
    ) -> tuple[State, np.ndarray]:
        dV = aligned_empty(state.params.V.shape, self.dtype)
        costs = []
        for index, step_size in zip(order, step_sizes.astype(self.dtype), strict=True):
            value, slope = self._backpropagate(state.params, index)
            _multiply_rows(self._X[index].T, np.asarray(slope.V), dV)
            if self._shift.any():
                dV -= np.asarray(slope.c)[..., None] * self._shift
            slope = dataclasses.replace(slope, V=jax.device_put(dV))
            state, value = _update(solver, state, value, slope, step_size, self.dtype.type(l2))
            costs.append(np.array(value))
            jax.block_until_ready(state)  # before dV is overwritten
        return state, np.array(costs)

    def mean_cost(self, params: Params, l2: float, n_batches: int) -> np.ndarray:
        losses = [self._backpropagate(params, index)[0] for index in range(n_batches)]
        return np.mean(losses, axis=0) + np.asarray(_penalty(params, self.dtype.type(l2)))

    def _backpropagate(self, params: Params, index: int) -> tuple[Array, Params]:
        V = np.asarray(params.V)
        projected = np.empty((*V.shape[:2], self.batch_size), self.dtype)
        _multiply_rows(self._X[index], V, projected)
        if self._shift.any():
            projected -= (V @ self._shift)[..., None]
        return _backpropagate(params, projected, self._y[0, index], self._weights[0, index])


def _multiply_rows(matrix: Any, vectors: np.ndarray, out: np.ndarray) -> None:
    """Write ``matrix @ vector`` into ``out`` for each start's and unit's vector."""
    for units, products in zip(vectors, out, strict=True):
        if len(units) * max(matrix.shape) <= tuning.LARGEST_TRANSPOSED:
            products[:] = (matrix @ units.T).T
        else:
            for unit, vector in enumerate(units):
                products[unit] = matrix @ vector


def _for_each_start(function: Callable[[Any], Any], tree: Any) -> Any:
    if len(jax.tree.leaves(tree)[0]) > 1:
        return jax.vmap(function)(tree)
    # A vmap over one start costs a copy of V in every step, and a slower line search.
    return jax.tree.map(lambda leaf: leaf[None], function(jax.tree.map(lambda leaf: leaf[0], tree)))


@functools.partial(jax.jit, static_argnames="solver")
def _start(solver: str, params: Params, batches: Any, l2: Array) -> State:
    def start(params: Params) -> State:
        state = State(params, SOLVERS[solver].init(params))
        if not searches_lines(state.opt_state):
            return state
        return primed(state, lambda params: cost_and_gradient(params, batches, 0, l2))

    return _for_each_start(start, params)


@functools.partial(jax.jit, static_argnames="solver")
def _advance(
    solver: str,
    state: State,
    batches: Batches,
    order: Array,
    step_sizes: Array,
    count: Array,
    l2: Array,
) -> tuple[State, Array]:
    def one_step(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, costs = carry
        objective = functools.partial(cost_and_gradient, batches=batches, index=order[i], l2=l2)
        reuse = searches_lines(state.opt_state)
        state, value = step(SOLVERS[solver], state, objective, step_sizes[i], reuse)
        return state, lax.dynamic_update_index_in_dim(costs, value, i, 0)

    def descend(state: State) -> tuple[State, Array]:
        return lax.fori_loop(jnp.int32(0), count, one_step, (state, jnp.zeros_like(step_sizes)))

    return _for_each_start(descend, state)


@jax.jit
def _mean_cost(params: Params, batches: Batches, count: Array, l2: Array) -> Array:
    def add_batch(index: Array, total: Array) -> Array:
        return total + jax.vmap(total_loss, (0, None, None))(params, batches, index)

    total = lax.fori_loop(jnp.int32(0), count, add_batch, jnp.zeros(len(params.V), l2.dtype))
    return total / count.astype(l2.dtype) + _penalty(params, l2)


@functools.partial(jax.jit, static_argnames="solver", donate_argnames="state")
def _update(
    solver: str, state: State, value: Array, slope: Params, step_size: Array, l2: Array
) -> tuple[State, Array]:
    def update(state: State, value: Array, slope: Params) -> tuple[State, Array]:
        objective = functools.partial(network.penalised, l2=l2, value=value, slope=slope)
        return step(SOLVERS[solver], state, objective, step_size)

    return jax.vmap(update)(state, value, slope)


_backpropagate = jax.jit(jax.vmap(network.backpropagate, (0, 0, None, None)))
_penalty = jax.jit(jax.vmap(network.penalty, (0, None)))
