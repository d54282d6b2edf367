"""Guess from a sample whether a large fit will have few support vectors. Only speed rests on it."""

import numpy as np

from jaxclf._tuning import svc as tuning
from jaxclf.kernels import Kernel
from jaxclf.svc._host_kernels import against


@np.errstate(all="ignore")  # an overflow, which the solver reports, answers no
def looks_separated(
    X: np.ndarray, codes: np.ndarray, weights: np.ndarray, kernel: Kernel, C: float
) -> bool:
    """Whether the line between each two classes' means, in the kernel's space, parts them widely.

    If w along that line leaves a gap between the classes, it scales to a hard margin. The optimum
    then has Σα ≤ 4 ‖w‖² / gap², which bounds the number of α at their cost.
    """
    used = np.flatnonzero(weights)
    sizes, cost = np.bincount(codes[used]), C * weights[used].mean()
    members = np.split(used[np.argsort(codes[used], kind="stable")], sizes[sizes > 0].cumsum()[:-1])
    # A mean comes from other rows than are tested, or a narrow kernel would seem to part anything.
    anchors = [_spaced(rows[::2], tuning.ANCHOR_ROWS) for rows in members]
    tested = [_spaced(rows[1::2], tuning.TESTED_ROWS) for rows in members]
    if min(map(len, anchors)) < tuning.ANCHOR_ROWS:
        return False
    values, n_classes = against(kernel, X[np.concatenate(anchors)]), len(members)
    least, mean = np.empty((2, n_classes, n_classes))
    for own, rows in enumerate(tested):
        nearness = values(X[rows]).reshape(len(rows), n_classes, -1).mean(2)
        leads = nearness[:, own, None] - nearness
        least[own], mean[own] = leads.min(0), leads.mean(0)
    gap, squared_length = ((part + part.T)[np.triu_indices(n_classes, 1)] for part in (least, mean))
    return bool(((gap > 0) & (4 * squared_length / gap**2 <= tuning.FEW_BOUND_ROWS * cost)).all())


def _spaced(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[:: max(len(rows) // most, 1)][:most]
