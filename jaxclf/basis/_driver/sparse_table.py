"""A table that stays on the host, where SciPy forms X Vᵀ and Xᵀ D for each step.

A step reads and updates only the columns that its batch uses, in V and in Adam's moments. They are
stored by column for that, and steps are taken on Vᵀ, which the optimizers cannot tell from V.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from scipy import sparse

from jaxclf._core.tiling import aligned_empty, bucket, pad_rows
from jaxclf.basis import _network as network
from jaxclf.basis._descent import SOLVERS, State, step
from jaxclf.basis._driver.columns import in_use, selected
from jaxclf.basis._driver.data import Data
from jaxclf.basis._driver.scaling import Scaling, refusing_overflow
from jaxclf.basis._driver.table import Table
from jaxclf.basis._params import Params

# Up to here, more columns cost a step less than compiling for fewer would.
FEWEST_COLUMNS = 512


class _Batch(NamedTuple):
    X: sparse.csr_array
    """The scaled rows in ``columns``, padded to the shape that all batches have."""
    columns: np.ndarray


class SparseTable(Table):
    def __init__(self, data: Data, scaling: Scaling, batch_size: int, n_classes: int, dtype: Any):
        super().__init__(data, batch_size, n_classes, dtype)
        self._X = []
        for rows in self._rows[0, : self.n_batches]:
            X = _scaled(data.X[rows[rows >= 0]], scaling, dtype)
            columns = in_use(X)
            self._X.append(_Batch(selected(X, columns), columns))
        self._width = bucket(max(len(batch.columns) for batch in self._X), FEWEST_COLUMNS)
        for batch in self._X:
            batch.X.resize(self.batch_size, self._width)
        # A column's batches share its penalty for the epoch.
        visits = np.bincount(np.concatenate([batch.columns for batch in self._X]))
        self._emphasis = (self.n_batches / np.maximum(visits, 1)).astype(dtype)

    def step_work(self, params: Params) -> int:
        return self.batch_size * (params.c.size * self._width + params.w.size)

    def advance(
        self, solver: str, state: State, order: np.ndarray, step_sizes: np.ndarray, l2: float
    ) -> tuple[State, np.ndarray]:
        state, costs = _map_directions(_by_column, state), []
        for index, step_size in zip(order, step_sizes.astype(self.dtype), strict=True):
            X, columns = self._X[index]
            part = _map_directions(functools.partial(self._gather, columns), state)
            value, slope, D = self._backpropagate(part.params, index)
            slope = dataclasses.replace(slope, V=_stacked([X.T @ start for start in np.asarray(D)]))
            emphasis = pad_rows(self._emphasis[columns], self._width)[:, None]
            part, cost = _update(
                solver, part, value, slope, step_size, self.dtype.type(l2), emphasis
            )
            state = _map_directions(functools.partial(_scatter, columns), part, state)
            costs.append(cost)
        return state, np.array(costs)

    def mean_cost(self, params: Params, l2: float, n_batches: int) -> np.ndarray:
        params, losses = _map_directions(_by_column, params), []
        for index, batch in enumerate(self._X[:n_batches]):
            part = _map_directions(functools.partial(self._gather, batch.columns), params)
            losses.append(self._backpropagate(part, index)[0])
        with np.errstate(over="ignore", invalid="ignore"):  # the caller reports a divergence
            penalties = [
                network.penalty(jax.tree.map(lambda leaf, i=i: leaf[i], params), l2) if l2 else 0
                for i in range(len(params.c))
            ]
        return np.mean(losses, axis=0) + np.array(penalties, self.dtype)

    def _gather(self, columns: np.ndarray, V: np.ndarray) -> np.ndarray:
        part = aligned_empty((len(V), self._width, V.shape[1]), V.dtype)
        for start, out in zip(V, part, strict=True):
            np.take(start.T, columns, axis=0, out=out[: len(columns)], mode="clip")
        part[:, len(columns) :] = 0
        return part

    def _backpropagate(self, part: Params, index: int) -> tuple[Array, Params, Array]:
        projected = _stacked([self._X[index].X @ start for start in part.V])
        rest = dataclasses.replace(part, V=None)
        return _backpropagate(rest, projected, self._y[0, index], self._weights[0, index])


def _scaled(X: sparse.csr_array, scaling: Scaling, dtype: Any) -> sparse.csr_array:
    centre, factor = scaling
    if len(full := np.flatnonzero(centre)):
        ends = len(full) * np.arange(X.shape[0] + 1)
        shift = np.tile(centre[full], X.shape[0]), np.tile(full, X.shape[0]), ends
        X = X - sparse.csr_array(shift, X.shape)
    with refusing_overflow():
        values = (X.data * factor[X.indices]).astype(dtype)
    return sparse.csr_array((values, X.indices, X.indptr), X.shape)


def _map_directions(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """``tree`` with ``function`` applied to V in each of its `Params`, such as Adam's moments."""

    def on_node(*nodes: Any) -> Any:
        if not isinstance(nodes[0], Params):
            return nodes[0]
        return dataclasses.replace(nodes[0], V=function(*(node.V for node in nodes)))

    return jax.tree.map(on_node, tree, *others, is_leaf=lambda node: isinstance(node, Params))


def _by_column(V: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(V.swapaxes(1, 2)).swapaxes(1, 2)


def _scatter(columns: np.ndarray, part: Array, V: np.ndarray) -> np.ndarray:
    for start, values in zip(V, np.asarray(part), strict=True):
        start.T[columns] = values[: len(columns)]
    return V


def _stacked(starts: list[np.ndarray]) -> np.ndarray:
    return starts[0][None] if len(starts) == 1 else np.stack(starts)


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, 0, None, None))
def _backpropagate(
    params: Params, projected: Array, y: Array, weights: Array
) -> tuple[Array, Params, Array]:
    value, slope, D = network.backpropagate(params, None, y, weights, projected.T)
    return value, slope, D.T


@functools.partial(jax.jit, static_argnames="solver")
def _update(
    solver: str, state: State, value: Array, slope: Params, size: Array, l2: Array, emphasis: Array
) -> tuple[State, Array]:
    def update(state: State, value: Array, slope: Params) -> tuple[State, Array]:
        def objective(params: Params) -> tuple[Array, Params]:
            return network.penalised(params, l2, value, slope, emphasis)

        return step(SOLVERS[solver], state, objective, size)

    return jax.vmap(update)(state, value, slope)
