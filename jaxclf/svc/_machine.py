"""A fitted one-vs-one machine, in LIBSVM's layout.

Pairs (i, j) with i < j come in lexical order, and class i is the positive side. Support vectors are
grouped by class. Of its K - 1 coefficients, a vector's for the pair with class j is in row j if j
is below its own class, and in row j - 1 if above.
"""

import itertools
from typing import NamedTuple

import numpy as np

from jaxclf._core.types import Rows


class Machine(NamedTuple):
    """What predicting needs."""

    support: np.ndarray
    vectors: Rows
    n_support: np.ndarray
    coefficients: np.ndarray
    intercepts: np.ndarray


def spread(machine: Machine, n_rows: int) -> np.ndarray:
    """The coefficients with a column for every training row."""
    coefficients = np.zeros((len(machine.coefficients), n_rows))
    coefficients[:, machine.support] = machine.coefficients
    return coefficients


def class_slices(machine: Machine) -> list[slice]:
    ends = np.cumsum(machine.n_support)
    return [slice(end - count, end) for end, count in zip(ends, machine.n_support, strict=True)]


def by_opponent(machine: Machine) -> np.ndarray:
    """(vectors, K): each vector's coefficient against each class, and 0 against its own."""
    n_classes = len(machine.n_support)
    own = np.repeat(np.arange(n_classes), machine.n_support)
    table = np.zeros((len(own), n_classes))
    table[own[:, None] != np.arange(n_classes)] = machine.coefficients.T.ravel()
    return table


def normals(machine: Machine) -> np.ndarray:
    """The linear kernel's w for each pair."""
    vectors = machine.vectors.astype(np.float64)
    if isinstance(vectors, np.ndarray) and len(vectors):
        vectors -= vectors.mean(0)  # Σβ = 0, so this only keeps an offset from eating digits
    table = by_opponent(machine)
    parts = [table[part].T @ vectors[part] for part in class_slices(machine)]
    return np.array(
        [parts[i][j] + parts[j][i] for i, j in itertools.combinations(range(len(parts)), 2)]
    )
