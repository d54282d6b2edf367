"""Sizes and defaults of the hidden-layer model.

The sizes follow the platform and change nothing beyond rounding. The defaults decide which model
an untuned fit gives, so they are the same everywhere.
"""

from typing import NamedTuple

from jaxclf import _tuning


class Sizes(NamedTuple):
    tile_values: int
    """Features plus hidden values held at once. A CPU keeps them in cache; a GPU wants many."""
    first_call_work: int
    """Multiply-adds that surely take less than `CHUNK_SECONDS`, before any were timed."""
    float64_work: int
    """Up to this many multiply-adds, predicting in float64 at once beats checking float32."""


_CPU = Sizes(tile_values=2**19, first_call_work=2**29, float64_work=2**22)
_GPU = Sizes(tile_values=2**26, first_call_work=2**32, float64_work=2**26)


def sizes() -> Sizes:
    return _CPU if _tuning.platform() == "cpu" else _GPU


# Narrower tiles make poor matrix products, however wide the model is.
SMALLEST_TILE = 64
# The length of the schedule that one compiled call receives.
MOST_STEPS_A_CALL = 256
# Stopping is tested on the host, after whole epochs that hold at least this many steps.
STEPS_BETWEEN_TESTS = {"adam": 256, "gd": 256, "lbfgs": 10}
# Divergence is gross, so this many batches show it.
PROBED_BATCHES = 16
# Held-out rows in one batch; it only decides how much of the last is padding.
VALIDATION_BATCH = 2048
# Values that the host shuffles and scales at once, to stay in cache.
HOST_TILE_VALUES = 2**17

# Sparse rows are made dense up to this width, or from this density: dense products then win.
WIDEST_DENSIFIED = 1024
LOWEST_DENSIFIED_DENSITY = 0.05

# Rows from which a column's mean and deviation are estimated, to about 2%.
SCALING_SAMPLE = 2048
# A column that leaves its usual value in fewer of those rows is measured on all rows.
FEWEST_UNUSUAL = 16
# Rows whose median is taken for a column's usual value.
USUAL_VALUE_SAMPLE = 31
# A rarer column is scaled as if it were this common: its values stay near 5, and not √rows.
RAREST_SHARE = 0.04

# float32 scores are trusted to this many roundings of the sum of their terms' magnitudes.
ROUNDING_ALLOWANCE = 16
# Scores that may be further off than this are recomputed in float64, even if the label is clear.
LARGEST_SCORE_ERROR = 1e-2
# Doubtful rows are recomputed this many at a time, so that one program serves.
RECOMPUTED_ROWS = 64

# What "auto" means.
L2 = 0.1
TOL = 1e-4
BATCH_SIZE = 200
# Adam's first step is this over √features, so a step moves a unit's input alike at any width.
ADAM_STEP = 0.1
LARGEST_ADAM_STEP = 0.03
# A stream never ends, so its step cannot decay to zero; it is this share of the first step.
STREAM_STEP_SHARE = 0.25
# Gradient descent's step on the mean cost is this over √units, as their curvature adds up.
DESCENT_STEP = 2.0
FULL_BATCH_STEPS = {"gd": 10_000, "lbfgs": 500}
ADAM_EPOCHS = 30
FEWEST_ADAM_STEPS = 500
LBFGS_ROWS = 0
SPARSE_QUERY_ROWS = 2048
