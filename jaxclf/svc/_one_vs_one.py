"""Many classes as one two-class problem for each pair, in LIBSVM's layout.

Pairs (i, j) with i < j come in lexical order, and class i is the positive side. Support vectors are
grouped by class. Of its K - 1 coefficients, a vector's for the pair with class j is in row j if j
is below its own class, and in row j - 1 if above.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxclf._memory import require_memory
from jaxclf._sharding import mesh_for
from jaxclf._status import Status
from jaxclf._tiling import dense
from jaxclf._types import Rows
from jaxclf.kernels import Kernel, Linear
from jaxclf.svc import _batches
from jaxclf.svc._batches import Task
from jaxclf.svc._device_source import DeviceSource
from jaxclf.svc._host_kernels import AnyKernel, is_narrow
from jaxclf.svc._host_source import HostSource, SparseLinearSource
from jaxclf.svc._rounds import Solution, Stopping
from jaxclf.svc._source import Limits, Source
from jaxclf.svc._twins import find_twins, merge, share_out

# Of a task and its solution: for each pair, and for each row in each pair.
_BYTES_PER_PAIR, _BYTES_PER_ROW = 1000, 56
_BYTES_PER_CELL = 12  # one float64 and one float32


class Machine(NamedTuple):
    """What predicting needs."""

    support: np.ndarray
    vectors: Rows
    n_support: np.ndarray
    coefficients: np.ndarray
    intercepts: np.ndarray


class Fit(NamedTuple):
    machine: Machine
    violations: np.ndarray
    objectives: np.ndarray
    steps: np.ndarray
    statuses: np.ndarray


class Trainer:
    """Fits machines on one data set and kernel, whose preparation all its fits share."""

    def __init__(
        self,
        X: Rows,
        codes: np.ndarray,
        n_classes: int,
        used: np.ndarray,
        kernel: AnyKernel,
        limits: Limits,
        device: Any,
    ):
        self._X, self._codes, self._n_classes = X, codes, n_classes
        self._kernel, self._device = kernel, device
        self._source: Source
        self._origin = self._twins = None
        if not used.all():
            # Unused rows are masked, but a wild one would still spoil the scales of the others.
            stand_ins = np.where(used, np.arange(len(used)), used.argmax())
            X = X[np.ix_(stand_ins, stand_ins)] if isinstance(kernel, str) else X[stand_ins]
        if isinstance(kernel, Kernel) and is_narrow(X):
            size = _BYTES_PER_CELL * X.shape[0] * X.shape[1]
            require_memory(size, "The solver's copies of X", "Use fewer rows or features.")
            X = dense(X)
            self._twins = find_twins(X, codes)
            self._source = DeviceSource(X, kernel, limits, mesh_for(device))
            self._origin = self._source.frame.origin
        elif isinstance(kernel, Linear):
            self._source = SparseLinearSource(X)
        else:
            self._source = HostSource(X, kernel, limits)

    def fit(
        self,
        C: float,
        weights: Sequence[np.ndarray],
        starts: Sequence[np.ndarray | None],
        stopping: Stopping,
    ) -> list[Fit]:
        """One fit for each vector of weights, in which a row whose weight is 0 takes no part.

        A start holds coefficients for every row, as `spread` gives them.
        """
        n_pairs = self._n_classes * (self._n_classes - 1) // 2
        n_bytes = _BYTES_PER_PAIR * n_pairs + _BYTES_PER_ROW * len(self._codes) * self._n_classes
        require_memory(
            len(weights) * n_bytes,
            f"Fitting {n_pairs:,} pairs of classes",
            "Use fewer classes: is y a label, and not a measurement?",
        )
        costs = [np.where(each > 0, float(C), 0) * each for each in weights]  # inf × 0 is NaN
        problems = [self._tasks(*problem) for problem in zip(costs, starts, strict=True)]
        contested = [task for tasks in problems for task in tasks if _has_both_sides(task)]
        solved = iter(self._solve(contested, stopping))
        return [
            self._collect(
                tasks, [next(solved) if _has_both_sides(t) else _walkover(t) for t in tasks]
            )
            for tasks in problems
        ]

    def _solve(self, tasks: list[Task], stopping: Stopping) -> list[Solution]:
        twins = self._twins
        if twins is None:
            return _batches.solve(self._source, tasks, stopping, self._device)
        merged = [merge(task, twins) for task in tasks]
        solutions = _batches.solve(self._source, merged, stopping, self._device)
        return [
            solution._replace(beta=share_out(solution.beta, task, twins))
            for solution, task in zip(solutions, tasks, strict=True)
        ]

    def _tasks(self, C: np.ndarray, start: np.ndarray | None) -> list[Task]:
        members = [np.flatnonzero((self._codes == c) & (C > 0)) for c in range(self._n_classes)]
        tasks = []
        for i, j in itertools.combinations(range(self._n_classes), 2):
            rows = np.sort(np.concatenate([members[i], members[j]]), kind="stable")
            first = self._codes[rows] == i
            beta = np.zeros(len(rows)) if start is None else start[np.where(first, j - 1, i), rows]
            tasks.append(Task(rows, np.where(first, 1.0, -1.0), C[rows], beta))
        return tasks

    def _vectors(self, support: np.ndarray) -> Rows:
        if isinstance(self._kernel, str):
            return np.empty((0, 0))
        # Integers would wrap in a caller's arithmetic. A kernel function gets its rows as given.
        is_integer = isinstance(self._kernel, Kernel) and self._X.dtype.kind != "f"
        return self._X[support].astype(np.float64) if is_integer else self._X[support]

    def _collect(self, tasks: list[Task], solutions: list[Solution]) -> Fit:
        coefficients = np.zeros((self._n_classes - 1, len(self._codes)))
        pairs = itertools.combinations(range(self._n_classes), 2)
        for (i, j), task, solution in zip(pairs, tasks, solutions, strict=True):
            coefficients[np.where(task.y > 0, j - 1, i), task.rows] = solution.beta
        support = np.flatnonzero(coefficients.any(0))
        support = support[np.argsort(self._codes[support], kind="stable")].astype(np.int32)
        intercepts, *diagnostics = map(np.array, list(zip(*solutions, strict=True))[1:])
        machine = Machine(
            support,
            self._vectors(support),
            np.bincount(self._codes[support], minlength=self._n_classes).astype(np.int32),
            coefficients[:, support],
            intercepts,
        )
        if isinstance(self._kernel, Linear) and self._origin is not None:
            moved_back = intercepts - normals(machine) @ self._origin
            machine = machine._replace(intercepts=moved_back)
        return Fit(machine, *diagnostics)


def _has_both_sides(task: Task) -> bool:
    return len(task.y) > 0 and task.y.min() < task.y.max()


def _walkover(task: Task) -> Solution:
    """A class with no weight loses to any other, everywhere."""
    return Solution(np.zeros(len(task.y)), task.y[:1].sum(), 0.0, 0.0, 0, Status.CONVERGED)


def spread(machine: Machine, n_rows: int) -> np.ndarray:
    """The coefficients with a column for every training row."""
    coefficients = np.zeros((len(machine.coefficients), n_rows))
    coefficients[:, machine.support] = machine.coefficients
    return coefficients


def class_slices(machine: Machine) -> list[slice]:
    ends = np.cumsum(machine.n_support)
    return [slice(end - count, end) for end, count in zip(ends, machine.n_support, strict=True)]


def by_opponent(machine: Machine) -> np.ndarray:
    """(vectors, K): each vector's coefficient against each class, and 0 against its own."""
    n_classes = len(machine.n_support)
    own = np.repeat(np.arange(n_classes), machine.n_support)
    table = np.zeros((len(own), n_classes))
    table[own[:, None] != np.arange(n_classes)] = machine.coefficients.T.ravel()
    return table


def normals(machine: Machine) -> np.ndarray:
    """The linear kernel's w for each pair."""
    vectors = machine.vectors.astype(np.float64)
    if isinstance(vectors, np.ndarray) and len(vectors):
        vectors -= vectors.mean(0)  # Σβ = 0, so this only keeps an offset from eating digits
    table = by_opponent(machine)
    parts = [table[part].T @ vectors[part] for part in class_slices(machine)]
    return np.array(
        [parts[i][j] + parts[j][i] for i, j in itertools.combinations(range(len(parts)), 2)]
    )
