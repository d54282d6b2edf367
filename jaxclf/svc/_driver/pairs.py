"""Cut many classes into a two-class problem for each pair."""

from typing import NamedTuple

import numpy as np


class Batch(NamedTuple):
    """One problem in each row of every array. Padding repeats a row, and has no label or weight."""

    rows: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    places: np.ndarray
    """Of each multiplier, in the flattened coefficients."""


class Pairs:
    """The problems of every pair of classes under each row of ``weights``, numbered in that order.

    Their multipliers are kept together as coefficients in LIBSVM's layout, of `shape`.
    """

    def __init__(self, codes: np.ndarray, n_classes: int, weights: np.ndarray):
        self._weights = weights
        self.shape = (len(weights), n_classes - 1, len(codes))
        self._first, self._second = np.triu_indices(n_classes, 1)
        keys = np.where(weights > 0, codes, n_classes).astype(np.min_scalar_type(n_classes))
        self._by_class = np.argsort(keys, kind="stable")
        self._counts = np.stack([np.bincount(row, minlength=n_classes + 1) for row in keys])
        self._starts = self._counts.cumsum(1) - self._counts
        self.lengths = (self._counts[:, self._first] + self._counts[:, self._second]).ravel()

    def batch(self, problems: np.ndarray) -> Batch:
        fit, pair = np.divmod(problems[:, None], len(self._first))
        first, second, (_, n_others, n_rows) = self._first[pair], self._second[pair], self.shape
        position = np.arange(max(self.lengths[problems].max(), 1))
        beyond = position - self._counts[fit, first]
        in_first, is_real = beyond < 0, position < self.lengths[problems, None]
        ranks = np.where(
            in_first, self._starts[fit, first] + position, self._starts[fit, second] + beyond
        )
        rows = self._by_class.take(fit * n_rows + ranks * is_real)
        places = (fit * n_others + np.where(in_first, second - 1, first)) * n_rows + rows
        weights = self._weights.take(fit * n_rows + rows) * is_real
        parts = rows, (2.0 * in_first - 1) * is_real, weights, places
        # NumPy reduces short rows many times faster if they lie across its vector lanes.
        return Batch(*(map(np.asfortranarray, parts) if len(position) <= 64 else parts))
