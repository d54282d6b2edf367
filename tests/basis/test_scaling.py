import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jaxclf.basis._data import weighted_rows
from jaxclf.basis._scaling import measure
from tests.basis import oracles
from tests.basis.problems import classifier, quadrants


def scaling_of(X, weights=None):
    weights = np.ones(X.shape[0]) if weights is None else weights
    return measure(weighted_rows(X, np.zeros(X.shape[0], int), weights))


def test_ordinary_columns_get_their_weighted_mean_and_deviation():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(3, [1, 50], (500, 2)), rng.exponential(size=500)
    mean = np.average(X, axis=0, weights=weights)
    centre, factor = scaling_of(X, weights)
    assert_allclose(centre, mean)
    assert_allclose(factor**-2, np.average((X - mean) ** 2, axis=0, weights=weights))


def test_rare_and_constant_columns_do_not_blow_up():
    X = np.full((10_000, 4), 0.3)
    X[-1, 0] = 1e5  # beyond the sample
    X[[7, -2], 1] = 0.31, 900
    X[::2, 2] = 0.1 + 0.2
    centre, factor = scaling_of(X)
    largest = np.abs((X - centre) * factor).max(axis=0)
    assert ((largest[:2] > 1) & (largest[:2] < 3)).all()
    assert_array_equal(factor[2:], 0)


@pytest.mark.parametrize("constant", [0, 0.3])
def test_rare_sparse_columns_are_scaled_like_dense_ones(constant):
    rng = np.random.default_rng(0)
    X = rng.normal(3, 1, (5000, 40)) * (rng.random((5000, 40)) < 0.002)
    X[:, 0] = constant
    X[:, 1] += constant
    weights = rng.exponential(size=5000) * (rng.random(5000) < 0.9)
    assert_allclose(scaling_of(sparse.csr_array(X), weights), scaling_of(X, weights), rtol=1e-9)


@pytest.mark.parametrize(
    ("scale", "offset"), [([1e6, 1e-3], 0), ([1e200, 1e-200], 0), (1, [1e8, -1e9])]
)
def test_units_and_offsets_do_not_matter(scale, offset):
    (X, y), (queries, _) = quadrants(), quadrants(seed=1)
    expected = classifier().fit(X, y).decision_function(queries)
    model = classifier().fit(X * scale + offset, y)
    moved = queries * scale + offset
    assert_allclose(model.decision_function(moved), expected, atol=2e-3)
    assert_allclose(oracles.decisions(model.params_, moved), expected, atol=2e-3)


@pytest.mark.parametrize(("every", "value"), [(240, 1e6), (20, -999)])
def test_outliers_do_not_flatten_their_column(every, value):
    X, y = quadrants()
    X[::every, 0] = value
    assert_allclose(1 / scaling_of(X).factor[0], np.std(X[X[:, 0] != value, 0]), rtol=0.05)
    assert classifier().fit(X, y).score(*quadrants(seed=1)) > 0.93


def test_a_stream_outgrows_the_scale_of_its_first_rows():
    X, y = quadrants()
    model = classifier().partial_fit([[0, 0], [1e-6, 1e-6]], [0, 1], classes=[0, 1])
    parts = np.array_split(np.arange(len(y)), 4)
    for part in parts * 75:
        model.partial_fit(X[part], y[part])
    assert model.score(*quadrants(seed=1)) > 0.9
    before = model.decision_function(X)
    model.set_params(learning_rate=1e-30).partial_fit(1e3 * X[parts[0]], y[parts[0]])
    assert_allclose(model.decision_function(X), before, atol=1e-4)


def test_values_that_float32_cannot_hold_are_named():
    X, y = quadrants()
    far = X.copy()
    far[0] = 1e60
    for call in (
        lambda: classifier().fit(far, y),
        lambda: classifier().fit(X, y, X_val=far, y_val=y),
        lambda: classifier(standardize=False).fit(1e50 * X, y),
    ):
        with pytest.raises(ValueError, match="too large for float32"):
            call()


def test_float32_columns_too_small_to_invert_are_scaled():
    X, y = quadrants()
    tiny = np.float32(1e-40 * X)
    assert classifier().fit(tiny, y).score(np.float64(tiny), y) > 0.93


def test_a_column_that_never_varied_is_ignored():
    X, y = quadrants()
    X[:, 1] = 7
    assert_array_equal(classifier().fit(X, y).params_.V[:, 1], 0)


def test_small_integers_do_not_wrap_and_the_rows_are_left_alone():
    X, y = quadrants()
    pixels = np.uint8(127 * X + 128)
    as_floats = pixels.astype(np.float32)
    expected = classifier().fit(as_floats, y).params_.V
    assert_array_equal(classifier().fit(pixels, y).params_.V, expected)
    assert_array_equal(as_floats, pixels)
