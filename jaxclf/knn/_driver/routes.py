"""What every way of finding neighbours looks like, and selection from distances on the host."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxclf._core.types import Rows
from jaxclf.knn._backend import in_order, in_tiles
from jaxclf.knn._metrics import as_keys
from jaxclf.knn._search import Neighbors

HOST_VALUES = 2**19
"""Distances, or coordinates, that NumPy or SciPy works on at once."""
MOST_QUERIES = 2048


class Job(NamedTuple):
    find: Callable[[Rows], Neighbors]
    """From a batch of queries to their neighbours, with `sort_keys` for distances."""
    batch: int
    spare_threads: int = 0


class Request(NamedTuple):
    k: int
    n_queries: int
    ordered: bool = True
    """Whether the neighbours' order and distances are wanted, and not only their set."""


Route: TypeAlias = Callable[[Request], Job]


def follow(route: Route, queries: np.ndarray, k: int) -> Neighbors:
    find, batch, _ = route(Request(k, len(queries)))
    return in_tiles(find, (queries,), batch)


def exhaustively(distances: Callable[[Rows], np.ndarray], n_values: int) -> Route:
    """The route for a function from queries to all their distances, with ``n_values`` for each."""

    def find(queries: Rows, k: int) -> Neighbors:
        matrix = distances(queries)
        if np.isnan(matrix.max()):
            matrix = as_keys(matrix)
        best, indices = in_order(matrix, k)
        return Neighbors(as_keys(best.astype(np.float64)), indices)

    batch = min(max(HOST_VALUES // n_values, 1), MOST_QUERIES)
    return lambda request: Job(lambda queries: find(queries, request.k), batch)


def nearest_listed(k: int, counts: np.ndarray, keys: np.ndarray, indices: np.ndarray) -> Neighbors:
    """The ``k`` best of successive lists, of ``counts`` ascending ``indices``; inf if short."""
    width = max(int(counts.max()), k)
    if len(counts) > 1 and len(counts) * width > HOST_VALUES:
        # One long list must not have all the others padded to its length.
        half = len(counts) // 2
        cut = counts[:half].sum()
        first = nearest_listed(k, counts[:half], keys[:cut], indices[:cut])
        second = nearest_listed(k, counts[half:], keys[cut:], indices[cut:])
        return Neighbors(*map(np.concatenate, zip(first, second, strict=True)))
    is_listed = np.arange(width) < counts[:, None]
    padded = np.full(is_listed.shape, np.inf)
    padded[is_listed] = keys
    best, order = in_order(padded, k)
    places = order + (counts.cumsum() - counts)[:, None]
    return Neighbors(best, np.pad(indices, (0, 1)).take(places, mode="clip"))
