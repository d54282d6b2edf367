"""Wide sparse rows: the work and the model follow the columns in use."""

import gzip
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from jaxclf import load, save
from tests.basis import oracles
from tests.basis.problems import classifier

CLASSES = [0, 1, 2]


def texts(width, seed=0, first_word=0):
    """Rows of three words of their class's 20 and two of 900 others, hashed in order."""
    rng = np.random.default_rng(seed)
    y = np.arange(240) % 3
    on_topic = first_word + 3 * rng.integers(20, size=(240, 3)) + y[:, None]
    words = np.c_[on_topic, rng.integers(200, 1100, (240, 2))].ravel()
    places = np.repeat(np.arange(240), 5), words * (width // 1100)
    return sparse.csr_array((np.ones(len(words)), places), shape=(240, width)), y


def test_the_declared_width_costs_no_memory(tmp_path):
    def life(width):
        model = classifier(max_iter=20, tol=0, warm_start=True).fit(*texts(width))
        model.partial_fit(*texts(width, 1, 60)).fit(*texts(width, 2, 120))
        save(model, tmp_path / "model.npz")
        return load(tmp_path / "model.npz").score(*texts(width, 3, 120)), model

    life(11_000)  # compiles
    tracemalloc.start()
    score, model = life(2**40)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6
    assert len(pickle.dumps(model)) < 1e6
    assert score > 0.97
    with pytest.raises(MemoryError, match="params_"):
        _ = model.params_


@pytest.mark.parametrize("standardize", [True, False])
def test_a_stream_learns_new_columns_and_keeps_the_old(standardize):
    model = classifier(standardize=standardize, l2=0.1)
    for first_word in (60, 0):
        for seed in range(25):
            model.partial_fit(*texts(11_000, seed, first_word), classes=CLASSES)
    for first_word in (60, 0):
        assert model.score(*texts(11_000, 99, first_word)) > 0.97


def test_params_answer_for_every_column_and_unused_ones_are_still_checked():
    model = classifier().fit(*texts(11_000))
    queries, truth = texts(11_000, 1)
    assert model.score(queries, truth) > 0.97
    expected = oracles.probabilities(model.params_, queries.toarray())
    for rows in (queries, queries.toarray(), queries[:2]):
        assert_allclose(model.predict_proba(rows), expected[: rows.shape[0]], atol=1e-5)
    with pytest.raises(ValueError, match="NaN"):
        model.predict(sparse.csr_array(([np.nan], ([0], [1])), shape=(1, 11_000)))


def test_an_epoch_of_steps_on_few_columns_counts_the_whole_penalty():
    X, y = texts(11_000)
    options = {"standardize": False, "learning_rate": 1e-30, "tol": 0, "max_iter": 2}
    model = classifier(l2=3.0, batch_size=40, **options).fit(X, y)
    expected = oracles.cost(model.params_, X.toarray(), y, 3.0) / len(y)
    assert_allclose(model.loss_curve_, [expected] * 2, rtol=1e-5)


def test_empty_rows_and_dense_ones_may_join_a_stream():
    X, y = texts(11_000)
    model = classifier().partial_fit(sparse.csr_array(X.shape), y, classes=CLASSES)
    for rows in [X, X.toarray()] + 10 * [X]:
        model.partial_fit(rows, y)
    assert model.score(*texts(11_000, 1)) > 0.95


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_stream_of_format_version_1_answers_as_it_did_and_goes_on():
    # Pickled by jaxclf 0.2.0 after 40 passes over texts(2200), with these answers attached.
    path = Path(__file__).with_name("wide_stream_version1.pickle.gz")
    model = pickle.loads(gzip.decompress(path.read_bytes()))
    queries, truth = texts(2200, 1)
    assert_allclose(model.predict_proba(queries[:10]), model.answers_, atol=1e-12)
    assert model.partial_fit(*texts(2200)).score(queries, truth) > 0.95
    for seed in range(30):
        model.partial_fit(*texts(2200, seed, 60))
    model.set_params(warm_start=True, max_iter=2, tol=0).fit(*texts(2200, 2, 60))
    assert model.score(*texts(2200, 99, 60)) > 0.95
    assert model.score(queries, truth) > 0.9
