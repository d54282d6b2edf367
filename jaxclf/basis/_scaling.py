"""Standardise columns for training, and fold the scaling back into the parameters."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxclf._core.threads import thread_map
from jaxclf._core.tiling import dense
from jaxclf._core.types import Rows
from jaxclf._tuning import basis as tuning
from jaxclf.basis._data import Data, stays_sparse, working_dtype
from jaxclf.basis._params import Params

# Differences of a few roundings, as between 0.1 + 0.2 and 0.3, are not variation.
_NOISE = 4 * np.finfo(np.float64).eps


class Scaling(NamedTuple):
    """A row x is trained on as (x - centre) × factor. A column that never varied has factor 0."""

    centre: np.ndarray
    factor: np.ndarray


def identity(n_features: int) -> Scaling:
    return Scaling(np.zeros(n_features), np.ones(n_features))


def measure(data: Data) -> Scaling:
    """The scaling for shuffled ``data``."""
    X = data.X
    if stays_sparse(X):
        origin = np.zeros(X.shape[1])
        return Scaling(origin, _by_magnitude(data, slice(None), origin))
    sample = data.rows[: tuning.SCALING_SAMPLE]
    centre, factor, unusual = _moments(dense(X[sample]), data.weights[sample])
    rare = np.flatnonzero(unusual < tuning.FEWEST_UNUSUAL)
    if len(sample) < len(data.rows) and len(rare):
        rows = np.concatenate([sample, np.sort(data.rows[len(sample) :])])
        centre[rare], factor[rare], _ = _moments(X[:, rare][rows], data.weights[rows])
    # Rounded to the data's type, the centre is subtracted without converting the rows.
    return Scaling(centre.astype(working_dtype(X)).astype(np.float64), factor)


def extended(scaling: Scaling, data: Data) -> Scaling:
    """Add a factor for the columns that leave their centre for the first time in ``data``."""
    idle = np.flatnonzero(scaling.factor == 0)
    if len(idle) == 0:
        return scaling
    factor = scaling.factor.copy()
    factor[idle] = _by_magnitude(data, idle, scaling.centre[idle])
    return Scaling(scaling.centre, factor)


def widened(scaling: Scaling, data: Data) -> Scaling:
    """Lower the factors that would send a row of ``data`` far from the centre."""
    widest = _by_magnitude(data, slice(None), scaling.centre)
    limit = np.where(widest > 0, tuning.PROVISIONAL_REACH * widest, np.inf)
    return Scaling(scaling.centre, np.minimum(scaling.factor, limit))


def fold(params: Params, scaling: Scaling) -> Params:
    """The float64 parameters for raw rows, from those for scaled rows."""
    b, w, c = (np.array(leaf, np.float64) for leaf in (params.b, params.w, params.c))
    V = params.V * scaling.factor
    return Params(b, w, c - weighted_sums(V, scaling.centre), V, params.activation)


def unfold(params: Params, scaling: Scaling) -> Params:
    """The inverse of `fold`."""
    V = params.V * _reciprocal(scaling.factor)
    return dataclasses.replace(params, c=params.c + weighted_sums(params.V, scaling.centre), V=V)


def weighted_sums(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """``rows @ weights`` without BLAS, whose threads would go on spinning on XLA's cores."""
    return np.einsum("ij,j->i", rows, weights)


def refusing_overflow() -> np.errstate:
    """A scope for scaling rows, in which a value that float32 cannot hold is an error."""

    def refuse(*_: Any) -> None:
        raise ValueError(
            "X has a value too large for float32, even after any scaling. Clip its outliers, and "
            "leave standardize on."
        )

    return np.errstate(over="call", call=refuse)


def _moments(X: Rows, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's mean, its factor, and, for dense ``X``, how many rows leave its usual value."""
    shares = weights / weights.sum()
    width = max(tuning.HOST_TILE_VALUES // len(shares), 1)
    if sparse.issparse(X):
        X, width = X.tocsc(), tuning.SPARSE_COLUMNS_A_TILE

    def of_tile(first: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        tile = X[:, first : first + width]
        rows, their_shares = _condensed(tile, shares) if sparse.issparse(X) else (tile, shares)
        return _moments_in_place(np.array(rows.T, np.float64, order="C"), their_shares)

    firsts = range(0, X.shape[1], width)
    with thread_map(of_tile, firsts, tuning.host_threads(len(firsts))) as parts:
        centre, factor, counts = map(np.concatenate, zip(*parts, strict=True))
    return centre, factor, counts


def _condensed(X: sparse.csc_array, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Dense rows and their shares, in which one row stands for all the later empty ones."""
    is_kept = np.zeros(len(shares), bool)
    is_kept[: tuning.OUTLIER_SAMPLE] = True  # they set the usual value and the outliers' limit
    is_kept[X.indices] = True
    empty, shares = ~is_kept, shares.copy()
    if empty.any():
        shares[empty.argmax()] = shares.sum(where=empty)
        is_kept[empty.argmax()] = True
    return X[is_kept].toarray(), shares[is_kept]


def _moments_in_place(
    columns: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    leading = np.sort(columns[:, : tuning.USUAL_VALUE_SAMPLE])
    usual = leading[:, leading.shape[1] // 2]
    # Measured from the usual value and in units of the widest departure, sums neither cancel nor
    # overflow.
    columns -= usual[:, None]
    widest = _ignore_outliers(columns)
    unit = _reciprocal(widest, _NOISE * np.abs(usual))
    columns *= unit[:, None]
    unusual = columns != 0
    mean = weighted_sums(columns, shares)
    columns -= mean[:, None]
    variance = weighted_sums(np.square(columns, out=columns), shares)
    variance *= np.maximum(tuning.RAREST_SHARE * _reciprocal(weighted_sums(unusual, shares)), 1)
    factor = unit * _reciprocal(np.sqrt(variance))
    return usual + mean * widest, factor, np.count_nonzero(unusual, axis=1)


def _ignore_outliers(departures: np.ndarray) -> np.ndarray:
    """Zero the far departures, such as -999 for "missing", which would flatten their column.

    Returns the widest that remains in each column.
    """
    sizes = np.sort(np.abs(departures[:, : tuning.OUTLIER_SAMPLE]))
    counts = np.count_nonzero(sizes, axis=1)
    ordinary = sizes[np.arange(len(sizes)), -1 - (tuning.OUTLIER_SHARE * counts).astype(int)]
    limits = np.where(counts < tuning.FEWEST_UNUSUAL, np.inf, ordinary)
    widest = np.maximum(departures.max(axis=1), -departures.min(axis=1))
    for column in np.flatnonzero(widest / tuning.OUTLIER_DISTANCE > limits):
        values = departures[column]
        values[np.abs(values) / tuning.OUTLIER_DISTANCE > limits[column]] = 0
        widest[column] = np.abs(values).max()
    return widest


def _by_magnitude(data: Data, columns: np.ndarray | slice, centre: np.ndarray) -> np.ndarray:
    """The factors that bring the ``columns``' largest departures from ``centre`` to 1."""
    X = data.X[:, columns][data.rows].astype(np.float64, copy=False)
    highest, lowest = (dense(end).ravel() for end in (X.max(axis=0), X.min(axis=0)))
    return _reciprocal(np.maximum(highest - centre, centre - lowest), _NOISE * np.abs(centre))


def _reciprocal(values: np.ndarray, floor: np.ndarray | float = 0) -> np.ndarray:
    """1 / values, and 0 for values up to ``floor`` or too small to invert."""
    invertible = values > np.maximum(floor, np.finfo(np.float64).tiny)
    return np.divide(1, values, out=np.zeros(len(values)), where=invertible)
