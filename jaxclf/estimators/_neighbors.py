"""What the two k-NN estimators share: everything but the choice of k."""

import math
import warnings
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import MultiOutputMixin
from sklearn.utils.validation import check_is_fitted, check_non_negative, column_or_1d

from jaxclf._core.memory import require_memory
from jaxclf._core.tiling import dense
from jaxclf._core.types import Rows
from jaxclf.estimators._arrays import answers_in_kind, to_host
from jaxclf.estimators._base import CLASS_WEIGHT_CONSTRAINT, Classifier, class_multipliers
from jaxclf.estimators._compat import Interval, StrOptions
from jaxclf.knn import Neighbors, _metrics, _vote
from jaxclf.knn._driver import Searcher
from jaxclf.knn._host_metrics import REQUIRED_OPTIONS, SCIPY_METRICS


class NeighborsVote(MultiOutputMixin, Classifier):
    """A subclass calls `_remember` in its ``fit``, and says in `_k` how many neighbours vote."""

    weights: _vote.Weights
    p: float | None
    metric: _metrics.MetricLike
    metric_params: dict[str, Any] | None
    class_weight: Any
    tie_break: str

    _stored = (
        *Classifier._stored,
        "outputs_2d_",
        "effective_metric_",
        "effective_metric_params_",
        "n_samples_fit_",
        "_fit_X",
        "_codes",
        "_multipliers",
    )
    _parameter_constraints = {
        **Classifier._parameter_constraints,
        "weights": [StrOptions({"uniform", "distance"}), callable, None],
        "p": [Interval(Real, 0, math.inf, closed="right"), None],
        "metric": [StrOptions({*_metrics.NAMES, *SCIPY_METRICS}), callable],
        "metric_params": [dict, None],
        "class_weight": [*CLASS_WEIGHT_CONSTRAINT, list],
        "tie_break": [StrOptions(set(_vote.TIE_BREAKS))],
    }

    @answers_in_kind
    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Distances and indices of each query's neighbours, by distance and then by index.

        With ``X=None`` the queries are the training rows, and none is its own neighbour.
        """
        queries, n_queries, k = self._check_request(X, n_neighbors)
        what = f"{k:,} neighbours for each of {n_queries:,} queries"
        require_memory(16 * n_queries * k, what, "Lower n_neighbors, or pass fewer queries.")
        distances = np.empty((n_queries, k if return_distance else 0))
        indices = np.empty((n_queries, k), np.intp)
        for rows, found in self._searcher().blocks(queries, k):
            distances[rows], indices[rows] = found.distances[:, : distances.shape[1]], found.indices
        return (distances, indices) if return_distance else indices

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """The neighbours as a (queries, training rows) CSR matrix of ones, or of distances."""
        if mode not in ("connectivity", "distance"):
            raise ValueError(
                f'Unsupported mode, must be one of "connectivity", or "distance" but got "{mode}".'
            )
        distances, indices = self.kneighbors(to_host(X), n_neighbors)
        values = distances.ravel() if mode == "distance" else np.ones(indices.size)
        starts = np.arange(0, indices.size + 1, indices.shape[1])
        is_array = get_config()["sparse_interface"] == "sparray"
        graph = sparse.csr_array if is_array else sparse.csr_matrix
        return graph((values, indices.ravel(), starts), shape=(len(indices), self.n_samples_fit_))

    @answers_in_kind
    def predict(self, X: Any) -> Any:
        """The label that wins each query's vote; with ``X=None``, by leave-one-out."""
        blocks = [
            [_vote.winners(votes, codes, self.tie_break) for votes, codes in outputs]
            for outputs in self._votes(X)
        ]
        columns = zip(self._class_lists(), zip(*blocks, strict=True), strict=True)
        labels = [classes[np.concatenate(parts)] for classes, parts in columns]
        return np.stack(labels, axis=1) if self.outputs_2d_ else labels[0]

    @answers_in_kind
    def predict_proba(self, X: Any) -> Any:
        """Each class's share of the vote; a list of such arrays for several label columns."""
        blocks = [[_vote.shares(votes) for votes, _ in outputs] for outputs in self._votes(X)]
        shares = [np.concatenate(parts) for parts in zip(*blocks, strict=True)]
        return shares if self.outputs_2d_ else shares[0]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        return tags

    def _k(self) -> int | None:
        raise NotImplementedError

    def _remember(self, X: Any, y: Any) -> None:
        X, y = self._check_training(X, y, accept_sparse="csr", multi_output=True)
        y = dense(y)
        self.outputs_2d_ = y.ndim == 2 and y.shape[1] > 1
        columns = y.T if self.outputs_2d_ else [column_or_1d(y, warn=True)]
        classes, codes = zip(*(np.unique(c, return_inverse=True) for c in columns), strict=True)
        self.classes_: Any = list(classes) if self.outputs_2d_ else classes[0]
        self._codes = np.array(codes, np.int32)
        self._multipliers = self._weigh_classes()

        if self.metric == "precomputed":
            check_non_negative(X, "precomputed distance matrix.")
            if X.shape[0] != X.shape[1]:
                raise ValueError(f"Precomputed matrix must be square; got shape {X.shape}.")
        self.effective_metric_, self.effective_metric_params_ = self._resolve_metric()
        self.n_samples_fit_ = X.shape[0]
        self._fit_X = X
        self._fit_X = self._searcher().rows

    def _weigh_classes(self) -> list[np.ndarray]:
        rules = self.class_weight
        rules = rules if isinstance(rules, list) else [rules] * len(self._codes)
        if len(rules) != len(self._codes):
            raise ValueError(
                f"class_weight needs one entry for each of {len(self._codes)} columns."
            )
        return [
            class_multipliers(rule, classes, codes, np.ones(len(codes)))
            for rule, classes, codes in zip(rules, self._class_lists(), self._codes, strict=True)
        ]

    def _resolve_metric(self) -> tuple[_metrics.MetricLike, dict[str, Any]]:
        options = {
            name: value.copy() if isinstance(value, np.ndarray) else value
            for name, value in (self.metric_params or {}).items()
        }
        if callable(self.metric):
            return self.metric, options
        if self.metric in SCIPY_METRICS:
            if (needed := REQUIRED_OPTIONS.get(self.metric)) and needed not in options:
                raise ValueError(f"metric={self.metric!r} needs {needed!r} in metric_params.")
            return self.metric, options
        if unknown := options.keys() - ({"p", "w"} if self.metric == "minkowski" else set()):
            raise ValueError(f"metric={self.metric!r} takes no metric_params {sorted(unknown)}.")
        if "p" in options and self.p is not None:
            message = "Parameter p is found in metric_params. The one from __init__ is ignored."
            warnings.warn(message, SyntaxWarning, stacklevel=5)
        if self.metric != "minkowski":
            return self.metric, options
        name, p = _metrics.resolve("minkowski", options.get("p", self.p))
        if name == "minkowski" or options.get("w") is not None:
            return "minkowski", {"w": None, **options, "p": p}
        return name, {}

    def _searcher(self) -> Searcher:
        metric = self.effective_metric_, self.effective_metric_params_
        return self._on_device(lambda: Searcher(self._fit_X, *metric, self.device))

    def _class_lists(self) -> list[np.ndarray]:
        return self.classes_ if self.outputs_2d_ else [self.classes_]

    def _check_request(self, X: Any, k: int | None) -> tuple[Rows | None, int, int]:
        """The queries (None for leave-one-out), their number, and the number of neighbours."""
        check_is_fitted(self)
        k = self._k() if k is None else k
        if not isinstance(k, Integral):
            raise TypeError(f"n_neighbors does not take {type(k)} value, enter integer value")
        if k <= 0:
            raise ValueError(f"Expected n_neighbors > 0. Got {k}")
        if k > self.n_samples_fit_ - (X is None):
            raise ValueError(
                f"Expected n_neighbors {'<' if X is None else '<='} n_samples_fit, but "
                f"n_neighbors = {k}, n_samples_fit = {self.n_samples_fit_}"
            )
        if X is None:
            return None, self.n_samples_fit_, int(k)
        are_distances = self.effective_metric_ == "precomputed"
        X = self._check_queries(X, accept_sparse="csr", ensure_non_negative=are_distances)
        return X, X.shape[0], int(k)

    def _votes(self, X: Any) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
        """`_count` for successive runs of queries."""
        queries, _, k = self._check_request(X, None)
        # Equal votes add up to the same sums in any order, and sorting is a fair share of the time.
        ordered = self.weights not in (None, "uniform") or self.tie_break == "nearest"
        for _, found in self._blocks(queries, k, ordered):
            yield self._count(found)

    def _blocks(self, queries: Any, k: int, ordered: bool) -> Iterator[tuple[slice, Neighbors]]:
        n_votes = sum(len(classes) + k for classes in self._class_lists())
        return self._searcher().blocks(queries, k, ordered=ordered, spare_values=n_votes)

    def _count(self, found: Neighbors) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each label column, the (queries, classes) votes and the neighbours' classes."""
        weights = _vote.neighbor_weights(found.distances, self.weights)
        outputs = []
        for codes, multipliers in zip(
            self._codes[:, found.indices], self._multipliers, strict=True
        ):
            votes = _vote.tally(codes, weights, len(multipliers)) * multipliers
            if _vote.is_void(weights, votes):
                raise ValueError(_vote.BAD_WEIGHTS)
            outputs.append((votes, codes))
        return outputs
