"""Search each distinct row once: copies would tie, and no shortlist could hold them all."""

import functools
import math
from typing import NamedTuple

import numpy as np

from jaxclf._core.tiling import dense
from jaxclf._core.types import Rows
from jaxclf._tuning import knn as tuning
from jaxclf.knn._host_select import nearest_listed
from jaxclf.knn._rungs import Answer, Ladder, Rung


class Repeats(NamedTuple):
    """Runs of equal rows, in the order of their first rows."""

    members: np.ndarray
    """The index of every row, ascending within a run."""
    starts: np.ndarray
    counts: np.ndarray

    @property
    def firsts(self) -> np.ndarray:
        return self.members[self.starts]


def find_repeats(rows: Rows) -> Repeats | None:
    """None unless a sample shows that many rows have copies."""
    n_rows = rows.shape[0]
    if n_rows < tuning.REPEATS_FROM_ROWS:
        return None
    size = tuning.REPEAT_SAMPLE * math.isqrt(n_rows)
    sample = rows[np.random.default_rng(0).choice(n_rows, size, replace=False)]
    if size - len(np.unique(_hashes(_words(sample)))) < tuning.SAMPLED_REPEATS:
        return None

    # With the index in its lowest bits, a plain sort of the hashes does for a stable argsort.
    words, index_bits = _words(rows), n_rows.bit_length()
    keys = _hashes(words) >> index_bits << index_bits | np.arange(n_rows, dtype=np.uint64)
    members = (np.sort(keys) & (2**index_bits - 1)).astype(np.intp)
    # The rows themselves decide, so a collision can only split a run.
    is_new = np.ones(n_rows, bool)
    step = max(tuning.HOST_VALUES // words.shape[1], 1)
    for start in range(1, n_rows, step):
        tile = words.take(members[start - 1 : start + step], axis=0)
        is_new[start : start + step] = (tile[1:] != tile[:-1]).any(axis=1)
    starts = np.flatnonzero(is_new)
    order = members[starts].argsort()
    return Repeats(members, starts[order], np.diff(starts, append=n_rows)[order])


def with_repeats(distinct: Ladder, repeats: Repeats) -> Ladder:
    """A ladder for all the rows, from one for the first row of each run."""

    def attempt(rung: Rung, k: int, queries: Rows) -> Answer:
        (found, runs), decided = rung.attempt(queries)
        runs = np.where(decided[:, None], runs, 0)  # an undecided query may list padding
        counts, ranks = repeats.counts[runs], np.arange(runs.shape[1])
        # Ahead of a run are all the nearer rows, and the first row of each earlier run that ties.
        is_farther = np.ones(found.shape, bool)
        is_farther[:, 1:] = found[:, 1:] > found[:, :-1]
        ahead = np.where(is_farther, counts.cumsum(axis=1) - counts - ranks, 0)
        taken = np.clip(k - ranks - np.maximum.accumulate(ahead, axis=1), 0, counts).ravel()
        places = np.repeat(repeats.starts[runs].ravel() - (taken.cumsum() - taken), taken)
        indices = repeats.members[places + np.arange(len(places))]
        lengths = taken.reshape(runs.shape).sum(axis=1)
        return nearest_listed(k, lengths, np.repeat(found, taken), indices), decided

    def ladder(k: int, ordered: bool) -> list[Rung]:
        rungs = distinct(min(k, len(repeats.starts)), True)
        return [rung._replace(attempt=functools.partial(attempt, rung, k)) for rung in rungs]

    return ladder


def _words(rows: Rows) -> np.ndarray:
    """The rows' bits. Wider words would lose most of a round float's bits in `_hashes`."""
    return np.ascontiguousarray(dense(rows)).view(f"u{min(rows.dtype.itemsize, 4)}")


def _hashes(words: np.ndarray) -> np.ndarray:
    factors = np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)
    return np.einsum("ij,j->i", words, factors | 1)
