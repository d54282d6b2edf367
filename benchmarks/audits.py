"""Untimed checks of a fitted contestant, the same for all of them."""

import itertools
import resource
import sys
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.utils import gen_batches

from benchmarks.data import Dataset

KERNEL_VALUES_AT_ONCE = 2**21


def peak_megabytes() -> float:
    """The most memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def with_coef_mb(model: Any, data: Dataset) -> float:
    """The whole process's peak, once ``coef_`` has been built if the model has one."""
    getattr(model, "coef_", None)
    return peak_megabytes()


def violation(model: Any, data: Dataset) -> float:
    """The worst violation of optimality in any class pair, recomputed in float64."""
    X = data.X.astype(np.float64)
    classes, codes = np.unique(data.y, return_inverse=True)
    coefficients = sparse.csr_array(model.dual_coef_).toarray()
    # Row r of dual_coef_ is a vector's multiplier against the r-th of the other classes.
    alpha = np.zeros((X.shape[0], len(classes) - 1))
    alpha[model.support_] = np.abs(coefficients.T)
    gamma = 1 / (X.shape[1] * X.var()) if model.gamma == "scale" else model.gamma
    pulls = []
    for code in range(len(classes)):
        support = (codes == code) & alpha.any(axis=1)
        pulls.append(_kernel_sums(X, X[support], alpha[support], model.kernel, gamma))

    worst = 0.0
    for i, j in itertools.combinations(range(len(classes)), 2):
        rows = np.flatnonzero((codes == i) | (codes == j))
        first = codes[rows] == i
        gradient = pulls[i][rows, j - 1] - pulls[j][rows, i] - np.where(first, 1, -1)
        multiplier = np.where(first, alpha[rows, j - 1], alpha[rows, i])
        # The allowance keeps a float32 solver's rounded C from counting as free.
        positive, below_c = multiplier > 0, multiplier < model.C * (1 - 1e-6)
        may_fall, may_rise = np.where(first, positive, below_c), np.where(first, below_c, positive)
        worst = max(worst, gradient[may_fall].max() - gradient[may_rise].min())
    return float(worst)


def _kernel_sums(X: Any, vectors: Any, alpha: np.ndarray, kernel: str, gamma: float) -> np.ndarray:
    if kernel == "linear":
        return X @ (vectors.T @ alpha)
    batches = gen_batches(X.shape[0], max(KERNEL_VALUES_AT_ONCE // len(alpha), 1))
    return np.vstack(
        [pairwise_kernels(X[rows], vectors, kernel, gamma=gamma) @ alpha for rows in batches]
    )


def growth_mb(model: Any, data: Dataset) -> float:
    """How far peak memory rises over 1,000 predictions of random sizes, after 1,000 others."""
    peaks = []
    for sizes in np.random.default_rng(0).integers(1, len(data.y_test) + 1, (2, 1000)):
        for size in sizes:
            model.predict(data.X_test[:size])
        peaks.append(peak_megabytes())
    return peaks[1] - peaks[0]
