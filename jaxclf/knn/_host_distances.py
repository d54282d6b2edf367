"""Distances that cannot be traced: between wide sparse rows, and by NumPy or SciPy code.

Each function returns a `Measure`, whose matrices the search treats as precomputed.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from jaxclf._tiling import dense
from jaxclf._tuning.knn import HOST_VALUES
from jaxclf._types import Rows
from jaxclf.knn._metrics import NEARLY_PARALLEL, Metric

Measure: TypeAlias = Callable[[Rows], np.ndarray]
"""From a few queries to their float64 distances from every training row."""

_BOOLEAN_METRICS = {"dice", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule"}
REQUIRED_OPTIONS = {"mahalanobis": "VI", "seuclidean": "V"}
"""What SciPy would otherwise estimate anew from each batch."""
SCIPY_METRICS = {"braycurtis", "canberra", "correlation", "hamming"}.union(
    _BOOLEAN_METRICS, REQUIRED_OPTIONS
)

# A sum that cancels to less than this share of its terms is recomputed from differences.
_CANCELLATION = 1 / 8
# So is a sum below this.
_UNDERFLOW = 1e-280


def precomputed(queries: Rows) -> np.ndarray:
    """In a sparse matrix of distances, the entries that are not stored are not neighbours."""
    if not sparse.issparse(queries):
        return np.asarray(queries, np.float64)
    matrix, stored = np.full(queries.shape, np.inf), queries.tocoo()
    matrix[stored.row, stored.col] = stored.data
    return matrix


def by_scipy(X: Rows, metric: Any, options: dict[str, Any]) -> Measure:
    """For a Python function of two points, or the name of one of SciPy's metrics."""
    step = max(HOST_VALUES // X.shape[1], 1)
    dtype = bool if isinstance(metric, str) and metric in _BOOLEAN_METRICS else np.float64

    def measure(queries: Rows) -> np.ndarray:
        points = np.asarray(dense(queries), dtype)
        tiles = (dense(X[i : i + step]).astype(dtype) for i in range(0, X.shape[0], step))
        matrix = np.hstack([cdist(points, tile, metric, **options) for tile in tiles])
        return np.where(np.isnan(matrix), -np.inf, matrix)  # as `distances` marks them

    return measure


def between_sparse_rows(X: Rows, metric: Metric) -> Measure:
    if metric.p is None:
        return _sparse_cosine(_directions(X))
    X, p = _as_float_csr(X), metric.p
    columns = X.T.tocsr()
    row_sums = _power_sums(X, p)

    def measure(queries: Rows) -> np.ndarray:
        # Σ|x - q|^p is Σ|x|^p + Σ|q|^p, less a saving in the columns where both are stored.
        queries = _as_float_csr(queries)
        with np.errstate(all="ignore"):
            query_sums = _power_sums(queries, p)
            matrix = _savings(queries, columns, p)
            np.subtract(row_sums, matrix, out=matrix)
            matrix += query_sums[:, None]
            # Few queries have any doubtful pair, and their smallest sum shows which may.
            (suspect,) = np.nonzero(~_is_sound(matrix.min(1), query_sums + row_sums.max()))
            among, in_rows = np.nonzero(
                ~_is_sound(matrix[suspect], query_sums[suspect, None] + row_sums)
            )
            in_queries = suspect[among]
            matrix **= 1 if metric.name == "sqeuclidean" else 1 / p
            direct = _direct_distances(queries, X, in_queries, in_rows, p)
            matrix[in_queries, in_rows] = direct**2 if metric.name == "sqeuclidean" else direct
        return matrix

    return measure


def _is_sound(result: np.ndarray, terms: np.ndarray) -> np.ndarray:
    return result > np.maximum(_CANCELLATION * terms, _UNDERFLOW)


def _sparse_cosine(X: Any) -> Measure:
    columns = X.T.tocsr()

    def measure(queries: Rows) -> np.ndarray:
        queries = _directions(queries)
        matrix = np.minimum(1 - (queries @ columns).toarray(), 2)
        in_queries, in_rows = doubtful = np.nonzero(matrix < NEARLY_PARALLEL)
        matrix[doubtful] = _direct_distances(queries, X, in_queries, in_rows, 2) ** 2 / 2
        return matrix

    return measure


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


def _savings(queries: Any, columns: Any, p: float) -> Any:
    if p == 2:
        return (2 * queries @ columns).toarray()
    savings = np.zeros((queries.shape[0], columns.shape[1]))
    if p == math.inf:
        return savings
    for saving, start, stop in zip(savings, queries.indptr[:-1], queries.indptr[1:], strict=True):
        shared = columns[queries.indices[start:stop]]
        x, q = shared.data, np.repeat(queries.data[start:stop], np.diff(shared.indptr))
        terms = np.abs(x) ** p + np.abs(q) ** p - np.abs(x - q) ** p
        saving += np.bincount(shared.indices, terms, minlength=len(saving))
    return savings


def _direct_distances(A: Any, B: Any, in_a: np.ndarray, in_b: np.ndarray, p: float) -> np.ndarray:
    step = max(int(HOST_VALUES / (1 + A.nnz / A.shape[0] + B.nnz / B.shape[0])), 1)
    found = np.empty(len(in_a))
    for start in range(0, len(found), step):
        pairs = slice(start, start + step)
        found[pairs] = _norms(A[in_a[pairs]] - B[in_b[pairs]], p)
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
