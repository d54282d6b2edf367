"""The host side of the search: buckets, batches in flight, and widening for undecided queries."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxclf._devices import working_on
from jaxclf._sharding import mesh_for, place_rows
from jaxclf._tiling import aligned_empty, bucket, dense, power_of_two, round_up
from jaxclf._tuning import knn as tuning
from jaxclf._types import Rows
from jaxclf.knn import _host_distances, _search
from jaxclf.knn._boxes import fit_boxes, is_crowded_grid
from jaxclf.knn._metrics import INFINITE_DISTANCE, NAMES, NAN_DISTANCE, Metric, MetricLike, resolve
from jaxclf.knn._plans import Plan, boxes_pay, can_sketch, row_tile, slots_for
from jaxclf.knn._search import Index, Neighbors

_attempt = jax.jit(_search.attempt, static_argnames=("plan", "dtype"))
_in_order = jax.jit(_search.in_order)
_fit_sketches = jax.jit(_search.fit_sketches, static_argnames="metric")
_nearest_columns = jax.jit(_search.nearest_columns, static_argnames="slots")


class _Rung(NamedTuple):
    attempt: Callable[[Rows, np.int32], tuple[Neighbors, Any]]
    query_tile: int


class Searcher:
    """A private copy of the training rows, prepared to answer queries as float64 would.

    ``metric`` is one of `NAMES`, a function of two points, or the name of one of SciPy's metrics;
    ``options`` are its keyword arguments.
    """

    rows: Rows
    """The copy, for the caller to keep in place of its own."""

    def __init__(self, X: Rows, metric: MetricLike, options: dict[str, Any], device: Any = None):
        self._device = device
        self._measure: _host_distances.Measure | None = None
        self._metric = metric
        with working_on(device):
            traced = _traced_metric(metric, options, X.shape[1])
            if traced is not None and metric != "precomputed" and not _is_wide(X):
                self.rows, self._index = _prepare(X, traced, device)
                return
        self.rows = X.copy()
        if metric == "precomputed":
            self._measure = _host_distances.precomputed
        elif traced is None or callable(metric):
            self._measure = _host_distances.by_scipy(self.rows, metric, options)
        else:
            self._measure = _host_distances.between_sparse_rows(self.rows, traced)

    def blocks(
        self, queries: Rows | None, k: int, *, ordered: bool = True, spare_values: int = 0
    ) -> Iterator[tuple[slice, Neighbors]]:
        """The neighbours of successive runs of ``queries``, or of each training row but itself.

        Runs are short enough for the caller to hold ``spare_values`` more for each query.
        """
        leave_out = queries is None
        queries = self.rows if queries is None else queries
        step = power_of_two(tuning.BLOCK_VALUES // max(k, spare_values))
        for start in range(0, queries.shape[0], step):
            numbers = np.arange(start, min(start + step, queries.shape[0]))
            with working_on(self._device):
                found = self._search(queries, numbers, k + leave_out, ordered or leave_out)
            self._check(found.distances)
            yield slice(start, start + step), _without(found, numbers) if leave_out else found

    def _search(self, queries: Rows, numbers: np.ndarray, k: int, ordered: bool) -> Neighbors:
        found = Neighbors(np.empty((len(numbers), k)), np.empty((len(numbers), k), np.intp))
        is_decided = np.zeros(len(numbers), bool)

        def answer(rung: _Rung, size: int, batch: np.ndarray) -> np.ndarray:
            with working_on(self._device):
                padded = np.pad(numbers[batch], (0, size - len(batch)), mode="edge")
                best, decided = rung.attempt(queries[padded], np.int32(k))
                if ordered or len(best.indices.sharding.device_set) > 1:
                    best = _in_order(best)
                for whole, part in zip(found, best, strict=True):
                    whole[batch] = np.asarray(part)[: len(batch), :k]
                is_decided[batch] = np.asarray(decided)[: len(batch)]
            return is_decided[batch]

        for rung in self._ladder(k):
            waiting = np.flatnonzero(~is_decided)
            if not len(waiting):
                break
            size = _tile_size(len(waiting), tuning.within_free_memory(rung.query_tile))
            # Batches are interleaved, so that one speaks for the rest even among sorted queries.
            n_batches = -(-len(waiting) // size)
            batches = [waiting[first::n_batches] for first in range(n_batches)]
            with _in_flight(functools.partial(answer, rung, size), batches) as finished:
                for decided in finished:
                    if decided.mean() < tuning.GIVE_UP_BELOW:
                        break  # never on the last rung, which decides everything
        return found

    def _ladder(self, k: int) -> list[_Rung]:
        if self._measure is None:
            plans = _search.plans_for(self._index, k)
            return [
                _Rung(functools.partial(self._attempt, plan), plan.query_tile) for plan in plans
            ]
        size = bucket(self.rows.shape[0], tuning.SMALLEST_ROW_BUCKET)
        tile = min(max(tuning.HOST_VALUES // size, 1), tuning.sizes().query_tile)
        return [_Rung(functools.partial(_select_measured, self._measure, size), tile)]

    def _attempt(self, plan: Plan, queries: Rows, k: np.int32) -> tuple[Neighbors, Any]:
        dtype = np.result_type(queries.dtype, self._index.rows.dtype, np.float32)
        queries = dense(queries).astype(dtype, copy=False)
        return _attempt(self._index, queries, k, plan, np.dtype(np.float64))

    def _check(self, distances: np.ndarray) -> None:
        if distances.min() == -np.inf:
            raise ValueError(NAN_DISTANCE)
        # A caller's own metric may well put rows infinitely far away.
        if distances.max() < np.inf or callable(self._metric):
            return
        if self._metric == "precomputed":
            raise ValueError(
                f"{distances.shape[1]} neighbors per sample are required, but some rows of the "
                "sparse precomputed matrix store fewer."
            )
        raise ValueError(INFINITE_DISTANCE)


def _select_measured(
    measure: _host_distances.Measure, size: int, queries: Rows, k: np.int32
) -> tuple[Neighbors, Any]:
    measured = measure(queries)
    matrix = aligned_empty((len(measured), size), np.float64)
    matrix[:, : measured.shape[1]], matrix[:, measured.shape[1] :] = measured, np.inf
    return _nearest_columns(matrix, k, slots_for(int(k), size)), np.ones(len(matrix), bool)


def _traced_metric(metric: MetricLike, options: dict[str, Any], n_features: int) -> Metric | None:
    """The metric for the device, or None if only NumPy or SciPy can compute it."""
    if not callable(metric):
        is_ours = metric in NAMES and options.get("w") is None
        return resolve(metric, options.get("p", 2)) if is_ours else None
    function = functools.partial(metric, **options)
    point = jax.ShapeDtypeStruct((n_features,), jnp.float64)
    try:
        is_scalar = jax.eval_shape(function, point, point).shape == ()
    except Exception:  # a fault of the function's own will be raised when it meets real points
        return None
    return Metric(function) if is_scalar else None


def _is_wide(X: Rows) -> bool:
    if not sparse.issparse(X):
        return False
    return math.prod(X.shape) > max(tuning.DENSE_GROWTH * (X.nnz + X.shape[0]), tuning.DENSE_VALUES)


def _prepare(X: Rows, metric: Metric, device: Any) -> tuple[Rows, Index]:
    """A copy of ``X``, and an index that shares its memory where it can."""
    n_rows = X.shape[0]
    mesh = mesh_for(device)
    n_shards = 1 if mesh is None else mesh.size
    size = bucket(-(-n_rows // n_shards), tuning.SMALLEST_ROW_BUCKET)
    size = n_shards * round_up(size, row_tile(size))
    rows = dense(X)

    is_boxed = mesh is None and boxes_pay(metric, X.shape)
    # A sketch settles ties among small integers at once, where boxes must open every tied leaf.
    if is_boxed and not (can_sketch(metric) and is_crowded_grid(rows)):
        boxes = fit_boxes(rows, size)
        ordered = _padded_copy(rows.take(boxes.order[:n_rows], axis=0), size)
        index = Index(place_rows(ordered, None), jnp.int32(n_rows), None, boxes, *metric)
        return X.copy(), jax.device_put(index)

    padded = _padded_copy(rows, size)
    placed = place_rows(padded, mesh)
    sketches = _fit_sketches(placed, np.int32(n_rows), metric)
    index = Index(placed, jnp.int32(n_rows), sketches, None, *metric)
    return X.copy() if sparse.issparse(X) else padded[:n_rows], index


def _padded_copy(rows: np.ndarray, size: int) -> np.ndarray:
    # The dtype must convert to its float without loss, and JAX makes every integer float32.
    is_small = rows.dtype.itemsize <= 2 or (rows.dtype == np.float32 and not _is_tiny(rows))
    dtype = np.dtype(np.uint8 if rows.dtype == bool else rows.dtype if is_small else np.float64)
    padded = aligned_empty((size, rows.shape[1]), dtype)
    padded[: len(rows)], padded[len(rows) :] = rows, 0
    return padded


def _is_tiny(rows: np.ndarray) -> bool:
    """Whether the data's scale is near float32's subnormal numbers, which XLA reads as 0."""
    return bool(0 < np.abs(rows[:: max(len(rows) // tuning.SKETCH_SAMPLE, 1)]).max() < 1e-20)


def _tile_size(n_queries: int, largest: int) -> int:
    size = tuning.SMALLEST_QUERY_TILE
    while size * tuning.QUERY_TILE_GROWTH <= 2 * n_queries:
        size *= tuning.QUERY_TILE_GROWTH
    return min(size, largest)


@contextlib.contextmanager
def _in_flight(run: Callable[[Any], Any], batches: list[Any]) -> Iterator[Iterator[Any]]:
    """The results of running a few batches at a time. Leaving early drops those not yet begun."""
    if len(batches) <= 1:
        yield map(run, batches)
        return
    pool = ThreadPoolExecutor(tuning.sizes().threads)
    try:
        yield pool.map(run, batches)
    finally:
        pool.shutdown(cancel_futures=True)


def _without(found: Neighbors, own: np.ndarray) -> Neighbors:
    """Drop each query's own row; if earlier duplicates crowded it out, drop the last."""
    is_own = found.indices == own[:, None]
    is_own[:, -1] |= ~is_own.any(axis=1)
    return Neighbors(*(part[~is_own].reshape(len(own), -1) for part in found))
