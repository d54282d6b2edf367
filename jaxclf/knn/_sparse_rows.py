"""Neighbours among sparse rows that are too wide to make dense."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from jaxclf._core.sparse import products_with, sum_shared
from jaxclf._core.types import Rows
from jaxclf._tuning import knn as tuning
from jaxclf.knn._host_select import Finder, are_near, nearest_entries, nearest_listed, pairs
from jaxclf.knn._metrics import NEARLY_PARALLEL, Metric
from jaxclf.knn._search import Neighbors

# A sum that cancels to less than this share of its terms is recomputed from differences.
_CANCELLATION = 1 / 8
# So is a sum below this.
_UNDERFLOW = 1e-280


def among_sparse_rows(X: Rows, metric: Metric) -> Finder:
    if metric.p is None:
        return _by_cosine(_directions(X))
    X, p = _as_float_csr(X), metric.p
    is_squared = metric.name == "sqeuclidean"
    root = 1 if is_squared or p == math.inf else p
    direct = functools.partial(_power_sums if is_squared else _norms, p=p)
    row_sums = _power_sums(X, p)
    largest_sum = row_sums.max()
    corrections = _corrections(X, p)

    @np.errstate(all="ignore")
    def find(k: int, queries: Rows) -> Neighbors:
        # Σ|x - q|^p is Σ|x|^p + Σ|q|^p, corrected in the columns where both are stored.
        queries = _as_float_csr(queries)
        query_sums = _power_sums(queries, p)
        sums = corrections(queries)
        sums += row_sums
        sums += query_sums[:, None]
        # Few queries have any doubtful pair, and their smallest sum shows which may.
        (suspect,) = np.nonzero(~_is_sound(sums.min(axis=1), query_sums + largest_sum))
        among, rows = pairs(~_is_sound(sums[suspect], query_sums[suspect, None] + row_sums))
        doubtful = suspect[among], rows
        sums[doubtful] = np.inf
        is_near = are_near(k, sums, root)
        is_near[doubtful] = True

        owners, rows = pairs(is_near)
        found = sums[owners, rows] ** (1 / root)
        redo = found == np.inf
        found[redo] = _of_differences(direct, queries, X, owners[redo], rows[redo])
        return nearest_listed(k, np.bincount(owners), found, rows)

    return find


def _by_cosine(X: Any) -> Finder:
    products = products_with(X)

    def find(k: int, queries: Rows) -> Neighbors:
        queries = _directions(queries)
        matrix = products(-queries)
        matrix += 1
        if matrix.max() > 2:
            np.minimum(matrix, 2, out=matrix)
        doubtful = pairs(matrix < NEARLY_PARALLEL)
        matrix[doubtful] = _of_differences(
            lambda gaps: _power_sums(gaps, 2) / 2, queries, X, *doubtful
        )
        return nearest_entries(k, matrix)

    return find


def _is_sound(result: np.ndarray, terms: np.ndarray) -> np.ndarray:
    return result > np.maximum(_CANCELLATION * terms, _UNDERFLOW)


def _corrections(X: Any, p: float) -> Callable[[Any], np.ndarray]:
    """A function from queries to Σ|x - q|^p - Σ|x|^p - Σ|q|^p."""
    if p == math.inf:
        return lambda queries: np.zeros((queries.shape[0], X.shape[0]))
    if p == 2:
        products = products_with(X)
        return lambda queries: products(-2 * queries)
    columns = X.T.tocsr()

    def correction(x: np.ndarray, q: np.ndarray) -> np.ndarray:
        return np.abs(x - q) ** p - (np.abs(x) ** p + np.abs(q) ** p)

    return lambda queries: sum_shared(correction, queries, columns)


def _as_float_csr(rows: Rows) -> Any:
    return sparse.csr_array(rows if sparse.issparse(rows) else np.asarray(rows), dtype=np.float64)


def _per_row(reduce: np.ufunc, rows: Any, values: np.ndarray) -> np.ndarray:
    """Reduce one value for each stored entry; empty rows give 0."""
    results, is_stored = np.zeros(rows.shape[0]), np.diff(rows.indptr) > 0
    results[is_stored] = reduce.reduceat(values, rows.indptr[:-1][is_stored])
    return results


def _power_sums(rows: Any, p: float) -> np.ndarray:
    if p == math.inf:  # no such sum exists, so every pair is doubtful
        return np.zeros(rows.shape[0])
    with np.errstate(over="ignore"):
        return _per_row(np.add, rows, np.abs(rows.data) ** p)


def _of_differences(
    size: Callable[[Any], np.ndarray], A: Any, B: Any, in_a: np.ndarray, in_b: np.ndarray
) -> np.ndarray:
    step = max(int(tuning.HOST_VALUES / (1 + A.nnz / A.shape[0] + B.nnz / B.shape[0])), 1)
    found = np.empty(len(in_a))
    for start in range(0, len(found), step):
        some = slice(start, start + step)
        found[some] = size(A[in_a[some]] - B[in_b[some]])
    return found


def _norms(rows: Any, p: float) -> np.ndarray:
    sizes = np.abs(rows.data)
    largest = _per_row(np.maximum, rows, sizes)
    if p == math.inf:
        return largest
    # Scaling by a power of two keeps ties exact; for a high power only the largest itself is safe.
    unit = np.where(largest > 0, largest, 1) if p > 2 else np.ldexp(0.5, np.frexp(largest)[1])
    ratios = sizes / np.repeat(unit, np.diff(rows.indptr))
    return unit * _per_row(np.add, rows, ratios**p) ** (1 / p)


def _directions(rows: Rows) -> Any:
    rows = _as_float_csr(rows)
    lengths = _norms(rows, 2)
    values = rows.data / np.repeat(np.where(lengths > 0, lengths, 1), np.diff(rows.indptr))
    return sparse.csr_array((values, rows.indices, rows.indptr), shape=rows.shape)
