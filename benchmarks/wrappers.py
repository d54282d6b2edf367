"""Jobs that run another contestant many times."""

from typing import Any, Self

import numpy as np
from sklearn.model_selection import GridSearchCV

from benchmarks.contestants import Contestant


def grid_search(
    inner: Contestant, max_neighbors: int = 0, Cs: Any = (), gammas: Any = (), cv: int = 5
) -> GridSearchCV:
    """What a scikit-learn user runs in place of ``KNeighborsClassifierCV`` or ``SVCCV``."""
    neighbors = {"n_neighbors": range(1, max_neighbors + 1)}
    grid = neighbors if max_neighbors else {"C": Cs, "gamma": gammas}
    return GridSearchCV(inner.make({}), grid, cv=cv, n_jobs=-1)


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
