"""The host side of the search: choose how the rows are searched, and answer queries in blocks."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxclf._devices import working_on
from jaxclf._threads import thread_map
from jaxclf._tiling import is_thin, power_of_two
from jaxclf._tuning import knn as tuning
from jaxclf._types import Rows
from jaxclf.knn._device_rows import DeviceRows, held_dtype
from jaxclf.knn._host_metrics import by_host_metric
from jaxclf.knn._host_select import nearest_entries, one_rung
from jaxclf.knn._metrics import INFINITE_DISTANCE, NAMES, NAN_DISTANCE, Metric, MetricLike, resolve
from jaxclf.knn._repeats import find_repeats, with_repeats
from jaxclf.knn._rungs import Ladder, climb
from jaxclf.knn._search import Neighbors
from jaxclf.knn._sparse_rows import among_sparse_rows
from jaxclf.knn._stretched import with_shortlists


@dataclasses.dataclass(frozen=True)
class _Function:
    """A caller's metric, which reuses compiled code for as long as it lowers to one program."""

    call: Callable[..., Any] = dataclasses.field(compare=False)
    identity: int
    program: str

    def __call__(self, a: Any, b: Any) -> Any:
        return self.call(a, b)


class Searcher:
    """A private copy of the training rows, prepared to answer queries as float64 would.

    ``metric`` is one of `NAMES`, a function of two points, or the name of one of SciPy's metrics;
    ``options`` are its keyword arguments.
    """

    rows: Rows
    """The copy, for the caller to keep in place of its own."""

    def __init__(self, X: Rows, metric: MetricLike, options: dict[str, Any], device: Any = None):
        self._device, self._metric = device, metric
        with working_on(device):
            traced = _traced_metric(metric, options, X.shape[1])
            is_wide = is_thin(X, tuning.DENSE_GROWTH) and math.prod(X.shape) > tuning.DENSE_VALUES
            if traced is None or metric == "precomputed" or is_wide:
                self.rows = _copy(X)
                self._ladder = _on_host(self.rows, metric, options, traced, device)
            else:
                self.rows, self._ladder = _on_device(X, traced, device)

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
                rungs = self._ladder(k + leave_out, ordered or leave_out)
                found = climb(rungs, queries, numbers, k + leave_out, self._device)
            self._check(found.distances)
            yield slice(start, start + step), _without(found, numbers) if leave_out else found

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


def _on_device(X: Rows, metric: Metric, device: Any) -> tuple[Rows, Ladder]:
    """A copy of ``X``, and a ladder that shares its memory where it can."""
    if (repeats := find_repeats(X)) is not None:
        ladder = with_repeats(DeviceRows(X[repeats.firsts], metric, device).ladder, repeats)
        return X.copy() if sparse.issparse(X) else X.astype(held_dtype(X)), ladder
    held = DeviceRows(X, metric, device)
    return X.copy() if sparse.issparse(X) or held.copy is None else held.copy, held.ladder


def _on_host(
    X: Rows, metric: MetricLike, options: dict[str, Any], traced: Metric | None, device: Any
) -> Ladder:
    n_rows = X.shape[0]
    if metric == "precomputed":
        return one_rung(nearest_entries, X.size // n_rows + 1)  # a sparse size counts stored values
    if traced is not None and not callable(metric):
        return one_rung(among_sparse_rows(X, traced), n_rows)
    exhaustive = one_rung(by_host_metric(X, metric, options), n_rows)
    if sparse.issparse(X) or callable(metric):
        return exhaustive
    return with_shortlists(exhaustive, X, metric, options, device)


def _traced_metric(metric: MetricLike, options: dict[str, Any], n_features: int) -> Metric | None:
    """The metric for the device, or None if only NumPy or SciPy can compute it."""
    if not callable(metric):
        is_ours = metric in NAMES and options.get("w") is None
        return resolve(metric, options.get("p", 2)) if is_ours else None
    function = functools.partial(metric, **options)
    point = jax.ShapeDtypeStruct((n_features,), jnp.float64)
    try:
        lowered = jax.jit(function).lower(point, point)
        is_scalar = lowered.out_info.shape == ()
    except Exception:  # a fault of the function's own will be raised when it meets real points
        return None
    return Metric(_Function(function, id(metric), lowered.as_text())) if is_scalar else None


def _copy(X: Rows) -> Rows:
    """Fresh pages cost more than the copying, and several threads are given them sooner."""
    if sparse.issparse(X) or X.size <= tuning.COPIED_VALUES:
        return X.copy()
    copy, step = np.empty(X.shape, X.dtype), max(tuning.COPIED_VALUES // X.shape[1], 1)

    def fill(start: int) -> None:
        copy[start : start + step] = X[start : start + step]

    with thread_map(fill, range(0, len(X), step), tuning.sizes().threads) as filled:
        list(filled)
    return copy


def _without(found: Neighbors, own: np.ndarray) -> Neighbors:
    """Drop each query's own row; if earlier duplicates crowded it out, drop the last."""
    is_own = found.indices == own[:, None]
    is_own[:, -1] |= ~is_own.any(axis=1)
    return Neighbors(*(part[~is_own].reshape(len(own), -1) for part in found))
