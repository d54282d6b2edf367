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

from jaxclf._core.products import matmul
from jaxclf._core.scope import usual_settings
from jaxclf._core.tiling import map_tiles
from jaxclf._tuning import svc as tuning
from jaxclf.svc import _optimality as optimality
from jaxclf.svc._exact_steps import centre, face_inverse
from jaxclf.svc._operators import Computed, changed_chunks, largest, sum_columns

# In epsilons. It keeps the system solvable when free rows repeat.
_RIDGE = 16.0


def expansion(queries: Computed, points: Computed, beta: Array) -> Array:
    """Σ β k(point, query) for each query, in tiles. Unlike ``matvec``, it has derivatives."""

    def on_tile(tile: tuple[Array, Array]) -> Array:
        return (Computed(*tile, queries.kernel).against(points) * beta).sum(1)

    return map_tiles(on_tile, (queries.X, queries.norms), tuning.expansion_tile(len(beta)))


@jax.custom_jvp
def expansion_of_support(queries: Computed, points: Computed, beta: Array) -> Array:
    """`expansion`, skipping the points whose β is 0. Its derivatives cannot skip them."""
    tile = tuning.plan(*points.X.shape).tile
    chunks, weights, count = changed_chunks(jnp.arange(len(beta)), beta, tile[1])
    columns = Computed(points.X[chunks], points.norms[chunks], points.kernel)
    return sum_columns((queries.X, queries.norms), columns, weights, count, tile=tile[0])


expansion_of_support.defjvp(usual_settings()(functools.partial(jax.jvp, expansion)))


@jax.custom_jvp
def attach(
    points: Computed, lower: Array, upper: Array, beta: Array, gradient: Array
) -> tuple[Array, Array]:
    """β and its intercept, as functions of the points and bounds that β is optimal for."""
    return beta, optimality.intercept(beta, gradient, lower, upper)


@attach.defjvp
@usual_settings()
def _attach_jvp(primals: tuple, tangents: tuple) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    points, lower, upper, _, gradient = primals
    beta, intercept = attach(*primals)  # so that second derivatives see β move too
    d_points, d_lower, d_upper, _, _ = tangents
    free = optimality.is_free(beta, lower, upper)

    def times_kernel(vector: Array) -> Array:
        return expansion(points, points, vector)

    d_beta = jnp.where(free, 0, jnp.where(beta < 0, d_lower, jnp.where(beta > 0, d_upper, 0)))
    d_beta -= jnp.where(free, d_beta.sum() / jnp.maximum(free.sum(dtype=beta.dtype), 1), 0)
    d_gradient = jax.jvp(lambda p, b: expansion(p, p, b), (points, beta), (d_points, d_beta))[1]
    correction = -_solve_free(points, free, d_gradient)
    _, d_intercept = jax.jvp(
        lambda gradient: optimality.intercept(beta, gradient, lower, upper),
        (gradient,),
        (d_gradient + times_kernel(correction),),
    )
    return (beta, intercept), (d_beta + correction, d_intercept)


def _solve_free(points: Computed, free: Array, target: Array) -> Array:
    """The v on the free rows, with Σv = 0, whose Kv equals ``target`` there up to a constant.

    Conjugate gradients, preconditioned by a block of free rows: one step, if they all fit in it.
    """
    n_rows = len(free)
    plan = tuning.plan(*points.X.shape)
    epsilon = float(jnp.finfo(target.dtype).eps)
    rows = largest(free, min(n_rows, tuning.PRECONDITIONER_BLOCK))
    block = points.block(rows, rows)
    size = jnp.abs(block.diagonal()).max() + jnp.finfo(block.dtype).tiny ** 0.5
    ridge = _RIDGE * len(rows) ** 0.5
    block_inverse = face_inverse(block, free[rows], ridge)

    def system(times_kernel: Callable[[Array], Array], vector: Array) -> Array:
        vector = centre(vector, free)
        return centre(times_kernel(vector), free) + _RIDGE * epsilon * size * vector

    # The same product twice: one that can be differentiated, and one that skips bound rows.
    smooth = functools.partial(system, functools.partial(expansion, points, points))
    fast = functools.partial(system, lambda v: points.matvec(jnp.arange(n_rows), v, plan.tile))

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
        return (it.energy > enough) & (it.steps < tuning.DERIVATIVE_STEPS)

    return size * lax.while_loop(unfinished, step, start).x
