import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jaxclf import _tuning
from jaxclf._devices import working_on
from jaxclf.basis._prediction import Predictor
from jaxclf.basis._scaling import Scaling, fold
from tests.basis import oracles
from tests.basis.problems import classifier, clusters, quadrants, random_problem

# Enough rows for the float32 path, in whole batches.
MANY = 2**16


@pytest.fixture(scope="module", params=[quadrants, clusters])
def fitted(request):
    X, y = request.param()
    return classifier().fit(X + 1e8, y), X + 1e8


@pytest.mark.parametrize(("n_rows", "atol"), [(240, 1e-6), (MANY, 1e-4)])
def test_answers_match_the_formula_despite_an_offset(fitted, n_rows, atol):
    model, X = fitted
    X = np.resize(X, (n_rows, 2))
    expected = oracles.probabilities(model.params_, X)
    assert_array_equal(model.predict(X), expected.argmax(axis=1))
    assert_allclose(model.predict_proba(X), expected, atol=atol)
    assert_allclose(model.predict_log_proba(X), np.log(expected), atol=atol)
    assert_allclose(model.decision_function(X), oracles.decisions(model.params_, X), atol=atol)
    assert_allclose(model.transform(X), oracles.features(model.params_, X), atol=atol)


@pytest.mark.parametrize("problem", [quadrants, clusters])
def test_rows_a_hair_from_the_boundary_get_float64s_label(problem):
    X, y = problem()
    model = classifier().fit(X, y)
    inside, outside = X[y == 0][:80], X[y == 1][:80]
    for _ in range(36):
        middle = (inside + outside) / 2
        is_first = oracles.probabilities(model.params_, middle).argmax(axis=1)[:, None] == 0
        inside, outside = np.where(is_first, middle, inside), np.where(is_first, outside, middle)
    queries = np.concatenate([inside, outside, np.resize(X, (MANY - 160, 2))])
    expected = oracles.probabilities(model.params_, queries).argmax(axis=1)
    assert_array_equal(model.predict(queries), expected)
    assert [model.predict(queries[[i]])[0] for i in range(160)] == list(expected[:160])


def test_queries_beyond_float32_are_answered_and_nan_is_refused(fitted):
    model, X = fitted
    X = np.resize(X, (MANY, 2))
    X[5] = 1e300, -1e60
    assert_allclose(model.predict_proba(X)[5:6], oracles.probabilities(model.params_, X[5:6]))
    for value, cause in [(np.nan, "NaN"), (np.inf, "infinity")]:
        X[5, 1] = value
        for queries in (X, X[:9], sparse.csr_array(X[:9])):
            with pytest.raises(ValueError, match=cause):
                model.predict(queries)


@pytest.mark.parametrize("scale", [1e-37, 1e37])
def test_columns_at_the_ends_of_float32_lose_nothing(scale):
    X, y = quadrants()
    model = classifier().fit(scale * X, y)
    queries = np.resize(scale * X, (MANY, 2))
    expected = oracles.decisions(model.params_, queries)
    assert_allclose(model.decision_function(queries), expected, atol=1e-4)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
def test_device_rows_and_gpu_sizes_give_the_same_answers(platform, place, monkeypatch):
    monkeypatch.setattr(_tuning, "platform", lambda: platform)
    params, X, _, _ = random_problem(0, 3, (8192, 100, 100), scale=0.1)
    scaling = Scaling(np.full(100, 2e4), np.ones(100))
    params, X = fold(params, scaling), np.float32(X + 2e4)
    X[3] = 1e30
    with working_on(None):
        answers = Predictor(params, scaling).answer("decisions", place(X))
    assert answers.dtype == np.float32
    assert_allclose(answers, oracles.decisions(params, X), atol=1e-5)
