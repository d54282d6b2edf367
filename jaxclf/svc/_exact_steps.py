"""Exact steps on a block's free variables, where it is too ill-conditioned for gradient steps."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxclf._core.products import matmul
from jaxclf._tuning.svc import FIRST_RIDGE, RIDGE_AFTER_FAILURE, RIDGE_AFTER_SUCCESS
from jaxclf.svc._optimality import intercept, is_free
from jaxclf.svc._qp import Problem


def centre(values: Array, face: Array) -> Array:
    """Project vectors (the last axis) onto those that are 0 off ``face`` and sum to 0."""
    values = jnp.where(face, values, 0)
    count = jnp.maximum(face.sum(dtype=values.dtype), 1)
    return jnp.where(face, values - values.sum(-1, keepdims=True) / count, 0)


def face_inverse(K: Array, face: Array, ridge: Array | float) -> Array:
    """The inverse of K + ridge on the range of `centre`, and 0 off it; NaN if there is none."""
    size = jnp.where(face, jnp.abs(K.diagonal()), 0).max() + jnp.finfo(K.dtype).tiny ** 0.5
    # The last two terms only fill in the directions that `centre` removes.
    matrix = centre(centre(K, face).T, face) / size + (face[:, None] & face) / K.dtype.type(len(K))
    matrix += jnp.diag(jnp.where(face, ridge * jnp.finfo(K.dtype).eps, 1).astype(K.dtype))
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    root = centre(solve_triangular(factor, jnp.eye(len(K), dtype=K.dtype), lower=True), face)
    return matmul(root.T, root) / size


class _Iterate(NamedTuple):
    x: Array
    gradient: Array
    ridge: Array
    faces: Array


def improve(K: Array, problem: Problem, x: Array, gradient: Array, most_faces: Array) -> Array:
    """An active-set method: release every variable that wants to move, descend, and repeat."""
    lower, upper = problem.lower, problem.upper

    def unfinished(it: _Iterate) -> Array:
        return (problem.violation(it.x, it.gradient) > problem.tol) & (it.faces < most_faces)

    def next_face(it: _Iterate) -> _Iterate:
        pull = -it.gradient - intercept(it.x, it.gradient, lower, upper)
        face = is_free(it.x, lower, upper) | jnp.where(pull > 0, it.x < upper, it.x > lower)
        inverse = face_inverse(K, face, it.ridge)
        x = _descend(inverse, face, it.x, matmul(inverse, pull), problem)
        gradient = problem.gradient + matmul(K, x)
        # False for NaN too. Either way the ridge was too small, for rounding or for the kernel.
        fell = matmul(x - it.x, gradient - it.gradient - 2 * pull) <= 0
        x, gradient = jnp.where(fell, jnp.stack([x, gradient]), jnp.stack([it.x, it.gradient]))
        ridge = it.ridge * jnp.where(fell, RIDGE_AFTER_SUCCESS, RIDGE_AFTER_FAILURE)
        return _Iterate(x, gradient, ridge, it.faces + 1)

    start = _Iterate(x, gradient, jnp.array(FIRST_RIDGE, K.dtype), jnp.int32(0))
    return lax.while_loop(unfinished, next_face, start).x


class _Descent(NamedTuple):
    x: Array
    direction: Array
    face: Array
    pins: Array
    n_pins: Array
    arrived: Array


def _descend(inverse: Array, face: Array, x: Array, direction: Array, problem: Problem) -> Array:
    """Head for the face's minimum, pinning each variable that meets a bound on the way.

    A pin takes one rank off the inverse, leaving ``inverse - pinsᵀ pins``: no new factorisation.
    """
    lower, upper = problem.lower, problem.upper

    def advance(at: _Descent) -> _Descent:
        direction = centre(at.direction, at.face)
        target = jnp.where(direction > 0, upper, lower)
        room = jnp.where(direction == 0, jnp.inf, (target - at.x) / direction)
        first = room.argmin()
        length = jnp.minimum(room[first], 1)
        x = jnp.where(room <= length, target, jnp.clip(at.x + length * direction, lower, upper))
        column = inverse[first] - matmul(at.pins[:, first], at.pins)
        direction = (1 - length) * (direction - column * (direction[first] / column[first]))
        pins = at.pins.at[at.n_pins].set(column * lax.rsqrt(column[first]))
        going_on = (length < 1) & (column[first] > 0) & (at.n_pins + 1 < len(pins))
        return _Descent(x, direction, at.face.at[first].set(False), pins, at.n_pins + 1, ~going_on)

    start = _Descent(x, direction, face, jnp.zeros_like(inverse), jnp.int32(0), jnp.array(False))
    return lax.while_loop(lambda at: ~at.arrived, advance, start).x
