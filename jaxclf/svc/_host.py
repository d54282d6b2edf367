"""Kernel values that only the host can give: precomputed, a callable's, or of wide sparse rows."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array
from scipy import sparse

from jaxclf._tiling import dense
from jaxclf._tuning import svc as tuning
from jaxclf._types import Rows
from jaxclf.kernels import Kernel
from jaxclf.svc import _working_set
from jaxclf.svc._operators import Stored
from jaxclf.svc._qp import Problem
from jaxclf.svc._sources import Advance, Limits
from jaxclf.svc._working_set import State

AnyKernel: TypeAlias = Kernel | Callable[[Any, Any], Any] | str
"""One of ours, a caller's function of two sets of rows, or "precomputed"."""

Entries = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""K[rows, columns], computed on the host."""


class _HostOperator(NamedTuple):
    entries: Entries
    rows: np.ndarray
    dtype: Any

    def take(self, rows: Array) -> Stored:
        return Stored(self.block(rows, rows))

    def block(self, rows: Array, columns: Array) -> Any:
        indices = self.rows[np.asarray(rows)], self.rows[np.asarray(columns)]
        return self.entries(*indices).astype(self.dtype)

    def matvec(self, rows: Any, delta: Any, tile: Any = None, targets: Any = slice(None)) -> Any:
        changed = np.flatnonzero(delta)
        columns, weights = self.rows[np.asarray(rows)[changed]], np.asarray(delta)[changed]
        targets = self.rows[targets]
        total = np.zeros(len(targets))
        step = max(tuning.HOST_TILE // len(targets), 1)
        for start in range(0, len(columns), step):
            chunk = slice(start, start + step)
            total += weights[chunk] @ self.entries(columns[chunk], targets)
        return total.astype(self.dtype)


class HostSource:
    """The same solver, with its outermost working sets stepped from Python."""

    fits_float32, masks_rows, row_width, workers = True, False, 1, 1

    def __init__(self, X: Rows, kernel: AnyKernel, limits: Limits):
        self._limits = limits
        n_rows = X.shape[0]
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
            tiles = np.array_split(rows, min(-(-(n_rows**2) // tuning.HOST_TILE), n_rows))
            sizes = [np.abs(self._entries(tile, rows)).max(1) for tile in tiles]
            self.error_scale = np.concatenate(sizes).astype(np.float64)

    def solver(self, rows: np.ndarray, dtype: np.dtype) -> Advance:
        plan = tuning.plan(rows.shape[1], 0, self._limits.cache_bytes, on_host=True)

        def advance(problems: Problem, states: State, most_sets: int, noise: np.ndarray) -> State:
            results = []
            for p in range(len(rows)):
                problem, state = jax.tree.map(lambda leaf, p=p: leaf[p], (problems, states))
                operator = _HostOperator(self._entries, rows[p], dtype)
                if _working_set.unfinished(problem, state, noise[p]):
                    state = jax.device_get(_working_set.step(operator, problem, state, plan))
                results.append(state)
            return jax.tree.map(lambda *leaves: np.stack(leaves), *results)

        return advance

    def products(self, rows: np.ndarray, wanted: np.ndarray, beta: np.ndarray) -> np.ndarray:
        result = np.zeros_like(beta)
        for p in np.flatnonzero(wanted.any(1)):
            operator = _HostOperator(self._entries, rows[p], np.float64)
            everything = np.arange(rows.shape[1])
            result[p, wanted[p]] = operator.matvec(everything, beta[p], targets=wanted[p])
        return result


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
