"""A cache of kernel rows, for kernels that cost more to compute than to read.

It changes as it is used, so it cannot be traced: its working sets are stepped from Python.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxclf._tuning import svc as tuning
from jaxclf.svc import _working_set
from jaxclf.svc._operators import Operator, Stored
from jaxclf.svc._optimality import is_free
from jaxclf.svc._qp import Problem
from jaxclf.svc._working_set import Advance, State


class RowCache:
    """An operator that keeps the rows of K that were used most recently."""

    def __init__(
        self,
        block: Callable[[Any, Any], Any],
        whole_rows: Callable[[np.ndarray], Any],
        n_rows: int,
        cache_bytes: float,
        dtype: np.dtype,
    ):
        self._block, self._whole_rows = block, whole_rows
        capacity = int(min(max(cache_bytes // (n_rows * dtype.itemsize), 1), n_rows))
        self._store = np.empty((capacity, n_rows), dtype)  # takes memory only as it is filled
        self._slot_of = np.full(n_rows + 1, -1)  # the last entry is the owner of empty slots
        self._owner = np.full(capacity, n_rows)
        self._last_used = np.zeros(capacity, np.int64)
        self._clock = 0

    def take(self, rows: Any) -> Stored:
        return Stored(self.block(rows, rows))

    def block(self, rows: Any, columns: Any) -> Any:
        return self._block(rows, columns).astype(self._store.dtype)

    def matvec(self, rows: Any, delta: Any, tile: tuple[int, int]) -> Any:
        rows, delta = np.asarray(rows), np.asarray(delta)
        changed = np.flatnonzero(delta)
        # Cached rows go first, so that none is evicted before its turn.
        changed = changed[np.argsort(self._slot_of[rows[changed]] < 0, kind="stable")]
        capacity, n_rows = self._store.shape
        total = np.zeros(n_rows, self._store.dtype)
        for start in range(0, len(changed), capacity):
            part = changed[start : start + capacity]
            # A sparse vector times the store reads just these rows, and copies none.
            layout = (delta[part], self._slots(rows[part]), [0, len(part)])
            total += (sparse.csr_array(layout, shape=(1, capacity)) @ self._store)[0]
        return total

    def _slots(self, rows: np.ndarray) -> np.ndarray:
        self._clock += 1
        held = self._slot_of[rows] >= 0
        self._last_used[self._slot_of[rows[held]]] = self._clock
        missing = rows[~held]
        slots = np.argsort(self._last_used, kind="stable")[: len(missing)]
        self._slot_of[self._owner[slots]] = -1
        self._owner[slots], self._slot_of[missing] = missing, slots
        self._last_used[slots] = self._clock
        size = tuning.rows_per_fill(self._store.shape[1])
        for start in range(0, len(missing), size):
            chunk = slice(start, start + size)
            self._store[slots[chunk]] = self._whole_rows(missing[chunk])
        return self._slot_of[rows]


def stepped(operators: Sequence[Operator], easy: bool) -> Advance:
    """A solver that takes one step of each unfinished problem in every call."""

    def advance(problems: Problem, states: State, most_sets: int) -> State:
        results = []
        for p, operator in enumerate(operators):
            problem, state = jax.tree.map(lambda leaf, p=p: leaf[p], (problems, states))
            if _working_set.unfinished(problem, state):
                n_free = np.count_nonzero(is_free(state.x, problem.lower, problem.upper))
                plan = tuning.stepped_plan(len(state.x), int(n_free), easy)
                state = jax.device_get(_working_set.step(operator, problem, state, plan))
            results.append(state)
        return jax.tree.map(lambda *leaves: np.stack(leaves), *results)

    return advance
