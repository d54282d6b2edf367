"""Other forms of a data set: the containers, orders and weights that users bring."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse

from benchmarks.data import Dataset

COPIES = 10


def float64(data: Dataset) -> Dataset:
    return data.astype(np.float64)


def frames(data: Dataset) -> Dataset:
    import pandas as pd

    return replace(data.map(lambda X: pd.DataFrame(X).add_prefix("x")), y=pd.Series(data.y))


def tensors(data: Dataset) -> Dataset:
    import torch

    return replace(data.map(torch.tensor), y=torch.tensor(data.y))


def thinned(data: Dataset) -> Dataset:
    """Sparse rows, which keep about a tenth of standardised values."""
    return data.map(lambda X: sparse.csr_matrix(np.where(abs(X) > 1.65, X, 0)))


def boolean(data: Dataset) -> Dataset:
    return data.map(lambda X: X > 0)


def places(data: Dataset) -> Dataset:
    """Two features as latitude and longitude."""
    return data.map(np.tanh)


def pairwise(function: Callable[[np.ndarray, np.ndarray], np.ndarray], data: Dataset) -> Dataset:
    """Precomputed values, in float64 because LIBSVM would convert anything else."""
    data = float64(data)
    return data.map(lambda X: function(X, data.X))


def weighted(data: Dataset) -> Dataset:
    return replace(data, weights=np.random.default_rng(0).uniform(0.2, 2, len(data.y)))


def sorted_by_class(data: Dataset) -> Dataset:
    return data.select(np.argsort(data.y, kind="stable"), np.argsort(data.y_test, kind="stable"))


def duplicated(data: Dataset) -> Dataset:
    """As many rows, each of which occurs `COPIES` times."""
    return data.select(np.random.default_rng(0).permutation(len(data.y)) // COPIES, slice(None))
