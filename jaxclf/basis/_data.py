"""Labelled rows as the driver receives them, on the host."""

from typing import NamedTuple

import numpy as np

from jaxclf._core.tiling import is_thin
from jaxclf._core.types import Rows
from jaxclf._tuning import basis as tuning


class Data(NamedTuple):
    """The ``rows`` of ``X`` to use, in order. Subsets share ``X``, ``codes`` and ``weights``."""

    X: Rows
    codes: np.ndarray
    weights: np.ndarray
    rows: np.ndarray

    @property
    def total_weight(self) -> float:
        return float(self.weights[self.rows].sum())


def weighted_rows(X: Rows, codes: np.ndarray, weights: np.ndarray) -> Data:
    """The rows that have weight. The others then affect nothing, not even the batches."""
    if not weights.any():
        raise ValueError("sample_weight and class_weight leave no row with any weight.")
    if weights.max() > np.finfo(np.float64).max / len(weights):
        raise ValueError("sample_weight and class_weight are too large to add up; scale them down.")
    return Data(X, codes, weights, np.flatnonzero(weights))


def shuffled(data: Data, rng: np.random.Generator) -> Data:
    return data._replace(rows=rng.permutation(data.rows))


def hold_out(data: Data, fraction: float, rng: np.random.Generator) -> tuple[Data, Data]:
    """Split off ``fraction`` of the rows, evenly over the classes, but never a class's last row."""
    rows = rng.permutation(data.rows)
    rows = rows[np.argsort(data.codes[rows], kind="stable")]
    spare = rows[1:][np.diff(data.codes[rows]) == 0]
    if len(spare) == 0:
        raise ValueError("early_stopping needs a class with two rows or more, or X_val and y_val.")
    count = min(max(round(fraction * len(rows)), 1), len(spare))
    held = spare[(2 * np.arange(count) + 1) * len(spare) // (2 * count)]
    return data._replace(rows=np.setdiff1d(rows, held)), data._replace(rows=held)


def stays_sparse(X: Rows) -> bool:
    """Whether ``X`` is too wide and empty to be made dense."""
    return X.shape[1] > tuning.WIDEST_DENSIFIED and is_thin(X, tuning.CELLS_PER_VALUE)


def working_dtype(X: Rows) -> np.dtype:
    """The narrowest float type that holds the values of ``X``."""
    return np.dtype(np.float32 if np.can_cast(X.dtype, np.float32) else np.float64)
