"""Shortlist on the device for those of SciPy's metrics that are a norm after a linear map."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from jaxclf._core.tiling import dense
from jaxclf._core.types import Rows
from jaxclf._tuning import knn as tuning
from jaxclf.knn._device_rows import DeviceRows
from jaxclf.knn._host_select import first_in_order
from jaxclf.knn._metrics import resolve
from jaxclf.knn._rungs import Answer, Ladder, Rung
from jaxclf.knn._search import Neighbors

# Within this factor of 1, SciPy's powers of a distance neither overflow nor vanish.
_SAFE_POWERS = 1e200


class _Stretch(NamedTuple):
    apply: Callable[[np.ndarray], np.ndarray]
    p: float
    condition: float
    """How much the map can magnify rounding."""


def with_shortlists(
    exhaustive: Ladder, rows: np.ndarray, name: Any, options: dict[str, Any], device: Any
) -> Ladder:
    """Put rungs that search the mapped rows before ``exhaustive``, if the metric has such a map."""
    n_rows, n_features = rows.shape
    stretch = _stretch(name, options, n_features) if n_rows >= tuning.STRETCH_FROM_ROWS else None
    if stretch is None:
        return exhaustive
    centre = np.median(rows[:: n_rows // tuning.SKETCH_SAMPLE].astype(np.float64), axis=0)
    with np.errstate(all="ignore"):
        mapped = stretch.apply(rows - centre)
    if not np.isfinite(mapped).all():
        return exhaustive
    on_device = DeviceRows(mapped, resolve("minkowski", stretch.p), device)
    error = 16 * n_features**2 * stretch.condition * np.finfo(np.float64).eps

    @np.errstate(all="ignore")
    def attempt(rung: Rung, k: int, queries: Rows) -> Answer:
        queries = np.asarray(dense(queries), np.float64)
        points = stretch.apply(queries - centre)
        (rough, indices), decided = rung.attempt(points)
        found = _rescore(rows, queries, indices, name, options)
        best = first_in_order(k, Neighbors(found, indices))
        # A row as near as the k-th is within this of its query after the map's rounding.
        farthest = best.distances[:, -1]
        reach = farthest + error * (farthest + np.abs(points).sum(axis=1))
        floor = rough.max(axis=1)
        is_safe = (np.abs(stretch.p * np.log(floor)) < np.log(_SAFE_POWERS)) & (found >= 0).all(1)
        return best, decided & is_safe & (floor > reach)

    def ladder(k: int, ordered: bool) -> list[Rung]:
        widths = [width for width in (k + 1, (k + 1) * tuning.WIDENING) if 2 * width < n_rows]
        rungs = [on_device.ladder(width, False)[0] for width in widths]
        rungs = [rung._replace(attempt=functools.partial(attempt, rung, k)) for rung in rungs]
        return [*rungs, *exhaustive(k, ordered)]

    return ladder


def _stretch(name: Any, options: dict[str, Any], n_features: int) -> _Stretch | None:
    """None for other metrics, and for options that SciPy alone can judge."""
    key = {"mahalanobis": "VI", "seuclidean": "V", "minkowski": "w"}.get(name)
    if key is None or options.keys() - {"p"} != {key}:
        return None
    values, p = np.asarray(options[key], np.float64), options.get("p", 2)
    shape = (n_features,) * (2 if name == "mahalanobis" else 1)
    if values.shape != shape or not np.isfinite(values).all() or not 1 <= p < np.inf:
        return None
    if name != "mahalanobis":
        with np.errstate(all="ignore"):
            factors = values ** (-0.5 if name == "seuclidean" else 1 / p)
        return _Stretch(lambda points: points * factors, p, 1) if (values >= 0).all() else None
    try:
        root = np.linalg.cholesky((values + values.T) / 2)
    except np.linalg.LinAlgError:
        return None
    # The scales of the features do not affect the rounding, so they are left out of the condition.
    condition = np.linalg.cond(root / np.linalg.norm(root, axis=1, keepdims=True)) ** 2
    return _Stretch(lambda points: points @ root, 2, condition)


def _rescore(
    rows: np.ndarray, queries: np.ndarray, indices: np.ndarray, name: str, options: dict[str, Any]
) -> np.ndarray:
    """SciPy's distances to each query's own rows. They depend on the differences alone."""
    n_features, found = rows.shape[1], np.empty(indices.shape)
    origin = np.zeros((1, n_features))
    step = max(tuning.HOST_VALUES // (indices.shape[1] * n_features), 1)
    for start in range(0, len(queries), step):
        some = slice(start, start + step)
        # An undecided query may list padding.
        differences = rows.take(indices[some], axis=0, mode="clip") - queries[some, None]
        measured = cdist(origin, differences.reshape(-1, n_features), name, **options)
        found[some] = measured.reshape(-1, indices.shape[1])
    return found
