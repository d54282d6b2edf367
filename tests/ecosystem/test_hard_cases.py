"""Faults that established libraries have had, whichever the model."""

import functools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from jaxclf import SVC, SVCCV, BasisClassifier, KNeighborsClassifier, KNeighborsClassifierCV

polars = functools.partial(pytest.importorskip, "polars")

HUGE = 2**60 + np.arange(3)
WORDS = np.array(["ant", "bee", "cat"])
LABELS = {
    "strings": (WORDS, np.asarray),
    "object strings": (WORDS, lambda labels: labels.astype(object)),
    "list": (WORDS, np.ndarray.tolist),
    "pandas strings": (WORDS, pd.Series),
    "pandas categorical": (WORDS, lambda labels: pd.Series(pd.Categorical(labels, WORDS[::-1]))),
    "polars categorical": (WORDS, lambda y: polars().Series(y, dtype=polars().Categorical)),
    "polars integers": (HUGE, lambda labels: polars().Series(labels)),
    "nullable integers": (HUGE, lambda labels: pd.Series(labels, dtype="Int64")),
    "small nullable integers": (np.int8([-1, 2, 7]), lambda labels: pd.array(labels, "Int8")),
    "nullable categorical": (HUGE, lambda y: pd.Series(y, dtype="Int64").astype("category")),
    "nullable booleans": (np.array([False, True]), lambda y: pd.Series(y, dtype="boolean")),
    "StringDType": (WORDS, lambda labels: labels.astype("T")),
    "digits as text": (np.array(["1", "10", "2"]), np.asarray),
    "big-endian": (np.array([1, 2, 300]), lambda labels: labels.astype(">i8")),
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
    assert estimator.classes_.dtype.kind in (classes.dtype.kind, "O")
    assert estimator.score(X, convert(classes[codes])) == expected.score(X, codes)


def test_label_columns_keep_their_large_integers(blobs):
    X, codes = blobs
    y = pd.DataFrame({"a": HUGE[codes], "b": codes == 0}).convert_dtypes()
    estimator = KNeighborsClassifier().fit(X, y)
    assert [classes.tolist() for classes in estimator.classes_] == [HUGE.tolist(), [0, 1]]
    for mixed in y.assign(b=1.0 * codes), [(-1, 2**63, 2**63 + 1)[code] for code in codes]:
        with pytest.raises(ValueError, match="exactly"):
            estimator.fit(X, mixed)


@pytest.mark.parametrize(
    "y",
    [
        *(pd.array([0, 1, None], "Int64").astype(to) for to in ("Int64", "boolean", "string")),
        ["a", "b", None],
        np.ma.masked_equal([0, 1, 2], 2),
    ],
)
def test_a_missing_label_is_named(y):
    with pytest.raises(ValueError, match="y contains NaN"):
        SVC().fit(np.eye(3), y)


def test_streamed_classes_may_be_of_any_type(blobs):
    X, codes = blobs
    for y in pd.Series(HUGE[codes], dtype="Int64"), WORDS[codes].astype("T"):
        estimator = BasisClassifier(4).partial_fit(X, y, classes=y[:3]).partial_fit(X, y, y[:3])
        assert estimator.classes_.tolist() == y[:3].tolist()


def test_big_endian_labels_answer_queries_of_another_library(make, fitted, blobs):
    X, y = blobs
    assert_array_equal(make().fit(X, y.astype(">i4")).predict(jnp.asarray(X)), fitted.predict(X))


def test_class_weights_are_found_by_their_labels(blobs):
    X, y = blobs[0], np.array(["1", "10", "2"])[blobs[1]]
    for weights in {"1": 1, "2": 2, "10": 3}, {2: 2, 10: 3}, {"1": 1, "2": 2, "10": 3, "11": 4}:
        assert SVC(class_weight=weights).fit(X, y).class_weight_.tolist() == [1, 3, 2]
    with pytest.raises(ValueError, match=r"\['10', '2'\], are not in class_weight"):
        SVC(class_weight={"1": 2, "02": 3}).fit(X, y)


@pytest.mark.parametrize(
    ("cls", "numbers"),
    [
        (SVC, {"cache_size": np.int16(200), "max_iter": np.int16(32767), "degree": np.int8(3)}),
        (SVC, {"cache_size": np.float16(200), "C": np.uint8(200), "max_time": np.int8(100)}),
        (SVCCV, {"cache_size": np.uint8(200), "cv": np.int8(2)}),
        (KNeighborsClassifier, {"n_neighbors": np.int8(127), "p": np.uint8(2)}),
        (KNeighborsClassifierCV, {"max_neighbors": np.int8(127)}),
        (BasisClassifier, {"n_hidden": np.int8(100), "random_state": np.uint8(255)}),
    ],
)
def test_narrow_numpy_numbers_act_as_pythons(blobs, scores, cls, numbers):
    X, y = np.r_[blobs[0], blobs[0] + 0.3, blobs[0] - 0.4], np.tile(blobs[1], 3)
    estimator = cls(**numbers).fit(X, y)
    expected = cls(**{name: value.item() for name, value in numbers.items()}).fit(X, y)
    assert_array_equal(scores(estimator, X), scores(expected, X))
    assert all(estimator.get_params()[name] is value for name, value in numbers.items())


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
