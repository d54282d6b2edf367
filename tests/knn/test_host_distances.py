"""Sparse rows, precomputed distances, and metrics written in Python."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

from jaxclf._tuning import knn as tuning
from tests.knn import oracles
from tests.knn.oracles import assert_nearest
from tests.knn.problems import draw, fitted


def documents():
    rng = np.random.default_rng(0)
    points = rng.random((82, 2000)) * (rng.random((82, 2000)) < 0.02)
    points[3], points[50] = 0, points[9]
    return points[:50], points[50:]


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.setattr(tuning, "DENSE_VALUES", 0)
    monkeypatch.setattr(tuning, "DENSE_GROWTH", 0)


@pytest.mark.parametrize("metric", [*oracles.POWERS, "sqeuclidean", "cosine", "minkowski"])
@pytest.mark.parametrize("container", [sparse.csr_array, np.asarray])
def test_wide_sparse_rows(never_dense, metric, container):
    X, queries = documents()
    found = fitted(sparse.csr_matrix(X), metric=metric, p=3).kneighbors(container(queries))
    assert_nearest(found, oracles.distances(X, queries, metric, 3), atol=1e-15)
    assert found[0][0, 0] == 0


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (0, 1e200), (0, 1e-200)])
def test_wide_sparse_rows_that_cancel_or_overflow(never_dense, offset, scale):
    X, queries = documents()
    X[:, 0] = queries[:, 0] = offset
    found = fitted(sparse.csr_array(X * scale)).kneighbors(sparse.csr_array(queries * scale))
    assert_nearest(found, oracles.distances(X, queries) * scale)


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


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        (lambda a, b, w: jnp.abs(w * (a - b)).sum(), {}),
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


def test_boolean_metrics_count_any_nonzero_value_as_true():
    X, queries = draw("small integers", 50)
    a, b = X != 0, queries[:, None] != 0
    matrix = (a ^ b).sum(axis=2) / (a.sum(axis=1) + b.sum(axis=2))
    assert_nearest(fitted(X, metric="dice").kneighbors(queries), matrix)


@pytest.mark.parametrize(
    "metric", [lambda a, b: jnp.sqrt(a[0] - b[0]), lambda a, b: float(a[0]) * np.nan]
)
def test_a_metric_that_gives_nan_is_refused(metric):
    X, queries = draw(n_rows=50, n_features=3)
    with pytest.raises(ValueError, match="NaN"):
        fitted(X, metric=metric).kneighbors(queries)
