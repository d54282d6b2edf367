"""Dense results from pairs of sparse rows, on the host and in float64.

Their cost follows the stored values and the columns in use, never the declared width.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

# A column stored in more than this share of the rows is kept dense too.
COMMON_COLUMN_SHARE = 1 / 8
# A smaller offset costs products few digits.
_LARGE_OFFSET = 100


def products_with(X: Any) -> Callable[[Any], np.ndarray]:
    """A function from float64 CSR queries to the dense ``queries @ X.T``.

    A few common columns hold most of the work, and a dense column is added many times faster than
    a sparse one. Each pair is summed in the same order whatever the batch, so equal rows tie.
    """
    compact = compactor(X)
    columns = compact(X).T.tocsr()
    is_common = np.diff(columns.indptr) > COMMON_COLUMN_SHARE * X.shape[0]
    common = columns[is_common].toarray()
    place = (np.cumsum(is_common) - 1).astype(columns.indices.dtype)

    def products(queries: Any) -> np.ndarray:
        queries = compact(queries)
        in_common = is_common[queries.indices]
        tail = _entries(queries, ~in_common, queries.indices, queries.shape[1])
        matrix = _sum_shared(np.multiply, tail, columns)
        if in_common.any():
            matrix += _entries(queries, in_common, place[queries.indices], len(common)) @ common
        return matrix

    return products


def sums_with(X: Any, term: Callable[[Any, Any], Any]) -> Callable[[Any], np.ndarray]:
    """A function from CSR queries to the sums of ``term(x, q)`` over the columns both store."""
    compact = compactor(X)
    columns = compact(X).T.tocsr()
    return lambda queries: _sum_shared(term, compact(queries), columns)


def large_medians(X: Any) -> Any:
    """A CSR row with the medians of the columns that have a large offset, such as times do.

    Such a column is stored in most rows, so `minus_row` leaves them sparse.
    """
    sample = sparse.csr_array(X[:: X.shape[0] // 64 + 1], dtype=np.float64)
    columns = np.unique(sample.indices[abs(sample.data) > _LARGE_OFFSET])
    places = np.searchsorted(columns, sample.indices)
    values = _entries(sample, np.isin(sample.indices, columns), places, len(columns)).toarray()
    medians = np.sort(values, axis=0)[len(values) // 2] if len(columns) else np.zeros(0)
    large = abs(medians) > _LARGE_OFFSET
    return sparse.csr_array((medians[large], columns[large], [0, large.sum()]), (1, X.shape[1]))


def minus_row(X: Any, row: Any) -> Any:
    return X - row[np.zeros(X.shape[0], int)] if row.nnz else X


def compactor(X: Any) -> Callable[[Any], Any]:
    """A function that drops the columns which ``X`` does not use, if it declares very many."""
    if X.shape[1] <= 4 * X.nnz + 1:
        return lambda rows: rows
    used = np.concatenate([np.unique(X.indices), [X.shape[1]]])

    def compact(rows: Any) -> Any:
        places = np.searchsorted(used, rows.indices)
        return _entries(rows, used[places] == rows.indices, places, len(used))

    return compact


def _entries(rows: Any, is_kept: np.ndarray, columns: np.ndarray, width: int) -> Any:
    """Some of the stored entries, moved to these ``columns``."""
    starts = np.cumulative_sum(is_kept, include_initial=True)[rows.indptr].astype(rows.indptr.dtype)
    kept = rows.data[is_kept], columns[is_kept].astype(rows.indices.dtype), starts
    return sparse.csr_array(kept, shape=(rows.shape[0], width))


def _sum_shared(term: Callable[[Any, Any], Any], queries: Any, columns: Any) -> np.ndarray:
    shared = columns[queries.indices]
    terms = term(shared.data, np.repeat(queries.data, np.diff(shared.indptr)))
    # `toarray` adds up repeated entries, in half the time of a product of sparse matrices.
    repeated = terms, shared.indices, shared.indptr[queries.indptr]
    return sparse.csr_array(repeated, shape=(queries.shape[0], columns.shape[1])).toarray()
