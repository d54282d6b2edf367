"""Rows arranged in batches and shards, and sums over a batch that never hold rows × units."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxclf._core import devices
from jaxclf._core.sharding import map_shards
from jaxclf._core.tiling import pad_rows, power_of_two, round_up
from jaxclf._core.types import Numeric
from jaxclf.basis import _network as network
from jaxclf.basis._params import Params

# Features plus hidden values held at once. A CPU keeps them in cache; a GPU wants many.
CPU_TILE_VALUES = 2**19
GPU_TILE_VALUES = 2**26
# Hidden values and scores held at once when features outnumber units: slicing X then costs more.
WIDE_TILE_VALUES = 2**23
# Narrower tiles make poor matrix products, however wide the model is.
SMALLEST_TILE = 64


class Batches(NamedTuple):
    """Arrays whose leading axes are (shard, batch, row). Padding rows have weight 0."""

    X: Numeric
    y: Numeric
    weights: Numeric


def deal(rows: Numeric, n_batches: int, batch_size: int, n_shards: int, fill: int = 0) -> Numeric:
    """Deal NumPy or JAX rows into the axes of `Batches`, row i to batch i mod ``n_batches``.

    Batches then differ by at most one row, sorted data is spread over all of them, and a batch
    holds the same rows whatever the number of shards.
    """
    padded = pad_rows(rows, n_batches * round_up(batch_size, n_shards), fill)
    return padded.reshape(n_shards, -1, n_batches, *rows.shape[1:]).swapaxes(1, 2)


def rows_within(values: int, params: Params) -> int:
    """The most rows, as a power of two, that have so many features, hidden values and scores."""
    return power_of_two(values // (sum(params.V.shape) + params.b.size) + 1) // 2


def tile_rows(params: Params) -> int:
    """How many rows to work on at once."""
    n_hidden, n_features = params.V.shape
    values = CPU_TILE_VALUES if devices.on_cpu() else GPU_TILE_VALUES
    height = max(rows_within(values, params), SMALLEST_TILE)
    if n_features < n_hidden:
        return height
    return max(height, WIDE_TILE_VALUES // (n_hidden + params.b.size))


def total_loss(params: Params, batches: Batches, index: Numeric) -> Array:
    """The loss of one batch, in a plain form that JAX differentiates by itself."""
    return _sum_over_rows(_tile_loss, params, batches, index)


def cost_and_gradient(
    params: Params, batches: Batches, index: Numeric, l2: Array
) -> tuple[Array, Params]:
    """The penalised cost of one batch, and its gradient by hand."""
    return network.penalised(params, l2, *_sum_over_rows(_tile_gradient, params, batches, index))


def _tile_loss(params: Params, X: Array, y: Array, weights: Array) -> Array:
    return network.loss(network.forward(params, X), y, weights)[0]


def _tile_gradient(params: Params, X: Array, y: Array, weights: Array) -> tuple[Array, Params]:
    return network.backpropagate(params, X, y, weights)[:2]


def _sum_over_rows(
    function: Callable[..., Any], params: Params, batches: Batches, index: Numeric
) -> Any:
    def on_shard(_: Any, shard: Batches, params: Params, index: Array) -> Any:
        batch = Batches(*(lax.dynamic_index_in_dim(leaf[0], index, 0, False) for leaf in shard))
        return _sum_over_tiles(function, params, batch)

    shares = map_shards(on_shard, batches, params, jnp.asarray(index, jnp.int32))
    return jax.tree.map(lambda share: share.sum(axis=0), shares)


def _sum_over_tiles(function: Callable[..., Any], params: Params, batch: Batches) -> Any:
    n_rows = len(batch.y)
    n_tiles = -(-n_rows // tile_rows(params))
    if n_tiles == 1:
        return function(params, *batch)
    size = -(-n_rows // n_tiles)

    @jax.checkpoint
    def on_tile(first: Array) -> Any:
        # The last tile overlaps the one before, since padding would copy all of X.
        start = jnp.minimum(first, n_rows - size)
        X, y, weights = (lax.dynamic_slice_in_dim(leaf, start, size) for leaf in batch)
        is_new = jnp.arange(size, dtype=jnp.int32) >= first - start
        return function(params, X, y, jnp.where(is_new, weights, 0))

    def add_tile(total: Any, first: Array) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, on_tile(first)), None

    firsts = size * jnp.arange(n_tiles, dtype=jnp.int32)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(on_tile, firsts[0]))
    return lax.scan(add_tile, zeros, firsts)[0]
