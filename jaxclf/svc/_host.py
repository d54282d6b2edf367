"""Kernel values that only the host can give: precomputed, a callable's, or of wide sparse rows."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from jaxclf._tiling import dense
from jaxclf._tuning import svc as tuning
from jaxclf._types import Rows
from jaxclf.kernels import Kernel
from jaxclf.svc._row_cache import RowCache, stepped
from jaxclf.svc._sources import Limits
from jaxclf.svc._working_set import Advance

AnyKernel: TypeAlias = Kernel | Callable[[Any, Any], Any] | str
"""One of ours, a caller's function of two sets of rows, or "precomputed"."""

Entries = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""K[rows, columns], computed on the host."""


class HostSource:
    """Feeds the same solver, through a row cache."""

    fits_float32, masks_rows, row_width, workers = True, False, 1, 1

    def __init__(self, X: Rows, kernel: AnyKernel, limits: Limits):
        self._limits = limits
        self.n_rows = n_rows = X.shape[0]
        if isinstance(kernel, str):
            self._entries = _lookup(_symmetric(X))
        elif 8 * n_rows**2 <= limits.cache_bytes:
            self._entries = _lookup(kernel_values(kernel, X, X))
        else:
            self._entries = lambda rows, columns: kernel_values(kernel, X[rows], X[columns])
        if isinstance(kernel, Kernel):
            norms = _sparse_norms(X, kernel)
            self.error_scale = kernel.error_scale(norms, norms.max())
        else:
            rows = np.arange(n_rows)
            sizes = [np.abs(self._entries(tile, rows)).max(1) for tile in _tiles(rows, n_rows)]
            self.error_scale = np.concatenate(sizes).astype(np.float64)

    def solver(self, rows: np.ndarray, dtype: np.dtype, easy: bool) -> Advance:
        share = self._limits.cache_bytes / len(rows)

        def cache(own: np.ndarray) -> RowCache:
            def block(rows: Any, columns: Any) -> np.ndarray:
                return self._entries(own[np.asarray(rows)], own[np.asarray(columns)])

            return RowCache(
                block, lambda rows: self._entries(own[rows], own), len(own), share, dtype
            )

        return stepped(
            [cache(own) for own in rows], tuning.stepped_plan(rows.shape[1], share, easy)
        )

    def products(self, rows: np.ndarray, wanted: np.ndarray, beta: np.ndarray) -> np.ndarray:
        result = np.zeros_like(beta)
        for p in np.flatnonzero(wanted.any(1)):
            support = np.flatnonzero(beta[p])
            for tile in _tiles(np.flatnonzero(wanted[p]), len(support)):
                result[p, tile] = self._entries(rows[p, tile], rows[p, support]) @ beta[p, support]
        return result


def _tiles(rows: np.ndarray, n_columns: int) -> list[np.ndarray]:
    return np.array_split(rows, min(len(rows) * n_columns // tuning.HOST_TILE + 1, len(rows)))


def on_device(X: Rows, kernel: AnyKernel) -> bool:
    """Whether the device can compute this kernel: one of ours, on rows worth making dense."""
    if not isinstance(kernel, Kernel):
        return False
    cells = X.shape[0] * X.shape[1]
    return not sparse.issparse(X) or cells <= tuning.DENSE_CELLS_PER_VALUE * (X.nnz + X.shape[0])


def kernel_values(kernel: Kernel | Callable[[Any, Any], Any], A: Rows, B: Rows) -> np.ndarray:
    """The matrix between sparse rows, or whatever rows a caller's function takes."""
    if isinstance(kernel, Kernel):
        A, B = (sparse.csr_array(rows, dtype=np.float64) for rows in (A, B))
        products = (_weighted(A, kernel) @ B.T).toarray()
        norms = _sparse_norms(A, kernel)[:, None], _sparse_norms(B, kernel)
        return kernel.from_products(products, *norms)
    values = np.asarray(dense(kernel(A, B)), dtype=np.float64)
    if values.shape != (A.shape[0], B.shape[0]):
        raise ValueError(
            f"The kernel function must return shape {A.shape[0], B.shape[0]} for "
            f"{A.shape[0]} rows against {B.shape[0]}; it returned {values.shape}."
        )
    if not np.isfinite(values).all():
        raise ValueError("The kernel function returned NaN or infinity.")
    return values


def _weighted(X: Rows, kernel: Kernel) -> Rows:
    gamma = np.broadcast_to(np.asarray(kernel.gamma, np.float64), X.shape[1])
    return sparse.csr_array((X.data * gamma[X.indices], X.indices, X.indptr), shape=X.shape)


def _sparse_norms(X: Rows, kernel: Kernel) -> np.ndarray:
    return _weighted(X, kernel).multiply(X).sum(1)


def _lookup(K: np.ndarray) -> Entries:
    return lambda rows, columns: K[np.ix_(rows, columns)]


def _symmetric(K: np.ndarray) -> np.ndarray:
    """The dual sees only K's symmetric part. A probe saves the copy when that is K itself."""
    probe = np.cos(np.arange(len(K)))
    left, right = np.einsum("i,ij->j", probe, K), np.einsum("ij,j->i", K, probe)
    if np.abs(left - right).max() <= 1e-12 * np.abs(right).max():
        return K
    return np.add(K, K.T, dtype=np.float64) / 2
