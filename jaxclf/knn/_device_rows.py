"""Hold dense rows on the devices, padded to a bucket, and search them with compiled attempts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxclf._core.sharding import mesh_for, place_rows
from jaxclf._core.tiling import bucket, dense, round_up
from jaxclf._core.types import Rows
from jaxclf._tuning import knn as tuning
from jaxclf.knn import _search
from jaxclf.knn._boxes import fit_boxes
from jaxclf.knn._copies import copy_rows, held_dtype
from jaxclf.knn._metrics import Metric
from jaxclf.knn._plans import Plan, boxes_pay, row_tile
from jaxclf.knn._rungs import Answer, Rung
from jaxclf.knn._search import Index, Neighbors

_attempt = jax.jit(_search.attempt, static_argnames=("plan", "dtype"))
_in_order = jax.jit(_search.in_order)
_fit_sketches = jax.jit(_search.fit_sketches, static_argnames="metric")


class DeviceRows:
    """An index over a copy of ``rows``."""

    copy: np.ndarray | None
    """That copy, unless it has been put in another order."""

    def __init__(self, rows: Rows, metric: Metric, device: Any):
        n_rows, dtype = rows.shape[0], held_dtype(rows)
        mesh = mesh_for(device)
        n_shards = 1 if mesh is None else mesh.size
        size = bucket(-(-n_rows // n_shards), tuning.SMALLEST_ROW_BUCKET)
        size = n_shards * round_up(size, row_tile((size, rows.shape[1])))

        if mesh is None and boxes_pay(metric, rows.shape):
            rows = dense(rows)
            boxes = fit_boxes(metric, rows, size)
            padded = copy_rows(rows.take(boxes.order[:n_rows], axis=0), dtype, size)
            self._index = Index(
                place_rows(padded, None), jnp.int32(n_rows), None, jax.device_put(boxes), *metric
            )
            self.copy = None
        else:
            padded = copy_rows(rows, dtype, size)
            placed = place_rows(padded, mesh)
            sketches = _fit_sketches(placed, np.int32(n_rows), metric)
            self._index = Index(placed, jnp.int32(n_rows), sketches, None, *metric)
            self.copy = padded[:n_rows]

    def ladder(self, k: int, ordered: bool) -> list[Rung]:
        return [
            Rung(
                functools.partial(self._attempt, plan, k, ordered),
                tuning.within_free_memory(plan.query_tile),
                is_compiled=True,
            )
            for plan in _search.plans_for(self._index, k)
        ]

    def _attempt(self, plan: Plan, k: int, ordered: bool, queries: Rows) -> Answer:
        dtype = np.result_type(queries.dtype, self._index.rows.dtype, np.float32)
        queries = dense(queries).astype(dtype, copy=False)
        best, decided = _attempt(self._index, queries, np.int32(k), plan, np.dtype(np.float64))
        if ordered or len(best.indices.sharding.device_set) > 1:
            best = _in_order(best)
        return Neighbors(*(np.asarray(part)[:, :k] for part in best)), np.asarray(decided)
