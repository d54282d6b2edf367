"""Projected gradient on a dense quadratic over box ∩ hyperplane. It knows nothing of kernels."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxclf._core.products import matmul
from jaxclf._core.types import Numeric
from jaxclf.svc._momentum import MomentumState, restarted_momentum
from jaxclf.svc._optimality import violation
from jaxclf.svc._projection import project

MOST_STEPS = 2**31 - 1
"""The largest count that the solver's int32 counters hold."""

# A step this many boxes long loses the box's digits when it is projected back.
_LONGEST_STEP = 16


class Problem(NamedTuple):
    """Minimise ½ xᵀKx + gradientᵀx over ``lower ≤ x ≤ upper`` and Σx = 0, from x = 0.

    x is a correction to multipliers found earlier, so rounding is relative to the correction: that
    is how float32 refines a float64 solution.
    """

    gradient: Numeric
    lower: Numeric
    upper: Numeric
    tol: Numeric
    max_steps: Numeric
    noise: Numeric
    """The gradient's rounding error for ‖x‖ = 1; aiming below it is wasted."""

    def violation(self, x: Array, gradient: Array) -> Array:
        return violation(x, gradient, self.lower, self.upper)


class _Iterate(NamedTuple):
    x: Array
    gradient: Array
    momentum: MomentumState
    multiplier: Array  # of the hyperplane: it starts each projection near its answer
    steps: Array


def solve(K: Array, problem: Problem, check_every: int) -> tuple[Array, Array, Array]:
    """An x no worse than 0, its gradient, and the number of steps taken."""
    zero = jnp.zeros_like(problem.gradient)
    optimizer = _optimizer_for(K, problem)

    def step(_: Array, it: _Iterate) -> _Iterate:
        updates, momentum = optimizer.update(it.gradient, it.momentum, it.x)
        point = optax.apply_updates(it.x, updates)
        x, shift = project(point, problem.lower, problem.upper, it.multiplier * momentum.step_size)
        gradient = problem.gradient + matmul(K, x)
        return _Iterate(x, gradient, momentum, shift / momentum.step_size, it.steps + 1)

    def unfinished(it: _Iterate) -> Array:
        return (problem.violation(it.x, it.gradient) > problem.tol) & (it.steps < problem.max_steps)

    def run(it: _Iterate) -> _Iterate:
        return lax.fori_loop(0, jnp.minimum(check_every, problem.max_steps - it.steps), step, it)

    start = _Iterate(zero, problem.gradient, optimizer.init(zero), zero[0], jnp.int32(0))
    x, gradient, _, _, steps = lax.while_loop(unfinished, run, start)

    # Momentum is not monotone. If it ended uphill, go back to the lowest point on the way to x.
    slope, bend = matmul(jnp.stack([problem.gradient, gradient - problem.gradient]), x)
    share = jnp.where(slope + bend / 2 <= 0, 1, jnp.where(slope < 0, -slope / bend, 0))
    return share * x, problem.gradient + share * (gradient - problem.gradient), steps


def _optimizer_for(K: Array, problem: Problem) -> optax.GradientTransformation:
    limits = jnp.finfo(K.dtype)
    size = jnp.abs(K.diagonal()).max() + limits.tiny**0.5
    gap = problem.violation(jnp.zeros_like(problem.gradient), problem.gradient)
    width = (problem.upper - problem.lower).max()
    largest_step = jnp.minimum(_LONGEST_STEP * width / jnp.abs(gap), 1 / (limits.eps * size))
    # The mean curvature within the hyperplane: too bold a start, which the first step corrects.
    curvature = K.diagonal().mean() - matmul(K, jnp.ones(len(K), K.dtype)).mean() / len(K)
    return restarted_momentum(1 / jnp.maximum(curvature, 1 / largest_step), largest_step)
