"""Jobs that run another contestant many times."""

from typing import Any, Self

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import RFE
from sklearn.model_selection import GridSearchCV
from sklearn.utils import gen_batches

from benchmarks.contestants import Contestant

STREAM_ROWS = 1000


def grid_search(
    inner: Contestant, max_neighbors: int = 0, Cs: Any = (), gammas: Any = (), cv: int = 5
) -> GridSearchCV:
    """What a scikit-learn user runs in place of ``KNeighborsClassifierCV`` or ``SVCCV``."""
    neighbors = {"n_neighbors": range(1, max_neighbors + 1)}
    grid = neighbors if max_neighbors else {"C": Cs, "gamma": gammas}
    return GridSearchCV(inner.make({}), grid, cv=cv, n_jobs=-1)


def calibrated(inner: Contestant) -> CalibratedClassifierCV:
    return CalibratedClassifierCV(inner.make({}), ensemble=False)


def elimination(inner: Contestant, **parameters: Any) -> RFE:
    """Every step has another number of features."""
    return RFE(inner.make(parameters), n_features_to_select=10)


class Stream:
    """``partial_fit`` on a few rows at a time, for ``max_iter`` passes."""

    def __init__(self, inner: Contestant, **parameters: Any):
        self.model = inner.make(parameters)

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        classes = np.unique(y)
        for rows in self.model.max_iter * list(gen_batches(len(y), STREAM_ROWS)):
            self.model.partial_fit(X[rows], y[rows], classes=classes)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.model.predict(X)


class Loop:
    """One model for each problem in a stack."""

    def __init__(self, inner: Contestant, **parameters: Any):
        self.make = lambda: inner.make(parameters)

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        self.models = [self.make().fit(*problem) for problem in zip(X, y, strict=True)]
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return np.stack([model.predict(rows) for model, rows in zip(self.models, X, strict=True)])


class Seeds:
    """One model for each seed, so that the accuracy is their mean."""

    def __init__(self, inner: Contestant, seeds: int):
        self.models = [inner.make({"random_state": seed}) for seed in range(seeds)]

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        for model in self.models:
            model.fit(X, y)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return np.stack([model.predict(X) for model in self.models])
