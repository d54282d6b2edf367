"""Kernel operators: all that the solver sees of the data."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxclf._core.products import matmul
from jaxclf._core.pytrees import pytree
from jaxclf._core.sharding import map_shards, replicated, shard_count
from jaxclf.kernels import Kernel, Linear


class Operator(Protocol):
    def block(self, rows: Array, columns: Array) -> Array:
        """K[rows, columns]."""

    def matvec(self, rows: Array, delta: Array, tile: tuple[int, int]) -> Array:
        """K[:, rows] @ delta. Rows whose ``delta`` is 0 cost next to nothing."""


@pytree
class Stored:
    """A kernel matrix held whole."""

    K: Array

    def take(self, rows: Array) -> "Stored":
        return Stored(self.block(rows, rows))

    def block(self, rows: Array, columns: Array) -> Array:
        return self.K.at[rows[:, None], columns].get(mode="promise_in_bounds")

    def matvec(self, rows: Array, delta: Array, tile: tuple[int, int]) -> Array:
        # Gathered rows are copied, so take few enough to stay in cache.
        chunks, weights, count = changed_chunks(rows, delta, tile[1] // 4)
        return sum_chunks(lambda i: matmul(weights[i], self.K[chunks[i]]), count, self.K[0])


@pytree
class Computed:
    """A kernel matrix computed from the points, a tile at a time. The points may be sharded."""

    X: Array
    norms: Array
    kernel: Kernel

    def take(self, rows: Array) -> "Computed":
        def own_rows(shard: Array, points: tuple[Array, Array], rows: Array) -> tuple[Array, ...]:
            local = rows - shard * len(points[0])
            # Rows of other shards are sent past the end, where they read as 0.
            local = jnp.where(local < 0, len(points[0]), local)
            return tuple(part.at[local].get(mode="fill", fill_value=0) for part in points)

        if shard_count(self.X) == 1:
            return Computed(self.X[rows], self.norms[rows], self.kernel)
        X, norms = map_shards(own_rows, (self.X, self.norms), rows)
        return Computed(X.sum(0), norms.sum(0), self.kernel)

    def block(self, rows: Array, columns: Array) -> Array:
        return self.take(rows).against(self.take(columns))

    def astype(self, dtype: Any) -> "Computed":
        return Computed(self.X.astype(dtype), self.norms.astype(dtype), self.kernel)

    def against(self, other: "Computed") -> Array:
        return self.kernel.between(self.X, self.norms, other.X, other.norms)

    def matvec(self, rows: Array, delta: Array, tile: tuple[int, int]) -> Array:
        if isinstance(self.kernel, Linear):
            return replicated(matmul(self.X, matmul(delta, self.take(rows).X)))
        chunks, weights, count = changed_chunks(rows, delta, tile[1])

        def on_shard(_: Array, points: tuple[Array, Array], *expansion: Any) -> Array:
            return sum_columns(points, *expansion, tile=tile[0])

        shared = (self.take(chunks), weights, count)
        return replicated(map_shards(on_shard, (self.X, self.norms), *shared).reshape(-1))


def sum_columns(
    points: tuple[Array, Array], columns: Computed, weights: Array, count: Array, *, tile: int
) -> Array:
    """For rows and their norms, the weighted sum of their values against chunks of columns."""

    def on_tile(X: Array, norms: Array) -> Array:
        def on_chunk(i: Array) -> Array:
            values = columns.kernel.between(X, norms, columns.X[i], columns.norms[i])
            return (values * weights[i]).sum(1)  # fuses with exp; a product does not

        return sum_chunks(on_chunk, count, norms)

    return _over_tiles(on_tile, points, tile)


def largest(scores: Array, count: int) -> Array:
    """Where the ``count`` largest scores are."""
    # On a CPU, float64 or a later slice would turn top_k into a full sort.
    return lax.optimization_barrier(lax.top_k(replicated(scores.astype(jnp.float32)), count)[1])


def changed_chunks(rows: Array, delta: Array, size: int) -> tuple[Array, Array, Array]:
    """Rows and deltas in chunks of ``size``, nonzero deltas first, and how many chunks hold any."""
    if len(rows) <= size:
        return rows[None], delta[None], jnp.int32(1)
    changed = delta != 0
    order = largest(changed, len(rows))
    rows, delta = (jnp.pad(v[order], (0, -len(rows) % size)) for v in (rows, delta))
    return rows.reshape(-1, size), delta.reshape(-1, size), -(-changed.sum(dtype=jnp.int32) // size)


def sum_chunks(term: Callable[[Array], Array], count: Array, like: Array) -> Array:
    return lax.fori_loop(0, count, lambda i, total: total + term(i), jnp.zeros_like(like))


def _over_tiles(function: Callable[..., Array], points: tuple[Array, Array], tile: int) -> Array:
    """Map over tiles of rows with no padded copy: the last tile overlaps the one before."""
    n_rows = len(points[0])
    n_tiles = -(-n_rows // tile)
    if n_tiles == 1:
        return function(*points)
    tile = -(-n_rows // n_tiles)

    def fill(i: Array, result: Array) -> Array:
        part = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, i * tile, tile), points)
        return lax.dynamic_update_slice_in_dim(result, function(*part), i * tile, 0)

    return lax.fori_loop(0, n_tiles, fill, jnp.zeros_like(points[1]))
