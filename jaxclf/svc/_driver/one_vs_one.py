"""Fit one-vs-one machines on one data set and kernel, for several weights and values of C."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxclf._core.memory import require_memory
from jaxclf._core.tiling import take
from jaxclf._core.types import Rows
from jaxclf.svc._driver import duplicates, grams, refine
from jaxclf.svc._driver.dense_gram import DenseGram
from jaxclf.svc._driver.machine import Machine, pair_totals
from jaxclf.svc._driver.pairs import Pairs
from jaxclf.svc._driver.refine import Outcome, Stopping
from jaxclf.svc._driver.route import Route
from jaxclf.svc._solver.dual import classification

# Of one fit: for each pair, and for each coefficient with its copies.
_BYTES_PER_PAIR, _BYTES_PER_COEFFICIENT = 200, 24


class Settings(NamedTuple):
    kernel: grams.AnyKernel
    cache_bytes: float
    shrinking: bool
    stopping: Stopping
    mesh: Mesh | None


class Fits:
    """A fit for each of some rising ``Cs`` and each row of ``weights``.

    A row of X whose weight is 0 takes no part. ``start`` holds coefficients for every row, as
    `Machine.spread` gives them.
    """

    def __init__(
        self,
        X: Any,
        codes: np.ndarray,
        weights: np.ndarray,
        Cs: Sequence[float],
        start: np.ndarray | None,
        settings: Settings,
    ):
        n_classes = int(codes.max()) + 1
        _require_room(len(Cs) * len(weights), n_classes, len(codes))
        self._X, self._Cs, self._kernel = X, Cs, settings.kernel
        # A wild row without weight would spoil the scales of the others.
        self._used = used = np.flatnonzero(weights.any(0))
        if len(used) < len(codes):
            X = X[np.ix_(used, used)] if isinstance(self._kernel, str) else take(X, used)
            codes, weights = codes[used], weights[:, used]
            start = None if start is None else start[:, used]
        self._codes, self._weights = codes, weights

        gram = grams.for_training(X, settings.kernel, settings.mesh)
        self._firsts = duplicates.find(gram.X, codes) if isinstance(gram, DenseGram) else None
        self._shifts = gram.centring_shifts()
        if self._firsts is not None:
            weights = duplicates.merge(weights, self._firsts)
            start = None if start is None else duplicates.merge(start, self._firsts)
        gram = grams.stored_if_faster(gram, n_classes, settings.cache_bytes)
        pairs = Pairs(codes, n_classes, weights)
        route = Route(gram, pairs.lengths, n_classes, settings.cache_bytes, settings.shrinking)
        with gram.scope():
            self._coefficients, self._outcomes = _solve(route, pairs, Cs, start, settings.stopping)

    def at(self, c: int, w: int) -> tuple[Machine, Outcome]:
        """The fit for ``Cs[c]`` and ``weights[w]``, with an outcome for each pair."""
        coefficients, codes = self._coefficients[c, w], self._codes
        outcome = Outcome(*(part[c].reshape(len(self._weights), -1)[w] for part in self._outcomes))
        if self._firsts is not None:
            shares = self._Cs[c], self._weights[w], self._firsts
            coefficients = duplicates.share_out(coefficients, *shares)
        own = np.flatnonzero(coefficients.any(0))
        own = own[np.argsort(codes[own], kind="stable")]
        n_support = np.bincount(codes[own], minlength=len(coefficients) + 1).astype(np.int32)
        support = self._used[own].astype(np.int32)
        vectors, intercepts = self._vectors(support), outcome.intercept
        machine = Machine(support, vectors, n_support, coefficients[:, own], intercepts)
        if self._shifts is not None:
            shifts = pair_totals(machine, machine.coefficients * self._shifts[own])
            machine = machine._replace(intercepts=intercepts - shifts)
        return machine, outcome

    def _vectors(self, support: np.ndarray) -> Rows:
        if isinstance(self._kernel, str):
            return np.empty((0, 0))
        vectors = take(self._X, support)
        # Integers would wrap in a caller's arithmetic. A kernel function gets its rows as given.
        is_integer = grams.product_form(self._kernel) and vectors.dtype.kind != "f"
        return vectors.astype(np.float64) if is_integer else vectors


def _require_room(n_fits: int, n_classes: int, n_rows: int) -> None:
    n_pairs = n_classes * (n_classes - 1) // 2
    require_memory(
        n_fits * (_BYTES_PER_PAIR * n_pairs + _BYTES_PER_COEFFICIENT * n_rows * n_classes),
        f"Fitting {n_pairs:,} pairs of classes" + (n_fits > 1) * f" {n_fits} times at once",
        "Use fewer classes, or fewer Cs and folds. Is y a label, and not a measurement?",
    )


def _solve(
    route: Route, pairs: Pairs, Cs: Sequence[float], start: np.ndarray | None, stopping: Stopping
) -> tuple[np.ndarray, Outcome]:
    """For each C, the coefficients and every problem's outcome."""
    shape = len(Cs), len(pairs.lengths)
    coefficients = np.zeros((len(Cs), *pairs.shape))
    outcomes = Outcome(*(np.zeros(shape, kind) for kind in 3 * [float] + 2 * [int]))
    batches = list(route.batches())
    progress = np.zeros((len(Cs), len(batches)))

    def solve_batch(number: int) -> None:
        def report(c: int, violations: np.ndarray) -> None:
            worst = max(np.fmax(violations, 0).max(), stopping.tol)
            share = math.log(max(2 / worst, 1)) / math.log(2 / min(stopping.tol, 1))
            progress[c, number] = 1 if worst == stopping.tol else share
            stopping.monitor.report(progress.mean(), f"violation {violations.max():.1e}")

        problems = batches[number]
        rows, y, weights, places = pairs.batch(problems)
        # One start serves all weights.
        beta = np.zeros_like(y) if start is None else start.take(places, mode="wrap") * (y != 0)
        duals = (classification(y, np.where(weights > 0, C, 0) * weights) for C in Cs)  # inf × 0
        for c, (solved, outcome) in enumerate(
            refine.solve(route, rows, duals, beta, stopping, report)
        ):
            coefficients[c].put(places[solved != 0], solved[solved != 0])
            for kept, found in zip(outcomes, outcome, strict=True):
                kept[c, problems] = found

    route.gram.share(solve_batch, range(len(batches)))
    return coefficients, outcomes
