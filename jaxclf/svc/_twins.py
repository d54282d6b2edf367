"""Solve for repeated rows as one row with their summed cost.

Gradient steps share α evenly among copies, so each free row would otherwise bring all its copies
into every working set.
"""

import numpy as np

from jaxclf._tuning import svc as tuning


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


def merge(values: np.ndarray, twins: np.ndarray) -> np.ndarray:
    """Along the last axis, move each row's value onto its first twin's."""
    sums = [np.bincount(twins, row, len(twins)) for row in values.reshape(-1, len(twins))]
    return np.reshape(sums, values.shape)


def share_out(
    coefficients: np.ndarray, C: float, weights: np.ndarray, twins: np.ndarray
) -> np.ndarray:
    """Merged rows' coefficients, dealt to their copies in proportion to their weights."""
    totals = merge(weights, twins)[twins]
    with np.errstate(over="ignore", invalid="ignore"):
        unit = np.where(np.isfinite(C * totals), C, 1)
    # Dividing by the cost first keeps a row on its bound exactly.
    return coefficients[:, twins] / np.where(unit * totals > 0, unit * totals, 1) * (unit * weights)
