"""Scaled rows in batches, ready to train on. Dense and sparse tables feed the same step.

States and parameters here have a leading axis of starts. Weights are scaled so that a batch's
cost estimates the mean cost, which keeps its size apart from the number of rows.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxclf._core.tiling import bucket
from jaxclf.basis._batches import SMALLEST_TILE, Batches, cost_and_gradient, deal
from jaxclf.basis._descent import SOLVERS, State, primed, searches_lines
from jaxclf.basis._driver.data import Data
from jaxclf.basis._params import Params


class Table(abc.ABC):
    """What both kinds share: which row goes where, with which label and weight."""

    _batches: Batches | None = None
    """The rows, if they are on the device."""

    def __init__(self, data: Data, batch_size: int, n_classes: int, dtype: Any, n_shards: int = 1):
        padded = bucket(max(len(data.rows), data.capacity), SMALLEST_TILE)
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
        if solver == "lbfgs":
            return _start(solver, params, self._batches, self.dtype.type(l2))
        # The other optimizers start from zeros, which need no compiled code.
        shapes = _start.eval_shape(solver, params, None, None).opt_state
        return State(params, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes))

    def probe(self, solver: str, state: State, l2: float, n_batches: int) -> np.ndarray:
        """`mean_cost` of the parameters in ``state``, for a table that is also trained on."""
        return self.mean_cost(state.params, l2, n_batches)

    @abc.abstractmethod
    def advance(
        self, solver: str, state: State, order: np.ndarray, step_sizes: np.ndarray, l2: float
    ) -> tuple[State, np.ndarray]:
        """Take a step on each batch in ``order``; costs have a row for each step."""

    @abc.abstractmethod
    def mean_cost(self, params: Params, l2: float, n_batches: int) -> np.ndarray:
        """The mean cost of each start, estimated on the first ``n_batches`` batches."""


def for_each_start(function: Callable[[Any], Any], tree: Any) -> Any:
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
        state = primed(state, lambda params: cost_and_gradient(params, batches, 0, l2))
        # optax starts with weak types and a step does not keep them, so it would compile twice.
        return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), state)

    return for_each_start(start, params)
