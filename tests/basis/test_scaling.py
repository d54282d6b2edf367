import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import StandardScaler

from jaxclf import BasisClassifier
from jaxclf.basis._driver import scaling
from jaxclf.basis._driver.data import weighted_rows
from tests.basis import oracles
from tests.basis.problems import classifier, quadrants

ROWS, COLUMNS, BATCH = 2000, 8, 100
# Two fits of one model from different starts differ by nearly this much in balanced accuracy.
MATERIAL = 0.03

# Each turns a standard normal column into one that people have.
FLAWS = {
    "none": lambda x, rng: x,
    "missing codes": lambda x, rng: np.where(rng.random(len(x)) < 0.05, -999, x),
    "a few glitches": lambda x, rng: np.where(rng.random(len(x)) < 0.001, 1e7, x),
    "heavy tail": lambda x, rng: np.exp(rng.choice([2, 5]) * x),
    "two heavy tails": lambda x, rng: x / np.abs(rng.normal(size=len(x))),
    "offset": lambda x, rng: 1.7e9 + x,
    "nearly constant": lambda x, rng: 1 + 1e-9 * x,
    "mostly zero": lambda x, rng: np.where(x > 2, x, 0),
    "clock": lambda x, rng: 1.7e9 + 60 * np.arange(len(x)) + x,
    "widening": lambda x, rng: x * np.geomspace(1e-3, 1e3, len(x)),
}


@st.composite
def tables(draw):
    """Rows to train on and later rows to score, whose first two columns decide the label."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    X = rng.normal(size=(2 * ROWS, COLUMNS))
    signal = draw(st.sampled_from(["rare", "line", "quadrants"]))
    y = X[:, 0] * X[:, 1] > 0 if signal == "quadrants" else X[:, 0] + X[:, 1] > 0
    flaws = st.sampled_from(list(FLAWS.values()))
    deciding, others = draw(flaws), draw(st.lists(flaws, min_size=1, max_size=2))
    for column in range(COLUMNS):
        X[:, column] = (others[column % len(others)] if column else deciding)(X[:, column], rng)
    if signal == "rare":
        y = np.arange(len(X)) % draw(st.sampled_from([250, 50])) == 7
        level, jitter = draw(st.sampled_from([(0, 0), (1, 1e-16), (1, 1e-9)]))
        X[:, 0] = level + jitter * rng.normal(size=len(X)) + y * rng.uniform(0.5, 1, len(X))
    return X[:ROWS], y[:ROWS], X[ROWS:], y[ROWS:]


def widened(X):
    return sparse.hstack([sparse.csr_array(X), sparse.csr_array((X.shape[0], 5000))], format="csr")


def assert_no_worse(model, plain, scaler, queries, truth):
    ours = balanced_accuracy_score(truth, model.predict(queries))
    theirs = balanced_accuracy_score(truth, plain.predict(scaler.transform(queries)))
    assert ours > theirs - MATERIAL


# The plain model may well fail on these tables.
unruly = pytest.mark.filterwarnings("ignore:Training diverged.*Set standardize")


@unruly
@pytest.mark.parametrize("is_sparse", [False, True])
@given(table=tables())
def test_a_fit_is_no_worse_than_behind_a_standard_scaler(is_sparse, table):
    X, y, queries, truth = table
    if is_sparse:
        X, queries = widened(X), widened(queries)
    scaler, options = StandardScaler(with_mean=not is_sparse), {"max_iter": 30, "tol": 0}
    plain = classifier(standardize=False, **options).fit(scaler.fit_transform(X), y)
    assert_no_worse(classifier(**options).fit(X, y), plain, scaler, queries, truth)


@unruly
@pytest.mark.parametrize("is_sparse", [False, True])
@settings(max_examples=8)
@given(table=tables(), sorted_by=st.sampled_from([None, 0, 2]))
def test_a_stream_is_no_worse_than_behind_a_running_scaler(is_sparse, table, sorted_by):
    X, y, queries, truth = table
    order = np.arange(ROWS) if sorted_by is None else np.argsort(X[:, sorted_by], kind="stable")
    if is_sparse:
        X, queries = widened(X), widened(queries)
    model, plain = classifier(), classifier(standardize=False)
    scaler = StandardScaler(with_mean=not is_sparse)
    for rows in 3 * np.split(order, ROWS // BATCH):
        model.partial_fit(X[rows], y[rows], classes=[False, True])
        scaled = scaler.partial_fit(X[rows]).transform(X[rows])
        plain.partial_fit(scaled, y[rows], classes=[False, True])
    assert_no_worse(model, plain, scaler, queries, truth)


@pytest.mark.parametrize("flaw", ["missing codes", "heavy tail"])
def test_outliers_in_irrelevant_columns_do_no_harm(flaw):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2 * ROWS, COLUMNS))
    X[:, 2:] = np.transpose([FLAWS[flaw](column, rng) for column in X.T[2:]])
    y = X[:, 0] + X[:, 1] > 0
    assert classifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.98


def test_a_column_that_is_constant_but_for_rounding_and_a_rare_signal_is_heard():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(ROWS, COLUMNS)), rng.random(ROWS) < 0.02
    X[:, 0] = np.where(y, rng.uniform(0.2, 0.8, ROWS), rng.dirichlet(np.ones(6), ROWS).sum(axis=1))
    assert_array_equal(classifier().fit(X, y).predict(X), y)


def test_a_rare_indicator_is_heard_in_a_long_table():
    X = np.random.default_rng(0).normal(size=(20_000, COLUMNS))
    X[:, 0] = y = np.arange(len(X)) % 2000 == 7
    assert_array_equal(BasisClassifier(random_state=0).fit(X, y).predict(X), y)


@unruly
def test_a_sorted_sparse_stream_that_keeps_widening_is_no_worse():
    X = np.random.default_rng(9).normal(size=(2 * ROWS, COLUMNS))
    y = X[:, 0] + X[:, 1] > 0
    X = X * np.geomspace(1e-3, 1e3, len(X))[:, None]
    order, X = np.argsort(X[:ROWS, 0]), widened(X)
    model, plain = classifier(), classifier(standardize=False)
    scaler = StandardScaler(with_mean=False)
    for rows in 2 * np.split(order, ROWS // BATCH):
        model.partial_fit(X[rows], y[rows], classes=[False, True])
        plain.partial_fit(scaler.partial_fit(X[rows]).transform(X[rows]), y[rows], [False, True])
    assert_no_worse(model, plain, scaler, X[ROWS:], y[ROWS:])


@pytest.mark.parametrize(("every", "is_enlarged"), [(2, False), (50, True)])
def test_the_many_words_of_a_text_are_enlarged_only_for_a_rare_class(every, is_enlarged):
    words = sparse.random_array((ROWS, 9000), density=0.001, format="csr", rng=0).ceil()
    data = weighted_rows(words, (np.arange(ROWS) % every == 1).astype(int), np.ones(ROWS))
    factor = scaling.standard(data._replace(stays_sparse=True)).scaling.factor
    assert (factor.max() > 2) == is_enlarged


@unruly
def test_a_keyword_of_eight_rows_is_heard_among_many_words():
    rng = np.random.default_rng(0)
    y = np.r_[np.arange(ROWS) % 250 == 7, np.arange(ROWS) % 4 == 0]
    words = sparse.random_array((2 * ROWS, 500), density=0.016, rng=0)
    keyword = sparse.csr_array((y * rng.uniform(0.5, 1, len(y)))[:, None])
    X = widened(sparse.hstack([keyword, words]))
    scaler, options = StandardScaler(with_mean=False), {"max_iter": 30, "tol": 0}
    plain = classifier(standardize=False, **options).fit(scaler.fit_transform(X[:ROWS]), y[:ROWS])
    model = classifier(**options).fit(X[:ROWS], y[:ROWS])
    assert_no_worse(model, plain, scaler, X[ROWS:], y[ROWS:])


def test_a_stream_with_a_clock_keeps_learning():
    X = np.random.default_rng(0).normal(size=(10_000, COLUMNS))
    X[:, 0], y = 1.7e9 + 60 * np.arange(len(X)), X[:, 1] + X[:, 2] > 0
    model = classifier()
    for rows in np.split(np.arange(9000), 90):
        model.partial_fit(X[rows], y[rows], classes=[False, True])
    assert model.score(X[9000:], y[9000:]) > 0.97


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, widened])
@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_moments_are_weighted_and_the_same_in_parts(convert, unit):
    rng = np.random.default_rng(0)
    X = rng.normal([3, 1e9, 0, 0], [50, 1, 1, 0], (500, 4)) + np.array([0, 0, 0, 0.3])
    X[20:, 2] = 0
    weights = rng.exponential(size=500)
    mean = np.average(X, axis=0, weights=weights)
    deviation = np.sqrt(np.average((X - mean) ** 2, axis=0, weights=weights))
    data = weighted_rows(convert(unit * X), np.zeros(500, int), weights)
    data = data._replace(stays_sparse=convert is widened)
    first, rest = (data._replace(rows=rows) for rows in np.split(data.rows, [300]))
    streamed = scaling.running(scaling.standard(first, is_stream=True), rest, 500, weights.sum())
    if data.stays_sparse:  # only what exceeds two deviations is removed
        mean = np.maximum(mean - 2 * deviation, 0)
    for centre, factor in (scaling.standard(data).scaling, streamed.scaling):
        assert_allclose(centre[:2] / unit, mean[:2], atol=1e-3, rtol=0)
        assert_allclose(1 / factor[:3] / unit, deviation[:3], rtol=1e-5)
        assert not factor[3:].any()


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
def test_outliers_do_not_flatten_a_column_that_matters(every, value):
    X, y = quadrants()
    X[::every, 0] = value
    model = classifier().fit(X, y)
    assert model.score(*quadrants(seed=1)) > 0.93
    assert model.partial_fit(X, y).score(*quadrants(seed=1)) > 0.9
    assert model.set_params(warm_start=True).fit(X, y).score(*quadrants(seed=1)) > 0.93


def test_a_stream_outgrows_the_scale_of_its_first_rows_and_survives_a_glitch():
    X, y = quadrants()
    model = classifier().partial_fit(1e-6 * X, y, classes=[0, 1])
    for part in np.array_split(np.arange(len(y)), 4) * 75:
        model.partial_fit(X[part], y[part])
    assert model.score(*quadrants(seed=1)) > 0.9
    X[0, 0] = 1e9
    assert model.partial_fit(X[:60], y[:60]).score(*quadrants(seed=1)) > 0.9


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_warm_start_outgrows_the_scale_of_its_first_rows(unit):
    X, y = quadrants()
    model = classifier(warm_start=True).fit(unit * X, 1 - y)
    assert model.fit(X, y).score(*quadrants(seed=1)) > 0.93


def test_values_that_float32_cannot_hold_are_scaled_or_named():
    X, y = quadrants()
    far = np.c_[X, X[::-1, 0]]
    far[0, 2] = 1e60
    assert classifier().fit(far, y).score(far, y) > 0.93
    for call in (
        lambda: classifier().fit(X, y, X_val=1e60 * X, y_val=y),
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
