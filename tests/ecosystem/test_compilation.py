"""Folds, grids and batch sizes must share compiled code."""

import gc

import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV

from jaxclf import SVC, BasisClassifier, KNeighborsClassifier

SEARCHES = {
    "SVC": (SVC(), {"C": [0.3, 1, 3, 10, 30], "gamma": [1e-4, 3e-4, 1e-3, 3e-3]}),
    "k-NN": (
        KNeighborsClassifier(),
        {"n_neighbors": range(1, 11), "weights": ["uniform", "distance"]},
    ),
    "basis": (
        BasisClassifier(n_hidden=16, solver="adam", max_iter=3, tol=0, random_state=0),
        {"l2": [0, 0.01, 0.1, 1], "learning_rate": [1e-3, 2e-3, 3e-3, 1e-2, 3e-2]},
    ),
}


@pytest.mark.parametrize("name", SEARCHES)
def test_a_grid_search_of_100_fits_compiles_a_handful_of_programs(name, compiled):
    X, y = load_digits(n_class=3, return_X_y=True)
    search = GridSearchCV(*SEARCHES[name], cv=5, error_score="raise")
    search.fit(X[:, 3:], y)  # a width that no other test has compiled
    assert len(search.cv_results_["params"]) == 20
    assert len(compiled) <= 12, compiled


def test_a_hundred_batch_sizes_share_programs_and_leave_no_arrays(fitted, compiled):
    queries = np.random.default_rng(0).normal(4, 2, (128, 4))

    def arrays_after(sizes):
        for size in sizes:
            fitted.predict(queries[:size])
            fitted.predict(jax.device_put(queries[:size]))
        gc.collect()
        return len(jax.live_arrays())

    assert arrays_after(range(30, 130, 2)) >= arrays_after(range(29, 129, 2))
    assert len(compiled) <= 12, compiled
