"""The solver for callers' traces: it has one dtype, and says when that cannot prove tol."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxclf._core import devices
from jaxclf._core.forms import ProductForm
from jaxclf.svc._solver import block, status, working_set
from jaxclf.svc._solver.dual import Dual
from jaxclf.svc._solver.operators import Points

_MOST_ROUNDS = 6


class Result(NamedTuple):
    beta: Array
    gradient: Array
    violation: Array
    allowance: Array
    steps: Array
    rounds: Array
    status: Array


def solve(points: Points, dual: Dual, start: Array | None, tol: Array, max_steps: Array) -> Result:
    """Solve in rounds, each of which ends by computing the gradient again from scratch."""
    n_rows, dtype = len(dual.linear), dual.linear.dtype
    plan, limits = _plan(n_rows, dtype.itemsize), (max_steps, status.stall_steps(n_rows))
    epsilon = jnp.finfo(dtype).eps
    used = dual.lower < dual.upper
    norms = jnp.where(used, points.norms, 0)
    scale = jnp.where(used, points.form.error_scale(norms, norms.max()), 0)
    noise = epsilon * scale.sum() / used.sum(dtype=dtype)

    def spread(beta: Array) -> Array:
        """For each row, the norm of the terms of its gradient, in units of its error scale."""
        if not points.form.shift_invariant:
            return jnp.linalg.norm(beta)
        assert isinstance(points.form, ProductForm)
        form = dataclasses.replace(points.form, scale=2 * points.form.scale)
        squares = Points(points.X, 2 * points.norms, form).times(None, beta**2)
        # A row's own term always counts, though rounding can make a far row's come out as 0.
        return jnp.sqrt(jnp.maximum(squares, beta**2))

    def next_round(last: Result) -> Result:
        # Round 0 takes no steps: it only measures a caller's starting point.
        steps_left = jnp.where(last.rounds > 0, jnp.minimum(*limits) - last.steps, 0)
        goal = block.Goal(status.aim(tol, last.allowance), steps_left, noise)
        correction = dual.around(last.beta, last.gradient)
        state = working_set.run(points, correction, goal, plan, lambda *_: True)
        beta = dual.balance(dual.add(last.beta, state.x, dtype))
        products = points.times(None, beta)
        gradient = products + dual.linear
        violation = dual.violation(beta, gradient)
        error = epsilon * (scale * spread(beta) + abs(products) + abs(dual.linear))
        worst = dual.extremes(beta, gradient + error)[0] - dual.extremes(beta, gradient - error)[1]
        allowance = jnp.maximum(worst, 0) - jnp.maximum(violation, 0)
        stuck = (last.rounds > 0) & ~(violation < last.violation) | (
            last.rounds + 1 >= _MOST_ROUNDS
        )
        steps = last.steps + state.steps
        ending = status.ending(
            dual, violation, allowance, tol, stuck, steps, limits, ~jnp.isfinite(noise)
        )
        return Result(beta, gradient, violation, allowance, steps, last.rounds + 1, ending)

    zero, nothing = jnp.int32(0), jnp.zeros((), dtype)
    beta, rounds = (jnp.zeros_like(dual.linear), zero + 1) if start is None else (start, zero)
    first = Result(beta, dual.linear, nothing + jnp.inf, nothing, zero, rounds, zero + status.OPEN)
    last = lax.while_loop(lambda last: last.status == status.OPEN, next_round, first)
    return last._replace(violation=jnp.maximum(last.violation, 0))


def _plan(n_rows: int, itemsize: int) -> working_set.Plan:
    sizes: tuple[int, ...]
    if not devices.on_cpu():
        sizes = (8192, 2048) if n_rows > 16_384 else (2048,)
    elif n_rows <= 5120:
        sizes = (128 if n_rows <= 1024 else 384,)
    else:  # a 512-row float32 block about fills a core's second-level cache
        sizes = (2048 if n_rows < 12_000 else 4096 if n_rows < 150_000 else 16_384), 512
    size = min(sizes[-1], n_rows)
    budget = block.gradient_only(size, itemsize)

    def solve_block(operator: Points, rows: Array, dual: Dual, goal: block.Goal) -> Any:
        return block.solve(operator.block(rows), dual, goal, budget)

    # Gradient steps are slow to solve a block finely, and more so a large one.
    return working_set.Plan(sizes, solve_block, finest_aim=0.15 if size <= 128 else 0.3)
