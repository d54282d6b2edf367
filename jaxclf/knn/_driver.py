"""The host side of the search: choose how the rows are searched, and answer queries in blocks."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from jaxclf._core.devices import working_on
from jaxclf._core.tiling import is_thin, power_of_two
from jaxclf._core.types import Rows
from jaxclf._tuning import knn as tuning
from jaxclf.knn._copies import copy_rows, held_dtype
from jaxclf.knn._device_rows import DeviceRows
from jaxclf.knn._host_metrics import by_host_metric
from jaxclf.knn._host_select import nearest_entries, one_rung
from jaxclf.knn._metrics import (
    INFINITE_DISTANCE,
    NAMES,
    NAN_DISTANCE,
    Metric,
    MetricLike,
    require_angles,
    resolve,
)
from jaxclf.knn._repeats import find_repeats, with_repeats
from jaxclf.knn._rungs import Ladder, climb
from jaxclf.knn._search import Neighbors
from jaxclf.knn._sparse_rows import among_sparse_rows
from jaxclf.knn._stretched import with_shortlists
from jaxclf.knn._traceable import traceable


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
                self.rows = X.copy() if sparse.issparse(X) else copy_rows(X, X.dtype)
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
                found = climb(rungs, queries, numbers, k + leave_out)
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
    repeats = find_repeats(X)
    held = DeviceRows(X if repeats is None else X[repeats.firsts], metric, device)
    ladder = held.ladder if repeats is None else with_repeats(held.ladder, repeats)
    if sparse.issparse(X):
        return X.copy(), ladder
    if repeats is None and held.copy is not None:
        return held.copy, ladder
    return copy_rows(X, held_dtype(X)), ladder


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
    if callable(metric):
        function = traceable(metric, options, n_features)
        return None if function is None else Metric(function)
    if metric == "haversine":
        require_angles(n_features)
    is_ours = metric in NAMES and options.get("w") is None
    return resolve(metric, options.get("p", 2)) if is_ours else None


def _without(found: Neighbors, own: np.ndarray) -> Neighbors:
    """Drop each query's own row; if earlier duplicates crowded it out, drop the last."""
    is_own = found.indices == own[:, None]
    is_own[:, -1] |= ~is_own.any(axis=1)
    return Neighbors(*(part[~is_own].reshape(len(own), -1) for part in found))
