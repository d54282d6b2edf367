"""The traced search: shortlist rows, rescore them directly, and say whether that was enough."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxclf._core.pytrees import exportable, pytree, static
from jaxclf._core.sharding import map_shards, shard_count
from jaxclf._core.tiling import map_tiles, pad_rows, round_up
from jaxclf.knn import _boxes, _sketch
from jaxclf.knn._metrics import Metric, MetricLike, distances
from jaxclf.knn._plans import Plan, can_sketch, ladder
from jaxclf.knn._select import LAST_RANK, members_of, smallest, take


@exportable
class Neighbors(NamedTuple):
    """(queries, k) arrays, ordered by distance and then by index."""

    distances: Any
    indices: Any


@pytree
class Index:
    """Training rows prepared for searching. Make one with `build`."""

    rows: Array
    n_rows: Array
    """How many of the rows are real; any others are padding."""
    sketches: _sketch.Sketch | None
    """One for each shard."""
    boxes: _boxes.Boxes | None
    metric: MetricLike = static()
    p: float | None = static()


def fit_sketches(rows: Array, n_rows: Array, metric: Metric) -> _sketch.Sketch | None:
    def fit(number: Array, shard: Array, n_rows: Array) -> _sketch.Sketch:
        return _sketch.fit_sketch(metric, shard, _real_rows(number, shard, n_rows))

    return map_shards(fit, lax.stop_gradient(rows), n_rows) if can_sketch(metric) else None


def plans_for(index: Index, k: int) -> list[Plan]:
    shape = (len(index.rows) // shard_count(index.rows), index.rows.shape[1])
    return ladder(Metric(index.metric, index.p), shape, k, boxed=index.boxes is not None)


def attempt(
    index: Index, queries: Array, k: Array, plan: Plan, dtype: Any
) -> tuple[Neighbors, Array]:
    """Each shard's ``k`` best candidates, not yet `in_order`, and which queries are decided."""
    metric = Metric(index.metric, index.p)

    def search_shard(
        number: Array, own: Any, n_rows: Array, boxes: Any, queries: Array, k: Array
    ) -> Any:
        rows, sketch = own[0], jax.tree.map(lambda leaf: leaf[0], own[1])
        n_real = _real_rows(number, rows, n_rows)
        first_index = jnp.int32(number) * len(rows)
        rows = pad_rows(rows, round_up(len(rows), plan.row_tile))
        if plan.filter == "none":
            groups = lax.broadcasted_iota(jnp.int32, (plan.width, len(queries)), 0)
        elif plan.filter == "boxes":
            groups, decides = _boxes.shortlist(boxes, metric, queries, plan.width, dtype)
        else:
            groups, decides = _sketch.shortlist(sketch, metric, rows, n_real, queries, plan)

        positions = members_of(groups, plan.group)
        found = _rescore(metric, rows, queries, groups, plan, dtype)
        indices = positions + first_index
        if boxes is not None:
            order = boxes.order.reshape(-1, plan.group).at[groups].get(mode="clip")
            indices = order.swapaxes(1, 2).reshape(positions.shape)
        found = jnp.where(positions < n_real, found, jnp.inf)
        indices = jnp.where(positions < n_real, indices, LAST_RANK)
        best = nearest(found, indices, k, plan.slots, None if boxes is None else indices)
        if plan.filter == "none":
            return best, jnp.ones(len(queries), bool)
        farthest = jnp.where(jnp.arange(plan.slots) < k, best.distances, 0).max(axis=1)
        return best, decides(farthest)

    own = (index.rows, index.sketches)
    best, decided = map_shards(search_shard, own, index.n_rows, index.boxes, queries, k)
    merged = (part.swapaxes(0, 1).reshape(len(queries), -1) for part in best)
    return Neighbors(*merged), decided.all(axis=0)


def nearest(
    found: Array, indices: Array, k: Array, slots: int, ranks: Array | None = None
) -> Neighbors:
    """The ``k`` best of (candidates, queries), unordered in the first of (queries, slots)."""
    count = jnp.minimum(k, slots)
    positions = smallest(found, slots, count, ranks).positions
    is_filled = jnp.arange(slots)[:, None] < count
    return Neighbors(
        jnp.where(is_filled, take(found, positions), jnp.inf).T,
        jnp.where(is_filled, take(indices, positions), LAST_RANK).T,
    )


def in_order(candidates: Neighbors) -> Neighbors:
    return Neighbors(*lax.sort(tuple(candidates), num_keys=2, is_stable=False))


def _rescore(
    metric: Metric, rows: Array, queries: Array, groups: Array, plan: Plan, dtype: Any
) -> Array:
    """Direct distances, (candidates, queries), to the rows of each query's groups."""
    queries_at_once, groups_at_once = plan.rescored

    def for_queries(tile: tuple[Array, Array]) -> Array:
        def for_groups(some: Array) -> Array:
            # Reshaped outside the loop, the rows would be copied.
            members = rows.reshape(-1, plan.group, rows.shape[1]).at[some.T].get(mode="clip")
            found = distances(metric, tile[0][:, None, None], members, dtype, plan.rescale)
            return found.swapaxes(0, 1)

        found = map_tiles(for_groups, tile[1].T, groups_at_once)
        return found.swapaxes(0, 1).reshape(len(tile[0]), -1)

    return map_tiles(for_queries, (queries, groups.T), queries_at_once).T


def _real_rows(number: Array, shard: Array, n_rows: Array) -> Array:
    return jnp.clip(n_rows - number * len(shard), 0, len(shard)).astype(jnp.int32)
