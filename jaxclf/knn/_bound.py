"""Sketch points in float32, and bound what the rounding of their scores can hide.

The sketch of a point is its `coordinates` centred, scaled by a power of two and rounded to float32.
docs/knn.md derives the bound.
"""

import math
from typing import Any

import jax.numpy as jnp

from jaxclf._core.pytrees import pytree
from jaxclf.knn._backend import Array, may_hold, namespace
from jaxclf.knn._metrics import Metric, coordinates, dots, norms, power_of_two_below

NO_ROW = 2.0**126
"""The score of padding and of masked rows. It is finite, since a product may split its factors."""
# Rows that the centre and the scale are taken from.
_SAMPLE = 32
_ROUNDOFF = 2.0**-24
_BFLOAT16_ROUNDOFF = 2.0**-8
# Clipping to it keeps sums of squares finite, and moves no two points apart.
_LIMIT = 2.0**50
# The scale stays this many binades inside its dtype, so that a difference that overflows would have
# been clipped anyway, and what underflow takes from a coordinate or its square is below _UNDERFLOW.
_SCALE_MARGIN = 68
_UNDERFLOW = 2.0**-60
# Bounds the relative error of exp(p log x) in float32, where p log x is within ±88.
_POWER_ERROR = 2.0**-13
# Higher powers of differences would vanish in float32, so rows are scored by the largest instead.
_HIGHEST_POWER = 8
# Between integer points this close to the centre, every sum is an integer below 2**24.
_EXACT_RADIUS = 2.0**11


@pytree
class Sketch:
    centre: Array
    scale: Array
    squares: Array
    """The squared length of each row's sketch."""
    longest: Array
    """The greatest length of a row's sketch."""
    is_exact: Array
    """Whether float32 scores the rows without rounding, as it does small integers."""
    narrow_squares: Array = None
    """`squares` for the sketches rounded to bfloat16, if they are ever scored so."""
    narrowing: Array = None
    """The farthest that this rounding moves one."""


def score_power(metric: Metric) -> float | None:
    """The p of the scores, 2 for products; None if rows cannot be scored for this metric."""
    if callable(metric.name) or metric.name == "precomputed" or (metric.p or 2) < 1:
        return None
    return (metric.p or 2) if (metric.p or 2) <= _HIGHEST_POWER else math.inf


def sample_of(rows: Array) -> Array:
    return rows[:: -(-rows.shape[0] // _SAMPLE)]


def centre_and_scale(metric: Metric, rows: Array) -> tuple[Array, Array]:
    xp, sample = namespace(rows), coordinates(metric, sample_of(rows))
    # A median ignores outliers and, being one of the values, keeps integers whole.
    centre = xp.sort(sample, axis=0)[len(sample) // 2]
    centre = xp.zeros_like(centre) if metric.name == "inner_product" else centre
    spread = xp.abs(sample - centre).max()
    extreme = 2.0 ** (xp.finfo(sample.dtype).maxexp - _SCALE_MARGIN)
    unit = power_of_two_below(xp.where(spread > 0, spread, 1))
    return centre, xp.clip(1 / unit, 1 / extreme, extreme)


def project(metric: Metric, centre: Array, scale: Array, points: Array) -> Array:
    """The sketches of ``points``."""
    points = coordinates(metric, points)
    dtype = jnp.promote_types(points.dtype, centre.dtype)
    shifted = points.astype(dtype, copy=False) - centre.astype(dtype, copy=False)
    shifted *= scale.astype(dtype)
    return shifted.clip(-_LIMIT, _LIMIT).astype("float32", copy=False)


def inspect(metric: Metric, scale: Array, points: Array, sketched: Array) -> tuple[Array, Array]:
    """For each point, its sketch's squared length, and a number that is 0 if it scores exactly."""
    xp, squares, scale = namespace(points), dots(sketched, sketched), scale.astype("float32")
    # A scale outside this range means that the sample was not of small integers.
    can_be = metric.name == "inner_product" or metric.p in (1, 2, math.inf)
    radius = xp.where(
        can_be & (scale <= 1) & (scale >= 1 / _EXACT_RADIUS), _EXACT_RADIUS * scale, 0
    )
    is_small = squares < radius**2
    fractions = xp.zeros_like(squares)
    if jnp.issubdtype(points.dtype, jnp.floating):
        is_small &= points[:, 0] == xp.round(points[:, 0])
        if may_hold(is_small):
            fractions = (points != xp.round(points)).astype("float32").max(axis=1)
    return squares, xp.where(is_small, fractions, 1)


def narrowed(sketched: Array) -> tuple[Array, Array]:
    """The squared lengths of the sketches rounded to bfloat16, and of what that moves them by."""
    rounded = to_bfloat16(sketched)
    squares = dots(rounded, rounded)
    rounded -= sketched
    return squares, dots(rounded, rounded)


def offsets(metric: Metric, squares: Array) -> Array:
    """The part of each row's score that no query changes."""
    is_euclidean = score_power(metric) == 2 and metric.name != "inner_product"
    return squares if is_euclidean else namespace(squares).zeros_like(squares)


def reach(metric: Metric, farthest: Array, n_features: int, dtype: Any) -> Array:
    """How far apart the `coordinates`, in ``dtype``, of points within ``farthest`` can be."""
    xp, info = namespace(farthest), jnp.finfo(farthest.dtype)
    error, rounding = _sum_error(n_features, farthest.dtype), _sum_error(n_features, dtype)
    farthest = xp.maximum(farthest, 0)
    if metric.name == "cosine":  # ‖x - q‖² = 2(1 - cos) between directions
        return xp.sqrt(2 * farthest + 8 * error) + rounding
    if metric.name == "haversine":
        # Beyond the poles the formula's two terms cancel, so the error in their sum is absolute.
        chords = 2 * xp.sin(xp.minimum(farthest, math.pi) / 2)
        return xp.sqrt(chords**2 + 64 * float(info.eps)) + 2 * rounding
    if metric.name == "sqeuclidean":
        farthest = xp.sqrt(farthest + float(info.tiny / info.eps))
    return farthest * (1 + error)


def ceiling(
    metric: Metric, sketch: Sketch, queries: Array, farthest: Array, narrow: bool = False
) -> Array:
    """The highest score that a row can have if it lies within ``farthest`` of its query.

    ``narrow`` scores are those of sketches rounded to bfloat16.
    """
    xp, n_features, p = namespace(queries), queries.shape[1], score_power(metric) or 2
    error, underflow = _sum_error(n_features, "float32"), n_features * _UNDERFLOW
    size = norms(queries, p) if p != 2 else xp.sqrt(dots(queries, queries))
    longest, scale = sketch.longest * (1 + error), sketch.scale.astype(farthest.dtype)
    row_moved = sketch.narrowing if narrow else 0.0
    squares, query_moved = narrowed(queries) if narrow else (size**2, 0.0)
    query_moved = xp.sqrt(query_moved)

    if metric.name == "inner_product":
        vanished = n_features * float(xp.finfo(farthest.dtype).tiny)
        highest = ((farthest + vanished) * scale * scale).astype("float32")
        highest += 3 * error * size * longest + 2 * underflow * (size + longest + underflow)
        highest += (row_moved * (size + query_moved) + query_moved * longest) * (1 + 2 * error)
        highest = xp.where(xp.maximum(size, longest) >= _LIMIT, xp.inf, 2 * highest)
        return xp.minimum(highest, NO_ROW / 2)

    radius = reach(metric, farthest, n_features, "float32") * scale
    radius = radius.astype("float32") * (1 + 16 * _ROUNDOFF)
    # Such a row is within size + radius of the centre, which limits how far rounding moved it.
    radius += 4 * _ROUNDOFF * (2 * size + radius) + underflow
    if p in (1, math.inf):
        highest = radius * (1 + error)
    elif p != 2:
        highest = (radius * (1 + error)) ** p * (1 + _POWER_ERROR) + _UNDERFLOW**2
    else:
        row_moved = xp.minimum(row_moved, _BFLOAT16_ROUNDOFF * (size + radius))
        radius += (row_moved + query_moved) * (1 + error)
        size += query_moved
        highest = (
            radius**2
            - squares
            + error * (size + xp.minimum(size + radius, longest + row_moved)) ** 2
        )
    return xp.minimum(highest, NO_ROW / 2)


def doubt(sketch: Sketch, queries: Array) -> Array:
    """A row whose float32 Euclidean score is this much lower than another's is surely nearer."""
    xp, n_features = namespace(queries), queries.shape[1]
    span = xp.sqrt(dots(queries, queries)) + sketch.longest + 1
    return xp.where(span < _LIMIT, 3 * _sum_error(n_features, "float32") * span**2, xp.inf)


def to_bfloat16(values: Array) -> Array:
    """float32 ``values`` rounded to the nearest bfloat16. XLA would drop a plain round trip."""
    bits = values.view("int32") + 0x8000
    bits &= -0x10000
    return bits.view("float32")


def _sum_error(n_features: int, dtype: Any) -> float:
    """Bounds the error of a sum over the features, in any order, relative to its terms' sizes."""
    return math.expm1((n_features + 8) * float(jnp.finfo(dtype).eps))
