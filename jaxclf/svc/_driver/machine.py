"""A fitted one-vs-one machine, in LIBSVM's layout.

Pairs (i, j) with i < j come in lexical order, and class i is the positive side. Support vectors are
grouped by class. Of its K - 1 coefficients, a vector's for the pair with class j is in row j if j
is below its own class, and in row j - 1 if above.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxclf._core.types import Rows


class Machine(NamedTuple):
    """What predicting needs."""

    support: np.ndarray
    vectors: Rows
    n_support: np.ndarray
    coefficients: np.ndarray
    intercepts: np.ndarray

    def spread(self, n_rows: int) -> np.ndarray:
        """The coefficients with a column for every training row."""
        coefficients = np.zeros((len(self.coefficients), n_rows))
        coefficients[:, self.support] = self.coefficients
        return coefficients


def pair_sums(machine: Machine) -> sparse.csr_array:
    """(pairs, vectors): each vector's coefficient in each pair."""
    n_classes = len(machine.n_support)
    row, vector = machine.coefficients.nonzero()
    own = np.repeat(np.arange(n_classes), machine.n_support)[vector]
    first, second = np.minimum(own, row), np.maximum(own, row + 1)
    pair = first * (2 * n_classes - first - 3) // 2 + second - 1
    shape = len(machine.intercepts), len(machine.support)
    return sparse.csr_array((machine.coefficients[row, vector], (pair, vector)), shape)


def normals(machine: Machine) -> Rows:
    """The linear kernel's w for each pair; sparse if the vectors are."""
    vectors = machine.vectors.astype(np.float64)
    if not sparse.issparse(vectors):
        if len(vectors):
            vectors -= vectors.mean(0)  # Σβ = 0, so this only keeps an offset from eating digits
        return pair_sums(machine) @ vectors
    # SciPy's product takes memory for every column, so it is given only those in use.
    used, places = np.unique(vectors.indices, return_inverse=True)
    narrow = sparse.csr_array((vectors.data, places, vectors.indptr), (vectors.shape[0], len(used)))
    w = (pair_sums(machine) @ narrow).sorted_indices()
    return sparse.csr_array((w.data, used[w.indices], w.indptr), (w.shape[0], vectors.shape[1]))
