"""The source for kernels that only the host can compute."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxclf._tuning import svc as tuning
from jaxclf._types import Rows
from jaxclf.kernels import Kernel, Linear
from jaxclf.svc._host_kernels import (
    AnyKernel,
    Entries,
    kernel_values,
    products,
    sparse_norms,
    tiles,
)
from jaxclf.svc._operators import Stored
from jaxclf.svc._row_cache import RowCache, stepped
from jaxclf.svc._source import Limits, Scales, scales_of
from jaxclf.svc._working_set import Advance


class HostSource:
    """Feeds the same solver, through a row cache."""

    fits_float32, masks_rows, row_width, workers = True, False, 1, 1

    def __init__(self, X: Rows, kernel: AnyKernel, limits: Limits):
        self._limits = limits
        self.n_rows = n_rows = X.shape[0]
        self._entries: Entries
        if isinstance(kernel, str) or 8 * n_rows**2 <= limits.cache_bytes:
            K = _symmetric(X) if isinstance(kernel, str) else _whole_matrix(kernel, X)
            self._entries = functools.partial(_look_up, K)
            self.workers = tuning.workers(n_rows)  # no caller's function runs on the threads
            parts: Iterable[np.ndarray] = [K]
        else:
            self._entries = lambda rows, columns: kernel_values(kernel, X[rows], X[columns])
            parts = (kernel_values(kernel, X[tile], X) for tile in tiles(np.arange(n_rows), n_rows))
        if isinstance(kernel, Kernel):
            self.scales = scales_of(kernel, sparse_norms(X, kernel), n_rows)
        else:
            largest = [np.maximum(1.0 * part.max(1), -1.0 * part.min(1)) for part in parts]
            sizes = np.concatenate(largest, dtype=np.float64)
            self.scales = Scales(sizes, sizes, np.median(sizes))

    def solver(self, rows: np.ndarray, dtype: np.dtype, easy: bool) -> Advance:
        share = self._limits.cache_bytes / len(rows)

        def cache(own: np.ndarray) -> RowCache:
            def block(rows: Any, columns: Any) -> np.ndarray:
                return self._entries(own[np.asarray(rows)], own[np.asarray(columns)])

            return RowCache(
                block, lambda rows: self._entries(own[rows], own), len(own), share, dtype
            )

        return stepped([cache(own) for own in rows], easy)

    def products(self, rows: np.ndarray, wanted: np.ndarray, beta: np.ndarray) -> np.ndarray:
        return products(self._entries, rows, wanted, beta)


class SparseLinearSource:
    """The linear kernel on wide sparse rows, which goes through w and needs no kernel rows."""

    fits_float32, masks_rows, row_width, workers = True, False, 1, 1

    def __init__(self, X: Rows):
        self._X = sparse.csr_array(X, dtype=np.float64)
        self.n_rows = X.shape[0]
        self.scales = scales_of(Linear(), sparse_norms(self._X, Linear()), self.n_rows)

    def solver(self, rows: np.ndarray, dtype: np.dtype, easy: bool) -> Advance:
        return stepped([_SparseLinear(self._X[own], dtype) for own in rows], easy)

    def products(self, rows: np.ndarray, wanted: np.ndarray, beta: np.ndarray) -> np.ndarray:
        result = np.zeros_like(beta)
        for p in np.flatnonzero(wanted.any(1)):
            X = self._X[rows[p]]
            result[p] = X @ (beta[p] @ X)
        return result


class _SparseLinear(NamedTuple):
    X: Rows
    dtype: np.dtype

    def take(self, rows: Any) -> Stored:
        return Stored(self.block(rows, rows))

    def block(self, rows: Any, columns: Any) -> Any:
        products = self.X[np.asarray(rows)] @ self.X[np.asarray(columns)].T
        return products.toarray().astype(self.dtype)

    def matvec(self, rows: Any, delta: Any, tile: tuple[int, int]) -> Any:
        return (self.X @ (np.asarray(delta) @ self.X[np.asarray(rows)])).astype(self.dtype)


def _whole_matrix(kernel: Any, X: Rows) -> np.ndarray:
    """Filled in tiles, since computing it at once takes several temporaries of its size."""
    K = np.empty((X.shape[0], X.shape[0]))
    for tile in tiles(np.arange(len(K)), len(K)):
        K[tile] = kernel_values(kernel, X[tile], X)
    return K


def _look_up(K: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """K[rows, columns], in about half the time that ``np.ix_`` takes."""
    if not K.flags.c_contiguous:
        return K[np.ix_(rows, columns)]
    if 8 * len(columns) < len(K):
        return K.take(rows[:, None] * np.intp(len(K)) + columns)
    return np.concatenate([K[tile].take(columns, 1) for tile in tiles(rows, 32 * len(K))])


def _symmetric(K: np.ndarray) -> np.ndarray:
    """The dual sees only K's symmetric part. A probe saves the copy when that is K itself."""
    probe = np.cos(np.arange(len(K)))
    left, right = np.einsum("i,ij->j", probe, K), np.einsum("ij,j->i", K, probe)
    if np.abs(left - right).max() <= 1e-12 * np.abs(right).max():
        return K
    return np.add(K, K.T, dtype=np.float64) / 2
