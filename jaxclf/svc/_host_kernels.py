"""Kernel values on the host: of wide sparse rows, a caller's function, or very few points."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from jaxclf._core.devices import cores
from jaxclf._core.sparse import products_with
from jaxclf._core.threads import thread_map
from jaxclf._core.tiling import dense, is_thin
from jaxclf._core.types import Rows
from jaxclf._tuning import svc as tuning
from jaxclf.kernels import RBF, Kernel

AnyKernel: TypeAlias = Kernel | Callable[[Any, Any], Any] | str
"""One of ours, a caller's function of two sets of rows, or "precomputed"."""

Entries: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""K[rows, columns]."""


def is_narrow(X: Rows) -> bool:
    """Whether rows are dense, or worth making so."""
    return not is_thin(X, tuning.DENSE_CELLS_PER_VALUE)


def against(kernel: Kernel | Callable[[Any, Any], Any], B: Rows) -> Callable[[Rows], np.ndarray]:
    """A function from rows to their kernel values against B's, which are prepared only once.

    Values are float64, unless a caller's function gives float32.
    """
    if not isinstance(kernel, Kernel):
        return lambda A: _checked(kernel(A, B), (A.shape[0], B.shape[0]))
    if not sparse.issparse(B):
        return lambda A: _dense_values(kernel, A, B)
    B = sparse.csr_array(B, dtype=np.float64)
    times_B, b_norms = products_with(B), sparse_norms(B, kernel)

    def values(A: Rows) -> np.ndarray:
        A = sparse.csr_array(A, dtype=np.float64)
        weighted, a_norms = _weighted(A, kernel), sparse_norms(A, kernel)[:, None]
        result = np.empty((A.shape[0], B.shape[0]))

        @np.errstate(over="ignore", invalid="ignore")  # callers find and report it
        def fill(tile: slice) -> None:
            result[tile] = kernel.from_products(times_B(weighted[tile]), a_norms[tile], b_norms)

        parts = cached_tiles(*result.shape)
        with thread_map(fill, parts, cores() if len(parts) > 2 else 0) as filled:
            list(filled)
        return result

    return values


@np.errstate(over="ignore", invalid="ignore")
def _dense_values(kernel: Kernel, A: Rows, B: np.ndarray) -> np.ndarray:
    A, B = (np.asarray(dense(rows), np.float64) for rows in (A, B))
    gamma = np.asarray(1.0 if kernel.gamma is None else kernel.gamma, np.float64)
    if isinstance(kernel, RBF):
        if gamma.ndim:
            return np.exp(-cdist(A, B, "sqeuclidean", w=gamma))
        return np.exp(-gamma * cdist(A, B, "sqeuclidean"))
    return kernel.from_products((A * gamma) @ B.T, None, None)


@np.errstate(over="ignore")
def sparse_norms(X: Rows, kernel: Kernel) -> np.ndarray:
    squares = _weighted(X, kernel)
    squares.data *= X.data
    return squares.sum(1)


def entries_of(kernel: Kernel | Callable[[Any, Any], Any], X: Rows) -> Entries:
    return lambda rows, columns: against(kernel, X[columns])(X[rows])


def tiles(rows: np.ndarray, n_columns: int) -> list[np.ndarray]:
    return np.array_split(rows, min(len(rows) * n_columns // tuning.HOST_TILE + 1, len(rows)))


def cached_tiles(n_rows: int, width: int) -> list[slice]:
    height = max(tuning.CACHED_TILE // width, 1)
    return [slice(start, start + height) for start in range(0, n_rows, height)]


def products(
    entries: Entries, rows: np.ndarray, wanted: np.ndarray, beta: np.ndarray
) -> np.ndarray:
    """`Products`, from a kernel's entries."""
    result = np.zeros_like(beta)
    for p in np.flatnonzero(wanted.any(1)):
        support = np.flatnonzero(beta[p])
        for tile in tiles(np.flatnonzero(wanted[p]), len(support)) if len(support) else ():
            result[p, tile] = beta[p, support] @ entries(rows[p, support], rows[p, tile])
    return result


def _weighted(X: Rows, kernel: Kernel) -> Rows:
    gamma = np.broadcast_to(np.asarray(kernel.gamma, np.float64), X.shape[1])
    return sparse.csr_array((X.data * gamma[X.indices], X.indices, X.indptr), shape=X.shape)


def _checked(returned: Any, shape: tuple[int, int]) -> np.ndarray:
    values = np.asarray(dense(returned))
    values = values if values.dtype == np.float32 else values.astype(np.float64, copy=False)
    if values.shape != shape:
        raise ValueError(
            f"The kernel function must return shape {shape} for {shape[0]} rows against "
            f"{shape[1]}; it returned {values.shape}."
        )
    if not np.isfinite(values).all():
        raise ValueError("The kernel function returned NaN or infinity.")
    return values
