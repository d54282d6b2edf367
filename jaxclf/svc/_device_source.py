"""The source for dense points, which lie on the device."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxclf._core.tiling import pad_rows, power_of_two, round_up
from jaxclf._tuning import svc as tuning
from jaxclf.kernels import Kernel, Linear
from jaxclf.svc import _host_kernels
from jaxclf.svc._advance import Advance, compiled, for_each, stepped
from jaxclf.svc._frames import DirectRBF, framed
from jaxclf.svc._operators import Computed, Operator, Stored, sum_chunks
from jaxclf.svc._row_cache import RowCache
from jaxclf.svc._source import Access, Limits, scales_of


class DeviceSource:
    """Moves the points once, for all problems."""

    def __init__(
        self, X: np.ndarray, kernel: Kernel, limits: Limits, mesh: Mesh | None, separated: bool
    ):
        size = round_up(tuning.padded_rows(len(X)), mesh.size if mesh else 1)
        self.frame, self._points = framed(X, kernel, size, mesh)
        self.scales = scales_of(self.frame.kernel, np.asarray(self._points.norms), len(X))
        self.fits_float32 = not isinstance(self.frame.kernel, DirectRBF)
        self.n_rows, self.masks_rows = len(X), mesh is not None
        self.workers = 1 if mesh else tuning.workers(len(X))
        self._limits, self.separated = limits, separated
        linear = isinstance(kernel, Linear)
        self._width = 1 if linear else X.shape[1]
        worth_storing = tuning.worth_storing(size, self._width, limits.cache_bytes)
        self._store = worth_storing and not linear and mesh is None
        self._operators: dict[np.dtype, Any] = {}

    def row_width(self, n_rows: int) -> int:
        return n_rows if self._store else self._points.X.shape[1]

    def access(self, rows: np.ndarray) -> Access:
        return Access(
            functools.partial(self._solver, rows), functools.partial(self._products, rows)
        )

    def _solver(self, rows: np.ndarray, dtype: np.dtype, easy: bool) -> Advance:
        if dtype not in self._operators:
            self._operators[dtype] = _convert(self._points, dtype, self._store)
        operator, n_rows = self._operators[dtype], rows.shape[1]
        cache_bytes = self._limits.cache_bytes
        shared = n_rows == len(self.scales.own) and (rows == np.arange(n_rows)).all()
        if not (easy or self._store or self.masks_rows):
            share = cache_bytes / (1 if shared else self.workers) / len(rows)
            if tuning.worth_caching(n_rows, self._width, share):
                own = [operator if shared else _take(operator, listed) for listed in rows]
                caches = [_cache(points, share) for points in own]
                return stepped(caches, easy=False)
        shrinking = self._limits.shrinking and not self._store
        plan = tuning.plan(
            n_rows, self._width, cache_bytes, shrinking=shrinking, easy=easy, batched=len(rows) > 1
        )
        if shared:
            return compiled(operator, None, plan)
        return compiled(None, _take_each(operator, rows), plan)

    def _products(self, rows: np.ndarray, wanted: np.ndarray, beta: np.ndarray) -> np.ndarray:
        n_rows, n_features = self._points.X.shape
        if not self.masks_rows and tuning.host_products(n_rows, n_features, len(rows)):
            entries = _host_kernels.entries_of(self.frame.kernel, np.asarray(self._points.X))
            return _host_kernels.products(entries, rows, wanted, beta)
        n_values = float(wanted.sum(1) @ np.count_nonzero(beta, axis=1))
        work = n_values * (n_features + tuning.FEATURES_PER_EXPONENTIAL)
        n_pieces = int(work // tuning.PRODUCT_WORK) + 1
        result = np.zeros_like(beta)
        for piece in range(n_pieces):
            part = wanted & (np.arange(rows.shape[1]) % n_pieces == piece)
            result[part] = self._products_at(rows, part, beta)
        return result

    def _products_at(self, rows: np.ndarray, wanted: np.ndarray, beta: np.ndarray) -> np.ndarray:
        plan = tuning.plan(rows.shape[1], self._width)
        tile = tuning.product_tile(rows.shape[1], self._points.X.shape[1])
        order, n_targets = _marked_first(wanted, tile)
        support, n_columns = _marked_first(beta != 0, tile)
        each = np.arange(len(rows))[:, None]
        weights = np.where(np.arange(support.shape[1]) < n_columns[:, None], beta[each, support], 0)
        batch = (rows[each, order], n_targets, rows[each, support], n_columns, weights)
        found = np.asarray(_products(self._points, batch, tile, plan.lockstep))
        return found[np.arange(order.shape[1]) < n_targets[:, None]]


def _marked_first(marked: np.ndarray, tile: int) -> tuple[np.ndarray, np.ndarray]:
    """Each problem's marked positions, padded with 0 to whole tiles, and how many there are."""
    counts = marked.sum(1, dtype=np.int32)
    order = np.zeros((len(marked), round_up(marked.shape[1], tile)), np.int32)
    order[np.arange(order.shape[1]) < counts[:, None]] = np.nonzero(marked)[1]
    return order, counts


@functools.partial(jax.jit, static_argnames=["dtype", "store"])
def _convert(points: Computed, dtype: np.dtype, store: bool) -> Operator:
    points = points.astype(dtype)
    return Stored(points.against(points)) if store else points


def _cache(points: Computed, cache_bytes: float) -> RowCache:
    def whole_rows(rows: np.ndarray) -> np.ndarray:
        padded = pad_rows(rows, max(power_of_two(len(rows)), 32))
        return np.asarray(_whole_rows(points, padded))[: len(rows)]

    block = functools.partial(_block, points)
    return RowCache(block, whole_rows, len(points.X), cache_bytes, points.X.dtype)


_take = jax.jit(Computed.take)
_block = jax.jit(Computed.block)
_whole_rows = jax.jit(lambda points, rows: points.take(rows).against(points))


@jax.jit
def _take_each(operator: Stored | Computed, rows: Array) -> Operator:
    return jax.vmap(operator.take)(rows)


@functools.partial(jax.jit, static_argnames=["tile", "lockstep"])
def _products(points: Computed, batch: tuple[Array, ...], tile: int, lockstep: int) -> Array:
    def products(one: tuple[Array, ...]) -> Array:
        targets, n_targets, columns, n_columns, weights = one
        targets, columns, weights = (v.reshape(-1, tile) for v in (targets, columns, weights))

        def fill(i: Array, result: Array) -> Array:
            rows = points.take(targets[i])
            total = sum_chunks(
                lambda j: (rows.against(points.take(columns[j])) * weights[j]).sum(1),
                -(-n_columns // tile),
                weights[0],
            )
            return result.at[i].set(total)

        return lax.fori_loop(0, -(-n_targets // tile), fill, jnp.zeros_like(weights)).reshape(-1)

    return for_each(products, batch, lockstep)
