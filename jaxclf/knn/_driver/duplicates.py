"""Search each distinct row once: its duplicates would tie, and crowd out every other candidate."""

import math
from collections.abc import Callable

import numpy as np

from jaxclf._core.types import Rows
from jaxclf.knn._driver.routes import HOST_VALUES, Job, Request, Route, nearest_listed
from jaxclf.knn._search import Neighbors

# A sample of 8√rows shows about 32 duplicates for each copy of a typical row, and two copies of
# each are enough to overflow the candidates.
_SAMPLE_PER_ROOT = 8
_SAMPLED_DUPLICATES = 64


def without_duplicates(rows: np.ndarray, search: Callable[[np.ndarray], Route]) -> Route:
    """``search`` the distinct rows if a sample shows many duplicates, and otherwise all of them."""
    size = min(_SAMPLE_PER_ROOT * math.isqrt(len(rows)), len(rows))
    sample = rows[np.random.default_rng(0).choice(len(rows), size, replace=False)]
    if (np.diff(np.sort(_hashes(sample))) == 0).sum() < _SAMPLED_DUPLICATES:
        return search(rows)
    members, starts, sizes = _runs(rows)
    distinct = search(rows.take(members[starts], axis=0))

    def expand(k: int, keys: np.ndarray, runs: np.ndarray) -> Neighbors:
        counts, ranks = sizes[runs], np.arange(runs.shape[1])
        # Ahead of a run are all the nearer rows, and the first row of each earlier run that ties.
        is_farther = np.ones(keys.shape, bool)
        is_farther[:, 1:] = keys[:, 1:] > keys[:, :-1]
        ahead = np.where(is_farther, counts.cumsum(axis=1) - counts - ranks, 0)
        taken = np.clip(k - ranks - np.maximum.accumulate(ahead, axis=1), 0, counts).ravel()
        places = np.repeat(starts[runs].ravel() - (taken.cumsum() - taken), taken)
        indices = members[places + np.arange(len(places))]
        lengths = taken.reshape(runs.shape).sum(axis=1)
        order = np.argsort(np.repeat(np.arange(len(runs)) * len(rows), lengths) + indices)
        return nearest_listed(k, lengths, np.repeat(keys, taken)[order], indices[order])

    def route(request: Request) -> Job:
        k = request.k
        find, batch, _ = distinct(Request(min(k, len(starts)), request.n_queries))
        return Job(lambda queries: expand(k, *find(queries)), min(batch, HOST_VALUES // k + 1))

    return route


def _runs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every index, in ascending runs of equal rows; and by first row, their starts and sizes."""
    # With the index in its lowest bits, a plain sort of the hashes does for a stable argsort.
    n_rows, index_bits = len(rows), len(rows).bit_length()
    keys = _hashes(rows) >> index_bits << index_bits | np.arange(n_rows, dtype=np.uint64)
    members = (np.sort(keys) & (2**index_bits - 1)).astype(np.intp)
    # The rows themselves decide, so a collision can only split a run.
    is_new = np.ones(n_rows, bool)
    step = max(HOST_VALUES // rows.shape[1], 1)
    for start in range(1, n_rows, step):
        tile = rows.take(members[start - 1 : start + step], axis=0)
        is_new[start : start + step] = (tile[1:] != tile[:-1]).any(axis=1)
    starts = np.flatnonzero(is_new)
    order = members[starts].argsort()
    return members, starts[order], np.diff(starts, append=n_rows)[order]


def _hashes(rows: Rows) -> np.ndarray:
    # Wider words would lose most of a round float's bits.
    words = rows.view(f"u{min(rows.dtype.itemsize, 4)}")
    factors = np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)
    return np.einsum("ij,j->i", words, factors | 1)
