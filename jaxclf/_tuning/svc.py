"""Sizes and thresholds of the SVC's solver."""

from typing import Any, NamedTuple

import numpy as np

from jaxclf._core import devices
from jaxclf._core.devices import on_cpu
from jaxclf._core.tiling import bucket, power_of_two, round_up

# --- Gradient steps on one block ---
# The step grows by this much each time, until the measured curvature objects.
STEP_GROWTH = 1.03
CURVATURE_MARGIN = 1.1
# By bytes in a float. Beyond this a fresh block gains more; or in float64, exact steps do.
BLOCK_STEPS = {4: 1200, 8: 400}
# Factorisations that may follow them. Each costs about as much as those 400 steps.
EXACT_FACES = 4
# Their ridge, in epsilons of the matrix. A large one keeps the inverse accurate while many
# variables are pinned; smaller ones then reach the flattest directions.
FIRST_RIDGE, RIDGE_AFTER_SUCCESS, RIDGE_AFTER_FAILURE = 1e6, 0.25, 1e3

# --- Working sets ---
# Up to this many rows, the cost of a call matters more than the cost of kernel values.
SMALL_PROBLEM = 4096
# Above this many rows, a CPU gains from solving a shortlist of them first.
SHORTLIST_FROM = 5120
# Up to this many rows in a batch, compiling a third sooner is worth running a tenth slower.
COMPILED_SOONER_UP_TO = 6144
# From this many rows, one working set may take a good part of a second.
LARGE_PROBLEM = 50_000
# A traced fit cannot change its plan, and takes a problem of up to this many rows to be easy.
PRESUMED_EASY = 1024
# From this many features, a CPU reads a stored kernel value faster than it computes one.
WIDE = 200
# Gradient steps that a small problem takes in small blocks, however many rows are free.
EASY_STEPS = 2000
# With no more free rows than this, it keeps to small blocks after that too.
FEW_FREE_ROWS = 48
# A large problem starts in small blocks too, if a sample shows at most this many α at their cost.
FEW_BOUND_ROWS = 200
# Of each class, the rows that stand for its mean in that sample, and those tested against it.
ANCHOR_ROWS, TESTED_ROWS = 16, 512
# Working sets in the first call for an easy problem, before any has been timed.
FIRST_EASY_SETS = 16
# Blocks solved within one shortlist, by bytes in a float. It bounds the wait for Ctrl-C.
BLOCKS_PER_SHORTLIST = {4: 48, 8: 12}

# Kernels that a search solves at once: the second fills the cores that the first leaves idle.
KERNELS_AT_ONCE = 2

# From this many queries, a pure prediction gains from sorting out the support vectors.
QUERIES_TO_SORT_FOR = 256

# --- Derivatives of a fit ---
# Free rows factorised to precondition their linear system; it costs their cube.
PRECONDITIONER_BLOCK = 2048
# Conjugate-gradient steps on it, at most.
DERIVATIVE_STEPS = 1000

# --- Precision ---
# Aim a little inside tol, so that rounding seldom forces another round.
TOL_MARGIN = 0.8
# float64 rounds in a row that may fail to halve the violation.
PATIENCE = 3
# Rounds of a traced fit, which has no float64 to move to.
TRACED_ROUNDS = 6
# A worst-case bound is about this far above the errors that occur, whose signs are mixed.
BOUND_PESSIMISM = 100
# The gradient's error, in units of epsilon × the typical kernel error × ‖β‖.
NOISE_FACTOR = 3
# With a typical kernel error of more epsilons than this, float32 is not tried.
FLOAT32_KERNEL_ERROR = 1e4
# Nor if the gradient's error would be more epsilons than this, with every α at C.
FLOAT32_GRADIENT_ERROR = 1e6
# Nor with C or kernel values beyond this or its inverse, since they get squared and multiplied.
FLOAT32_RANGE = 1e9
# Rows, at least, that the data's centre is estimated from.
CENTRE_SAMPLE = 100
# With squared norms above this, even float64 needs direct differences for the RBF kernel.
DIRECT_DIFFERENCE_NORM = 1e6

# --- Data ---
# Problems on more than this share of the rows mask the others, and do not copy their own.
MASKED_SHARE = 0.6
# Repeated rows are merged if this share of all rows repeat, going by this many of their features.
REPEATED_SHARE = 0.15
FINGERPRINT_FEATURES = 128
# Sparse data with at most this many cells for each stored value is faster made dense.
DENSE_CELLS_PER_VALUE = 32
# Multiplications in one float64 product; more are split, so that no call is long.
PRODUCT_WORK = 3e10
# A kernel value's exponential costs about as much as this many features.
FEATURES_PER_EXPONENTIAL = 100
# Up to this many rows, a problem whose kernel only the host has is sent to the device whole.
HOST_PROBLEM_SENT_WHOLE = 2048
# Rows that the size of a caller's kernel values is estimated from.
SCALE_SAMPLE = 64
# Values that the host takes through several passes: few enough to stay in cache.
CACHED_TILE = 2**17
# The side of the square tiles that the host reads a transpose or a diagonal in.
SQUARE_TILE = 256
# Kernel values that the host computes at once.
HOST_TILE = 2**21


def block_aim(violation: Any, size: int) -> Any:
    """The violation that a block is solved to; the next block would undo more."""
    return (0.05 if size <= 64 else 0.15 if size <= 128 else 0.3) * violation


def shortlist_aim(violation: Any, size: int) -> Any:
    """The same for a shortlist. Near the end it holds every row that matters, so aim further."""
    return 0.05 * violation * violation.clip(max=1)


def is_easy(steps: np.ndarray, n_free: np.ndarray, n_rows: int, separated: bool) -> bool:
    """Whether small blocks still suit these problems. Large ones are another compilation."""
    if plan(n_rows, 1, easy=True) == plan(n_rows, 1):
        return False
    if n_rows > SMALL_PROBLEM:
        return separated and steps.max() < EASY_STEPS
    return not ((steps >= EASY_STEPS) & (n_free > FEW_FREE_ROWS)).any()


def worth_sampling(n_rows: int) -> bool:
    """Whether knowing that its classes are separated could change a problem's plan."""
    return on_cpu() and n_rows > SMALL_PROBLEM


def float32_steps(n_rows: Any) -> Any:
    """Gradient steps after which a problem counts as ill-conditioned and moves to float64."""
    return 5_000 + 20 * n_rows


def stall_steps(n_rows: Any) -> Any:
    """Gradient steps after which a problem is given up."""
    return 400_000 + 400 * n_rows


class Plan(NamedTuple):
    """The static sizes of one compiled solver."""

    sizes: tuple[int, ...]
    """Rows in each nested working set; gradient steps run on the last."""
    store_shortlist: bool
    """Whether the outer working set's kernel block is formed once, not for each inner set."""
    check_every: int
    """Gradient steps between stopping tests."""
    tile: tuple[int, int]
    """Rows and columns of kernel values that exist at once."""
    lockstep: int
    """Problems of a batch that run side by side; the others wait their turn."""


def plan(
    n_rows: int,
    n_features: int,
    cache_bytes: float = 200 * 2**20,
    *,
    shrinking: bool = True,
    easy: bool = False,
    batched: bool = False,
) -> Plan:
    """The sizes for one two-class problem. Small blocks suit an ``easy`` one: few rows are free."""
    small = n_rows <= SMALL_PROBLEM
    if on_cpu():
        shortlist = 2048 if n_rows < 12_000 else 4096 if n_rows < 150_000 else 16_384
        shrinking = shrinking and not easy and n_rows > SHORTLIST_FROM
        if easy:
            block = 64 if (batched and 96 < n_rows <= 2048) or not small else 128
        else:
            # A 512-row float32 block about fills a core's second-level cache.
            block = 384 if 512 < n_rows <= SHORTLIST_FROM else 512
        # Few multipliers change in a late set, and only wide rows need a large product.
        tile = (4096, 64) if n_features <= 32 else (2048, 128 if small else 256)
        check_every = 4 if min(n_rows, block) <= 128 else 8
        # A step on so few rows is nearly all overhead, which problems in lockstep share.
        lockstep = 32 if batched and n_rows <= 96 else 1
    else:
        block, shortlist = 2048, 16_384
        shrinking = shrinking and n_rows > 1.5 * shortlist
        tile, check_every, lockstep = (65_536, 2048), 32, 2**20
    sizes = (shortlist, block) if shrinking else (min(n_rows, block),)
    store = shrinking and worth_storing(shortlist, n_features, cache_bytes)
    return Plan(sizes, store, check_every, tile, lockstep)


def stepped_plan(n_rows: int, n_free: int, easy: bool) -> Plan:
    """The sizes for a problem stepped from Python, where a stored shortlist saves many calls."""
    traced = plan(n_rows, WIDE, easy=easy)
    if on_cpu():
        # Shortlists that lack some free rows undo each other's work. The larger one stays under
        # the 32 MB up to which glibc reuses memory.
        shortlist, block = (1536 if n_free < 1400 else 2816), 384
    else:
        shortlist, block = 8192, 2048
    sizes = min(n_rows, shortlist), min(traced.sizes[-1], block)
    return traced._replace(sizes=sizes, store_shortlist=True)


def worth_caching(n_rows: int, n_features: int, cache_bytes: float) -> bool:
    """Whether a row cache on the host beats computing dense rows again."""
    costly = on_cpu() and n_features >= WIDE and n_rows > SMALL_PROBLEM
    # It must hold the free rows, which are seldom more than an eighth of all.
    return costly and 4 * n_rows * (n_rows / 8) <= cache_bytes


def rows_per_fill(n_rows: int) -> int:
    """Kernel rows that a cache computes at once."""
    return max(min(power_of_two(HOST_TILE // n_rows), 128), 16)


def worth_storing(n_rows: int, n_features: int, cache_bytes: float) -> bool:
    """Whether to form a square kernel matrix once, and keep it on the device."""
    if on_cpu():
        return n_features >= WIDE and n_rows <= SMALL_PROBLEM and 8 * n_rows**2 <= cache_bytes
    return 8 * n_rows**2 <= max(cache_bytes, devices.free_bytes() / 4)


def product_tile(n_rows: int, n_features: int) -> int:
    """The side of the square tiles that gradients are recomputed in."""
    if not on_cpu():
        return min(n_rows, 2048)
    # Each tile copies its rows, which for wide ones only a large product repays.
    return min(n_rows, 512 if n_rows > SMALL_PROBLEM else 256 if n_features >= 1000 else 64)


def host_products(n_rows: int, n_features: int, n_problems: int) -> bool:
    """Whether data is so small that its float64 checks cost less than compiling them would."""
    return on_cpu() and n_rows <= 2048 and n_features <= 64 and n_problems <= 64


def padded_rows(n_rows: int, n_problems: int = 1) -> int:
    """The bucket for a problem: every padding row costs kernel values at every step."""
    if n_problems >= 256 and n_rows <= 512:  # so many repay a shape of their own
        return round_up(max(n_rows, 1), 16 if n_rows <= 128 else 32)
    if 512 < n_rows <= 2048:
        return round_up(n_rows, 256)
    return bucket(n_rows, smallest=64)


def workers(n_rows: int) -> int:
    """Threads that solve batches of problems: one problem keeps only one core busy."""
    return devices.cores() if on_cpu() and n_rows >= 400 else 1


def batch_size(n_problems: int, n_rows: int, row_width: int, n_workers: int) -> int:
    """Problems in one call: enough to hide its overhead, while their rows stay in cache."""
    if on_cpu() and n_rows > 2048:
        return 1
    most_rows, most_values = (2**15, 2**22) if on_cpu() else (2**20, 2**29)
    most = max(min(most_rows // n_rows, most_values // (n_rows * row_width)), 1)
    return min(power_of_two(-(-n_problems // n_workers)), power_of_two(most + 1) // 2)


def share_a_shape(lengths: np.ndarray) -> int:
    """How many of these falling lengths to pad like the first. Another shape is a compilation."""
    n_rows = padded_rows(int(lengths[0]))
    if n_rows <= 512:
        return len(lengths)
    close = np.count_nonzero(lengths > 0.7 * n_rows)
    enough_to_save = (n_rows - lengths[close:]).sum() > 16 * n_rows
    return max(int(close if enough_to_save else np.count_nonzero(lengths > n_rows / 4)), 1)


def expansion_tile(n_points: int) -> int:
    """Queries whose kernel values against all of ``n_points`` exist at once."""
    return max((2**21 if on_cpu() else 2**27) // n_points, 64)
