"""Score tiles of sketched rows against queries, and keep the groups of rows that score lowest."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxclf._core.products import matmul
from jaxclf._core.pytrees import pytree
from jaxclf._core.tiling import pad_rows, round_up
from jaxclf._tuning.knn import FEATURES_PER_PASS, FOLDED_FEATURES
from jaxclf.knn._plans import Plan
from jaxclf.knn._select import Selection, smallest, take

# Above any real score, and finite, because some products split their factors into parts.
_PADDING_SCORE = 2.0**126
BITS = {"float32": "uint32", "bfloat16": "uint16"}


@pytree
class Factors:
    """The rows' side of `product_scores`."""

    bits: Array
    """The rounded rows, as integers: XLA would widen all of a bfloat16 array to slice it."""
    squares: Array
    """Their squared lengths, or `_PADDING_SCORE`."""


def best_groups(
    scores: Callable[[Array], Array], shape: tuple[int, int], n_rows: Array, plan: Plan
) -> Selection:
    """The groups with the lowest minimum scores, for a (rows, queries) ``shape`` of scores.

    ``scores`` maps the number of a tile of rows to its (groups, rows in a group, queries) scores.
    """
    groups_per_tile = plan.row_tile // plan.group

    def best_in_segment(first: Array) -> tuple[Selection, Array]:
        def add_tile(number: Array, minima: Array) -> Array:
            reduced = scores(first + number).min(axis=1)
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


def row_factors(dtype: str, rows: Array, is_row: Array) -> Factors:
    rows = narrow(rows) if dtype == "bfloat16" else rows
    squares = jnp.where(is_row, (rows * rows).sum(axis=1), _PADDING_SCORE)
    return Factors(rows.astype(dtype).view(BITS[dtype]), squares)


def query_factors(dtype: str, queries: Array) -> Array:
    return (-2 * (narrow(queries) if dtype == "bfloat16" else queries).T).astype(dtype)


def product_scores(rows: Factors, queries: Array, group: int) -> Array:
    """‖x‖² - 2x·q, as (groups, ``group``, queries)."""
    points = rows.bits.view(queries.dtype)
    is_folded = len(queries) <= FOLDED_FEATURES and queries.dtype == jnp.float32
    if is_folded:
        points = jnp.concatenate([points, rows.squares[:, None]], axis=1)
        queries = pad_rows(queries, len(queries) + 1, 1)
    # Fused with its reduction, jax 0.12 would allocate fresh pages for every tile's product.
    products = lax.optimization_barrier(matmul(points, queries, jnp.float32))
    products = products.reshape(-1, group, queries.shape[1])
    # Added in this shape, the squares join the pass that takes the groups' minima.
    return products if is_folded else products + rows.squares.reshape(-1, group, 1)


def difference_scores(p: float, queries: Array, rows: Array, is_row: Array) -> Array:
    """Σ|x - q|^p, or the largest difference, a few features at a time."""

    def in_passes(points: Array) -> Array:
        # XLA would merge a single pass into the reduction, and then not vectorise it.
        n_passes = max(-(-points.shape[1] // FEATURES_PER_PASS), 2)
        features = pad_rows(points.T, round_up(points.shape[1], n_passes))
        return features.reshape(n_passes, -1, len(points))

    def power(gap: Array) -> Array:
        # XLA vectorises exp and log, but not a fractional power.
        return gap ** int(p) if p == int(p) else jnp.exp(p * jnp.log(gap))

    def add_pass(scores: Array, features: tuple[Array, Array]) -> tuple[Array, None]:
        for x, q in zip(*features, strict=True):
            gap = jnp.abs(x[:, None] - q)
            scores = jnp.where(gap > scores, gap, scores) if p == math.inf else scores + power(gap)
        return scores, None

    start = jnp.where(is_row, jnp.zeros((len(rows), len(queries)), jnp.float32), jnp.inf)
    return lax.scan(add_pass, start, (in_passes(rows), in_passes(queries)))[0]


def narrow(values: Array) -> Array:
    # XLA may drop a conversion to bfloat16 and back, but never this.
    return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
