"""Shortlist rows by low-precision scores, with a bound on what their rounding can hide.

The sketch of a point is the point centred, scaled by a power of two and rounded to float32.
docs/knn.md derives the bound.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxclf._core.pytrees import pytree
from jaxclf._core.tiling import map_tiles, pad_rows, round_up
from jaxclf._tuning.knn import SKETCH_SAMPLE
from jaxclf.knn._metrics import (
    Metric,
    clear_of_underflow,
    directions,
    least_magnitudes,
    longest_chord,
    norms,
    on_sphere,
    power_of_two_below,
)
from jaxclf.knn._plans import Plan, kept_filter, row_tile, score_power, sketched_tile
from jaxclf.knn._scores import (
    BITS,
    Factors,
    best_groups,
    difference_scores,
    narrow,
    product_scores,
    query_factors,
    row_factors,
)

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
# Between integer points this close to the centre, every sum is an integer below 2**24.
_EXACT_RADIUS = 2.0**11


@pytree
class Sketch:
    centre: Array
    scale: Array
    narrowing: Array
    """The farthest that rounding to bfloat16 moves a row's sketch."""
    longest: Array
    """The greatest length of a row's sketch."""
    least_magnitude: Array
    is_exact: Array
    """Whether float32 scores the rows without rounding, as it does small integers."""
    factors: Factors | None
    """The rows' side of the first filter's product, if it is small enough to keep."""


def fit_sketch(metric: Metric, rows: Array, n_rows: Array) -> Sketch:
    """The sketch for the first ``n_rows`` of ``rows``."""
    spots = (jnp.arange(SKETCH_SAMPLE, dtype=jnp.float32) / SKETCH_SAMPLE * n_rows).astype("int32")
    sample = _coordinates(metric, rows[spots])
    # A median ignores outliers and, being one of the values, keeps integers whole.
    below = (sample[:, None] < sample).sum(axis=0, dtype=jnp.int8)  # quicker than a sort
    centre = jnp.where(below <= SKETCH_SAMPLE // 2, sample, -jnp.inf).max(axis=0)
    spread = jnp.abs(sample - centre).max()
    extreme = 2.0 ** (jnp.finfo(sample.dtype).maxexp - _SCALE_MARGIN)
    scale = jnp.clip(1 / power_of_two_below(jnp.where(spread > 0, spread, 1)), 1 / extreme, extreme)

    kept = kept_filter(metric, rows.shape)

    def inspect(tile: tuple[Array, Array]) -> tuple[Any, ...]:
        points, is_row = tile
        sketched = _project(metric, centre, scale, points)
        return (
            jnp.where(is_row, _length(sketched - narrow(sketched)), 0),
            jnp.where(is_row, _length(sketched), 0),
            least_magnitudes(points.astype(centre.dtype)),
            _is_exact(metric, scale, points, sketched) | ~is_row,
            None if kept is None else row_factors(kept, sketched, is_row),
        )

    rows = pad_rows(rows, round_up(len(rows), row_tile(rows.shape)))
    narrowing, lengths, least, is_exact, factors = map_tiles(
        inspect, (rows, jnp.arange(len(rows)) < n_rows), sketched_tile(rows.shape)
    )
    return Sketch(
        centre, scale, narrowing.max(), lengths.max(), least.min(), is_exact.all(), factors
    )


def shortlist(
    sketch: Sketch, metric: Metric, rows: Array, n_rows: Array, queries: Array, plan: Plan
) -> tuple[Array, Callable[[Array], Array]]:
    """The best groups of rows, (width, queries), and a test of whether they hold the neighbours.

    The test takes each query's k-th smallest distance within its groups.
    """
    sketched = _project(metric, sketch.centre, sketch.scale, queries)
    scores = _scorer(sketch, metric, rows, n_rows, sketched, plan)
    groups, floor = best_groups(scores, (len(rows), len(queries)), n_rows, plan)

    is_exact = sketch.is_exact & _is_exact(metric, sketch.scale, queries, sketched)
    if plan.filter == "bfloat16":
        is_exact &= (sketch.narrowing == 0) & (sketched == narrow(sketched)).all(axis=1)

    def decides(farthest: Array) -> Array:
        # Exact scores settle even ties: groups are runs of rows, and the earlier run wins.
        decided = is_exact | (floor > _ceiling(sketch, metric, sketched, farthest, plan))
        least = jnp.minimum(sketch.least_magnitude, least_magnitudes(queries))
        return decided & (plan.rescale | clear_of_underflow(least, farthest.dtype))

    return groups, decides


def _scorer(
    sketch: Sketch, metric: Metric, rows: Array, n_rows: Array, queries: Array, plan: Plan
) -> Callable[[Array], Array]:
    """The scores of each tile of rows, for `best_groups`."""
    tile = plan.row_tile
    # Factors made for another filter, or padded for another platform's tiles, are of no use.
    kept, wanted = sketch.factors, (BITS.get(plan.filter), len(rows))
    is_kept = kept is not None and (kept.bits.dtype.name, len(kept.bits)) == wanted
    tiles = jax.tree.map(lambda a: a.reshape(-1, tile, *a.shape[1:]), kept if is_kept else rows)
    if plan.filter != "differences":
        right = query_factors(plan.filter, queries)

    def scores(number: Array) -> Array:
        own = jax.tree.map(lambda leaf: leaf[number], tiles)
        if is_kept:
            return product_scores(own, right, plan.group)
        is_row = number * tile + jnp.arange(tile, dtype=jnp.int32) < n_rows
        sketched = _project(metric, sketch.centre, sketch.scale, own)
        if plan.filter != "differences":
            return product_scores(row_factors(plan.filter, sketched, is_row), right, plan.group)
        found = difference_scores(score_power(metric), queries, sketched, is_row[:, None])
        return found.reshape(-1, plan.group, len(queries))

    return scores


def _ceiling(sketch: Sketch, metric: Metric, queries: Array, farthest: Array, plan: Plan) -> Array:
    """The highest score that a row can have if it lies within ``farthest`` of its query."""
    n_features, p = queries.shape[1], score_power(metric)
    error, direct_error = (_sum_error(n_features, dtype) for dtype in (jnp.float32, farthest.dtype))
    if metric.name == "cosine":  # ‖x - q‖² = 2(1 - cos) between directions
        farthest = jnp.sqrt(2 * farthest + 8 * direct_error)
        farthest += error
    elif metric.name == "haversine":
        farthest = longest_chord(farthest, sketch.centre.dtype)
    elif metric.name == "sqeuclidean":
        farthest = jnp.sqrt(farthest + n_features * jnp.finfo(farthest.dtype).tiny)
    reach = (farthest * sketch.scale).astype(jnp.float32) * (1 + direct_error + 16 * _ROUNDOFF)
    # Such a row is within size + reach of the centre, which limits how far rounding moved it.
    size = norms(queries, p)
    reach += 4 * _ROUNDOFF * (2 * size + reach) + n_features * _UNDERFLOW
    if plan.filter == "differences":
        if p in (1, math.inf):
            return reach * (1 + error)
        return (reach * (1 + error)) ** p * (1 + _POWER_ERROR) + _UNDERFLOW**2
    if plan.filter == "bfloat16":
        row_moved = jnp.minimum(sketch.narrowing, _BFLOAT16_ROUNDOFF * (size + reach))
        reach += (row_moved + _length(queries - narrow(queries))) * (1 + error)
        size = _length(narrow(queries))
    length = jnp.minimum(size + reach, sketch.longest * (1 + error + 2 * _BFLOAT16_ROUNDOFF))
    return reach**2 - size**2 + error * (size + length) ** 2


def _sum_error(n_features: int, dtype: Any) -> float:
    """Bounds the error of a sum over the features, in any order, relative to its terms' sizes."""
    return math.expm1((n_features + 8) * float(jnp.finfo(dtype).eps))


def _coordinates(metric: Metric, points: Array) -> Array:
    points = points.astype(jnp.promote_types(points.dtype, jnp.float32))
    if metric.name == "haversine":
        return on_sphere(points)
    return directions(points) if metric.name == "cosine" else points


def _project(metric: Metric, centre: Array, scale: Array, points: Array) -> Array:
    shifted = (_coordinates(metric, points) - centre) * scale
    return jnp.clip(shifted, -_LIMIT, _LIMIT).astype(jnp.float32)


def _is_exact(metric: Metric, scale: Array, points: Array, sketched: Array) -> Array:
    if metric.p not in (1, 2, math.inf):
        return jnp.zeros(len(points), bool)
    # A scale outside this range means that the sample was not of small integers.
    is_small = (
        (_length(sketched) < _EXACT_RADIUS * scale) & (scale <= 1) & (scale >= 1 / _EXACT_RADIUS)
    )
    return (points == jnp.round(points)).all(axis=1) & is_small


def _length(vectors: Array) -> Array:
    return jnp.sqrt((vectors * vectors).sum(axis=1))
