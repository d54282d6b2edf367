"""Score tiles of sketched rows against queries, and keep the groups of rows that score lowest."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxclf._tiling import pad_rows, round_up
from jaxclf._tuning.knn import FEATURES_PER_PASS
from jaxclf.knn._plans import Plan
from jaxclf.knn._select import Selection, smallest, take

# Above any real score, and finite, because some products split their factors into parts.
_PADDING_SCORE = 2.0**126
# Three bfloat16 numbers add up to any float32.
_NORM_COLUMNS = {"float32": 1, "bfloat16": 3}


def best_groups(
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


def row_factors(dtype: str, rows: Array, is_row: Array) -> Array:
    """[x, ‖x‖²], whose product with `query_factors` is the score ‖x‖² - 2x·q."""
    rows = narrow(rows) if dtype == "bfloat16" else rows
    parts = [jnp.where(is_row, (rows * rows).sum(axis=1), _PADDING_SCORE)[:, None]]
    while len(parts) < _NORM_COLUMNS[dtype]:
        parts[-1:] = narrow(parts[-1]), parts[-1] - narrow(parts[-1])
    return jnp.concatenate([rows, *parts], axis=1).astype(dtype)


def query_factors(dtype: str, queries: Array) -> Array:
    queries = narrow(queries) if dtype == "bfloat16" else queries
    ones = jnp.ones((_NORM_COLUMNS[dtype], len(queries)), jnp.float32)
    return jnp.concatenate([-2 * queries.T, ones]).astype(dtype)


def difference_scores(p: float, queries: Array, rows: Array, is_row: Array) -> Array:
    """Σ|x - q|^p, or the largest difference, a few features at a time."""

    def in_passes(points: Array) -> Array:
        # XLA would merge a single pass into the reduction, and then not vectorise it.
        size = max(round_up(points.shape[1], FEATURES_PER_PASS), 2 * FEATURES_PER_PASS)
        features = pad_rows(points.T, size)
        return features.reshape(-1, FEATURES_PER_PASS, len(points))

    def add_pass(scores: Array, features: tuple[Array, Array]) -> tuple[Array, None]:
        for x, q in zip(*features, strict=True):
            gap = jnp.abs(x[:, None] - q)
            scores = jnp.maximum(scores, gap) if p == math.inf else scores + gap ** int(p)
        return scores, None

    start = jnp.where(is_row, jnp.zeros((len(rows), len(queries)), jnp.float32), jnp.inf)
    return lax.scan(add_pass, start, (in_passes(rows), in_passes(queries)))[0]


def narrow(values: Array) -> Array:
    # XLA may drop a conversion to bfloat16 and back, but never this.
    return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
