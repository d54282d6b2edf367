"""Neighbours and votes by the definitions, in float64 NumPy."""

from collections import Counter

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

POWERS = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf}


def distances(X, queries, metric="euclidean", p=2):
    X, queries = np.asarray(X, np.float64), np.asarray(queries, np.float64)
    if metric == "cosine":
        lengths = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(X, axis=1))
        return 1 - queries @ X.T / np.where(lengths > 0, lengths, 1)
    if metric == "haversine":  # the angle between points on the unit sphere
        a, b = (
            np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], 1)
            for north, east in (X.T, queries.T)
        )
        return np.arctan2(np.linalg.norm(np.cross(b[:, None], a), axis=2), b @ a.T)
    if metric == "inner_product":
        return np.array([-(X * query).sum(axis=1) for query in queries])
    if metric == "sqeuclidean":
        return np.array([((X - query) ** 2).sum(axis=1) for query in queries])
    return np.array([np.linalg.norm(X - query, POWERS.get(metric, p), axis=1) for query in queries])


def nearest(matrix, k):
    indices = np.argsort(matrix, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(matrix, indices, axis=1), indices


def assert_nearest(found, matrix, rtol=1e-12, atol=0.0):
    """``found`` is the (distances, indices) that a stable sort of ``matrix`` gives."""
    expected = nearest(matrix, found[1].shape[1])
    assert_array_equal(found[1], expected[1])
    assert_allclose(found[0], expected[0], rtol=rtol, atol=atol)


def vote(labels, weights=None, tie_break="lowest"):
    """The winner among one query's labels, which are given nearest first."""
    totals = Counter()
    for label, weight in zip(
        labels, np.ones(len(labels)) if weights is None else weights, strict=True
    ):
        totals[label] += weight
    tied = [label for label in labels if totals[label] == max(totals.values())]
    return min(tied) if tie_break == "lowest" else tied[0]
