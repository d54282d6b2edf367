"""Shortlist rows by low-precision scores, with a bound on what their rounding can hide.

The sketch of a point is the point centred, scaled by a power of two and rounded to float32. It is
made a tile at a time and never stored. docs/knn.md derives the bound.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxclf._products import matmul
from jaxclf._pytrees import pytree
from jaxclf._tiling import map_tiles, pad_rows, round_up
from jaxclf._tuning.knn import FEATURES_PER_PASS, SKETCH_SAMPLE
from jaxclf.knn._metrics import Metric, directions, norms, power_of_two_below
from jaxclf.knn._plans import Plan
from jaxclf.knn._select import smallest

_ROUNDOFF = 2.0**-24
_BFLOAT16_ROUNDOFF = 2.0**-8
# Clipping to it keeps sums of squares finite, and moves no two points apart.
_LIMIT = 2.0**50
# The scale stays this many binades inside its dtype, so that a difference that overflows would have
# been clipped anyway, and what underflow takes from a coordinate or its square is below _UNDERFLOW.
_SCALE_MARGIN = 68
_UNDERFLOW = 2.0**-60
# Between integer points this close to the centre, every sum is an integer below 2**24.
_EXACT_RADIUS = 2.0**11


@pytree
class Sketch:
    centre: Array
    scale: Array
    narrowing: Array
    """The farthest that rounding to bfloat16 moves a row's sketch."""
    is_exact: Array
    """Whether float32 scores the rows without rounding, as it does small integers."""


def fit_sketch(metric: Metric, rows: Array, n_rows: Array, row_tile: int) -> Sketch:
    """The sketch for the first ``n_rows`` of ``rows``."""
    spots = (jnp.arange(SKETCH_SAMPLE, dtype=jnp.float32) / SKETCH_SAMPLE * n_rows).astype("int32")
    sample = _coordinates(metric, rows[spots])
    # A median ignores outliers and, being one of the values, keeps integers whole.
    centre = jnp.sort(sample, axis=0)[SKETCH_SAMPLE // 2]
    spread = jnp.abs(sample - centre).max()
    extreme = 2.0 ** (jnp.finfo(sample.dtype).maxexp - _SCALE_MARGIN)
    scale = jnp.clip(1 / power_of_two_below(jnp.where(spread > 0, spread, 1)), 1 / extreme, extreme)

    def inspect(tile: Array) -> tuple[Array, Array]:
        sketched = _project(metric, centre, scale, tile)
        return _length(sketched - _narrow(sketched)), _is_exact(metric, scale, tile, sketched)

    narrowing, is_exact = map_tiles(inspect, rows, row_tile)
    is_padding = jnp.arange(len(rows)) >= n_rows
    return Sketch(
        centre, scale, jnp.where(is_padding, 0, narrowing).max(), (is_exact | is_padding).all()
    )


def shortlist(
    sketch: Sketch, metric: Metric, rows: Array, n_rows: Array, queries: Array, plan: Plan
) -> tuple[Array, Callable[[Array], Array]]:
    """The best groups of rows, (width, queries), and a test of whether they hold the neighbours.

    The test takes each query's k-th smallest distance within its groups.
    """
    project = functools.partial(_project, metric, sketch.centre, sketch.scale)
    sketched = project(queries)
    minima = _group_minima(
        project, _scorer(metric, sketched, plan), rows, n_rows, len(queries), plan
    )
    groups, floor = smallest(minima, plan.width)

    is_exact = sketch.is_exact & _is_exact(metric, sketch.scale, queries, sketched)
    if plan.filter == "bfloat16":
        is_exact &= (sketch.narrowing == 0) & (sketched == _narrow(sketched)).all(axis=1)

    def decides(farthest: Array) -> Array:
        # Exact scores settle even ties: groups are runs of rows, and the earlier run wins.
        return is_exact | (floor > _ceiling(sketch, metric, sketched, farthest, plan))

    return groups, decides


def _group_minima(
    project: Callable[[Array], Array],
    score: Callable[[Array, Array], Array],
    rows: Array,
    n_rows: Array,
    n_queries: int,
    plan: Plan,
) -> Array:
    tile = plan.row_tile
    rows = pad_rows(rows, round_up(len(rows), tile)).reshape(-1, tile, rows.shape[1])

    def add_tile(number: Array, minima: Array) -> Array:
        is_row = number * tile + jnp.arange(tile, dtype=jnp.int32) < n_rows
        scores = score(project(rows[number]), is_row[:, None])
        reduced = scores.reshape(-1, plan.group, n_queries).min(axis=1)
        return lax.dynamic_update_index_in_dim(minima, reduced, number, axis=0)

    minima = jnp.full((len(rows), tile // plan.group, n_queries), jnp.inf, jnp.float32)
    return lax.fori_loop(jnp.int32(0), -(-n_rows // tile), add_tile, minima).reshape(-1, n_queries)


def _scorer(metric: Metric, queries: Array, plan: Plan) -> Callable[[Array, Array], Array]:
    """A function from sketched rows, and which of them are real, to (rows, queries) scores."""
    if plan.filter == "differences":
        return functools.partial(_difference_scores, metric.p or 2, queries)
    return functools.partial(_product_scores, plan.filter == "bfloat16", queries)


def _product_scores(narrow: bool, queries: Array, rows: Array, is_row: Array) -> Array:
    """‖x‖² - 2x·q in one product, with the norms as extra columns."""
    if narrow:
        rows, queries = _narrow(rows), _narrow(queries)
    parts = [jnp.where(is_row, (rows * rows).sum(axis=1, keepdims=True), 2 * _LIMIT**2.5)]
    if narrow:  # three bfloat16 add up to any float32
        for _ in range(2):
            parts[-1:] = _narrow(parts[-1]), parts[-1] - _narrow(parts[-1])
    left = jnp.concatenate([rows, *parts], axis=1)
    right = jnp.concatenate([-2 * queries.T, jnp.ones((len(parts), len(queries)), jnp.float32)])
    if not narrow:
        return matmul(left, right)
    factors = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    return jnp.matmul(*factors, precision="highest", preferred_element_type=jnp.float32)


def _difference_scores(p: float, queries: Array, rows: Array, is_row: Array) -> Array:
    """Σ|x - q|^p, or the largest difference, a few features at a time."""

    def in_passes(points: Array) -> Array:
        features = pad_rows(points.T, round_up(points.shape[1], FEATURES_PER_PASS))
        return features.reshape(-1, FEATURES_PER_PASS, len(points))

    def add(scores: Array, features: tuple[Array, Array]) -> tuple[Array, None]:
        for x, q in zip(*features, strict=True):
            gap = jnp.abs(x[:, None] - q)
            scores = jnp.maximum(scores, gap) if p == math.inf else scores + gap ** int(p)
        return scores, None

    start = jnp.where(is_row, jnp.zeros((len(rows), len(queries)), jnp.float32), jnp.inf)
    return lax.scan(add, start, (in_passes(rows), in_passes(queries)))[0]


def _ceiling(sketch: Sketch, metric: Metric, queries: Array, farthest: Array, plan: Plan) -> Array:
    """The highest score that a row can have if it lies within ``farthest`` of its query."""
    n_features, p = queries.shape[1], metric.p or 2
    error = math.expm1((2 * n_features + 16) * _ROUNDOFF)
    if metric.name == "cosine":  # ‖x - q‖² = 2(1 - cos) between directions
        farthest = jnp.sqrt(2 * farthest + 4 * error * jnp.finfo(farthest.dtype).eps / _ROUNDOFF)
        farthest += error
    elif metric.name == "sqeuclidean":
        farthest = jnp.sqrt(farthest + n_features * jnp.finfo(farthest.dtype).tiny)
    reach = (farthest * sketch.scale).astype(jnp.float32) * (1 + error)
    # Such a row is within size + reach of the centre, which limits how far rounding moved it.
    size = norms(queries, p)
    reach += 4 * _ROUNDOFF * (2 * size + reach) + n_features * _UNDERFLOW
    if plan.filter == "differences":
        return (reach**2 if p == 2 else reach) * (1 + error)
    if plan.filter == "bfloat16":
        row_moved = jnp.minimum(sketch.narrowing, _BFLOAT16_ROUNDOFF * (size + reach))
        reach += (row_moved + _length(queries - _narrow(queries))) * (1 + error)
        size = _length(_narrow(queries))
    return reach**2 - size**2 + error * (2 * size + reach) ** 2


def _coordinates(metric: Metric, points: Array) -> Array:
    points = points.astype(jnp.promote_types(points.dtype, jnp.float32))
    return directions(points) if metric.name == "cosine" else points


def _project(metric: Metric, centre: Array, scale: Array, points: Array) -> Array:
    shifted = (_coordinates(metric, points) - centre) * scale
    return jnp.clip(shifted, -_LIMIT, _LIMIT).astype(jnp.float32)


def _is_exact(metric: Metric, scale: Array, points: Array, sketched: Array) -> Array:
    if metric.name == "cosine":
        return jnp.zeros(len(points), bool)
    # A scale outside this range means that the sample was not of small integers.
    is_small = (
        (_length(sketched) < _EXACT_RADIUS * scale) & (scale <= 1) & (scale >= 1 / _EXACT_RADIUS)
    )
    return (points == jnp.round(points)).all(axis=1) & is_small


def _narrow(values: Array) -> Array:
    # XLA may drop a conversion to bfloat16 and back, but never this.
    return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)


def _length(vectors: Array) -> Array:
    return jnp.sqrt((vectors * vectors).sum(axis=1))
