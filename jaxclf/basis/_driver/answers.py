"""Each kind of answer: compiled in checked float32, or by NumPy in float64."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxclf._core.products import row_products
from jaxclf._core.types import Numeric
from jaxclf.basis import _network as network
from jaxclf.basis._activations import unit
from jaxclf.basis._driver.scaling import Scaling, unfold, weighted_sums
from jaxclf.basis._params import Params

# From the hidden values and the scores to each kind of answer.
_KINDS: dict[str, Callable[[Any, Any], Any]] = {
    "features": lambda T, F: T.T,
    "decisions": lambda T, F: network.decisions(F),
    "winners": lambda T, F: network.winners(F),
    "probabilities": lambda T, F: network.probabilities(F),
    "log_probabilities": lambda T, F: network.log_probabilities(F),
}
# float32 scores are trusted to this many roundings of the sum of their terms' magnitudes.
ROUNDING_ALLOWANCE = 8
# Scores that may be further off than this are recomputed in float64, even if the label is clear.
LARGEST_SCORE_ERROR = 0.05
_ROUNDING = ROUNDING_ALLOWANCE * np.finfo(np.float32).eps


class Single(NamedTuple):
    """The model in float32. A row's scores are within ``error`` of float64's, plus its own share.

    That is ``error_per_norm × ‖x × factor‖`` for a centred dense row x.
    """

    params: Params
    error: Numeric
    factor: Numeric = None
    error_per_norm: Numeric = None


def suits_single(params: Params, scaling: Scaling) -> bool:
    """Whether the error estimates hold: they need slopes of at most 1, and no underflow."""
    is_tame = np.abs(np.frexp(scaling.factor)[1]).max() < np.finfo(np.float32).maxexp // 2
    return is_tame and isinstance(params.activation, str)


def for_dense(params: Params, scaling: Scaling) -> tuple[Single, np.ndarray]:
    """The model and the centre that `in_single` takes, from the model for raw rows."""
    scaled = unfold(params, scaling)
    per_norm = _error(params, np.sqrt(np.einsum("ij,ij->i", scaled.V, scaled.V)))
    centred = dataclasses.replace(scaled, V=params.V)
    single = Single(centred, _fixed_error(scaled), scaling.factor, per_norm)
    single, centre = _narrowed((single, scaling.centre))
    # If float32 holds the centre, float32 rows are centred as exactly without being widened.
    return single, centre if np.array_equal(centre, scaling.centre) else scaling.centre


def for_sparse(params: Params) -> tuple[Single, np.ndarray, np.ndarray]:
    """What `from_single` takes, Vᵀ, and the error in the scores for each unit of each feature."""
    rest = Single(dataclasses.replace(params, V=None), _fixed_error(params))
    per_unit = _ROUNDING * _output_sizes(params).max(axis=1)
    single, directions, per_unit = _narrowed((rest, params.V.T, per_unit))
    return single, directions, weighted_sums(np.abs(directions), per_unit)


@functools.partial(jax.jit, static_argnames=("kind", "height", "tile"))
def in_single(
    kind: str, single: Single, centre: Array, values: Array, offset: Array, height: int, tile: int
) -> tuple[Array, Array]:
    """The answers, and whether rounding may have changed each row's label or spoilt its scores.

    The ``height`` rows lie in ``values`` from ``offset`` on. They are answered ``tile`` at a time.
    """
    exact, size = np.promote_types(values.dtype, centre.dtype), tile * len(centre)

    def on_tile(index: Array) -> tuple[Array, Array]:
        raw = lax.dynamic_slice_in_dim(values.ravel(), offset + index * size, size)
        # Centred before rounding, which would lose a small spread at a large offset.
        X = (raw.reshape(tile, -1).astype(exact) - centre.astype(exact)).astype(jnp.float32)
        T = network.features(single.params, row_products(single.params.V, X))
        answers, F = _from_hidden(kind, single.params, T)
        norms = jnp.sqrt(jnp.sum((X * single.factor) ** 2, axis=1))
        return answers, _in_doubt(F, single.error + single.error_per_norm * norms)

    results = lax.map(on_tile, jnp.arange(height // tile, dtype=jnp.int64))
    return jax.tree.map(lambda leaf: leaf.reshape(height, *leaf.shape[2:]), results)


@functools.partial(jax.jit, static_argnames="kind")
def from_single(kind: str, single: Single, projected: Array, errors: Array) -> tuple[Array, Array]:
    """The same from ``projected`` = X Vᵀ, and each row's own share of the error."""
    # From jax 0.12, XLA is slow if it can fuse the activation with the transposition.
    T = lax.optimization_barrier(unit(single.params.activation).value(projected + single.params.c))
    answers, F = _from_hidden(kind, single.params, T.T)
    return answers, _in_doubt(F, single.error + errors)


def in_double(kind: str, params: Params, projected: np.ndarray) -> Any:
    """The answers in NumPy, from ``projected`` = X Vᵀ."""
    with np.errstate(over="ignore"):
        T = np.asarray(unit(params.activation).value(projected + params.c))
        return _KINDS[kind](T.T, (T @ params.w + params.b).reshape(len(T), -1).T)


def _from_hidden(kind: str, params: Params, T: Array) -> tuple[Array, Array]:
    F = network.scores(params, T)
    return _KINDS[kind](T, F), F


def _in_doubt(F: Array, error: Array) -> Array:
    if len(F) == 1:
        is_clear = jnp.abs(F[0]) > error
    else:
        is_clear = jnp.sum(F.max(axis=0) - F <= 2 * error, axis=0, dtype=jnp.int32) == 1
    return ~(is_clear & (error <= LARGEST_SCORE_ERROR))


def _fixed_error(params: Params) -> float:
    return _error(params, 1 + np.abs(params.c), np.abs(params.b))


def _error(params: Params, unit_sizes: np.ndarray, bias_sizes: Numeric = 0) -> float:
    """The most that rounding terms of these sizes may add to a score."""
    return _ROUNDING * np.max(bias_sizes + weighted_sums(_output_sizes(params).T, unit_sizes))


def _output_sizes(params: Params) -> np.ndarray:
    return np.abs(params.w).reshape(len(params.w), -1)


def _narrowed(tree: Any) -> Any:
    with np.errstate(over="ignore"):  # an infinite parameter or error leaves its rows in doubt
        return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32, order="C"), tree)
