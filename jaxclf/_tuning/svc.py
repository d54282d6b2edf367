"""Sizes and thresholds of the SVC's solver and of its predictions."""

import os
from typing import NamedTuple

import jax

from jaxclf import _tuning
from jaxclf._tiling import bucket, power_of_two, round_up

# --- Gradient steps on one block ---
# The step grows by this much each time, until the measured curvature objects.
STEP_GROWTH = 1.03
CURVATURE_MARGIN = 1.1
# Beyond this, choosing a fresh block gains more than refining the present one.
BLOCK_STEPS = 400
# Exact steps cost the cube of their block, and need about one step for each row.
EXACT_BLOCK = 128

# --- Working sets ---
# A part is solved until its violation is this share of the whole's; more is soon undone.
BLOCK_REDUCTION = 0.3
SHORTLIST_REDUCTION = 0.1
# Blocks solved within one shortlist, by bytes in a float. It bounds the wait for Ctrl-C.
BLOCKS_PER_SHORTLIST = {4: 64, 8: 16}

# Free rows factorised to precondition the derivative of a fit; it costs their cube.
PRECONDITIONER_BLOCK = 2048

# --- Precision ---
# Aim a little inside tol, so that rounding seldom forces another round.
TOL_MARGIN = 0.8
# With a typical kernel error of more epsilons than this, float32 is not tried.
FLOAT32_ERROR_SCALE = 1e4
# Nor with C or kernel values beyond this or its inverse, since they get squared and multiplied.
FLOAT32_RANGE = 1e9
# With squared norms above this, even float64 needs direct differences for the RBF kernel.
DIRECT_DIFFERENCE_NORM = 1e6
# Below this many multiplications, a prediction saves less in float32 than the compilation costs.
FLOAT32_PREDICTION_WORK = 1e8

# --- Data ---
# Sparse data with at most this many cells for each stored value is faster made dense.
DENSE_CELLS_PER_VALUE = 32
# Multiplications in one float64 product; more are split, so that Ctrl-C is heard.
PRODUCT_WORK = 3e10
# A kernel value's exponential costs about as much as this many features.
FEATURES_PER_EXPONENTIAL = 100
# Kernel values that the host computes at once.
HOST_TILE = 2**21


def float32_steps(n_rows: int) -> int:
    """Gradient steps after which a problem counts as ill-conditioned and moves to float64."""
    return 5_000 + 20 * n_rows


def stall_steps(n_rows: int) -> int:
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
    lockstep: bool
    """Whether a batch of problems runs side by side, not one after another."""


def _on_cpu() -> bool:
    return _tuning.platform() == "cpu"


def plan(
    n_rows: int,
    n_features: int,
    cache_bytes: float = 200 * 2**20,
    *,
    shrinking: bool = True,
    on_host: bool = False,
) -> Plan:
    """The sizes for one two-class problem."""
    if _on_cpu():
        # A 512-row float32 block just fits a core's second-level cache.
        block = min(n_rows, 128 if n_rows <= 2048 else 512)
        shortlist = 2048 if n_rows < 12_000 or n_features >= 256 else 4096
        shortlist *= 4 if n_rows > 150_000 else 1
        tile, check_every = (2048, 256 if n_rows > 2048 else 128), 8
    else:
        block, shortlist = min(n_rows, 2048), 16_384
        tile, check_every = (65_536, 2048), 32
    if on_host:
        largest = max(block, power_of_two(int((cache_bytes / 8) ** 0.5)) // 2)
        sizes: tuple[int, ...] = (min(n_rows, largest), block)
    elif shrinking and n_rows > 1.5 * shortlist:
        sizes = (shortlist, block)
    else:
        sizes = (block,)
    store = on_host or (len(sizes) > 1 and worth_storing(shortlist, n_features, cache_bytes))
    return Plan(sizes, store, check_every, tile, lockstep=not _on_cpu())


def worth_storing(n_rows: int, n_features: int, cache_bytes: float) -> bool:
    """Whether to keep a square kernel matrix. A CPU recomputes narrow rows faster than it reads."""
    if _on_cpu():
        return n_features >= 200 and 8 * n_rows**2 <= cache_bytes
    return 8 * n_rows**2 <= max(cache_bytes, _free_bytes() / 4)


def _free_bytes() -> int:
    (device,) = jax.numpy.zeros(()).devices()
    memory = device.memory_stats() or {}
    return memory.get("bytes_limit", 0) - memory.get("bytes_in_use", 0)


def padded_rows(n_rows: int) -> int:
    """The bucket for a problem: every padding row costs kernel values at every step."""
    return round_up(n_rows, 256) if 512 < n_rows <= 2048 else bucket(n_rows, smallest=64)


def workers() -> int:
    """Threads that solve batches of problems: one problem keeps only one core busy."""
    if not _on_cpu():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def batch_size(n_problems: int, n_rows: int, row_width: int, n_workers: int) -> int:
    """Problems in one call: enough to hide its overhead, while their rows stay in cache."""
    most_rows, most_values = (2**15, 2**22) if _on_cpu() else (2**20, 2**29)
    most = max(min(most_rows // n_rows, most_values // (n_rows * row_width)), 1)
    return min(power_of_two(-(-n_problems // n_workers)), power_of_two(most + 1) // 2)


def query_batch(n_classes: int) -> int:
    """Queries predicted at once. Each holds a value for every two classes."""
    most = 2048 if _on_cpu() else 32_768
    return max(min(most, power_of_two(most * 512 // n_classes**2)), 8)


def vector_tile(n_vectors: int, n_classes: int) -> int:
    """Support vectors of one class that a batch of queries meets at once."""
    if n_vectors >= 512 * n_classes:
        return 256 if _on_cpu() else 4096
    return 64 if n_classes <= 64 else 8


def first_chunk(n_rows: int) -> int:
    """Working sets in the first call, before any has been timed."""
    return 16 if n_rows <= 2048 else 1


def shortest_alike(n_rows: int) -> int:
    """Problems longer than this are padded to ``n_rows``, to save compiling another shape."""
    return n_rows // 4 if n_rows > 512 else 0


def expansion_tile(n_points: int) -> int:
    """Queries whose kernel values against all of ``n_points`` exist at once."""
    return max((2**21 if _on_cpu() else 2**27) // n_points, 64)
