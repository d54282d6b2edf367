"""The host driver for prediction: float32 on scaled rows, and float64 where that is in doubt."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxclf._products import row_products
from jaxclf._tiling import stream_rows
from jaxclf._tuning import basis as tuning
from jaxclf._types import Rows
from jaxclf.basis import _network as network
from jaxclf.basis._batches import tile_rows
from jaxclf.basis._data import dense, stays_sparse
from jaxclf.basis._params import Params
from jaxclf.basis._scaling import Scaling, unfold

# From the hidden values and the scores to each answer.
_ANSWERS: dict[str, Callable[[Array, Array], Array]] = {
    "features": lambda T, F: T.T,
    "decisions": lambda T, F: network.decisions(F),
    "winners": lambda T, F: network.winners(F),
    "probabilities": lambda T, F: network.probabilities(F),
    "log_probabilities": lambda T, F: network.log_probabilities(F),
}


class _Single(NamedTuple):
    """The model in float32. A score is within ``error + error_per_norm × ‖x‖`` of float64's."""

    params: Params
    error: Array
    error_per_norm: Array


class Predictor:
    """Answers queries for one model. Each form of the model is prepared when first needed."""

    def __init__(self, params: Params, scaling: Scaling):
        self._params = params
        self._scaling = scaling

    def answer(self, kind: str, X: Rows) -> np.ndarray:
        """One of `_ANSWERS` for each row, in float32 for float32 rows and else in float64."""
        height = tile_rows(self._params)
        if not sparse.issparse(X):
            answers = self._dense(kind, X, height)
        else:
            on_tile = self._sparse if stays_sparse(X) else self._dense
            height = tuning.SPARSE_QUERY_ROWS
            tiles = (X[first : first + height] for first in range(0, X.shape[0], height))
            answers = np.concatenate([on_tile(kind, tile, height) for tile in tiles])
        if kind == "winners":
            return answers
        return answers.astype(np.float32 if X.dtype == np.float32 else np.float64, copy=False)

    def _dense(self, kind: str, X: Rows, height: int) -> np.ndarray:
        X = dense(X)
        if isinstance(X, np.ndarray) and X.dtype.itemsize > 8:
            X = X.astype(np.float64)
        in_double = functools.partial(_in_double, kind, self._double, self._placed_scaling)
        work = len(X) * (self._params.V.size + self._params.w.size)
        # The error bound assumes slopes of at most 1, which a caller's activation may exceed.
        if work <= tuning.sizes().float64_work or not isinstance(self._params.activation, str):
            return stream_rows(in_double, X, height, tuning.RECOMPUTED_ROWS)
        in_single = functools.partial(_in_single, kind, self._single, self._placed_scaling)
        answers, doubtful = stream_rows(in_single, X, height, tuning.RECOMPUTED_ROWS)
        if X.dtype != np.float32 and kind != "winners":
            answers = answers.astype(np.float64)
        if doubtful.any():
            rows = np.flatnonzero(doubtful)
            answers[rows] = stream_rows(in_double, X[rows], height, tuning.RECOMPUTED_ROWS)
        return answers

    def _sparse(self, kind: str, X: Rows, height: int) -> np.ndarray:
        directions, rest = self._for_sparse
        finish = functools.partial(_from_projected, kind, rest)
        return stream_rows(finish, X @ directions, height, tuning.RECOMPUTED_ROWS)

    @functools.cached_property
    def _placed_scaling(self) -> Scaling:
        return jax.device_put(self._scaling)

    @functools.cached_property
    def _double(self) -> Params:
        return jax.device_put(unfold(self._params, self._scaling))

    @functools.cached_property
    def _single(self) -> _Single:
        params = unfold(self._params, self._scaling)
        w = np.abs(params.w).reshape(len(params.w), -1)
        rounding = tuning.ROUNDING_ALLOWANCE * np.finfo(np.float32).eps
        error = rounding * np.max(np.abs(params.b) + (1 + np.abs(params.c)) @ w)
        error_per_norm = rounding * np.max(np.linalg.norm(params.V, axis=1) @ w)
        single = _Single(params, error, error_per_norm)
        return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), single))

    @functools.cached_property
    def _for_sparse(self) -> tuple[np.ndarray, Params]:
        """Vᵀ as SciPy reads it, and the other parameters on the device."""
        rest = dataclasses.replace(self._params, V=None)
        return np.ascontiguousarray(self._params.V.T), jax.device_put(rest)


def _scaled(X: Array, scaling: Scaling) -> Array:
    return (X.astype(jnp.float64) - scaling.centre) * scaling.factor


def _answer(kind: str, params: Params, projected: Array) -> tuple[Array, Array]:
    T = network.hidden(params, projected)[1]
    F = network.scores(params, T)
    return _ANSWERS[kind](T, F), F


@functools.partial(jax.jit, static_argnames="kind")
def _from_projected(kind: str, params: Params, projected: Array) -> Array:
    return _answer(kind, params, projected.T)[0]


@functools.partial(jax.jit, static_argnames="kind")
def _in_double(kind: str, params: Params, scaling: Scaling, X: Array) -> Array:
    return _answer(kind, params, row_products(params.V, _scaled(X, scaling)))[0]


@functools.partial(jax.jit, static_argnames="kind")
def _in_single(kind: str, single: _Single, scaling: Scaling, X: Array) -> tuple[Array, Array]:
    """The answers, and whether rounding may have changed each row's label or spoilt its scores."""
    X = _scaled(X, scaling).astype(jnp.float32)
    answers, F = _answer(kind, single.params, row_products(single.params.V, X))
    error = single.error + single.error_per_norm * jnp.sqrt(jnp.sum(X * X, axis=1))
    if len(F) == 1:
        is_clear = jnp.abs(F[0]) > error
    else:
        is_clear = jnp.sum(F >= F.max(axis=0) - 2 * error, axis=0, dtype=jnp.int32) == 1
    return answers, ~(is_clear & (error <= tuning.LARGEST_SCORE_ERROR))
