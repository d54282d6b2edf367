"""Fit one-vs-one machines on one data set and kernel, for several weights and values of C."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxclf._core.memory import require_memory
from jaxclf._core.tiling import dense
from jaxclf._core.types import Rows
from jaxclf._tuning.svc import worth_sampling
from jaxclf.kernels import Kernel, Linear
from jaxclf.svc import _batches
from jaxclf.svc._device_source import DeviceSource
from jaxclf.svc._host_kernels import AnyKernel, is_narrow
from jaxclf.svc._host_source import HostSource
from jaxclf.svc._machine import Machine, normals
from jaxclf.svc._pairs import Pairs
from jaxclf.svc._rounds import Outcome, Stopping
from jaxclf.svc._separation import looks_separated
from jaxclf.svc._source import Limits, Source
from jaxclf.svc._twins import find_twins, merge, share_out

# Of one fit: for each pair, and for each coefficient with its copies.
_BYTES_PER_PAIR, _BYTES_PER_COEFFICIENT = 200, 24
_BYTES_PER_CELL = 12  # one float64 and one float32


class Settings(NamedTuple):
    kernel: AnyKernel
    limits: Limits
    stopping: Stopping
    mesh: Mesh | None


class Fits:
    """A fit for each of some rising ``Cs`` and each row of ``weights``.

    A row of X whose weight is 0 takes no part. ``start`` holds coefficients for every row, as
    `spread` gives them.
    """

    def __init__(
        self,
        X: Rows,
        codes: np.ndarray,
        weights: np.ndarray,
        Cs: Sequence[float],
        start: np.ndarray | None,
        settings: Settings,
    ):
        self._X, self._codes, self._weights, self._Cs = X, codes, weights, Cs
        self._kernel = settings.kernel
        n_classes = int(codes.max()) + 1
        _require_room(len(Cs) * len(weights), n_classes, len(codes))
        source, self._twins = _source_for(X, codes, weights.max(0), Cs[0], settings)
        self._origin = source.frame.origin if isinstance(source, DeviceSource) else None
        start = np.zeros((n_classes - 1, len(codes))) if start is None else start
        if self._twins is not None:
            weights, start = merge(weights, self._twins), merge(start, self._twins)
        pairs = Pairs(codes, n_classes, weights)
        solved = _batches.solve(source, pairs, Cs, start, settings.stopping)
        self._coefficients, self._outcomes = solved

    def at(self, c: int, w: int) -> tuple[Machine, Outcome]:
        """The fit for ``Cs[c]`` and ``weights[w]``, with an outcome for each pair."""
        coefficients, codes = self._coefficients[c, w], self._codes
        outcome = Outcome(*(part[c].reshape(len(self._weights), -1)[w] for part in self._outcomes))
        if self._twins is not None:
            coefficients = share_out(coefficients, self._Cs[c], self._weights[w], self._twins)
        support = np.flatnonzero(coefficients.any(0))
        support = support[np.argsort(codes[support], kind="stable")].astype(np.int32)
        n_support = np.bincount(codes[support], minlength=len(coefficients) + 1).astype(np.int32)
        vectors, intercepts = self._vectors(support), outcome.intercept
        machine = Machine(support, vectors, n_support, coefficients[:, support], intercepts)
        if isinstance(self._kernel, Linear) and self._origin is not None:
            machine = machine._replace(intercepts=intercepts - normals(machine) @ self._origin)
        return machine, outcome

    def _vectors(self, support: np.ndarray) -> Rows:
        if isinstance(self._kernel, str):
            return np.empty((0, 0))
        # Integers would wrap in a caller's arithmetic. A kernel function gets its rows as given.
        is_integer = isinstance(self._kernel, Kernel) and self._X.dtype.kind != "f"
        return self._X[support].astype(np.float64) if is_integer else self._X[support]


def _require_room(n_fits: int, n_classes: int, n_rows: int) -> None:
    n_pairs = n_classes * (n_classes - 1) // 2
    require_memory(
        n_fits * (_BYTES_PER_PAIR * n_pairs + _BYTES_PER_COEFFICIENT * n_rows * n_classes),
        f"Fitting {n_pairs:,} pairs of classes" + (n_fits > 1) * f" {n_fits} times at once",
        "Use fewer classes, or fewer Cs and folds. Is y a label, and not a measurement?",
    )


def _source_for(
    X: Rows, codes: np.ndarray, weights: np.ndarray, C: float, settings: Settings
) -> tuple[Source, np.ndarray | None]:
    """The source of kernel values, and the twins if rows are to be merged."""
    kernel, limits, _, mesh = settings
    used = weights > 0
    if not used.all():
        # Unused rows are masked, but a wild one would still spoil the scales of the others.
        stand_ins = np.where(used, np.arange(len(used)), used.argmax())
        X = X[np.ix_(stand_ins, stand_ins)] if isinstance(kernel, str) else X[stand_ins]
    if isinstance(kernel, Kernel) and is_narrow(X):
        size = _BYTES_PER_CELL * X.shape[0] * X.shape[1]
        require_memory(size, "The solver's copies of X", "Use fewer rows or features.")
        X = dense(X)
        largest_pair = np.sort(np.bincount(codes))[-2:].sum()
        separated = worth_sampling(largest_pair) and looks_separated(X, codes, weights, kernel, C)
        return DeviceSource(X, kernel, limits, mesh, separated), find_twins(X, codes)
    return HostSource(X, kernel, limits), None
