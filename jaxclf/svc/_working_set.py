"""The solver's traced core: choose rows, solve for them alone, and update every gradient.

A working set is solved by the same loop on a smaller one, until gradient steps take over. The outer
set, the shortlist, is this solver's shrinking: rows outside it cost nothing until it is solved.

`step` is plain Python around jitted pieces, so it also runs untraced on an operator on the host.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxclf._core.products import matmul
from jaxclf._core.types import Numeric
from jaxclf._tuning import svc as tuning
from jaxclf._tuning.svc import Plan
from jaxclf.svc import _exact_steps, _qp
from jaxclf.svc._operators import Computed, Operator, Stored, largest
from jaxclf.svc._optimality import add_within, is_free, margin_is_lost, midpoint
from jaxclf.svc._qp import Problem

# Scores are in units of the violation. This one ranks below any row that can move.
_LOWEST_SCORE = -1e6


class State(NamedTuple):
    x: Numeric
    gradient: Numeric
    recent: Numeric
    """Rows that entered the last working set; keeping them for the next stops zigzagging."""
    violation: Numeric
    travel: Numeric
    """Σ|change| over all steps, which the gradient's rounding error grows with."""
    steps: Numeric
    stuck: Numeric


def init(problem: Problem) -> State:
    xp = problem.gradient.__array_namespace__()
    x = xp.zeros_like(problem.gradient)
    violation = problem.violation(x, problem.gradient)
    zero = xp.zeros_like(violation)
    return State(x, problem.gradient, x > 0, violation, zero, zero.astype("int32"), zero > 0)


def unfinished(problem: Problem, state: State) -> Numeric:
    floor = _noise_floor(problem, state)
    open_gap = (state.violation > problem.tol) & (state.violation > floor)
    hopeless = state.stuck | margin_is_lost(floor, problem.upper)
    return open_gap & (state.steps < problem.max_steps) & ~hopeless


def _noise_floor(problem: Problem, state: State) -> Numeric:
    return problem.noise * (state.x * state.x).sum(-1) ** 0.5


def run(
    operator: Operator, problem: Problem, state: State, plan: Plan, most_sets: Numeric
) -> State:
    """Take steps until the problem is finished, but at most ``most_sets``."""
    return lax.while_loop(
        lambda carry: unfinished(problem, carry[0]) & (carry[1] < most_sets),
        lambda carry: (step(operator, problem, carry[0], plan), carry[1] + 1),
        (state, jnp.int32(0)),
    )[0]


def step(operator: Operator, problem: Problem, state: State, plan: Plan) -> State:
    """Solve one working set."""
    innermost = len(plan.sizes) == 1
    aim = tuning.block_aim if innermost else tuning.shortlist_aim
    rows, recent, part = _choose(problem, state, plan.sizes[0], aim)
    if innermost:
        delta, steps = _solve_block(operator.block(rows, rows), part, plan.check_every)
    else:
        inner = _shortlisted(operator, rows, plan.store_shortlist)
        delta, steps = _solve_shortlist(inner, part, plan._replace(sizes=plan.sizes[1:]))
    x, delta = _move(problem, state.x, rows, delta)
    return _record(problem, state, x, recent, delta, operator.matvec(rows, delta, plan.tile), steps)


def _shortlisted(operator: Operator, rows: Array, store: bool) -> Operator:
    if isinstance(operator, Computed) and not store:
        return operator.take(rows)
    return Stored(operator.block(rows, rows))


@functools.partial(jax.jit, static_argnames=["size", "aim"])
def _choose(
    problem: Problem, state: State, size: int, aim: Callable[[Array, int], Array]
) -> tuple[Array, Array, Problem]:
    """A working set, its newcomers, and its own problem."""
    x, lower, upper = state.x, problem.lower, problem.upper
    # Only differences between gradients matter, and they keep more digits near 0.
    gradient = state.gradient - midpoint(x, state.gradient, lower, upper)
    tol = tuning.TOL_MARGIN * jnp.maximum(problem.tol, _noise_floor(problem, state))
    if size == len(x):
        rows, recent = jnp.arange(size, dtype=jnp.int32), state.recent
    else:
        rows, recent = _select(problem, state, gradient / state.violation, size)
        tol = jnp.maximum(tol, aim(state.violation, size))
    room, steps_left = ((lower - x)[rows], (upper - x)[rows]), problem.max_steps - state.steps
    return rows, recent, Problem(gradient[rows], *room, tol, steps_left, problem.noise)


def _select(problem: Problem, state: State, score: Array, size: int) -> tuple[Array, Array]:
    """A quarter each of the worst violators from both ends, then free rows, then more violators."""
    falling = jnp.where(state.x > problem.lower, score, -jnp.inf).clip(_LOWEST_SCORE)
    rising = jnp.where(state.x < problem.upper, -score, -jnp.inf).clip(_LOWEST_SCORE)
    first = largest(falling, size // 4)
    second = largest(rising.at[first].set(-jnp.inf), size // 4)
    newcomers = jnp.concatenate([first, second])
    # Measured from where each end was cut off, so that the rest comes from both ends too.
    cuts = jnp.stack([falling[first[-1]], rising[second[-1]]])
    cuts = jnp.where(cuts > _LOWEST_SCORE, cuts, 0)
    rest = jnp.maximum(falling - cuts[0], rising - cuts[1])
    rest += is_free(state.x, problem.lower, problem.upper) * jnp.where(state.recent, 4, 2)
    others = largest(rest.at[newcomers].set(-jnp.inf), size - len(newcomers))
    recent = jnp.zeros_like(state.recent).at[newcomers].set(True)
    return jnp.concatenate([newcomers, others]), recent


@functools.partial(jax.jit, static_argnames="plan")
def _solve_shortlist(operator: Operator, problem: Problem, plan: Plan) -> tuple[Array, Array]:
    most_sets = tuning.BLOCKS_PER_SHORTLIST[problem.gradient.itemsize]
    state = run(operator, problem, init(problem), plan, most_sets)
    return state.x, state.steps


@functools.partial(jax.jit, static_argnames="check_every")
def _solve_block(K: Array, problem: Problem, check_every: int) -> tuple[Array, Array]:
    """Gradient steps; and if they run out, exact ones, which only float64 has the digits for."""
    most_steps = tuning.BLOCK_STEPS[K.itemsize]
    limited = problem._replace(max_steps=jnp.minimum(problem.max_steps, most_steps))
    x, gradient, steps = _qp.solve(K, limited, check_every)
    if K.dtype != jnp.float64:
        return x, steps
    wanted = (steps == most_steps) & (steps < problem.max_steps)
    return _exact_steps.improve(K, problem, x, gradient, wanted * tuning.EXACT_FACES), steps


@jax.jit
def _move(problem: Problem, x: Array, rows: Array, delta: Array) -> tuple[Array, Array]:
    """The new x, and the change that its rounding really made."""
    moved = add_within(x[rows], delta, problem.lower[rows], problem.upper[rows], delta.dtype)
    return x.at[rows].set(moved, unique_indices=True), moved - x[rows]


@jax.jit
def _record(
    problem: Problem,
    state: State,
    x: Array,
    recent: Array,
    delta: Array,
    change: Array,
    steps: Array,
) -> State:
    gradient = state.gradient + change
    distance = matmul(jnp.abs(delta), jnp.ones_like(delta))
    violation, travel = problem.violation(x, gradient), state.travel + distance
    # Every set counts as a step, so that no loop can outlast max_steps.
    steps = state.steps + jnp.maximum(steps, 1)
    return State(x, gradient, recent, violation, travel, steps, stuck=~(distance > 0))
