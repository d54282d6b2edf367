"""The ladder of attempts at a search, from the cheapest to one that cannot fail."""

import math
from typing import Literal, NamedTuple

from jaxclf._core.tiling import power_of_two, round_up
from jaxclf._tuning import knn as tuning
from jaxclf.knn._metrics import Metric

Filter = Literal["boxes", "bfloat16", "float32", "differences", "none"]


class Plan(NamedTuple):
    """The static shape of one attempt."""

    filter: Filter
    slots: int
    """Room for neighbours: at least k, unless a shard has fewer rows."""
    width: int
    """Groups of rows that the filter passes on to be rescored."""
    group: int
    """Rows in a group."""
    rescale: bool
    """Whether rescoring guards squares against underflow, or leaves such queries undecided."""
    query_tile: int
    row_tile: int
    segment: int
    """Row tiles whose group minima are held at once."""
    rescored: tuple[int, int]
    """How many queries, and groups for each, are rescored at once."""


def ladder(metric: Metric, shape: tuple[int, int], k: int, boxed: bool = False) -> list[Plan]:
    """Plans for ``k`` neighbours in a shard of rows of this ``shape``; the last rescores all."""
    n_rows, n_features = shape
    slots = _slots_for(k, n_rows)
    filters: list[Filter] = ["boxes"] if boxed else _sketch_filters(metric, shape)
    width = _first_width(filters[0], k, slots, n_features) if filters else n_rows
    plans: list[Plan] = []
    worthwhile_from, largest_share = tuning.EXHAUSTIVE_COST, tuning.FIRST_SHARE
    while n_rows * (n_features + tuning.ROW_COST) > worthwhile_from:
        group = tuning.LEAF_ROWS if boxed else min(_group_size(shape, width), row_tile(shape))
        if width * group > largest_share * n_rows:
            break
        kind = filters[min(len(plans), len(filters) - 1)]
        rescale = boxed or metric.p != 2 or len(plans) > 0
        plans.append(_sized_plan(shape, kind, slots, width, group, rescale))
        width *= tuning.WIDENING
        worthwhile_from, largest_share = tuning.EXHAUSTIVE_RETRY_COST, tuning.RETRY_SHARE
    return [*plans, _sized_plan(shape, "none", slots, n_rows, 1, rescale=True)]


def _sized_plan(
    shape: tuple[int, int], kind: Filter, slots: int, width: int, group: int, rescale: bool
) -> Plan:
    """A plan with the largest tiles that the platform's budgets allow."""
    (n_rows, n_features), sizes = shape, tuning.sizes()
    # Selection holds a few copies of the candidates, and of the runs or boxes they come from.
    n_values = width * (1 if kind == "none" else max(group, tuning.SELECTION_FANOUT))
    query_bytes = 28 * n_values + 16 * n_features
    largest = tuning.BOX_QUERY_TILE if kind == "boxes" else sizes.query_tile
    queries = min(largest, _power_of_two_within(sizes.candidate_bytes / query_bytes))

    rows = row_tile(shape)
    n_tiles, tile_bytes = -(-n_rows // rows), 4 * queries * rows // group
    n_segments = -(-n_tiles // max(sizes.minima_bytes // tile_bytes, 1))
    segment = max(-(-n_tiles // n_segments), -(-width * group // rows))

    groups_at_once = max(sizes.rescored_values // (group * n_features), 1)
    rescored = _power_of_two_within(groups_at_once / width), groups_at_once
    return Plan(kind, slots, width, group, rescale, queries, rows, segment, rescored)


def _slots_for(k: int, n_rows: int) -> int:
    return min(_bucket(int(tuning.FIRST_WIDTH[0] * k) + tuning.FIRST_WIDTH[1]), n_rows)


def boxes_pay(metric: Metric, shape: tuple[int, ...]) -> bool:
    if not tuning.sizes().boxes or (metric.p is None and metric.name != "haversine"):
        return False
    limits = tuning.BOXES_FROM_ROWS if score_power(metric) == 2 else tuning.OTHER_BOXES_FROM_ROWS
    return shape[0] >= limits.get(shape[1], math.inf)


def can_sketch(metric: Metric) -> bool:
    return metric.name in ("cosine", "haversine") or (metric.p or 0) >= 1


def score_power(metric: Metric) -> float:
    """The p of a norm between sketches that is never above the metric's own."""
    p = metric.p or 2
    return p if p <= tuning.HIGHEST_SCORE_POWER else math.inf


def row_tile(shape: tuple[int, ...]) -> int:
    sizes = tuning.sizes()
    within_cache = _power_of_two_within(sizes.row_tile_values / shape[1])
    return min(sizes.row_tile, power_of_two(shape[0]), within_cache)


def sketched_tile(shape: tuple[int, ...]) -> int:
    return min(row_tile(shape), _power_of_two_within(tuning.sizes().sketched_values / shape[1]))


def kept_filter(metric: Metric, shape: tuple[int, ...]) -> Filter | None:
    """The filter, if any, whose form of the rows is worth making once and keeping."""
    first = _sketch_filters(metric, shape)[0]
    return first if math.prod(shape) <= tuning.sizes().kept_values.get(first, 0) else None


def _sketch_filters(metric: Metric, shape: tuple[int, ...]) -> list[Filter]:
    """A filter for each attempt, ever more accurate; the last is repeated."""
    if not can_sketch(metric):
        return []
    if score_power(metric) != 2:
        return ["differences"]
    pays = shape[1] >= tuning.NARROW_FROM_FEATURES and math.prod(shape) >= tuning.NARROW_FROM_VALUES
    return [
        "bfloat16" if tuning.sizes().narrow_products and pays else "float32",
        "float32",
        "differences",
    ]


def _first_width(kind: Filter, k: int, slots: int, n_features: int) -> int:
    if kind == "boxes":
        side = (k / tuning.LEAF_ROWS) ** (1 / n_features) + tuning.BOX_OVERHANG
        leaves = max(math.ceil(side**n_features) + 1, -(-slots // tuning.LEAF_ROWS))
        return _bucket(leaves, tuning.BOX_WIDTH_STEP)
    factor, extra = tuning.FIRST_NARROW_WIDTH if kind == "bfloat16" else tuning.FIRST_WIDTH
    return _bucket(int(factor * k) + extra)


def _group_size(shape: tuple[int, int], width: int) -> int:
    balanced = math.sqrt(tuning.GROUP_COST * shape[0] / (width * (shape[1] + tuning.ROW_COST)))
    return min(_power_of_two_within(balanced * math.sqrt(2)), tuning.LARGEST_GROUP)


def _bucket(width: int, step: int = tuning.WIDTH_STEP) -> int:
    return round_up(width, max(step, power_of_two(width) // 8))


def _power_of_two_within(limit: float) -> int:
    return power_of_two(max(int(limit), 1) + 1) // 2
