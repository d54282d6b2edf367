"""Trace a caller's metric, so that it compiles again only when it computes something else."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import export

_SOURCE_LOCATIONS = re.compile(r"#loc.*\n|loc\(.*")


@dataclasses.dataclass(frozen=True)
class Traceable:
    """A function of two points that is equal to any other with the same ``program``."""

    function: Callable[..., Any] = dataclasses.field(compare=False)
    program: object

    def __call__(self, a: Any, b: Any) -> Any:
        return self.function(a, b)


def traceable(
    metric: Callable[..., Any], options: dict[str, Any], n_features: int
) -> Traceable | None:
    """None unless JAX can trace ``metric`` to one number."""
    function = jax.jit(functools.partial(metric, **options))
    point = jax.ShapeDtypeStruct((n_features,), jnp.float64)
    try:
        if function.eval_shape(point, point).shape != ():
            return None
    except Exception:  # a fault of the function's own will be raised when it meets real points
        return None
    try:
        # Unlike a lowering's text, this holds every array that the function closes over.
        text = export.export(function)(point, point).mlir_module()
    except (NotImplementedError, ValueError):  # a callback, say: it is equal to no other
        return Traceable(function, object())
    return Traceable(function, _SOURCE_LOCATIONS.sub("", text))
