"""Derivatives of the solution, by the implicit function theorem.

While no row changes between free and bound, bound rows follow their bounds, and free rows move so
that their gradients stay equal and Σβ stays 0. That is one linear system on the free rows.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxclf._core import devices
from jaxclf._core.products import matmul
from jaxclf._core.scope import usual_settings
from jaxclf._core.tiling import map_tiles
from jaxclf.svc._solver.arrays import largest
from jaxclf.svc._solver.dual import Dual
from jaxclf.svc._solver.exact_steps import centre, face_inverse
from jaxclf.svc._solver.operators import Points

# Free rows factorised to precondition their linear system; it costs their cube.
PRECONDITIONER_BLOCK = 2048
# Conjugate-gradient steps on it, at most.
_MOST_STEPS = 1000
# In epsilons. It keeps the system solvable when free rows repeat.
_RIDGE = 16.0


def expansion(queries: Points, points: Points, beta: Array) -> Array:
    """Σ β k(point, query) for each query, in tiles. Unlike `Points.expand`, it has derivatives."""

    def on_tile(tile: tuple[Array, Array]) -> Array:
        return (Points(*tile, queries.form).against(points) * beta).sum(1)

    height = max((2**21 if devices.on_cpu() else 2**27) // len(beta), 64)
    return map_tiles(on_tile, (queries.X, queries.norms), height)


@jax.custom_jvp
def expansion_of_support(queries: Points, points: Points, beta: Array) -> Array:
    """`expansion`, skipping the points whose β is 0. Its derivatives cannot skip them."""
    return queries.expand(points, jnp.arange(len(beta)), beta)


expansion_of_support.defjvp(usual_settings()(functools.partial(jax.jvp, expansion)))


@jax.custom_jvp
def attach(points: Points, dual: Dual, beta: Array, gradient: Array) -> tuple[Array, Array]:
    """β and its intercept, as functions of the points and the problem that β is optimal for."""
    return beta, dual.intercept(beta, gradient)


@attach.defjvp
@usual_settings()
def _attach_jvp(primals: tuple, tangents: tuple) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    points, dual, _, gradient = primals
    beta, intercept = attach(*primals)  # so that second derivatives see β move too
    d_points, d_dual, _, _ = tangents
    free = dual.is_free(beta)

    def times_kernel(vector: Array) -> Array:
        return expansion(points, points, vector)

    # A row without weight follows whichever bound its gradient presses it against.
    side = jnp.where(dual.lower == dual.upper, -gradient - intercept, beta)
    d_bound = jnp.where(side < 0, d_dual.lower, jnp.where(side > 0, d_dual.upper, 0))
    d_beta = jnp.where(free, 0, d_bound)
    excess = d_beta.sum() - (0 if dual.total is None else d_dual.total)
    d_beta -= jnp.where(free, excess / jnp.maximum(free.sum(dtype=beta.dtype), 1), 0)
    d_gradient = jax.jvp(lambda p, b: expansion(p, p, b), (points, beta), (d_points, d_beta))[1]
    d_gradient += d_dual.linear
    correction = -_solve_free(points, free, d_gradient)
    _, d_intercept = jax.jvp(
        lambda gradient: dual.intercept(beta, gradient),
        (gradient,),
        (d_gradient + times_kernel(correction),),
    )
    return (beta, intercept), (d_beta + correction, d_intercept)


def _solve_free(points: Points, free: Array, target: Array) -> Array:
    """The v on the free rows, with Σv = 0, whose Kv equals ``target`` there up to a constant.

    Conjugate gradients, preconditioned by a block of free rows: one step, if they all fit in it.
    """
    n_rows = len(free)
    epsilon = float(jnp.finfo(target.dtype).eps)
    rows = largest(free, min(n_rows, PRECONDITIONER_BLOCK))
    block = points.block(rows)
    size = (
        jnp.where(free[rows], abs(block.diagonal()), 0).max() + jnp.finfo(block.dtype).tiny ** 0.5
    )
    ridge = _RIDGE * len(rows) ** 0.5
    block_inverse = face_inverse(block, free[rows], ridge)

    def system(times_kernel: Callable[[Array], Array], vector: Array) -> Array:
        vector = centre(vector, free)
        return centre(times_kernel(vector), free) + _RIDGE * epsilon * size * vector

    # The same product twice: one that can be differentiated, and one that skips bound rows.
    smooth = functools.partial(system, functools.partial(expansion, points, points))
    fast = functools.partial(system, lambda v: points.times(None, v))

    def precondition(vector: Array) -> Array:
        vector = centre(vector, free)
        inside = matmul(block_inverse, vector[rows])
        rest = (vector / size).at[rows].set(0)
        guess = rest.at[rows].set(
            jnp.where(jnp.isfinite(inside).all(), inside, vector[rows] / size)
        )
        return centre(guess, free)

    def solve(_: object, vector: Array) -> Array:
        return _conjugate_gradients(fast, precondition, centre(vector, free))

    return lax.custom_linear_solve(smooth, centre(target, free), solve, symmetric=True)


class _Iterate(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    energy: Array
    steps: Array


def _conjugate_gradients(
    system: Callable[[Array], Array], precondition: Callable[[Array], Array], target: Array
) -> Array:
    """JAX's own divides 0 by 0 once rounding is all that is left of the residual; this stops."""
    size = jnp.abs(target).max() + jnp.finfo(target.dtype).tiny
    residual = target / size
    direction = precondition(residual)
    start = _Iterate(0 * residual, residual, direction, matmul(residual, direction), jnp.int32(0))
    enough = jnp.maximum(start.energy, 0) * jnp.finfo(target.dtype).eps ** 1.5

    def step(it: _Iterate) -> _Iterate:
        product = system(it.direction)
        curvature = matmul(it.direction, product)
        length = jnp.where(curvature > 0, it.energy / curvature, 0)
        residual = it.residual - length * product
        guess = precondition(residual)
        energy = jnp.where(curvature > 0, matmul(residual, guess), 0)
        direction = guess + energy / it.energy * it.direction
        return _Iterate(it.x + length * it.direction, residual, direction, energy, it.steps + 1)

    def unfinished(it: _Iterate) -> Array:
        return (it.energy > enough) & (it.steps < _MOST_STEPS)

    return size * lax.while_loop(unfinished, step, start).x
