"""Sparse rows, precomputed distances, and metrics written in Python."""

import contextlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

from jaxclf import knn
from jaxclf.knn._driver import routes, searcher
from tests.knn import oracles
from tests.knn.oracles import assert_nearest
from tests.knn.problems import draw, fitted


def documents():
    rng = np.random.default_rng(0)
    points = rng.random((82, 2000)) * (rng.random((82, 2000)) < 0.02)
    points[:, :4] = rng.random((82, 4)) * (rng.random((82, 4)) < 0.5)  # common words
    points[3], points[50] = 0, points[9]
    return points[:50], points[50:]


def weighted_manhattan(a, b, w):
    return jnp.abs(w * (a - b)).sum()


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.setattr(searcher, "_DENSE_VALUES", 0)
    monkeypatch.setattr(searcher, "_DENSE_GROWTH", 0)


@pytest.mark.parametrize("metric", [*oracles.POWERS, "sqeuclidean", "cosine", "minkowski"])
@pytest.mark.parametrize("container", [sparse.csr_array, np.asarray])
def test_wide_sparse_rows(never_dense, metric, container):
    X, queries = documents()
    found = fitted(sparse.csr_matrix(X), metric=metric, p=3).kneighbors(container(queries))
    assert_nearest(found, oracles.distances(X, queries, metric, 3), atol=1e-15)
    assert found[0][0, 0] == 0


@pytest.mark.parametrize(
    "metric", ["braycurtis", "canberra", "correlation", "hamming", "inner_product", "dice", "yule"]
)
def test_other_metrics_between_wide_sparse_rows(never_dense, metric):
    X, queries = documents()
    X[3], X[:, 1] = X[9], -X[:, 1]
    found = fitted(sparse.csr_array(X), metric=metric).kneighbors(sparse.csr_array(queries))
    if metric in ("dice", "yule"):
        X, queries = X != 0, queries != 0
    matrix = -queries @ X.T if metric == "inner_product" else cdist(queries, X, metric)
    assert_nearest(found, matrix, atol=1e-14)


def test_wide_sparse_rows_are_no_points_on_a_sphere(never_dense):
    with pytest.raises(ValueError, match="only valid in 2 dimensions"):
        fitted(sparse.csr_array(documents()[0]), metric="haversine")


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (0, 1e200), (0, 1e-200)])
def test_wide_sparse_rows_that_cancel_or_overflow(never_dense, offset, scale):
    X, queries = documents()
    X[:, 0] = queries[:, 0] = offset
    found = fitted(sparse.csr_array(X * scale)).kneighbors(sparse.csr_array(queries * scale))
    assert_nearest(found, oracles.distances(X, queries) * scale)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_wide_sparse_rows_that_mostly_tie(never_dense, metric):
    rng = np.random.default_rng(0)
    points = np.zeros((1032, 3000))
    points[np.arange(1032)[:, None], rng.integers(3000, size=(1032, 1))] = 1
    points[::5, 0] = 1
    X, queries = points[:1000], points[1000:]
    found = fitted(sparse.csr_array(X), metric=metric).kneighbors(sparse.csr_array(queries))
    assert_nearest(found, oracles.distances(X, queries, metric), atol=1e-15)


def test_squared_distances_between_sparse_integers_are_whole(never_dense):
    X, queries = draw("small integers")
    found = fitted(sparse.csr_array(X), metric="sqeuclidean").kneighbors(queries)
    assert_nearest(found, oracles.distances(X, queries, "sqeuclidean"), rtol=0)


def test_sums_with_the_same_root_go_by_index(never_dense):
    X = sparse.diags_array([np.nextafter(1, 2)] * 3 + [1.0] * 3, shape=(6, 7)).tocsr()
    queries = sparse.csr_array([[0] * 6 + [1.7]])
    matrix = oracles.distances(X.toarray(), queries.toarray())
    assert len(np.unique(matrix)) < len(np.unique(X.data**2 + 1.7**2))
    assert_nearest(fitted(X, 2).kneighbors(queries), matrix)


@pytest.mark.parametrize("train", [sparse.csr_array, np.asarray])
def test_narrow_sparse_rows(train):
    X, queries = draw("small integers")
    found = fitted(train(X)).kneighbors(sparse.coo_matrix(queries))
    assert_nearest(found, oracles.distances(X, queries))


def test_precomputed_distances_dense_and_as_a_graph():
    X, queries = draw("small integers", 50, 3)
    matrix = oracles.distances(X, queries)
    model = fitted(oracles.distances(X, X), metric="precomputed")
    assert_nearest(model.kneighbors(matrix), matrix)
    assert_nearest(model.kneighbors(fitted(X).kneighbors_graph(queries, mode="distance")), matrix)
    with pytest.raises(ValueError, match="5 neighbors per sample are required"):
        model.kneighbors(fitted(X, 4).kneighbors_graph(queries, mode="distance"))
    with pytest.raises(ValueError, match="Negative"):
        model.kneighbors(-matrix)
    with pytest.raises(ValueError, match="square"):
        fitted(matrix, metric="precomputed")


@pytest.mark.parametrize("k", [1, 7, 300, 1000])
@pytest.mark.parametrize("n_distinct", [2, 50, 10**6])
def test_given_distances_are_selected_as_a_stable_sort(monkeypatch, k, n_distinct):
    monkeypatch.setattr(routes, "HOST_VALUES", 2**12)
    matrix = np.random.default_rng(0).integers(1, n_distinct + 1, size=(1000, 1000)) / 1
    model = fitted(matrix, k, metric="precomputed")
    assert_array_equal(model._fit_X, matrix)
    for queries in (matrix[:20], sparse.csr_array(matrix[:20])):
        assert_nearest(model.kneighbors(queries), matrix[:20])


def test_a_traceable_metric_is_compiled_and_follows_what_it_closes_over():
    X, queries = draw(n_features=3)
    calls = []

    def metric(a, b):
        calls.append(a)
        return abs(w * (a - b)).sum()

    for w in np.array([[1.0, 2, 4], [4, 2, 1]]):
        found = fitted(X, metric=metric).kneighbors(queries)
        assert_nearest(found, oracles.distances(X * w, queries * w, "manhattan"))
    assert len(calls) < len(X)


def guarded(a, b):
    try:
        return float(np.abs(a - b).sum())
    except Exception:
        return 1e9


def guarded_branch(a, b):
    with contextlib.suppress(Exception):
        if b[0] > 2:
            return 0.0
    return abs(a - b).sum()


@pytest.mark.parametrize(
    "metric",
    [
        guarded,
        guarded_branch,
        lambda a, b: guarded(a, b),
        lambda a, b: abs(a - b).sum() if isinstance(a, np.ndarray) else abs(a - b).max(),
    ],
)
def test_a_metric_whose_trace_differs_gives_its_own_values(metric):
    X, queries = draw(n_rows=200, n_features=3)
    assert_nearest(fitted(X, metric=metric).kneighbors(queries), cdist(queries, X, metric))


def rarely_zero(a, b):
    with contextlib.suppress(Exception):
        if b[0] == 100:
            return 0.0
    return abs(a - b).sum()


def looked_up(a, b):
    try:
        return {(100.0,): 0.0}[tuple(b)]
    except (KeyError, TypeError):
        return abs(a - b).sum()


@pytest.mark.parametrize("helper", [rarely_zero, looked_up])
def test_a_guarded_branch_in_a_helper_is_never_traced_away(helper):
    X, queries, watcher = np.arange(200.0)[:, None], np.array([[3.25]]), sys.gettrace()
    found = fitted(X, metric=lambda a, b: helper(a, b)).kneighbors(queries)
    assert_nearest(found, cdist(queries, X, helper))
    with pytest.raises(ValueError, match="hides the error"):
        knn.search(X, queries, 1, metric=lambda a, b: helper(a, b))
    assert sys.gettrace() is watcher


def test_a_metric_may_handle_its_own_errors_and_name_those_of_jax():
    def metric(a, b):
        with contextlib.suppress(TypeError):
            len(2)
        return np.sum(abs(as_array(a) - b))

    def as_array(a):
        try:
            return np.asarray(a)
        except jax.errors.TracerArrayConversionError:
            return a

    assert knn.search([[0.0], [1.0], [3.0]], [[2.5]], 2, metric=metric).indices.tolist() == [[2, 1]]


def test_a_metric_that_takes_only_jax_arrays():
    X, queries = draw(n_rows=50, n_features=3)
    found = fitted(X, metric=lambda a, b: abs(a - b).at[0].set(0).sum()).kneighbors(queries)
    assert_nearest(found, oracles.distances(X[:, 1:], queries[:, 1:], "manhattan"))


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        (weighted_manhattan, {}),
        (lambda a, b, w: float(np.abs(w * (a - b)).sum()), {}),
        ("minkowski", {"p": 1}),
    ],
)
def test_metrics_with_parameters(metric, options):
    X, queries = draw(n_rows=50, n_features=3)
    w = np.array([1.0, 2.0, 4.0])
    model = fitted(X, metric=metric, p=None, metric_params={"w": w, **options})
    assert_nearest(model.kneighbors(queries), oracles.distances(X * w, queries * w, "manhattan"))


def test_a_metric_of_scipy():
    X, queries = draw("small integers", 50)
    found = fitted(X, metric="hamming").kneighbors(queries)
    assert_nearest(found, (queries[:, None] != X).mean(axis=2))


@pytest.mark.parametrize("kind", ["gaussian", "offset", "small integers", "far clusters"])
@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("seuclidean", {"V": 1 + np.arange(16) % 2}),
        ("minkowski", {"w": np.arange(16) % 3}),
        ("mahalanobis", {"VI": np.eye(16) + np.triu(np.ones((16, 16)))}),
    ],
)
def test_metrics_with_a_linear_map_are_shortlisted(scans, kind, metric, options):
    X, queries = draw(kind)
    found = fitted(X, 4, metric=metric, metric_params=options).kneighbors(queries)
    assert_nearest(found, cdist(queries, X, metric, **options))
    assert len(scans) == 1 if kind in ("gaussian", "offset") else scans


def test_a_singular_map_is_left_to_scipy(scans):
    X, queries = draw()
    options = {"VI": np.diag(np.arange(16.0))}
    found = fitted(X, metric="mahalanobis", metric_params=options).kneighbors(queries)
    assert_nearest(found, cdist(queries, X, "mahalanobis", **options))
    assert not scans


@pytest.mark.parametrize(
    "metric", ["dice", "jaccard", "rogerstanimoto", "russellrao", "sokalsneath", "yule"]
)
@pytest.mark.parametrize("options", [{}, {"w": np.arange(70.0)}])
def test_boolean_metrics_count_any_nonzero_value_as_true(metric, options):
    X, queries = draw("small integers", 50, 70)
    X[:2] = [[0], [0.5]]
    if metric not in ("dice", "sokalsneath"):  # for which it is NaN
        queries[-1] = 0
    found = fitted(X, 50, metric=metric, metric_params=options).kneighbors(queries)
    assert_nearest(found, cdist(queries != 0, X != 0, metric, **options))


@pytest.mark.parametrize(
    "metric", [lambda a, b: jnp.sqrt(a[0] - b[0]), lambda a, b: float(a[0]) * np.nan]
)
def test_a_metric_that_gives_nan_is_refused(metric):
    X, queries = draw(n_rows=50, n_features=3)
    with pytest.raises(ValueError, match="NaN"):
        fitted(X, metric=metric).kneighbors(queries)
