"""The ladder of attempts at a search, from the cheapest to one that cannot fail."""

import math
from typing import Literal, NamedTuple

from jaxclf._tiling import power_of_two, round_up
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
    sizes = tuning.sizes()
    slots = slots_for(k, n_rows)

    plans: list[Plan] = []

    def plan(kind: Filter, width: int, group: int) -> Plan:
        # Selection holds a few copies of the candidates, and of the runs or boxes they come from.
        n_values = width * (1 if kind == "none" else max(group, tuning.SELECTION_FANOUT))
        query_bytes = 28 * n_values + 16 * n_features
        queries = min(sizes.query_tile, _power_of_two_within(sizes.candidate_bytes / query_bytes))
        rows = row_tile(n_rows)
        n_tiles, tile_bytes = -(-n_rows // rows), 4 * queries * rows // group
        n_segments = -(-n_tiles // max(sizes.minima_bytes // tile_bytes, 1))
        segment = max(-(-n_tiles // n_segments), -(-width * group // rows))
        at_once = _power_of_two_within(sizes.rescored_values / (width * group * n_features))
        groups = max(sizes.rescored_values // (group * n_features), 1)
        rescale = bool(plans) or metric.p != 2 or kind in ("boxes", "none")
        return Plan(kind, slots, width, group, rescale, queries, rows, segment, (at_once, groups))

    filters: list[Filter] = ["boxes"] if boxed else _sketch_filters(metric, shape)
    width = _first_width(filters[0], k, n_features) if filters else n_rows
    while math.prod(shape) > (
        tuning.EXHAUSTIVE_RETRY_VALUES if plans else tuning.EXHAUSTIVE_VALUES
    ):
        group = tuning.LEAF_ROWS if boxed else min(_group_size(shape, width), row_tile(n_rows))
        if 2 * width * group > n_rows:
            break
        plans.append(plan(filters[min(len(plans), len(filters) - 1)], width, group))
        width *= tuning.WIDENING
    return [*plans, plan("none", n_rows, 1)]


def slots_for(k: int, n_rows: int) -> int:
    return min(_bucket(int(tuning.FIRST_WIDTH[0] * k) + tuning.FIRST_WIDTH[1]), n_rows)


def boxes_pay(metric: Metric, shape: tuple[int, ...]) -> bool:
    limits = tuning.BOXES_FROM_ROWS
    if not tuning.sizes().boxes or metric.p is None or shape[1] not in limits:
        return False
    return shape[0] >= (limits[shape[1]] if metric.p == 2 else min(limits.values()))


def can_sketch(metric: Metric) -> bool:
    return metric.name == "cosine" or metric.p in (1, 2, math.inf)


def row_tile(n_rows: int) -> int:
    return min(tuning.sizes().row_tile, power_of_two(n_rows))


def kept_filter(metric: Metric, shape: tuple[int, ...]) -> Filter | None:
    """The filter, if any, whose form of the rows is worth making once and keeping."""
    first = _sketch_filters(metric, shape)[0]
    return first if math.prod(shape) <= tuning.sizes().kept_values.get(first, 0) else None


def _sketch_filters(metric: Metric, shape: tuple[int, ...]) -> list[Filter]:
    """A filter for each attempt, ever more accurate; the last is repeated."""
    if not can_sketch(metric):
        return []
    if metric.p in (1, math.inf):
        return ["differences"]
    pays = shape[1] >= tuning.NARROW_FROM_FEATURES and math.prod(shape) >= tuning.NARROW_FROM_VALUES
    return [
        "bfloat16" if tuning.sizes().narrow_products and pays else "float32",
        "float32",
        "differences",
    ]


def _first_width(kind: Filter, k: int, n_features: int) -> int:
    if kind == "boxes":
        side = (k / tuning.LEAF_ROWS) ** (1 / n_features) + tuning.BOX_OVERHANG
        return _bucket(int(side**n_features))
    factor, extra = tuning.FIRST_NARROW_WIDTH if kind == "bfloat16" else tuning.FIRST_WIDTH
    return _bucket(int(factor * k) + extra)


def _group_size(shape: tuple[int, int], width: int) -> int:
    balanced = math.sqrt(tuning.GROUP_COST * shape[0] / (width * (shape[1] + tuning.ROW_COST)))
    return min(_power_of_two_within(balanced * math.sqrt(2)), tuning.LARGEST_GROUP)


def _bucket(width: int) -> int:
    return round_up(width, max(tuning.WIDTH_STEP, power_of_two(width) // 8))


def _power_of_two_within(limit: float) -> int:
    return power_of_two(max(int(limit), 1) + 1) // 2
