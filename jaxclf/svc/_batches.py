"""Pack two-class problems of many sizes into a few shapes, and solve them on every core."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxclf._core.threads import thread_map
from jaxclf._core.tiling import pad_rows
from jaxclf._tuning import svc as tuning
from jaxclf.svc import _rounds
from jaxclf.svc._pairs import Pairs
from jaxclf.svc._rounds import Batch, Outcome, Stopping
from jaxclf.svc._source import Source


def solve(
    source: Source, pairs: Pairs, Cs: Sequence[float], start: np.ndarray, stopping: Stopping
) -> tuple[np.ndarray, Outcome]:
    """For each of these rising Cs, the coefficients and every problem's outcome."""
    lengths = pairs.lengths
    # Problems on most of the rows need no copy of them, and share their code with a fit on all.
    masked = source.masks_rows or lengths.min() > tuning.MASKED_SHARE * source.n_rows
    groups = list(_groups(source, np.full_like(lengths, source.n_rows) if masked else lengths))
    coefficients = np.zeros((len(Cs), *pairs.shape))
    outcomes = Outcome(
        *(np.zeros((len(Cs), len(lengths)), kind) for kind in 3 * [float] + 2 * [int])
    )
    Cs_done, progress = np.zeros((2, len(lengths)))

    def solve_group(group: tuple[np.ndarray, tuple[int, int]]) -> None:
        members, (size, width) = group

        def report(violations: np.ndarray) -> None:
            violations = np.fmax(violations[: len(members)], 0)
            digits = math.log(2 / min(stopping.tol, 1))
            share = np.clip(np.log(2 / violations.clip(stopping.tol)) / digits, 0, 1)
            progress[members] = (Cs_done[members] + share) / len(Cs)
            stopping.monitor.report(progress.mean(), f"violation {violations.max():.1e}")

        if masked:
            rows = np.broadcast_to(np.arange(width), (len(members), width))
        else:
            rows = pairs.rows(members, width)
        batch, places = pairs.pack(members, rows, start)
        batch = _filled(batch, size, source)
        for c, (beta, outcome) in enumerate(_rounds.solve(source, batch, Cs, stopping, report)):
            coefficients[c].put(places, beta[batch.y != 0])
            for kept, found in zip(outcomes, outcome, strict=True):
                kept[c, members] = found[: len(members)]
            Cs_done[members] += 1

    # A waiting thread hears Ctrl-C at once, however long a step of a large problem takes.
    inline = min(source.workers, len(groups)) == 1 and source.n_rows < tuning.LARGE_PROBLEM
    with thread_map(solve_group, groups, 0 if inline else source.workers) as solved:
        list(solved)
    return coefficients, outcomes


def _filled(batch: Batch, size: int, source: Source) -> Batch:
    """With ``size`` problems, and padding that lists rows of the source, in order where it can."""
    rows = pad_rows(batch.rows, size, source.n_rows)
    padding = np.minimum(np.arange(rows.shape[1]), len(source.scales.own) - 1)
    rows = np.where(rows < source.n_rows, rows, padding).astype(np.int32)
    return Batch(rows, *(pad_rows(part, size) for part in batch[1:]))


def _groups(source: Source, lengths: np.ndarray) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
    """The problems of each batch, and its shape. Each shape is a compilation, so they are few."""
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        longest = int(lengths[waiting[0]])
        alike = tuning.share_a_shape(lengths[waiting])
        n_rows = len(source.scales.own) if source.masks_rows else tuning.padded_rows(longest, alike)
        size = tuning.batch_size(alike, n_rows, source.row_width(n_rows), source.workers)
        n_batches = -(-alike // size)
        for members in np.array_split(waiting[:alike], n_batches):
            yield members, (size, n_rows)
        waiting = waiting[alike:]
