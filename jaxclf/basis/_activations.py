"""Activations, each with its derivative."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

Activation: TypeAlias = str | tuple[Callable[[Array], Array], Callable[[Array], Array]]
"""A name in `BUILT_IN`, or an elementwise function a and its derivative a'."""


class Unit(NamedTuple):
    value: Callable[[Array], Array]
    slope: Callable[[Array, Array], Array]
    """a'(z) from z and a(z), since the latter often saves an exponential."""


BUILT_IN = {
    "tanh": Unit(jnp.tanh, lambda z, t: 1 - t * t),
    "sigmoid": Unit(jax.nn.sigmoid, lambda z, t: t * (1 - t)),
    "relu": Unit(jax.nn.relu, lambda z, t: (z > 0).astype(z.dtype)),
    "softplus": Unit(jax.nn.softplus, lambda z, t: jax.nn.sigmoid(z)),
}


def unit(activation: Activation) -> Unit:
    if isinstance(activation, str) and activation in BUILT_IN:
        return BUILT_IN[activation]
    if isinstance(activation, tuple) and len(activation) == 2 and all(map(callable, activation)):
        value, derivative = activation
        return Unit(value, lambda z, t: derivative(z))
    raise ValueError(
        f"activation must be one of {list(BUILT_IN)}, or a tuple of a function and its "
        f"derivative; got {activation!r}."
    )
