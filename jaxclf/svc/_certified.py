"""The solver for callers' traces: it has one dtype, and says when that cannot prove tol."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxclf._status import Status
from jaxclf._tuning import svc as tuning
from jaxclf.kernels import RBF
from jaxclf.svc import _optimality as optimality
from jaxclf.svc import _working_set
from jaxclf.svc._operators import Computed
from jaxclf.svc._qp import MOST_STEPS, Problem


class Result(NamedTuple):
    beta: Array
    gradient: Array
    violation: Array
    steps: Array
    status: Array


class _Round(NamedTuple):
    beta: Array
    gradient: Array
    violation: Array
    allowance: Array
    steps: Array
    number: Array
    gaining: Array


def solve(
    points: Computed,
    y: Array,
    lower: Array,
    upper: Array,
    start: Array | None,
    tol: Array,
    limit: Array,
) -> Result:
    """Solve in rounds, each of which ends by computing the gradient again from scratch."""
    plan = tuning.plan(*points.X.shape, easy=len(y) <= tuning.PRESUMED_EASY)
    every_row = jnp.arange(len(y), dtype=jnp.int32)
    epsilon = jnp.finfo(y.dtype).eps
    used = lower < upper
    scale = jnp.where(used, points.kernel.error_scale(points.norms, points.norms.max()), 0)
    noise = epsilon * scale.sum() / used.sum(dtype=y.dtype)

    def spread(beta: Array) -> Array:
        """For each row, the norm of the terms of its gradient, in units of its error scale."""
        if not isinstance(points.kernel, RBF):
            return jnp.linalg.norm(beta)
        squared = Computed(points.X, 2 * points.norms, RBF(2 * jnp.asarray(points.kernel.gamma)))
        # A row's own term always counts, though rounding can make a far row's come out as 0.
        return jnp.sqrt(jnp.maximum(squared.matvec(every_row, beta**2, plan.tile), beta**2))

    def next_round(last: _Round) -> _Round:
        # Round 0 takes no steps: it only measures a caller's starting point.
        steps_left = jnp.where(last.number > 0, limit - last.steps, 0)
        centred = last.gradient - optimality.midpoint(last.beta, last.gradient, lower, upper)
        aim = tuning.TOL_MARGIN * jnp.maximum(tol - last.allowance, tol / 4)
        problem = Problem(centred, lower - last.beta, upper - last.beta, aim, steps_left, noise)
        state = _working_set.run(points, problem, _working_set.init(problem), plan, MOST_STEPS)
        beta = optimality.add_within(last.beta, state.x, lower, upper, y.dtype)
        beta = optimality.balance(beta, lower, upper)
        gradient = points.matvec(every_row, beta, plan.tile) - y
        violation = optimality.violation(beta, gradient, lower, upper)
        error = epsilon * (scale * spread(beta) + jnp.abs(gradient + y) + 1)
        worst = jnp.maximum(
            optimality.extremes(beta, gradient + error, lower, upper)[0]
            - optimality.extremes(beta, gradient - error, lower, upper)[1],
            violation,
        )
        allowance = jnp.where(jnp.isinf(violation), 0, worst - violation)
        gaining = (last.number == 0) | ((violation < last.violation) & (violation > allowance / 4))
        steps = last.steps + state.steps
        return _Round(beta, gradient, violation, allowance, steps, last.number + 1, gaining)

    def proven(last: _Round) -> Array:
        return last.violation + last.allowance <= tol

    def unfinished(last: _Round) -> Array:
        more = last.gaining & (last.number < tuning.TRACED_ROUNDS) & (last.steps < limit)
        return (last.number == 0) | (more & ~proven(last) & ~jnp.isnan(last.violation))

    zero, nothing = jnp.int32(0), jnp.zeros((), y.dtype)
    beta, number = (jnp.zeros_like(y), zero + 1) if start is None else (start, zero)
    first = _Round(beta, -y, nothing + jnp.inf, nothing, zero, number, jnp.array(True))
    last = lax.while_loop(unfinished, next_round, first)
    overlapping = optimality.overlaps(last.violation + last.allowance, upper)
    status = jnp.select(
        [~jnp.isfinite(last.gradient).all(), proven(last), overlapping, last.steps >= limit],
        [Status.DIVERGED, Status.CONVERGED, Status.NOT_SEPARABLE, Status.STALLED],
        Status.PRECISION_LIMIT,
    )
    violation = jnp.maximum(last.violation, 0)
    return Result(last.beta, last.gradient, violation, last.steps, status.astype(jnp.int32))
