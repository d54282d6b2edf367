"""Hand queries to compiled code in chunks, which a CPU reads where they lie.

Copying wide rows takes a third as long as answering them. JAX shares only aligned memory, which a
caller's array seldom is, so a chunk is a flat stretch that begins a little before its first row.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxclf._core.pytrees import pytree, static
from jaxclf._core.tiling import ALIGNMENT, aligned_empty, pad_rows
from jaxclf._core.types import Numeric, Rows

# Queries that are stored by column are copied in runs of a tile's height, and short runs are slow.
SMALLEST_COLUMN_TILE = 256


@pytree
class Chunk:
    """Tiles of rows, one after another in the flat ``values`` from ``offset`` on."""

    values: Numeric
    offset: Numeric
    shape: tuple[int, int, int] = static()
    """Tiles, rows in a tile, and features."""
    by_column: bool = static(default=False)
    """Whether each tile is transposed. It is if ``X`` is stored by column, like a data frame."""


def chunk_of(X: Rows, first: int, height: int, tile: int) -> Chunk:
    """``height`` rows from ``first`` on, with zeros beyond the end of ``X``.

    ``height`` and ``tile`` are powers of two. The chunk may share the memory of ``X``, so wait for
    whatever reads it.
    """
    width, itemsize = X.shape[1], X.dtype.itemsize
    is_numpy = isinstance(X, np.ndarray)
    by_column = is_numpy and abs(X.strides[0]) < abs(X.strides[1])
    tile = min(max(tile, SMALLEST_COLUMN_TILE if by_column else 0), height)
    shape = height // tile, tile, width
    if isinstance(X, jax.Array):
        return Chunk(pad_rows(X[first : first + height], height).ravel(), np.int64(0), shape)

    length = height * width + ALIGNMENT // itemsize
    if is_numpy and X.flags.c_contiguous:
        offset = X[first:].ctypes.data % ALIGNMENT // itemsize
        start = first * width - offset
        if 0 <= start <= X.size - length:
            return Chunk(X.ravel()[start : start + length], np.int64(offset), shape)

    values = aligned_empty((length,), X.dtype)
    matrix = values[: height * width].reshape(height, width)
    if not is_numpy:
        sparse_chunk_of(X, first, height, X.dtype).toarray(out=matrix)
        return Chunk(values, np.int64(0), shape)
    for start in range(0, height, tile):
        target = matrix[start : start + tile]
        target = target.reshape(width, tile).T if by_column else target
        part = X[first + start : first + start + tile]
        target[: len(part)] = part
        target[len(part) :] = 0
    return Chunk(values, np.int64(0), shape, by_column)


def sparse_chunk_of(X: Rows, first: int, height: int, dtype: Any) -> sparse.csr_array:
    """The same rows of a CSR ``X``, with their own values; far quicker than indexing."""
    ends = X.indptr[first : first + height + 1]
    entries = slice(ends[0], ends[-1])
    ends = pad_rows(ends, height + 1, ends[-1]) - ends[0]
    parts = X.data[entries].astype(dtype), X.indices[entries], ends
    return sparse.csr_array(parts, shape=(height, X.shape[1]))


def map_chunk(function: Callable[[Array], Any], chunk: Chunk) -> Any:
    """Apply ``function`` to each tile as it is stored, inside a trace, and join its rows."""
    n_tiles, tile, width = chunk.shape

    def on_tile(index: Array) -> Any:
        start = chunk.offset + index * tile * width
        values = lax.dynamic_slice_in_dim(chunk.values, start, tile * width)
        return function(values.reshape((width, tile) if chunk.by_column else (tile, width)))

    results = lax.map(on_tile, jnp.arange(n_tiles, dtype=jnp.int64))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), results)
