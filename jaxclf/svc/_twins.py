"""Solve for repeated rows as one row with their summed cost.

Gradient steps share α evenly among copies, so each free row would otherwise bring all its copies
into every working set.
"""

import numpy as np

from jaxclf._tuning import svc as tuning
from jaxclf.svc._batches import Task


def find_twins(X: np.ndarray, codes: np.ndarray) -> np.ndarray | None:
    """For each row, the first equal row of its class; None if too few repeat to matter."""
    sample = X[:, :: max(X.shape[1] // tuning.FINGERPRINT_FEATURES, 1)]
    with np.errstate(over="ignore", invalid="ignore"):
        fingerprints = np.einsum("ij,j->i", sample, np.sin(np.arange(sample.shape[1]) + 1)) + codes
    most_distinct = (1 - tuning.REPEATED_SHARE) * len(X)
    if len(np.unique(fingerprints)) > most_distinct:
        return None
    _, first, group = np.unique(fingerprints, return_index=True, return_inverse=True)
    twins = first[group]
    equal = (codes[twins] == codes) & (X[twins] == X).all(1)
    return np.where(equal, twins, np.arange(len(X)))


def merge(task: Task, twins: np.ndarray) -> Task:
    rows, first, group = np.unique(twins[task.rows], return_index=True, return_inverse=True)
    return Task(rows, task.y[first], np.bincount(group, task.C), np.bincount(group, task.beta))


def share_out(beta: np.ndarray, task: Task, twins: np.ndarray) -> np.ndarray:
    """The merged task's β for the rows of ``task``, in proportion to their costs."""
    group = np.unique(twins[task.rows], return_inverse=True)[1]
    costs = np.where(np.isinf(task.C), 1, task.C)
    # Dividing first keeps a row on its bound exactly.
    return (beta / np.bincount(group, costs))[group] * costs
