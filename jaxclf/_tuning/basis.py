"""Sizes and defaults of the hidden-layer model.

The sizes follow the platform and change nothing beyond rounding. The defaults decide which model
an untuned fit gives, so they are the same everywhere.
"""

import math
from typing import NamedTuple

from jaxclf._core import devices


class Sizes(NamedTuple):
    tile_values: int
    """Features plus hidden values held at once. A CPU keeps them in cache; a GPU wants many."""
    first_call_work: int
    """Multiply-adds that surely take less than `CHUNK_SECONDS`, before any were timed."""
    float64_work: int
    """Up to this many multiply-adds, predicting in float64 at once beats checking float32."""
    transposed_from: float
    """From this many features, D X is faster when D is first transposed."""
    query_values: int
    """Features plus hidden values in one chunk of queries: enough to outweigh the call."""
    query_rows: int
    """The most queries in a chunk, so that narrow rows too are shared among threads."""
    query_tile_values: int
    """`query_values` for one tile of a chunk. A CPU's thread keeps it in its own core's cache."""
    query_tile_rows: int
    """The most queries in a tile. XLA splits taller ones among cores that are already busy."""
    sparse_query_values: int
    """Stored plus hidden values in one chunk of sparse queries, which is not cut into tiles."""
    sparse_unit_cost: float
    """Dense cells that are answered while SciPy multiplies one stored value for one unit."""
    query_threads: int
    """Beyond these, memory and Python's lock set the pace. Two keep a GPU fed."""


_CPU = Sizes(
    tile_values=2**19,
    first_call_work=2**29,
    float64_work=2**22,
    transposed_from=512,
    query_values=2**21,
    query_rows=2**15,
    query_tile_values=2**17,
    query_tile_rows=2**9,
    sparse_query_values=2**19,
    sparse_unit_cost=0.05,
    query_threads=8,
)
_GPU = Sizes(
    tile_values=2**26,
    first_call_work=2**32,
    float64_work=2**26,
    transposed_from=math.inf,
    query_values=2**28,
    query_rows=2**17,
    query_tile_values=2**28,
    query_tile_rows=2**17,
    sparse_query_values=2**28,
    sparse_unit_cost=math.inf,
    query_threads=2,
)


def sizes() -> Sizes:
    return _CPU if devices.platform() == "cpu" else _GPU


def query_threads(n_chunks: int) -> int:
    return _threads(min(n_chunks, sizes().query_threads))


def host_threads(n_tiles: int) -> int:
    return _threads(min(n_tiles // HOST_TILES_A_THREAD, HOST_THREADS))


def _threads(wanted: int) -> int:
    """As `thread_map` counts them: 0, for the caller's own, in place of one."""
    count = min(wanted, devices.cores())
    return count if count > 1 else 0


# Hidden values and scores held at once when features outnumber units: slicing X then costs more.
WIDE_TILE_VALUES = 2**23
# Narrower tiles make poor matrix products, however wide the model is.
SMALLEST_TILE = 64
# Queries need no ∂V, so wide ones gain more from the cache than they lose in the product.
SMALLEST_QUERY_TILE = 32
# Queries that are stored by column are copied in runs of a tile's height, and short runs are slow.
SMALLEST_COLUMN_TILE = 256
# The length of the schedule that one compiled call receives.
MOST_STEPS_A_CALL = 256
# Stopping is tested on the host, after whole epochs that hold at least this many steps.
STEPS_BETWEEN_TESTS = {"adam": 256, "gd": 256, "lbfgs": 10}
# float32 copies of the parameters at a fit's peak: state, gradient, and the float64 result.
PARAMETER_COPIES = {"adam": 10, "gd": 8, "lbfgs": 56}
# Divergence is gross, so this many batches show it.
PROBED_BATCHES = 16
# Held-out rows in one batch; it only decides how much of the last is padding.
VALIDATION_BATCH = 2048
# Values that the host shuffles and scales at once, to stay in cache.
HOST_TILE_VALUES = 2**17
# The same for sparse rows, since SciPy holds Python's lock for a while each time it picks some.
SPARSE_HOST_TILE_VALUES = 2**19
# It shares those tiles among at most so many threads, since it is bound by memory, and only if
# each gets enough of them to repay its start.
HOST_THREADS = 4
HOST_TILES_A_THREAD = 3

# Sparse rows are made dense up to this width, or up to so many cells for each stored value: dense
# products then win.
WIDEST_DENSIFIED = 1024
CELLS_PER_VALUE = 20
# Centring adds no accuracy to columns whose centres are within so many deviations of 0.
HARMLESS_OFFSET = 4

# Rows from which a column's mean and deviation are estimated, to about 2%.
SCALING_SAMPLE = 2048
# A column that leaves its usual value in fewer of those rows is measured on all rows.
FEWEST_UNUSUAL = 16
# Rare sparse columns measured at once, on the rows that they use: more columns use more rows.
SPARSE_COLUMNS_A_TILE = 32
# Rows whose median is taken for a column's usual value.
USUAL_VALUE_SAMPLE = 31
# A rarer column is scaled as if it were this common: its values stay near 2, and not √rows.
RAREST_SHARE = 0.25
# Among OUTLIER_SAMPLE rows, take the departure from the usual value that only OUTLIER_SHARE of
# the departures exceed. An outlier is OUTLIER_DISTANCE times as far: 16 deviations of a Gaussian.
OUTLIER_SAMPLE = 256
OUTLIER_SHARE = 0.1
OUTLIER_DISTANCE = 10
# Until it has seen this many rows, a scaling widens to keep new values within the reach below.
PROVISIONAL_ROWS = 64
PROVISIONAL_REACH = 3

# float32 scores are trusted to this many roundings of the sum of their terms' magnitudes.
ROUNDING_ALLOWANCE = 8
# Scores that may be further off than this are recomputed in float64, even if the label is clear.
LARGEST_SCORE_ERROR = 0.05

# The "spread" start: offsets reach both bends of tanh, and directions start at this share of
# Glorot's. tanh is odd, so units that all start near 0 are slow to learn an even function.
SPREAD_OFFSET = 2.5
SPREAD_GAIN = 0.3

# What "auto" means. Chosen on public tables of 130 to 60,000 rows, and on generated curves.
TOL = 1e-4
BATCH_SIZE = 200
# Adam runs the epochs that hold this many steps, within these limits.
ADAM_STEPS = 1200
FEWEST_EPOCHS = 30
MOST_EPOCHS = 400
FULL_BATCH_STEPS = {"gd": 10_000, "lbfgs": 200}
# L-BFGS is for problems up to these sizes. With more units, Adam is as accurate and much sooner,
# and the "spread" start beats Glorot's.
LBFGS_ROWS = 2048
FEW_UNITS = 16
# Adam's largest step is this over √features, so that it moves a unit's input alike at any width.
ADAM_STEP = 0.12
# Adam's first steps move every entry by the whole step at once, so the step grows over this many.
WARM_UP_STEPS = 10
# A stream has no end to decay towards, so its step stays at this share of that.
STREAM_STEP_SHARE = 0.25
# Gradient descent's step on the mean cost is this over √units, as their curvatures add up.
DESCENT_STEP = 2.0


def l2(n_rows: float, n_features: float) -> float:
    """The penalty for rows of weight 1.

    It is strongest for up to 160 rows a feature and a dozen features or more, which overfit most.
    Few features need the curvature that it would flatten, a handful of rows cannot outweigh it,
    and many rows for each feature need little of it.
    """
    return min(5, n_features**2 / 40, n_rows / 40, max(800 * n_features / n_rows, 1))
