"""Decision values and votes of a one-vs-one machine.

Each support vector's kernel value is computed once. It goes into a (K, K) table of its class's sums
against every other class, and that table plus its transpose holds every pair's decision value.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from scipy import sparse

from jaxclf._core.products import matmul
from jaxclf._core.sharding import map_shards, place_rows
from jaxclf._core.tiling import dense, round_up, stream_rows
from jaxclf._core.types import Rows
from jaxclf._tuning import svc_prediction as tuning
from jaxclf.kernels import Kernel, Linear
from jaxclf.svc._frames import DirectRBF, Frame, framed
from jaxclf.svc._host_kernels import AnyKernel, against, is_narrow
from jaxclf.svc._machine import Machine, by_opponent, class_slices, normals
from jaxclf.svc._operators import Computed

Summary = Callable[[Any], Any]
"""Reduces (queries, K, K) decision values, each in favour of its pair's lower class."""


def pair_values(table: Any) -> Any:
    return table[:, *np.triu_indices(table.shape[1], 1)]


def _votes(table: Any) -> Any:
    row, column = np.indices(table.shape[1:], np.int32)
    # The table is symmetric, and a sum over its rows is vector code.
    return (((table > 0) == (column < row)) & (row != column)).sum(1, dtype=np.int32)


def winner(table: Any) -> Any:
    """LIBSVM's vote, in which a tie goes to the lowest class."""
    return _votes(table).argmax(1)


def _winner_is_sure(table: Array, error: Array) -> Array:
    """Whether the same class wins, whichever way the values within ``error`` of 0 fall."""
    if table.shape[1] == 2:
        return jnp.abs(table[:, 0, 1]) > error[:, 0, 1]
    classes = np.arange(table.shape[1], dtype=np.int32)
    favour = error * np.sign(classes[:, None] - classes).astype(error.dtype)
    # Scaled, with the tie-break in the last digit.
    fewest, most = (_votes(table + sign * favour) * len(classes) - classes for sign in (-1, 1))
    return ((most >= fewest.max(1, keepdims=True)).sum(1) == 1) & (error < np.inf).all((1, 2))


def class_scores(table: Any) -> Any:
    """Votes, plus the summed decision values squeezed into (-1/3, 1/3) to settle ties."""
    row, column = np.indices(table.shape[1:])
    confidence = (table * np.sign(column - row)).sum(2)
    return _votes(table) + confidence / (3 * (abs(confidence) + 1))


class _Tiles(NamedTuple):
    """Support vectors in tiles that each hold one class."""

    X: Array
    norms: Array
    coefficients: Array
    owner: Array  # the class, or -1 for the padding tiles at the end of each shard


class _Expansion(NamedTuple):
    frame: Frame
    tiles: _Tiles
    intercepts: np.ndarray
    masses: np.ndarray  # Σ|β| of each pair


class Predictor:
    def __init__(self, machine: Machine, kernel: AnyKernel, mesh: Mesh | None):
        self._machine, self._kernel, self._mesh = machine, kernel, mesh
        n_classes = len(machine.n_support)
        self._pairs = np.zeros((n_classes, n_classes), np.int32)
        self._pairs[np.triu_indices(n_classes, 1)] = np.arange(len(machine.intercepts))
        self._pairs += self._pairs.T
        self._batch = tuning.query_batch(n_classes)
        self._coefficients = by_opponent(machine)
        self._normals = normals(machine).T.copy() if isinstance(kernel, Linear) else None
        self._can_tile = (
            isinstance(kernel, Kernel)
            and self._normals is None
            and len(machine.support) > 0
            and is_narrow(machine.vectors)
        )
        self._vectors = dense(machine.vectors) if self._can_tile else machine.vectors

    def summarise(self, X: Rows, summary: Summary, batch: int | None = None) -> np.ndarray:
        """A summary of the float64 decision values, maybe in batches of one given size."""
        result, sound = self._stream(X, summary, np.dtype(np.float64), batch)
        if not sound.all():
            raise ValueError(
                f"The kernel overflows float64 for row {sound.argmin()} of X. Scale the features."
            )
        return result

    def winners(self, X: Rows) -> np.ndarray:
        """The same as summarising by `winner`, in float32 wherever that cannot change it."""
        worthwhile = self._can_tile and self._work(X) >= tuning.FLOAT32_WORK
        if not worthwhile or isinstance(self._expansion.frame.kernel, DirectRBF):
            return self.summarise(X, winner)
        result, sound = self._stream(X, winner, np.dtype(np.float32), None)
        if not sound.all():
            doubtful = np.flatnonzero(~sound)
            batch = min(tuning.DOUBTFUL_BATCH, self._batch)
            result[doubtful] = self.summarise(X[doubtful], winner, batch)
        return result

    def _work(self, X: Rows) -> float:
        return tuning.work(X.shape[0], len(self._machine.support), X.shape[1])

    def _stream(
        self, X: Rows, summary: Summary, dtype: np.dtype, batch: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self._can_tile or tuning.on_host(self._work(X)):
            size = min(self._batch, tuning.host_batch(len(self._coefficients)))
            size = self._batch if self._normals is not None else size
            with np.errstate(over="ignore", invalid="ignore"):
                tables = (self._table(X[i : i + size]) for i in range(0, X.shape[0], size))
                pieces = [(summary(t), np.isfinite(t).all((1, 2))) for t in tables]
            return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)
        on_batch = functools.partial(_summarise, self._expansion, summary=summary, dtype=dtype)
        return stream_rows(on_batch, X, batch or self._batch, smallest=batch or 32)

    def _table(self, X: Rows) -> np.ndarray:
        """Decision values without tiles: from w, or from kernel values that the host computes."""
        machine = self._machine
        if self._normals is not None:
            return (np.asarray(X @ self._normals) + machine.intercepts)[:, self._pairs]
        X = X if sparse.issparse(X) else np.asarray(X)
        values = self._host_values(X)
        sums = np.stack([values[:, c] @ self._coefficients[c] for c in class_slices(machine)], 1)
        return sums + sums.transpose(0, 2, 1) + machine.intercepts[self._pairs]

    @functools.cached_property
    def _host_values(self) -> Callable[[Rows], np.ndarray]:
        support = self._machine.support
        if not len(support):
            return lambda X: np.zeros((X.shape[0], 0))
        if isinstance(self._kernel, str):
            return lambda X: X.take(support, 1)
        return against(self._kernel, self._vectors)

    @functools.cached_property
    def _expansion(self) -> _Expansion:
        assert isinstance(self._kernel, Kernel)
        machine, kernel, mesh = self._machine, self._kernel, self._mesh
        n_shards = mesh.size if mesh else 1
        size = tuning.vector_tile(len(machine.support), len(machine.n_support))
        spans = [
            (owner, start, min(start + size, part.stop))
            for owner, part in enumerate(class_slices(machine))
            for start in range(part.start, part.stop, size)
        ]
        width = self._vectors.shape[1] + len(machine.n_support)
        n_tiles = round_up(tuning.padded_tiles(len(spans), size, width), n_shards)
        spans += [(-1, 0, 0)] * (n_tiles - len(spans))
        # Dealt out like cards, so that every device gets as many real tiles.
        dealt = np.array(spans).reshape(-1, n_shards, 3).transpose(2, 1, 0).reshape(3, -1)
        owner, start, stop = dealt
        slots = start[:, None] + np.arange(size)
        real = slots < stop[:, None]
        slots %= len(machine.support)
        frame, points = framed(self._vectors[slots.ravel()], kernel, slots.size, mesh)
        coefficients = np.where(real[..., None], self._coefficients[slots], 0)
        tiles = _Tiles(points.X, points.norms, *place_rows((coefficients, owner), mesh))
        masses = np.stack([np.abs(self._coefficients[c]).sum(0) for c in class_slices(machine)])
        return _Expansion(frame, tiles, machine.intercepts[self._pairs], masses + masses.T)


@functools.partial(jax.jit, static_argnames=["summary", "dtype"])
def _summarise(
    expansion: _Expansion, X: Array, summary: Summary, dtype: np.dtype
) -> tuple[Array, Array]:
    """The summary, and whether each query's is sound: finite, and in float32 a sure vote."""
    frame, tiles, intercepts, masses = expansion
    n_classes = len(intercepts)

    def class_sums(_: Array, tiles: _Tiles, queries: Computed) -> Array:
        size = tiles.coefficients.shape[1]

        def add_tile(i: Array, sums: Array) -> Array:
            X, norms = (lax.dynamic_slice_in_dim(v, i * size, size) for v in tiles[:2])
            values = queries.against(Computed(X, norms, queries.kernel).astype(dtype))
            coefficients = tiles.coefficients[i].astype(dtype)
            if n_classes == 2:  # one opponent: a sum fuses with the kernel, and a product does not
                added = (values * coefficients.sum(1)).sum(1, keepdims=True)
            else:
                added = matmul(values, coefficients)
            total = sums[tiles.owner[i]] + added
            return lax.dynamic_update_index_in_dim(sums, total, tiles.owner[i], 0)

        empty = jnp.zeros((n_classes, len(queries.X), n_classes), dtype)
        return lax.fori_loop(0, (tiles.owner >= 0).sum(), add_tile, empty)

    queries = frame.place(X)
    sums = map_shards(class_sums, tiles, queries.astype(dtype)).sum(0)
    table = sums.transpose(1, 0, 2) + sums.transpose(1, 2, 0) + intercepts.astype(dtype)
    sound = jnp.isfinite(table).all((1, 2))
    if dtype == np.float32:
        scale = frame.kernel.error_scale(queries.norms, tiles.norms.max())[:, None, None]
        limits = np.finfo(dtype)
        error = 2 * limits.eps * (scale * masses + jnp.abs(intercepts)) + limits.tiny * (1 + masses)
        sound &= _winner_is_sure(table, error)
    return summary(table), sound
