"""Pick neighbours from distances that are already on the host, by distance and then by index."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy import sparse

from jaxclf._core.types import Rows
from jaxclf._tuning import knn as tuning
from jaxclf.knn._rungs import Answer, Ladder, Rung
from jaxclf.knn._search import Neighbors
from jaxclf.knn._select import LAST_RANK

Finder: TypeAlias = Callable[[int, Rows], Neighbors]
"""From k and a few queries to their neighbours, in order. A NaN distance is marked as -inf."""


def one_rung(find: Finder, n_values: int) -> Ladder:
    """The ladder for a search that measures everything: ``n_values`` for each query."""

    def attempt(k: int, queries: Rows) -> Answer:
        return find(k, queries), np.ones(queries.shape[0], bool)

    tile = min(max(tuning.HOST_VALUES // n_values, 1), tuning.HOST_QUERY_TILE)
    return lambda k, ordered: [Rung(functools.partial(attempt, k), tile, is_compiled=False)]


def nearest_entries(k: int, matrix: Rows) -> Neighbors:
    """The `Finder` for given distances. In a CSR matrix, only the stored ones count."""
    if sparse.issparse(matrix):
        return nearest_listed(k, np.diff(matrix.indptr), matrix.data, matrix.indices)
    matrix = np.asarray(matrix)
    queries, rows = pairs(are_near(k, matrix))
    return nearest_listed(k, np.bincount(queries), matrix[queries, rows], rows)


def are_near(k: int, matrix: np.ndarray, p: float = 1) -> np.ndarray:
    """Flags on a few entries for each query, among which are the k with the least p-th roots."""
    n_queries, n_rows = matrix.shape
    n_sets = min(max(tuning.HOST_SETS_PER_NEIGHBOR * k, tuning.FEWEST_HOST_SETS), n_rows)
    minima = matrix[:, : n_rows // n_sets * n_sets].reshape(n_queries, -1, n_sets).min(axis=1)
    # k of the disjoint sets each have an entry within this bound, and few other entries are.
    bounds = np.partition(minima, k - 1, axis=1)[:, k - 1, None]
    if p != 1:
        bounds *= 1 + 4 * max(p, 1) * np.finfo(np.float64).eps  # their roots may round alike
    is_near = matrix <= bounds
    for query in np.flatnonzero((minima <= bounds).sum(axis=1) > max(k, n_sets // 2)):
        # Of a crowd that ties, only the first k can be neighbours.
        roots = matrix[query] if p == 1 else matrix[query] ** (1 / p)
        last = np.partition(roots, k - 1)[k - 1]
        is_near[query] = roots < last
        is_near[query, np.flatnonzero(roots == last)[:k]] = True
    return is_near


def pairs(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``np.nonzero`` of a matrix, many times faster."""
    return np.divmod(np.flatnonzero(flags), flags.shape[1])


def nearest_listed(k: int, counts: np.ndarray, found: np.ndarray, indices: np.ndarray) -> Neighbors:
    """The ``k`` best of successive lists, of ``counts`` candidates. A short list ends in inf."""
    width = max(int(counts.max()), k)
    if len(counts) > 1 and len(counts) * width > tuning.HOST_VALUES:
        # One long list must not have all the others padded to its length.
        half = len(counts) // 2
        cut = counts[:half].sum()
        first = nearest_listed(k, counts[:half], found[:cut], indices[:cut])
        second = nearest_listed(k, counts[half:], found[cut:], indices[cut:])
        return Neighbors(*map(np.concatenate, zip(first, second, strict=True)))
    is_listed = np.arange(width) < counts[:, None]
    padded = Neighbors(np.full(is_listed.shape, np.inf), np.full(is_listed.shape, LAST_RANK))
    padded.distances[is_listed], padded.indices[is_listed] = found, indices
    return first_in_order(k, padded)


def first_in_order(k: int, candidates: Neighbors) -> Neighbors:
    order = np.lexsort(candidates[::-1])[:, :k]
    return Neighbors(*(np.take_along_axis(part, order, axis=1) for part in candidates))
