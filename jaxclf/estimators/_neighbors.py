"""What the two k-NN estimators share: everything but the choice of k."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import MultiOutputMixin
from sklearn.utils.validation import check_is_fitted, check_non_negative, column_or_1d

from jaxclf._core.memory import require_memory
from jaxclf._core.types import Rows
from jaxclf.estimators._arrays import answers_in_kind, to_host
from jaxclf.estimators._base import CLASS_WEIGHT_CONSTRAINT, Classifier, class_multipliers
from jaxclf.estimators._compat import Interval, StrOptions
from jaxclf.knn import Neighbors, _metrics, _vote
from jaxclf.knn._backend import take
from jaxclf.knn._driver import REQUIRED_OPTIONS, SCIPY_METRICS, Searcher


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
        queries, _, k = self._check_request(X, n_neighbors)
        distances, indices = self._searcher().gather(queries, k, return_distance)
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
        queries, n_queries, k = self._check_request(X, None)
        classes = self._class_lists()
        shape, dtype = (n_queries, len(classes)), np.result_type(*{own.dtype for own in classes})
        what = f"{shape[1]:,} labels for each of {n_queries:,} queries"
        require_memory(math.prod(shape) * dtype.itemsize, what, "Pass fewer queries at once.")
        labels = np.empty(shape, dtype)

        def elect(some: slice, column: int, codes: np.ndarray, weights: np.ndarray) -> None:
            numbers, among = self._ballots(column, codes)
            votes = _count(numbers, weights, self._multipliers[column][among])
            winners = _vote.winners(votes, numbers, self.tie_break)[:, None]
            labels[some, column] = classes[column][take(among, winners)[:, 0]]

        self._vote(elect, queries, k)
        return labels if self.outputs_2d_ else labels[:, 0]

    @answers_in_kind
    def predict_proba(self, X: Any) -> Any:
        """Each class's share of the vote; a list of such arrays for several label columns."""
        queries, n_queries, k = self._check_request(X, None)
        sizes = list(map(len, self._multipliers))
        what = f"{sum(sizes):,} probabilities for each of {n_queries:,} queries"
        require_memory(8 * n_queries * sum(sizes), what, "Pass fewer queries, or use predict.")
        shares = [np.zeros((n_queries, size)) for size in sizes]

        def share(some: slice, column: int, codes: np.ndarray, weights: np.ndarray) -> None:
            numbers, among = self._ballots(column, codes)
            votes = _count(numbers, weights, self._multipliers[column][among])
            np.put_along_axis(shares[column][some], codes, take(_vote.shares(votes), numbers), 1)

        self._vote(share, queries, k)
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
        _vote.require_weights_suit(self.weights, self.metric)
        self.outputs_2d_ = y.ndim == 2 and y.shape[1] > 1
        classes, self._codes = _encode(y)
        self.classes_: Any = classes if self.outputs_2d_ else classes[0]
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
        rules, n_columns = self.class_weight, self._codes.shape[0]
        rules = rules if isinstance(rules, list) else [rules] * n_columns
        if len(rules) != n_columns:
            raise ValueError(f"class_weight needs one entry for each of {n_columns} columns.")
        return [
            class_multipliers(rule, classes, codes, np.ones(len(codes)))
            for rule, classes, codes in zip(
                rules, self._class_lists(), self._columns(), strict=True
            )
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

    def _columns(self) -> Iterator[np.ndarray]:
        """Each label column's codes for all the rows."""
        if not sparse.issparse(self._codes):
            yield from self._codes
            return
        starts, rows, stored = self._codes.indptr, self._codes.indices, self._codes.data
        for classes, start, stop in zip(self.classes_, starts, starts[1:], strict=False):
            codes = np.full(self._codes.shape[1], np.searchsorted(classes, 0), stored.dtype)
            codes[rows[start:stop]] = stored[start:stop] - 1
            yield codes

    def _vote(self, count: Callable[..., None], queries: Rows | None, k: int) -> None:
        """``count`` the neighbours' codes and weights, for each batch and label column."""
        _vote.require_weights_suit(self.weights, self.effective_metric_)

        def use(some: slice, found: Neighbors) -> None:
            weights = _vote.neighbor_weights(found.distances, self.weights)
            for column, codes in enumerate(self._columns()):
                count(some, column, codes[found.indices], weights)

        # Equal votes add up to the same sums in any order.
        ordered = self.weights not in (None, "uniform") or self.tie_break == "nearest"
        # A function may weigh by all the distances, as by their mean.
        self._searcher().map(use, queries, k, ordered, at_once=callable(self.weights))

    def _ballots(self, column: int, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`own_classes`, unless the classes are so few that each query can have them all."""
        n_classes = len(self._multipliers[column])
        if n_classes > 4 * codes.shape[1]:
            return _vote.own_classes(codes)
        return codes, np.tile(np.arange(n_classes), (len(codes), 1))


def _count(numbers: np.ndarray, weights: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
    votes = _vote.tally(numbers, weights, multipliers.shape[1]) * multipliers
    if _vote.is_void(weights, votes):
        raise ValueError(_vote.BAD_WEIGHTS)
    return votes


def _encode(y: Any) -> tuple[list[np.ndarray], Any]:
    """Each column's classes, and the (columns, rows) codes.

    For a sparse ``y`` those are sparse too: 1 more than the code, where the label is not 0.
    """
    if not sparse.issparse(y) or y.shape[1] == 1:
        y = y.toarray() if sparse.issparse(y) else y
        columns = y.T if y.ndim == 2 and y.shape[1] > 1 else [column_or_1d(y, warn=True)]
        classes, codes = zip(*(np.unique(c, return_inverse=True) for c in columns), strict=True)
        return list(classes), np.array(codes, np.int32)
    by_column = sparse.csr_array(y.T, copy=True)
    by_column.sum_duplicates()
    found, stored = [], np.empty(by_column.nnz, np.int32)
    for start, stop in itertools.pairwise(by_column.indptr):
        labels = by_column.data[start:stop]
        found.append(np.union1d(labels, np.zeros(int(len(labels) < y.shape[0]), y.dtype)))
        stored[start:stop] = np.searchsorted(found[-1], labels) + 1
    return found, sparse.csr_array((stored, by_column.indices, by_column.indptr), by_column.shape)
