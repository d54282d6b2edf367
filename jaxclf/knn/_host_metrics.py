"""Neighbours by SciPy's metrics, or by a Python function of two points."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from jaxclf._core.tiling import dense, round_up
from jaxclf._core.types import Rows
from jaxclf._tuning import knn as tuning
from jaxclf.knn._host_select import Finder, nearest_entries
from jaxclf.knn._search import Neighbors


def _yule(both: Any, x: Any, q: Any, n: int) -> Any:
    discordant = (x - both) * (q - both)
    return 2 * discordant / np.maximum(both * (n - x - q + both) + discordant, 1)


# SciPy's definitions, from how many of the n features are true in both points, in x and in q.
_BOOLEAN_METRICS: dict[str, Callable[[Any, Any, Any, int], Any]] = {
    "dice": lambda both, x, q, n: (x + q - 2 * both) / (x + q),
    "jaccard": lambda both, x, q, n: (x + q - 2 * both) / np.maximum(x + q - both, 1),
    "rogerstanimoto": lambda both, x, q, n: 2 * (x + q - 2 * both) / (n + x + q - 2 * both),
    "russellrao": lambda both, x, q, n: (n - both) / n,
    "sokalsneath": lambda both, x, q, n: 2 * (x + q - 2 * both) / (2 * (x + q) - 3 * both),
    "yule": _yule,
}
REQUIRED_OPTIONS = {"mahalanobis": "VI", "seuclidean": "V"}
"""What SciPy would otherwise estimate anew from each batch."""
SCIPY_METRICS = {"braycurtis", "canberra", "correlation", "hamming"}.union(
    _BOOLEAN_METRICS, REQUIRED_OPTIONS
)


def by_host_metric(X: Rows, metric: Any, options: dict[str, Any]) -> Finder:
    is_boolean = isinstance(metric, str) and metric in _BOOLEAN_METRICS
    if is_boolean and not options:
        return _by_counting(X, _BOOLEAN_METRICS[metric])
    dtype = bool if is_boolean else np.float64

    def find(k: int, queries: Rows) -> Neighbors:
        points = np.asarray(dense(queries), dtype)
        parts = [cdist(points, tile, metric, **options) for tile in _tiles(X, dtype)]
        return _nearest(k, np.hstack(parts) if len(parts) > 1 else parts[0])

    return find


def _by_counting(X: Rows, formula: Callable[[Any, Any, Any, int], Any]) -> Finder:
    n_features, row_words = X.shape[1], _packed(X)
    # Narrow integers are the quickest, where the formulas' products fit in them.
    dtype = np.int32 if n_features < 2**15 else np.int64
    row_counts = np.bitwise_count(row_words).sum(axis=0, dtype=dtype)

    def find(k: int, queries: Rows) -> Neighbors:
        words = _packed(queries)
        both = np.zeros((words.shape[1], len(row_counts)), dtype)
        for of_queries, of_rows in zip(words, row_words, strict=True):
            both += np.bitwise_count(of_queries[:, None] & of_rows)
        counts = np.bitwise_count(words).sum(axis=0, dtype=dtype)
        with np.errstate(invalid="ignore"):
            return _nearest(k, formula(both, row_counts, counts[:, None], n_features))

    return find


def _packed(rows: Rows) -> np.ndarray:
    """(words, rows): whether each value is nonzero, 64 to a word."""
    octets = np.concatenate([np.packbits(tile, axis=1) for tile in _tiles(rows, bool)])
    padded = np.zeros((len(octets), round_up(octets.shape[1], 8)), np.uint8)
    padded[:, : octets.shape[1]] = octets
    return padded.view(np.uint64).T.copy()


def _tiles(rows: Rows, dtype: Any) -> Iterator[np.ndarray]:
    step = max(tuning.HOST_VALUES // rows.shape[1], 1)
    for start in range(0, rows.shape[0], step):
        yield np.asarray(dense(rows[start : start + step]), dtype)


def _nearest(k: int, matrix: np.ndarray) -> Neighbors:
    matrix[np.isnan(matrix)] = -np.inf
    return nearest_entries(k, matrix)
