"""Dense results from pairs of sparse rows, on the host and in float64."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

# A column stored in more than this share of the rows is kept dense too.
COMMON_COLUMN_SHARE = 1 / 8


def products_with(X: Any) -> Callable[[Any], np.ndarray]:
    """A function from float64 CSR queries to the dense ``queries @ X.T``.

    A few common columns hold most of the work, and a dense column is added many times faster than
    a sparse one. Each pair is summed in the same order whatever the batch, so equal rows tie.
    """
    columns = X.T.tocsr()
    counts = np.diff(columns.indptr)
    is_common = counts > COMMON_COLUMN_SHARE * X.shape[0]
    common = columns[is_common].toarray()
    place = (np.cumsum(is_common) - 1).astype(columns.indices.dtype)

    def products(queries: Any) -> np.ndarray:
        in_common = is_common[queries.indices]
        before = np.concatenate([[0], np.cumsum(in_common)])[queries.indptr]
        head = sparse.csr_array(
            (queries.data[in_common], place[queries.indices[in_common]], before),
            shape=(queries.shape[0], len(common)),
        )
        tail = sparse.csr_array(
            (queries.data[~in_common], queries.indices[~in_common], queries.indptr - before),
            shape=queries.shape,
        )
        matrix = sum_shared(np.multiply, tail, columns)
        if head.nnz:
            matrix += head @ common
        return matrix

    return products


def sum_shared(term: Callable[[Any, Any], Any], queries: Any, columns: Any) -> np.ndarray:
    """(queries, rows) sums of ``term(x, q)`` over the columns that both store.

    ``columns`` is ``X.T`` as CSR.
    """
    shared = columns[queries.indices]
    terms = term(shared.data, np.repeat(queries.data, np.diff(shared.indptr)))
    # `toarray` adds up repeated entries, in half the time of a product of sparse matrices.
    repeated = terms, shared.indices, shared.indptr[queries.indptr]
    return sparse.csr_array(repeated, shape=(queries.shape[0], columns.shape[1])).toarray()
