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
    query_tile: int
    row_tile: int
    rescored_values: int


def ladder(metric: Metric, shape: tuple[int, int], k: int, boxed: bool = False) -> list[Plan]:
    """Plans for ``k`` neighbours in a shard of rows of this ``shape``; the last rescores all."""
    n_rows, n_features = shape
    sizes = tuning.sizes()
    row_tile = min(sizes.row_tile, power_of_two(n_rows))
    slots = slots_for(k, n_rows)

    def plan(kind: Filter, width: int, group: int) -> Plan:
        n_minima = 0 if kind == "boxes" else n_rows // group
        n_children = width * tuning.BOX_FANOUT * n_features if kind == "boxes" else 0
        query_bytes = 4 * n_minima + 32 * width * group + 8 * n_children + 16 * n_features
        tile = min(sizes.query_tile, _power_of_two_within(sizes.scratch_bytes / query_bytes))
        return Plan(kind, slots, width, group, tile, row_tile, sizes.rescored_values)

    plans: list[Plan] = []
    filters = ["boxes"] if boxed else _sketch_filters(metric, shape, sizes.narrow_products)
    width = _first_width(filters[0], k, n_features) if filters else n_rows
    while n_rows * n_features > tuning.EXHAUSTIVE_VALUES:
        group = tuning.LEAF_ROWS if boxed else min(_group_size(shape, width), row_tile)
        if 2 * width * group > n_rows:
            break
        plans.append(plan(filters[min(len(plans), len(filters) - 1)], width, group))
        width *= tuning.WIDENING
    return [*plans, plan("none", n_rows, 1)]


def slots_for(k: int, n_rows: int) -> int:
    return min(_bucket(math.ceil(tuning.FIRST_WIDTH[0] * k) + tuning.FIRST_WIDTH[1]), n_rows)


def can_sketch(metric: Metric) -> bool:
    return metric.name == "cosine" or metric.p in (1, 2, math.inf)


def _sketch_filters(metric: Metric, shape: tuple[int, int], narrow: bool) -> list[Filter]:
    """A filter for each attempt, ever more accurate; the last is repeated."""
    if not can_sketch(metric):
        return []
    if metric.p in (1, math.inf):
        return ["differences"]
    pays = shape[1] >= tuning.NARROW_FROM_FEATURES and math.prod(shape) >= tuning.NARROW_FROM_VALUES
    return ["bfloat16" if narrow and pays else "float32", "float32", "differences"]


def _first_width(kind: Filter, k: int, n_features: int) -> int:
    if kind == "boxes":
        # Leaves that the ball of k rows meets, if it meets the usual number when it is small.
        side = tuning.BOX_RULES[n_features][1] ** (1 / n_features)
        return _bucket(math.ceil((side + (k / tuning.LEAF_ROWS) ** (1 / n_features)) ** n_features))
    factor, extra = tuning.FIRST_NARROW_WIDTH if kind == "bfloat16" else tuning.FIRST_WIDTH
    return _bucket(math.ceil(factor * k) + extra)


def _group_size(shape: tuple[int, int], width: int) -> int:
    balanced = math.sqrt(tuning.GROUP_COST * shape[0] / (width * (shape[1] + tuning.ROW_COST)))
    return min(_power_of_two_within(balanced * math.sqrt(2)), tuning.LARGEST_GROUP)


def _bucket(width: int) -> int:
    ceiling = power_of_two(max(width, 8))
    return ceiling if ceiling <= tuning.COARSE_WIDTHS_UP_TO else round_up(width, ceiling // 16 * 2)


def _power_of_two_within(limit: float) -> int:
    return power_of_two(max(int(limit), 1) + 1) // 2
