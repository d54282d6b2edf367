import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.ensemble import BaggingClassifier
from sklearn.impute import SimpleImputer
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def test_pipeline_equals_scaling_by_hand(make, blobs, scores):
    X, y = blobs
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), make()).fit(X, y)
    scaled = StandardScaler().fit_transform(X)
    assert_allclose(scores(pipeline, X), scores(make().fit(scaled, y), scaled), atol=1e-5)


def test_grid_search_gives_the_same_scores_in_worker_processes(make, blobs):
    # One task, since every process that gets one traces the model anew.
    grid = {"class_weight": [{0: 2, 1: 1, 2: 1}]}
    options = {"cv": [(np.arange(30), np.arange(30, 60))], "error_score": "raise"}
    estimator = make(device=jax.devices()[0])
    serial, parallel = (
        GridSearchCV(estimator, grid, n_jobs=n_jobs, **options).fit(*blobs) for n_jobs in (1, 2)
    )
    assert_array_equal(*(search.cv_results_["mean_test_score"] for search in (serial, parallel)))
    assert serial.best_score_ > 0.85


def test_calibration(make, blobs):
    X, y = blobs
    probabilities = CalibratedClassifierCV(make(), cv=2).fit(X, y).predict_proba(X)
    assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-6)
    assert probabilities[np.arange(len(y)), y].mean() > 0.7


def test_bagging(make, blobs):
    assert BaggingClassifier(make(), 3, random_state=0).fit(*blobs).score(*blobs) > 0.9


def test_permutation_importance_finds_the_noise_column(fitted, blobs):
    X, y = (np.array(part) for part in blobs)
    importance = permutation_importance(fitted, X, y, n_repeats=3, random_state=0)
    assert importance.importances_mean.argmin() == 3


def test_clone_is_unfitted_and_fits_the_same_model(fitted, blobs, scores):
    twin = clone(fitted)
    assert not hasattr(twin, "classes_")
    assert_array_equal(scores(twin.fit(*blobs), blobs[0]), scores(fitted, blobs[0]))


@pytest.mark.parametrize("device", [None, "cpu", jax.devices()[0], jax.devices()[:1]], ids=str)
def test_pickle(make, blobs, scores, device):
    estimator = make(device=device).fit(*blobs)
    before = scores(estimator, blobs[0])
    restored = pickle.loads(pickle.dumps(estimator))
    assert restored.device == device
    assert_array_equal(scores(restored, blobs[0]), before)


@pytest.mark.parametrize(
    ("table", "separator", "target", "ignored", "accuracy"),
    [
        ("titanic", ",", "Survived", ["PassengerId", "Name", "Ticket", "Cabin"], 0.74),
        ("penguins", ",", "species", [], 0.95),
        ("winequality-red", ";", "quality", [], 0.52),
    ],
)
def test_real_tables(make, data_folder, table, separator, target, ignored, accuracy):
    X = pd.read_csv(data_folder / "tables" / f"{table}.csv", sep=separator).drop(columns=ignored)
    y = X.pop(target)
    X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    words = OneHotEncoder(handle_unknown="ignore")
    columns = ColumnTransformer(
        [("numbers", numbers, make_column_selector(dtype_include="number"))], remainder=words
    )
    assert make_pipeline(columns, make()).fit(X_train, y_train).score(X_test, y_test) > accuracy
