"""Pack two-class problems of many sizes into a few shapes, and solve them on every core."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxclf._devices import working_on
from jaxclf._threads import thread_map
from jaxclf._tuning import svc as tuning
from jaxclf.svc import _rounds
from jaxclf.svc._rounds import Batch, Solution, Stopping
from jaxclf.svc._source import Source


class Task(NamedTuple):
    """One two-class problem on some rows of a source, listed in rising order."""

    rows: np.ndarray
    y: np.ndarray
    C: np.ndarray
    beta: np.ndarray
    """Where to start; it need not be feasible."""


def solve(source: Source, tasks: Sequence[Task], stopping: Stopping, device: Any) -> list[Solution]:
    """A solution for each task. Threads do not inherit the device, so it is named again."""
    lengths = np.array([len(task.rows) for task in tasks])
    # Tasks on most of the rows need no copy of them, and share their code with a fit on all.
    masked = source.masks_rows or lengths.min() > tuning.MASKED_SHARE * source.n_rows
    groups = list(_groups(source, np.full_like(lengths, source.n_rows) if masked else lengths))
    progress = np.zeros(len(tasks))

    def solve_group(group: tuple[np.ndarray, tuple[int, int]]) -> list[Solution]:
        members, shape = group

        def report(violations: np.ndarray) -> None:
            violations = np.fmax(violations[: len(members)], 0)
            digits = math.log(2 / min(stopping.tol, 1))
            progress[members] = np.clip(np.log(2 / violations.clip(stopping.tol)) / digits, 0, 1)
            stopping.monitor.report(progress.mean(), f"violation {violations.max():.1e}")

        batch, places = _pack(source, [tasks[t] for t in members], shape, masked)
        with working_on(device):
            beta, *rest = _rounds.solve(source, batch, stopping, report)
        return [Solution(beta[p, at], *(v[p] for v in rest)) for p, at in enumerate(places)]

    # A waiting thread hears Ctrl-C at once, however long a step of a large problem takes.
    inline = min(source.workers, len(groups)) == 1 and source.n_rows < tuning.LARGE_PROBLEM
    try:
        with thread_map(solve_group, groups, 0 if inline else source.workers) as solved:
            results = list(solved)
    except BaseException:
        stopping.monitor.cancel()
        raise
    order = np.concatenate([members for members, _ in groups])
    solutions = [solution for result in results for solution in result]
    return [solutions[i] for i in np.argsort(order)]


def _groups(source: Source, lengths: np.ndarray) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
    """The tasks of each batch, and its shape. Each shape is a compilation, so they are few."""
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        longest = int(lengths[waiting[0]])
        n_rows = len(source.scales.own) if source.masks_rows else tuning.padded_rows(longest)
        alike = tuning.share_a_shape(lengths[waiting])
        size = tuning.batch_size(alike, n_rows, source.row_width, source.workers)
        n_batches = -(-alike // size)
        for members in np.array_split(waiting[:alike], n_batches):
            yield members, (size, n_rows)
        waiting = waiting[alike:]


def _pack(
    source: Source, tasks: list[Task], shape: tuple[int, int], masked: bool
) -> tuple[Batch, list[Any]]:
    """The batch, and where each task's rows are in it."""
    padding = np.minimum(np.arange(shape[1], dtype=np.int32), len(source.scales.own) - 1)
    batch = Batch(np.tile(padding, (shape[0], 1)), *np.zeros((3, *shape)))
    places = [task.rows if masked else slice(len(task.rows)) for task in tasks]
    for p, (task, place) in enumerate(zip(tasks, places, strict=True)):
        for packed, values in zip(batch, task, strict=True):
            packed[p, place] = values
    return batch, places
