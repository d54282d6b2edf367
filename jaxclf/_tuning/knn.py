"""Sizes for the neighbour search. None of them changes which neighbours are found."""

import functools
from pathlib import Path
from typing import NamedTuple

from jaxclf._core import devices


class Sizes(NamedTuple):
    query_tile: int
    """Most queries in one compiled call; preparing a tile of rows is shared among them."""
    row_tile: int
    """Rows scored at once. On a CPU their scores should stay in cache until they are reduced."""
    row_tile_values: int
    """Their coordinates at most, since a tile is copied or sketched before it is scored."""
    sketched_values: int
    """Coordinates sketched at once in a fit, which passes over them several times."""
    rescored_values: int
    """Coordinates gathered at once for direct differences."""
    candidate_bytes: int
    """Roughly what one call may hold for its shortlists; it lowers the query tile for large k."""
    minima_bytes: int
    """Group minima held at once. With the shortlists they stay under the 32 MB up to which glibc
    reuses memory: beyond that, every call would pay for fresh pages."""
    kept_values: dict[str, int]
    """The largest rounded copy of the rows that is kept; larger ones are made a tile at a time."""
    threads: int
    """Calls in flight. XLA runs much of a call on one core, and the host prepares the next."""
    narrow_products: bool
    """Whether bfloat16 products are faster than float32 ones."""
    boxes: bool
    """Whether to skip rows by bounding boxes, which trades arithmetic for many small steps."""


def sizes() -> Sizes:
    if devices.platform() == "cpu":
        return Sizes(
            query_tile=512,
            row_tile=1024,
            row_tile_values=2**22,
            sketched_values=2**17,
            rescored_values=2**16,
            candidate_bytes=12 * 2**20,
            minima_bytes=18 * 2**20,
            kept_values={"bfloat16": 3 * 2**24, "float32": 2**23},
            threads=min(devices.cores(), 4),
            narrow_products=_cpu_multiplies_bfloat16(),
            boxes=True,
        )
    return Sizes(
        query_tile=2048,
        row_tile=2**15,
        row_tile_values=2**27,
        sketched_values=2**25,
        rescored_values=2**25,
        candidate_bytes=2**29,
        minima_bytes=2**29,
        kept_values={"float32": 2**28},
        threads=2,
        narrow_products=False,
        boxes=False,
    )


def within_free_memory(query_tile: int) -> int:
    """``query_tile``, halved until the calls in flight take half a GPU's free memory at most."""
    free = 0 if devices.platform() == "cpu" else devices.free_bytes()
    full = sizes()
    call_bytes = full.candidate_bytes + full.minima_bytes + 4 * full.query_tile * full.row_tile
    while 0 < free < 2 * full.threads * call_bytes and query_tile > SMALLEST_QUERY_TILE:
        query_tile, call_bytes = query_tile // 2, call_bytes // 2
    return query_tile


@functools.cache
def _cpu_multiplies_bfloat16() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and "avx512_bf16" in description.read_text()


# Shapes

# Query tiles grow from this size by this factor, so that few shapes are compiled.
SMALLEST_QUERY_TILE = 8
QUERY_TILE_GROWTH = 4
# Undecided queries that a pure function tries again at once.
RETRY_TILE = 64
# Fewer training rows than this share one shape.
SMALLEST_ROW_BUCKET = 64
# Roughly the neighbours or votes held at once by a caller that keeps neither.
BLOCK_VALUES = 2**19

# Shortlists

# Groups opened at first, as (factor on k, extra): enough that the bound nearly always decides.
FIRST_WIDTH = (1.1, 3)
FIRST_NARROW_WIDTH = (1.3, 8)
# Widths are multiples of this, and of more as they grow, so that a grid over k compiles little.
WIDTH_STEP = 8
# Undecided queries are tried again with this many times more groups.
WIDENING = 8
# If an attempt decides less than this share of a batch, the other batches skip it.
GIVE_UP_BELOW = 0.4
# Rescoring a row costs about (features + ROW_COST) units, and keeping a group's minimum GROUP_COST.
# The group size balances the two.
ROW_COST = 13
GROUP_COST = 1.5
LARGEST_GROUP = 64
# Up to this many units, rescoring every row is as quick as any shortlist.
EXHAUSTIVE_COST = 2**12
# Up to this many, it is too quick for a second, wider shortlist to repay its compilation.
EXHAUSTIVE_RETRY_COST = 2**17
# The largest share of the rows that a first shortlist opens, and that a later one does. Later ones
# take few queries at once, and beyond this are slower than rescoring every row.
FIRST_SHARE = 1 / 2
RETRY_SHARE = 1 / 8
# With fewer features or coordinates, the products are too small a share for bfloat16 to pay.
NARROW_FROM_FEATURES = 32
NARROW_FROM_VALUES = 2**19
# Rows that the sketch's centre and scale are taken from.
SKETCH_SAMPLE = 32
# Up to this many features, a row's squared length is added soonest as a column of the product.
FOLDED_FEATURES = 16
# The most features added to a tile of direct differences in one pass over it.
FEATURES_PER_PASS = 16
# Higher powers of differences would vanish in float32, so rows are scored by the largest instead.
HIGHEST_SCORE_POWER = 8
# Up to this many features, sums over them are written out: XLA reduces a short axis slowly.
UNROLLED_FEATURES = 8
# Selection first keeps the best runs of this many values, while that discards most of them.
SELECTION_FANOUT = 8
# Up to this many values are selected by insertion, which runs and compiles sooner than bisection.
INSERTION_SLOTS = 16

# Boxes

# For each number of features, the rows from which boxes beat scoring every row by a product.
BOXES_FROM_ROWS = {1: 2**10, 2: 2**10, 3: 2**14, 4: 2**15, 5: 2**18, 6: 2**19}
# The same for other powers than 2, which score rows more slowly.
OTHER_BOXES_FROM_ROWS = {1: 2**10, 2: 2**10, 3: 2**12, 4: 2**14, 5: 2**15, 6: 2**16}
# The ball around k neighbours nearly always meets no more leaves than a cube of them whose side is
# this many leaves longer than its own.
BOX_OVERHANG = 1.3
# The time follows the number of leaves opened, so that is rounded up less than a sketch's groups.
BOX_WIDTH_STEP = 2
# Boxes hold no tile of scores, so a call takes more queries.
BOX_QUERY_TILE = 1024
# Rows in the smallest boxes, and boxes in each larger one.
LEAF_ROWS = 8
BOX_FANOUT = 8
# A node is cut into this many slabs by one sort, across the widest spread of a sample of its rows.
SLABS = 4
SPREAD_SAMPLE = 32

# Repeated rows

# From this many rows, REPEAT_SAMPLE × √rows of them are sampled. That shows about 32 repeats for
# each copy of a typical row, and two copies are enough to overflow a first shortlist.
REPEATS_FROM_ROWS = 2**10
REPEAT_SAMPLE = 8
SAMPLED_REPEATS = 64

# On the host

# Sparse rows are made dense if that takes at most this many times what they store, or is small.
DENSE_GROWTH = 32
DENSE_VALUES = 2**20
# Distances, or stored values of row pairs, that NumPy or SciPy computes at once.
HOST_VALUES = 2**19
# The most queries at once, however few distances each has.
HOST_QUERY_TILE = 2048
# Values that one thread copies at once.
COPIED_VALUES = 2**21
# A query's distances are dealt into sets, whose minima bound the k-th. With this many, few
# neighbours share a set, and NumPy's inner loops are long.
HOST_SETS_PER_NEIGHBOR = 4
FEWEST_HOST_SETS = 256
# From this many rows, a shortlist for one of SciPy's metrics repays its compilation.
STRETCH_FROM_ROWS = 2**11
