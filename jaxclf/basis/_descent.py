"""The training step: any optax optimizer, fed the hand-derived gradient."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxclf.basis._activations import Activation
from jaxclf.basis._params import Params

Objective: TypeAlias = Callable[[Params], tuple[Array, Params]]
"""A cost together with its gradient."""

# Made once, since a fresh optimizer retraces. `step` applies the step size.
SOLVERS = {"adam": optax.adam(1.0), "gd": optax.sgd(1.0), "lbfgs": optax.lbfgs()}


class State(NamedTuple):
    params: Params
    opt_state: Any


def resumed(solver: str, params: Params, leaves: list[Any]) -> State:
    """The state of one of `SOLVERS`, from the ``leaves`` of its optimizer's."""
    return State(params, jax.tree.unflatten(_structure(solver, params.activation), leaves))


@functools.lru_cache
def _structure(solver: str, activation: Activation) -> Any:
    like = Params(0.0, 0.0, 0.0, 0.0, activation)
    return jax.tree.structure(jax.eval_shape(SOLVERS[solver].init, like))


def searches_lines(opt_state: Any) -> bool:
    """Whether the optimizer keeps the cost and gradient of the point that its line search found."""
    return all(
        [value is not None for _, value in optax.tree.get_all_with_path(opt_state, name)] == [True]
        for name in ("value", "grad")
    )


def primed(state: State, objective: Objective) -> State:
    """Give a line search the cost and gradient that `step` will reuse."""
    value, slope = objective(state.params)
    return State(state.params, optax.tree.set(state.opt_state, value=value, grad=slope))


def step(
    optimizer: optax.GradientTransformation,
    state: State,
    objective: Objective,
    step_size: Array | float = 1.0,
    reuse: bool = False,
) -> tuple[State, Array]:
    """The next state, and the cost before the step.

    ``step_size`` multiplies the optimizer's update. ``reuse`` takes the cost and gradient from a
    `primed` state, which is right while the objective stays the same and ``step_size`` is 1.
    """
    params, opt_state = state
    if reuse:
        value, slope = (optax.tree.get(opt_state, name) for name in ("value", "grad"))
    else:
        value, slope = objective(params)
    updates, opt_state = optax.with_extra_args_support(optimizer).update(
        slope, opt_state, params, value=value, grad=slope, value_fn=_differentiable(objective)
    )
    params = optax.apply_updates(params, optax.tree.scale(step_size, updates))
    return State(params, opt_state), value


def _differentiable(objective: Objective) -> Callable[[Params], Array]:
    """The cost as its own tangent plane, so that a line search's autodiff finds our gradient."""

    def value_fn(params: Params) -> Array:
        fixed = lax.stop_gradient(params)
        value, slope = objective(fixed)
        return value + optax.tree.vdot(slope, jax.tree.map(jnp.subtract, params, fixed))

    return value_fn
