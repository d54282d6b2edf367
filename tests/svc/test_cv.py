import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import GridSearchCV, GroupKFold, ShuffleSplit

from jaxclf import SVCCV
from tests.svc.oracles import assert_converged, gram, overlapping


@pytest.mark.parametrize(
    ("n_classes", "search", "shared", "given"),
    [
        (3, {"cv": 3}, {"class_weight": {0: 2.1}}, {}),
        (2, {"cv": ShuffleSplit(2, random_state=0), "scoring": "neg_mean_absolute_error"}, {}, {}),
        (2, {"cv": GroupKFold(4), "scoring": "roc_auc"}, {}, {"groups": np.arange(60) // 5}),
        (2, {"cv": 3}, {}, {"sample_weight": np.linspace(0.1, 3, 60)}),
        (2, {"cv": 3}, {"kernel": "precomputed"}, {}),
    ],
)
def test_results_are_a_grid_searchs(n_classes, search, shared, given):
    X, y = overlapping(60, 2, n_classes)
    X = gram(X, X) if shared.get("kernel") else X
    Cs, gammas = [10, 0.1, 1], [2.0, 0.1] + ["scale"] * ("sample_weight" not in given)
    ours = SVCCV(Cs, gammas, tol=1e-7, **search, **shared).fit(X, y, **given)
    theirs = GridSearchCV(svm.SVC(tol=1e-7, **shared), {"C": Cs, "gamma": gammas}, **search)
    theirs.fit(X, y, **given)
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    for name in "split0_test_score", "mean_test_score", "std_test_score", "rank_test_score":
        assert_allclose(ours.cv_results_[name], theirs.cv_results_[name], atol=1e-12)
    assert ours.best_params_ == theirs.best_params_
    assert_array_equal(ours.predict(X), theirs.predict(X))


@pytest.mark.parametrize("copies", [1, 2])
def test_every_fit_along_C_converges_in_float64(copies):
    X, y = (np.concatenate(copies * [part]) for part in overlapping(60 // copies, 2, 3))
    splits = [(np.flatnonzero(np.arange(60) % 4 != f), np.arange(f, 60, 4)) for f in (0, 1)]
    seen = []

    def score(model, queries, _):
        seen.append((model, np.arange(60) % 4 != (queries[0] != X[0]).any()))
        return 0.0

    SVCCV([0.01, 1, 0.1, 1, 100], [0.3, 2.0], cv=splits, scoring=score).fit(X, y)
    assert len({(model.C, model.gamma) for model, _ in seen}) == 8
    for model, trained_on in seen:
        assert_converged(model, gram(X, X, gamma=model.gamma), y, trained_on)


def test_a_setting_that_cannot_be_fitted_loses():
    with pytest.warns(FitFailedWarning, match="cannot be separated"):
        model = SVCCV([np.inf, 1], kernel="linear", cv=2).fit(*overlapping(60))
    assert model.best_params_["C"] == 1


@pytest.mark.parametrize("params", [{"Cs": []}, {"Cs": [1, -1]}, {"gammas": ["wide"]}])
def test_a_bad_grid_is_named(params):
    with pytest.raises(ValueError, match=r"Cs|'C'|'gamma'"):
        SVCCV(**params).fit(*overlapping(60))


def test_a_scorer_that_takes_no_weights():
    X, y = overlapping(60)
    search = SVCCV([1], [1], cv=2, scoring=lambda model, X, y: model.score(X, y))
    with pytest.warns(UserWarning, match="not weighted"):
        weighted = search.fit(X, y, np.ones(60)).best_score_
    assert weighted == search.fit(X, y).best_score_


@pytest.mark.parametrize(("cv", "message"), [([], "no splits"), ([([0, 2], [1])], "fold 0")])
def test_bad_splits_are_named(cv, message):
    with pytest.raises(ValueError, match=message):
        SVCCV(cv=cv).fit(*overlapping(60))


@pytest.mark.parametrize("gammas", [[1], [1, 2]])
def test_the_bar_is_drawn_before_the_search_ends(gammas, capsys):
    SVCCV([1, 10], gammas, cv=2, verbose=True).fit(*overlapping(60))
    first, *_, last = capsys.readouterr().err.split("\r")[1:]
    assert "100%" not in first
    assert "100%" in last
