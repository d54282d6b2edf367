"""When to stop training. Records have an entry for each start, and every start must have ended."""

import jax
import numpy as np

from jaxclf.basis._driver.table import Table
from jaxclf.basis._params import Params


def has_settled(costs: list[np.ndarray], tol: float, patience: int) -> bool:
    """Whether each of the last ``patience`` epochs changed the cost by less than ``tol`` of it."""
    if len(costs) <= patience or tol == 0:
        return False
    recent = np.array(costs[-patience - 1 :])
    recent = recent[:, np.isfinite(recent).all(axis=0)]
    return bool(np.all(np.abs(np.diff(recent, axis=0)) <= tol * recent[1:]))


class Validation:
    """Follows the loss on held-out rows, and keeps each start's parameters at its lowest."""

    def __init__(self, table: Table, params: Params, tol: float, patience: int):
        self.best = jax.tree.map(np.array, params)
        self.lowest = np.full(len(params.V), np.inf)
        self.losses: list[np.ndarray] = []
        self._stale = np.zeros(len(params.V), int)
        self._table = table
        self._tol = tol
        self._patience = patience

    def record(self, params: Params) -> None:
        losses = self._table.mean_cost(params, 0.0, self._table.n_batches)
        # Until a loss is finite the latest parameters stand, so that a divergence is not hidden.
        better = (losses < self.lowest) | np.isinf(self.lowest)
        for kept, latest in zip(jax.tree.leaves(self.best), jax.tree.leaves(params), strict=True):
            kept[better] = np.asarray(latest)[better]
        self._stale = np.where(losses * (1 + self._tol) < self.lowest, 0, self._stale + 1)
        self.lowest = np.fmin(self.lowest, losses)
        self.losses.append(losses)

    @property
    def has_settled(self) -> bool:
        return bool((self._stale >= self._patience).all())
