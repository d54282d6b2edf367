"""The accelerated gradient step, as an optax transformation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxclf._core.products import matmul
from jaxclf._tuning.svc import CURVATURE_MARGIN, STEP_GROWTH


class MomentumState(NamedTuple):
    previous: Array
    """The last accepted point, over its gradient: shape (2, n)."""
    lookahead: Array
    """The point that the last step was taken from, over its gradient."""
    streak: Array
    """Steps since momentum was restarted."""
    step_size: Array


def restarted_momentum(step_size: Array, largest_step: Array) -> optax.GradientTransformation:
    """Nesterov's method for a quadratic, to be followed by a projection.

    A quadratic's gradient is linear, so the gradient at the lookahead point is extrapolated with
    the point and a step needs one matrix-vector product. Momentum restarts when the last step
    opposed it (O'Donoghue and Candès). The step size grows until it passes the inverse of the
    curvature measured along the last step; a step of over twice that is taken back.
    """

    def init(params: Array) -> MomentumState:
        start = jnp.stack([params, jnp.zeros_like(params)])
        return MomentumState(start, start, jnp.array(-1, params.dtype), step_size)

    def update(gradient: Array, state: MomentumState, params: Any = None) -> tuple[Array, Any]:
        here = jnp.stack([params, gradient])
        step, change = here - state.lookahead
        length, bend, agreement = matmul(
            jnp.stack([step, change, params - state.previous[0]]), step
        )
        curvature = jnp.where(length > 0, jnp.maximum(bend, 0) / length, 0)
        overshot = curvature * state.step_size > 2
        size = jnp.minimum(state.step_size * STEP_GROWTH, largest_step)
        size = size / jnp.maximum(size * curvature * CURVATURE_MARGIN, 1)
        streak = jnp.where(overshot | (agreement < 0), 0, state.streak + 1)
        here = jnp.where(overshot, state.previous, here)
        lookahead = here + streak / (streak + 3) * (here - state.previous)
        updates = lookahead[0] - params - size * lookahead[1]
        return updates, MomentumState(here, lookahead, streak, size)

    return optax.GradientTransformation(init, update)
