"""The source for dense points, which lie on the device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxclf._products import matmul
from jaxclf._tiling import pad_rows, power_of_two, round_up
from jaxclf._tuning import svc as tuning
from jaxclf._tuning.svc import Plan
from jaxclf.kernels import Kernel, Linear
from jaxclf.svc import _host_kernels, _working_set
from jaxclf.svc._frames import DirectRBF, framed
from jaxclf.svc._operators import Computed, Operator, Stored, sum_chunks
from jaxclf.svc._qp import Problem
from jaxclf.svc._row_cache import RowCache, stepped
from jaxclf.svc._source import Limits, scales_of
from jaxclf.svc._working_set import Advance, State


class DeviceSource:
    """Moves the points once, for all problems."""

    def __init__(self, X: np.ndarray, kernel: Kernel, limits: Limits, mesh: Mesh | None):
        size = round_up(tuning.padded_rows(len(X)), mesh.size if mesh else 1)
        self.frame, self._points = framed(X, kernel, size, mesh)
        self.scales = scales_of(self.frame.kernel, np.asarray(self._points.norms), len(X))
        self.fits_float32 = not isinstance(self.frame.kernel, DirectRBF)
        self.n_rows, self.masks_rows = len(X), mesh is not None
        self.workers = 1 if mesh else tuning.workers(len(X))
        self._limits = limits
        linear = isinstance(kernel, Linear)
        self._width = 1 if linear else X.shape[1]
        worth_storing = tuning.worth_storing(size, self._width, limits.cache_bytes)
        self._store = worth_storing and not linear and mesh is None
        self.row_width = size if self._store else X.shape[1]
        self._operators: dict[np.dtype, Any] = {}

    def solver(self, rows: np.ndarray, dtype: np.dtype, easy: bool) -> Advance:
        if dtype not in self._operators:
            self._operators[dtype] = _convert(self._points, dtype, self._store)
        operator, n_rows = self._operators[dtype], rows.shape[1]
        cache_bytes = self._limits.cache_bytes
        shared = n_rows == len(self.scales.own) and (rows == np.arange(n_rows)).all()
        if not (self._store or self.masks_rows):
            share = cache_bytes / (1 if shared else self.workers) / len(rows)
            if tuning.worth_caching(n_rows, self._width, share):
                own = [operator if shared else _take(operator, listed) for listed in rows]
                caches = [_cache(points, share) for points in own]
                return stepped(caches, easy)
        shrinking = self._limits.shrinking and not self._store
        plan = tuning.plan(n_rows, self._width, cache_bytes, shrinking=shrinking, easy=easy)
        operators = (operator, None) if shared else (None, _take_each(operator, rows))
        return lambda *arguments: jax.device_get(_advance(*operators, *arguments, plan))

    def products(self, rows: np.ndarray, wanted: np.ndarray, beta: np.ndarray) -> np.ndarray:
        if not self.masks_rows and tuning.host_products(*self._points.X.shape):
            X = np.asarray(self._points.X)
            values = functools.partial(_host_kernels.kernel_values, self.frame.kernel)
            return _host_kernels.products(lambda a, b: values(X[a], X[b]), rows, wanted, beta)
        plan = tuning.plan(rows.shape[1], self._width)
        tile = tuning.product_tile(rows.shape[1])
        order, n_targets = _marked_first(wanted, tile)
        support, n_columns = _marked_first(beta != 0, tile)
        each = np.arange(len(rows))[:, None]
        weights = np.where(np.arange(support.shape[1]) < n_columns[:, None], beta[each, support], 0)
        batch = (rows[each, order], n_targets, rows[each, support], n_columns, weights)
        found = np.asarray(_products(self._points, batch, tile, plan.lockstep))
        result = np.zeros_like(beta)
        result[wanted] = found[np.arange(order.shape[1]) < n_targets[:, None]]
        return result


def _marked_first(marked: np.ndarray, tile: int) -> tuple[np.ndarray, np.ndarray]:
    """Each problem's marked positions, padded with 0 to whole tiles, and how many there are."""
    counts = marked.sum(1, dtype=np.int32)
    order = np.zeros((len(marked), round_up(marked.shape[1], tile)), np.int32)
    order[np.arange(order.shape[1]) < counts[:, None]] = np.nonzero(marked)[1]
    return order, counts


def _each(function: Callable[[Any], Any], batch: Any, lockstep: bool) -> Any:
    return jax.vmap(function)(batch) if lockstep else lax.map(function, batch)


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
def _take_each(operator: Operator, rows: Array) -> Operator:
    return jax.vmap(operator.take)(rows)


@functools.partial(jax.jit, static_argnames="plan")
def _advance(
    shared: Operator | None,
    own: Operator | None,
    problems: Problem,
    states: State,
    most_sets: int,
    plan: Plan,
) -> State:
    def advance(one: tuple[Any, Problem, State]) -> State:
        operator, problem, state = one
        return _working_set.run(shared or operator, problem, state, plan, most_sets)

    return _each(advance, (own, problems, states), plan.lockstep)


@functools.partial(jax.jit, static_argnames=["tile", "lockstep"])
def _products(points: Computed, batch: tuple[Array, ...], tile: int, lockstep: bool) -> Array:
    def products(one: tuple[Array, ...]) -> Array:
        targets, n_targets, columns, n_columns, weights = one
        targets, columns, weights = (v.reshape(-1, tile) for v in (targets, columns, weights))

        def fill(i: Array, result: Array) -> Array:
            rows = points.take(targets[i])
            total = sum_chunks(
                lambda j: matmul(rows.against(points.take(columns[j])), weights[j]),
                -(-n_columns // tile),
                weights[0],
            )
            return result.at[i].set(total)

        return lax.fori_loop(0, -(-n_targets // tile), fill, jnp.zeros_like(weights)).reshape(-1)

    return _each(products, batch, lockstep)
