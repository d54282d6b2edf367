"""Make the private copy of the training rows."""

from typing import Any

import numpy as np
from scipy import sparse

from jaxclf._core.threads import thread_map
from jaxclf._core.tiling import aligned_empty
from jaxclf._core.types import Rows
from jaxclf._tuning import knn as tuning

# Below this, differences reach float32's subnormal numbers, which XLA reads as 0.
_SMALLEST_FLOAT32_SCALE = 1e-20


def held_dtype(rows: Rows) -> np.dtype:
    """A dtype that converts to its float without loss; JAX makes every integer float32."""
    if rows.dtype == np.float32:
        scale = abs(rows[:: max(rows.shape[0] // tuning.SKETCH_SAMPLE, 1)]).max()
        return np.dtype(np.float64 if 0 < scale < _SMALLEST_FLOAT32_SCALE else np.float32)
    if rows.dtype.itemsize > 2:
        return np.dtype(np.float64)
    return np.dtype(np.uint8) if rows.dtype == bool else rows.dtype


def copy_rows(rows: Rows, dtype: Any, size: int | None = None) -> np.ndarray:
    """A dense copy that a CPU device can share, padded with zeros to ``size`` rows."""
    n_rows, n_features = rows.shape
    copy = aligned_empty((size or n_rows, n_features), dtype)
    copy[n_rows:] = 0
    step = max(tuning.COPIED_VALUES // n_features, 1)

    def fill(start: int) -> None:
        some = slice(start, min(start + step, n_rows))
        if sparse.issparse(rows):
            rows[some].astype(dtype, copy=False).toarray(out=copy[some])
        else:
            copy[some] = rows[some]

    # Fresh pages cost more than the copying, and several threads are given them sooner.
    threads = tuning.sizes().threads if n_rows > step else 0
    with thread_map(fill, range(0, n_rows, step), threads) as filled:
        list(filled)
    return copy
