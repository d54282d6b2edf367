"""The host driver for prediction: float32 on centred rows, and float64 where that is in doubt."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxclf._core import devices
from jaxclf._core.memory import require_memory
from jaxclf._core.threads import one_blas_thread, thread_map
from jaxclf._core.tiling import ALIGNMENT, dense, is_thin, pad_rows, power_of_two
from jaxclf._core.types import Rows
from jaxclf.basis._batches import SMALLEST_TILE, rows_within
from jaxclf.basis._driver import answers as _answers
from jaxclf.basis._driver.columns import CELLS_PER_VALUE, selected
from jaxclf.basis._driver.scaling import Scaling, unfold
from jaxclf.basis._params import Params


class Sizes(NamedTuple):
    float64_work: int
    """Up to this many multiply-adds, NumPy answers in a few milliseconds, with no compiling."""
    chunk_values: int
    """Features plus hidden values in one chunk of queries: enough to outweigh the call."""
    chunk_rows: int
    """The most queries in a chunk, so that narrow rows too are shared among threads."""
    tile_values: int
    """The values in one tile of a chunk. A CPU's thread keeps it in its own core's cache."""
    tile_rows: int
    """The most queries in a tile. XLA splits taller ones among cores that are already busy."""
    sparse_chunk_values: int
    """Stored plus hidden values in one chunk of sparse queries, which is not cut into tiles."""
    threads: int
    """Beyond these, memory and Python's lock set the pace. Two keep a GPU fed."""


CPU = Sizes(2**25, 2**21, 2**15, 2**17, 2**9, 2**19, 8)
GPU = Sizes(2**26, 2**28, 2**17, 2**28, 2**17, 2**28, 2)
# The multiply-adds that take NumPy as long as one activation.
ACTIVATION_WORK = 32
# Queries need no ∂V, so wide ones gain more from the cache than they lose in the product.
SMALLEST_QUERY_TILE = 32
# Each chunk reads all of V, which fewer rows would not repay.
SMALLEST_CHUNK = 256


class Predictor:
    """Answers queries for one model. Each form of the model is prepared when first needed."""

    def __init__(self, params: Params, scaling: Scaling, columns: np.ndarray | None = None):
        self._columns = columns
        self._params = params
        self._scaling = scaling
        self._sizes = CPU if devices.on_cpu() else GPU
        self._suits_single = _answers.suits_single(params, scaling)

    def answer(self, kind: str, X: Rows) -> np.ndarray:
        """That kind of answer for each row; numbers are float32 for float32 rows, else float64.

        NaN and infinity are refused here, where finding them takes no extra pass over ``X``.
        """
        if self._columns is not None:
            _require_finite(X)
            X = selected(X, self._columns)
        dtype = np.dtype(np.float32 if X.dtype == np.float32 else np.float64)
        if kind == "winners":
            dtype = np.dtype(np.intp)
        elif kind == "features":
            size = dtype.itemsize * X.shape[0] * len(self._params.c)
            require_memory(size, "The features", "Transform fewer rows at once, or lower n_hidden.")
        n_rows, stays_sparse = X.shape[0], is_thin(X, CELLS_PER_VALUE)
        values = X.nnz if stays_sparse else n_rows * X.shape[1]
        work = (values + ACTIVATION_WORK * n_rows) * len(self._params.c)
        work += n_rows * self._params.w.size
        if work <= self._sizes.float64_work or not self._suits_single:
            return self._precisely(kind, X, dtype)
        doubtful = np.empty(n_rows, bool)
        in_single = self._sparse_single if stays_sparse else self._dense_single

        def on_chunk(first: int, height: int) -> Array:
            answers, doubts = in_single(kind, X, first, height)
            doubtful[first : first + height] = np.asarray(doubts)[: n_rows - first]
            return answers

        answers = self._in_chunks(on_chunk, X, dtype, stays_sparse)
        if doubtful.any():
            rows = np.flatnonzero(doubtful)
            with one_blas_thread():  # idle BLAS threads would spin on the cores of the next call
                answers[rows] = self._precisely(kind, X[rows], dtype)
        return answers

    def _dense_single(self, kind: str, X: Rows, first: int, height: int) -> tuple[Array, Array]:
        tile = rows_within(self._sizes.tile_values, self._params)
        tile = min(max(tile, SMALLEST_QUERY_TILE), self._sizes.tile_rows, height)
        values, offset = _dense_chunk(X, first, height)
        return _answers.in_single(kind, *self._for_dense, values, np.int64(offset), height, tile)

    def _sparse_single(self, kind: str, X: Rows, first: int, height: int) -> tuple[Array, Array]:
        single, directions, error_per_value = self._for_sparse
        with np.errstate(over="ignore"):  # such rows come out as doubtful
            chunk = _sparse_chunk(X, first, height, np.float32)
        projected = chunk @ directions
        np.abs(chunk.data, out=chunk.data)
        # SciPy adds a row's terms one after another, so its rounding grows with their number.
        growth = 1 + np.sqrt(np.diff(chunk.indptr), dtype=np.float32) / _answers.ROUNDING_ALLOWANCE
        return _answers.from_single(kind, single, projected, growth * (chunk @ error_per_value))

    def _precisely(self, kind: str, X: Rows, dtype: np.dtype) -> np.ndarray:
        _require_finite(X)
        stays_sparse = is_thin(X, CELLS_PER_VALUE)

        def on_chunk(first: int, height: int) -> Array:
            if stays_sparse:
                params = self._sparse_double
                rows = _sparse_chunk(X, first, min(height, X.shape[0] - first), np.float64)
            else:
                params = self._double
                rows = np.asarray(dense(X[first : first + height])) - self._scaling.centre
            with np.errstate(over="ignore"):
                projected = rows @ params.V.T
            if not isinstance(params.activation, str):  # JAX compiles it for each shape
                projected = pad_rows(projected, height)
            return _answers.in_double(kind, params, projected)

        return self._in_chunks(on_chunk, X, dtype, stays_sparse)

    def _in_chunks(
        self, function: Callable[[int, int], Array], X: Rows, dtype: np.dtype, stays_sparse: bool
    ) -> np.ndarray:
        """Join each ``function(first_row, height)``, run on threads. The last height is padded."""
        n_rows, params = X.shape[0], self._params
        if stays_sparse:  # only its stored features take room
            params = dataclasses.replace(params, V=params.V[:, : X.nnz // n_rows])
            full = rows_within(self._sizes.sparse_chunk_values, params)
        else:
            full = rows_within(self._sizes.chunk_values, params)
        full = min(max(full, SMALLEST_CHUNK), self._sizes.chunk_rows)

        def run(first: int) -> np.ndarray:
            count = min(full, n_rows - first)
            height = power_of_two(max(count, SMALLEST_TILE))
            return np.asarray(function(first, height))[:count]

        firsts = range(0, n_rows, full)
        threads = min(len(firsts), self._sizes.threads, devices.cores()) if n_rows > full else 0
        with thread_map(run, firsts, threads if threads > 1 else 0) as parts:
            for first, part in zip(firsts, parts, strict=True):
                if first == 0:
                    answers = np.empty((n_rows, *part.shape[1:]), dtype)
                answers[first : first + full] = part
        return answers

    @functools.cached_property
    def _for_dense(self) -> tuple[_answers.Single, Array]:
        return jax.device_put(_answers.for_dense(self._params, self._scaling))

    @functools.cached_property
    def _for_sparse(self) -> tuple[_answers.Single, np.ndarray, np.ndarray]:
        single, directions, error_per_value = _answers.for_sparse(self._params)
        return jax.device_put(single), directions, error_per_value

    @functools.cached_property
    def _double(self) -> Params:
        centre = self._scaling.centre
        return unfold(self._params, Scaling(centre, np.ones_like(centre)))

    @functools.cached_property
    def _sparse_double(self) -> Params:
        """With V stored by column, as SciPy reads it."""
        return dataclasses.replace(self._params, V=np.asfortranarray(self._params.V))


def _dense_chunk(X: Rows, first: int, height: int) -> tuple[Rows, int]:
    """Values that hold ``height`` rows from ``first`` on, and the offset at which those begin.

    Copying wide rows takes half as long as answering them. JAX shares only aligned memory, so a
    chunk of a C-ordered array is a flat view that begins a little before its first row.
    """
    rows = dense(X[first : first + height])
    if not (isinstance(X, np.ndarray) and X.flags.c_contiguous):
        return pad_rows(rows, height), 0
    offset = rows.ctypes.data % ALIGNMENT // X.itemsize
    start, length = first * X.shape[1] - offset, height * X.shape[1] + ALIGNMENT // X.itemsize
    if 0 <= start <= X.size - length:
        return X.ravel()[start : start + length], offset
    return pad_rows(rows.ravel(), length), 0


def _sparse_chunk(X: Rows, first: int, height: int, dtype: type) -> sparse.csr_array:
    """``height`` rows of CSR from ``first`` on, empty beyond its end; far quicker than indexing."""
    ends = X.indptr[first : first + height + 1]
    entries = slice(ends[0], ends[-1])
    ends = pad_rows(ends, height + 1, ends[-1]) - ends[0]
    parts = X.data[entries].astype(dtype), X.indices[entries], ends
    return sparse.csr_array(parts, shape=(height, X.shape[1]))


def _require_finite(X: Rows) -> None:
    values = X.data if sparse.issparse(X) else X
    xp = jnp if isinstance(values, jax.Array) else np
    if not xp.isfinite(values).all():
        raise ValueError(f"X contains {'NaN' if xp.isnan(values).any() else 'infinity'}.")
