"""A table that lives on the device, or in equal shares on several, and trains in compiled loops."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxclf._core.sharding import place_rows
from jaxclf._core.tiling import aligned_empty, dense, pad_rows
from jaxclf.basis import _network as network
from jaxclf.basis._batches import Batches, cost_and_gradient, total_loss
from jaxclf.basis._descent import SOLVERS, State, searches_lines, step
from jaxclf.basis._driver.data import Data, map_row_tiles, working_dtype
from jaxclf.basis._driver.scaling import Scaling, refusing_overflow
from jaxclf.basis._driver.table import Table, for_each_start
from jaxclf.basis._params import Params

# The length of the schedule that one compiled call receives.
MOST_STEPS_A_CALL = 256


class DenseTable(Table):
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
        for rows, target in zip(self._rows, X, strict=True):
            used = slice(self.n_batches)  # no step reads the spare ones
            _copy_scaled(data, scaling, rows[used].ravel(), target[used].reshape(-1, X.shape[-1]))
        self._batches = place_rows(Batches(X, self._y, self._weights), mesh)

    def advance(
        self, solver: str, state: State, order: np.ndarray, step_sizes: np.ndarray, l2: float
    ) -> tuple[State, np.ndarray]:
        count = len(order)
        order = pad_rows(order.astype(np.int32), MOST_STEPS_A_CALL)
        step_sizes = pad_rows(step_sizes.astype(self.dtype), MOST_STEPS_A_CALL)
        state, costs = _advance(
            solver, state, self._batches, order, step_sizes, np.int32(count), self.dtype.type(l2)
        )
        return state, np.asarray(costs).T[:count]

    def probe(self, solver: str, state: State, l2: float, n_batches: int) -> np.ndarray:
        if solver == "lbfgs" or n_batches > MOST_STEPS_A_CALL:
            return super().probe(solver, state, l2, n_batches)
        # Steps of size 0 give the costs, and save compiling a second program.
        return self.advance(solver, state, np.arange(n_batches), np.zeros(n_batches), l2)[1].mean(0)

    def mean_cost(self, params: Params, l2: float, n_batches: int) -> np.ndarray:
        costs = _mean_cost(params, self._batches, np.int32(n_batches), self.dtype.type(l2))
        return np.asarray(costs)


def _copy_scaled(data: Data, scaling: Scaling, rows: np.ndarray, target: np.ndarray) -> None:
    """Write the scaled ``rows`` into ``target``, and zeros for -1."""
    dtype = np.promote_types(working_dtype(data.X), target.dtype)
    with np.errstate(over="ignore"):
        centre, factor = (part.astype(dtype) for part in scaling)
    if (centre != scaling.centre).any() or np.isinf(factor).any():
        dtype, (centre, factor) = np.dtype(np.float64), scaling

    def copy_tile(part: slice) -> None:
        chosen, out = rows[part], target[part]
        tile = dense(data.X[np.where(chosen < 0, data.rows[0], chosen)]).astype(dtype, copy=False)
        with refusing_overflow():
            tile -= centre
            np.multiply(tile, factor, out=out, casting="same_kind")
        out[chosen < 0] = 0

    map_row_tiles(copy_tile, data.X, len(rows))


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

    return for_each_start(descend, state)


@jax.jit
def _mean_cost(params: Params, batches: Batches, count: Array, l2: Array) -> Array:
    def add_batch(index: Array, total: Array) -> Array:
        return total + jax.vmap(total_loss, (0, None, None))(params, batches, index)

    total = lax.fori_loop(jnp.int32(0), count, add_batch, jnp.zeros(len(params.V), l2.dtype))
    return total / count.astype(l2.dtype) + jax.vmap(network.penalty, (0, None))(params, l2)
