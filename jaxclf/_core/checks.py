"""The checking wrapper around every pure function, and the checks the models share.

Mistakes in shapes are seen while tracing and raised there. Mistakes in values are computed with
the result, as `Faults`, and raised afterwards unless a caller's trace hides them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxclf._core.pytrees import pytree, static
from jaxclf._core.sharding import with_automatic_axes
from jaxclf._core.types import Numeric
from jaxclf._status import Status

P = ParamSpec("P")
R = TypeVar("R")

Faults: TypeAlias = dict[str, Array]
"""Error messages, the most basic first, each with whether it applies."""


@pytree
class _Findings:
    found: Array
    messages: tuple[str, ...] = static()


def checked(*static_names: str) -> Callable[[Callable[P, tuple[R, Faults]]], Callable[P, R]]:
    """Turn a function that returns ``(result, faults)`` into a jitted one that returns the result.

    A fault raises ``ValueError``. Under a trace it turns the result's floats into NaN, and its
    ``status``, if it has one, into ``Status.INVALID_INPUT``.
    """

    def decorate(function: Callable[P, tuple[R, Faults]]) -> Callable[P, R]:
        @functools.partial(jax.jit, static_argnames=static_names)
        @functools.wraps(function)
        def core(*args: P.args, **kwargs: P.kwargs) -> tuple[R, _Findings]:
            result, faults = function(*args, **kwargs)
            found = jnp.array(list(faults.values()), dtype=bool)
            return _spoil(result, found.any()), _Findings(found, tuple(faults))

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            result, findings = core(
                *map(_as_argument, args), **{name: _as_argument(v) for name, v in kwargs.items()}
            )
            try:
                found = np.asarray(findings.found)
            except jax.errors.TracerArrayConversionError:
                return result
            if found.any():
                raise ValueError(findings.messages[found.argmax()])
            return result

        return wrapper

    return decorate


def _as_argument(value: Any) -> Any:
    """Make lists and frames arrays, and refuse integers that ``jit`` would silently wrap."""
    if isinstance(value, np.generic):
        return value
    if isinstance(value, jax.Array):
        return with_automatic_axes(value)
    if isinstance(value, list) or hasattr(value, "__array__"):
        # A new view, since JAX remembers a constant's dtype even after enable_x64 has changed.
        value = np.asarray(value).view()
        if value.dtype.kind not in "biufV":  # V: bfloat16
            raise ValueError(f"Expected an array of real numbers, got dtype {value.dtype}.")
        narrow = jax.dtypes.canonicalize_dtype(value.dtype)
        if value.dtype.kind in "iu" and (value.astype(narrow, copy=False) != value).any():
            raise ValueError(
                "Some integers do not fit in 32 bits and would wrap. Encode labels as 0..K-1 with "
                "np.unique(y, return_inverse=True), and pass features as floats."
            )
    return value


def _spoil(result: Any, invalid: Array) -> Any:
    def spoil_leaf(leaf: Array) -> Array:
        is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.where(invalid, jnp.nan, leaf) if is_float else leaf

    result = jax.tree.map(spoil_leaf, result)
    if hasattr(result, "status"):
        status = jnp.where(invalid, jnp.int32(Status.INVALID_INPUT), result.status)
        return dataclasses.replace(result, status=status)
    return result


def as_matrix(name: str, X: Numeric, n_features: int | None = None) -> Array:
    """``X`` as a non-empty matrix of float32 or wider, with ``n_features`` columns if given."""
    X = jnp.asarray(X)
    if X.ndim != 2:
        raise ValueError(f"{name} must be 2-D, one row for each point; got shape {X.shape}.")
    if 0 in X.shape:
        raise ValueError(f"{name} is empty: its shape is {X.shape}.")
    if n_features is not None and X.shape[1] != n_features:
        raise ValueError(f"{name} has {X.shape[1]} features, but {n_features} are expected.")
    if jnp.iscomplexobj(X):
        raise ValueError(f"{name} must be real; got dtype {X.dtype}.")
    return X.astype(jnp.promote_types(jnp.result_type(X, float), jnp.float32))


def as_vector(name: str, values: Numeric, n_rows: int) -> Array:
    """``values`` as a vector with one entry for each row of ``X``."""
    values = jnp.asarray(values)
    if values.shape != (n_rows,):
        raise ValueError(
            f"Mismatched lengths: X has {n_rows} rows, so {name} must have shape ({n_rows},); "
            f"got {values.shape}."
        )
    return values


def as_scalar(name: str, value: Numeric, X: Array) -> Array:
    """``value`` as one number in the dtype of ``X``."""
    value = jnp.asarray(value, X.dtype)
    if value.ndim:
        raise ValueError(
            f"{name} must be a scalar; got shape {value.shape}. Use jax.vmap for several."
        )
    return value


def as_weights(sample_weight: Numeric | None, X: Array) -> tuple[Array, Faults]:
    """One weight for each row of ``X``, in its dtype; ones by default."""
    if sample_weight is None:
        return jnp.ones(len(X), X.dtype), {}
    weights = as_vector("sample_weight", sample_weight, len(X)).astype(X.dtype)
    return weights, {
        **finite("sample_weight", weights),
        "sample_weight has a negative weight.": (weights < 0).any(),
        "sample_weight is zero for every row.": (weights == 0).all(),
    }


def finite(name: str, values: Array) -> Faults:
    # One fast pass serves both messages. The factor keeps finite values from summing to infinity.
    total = (jnp.abs(values.astype(jnp.result_type(values, jnp.float32))) * 2.0**-40).sum()
    return {
        f"{name} contains NaN.": jnp.isnan(total),
        f"{name} contains infinity, or a value too large for {values.dtype}.": jnp.isinf(total),
    }


def signed_labels(y: Array) -> Faults:
    message = "With two classes, y must hold -1 and +1. Convert with np.where(y == label, 1, -1)."
    return {message: (jnp.abs(y) != 1).any()}


def class_indices(y: Array, n_classes: int) -> Faults:
    message = (
        f"y must hold the integers 0..{n_classes - 1}. "
        "Convert with np.unique(y, return_inverse=True)."
    )
    y = y.astype(jnp.result_type(y, jnp.float32))  # n_classes may not fit in y's own dtype
    return {message: ((y < 0) | (y >= n_classes) | (y != jnp.round(y))).any()}
