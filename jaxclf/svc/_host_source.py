"""The source for kernels that only the host can compute."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxclf._core.types import Rows
from jaxclf._tuning import svc as tuning
from jaxclf.kernels import Kernel, Linear
from jaxclf.svc._advance import Advance, compiled, stepped
from jaxclf.svc._host_kernels import (
    AnyKernel,
    Entries,
    against,
    entries_of,
    products,
    sparse_norms,
    tiles,
)
from jaxclf.svc._host_matrix import InPlace, look_up, symmetric, weighted_rows
from jaxclf.svc._operators import Stored
from jaxclf.svc._row_cache import RowCache
from jaxclf.svc._source import Access, Limits, Scales, scales_of


class HostSource:
    """Small problems go to the device as whole matrices. Large ones are stepped on the host."""

    fits_float32, separated, masks_rows = True, False, False

    def __init__(self, X: Rows, kernel: AnyKernel, limits: Limits):
        self._X, self._kernel, self._limits = X, kernel, limits
        self.n_rows = n_rows = X.shape[0]
        self._K: np.ndarray | None = None
        self._entries: Entries
        if isinstance(kernel, str):
            self._K = symmetric(X)
        elif 8 * n_rows**2 <= limits.cache_bytes and not isinstance(kernel, Linear):
            self._K = _whole_matrix(kernel, X)
        else:
            self._entries = entries_of(kernel, X)
        if self._K is not None:
            self._entries = functools.partial(look_up, self._K)
        # No caller's function runs on several threads.
        is_ours = isinstance(kernel, Linear) or self._K is not None
        self.workers = tuning.workers(n_rows) if is_ours else 1
        if isinstance(kernel, Kernel):
            self.scales = scales_of(kernel, sparse_norms(X, kernel), n_rows)
        else:
            self.scales = _sampled_scales(self._entries, n_rows)

    def row_width(self, n_rows: int) -> int:
        return n_rows

    def access(self, rows: np.ndarray) -> Access:
        share = self._limits.cache_bytes / len(rows) / self.workers
        if rows.shape[1] <= tuning.HOST_PROBLEM_SENT_WHOLE and 12 * rows.shape[1] ** 2 <= share:
            return _sent_whole(self._entries, rows)
        if self._K is not None:
            return _in_place(self._K, rows)
        if isinstance(self._kernel, Linear):
            return _through_w([sparse.csr_array(self._X[own], dtype=np.float64) for own in rows])

        def solver(dtype: np.dtype, easy: bool) -> Advance:
            return stepped([_cache(self._kernel, self._X[own], share, dtype) for own in rows], easy)

        return Access(solver, functools.partial(products, self._entries, rows))


def _sampled_scales(entries: Entries, n_rows: int) -> Scales:
    """Only a look at every value could bound them, so no gradient is trusted."""
    rows = np.arange(n_rows)
    parts = np.array_split(rows, n_rows // tuning.SQUARE_TILE + 1)
    diagonal = np.concatenate([entries(own, own).diagonal() for own in parts])
    sample = entries(rows[:: n_rows // tuning.SCALE_SAMPLE + 1], rows)
    sizes = np.abs(np.vstack([sample, diagonal]), dtype=np.float64).max(0)
    return Scales(np.full(n_rows, np.inf), sizes, np.median(sizes))


def _cache(kernel: Any, X: Rows, cache_bytes: float, dtype: np.dtype) -> RowCache:
    entries, whole_rows = entries_of(kernel, X), against(kernel, X)
    return RowCache(
        lambda rows, columns: entries(np.asarray(rows), np.asarray(columns)),
        lambda rows: whole_rows(X[rows]),
        X.shape[0],
        cache_bytes,
        dtype,
    )


def _sent_whole(entries: Entries, rows: np.ndarray) -> Access:
    @functools.cache  # and lazy, since a batch that starts out of time needs none
    def matrices() -> np.ndarray:
        return np.stack([entries(own, own) for own in rows])

    def solver(dtype: np.dtype, easy: bool) -> Advance:
        plan = tuning.plan(rows.shape[1], rows.shape[1], easy=easy, batched=len(rows) > 1)
        return compiled(None, Stored(jax.device_put(matrices().astype(dtype, copy=False))), plan)

    return Access(solver, lambda _, beta: np.einsum("pi,pij->pj", beta, matrices()))


def _in_place(K: np.ndarray, rows: np.ndarray) -> Access:
    def times(own: np.ndarray, beta: np.ndarray) -> np.ndarray:
        return weighted_rows(K, own[beta != 0], beta[beta != 0])[own]

    return Access(
        lambda dtype, easy: stepped([InPlace(K, own, dtype) for own in rows], easy),
        lambda _, beta: np.stack([times(*problem) for problem in zip(rows, beta, strict=True)]),
    )


def _through_w(parts: list[Rows]) -> Access:
    """The linear kernel on sparse rows needs no kernel rows."""
    return Access(
        lambda dtype, easy: stepped([_SparseLinear(X, dtype) for X in parts], easy),
        lambda _, beta: np.stack([X @ (b @ X) for X, b in zip(parts, beta, strict=True)]),
    )


class _SparseLinear(NamedTuple):
    X: Rows
    dtype: np.dtype

    def block(self, rows: Any, columns: Any) -> Any:
        return entries_of(Linear(), self.X)(np.asarray(rows), np.asarray(columns)).astype(
            self.dtype
        )

    def matvec(self, rows: Any, delta: Any, tile: tuple[int, int]) -> Any:
        return (self.X @ (np.asarray(delta) @ self.X[np.asarray(rows)])).astype(self.dtype)


def _whole_matrix(kernel: Any, X: Rows) -> np.ndarray:
    """Filled in tiles, since computing it at once takes several temporaries of its size."""
    n_rows, values = X.shape[0], against(kernel, X)
    first, *others = tiles(np.arange(n_rows), n_rows)
    top = values(X[first])
    K = np.empty((n_rows, n_rows), top.dtype)
    K[first] = top
    for tile in others:
        K[tile] = values(X[tile])
    return K
