"""Solve a batch of two-class problems to a violation that holds in float64.

Each round has the traced solver find a correction to the ledger's β, and then checks the result.
Rounds run in float32 while that gains ground, and in float64 after.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxclf._core.monitor import Monitor
from jaxclf._status import Status
from jaxclf._tuning import svc as tuning
from jaxclf.svc import _optimality as optimality
from jaxclf.svc import _working_set
from jaxclf.svc._advance import Advance
from jaxclf.svc._ledger import Ledger
from jaxclf.svc._qp import MOST_STEPS, Problem
from jaxclf.svc._source import Scales, Source

_OPEN = -1
# Another order of summation must find about the same violation, so rounding must be well below tol.
_ROUNDINGS_IN_TOL = 8


class Batch(NamedTuple):
    """One problem in each row of every array. Padding has no weight."""

    rows: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    beta: np.ndarray
    """Where to start; it need not be feasible."""


class Outcome(NamedTuple):
    """One entry for each problem."""

    intercept: np.ndarray
    violation: np.ndarray
    objective: np.ndarray
    steps: np.ndarray
    status: np.ndarray


class Stopping(NamedTuple):
    tol: float
    max_steps: int | None
    monitor: Monitor


Report = Callable[[np.ndarray], None]
"""Is given the violations as they fall."""


def solve(
    source: Source, batch: Batch, Cs: Sequence[float], stopping: Stopping, report: Report
) -> Iterator[tuple[np.ndarray, Outcome]]:
    """β and the outcome at each of these rising Cs. Each carries on from the one before."""
    access = source.access(batch.rows)
    solver = functools.lru_cache(1)(access.solver)

    def costs(C: float) -> np.ndarray:
        return np.where(batch.weights > 0, C, 0) * batch.weights  # inf × 0 is NaN

    # Overflow is found, and reported as a status.
    with np.errstate(all="ignore"):
        scales, products = source.scales, access.products
        ledger = Ledger(scales, products, batch.rows, batch.y, costs(Cs[0]), batch.beta)
    for C in Cs:
        with np.errstate(all="ignore"):
            ledger.widen(costs(C))
            outcome = _converge(ledger, source, solver, stopping, report)
        yield ledger.beta, outcome


def _converge(
    ledger: Ledger,
    source: Source,
    solver: Callable[[np.dtype, bool], Advance],
    stopping: Stopping,
    report: Report,
) -> Outcome:
    tol, max_steps, monitor = stopping
    costs = ledger.upper - ledger.lower
    sizes = np.count_nonzero(costs, axis=1)
    limit = np.minimum(
        tuning.stall_steps(sizes) if max_steps is None else min(max_steps, MOST_STEPS), MOST_STEPS
    )
    in_float32 = source.fits_float32 and _suits_float32(costs, source.scales)
    steps, failures = np.zeros((2, len(sizes)), np.int64)
    violation = ledger.certify(tol, thorough=False)

    while True:
        status = _status(ledger, violation, stopping, steps >= limit, failures >= tuning.PATIENCE)
        is_open = status == _OPEN
        if not is_open.any():
            intercept, violation = optimality.intercept(*ledger.point), violation.clip(0)
            return Outcome(intercept, violation, ledger.objective, steps, status)
        if (
            in_float32
            and (is_open & ((failures > 0) | (steps >= tuning.float32_steps(sizes)))).any()
        ):
            in_float32, failures = False, np.zeros_like(failures)
            ledger.forget_errors(is_open)

        n_free = optimality.is_free(ledger.beta, ledger.lower, ledger.upper).sum(1)
        easy = tuning.is_easy(steps[is_open], n_free[is_open], costs.shape[1], source.separated)
        allowed = np.minimum(limit, tuning.float32_steps(sizes)) if in_float32 else limit
        if easy:
            allowed = np.minimum(allowed, 2 * steps + tuning.EASY_STEPS)
        dtype = np.dtype(np.float32 if in_float32 else np.float64)
        problem = _correction(
            ledger, source.scales, tol, np.where(is_open, allowed - steps, 0), dtype
        )
        first = tuning.FIRST_EASY_SETS if easy and in_float32 else 1
        state = _run(solver(dtype, easy), problem, monitor.chunks(first), report)

        # An overflow in float32 says nothing about float64, so that round is only dropped.
        kept = is_open & np.isfinite(state.gradient).all(1) if in_float32 else is_open
        ledger.add(problem.gradient, state, kept)
        steps += state.steps
        before, violation = violation, ledger.certify(tol, thorough=not monitor.out_of_time)
        gained = (violation <= before / 2) | (steps >= allowed) | monitor.out_of_time
        failures = np.where(is_open, np.where(gained, 0, failures + 1), failures)


def _status(
    ledger: Ledger, violation: np.ndarray, stopping: Stopping, spent: np.ndarray, stuck: np.ndarray
) -> np.ndarray:
    """The first ending that applies to each problem."""
    rounding = ledger.rounding
    stuck = stuck | (violation <= np.maximum(stopping.tol, rounding))
    gave_up = stuck | (spent & (stopping.max_steps is None))
    endings = {
        Status.DIVERGED: np.isnan(violation) | ~np.isfinite(rounding),
        Status.CONVERGED: np.maximum(violation, _ROUNDINGS_IN_TOL * rounding) <= stopping.tol,
        Status.NOT_SEPARABLE: optimality.margin_is_lost(rounding, ledger.upper)
        | (gave_up & optimality.overlaps(violation, ledger.upper)),
        Status.STALLED if stopping.max_steps is None else Status.STEP_LIMIT: spent,
        Status.PRECISION_LIMIT: stuck,
        Status.TIME_LIMIT: np.full(len(spent), stopping.monitor.out_of_time),
    }
    return np.select(list(endings.values()), list(endings), _OPEN)


def _suits_float32(C: np.ndarray, scales: Scales) -> bool:
    finite = np.where(np.isinf(C), 0, C)
    sizes = np.append(finite[finite > 0], [scales.typical, scales.own.max()])
    gradient_error = scales.typical * np.linalg.norm(finite, axis=1).max()
    return bool(
        max(sizes.max(), 1 / sizes.min()) < tuning.FLOAT32_RANGE
        and scales.typical < tuning.FLOAT32_KERNEL_ERROR
        and gradient_error < tuning.FLOAT32_GRADIENT_ERROR
    )


def _correction(
    ledger: Ledger, scales: Scales, tol: float, max_steps: np.ndarray, dtype: np.dtype
) -> Problem:
    beta, gradient, lower, upper = ledger.point
    centred = gradient - optimality.midpoint(*ledger.point)[:, None]
    centred, lower, upper = (v.astype(dtype) for v in (centred, lower - beta, upper - beta))
    tols = np.full(len(beta), tuning.TOL_MARGIN * tol, dtype)
    noise = np.full_like(tols, tuning.NOISE_FACTOR * float(np.finfo(dtype).eps) * scales.typical)
    return Problem(centred, lower, upper, tols, max_steps.astype(np.int32), noise)


def _run(
    advance: Advance,
    problem: Problem,
    chunks: Iterator[int],
    report: Report,
) -> _working_set.State:
    state = _working_set.init(problem)
    for most_sets in chunks:
        state = advance(problem, state, most_sets)
        report(state.violation)
        if not _working_set.unfinished(problem, state).any():
            break
    return state
