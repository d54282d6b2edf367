import functools

import numpy as np
import pytest

import jaxclf

# Defaults, but for a seed and small grids: these tests are about what surrounds the models.
QUICK = {
    "SVC": {},
    "SVCCV": {"Cs": [1.0, 10.0], "gammas": [0.1], "cv": 2},
    "KNeighborsClassifier": {},
    "KNeighborsClassifierCV": {"max_neighbors": 5},
    "BasisClassifier": {"random_state": 0},
}


@pytest.fixture(params=QUICK, scope="session")
def make(request):
    """Builds each of the five estimators in turn."""
    return functools.partial(getattr(jaxclf, request.param), **QUICK[request.param])


@pytest.fixture(scope="session")
def blobs():
    """Three overlapping classes. Values are small integers, which every real dtype holds."""
    rng = np.random.default_rng(0)
    y = np.arange(60) % 3
    X = np.clip(np.round(3 + 3 * np.eye(3, 4)[y] + rng.standard_normal((60, 4))), 0, None)
    X.flags.writeable = y.flags.writeable = False
    return X, y


@pytest.fixture(scope="session")
def fitted(make, blobs):
    return make().fit(*blobs)


@pytest.fixture(scope="session")
def scores():
    """An estimator's most detailed answer: its probabilities or its decision values."""

    def of(estimator, X):
        has_probabilities = hasattr(estimator, "predict_proba")
        return estimator.predict_proba(X) if has_probabilities else estimator.decision_function(X)

    return of
