"""Cut many classes into a two-class problem for each pair, and lay those out in batches."""

import numpy as np

from jaxclf.svc._rounds import Batch


class Pairs:
    """The problems of every pair of classes under each row of ``weights``, numbered in that order.

    Their multipliers are kept together as coefficients in LIBSVM's layout, of `shape`.
    """

    def __init__(self, codes: np.ndarray, n_classes: int, weights: np.ndarray):
        self._codes, self._weights = codes, weights
        self.shape = (len(weights), n_classes - 1, len(codes))
        first, second = np.triu_indices(n_classes, 1)
        fits = np.arange(len(weights))[:, None]
        self._problems = np.reshape(np.broadcast_arrays(fits, first, second), (3, -1))
        keys = np.where(weights > 0, codes, n_classes)
        self._by_class = np.argsort(keys, kind="stable")
        self._counts = np.stack([np.bincount(row, minlength=n_classes + 1) for row in keys])
        self._starts = self._counts.cumsum(1) - self._counts
        self.lengths = (self._counts[:, first] + self._counts[:, second]).ravel()

    def rows(self, problems: np.ndarray, width: int) -> np.ndarray:
        """Each problem's rows in rising order, padded with the number of rows."""
        fit, first, second = self._problems[:, problems, None]
        position = np.arange(width)
        beyond = position - self._counts[fit, first]
        places = np.where(
            beyond < 0, self._starts[fit, first] + position, self._starts[fit, second] + beyond
        )
        rows = self._by_class[fit, places % len(self._codes)]
        return np.sort(np.where(beyond < self._counts[fit, second], rows, len(self._codes)))

    def pack(
        self, problems: np.ndarray, rows: np.ndarray, start: np.ndarray
    ) -> tuple[Batch, np.ndarray]:
        """The batch on these rows; and for each with weight, its place in the flat coefficients."""
        fit, first, second = self._problems[:, problems, None]
        known = np.minimum(rows, len(self._codes) - 1)
        codes, weights = self._codes[known], self._weights[fit, known]
        y = np.subtract(codes == first, codes == second, dtype=np.float64)
        y[(rows > known) | (weights == 0)] = 0
        places = (fit * self.shape[1] + np.where(y > 0, second - 1, first)) * self.shape[2] + known
        beta = np.where(y != 0, start.take(places, mode="wrap"), 0)  # one start serves all weights
        return Batch(rows, y, np.abs(y) * weights, beta), places[y != 0]
