"""Faults that established libraries have had, whichever the model."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

WORDS = np.array(["ant", "bee", "cat"])
LABELS = {
    "strings": (WORDS, np.asarray),
    "object strings": (WORDS, lambda labels: labels.astype(object)),
    "list": (WORDS, np.ndarray.tolist),
    "pandas strings": (WORDS, pd.Series),
    "pandas categorical": (WORDS, lambda labels: pd.Series(pd.Categorical(labels, WORDS[::-1]))),
    "polars categorical": (WORDS, lambda labels: pl.Series(labels, dtype=pl.Categorical)),
    "gaps": (np.array([-7, 3, 2**40]), np.asarray),
    "floats": (np.array([-1.0, 0.0, 5.0]), np.asarray),
    "booleans": (np.array([False, True]), np.asarray),
}
OPTIONS = {
    "plain": lambda classes: {},
    "balanced": lambda classes: {"class_weight": "balanced"},
    "weighted": lambda classes: {"class_weight": {classes[0].item(): 3.0}},
}
# Options under which other libraries have mixed up labels and their codes.
OWN_OPTIONS = {"break_ties": True, "early_stopping": True, "tie_break": "nearest"}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("kind", LABELS)
def test_any_labels_give_the_model_of_their_codes(make, blobs, scores, kind, option):
    classes, convert = LABELS[kind]
    X, codes = blobs[0], np.minimum(blobs[1], len(classes) - 1)
    own = {name: OWN_OPTIONS[name] for name in make().get_params() if name in OWN_OPTIONS}
    own = {} if option == "plain" else own
    expected = make(**OPTIONS[option](np.arange(3)), **own).fit(X, codes)
    estimator = make(**OPTIONS[option](classes), **own).fit(X, convert(classes[codes]))
    assert_array_equal(estimator.classes_, classes)
    assert_array_equal(estimator.predict(X), classes[expected.predict(X)])
    assert_array_equal(scores(estimator, X), scores(expected, X))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_changing_the_data_after_fit_does_not_change_the_model(make, blobs, scores, dtype):
    queries = blobs[0].astype(dtype)
    X, y = queries.copy(), blobs[1].copy()
    estimator = make().fit(X, y)
    X[:], y[:] = 0, 0
    assert_array_equal(scores(estimator, queries), scores(make().fit(queries, blobs[1]), queries))


def test_a_row_alone_gets_its_answer_in_a_batch(fitted, scores):
    queries = np.random.default_rng(1).normal(4, 2, (100, 4))
    alone = queries[:, None]
    assert_array_equal([fitted.predict(row)[0] for row in alone], fitted.predict(queries))
    assert_allclose([scores(fitted, row)[0] for row in alone], scores(fitted, queries), atol=1e-5)


class Interrupting:
    """Labels whose reading is cut short by Ctrl-C."""

    def __array__(self, *args, **kwargs):
        raise KeyboardInterrupt


BAD_FITS = {
    "NaN": lambda X, y: (X * np.nan, y),
    "infinity": lambda X, y: (X + np.inf, y),
    "0 sample": lambda X, y: (X[:0], y[:0]),
    "inconsistent numbers of samples": lambda X, y: (X, y[1:]),
    "Unknown label type": lambda X, y: (X, y + 0.5),
}


@pytest.mark.parametrize("cause", BAD_FITS)
def test_a_refused_fit_names_the_cause_and_leaves_nothing_fitted(make, blobs, cause):
    estimator = make()
    with pytest.raises(ValueError, match=cause):
        estimator.fit(*BAD_FITS[cause](*blobs))
    with pytest.raises(NotFittedError):
        check_is_fitted(estimator)


def test_an_interrupted_fit_leaves_the_earlier_model(make, fitted, blobs, scores):
    X, y = blobs
    estimator = make().fit(X, y)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(pd.DataFrame(X[:, :2], columns=["a", "b"]), Interrupting())
    assert not hasattr(estimator, "feature_names_in_")
    assert_array_equal(scores(estimator, X), scores(fitted, X))
