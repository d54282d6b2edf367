"""Shortlist rows by low-precision scores, with a bound on what their rounding can hide.

The sketch of a point is the point centred, scaled by a power of two and rounded to float32.
docs/knn.md derives the bound.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxclf._pytrees import pytree
from jaxclf._tiling import map_tiles, pad_rows, round_up
from jaxclf._tuning.knn import FEATURES_PER_PASS, SKETCH_SAMPLE
from jaxclf.knn._metrics import Metric, directions, norms, power_of_two_below
from jaxclf.knn._plans import Plan, kept_filter, row_tile
from jaxclf.knn._select import Selection, smallest, take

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
# Above any real score, and finite, because some products split their factors into parts.
_PADDING_SCORE = 2.0**126
# Three bfloat16 numbers add up to any float32.
_NORM_COLUMNS = {"float32": 1, "bfloat16": 3}
# Kept factors are stored as integers: XLA would widen all of a bfloat16 array to slice it.
_BITS = {"float32": "uint32", "bfloat16": "uint16"}


@pytree
class Sketch:
    centre: Array
    scale: Array
    narrowing: Array
    """The farthest that rounding to bfloat16 moves a row's sketch."""
    is_exact: Array
    """Whether float32 scores the rows without rounding, as it does small integers."""
    factors: Array | None
    """The rows' side of the first filter's product, if it is small enough to keep."""


def fit_sketch(metric: Metric, rows: Array, n_rows: Array) -> Sketch:
    """The sketch for the first ``n_rows`` of ``rows``."""
    spots = (jnp.arange(SKETCH_SAMPLE, dtype=jnp.float32) / SKETCH_SAMPLE * n_rows).astype("int32")
    sample = _coordinates(metric, rows[spots])
    # A median ignores outliers and, being one of the values, keeps integers whole.
    centre = jnp.sort(sample, axis=0)[SKETCH_SAMPLE // 2]
    spread = jnp.abs(sample - centre).max()
    extreme = 2.0 ** (jnp.finfo(sample.dtype).maxexp - _SCALE_MARGIN)
    scale = jnp.clip(1 / power_of_two_below(jnp.where(spread > 0, spread, 1)), 1 / extreme, extreme)

    kept = kept_filter(metric, rows.shape)

    def inspect(tile: tuple[Array, Array]) -> tuple[Array, Array, Array | None]:
        points, is_row = tile
        sketched = _project(metric, centre, scale, points)
        return (
            jnp.where(is_row, _length(sketched - _narrow(sketched)), 0),
            _is_exact(metric, scale, points, sketched) | ~is_row,
            None if kept is None else _row_factors(kept, sketched, is_row).view(_BITS[kept]),
        )

    tile = row_tile(len(rows))
    rows = pad_rows(rows, round_up(len(rows), tile))
    narrowing, is_exact, factors = map_tiles(inspect, (rows, jnp.arange(len(rows)) < n_rows), tile)
    return Sketch(centre, scale, narrowing.max(), is_exact.all(), factors)


def shortlist(
    sketch: Sketch, metric: Metric, rows: Array, n_rows: Array, queries: Array, plan: Plan
) -> tuple[Array, Callable[[Array], Array]]:
    """The best groups of rows, (width, queries), and a test of whether they hold the neighbours.

    The test takes each query's k-th smallest distance within its groups.
    """
    sketched = _project(metric, sketch.centre, sketch.scale, queries)
    scores = _scorer(sketch, metric, rows, n_rows, sketched, plan)
    groups, floor = _best_groups(scores, (len(rows), len(queries)), n_rows, plan)

    is_exact = sketch.is_exact & _is_exact(metric, sketch.scale, queries, sketched)
    if plan.filter == "bfloat16":
        is_exact &= (sketch.narrowing == 0) & (sketched == _narrow(sketched)).all(axis=1)

    def decides(farthest: Array) -> Array:
        # Exact scores settle even ties: groups are runs of rows, and the earlier run wins.
        return is_exact | (floor > _ceiling(sketch, metric, sketched, farthest, plan))

    return groups, decides


def _best_groups(
    scores: Callable[[Array], Array], shape: tuple[int, int], n_rows: Array, plan: Plan
) -> Selection:
    """The groups with the lowest minimum scores, for a (rows, queries) ``shape`` of scores."""
    groups_per_tile = plan.row_tile // plan.group

    def best_in_segment(first: Array) -> tuple[Selection, Array]:
        def add_tile(number: Array, minima: Array) -> Array:
            reduced = scores(first + number).reshape(-1, plan.group, shape[1]).min(axis=1)
            return lax.dynamic_update_index_in_dim(minima, reduced, number, axis=0)

        minima = jnp.full((plan.segment, groups_per_tile, shape[1]), jnp.inf, jnp.float32)
        n_tiles = jnp.minimum(-(-n_rows // plan.row_tile) - first, plan.segment)
        minima = lax.fori_loop(jnp.int32(0), n_tiles, add_tile, minima).reshape(-1, shape[1])
        groups, floor = smallest(minima, plan.width)
        return Selection(first * groups_per_tile + groups, floor), take(minima, groups)

    firsts = jnp.arange(0, shape[0] // plan.row_tile, plan.segment, dtype=jnp.int32)
    if len(firsts) == 1:
        return best_in_segment(jnp.int32(0))[0]
    (groups, floors), minima = lax.map(best_in_segment, firsts)
    best = smallest(minima.reshape(-1, shape[1]), plan.width)
    groups = take(groups.reshape(-1, shape[1]), best.positions)
    return Selection(groups, jnp.minimum(best.floor, floors.min(axis=0)))


def _scorer(
    sketch: Sketch, metric: Metric, rows: Array, n_rows: Array, queries: Array, plan: Plan
) -> Callable[[Array], Array]:
    """A function from the number of a tile of rows to its (rows, queries) scores."""
    tile, n_tiles = plan.row_tile, len(rows) // plan.row_tile
    is_kept = sketch.factors is not None and sketch.factors.dtype == _BITS.get(plan.filter, bool)
    tiles = (sketch.factors if is_kept else rows).reshape(n_tiles, tile, -1)
    if plan.filter != "differences":
        right = _query_factors(plan.filter, queries)

    def scores(number: Array) -> Array:
        if is_kept:
            return matmul(tiles[number].view(plan.filter), right, jnp.float32)
        is_row = number * tile + jnp.arange(tile, dtype=jnp.int32) < n_rows
        sketched = _project(metric, sketch.centre, sketch.scale, tiles[number])
        if plan.filter == "differences":
            return _difference_scores(metric.p or 2, queries, sketched, is_row[:, None])
        return matmul(_row_factors(plan.filter, sketched, is_row), right, jnp.float32)

    return scores


def _row_factors(dtype: str, rows: Array, is_row: Array) -> Array:
    """[x, ‖x‖²], whose product with `_query_factors` is the score ‖x‖² - 2x·q."""
    rows = _narrow(rows) if dtype == "bfloat16" else rows
    parts = [jnp.where(is_row, (rows * rows).sum(axis=1), _PADDING_SCORE)[:, None]]
    while len(parts) < _NORM_COLUMNS[dtype]:
        parts[-1:] = _narrow(parts[-1]), parts[-1] - _narrow(parts[-1])
    return jnp.concatenate([rows, *parts], axis=1).astype(dtype)


def _query_factors(dtype: str, queries: Array) -> Array:
    queries = _narrow(queries) if dtype == "bfloat16" else queries
    ones = jnp.ones((_NORM_COLUMNS[dtype], len(queries)), jnp.float32)
    return jnp.concatenate([-2 * queries.T, ones]).astype(dtype)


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


def matmul(a: Array, b: Array, result_dtype: Any) -> Array:
    return jnp.matmul(a, b, precision="highest", preferred_element_type=result_dtype)


def _narrow(values: Array) -> Array:
    # XLA may drop a conversion to bfloat16 and back, but never this.
    return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)


def _length(vectors: Array) -> Array:
    return jnp.sqrt((vectors * vectors).sum(axis=1))
