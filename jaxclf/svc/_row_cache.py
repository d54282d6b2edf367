"""A cache of kernel rows, for kernels that cost more to compute than to read.

It changes as it is used, so it cannot be traced: its working sets are stepped from Python.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxclf._tuning import svc as tuning
from jaxclf.svc._host_matrix import weighted_rows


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

    def block(self, rows: Any, columns: Any) -> Any:
        return self._block(rows, columns).astype(self._store.dtype, copy=False)

    def matvec(self, rows: Any, delta: Any, tile: tuple[int, int]) -> Any:
        rows, delta = np.asarray(rows), np.asarray(delta)
        changed = np.flatnonzero(delta)
        # Cached rows go first, so that none is evicted before its turn.
        changed = changed[np.argsort(self._slot_of[rows[changed]] < 0, kind="stable")]
        capacity, n_rows = self._store.shape
        total = np.zeros(n_rows, self._store.dtype)
        for start in range(0, len(changed), capacity):
            part = changed[start : start + capacity]
            total += weighted_rows(self._store, self._slots(rows[part]), delta[part])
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
