"""Solve a batch of two-class problems to a violation that holds in float64.

Each round has the traced solver find a correction to the ledger's β, and then checks the result.
Rounds run in float32 while that gains ground, and in float64 after.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxclf._monitor import Monitor
from jaxclf._status import Status
from jaxclf._tuning import svc as tuning
from jaxclf.svc import _optimality as optimality
from jaxclf.svc import _working_set
from jaxclf.svc._ledger import Ledger
from jaxclf.svc._qp import Problem
from jaxclf.svc._sources import Advance, Source

_OPEN = -1
_FLOAT64_EPSILON = np.finfo(np.float64).eps
# float64 rounds in a row that may fail to halve the violation.
_PATIENCE = 3


class Batch(NamedTuple):
    """One problem in each row of every array. C is 0 for padding."""

    rows: np.ndarray
    y: np.ndarray
    C: np.ndarray
    beta: np.ndarray


class Solution(NamedTuple):
    beta: Any
    intercept: Any
    violation: Any
    objective: Any
    steps: Any
    status: Any


class Stopping(NamedTuple):
    tol: float
    max_steps: int | None
    monitor: Monitor


@np.errstate(invalid="ignore", over="ignore")  # overflow is found, and reported as a status
def solve(
    source: Source, batch: Batch, stopping: Stopping, report: Callable[[np.ndarray], None]
) -> Solution:
    """``report`` is given the violations as they fall."""
    tol, max_steps, monitor = stopping
    ledger = Ledger(source, *batch)
    sizes = np.count_nonzero(batch.C, axis=1)
    limit = np.minimum(tuning.stall_steps(sizes) if max_steps is None else max_steps, 2**31 - 1)
    typical_scale = ledger.error_scale.sum(1) / np.maximum(sizes, 1)
    in_float32 = source.fits_float32 and _suits_float32(batch.C, ledger.error_scale, typical_scale)
    steps, failures = np.zeros((2, len(sizes)), np.int64)
    violation = optimality.violation(*ledger.point)
    solvers: dict[np.dtype, Advance] = {}

    while True:
        rounding = _FLOAT64_EPSILON * ledger.error_scale.max(1) * _norms(ledger.beta)
        status = np.select(
            [
                np.isnan(violation + rounding) | (rounding == np.inf),
                (violation <= tol) & (4 * rounding <= tol),
                steps >= limit,
                (violation <= np.maximum(tol, rounding)) | (failures >= _PATIENCE),
                np.full(len(sizes), monitor.out_of_time),
            ],
            [
                Status.DIVERGED,
                Status.CONVERGED,
                Status.STALLED if max_steps is None else Status.STEP_LIMIT,
                Status.PRECISION_LIMIT,
                Status.TIME_LIMIT,
            ],
            _OPEN,
        )
        is_open = status == _OPEN
        if not is_open.any():
            break
        dtype: np.dtype[Any] = np.dtype(np.float32 if in_float32 else np.float64)
        allowed = np.minimum(limit, tuning.float32_steps(sizes)) if in_float32 else limit
        problem = _correction(ledger, tol, np.where(is_open, allowed - steps, 0), dtype)
        if dtype not in solvers:
            solvers[dtype] = source.solver(batch.rows, dtype)
        noise = (np.finfo(dtype).eps * typical_scale).astype(dtype)
        state = _run(solvers[dtype], problem, noise, monitor, report)

        finite = np.isfinite(state.gradient).all(1)
        ledger.add(problem.gradient, state, kept=is_open & (finite | (not in_float32)))
        steps += state.steps
        before, violation = violation, ledger.certify(tol, thorough=not monitor.out_of_time)
        failed = is_open & ~(violation <= np.maximum(before / 2, tol))
        if not in_float32:
            failures = np.where(failed, failures + 1, np.where(is_open, 0, failures))
        elif (failed | (violation > tol) & (steps >= allowed)).any() and not monitor.out_of_time:
            in_float32 = False
            ledger.forget_errors(violation > tol)
            violation = optimality.violation(*ledger.point)

    gave_up = np.isin(status, [Status.STALLED, Status.PRECISION_LIMIT])
    overlapping = np.isinf(batch.C).any(1) & ~optimality.separates(violation + 4 * rounding)
    status = np.where(gave_up & overlapping, Status.NOT_SEPARABLE, status)
    intercept = optimality.intercept(*ledger.point)
    return Solution(ledger.beta, intercept, violation.clip(0), ledger.objective, steps, status)


def _norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def _suits_float32(C: np.ndarray, error_scale: np.ndarray, typical_scale: np.ndarray) -> bool:
    used = typical_scale[C.any(1)]
    magnitudes = np.concatenate([C[(C > 0) & (C < np.inf)], used, [error_scale.max()]])
    in_range = (
        magnitudes.min() > 1 / tuning.FLOAT32_RANGE and magnitudes.max() < tuning.FLOAT32_RANGE
    )
    return bool(in_range and used.max() < tuning.FLOAT32_ERROR_SCALE)


def _correction(ledger: Ledger, tol: float, max_steps: np.ndarray, dtype: np.dtype) -> Problem:
    beta, gradient, lower, upper = ledger.point
    centred = gradient - optimality.midpoint(*ledger.point)[:, None]
    centred, lower, upper = (v.astype(dtype) for v in (centred, lower - beta, upper - beta))
    tols = np.full(len(beta), tuning.TOL_MARGIN * tol, dtype)
    return Problem(centred, lower, upper, tols, max_steps.astype(np.int32))


def _run(
    advance: Advance,
    problem: Problem,
    noise: np.ndarray,
    monitor: Monitor,
    report: Callable[[np.ndarray], None],
) -> _working_set.State:
    state = _working_set.init(problem)
    for most_sets in monitor.chunks(tuning.first_chunk(problem.gradient.shape[1])):
        state = advance(problem, state, most_sets, noise)
        report(state.violation)
        if not _working_set.unfinished(problem, state, noise).any():
            break
    return state
