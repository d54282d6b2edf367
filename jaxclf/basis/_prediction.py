"""The host driver for prediction: float32 on centred rows, and float64 where that is in doubt."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxclf._memory import require_memory
from jaxclf._products import row_products
from jaxclf._tiling import aligned_empty, stream_rows
from jaxclf._tuning import basis as tuning
from jaxclf._types import Numeric, Rows
from jaxclf.basis import _network as network
from jaxclf.basis._batches import tile_rows
from jaxclf.basis._data import stays_sparse, working_dtype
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
    """The model for centred float32 rows x.

    Its scores are within ``error + error_per_norm × ‖x × factor‖`` of those in float64.
    """

    params: Params
    factor: Numeric
    error: Numeric
    error_per_norm: Numeric


class Predictor:
    """Answers queries for one model. Each form of the model is prepared when first needed."""

    def __init__(self, params: Params, scaling: Scaling):
        self._params = params
        self._scaling = scaling
        self._height = min(tuning.sizes().query_rows, tuning.TILES_A_QUERY * tile_rows(params))
        # The error estimate assumes slopes of at most 1, which a caller's activation may exceed,
        # and that nothing underflows.
        exponents = np.frexp(scaling.factor)[1]
        is_tame = np.abs(exponents).max() < np.finfo(np.float32).maxexp // 2
        self._suits_single = is_tame and isinstance(params.activation, str)

    def answer(self, kind: str, X: Rows) -> np.ndarray:
        """One of `_ANSWERS` for each row, in float32 for float32 rows and else in float64.

        NaN and infinity are refused here, where finding them takes no extra pass over ``X``.
        """
        if kind == "features":
            size = 12.0 * X.shape[0] * len(self._params.c)
            require_memory(size, "The features", "Transform fewer rows at once, or lower n_hidden.")
        answers = self._sparse(kind, X) if stays_sparse(X) else self._dense(kind, X)
        if kind == "winners":
            return answers
        return answers.astype(np.float32 if X.dtype == np.float32 else np.float64, copy=False)

    def _dense(self, kind: str, X: Rows) -> np.ndarray:
        work = X.shape[0] * (self._params.V.size + self._params.w.size)
        if work <= tuning.sizes().float64_work or not self._suits_single:
            return self._precisely(kind, X)
        answers, doubtful = self._stream(
            lambda rows: _in_single(kind, self._single, self._centred(rows)), X
        )
        if doubtful.any():
            rows = np.flatnonzero(doubtful)
            precise = self._precisely(kind, X[rows])
            if X.dtype != np.float32:
                answers = answers.astype(precise.dtype, copy=False)
            answers[rows] = precise
        return answers

    def _precisely(self, kind: str, X: Rows) -> np.ndarray:
        _require_finite(X)
        return self._stream(functools.partial(_in_double, kind, *self._double), X)

    def _sparse(self, kind: str, X: Rows) -> np.ndarray:
        _require_finite(X)
        directions, rest = self._for_sparse
        finish = functools.partial(_from_projected, kind, rest)
        tiles = (X[first : first + self._height] for first in range(0, X.shape[0], self._height))
        return np.concatenate([self._stream(finish, tile @ directions) for tile in tiles])

    def _stream(self, function: Callable[[Rows], Rows], X: Rows) -> Rows:
        return stream_rows(function, X, self._height, tuning.SMALLEST_TILE)

    def _centred(self, rows: Rows) -> Rows:
        """Centre before rounding to float32, which would lose a small spread at a large offset."""
        centre = self._scaling.centre
        if isinstance(rows, jax.Array):
            return (rows.astype(jnp.float64) - centre).astype(jnp.float32)
        centred = aligned_empty(rows.shape, np.float32)
        with np.errstate(over="ignore", invalid="ignore"):  # such rows come out as doubtful
            narrow = centre.astype(working_dtype(rows))
            centre = narrow if np.array_equal(narrow, centre) else centre
            return np.subtract(rows, centre, out=centred, casting="same_kind")

    @functools.cached_property
    def _double(self) -> tuple[Params, np.ndarray]:
        """The model for centred rows, and the centre."""
        centre = self._scaling.centre
        return jax.device_put((unfold(self._params, Scaling(centre, np.ones_like(centre))), centre))

    @functools.cached_property
    def _single(self) -> _Single:
        scaled = unfold(self._params, self._scaling)
        w = np.abs(scaled.w).reshape(len(scaled.w), -1)
        rounding = tuning.ROUNDING_ALLOWANCE * np.finfo(np.float32).eps
        single = _Single(
            dataclasses.replace(scaled, V=self._params.V),
            self._scaling.factor,
            error=rounding * np.max(np.abs(scaled.b) + (1 + np.abs(scaled.c)) @ w),
            error_per_norm=rounding * np.max(np.linalg.norm(scaled.V, axis=1) @ w),
        )
        with np.errstate(over="ignore"):
            return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), single))

    @functools.cached_property
    def _for_sparse(self) -> tuple[np.ndarray, Params]:
        """Vᵀ as SciPy reads it, and the other parameters on the device."""
        rest = dataclasses.replace(self._params, V=None)
        return np.ascontiguousarray(self._params.V.T), jax.device_put(rest)


def _require_finite(X: Rows) -> None:
    values = X.data if sparse.issparse(X) else X
    xp = jnp if isinstance(values, jax.Array) else np
    if not xp.isfinite(values).all():
        raise ValueError(f"X contains {'NaN' if xp.isnan(values).any() else 'infinity'}.")


def _answer(kind: str, params: Params, projected: Array) -> tuple[Array, Array]:
    T = network.hidden(params, projected)[1]
    F = network.scores(params, T)
    return _ANSWERS[kind](T, F), F


@functools.partial(jax.jit, static_argnames="kind")
def _from_projected(kind: str, params: Params, projected: Array) -> Array:
    return _answer(kind, params, projected.T)[0]


@functools.partial(jax.jit, static_argnames="kind")
def _in_double(kind: str, params: Params, centre: Array, X: Array) -> Array:
    return _answer(kind, params, row_products(params.V, X.astype(jnp.float64) - centre))[0]


@functools.partial(jax.jit, static_argnames="kind")
def _in_single(kind: str, single: _Single, X: Array) -> tuple[Array, Array]:
    """The answers, and whether rounding may have changed each row's label or spoilt its scores."""
    answers, F = _answer(kind, single.params, row_products(single.params.V, X))
    norms = jnp.sqrt(jnp.sum((X * single.factor) ** 2, axis=1))
    error = single.error + single.error_per_norm * norms
    if len(F) == 1:
        is_clear = jnp.abs(F[0]) > error
    else:
        is_clear = jnp.sum(F.max(axis=0) - F <= 2 * error, axis=0, dtype=jnp.int32) == 1
    return answers, ~(is_clear & (error <= tuning.LARGEST_SCORE_ERROR))
