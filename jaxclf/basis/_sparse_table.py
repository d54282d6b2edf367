"""A table that stays on the host, where SciPy forms X Vᵀ and Xᵀ D for each step.

SciPy wants each feature's weights side by side. So steps are taken on Vᵀ, which the optimizers
cannot tell from V.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy import sparse

from jaxclf._core.tiling import aligned_empty
from jaxclf.basis import _network as network
from jaxclf.basis._data import Data
from jaxclf.basis._descent import SOLVERS, State, step
from jaxclf.basis._params import Params
from jaxclf.basis._scaling import Scaling, refusing_overflow
from jaxclf.basis._table import Table


class SparseTable(Table):
    def __init__(self, data: Data, scaling: Scaling, batch_size: int, n_classes: int, dtype: Any):
        super().__init__(data, batch_size, n_classes, dtype)
        dealt = self._rows[0, : self.n_batches]
        self._X = [self._scaled(data.X[rows[rows >= 0]], scaling.factor) for rows in dealt]
        self._shift = (scaling.centre * scaling.factor).astype(dtype)
        self._slope: np.ndarray | None = None

    def swap_layout(self, state: State) -> State:
        return _transposed(state)

    def advance(
        self, solver: str, state: State, order: np.ndarray, step_sizes: np.ndarray, l2: float
    ) -> tuple[State, np.ndarray]:
        costs = []
        for index, step_size in zip(order, step_sizes.astype(self.dtype), strict=True):
            value, slope = self._backpropagate(state.params, index)
            slope = dataclasses.replace(slope, V=self._slope_of_directions(slope, index))
            # Were the update to give the penalty too, XLA would copy V for it.
            costs.append(np.add(value, _penalty(state.params, self.dtype.type(l2))))
            state = _update(solver, state, value, slope, step_size, self.dtype.type(l2))
            jax.block_until_ready(state)  # before the slope is overwritten
        return state, np.array(costs)

    def mean_cost(self, params: Params, l2: float, n_batches: int) -> np.ndarray:
        params = _transposed(params)
        params = dataclasses.replace(params, V=np.ascontiguousarray(params.V))
        losses = [self._backpropagate(params, index)[0] for index in range(n_batches)]
        return np.mean(losses, axis=0) + np.asarray(_penalty(params, self.dtype.type(l2)))

    def _scaled(self, rows: Any, factor: np.ndarray) -> sparse.csr_array:
        """A whole batch: the scaled ``rows``, then empty ones."""
        with refusing_overflow():
            values = (rows.data * factor[rows.indices]).astype(self.dtype)
        batch = sparse.csr_array((values, rows.indices, rows.indptr), rows.shape)
        batch.resize(self.batch_size, len(factor))
        return batch

    def _backpropagate(self, params: Params, index: int) -> tuple[Array, Params]:
        directions = np.asarray(params.V)
        projected = np.stack([(self._X[index] @ start).T for start in directions])
        if self._shift.any():
            projected -= (self._shift @ directions)[..., None]
        rest = dataclasses.replace(params, V=None)
        return _backpropagate(rest, projected, self._y[0, index], self._weights[0, index])

    def _slope_of_directions(self, slope: Params, index: int) -> np.ndarray:
        """∂Vᵀ, from the D that ``slope`` holds in its place."""
        D = np.asarray(slope.V)
        if self._slope is None:  # kept, since fresh pages cost as much as the product
            self._slope = aligned_empty((len(D), len(self._shift), D.shape[1]), self.dtype)
        for start, out in zip(D, self._slope, strict=True):
            out[:] = self._X[index].T @ start.T
        if self._shift.any():
            self._slope -= self._shift[:, None] * np.asarray(slope.c)[:, None]
        return self._slope


def _transposed(tree: Any) -> Any:
    """``tree`` with a transposed view of V in each of its `Params`, such as Adam's moments."""

    def transpose(node: Any) -> Any:
        if not isinstance(node, Params):
            return node
        return dataclasses.replace(node, V=np.asarray(node.V).swapaxes(1, 2))

    return jax.tree.map(transpose, tree, is_leaf=lambda node: isinstance(node, Params))


@functools.partial(jax.jit, static_argnames="solver", donate_argnames="state")
def _update(
    solver: str, state: State, value: Array, slope: Params, step_size: Array, l2: Array
) -> State:
    def update(state: State, value: Array, slope: Params) -> State:
        objective = functools.partial(network.penalised, l2=l2, value=value, slope=slope)
        return step(SOLVERS[solver], state, objective, step_size)[0]

    return jax.vmap(update)(state, value, slope)


_backpropagate = jax.jit(jax.vmap(network.backpropagate, (0, 0, None, None)))
_penalty = jax.jit(jax.vmap(network.penalty, (0, None)))
