"""Run a ladder of attempts from the host: each rung takes the queries that are still undecided."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxclf._core.threads import thread_map
from jaxclf._core.types import Rows
from jaxclf._tuning import knn as tuning
from jaxclf.knn._search import Neighbors

Answer: TypeAlias = tuple[Neighbors, np.ndarray]
"""(queries, k) neighbours in NumPy, and which of the queries they are right for."""


class Rung(NamedTuple):
    attempt: Callable[[Rows], Answer]
    query_tile: int
    """The most queries that it takes at once."""
    is_compiled: bool
    """Whether its batches must be padded to one of a few sizes."""


Ladder: TypeAlias = Callable[[int, bool], list[Rung]]
"""From k, and whether the neighbours must be in order, to rungs; the last decides every query."""


def climb(rungs: list[Rung], queries: Rows, numbers: np.ndarray, k: int) -> Neighbors:
    """The ``k`` neighbours of ``queries[numbers]``."""
    found = Neighbors(np.empty((len(numbers), k)), np.empty((len(numbers), k), np.intp))
    is_decided = np.zeros(len(numbers), bool)

    def answer(rung: Rung, size: int, batch: np.ndarray) -> tuple[np.ndarray, Answer]:
        padding = size - len(batch) if rung.is_compiled else 0
        return batch, rung.attempt(queries[np.pad(numbers[batch], (0, padding), mode="edge")])

    for rung in rungs:
        waiting = np.flatnonzero(~is_decided)
        if not len(waiting):
            break
        size = _tile_size(len(waiting), rung.query_tile)
        # Batches are interleaved, so that one speaks for the rest even among sorted queries.
        n_batches = -(-len(waiting) // size)
        batches = [waiting[first::n_batches] for first in range(n_batches)]
        threads = tuning.sizes().threads if n_batches > 1 else 0
        with thread_map(functools.partial(answer, rung, size), batches, threads) as answers:
            for batch, (best, decided) in answers:
                for whole, part in zip((*found, is_decided), (*best, decided), strict=True):
                    whole[batch] = part[: len(batch)]
                if is_decided[batch].mean() < tuning.GIVE_UP_BELOW:
                    break
    return found


def _tile_size(n_queries: int, largest: int) -> int:
    size = tuning.SMALLEST_QUERY_TILE
    while size * tuning.QUERY_TILE_GROWTH <= 2 * n_queries:
        size *= tuning.QUERY_TILE_GROWTH
    return min(size, largest)
