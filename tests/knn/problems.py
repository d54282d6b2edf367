"""Data that breaks fast searches. Tests share a few shapes, because each new one compiles."""

import numpy as np
from scipy import sparse

from jaxclf import KNeighborsClassifier

N_QUERIES = 32

KINDS = {
    "gaussian": lambda rng, shape: rng.normal(size=shape),
    "offset": lambda rng, shape: rng.normal(size=shape) + 1e7,
    "far clusters": lambda rng, shape: (
        1e-3 * rng.normal(size=shape) + 1e6 * rng.integers(2, size=(shape[0], 1))
    ),
    "small integers": lambda rng, shape: rng.integers(4, size=shape).astype(float),
    "binary eighths": lambda rng, shape: (rng.random(shape) < 0.1) / 8,
    "duplicates": lambda rng, shape: rng.normal(size=(9, shape[1]))[rng.integers(9, size=shape[0])],
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape) ** 3,
    "uneven columns": lambda rng, shape: rng.normal(size=shape) * np.logspace(-3, 6, shape[1]),
    "constant": lambda rng, shape: np.full(shape, 0.1),
}


def draw(kind="gaussian", n_rows=600, n_features=16, seed=0):
    """Training rows, and queries of which the first few are among them."""
    points = KINDS[kind](np.random.default_rng(seed), (n_rows + N_QUERIES - 4, n_features))
    return points[:n_rows], points[-N_QUERIES:].copy()


def wide_and_sparse(points):
    """The same points, with too many empty columns to be made dense."""
    rows = sparse.csr_array(points)
    rows.resize(len(points), 2**21)
    return rows


def fitted(X, k=5, **parameters):
    return KNeighborsClassifier(k, **parameters).fit(X, np.arange(X.shape[0]) % 3)


def labelled(n_rows=50, seed=0):
    """Few enough rows that every one is rescored, with random labels, so that votes tie."""
    X, queries = draw(n_rows=n_rows, n_features=3, seed=seed)
    return X, np.random.default_rng(seed).integers(4, size=n_rows), queries
