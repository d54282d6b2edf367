"""Activations, each with its derivative."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Activation: TypeAlias = str | tuple[Callable[[Array], Array], Callable[[Array], Array]]
"""A name in `BUILT_IN`, or an elementwise function a and its derivative a'."""


class Unit(NamedTuple):
    value: Callable[[Array], Array]
    slope: Callable[[Array, Array], Array]
    """a'(z) from z and a(z), since the latter often saves an exponential."""


def _either(in_numpy: Callable[..., Any], in_jax: Callable[..., Any]) -> Callable[[Array], Array]:
    """A function that leaves NumPy arrays in NumPy, where nothing is compiled."""
    return lambda z: in_numpy(z) if isinstance(z, np.ndarray) else in_jax(z)


sigmoid = _either(lambda z: 1 / (1 + np.exp(-z)), jax.nn.sigmoid)
_relu = _either(lambda z: np.maximum(z, 0), jax.nn.relu)
_softplus = _either(lambda z: np.logaddexp(z, 0), jax.nn.softplus)

BUILT_IN = {
    "tanh": Unit(_either(np.tanh, jnp.tanh), lambda z, t: 1 - t * t),
    "sigmoid": Unit(sigmoid, lambda z, t: t * (1 - t)),
    "relu": Unit(_relu, lambda z, t: (z > 0).astype(z.dtype)),
    "softplus": Unit(_softplus, lambda z, t: sigmoid(z)),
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
