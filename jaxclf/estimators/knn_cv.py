"""The k-nearest-neighbours estimator that chooses k itself."""

from numbers import Integral
from typing import Any, Self

import numpy as np

from jaxclf.estimators._base import fitting
from jaxclf.estimators._compat import Interval
from jaxclf.estimators._neighbors import NeighborsVote
from jaxclf.knn import Neighbors, _metrics, _vote
from jaxclf.knn._backend import take


class KNeighborsClassifierCV(NeighborsVote):
    """k-NN whose k has the best leave-one-out accuracy, with every k scored from one search.

    Parameters
    ----------
    max_neighbors : int, default=50
        The largest k to try; fewer are tried if there are too few rows.
    weights, p, metric, metric_params, class_weight, tie_break, device
        As in `KNeighborsClassifier`.

    Attributes
    ----------
    scores_ : ndarray
        The leave-one-out accuracy of k = 1, 2, ..., with each row weighted by its class_weight.
        With several label columns all must be right, and their weights are multiplied.
    n_neighbors_ : int
        The smallest k with the best score.
    best_score_ : float
    """

    _stored = (*NeighborsVote._stored, "scores_", "n_neighbors_", "best_score_")
    _parameter_constraints = {
        **NeighborsVote._parameter_constraints,
        "max_neighbors": [Interval(Integral, 1, None, closed="left")],
    }

    def __init__(
        self,
        max_neighbors: int = 50,
        *,
        weights: _vote.Weights = "uniform",
        p: float | None = 2,
        metric: _metrics.MetricLike = "minkowski",
        metric_params: dict[str, Any] | None = None,
        class_weight: Any = None,
        tie_break: str = "lowest",
        device: Any = None,
    ):
        self.max_neighbors = max_neighbors
        self.weights = weights
        self.p = p
        self.metric = metric
        self.metric_params = metric_params
        self.class_weight = class_weight
        self.tie_break = tie_break
        self.device = device

    @fitting
    def fit(self, X: Any, y: Any) -> Self:
        """Keep a copy of ``X`` and ``y``, and choose k."""
        self._remember(X, y)
        if self.n_samples_fit_ < 2:
            raise ValueError("Leave-one-out needs at least 2 rows; got 1 sample.")
        largest = min(self.max_neighbors, self.n_samples_fit_ - 1)
        importance = np.ones(self.n_samples_fit_)
        for multipliers, codes in zip(self._multipliers, self._columns(), strict=True):
            importance *= multipliers[codes]
        if not importance.any():
            raise ValueError("class_weight is zero for every row.")

        def earn(some: slice, found: Neighbors) -> np.ndarray:
            return (self._are_right(some, found) * importance[some]).sum(axis=1)

        earned = self._searcher().map(earn, None, largest, at_once=callable(self.weights))
        self.scores_ = np.sum(earned, axis=0) / importance.sum()
        self.n_neighbors_ = int(self.scores_.argmax()) + 1
        self.best_score_ = float(self.scores_.max())
        return self

    def _k(self) -> int:
        return self.n_neighbors_

    def _are_right(self, some: slice, found: Neighbors) -> np.ndarray:
        """Whether the vote of the first k neighbours is right, as (k, queries)."""
        are_right = np.ones(found.indices.T.shape, bool)
        for column, codes in enumerate(self._columns()):
            numbers, among = self._ballots(column, codes[found.indices])
            multipliers = self._multipliers[column][among]
            tallies = _vote.running_tallies(numbers, found.distances, self.weights, among.shape[1])
            for k, sums in enumerate(tallies, start=1):
                votes = sums * multipliers
                winners = _vote.winners(votes, numbers[:, :k], self.tie_break)[:, None]
                is_right = take(among, winners) == codes[some, None]
                # A vote in which nobody counts elects no class.
                are_right[k - 1] &= (is_right & (take(votes, winners) > 0))[:, 0]
        return are_right
