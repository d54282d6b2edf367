"""Exact steps on a few variables, for blocks too ill-conditioned for gradient steps alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxclf._products import matmul
from jaxclf.svc._optimality import intercept, is_free
from jaxclf.svc._qp import Problem

# In epsilons of the matrix. An indefinite kernel needs more, and gets it by steps of 100.
_FIRST_RIDGE = 64.0


def centre(values: Array, face: Array) -> Array:
    """Project vectors (the last axis) onto those that are 0 off ``face`` and sum to 0."""
    values = jnp.where(face, values, 0)
    count = jnp.maximum(face.sum(dtype=values.dtype), 1)
    return jnp.where(face, values - values.sum(-1, keepdims=True) / count, 0)


def face_inverse(K: Array, face: Array, ridge: Array | float) -> Callable[[Array], Array]:
    """Multiply by the inverse of K + ridge on the range of `centre`; NaN if it has none."""
    size = jnp.abs(K.diagonal()).max() + jnp.finfo(K.dtype).tiny ** 0.5
    # The last two terms only fill in the directions that `centre` removes.
    matrix = centre(centre(K, face).T, face) + jnp.where(face[:, None] & face, size / len(K), 0)
    matrix += jnp.diag(size * jnp.where(face, ridge * jnp.finfo(K.dtype).eps, 1).astype(K.dtype))
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return lambda vector: centre(cho_solve((factor, True), centre(vector, face)), face)


class _Iterate(NamedTuple):
    x: Array
    gradient: Array
    face: Array
    ridge: Array
    steps: Array


def solve(K: Array, problem: Problem) -> Array:
    """An active-set method: head for the minimum on a face, and pin each variable that is stopped.

    At a face's minimum, every pinned variable that wants to move is released.
    """
    lower, upper = problem.lower, problem.upper

    def released(x: Array, gradient: Array) -> Array:
        pull = -gradient - intercept(x, gradient, lower, upper)
        return is_free(x, lower, upper) | jnp.where(pull > 0, x < upper, x > lower)

    def unfinished(it: _Iterate) -> Array:
        return (problem.violation(it.x, it.gradient) > problem.tol) & (it.steps < problem.max_steps)

    def step(it: _Iterate) -> _Iterate:
        direction = -face_inverse(K, it.face, it.ridge)(it.gradient)
        failed = ~jnp.isfinite(direction).all()
        direction = jnp.where(failed, 0, direction)
        target = jnp.where(direction > 0, upper, lower)
        room = jnp.where(direction == 0, jnp.inf, (target - it.x) / direction)
        length = jnp.minimum(room.min(), 1)
        stopped = room <= length
        x = jnp.where(stopped, target, jnp.clip(it.x + length * direction, lower, upper))
        gradient = problem.gradient + matmul(K, x)
        face = jnp.where(stopped.any(), it.face & ~stopped, released(x, gradient))
        return _Iterate(x, gradient, face, it.ridge * jnp.where(failed, 100, 1), it.steps + 1)

    zero = jnp.zeros_like(problem.gradient)
    face = is_free(zero, lower, upper)
    start = _Iterate(zero, problem.gradient, face, zero[0] + _FIRST_RIDGE, jnp.int32(0))
    return lax.while_loop(unfinished, step, start).x
