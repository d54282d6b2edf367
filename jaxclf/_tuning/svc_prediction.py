"""Sizes and thresholds of the SVC's predictions."""

from jaxclf._core.devices import on_cpu
from jaxclf._core.tiling import power_of_two, round_up
from jaxclf._tuning.svc import FEATURES_PER_EXPONENTIAL, HOST_TILE

# Below this many multiplications, a prediction saves less in float32 than the compilation costs.
FLOAT32_WORK = 4e8
# Queries that float32 left in doubt are done again so many at a time: one shape, one compilation.
DOUBTFUL_BATCH = 128


def work(n_queries: int, n_vectors: int, n_features: int) -> float:
    """The cost of a prediction, in multiplications."""
    return float(n_queries) * n_vectors * (n_features + FEATURES_PER_EXPONENTIAL)


def host_batch(n_vectors: int) -> int:
    """Queries whose kernel values the host computes at once."""
    return max(HOST_TILE // (n_vectors + 1), 1)


def on_host(work: float) -> bool:
    """Whether a prediction of so many multiplications costs less than preparing the device."""
    return on_cpu() and work < 3e6


def query_batch(n_classes: int) -> int:
    """Queries predicted at once. Each holds a value for every two classes."""
    most = 2048 if on_cpu() else 32_768
    return max(min(most, power_of_two(most * 512 // n_classes**2)), 8)


def vector_tile(n_vectors: int, n_classes: int) -> int:
    """Support vectors of one class that a batch of queries meets at once."""
    if n_vectors >= 512 * n_classes:
        return 256 if on_cpu() else 4096
    return 64 if n_classes <= 64 else 8


def padded_tiles(n_tiles: int, tile: int, width: int) -> int:
    """The bucket for tiles of support vectors: coarse, so that a grid of models shares its code."""
    cheap = min(4608, power_of_two(2**17 // width)) // tile
    return max(round_up(n_tiles, max(power_of_two(n_tiles) // 4, 1)), cheap)
