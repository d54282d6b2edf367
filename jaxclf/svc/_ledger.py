"""The driver's float64 record of β and its gradient, with a bound on each gradient's error."""

import numpy as np

from jaxclf._tuning import svc as tuning
from jaxclf.svc import _optimality as optimality
from jaxclf.svc._optimality import add_within
from jaxclf.svc._source import Source
from jaxclf.svc._working_set import State

# A worst-case bound is about this far above the errors that occur, whose signs are mixed.
_BOUND_PESSIMISM = 100


class Ledger:
    """A batch of problems, one in each row of every array.

    Gradients come cheaply from the float32 solver. Only those whose error could matter are computed
    again, from scratch and in float64.
    """

    def __init__(
        self, source: Source, rows: np.ndarray, y: np.ndarray, C: np.ndarray, beta: np.ndarray
    ):
        self._source, self._rows, self._y = source, rows, y
        self.lower, self.upper = optimality.bounds(y, C)
        self._worst_scale = source.scales.worst[rows]
        self.beta = optimality.balance(beta, self.lower, self.upper)
        self.gradient = -y
        self._error = np.zeros_like(y)
        if self.beta.any():
            self._recompute((C > 0) & self.beta.any(1, keepdims=True))
            self._stretch(C)
            useless = ~(self.objective <= 0)  # worse than starting afresh
            self.beta[useless], self.gradient[useless] = 0, -y[useless]

    @property
    def point(self) -> tuple[np.ndarray, ...]:
        """The arguments of the functions in `optimality`."""
        return self.beta, self.gradient, self.lower, self.upper

    @property
    def objective(self) -> np.ndarray:
        return (self.beta * (self.gradient - self._y)).sum(1) / 2

    @property
    def rounding(self) -> np.ndarray:
        """The error that even float64 leaves in the support vectors' gradients; NaN on overflow."""
        roots = np.sqrt(self._source.scales.own)[self._rows] * (self.beta != 0)
        return np.finfo(float).eps * roots.max(1) * np.linalg.norm(roots * self.beta, axis=1)

    def add(self, start: np.ndarray, state: State, kept: np.ndarray) -> None:
        """Take in the ``kept`` problems of a solver that began with the gradient ``start``."""
        dtype, kept = start.dtype, kept[:, None]
        delta = np.where(kept, state.x, 0).astype(np.float64)
        moved = add_within(self.beta, delta, self.lower, self.upper, dtype)
        self.beta = optimality.balance(moved, self.lower, self.upper)
        self.gradient = self.gradient + np.where(kept, state.gradient - start.astype(np.float64), 0)
        # The solver's gradient knows nothing of the balancing. No kernel value exceeds the scale.
        unseen = np.abs(self.beta - moved).sum(1, keepdims=True)
        epsilon = float(np.finfo(dtype).eps)
        products = self._worst_scale * (2 * epsilon * state.travel[:, None] + unseen)
        sums = 16 * epsilon * (np.abs(start) + np.abs(state.gradient))
        self._error += np.where(kept & (self.lower < self.upper), products + sums, 0)

    def certify(self, tol: float, thorough: bool) -> np.ndarray:
        """The true violation. If ``thorough``, make the intercept and objective accurate too."""
        beta, gradient, lower, upper = self.point
        error = self._error
        falling = optimality.extremes(beta, gradient - error, lower, upper)[0][:, None]
        rising = optimality.extremes(beta, gradient + error, lower, upper)[1][:, None]
        wanted = (beta > lower) & (gradient + error >= falling)
        wanted |= (beta < upper) & (gradient - error <= rising)
        if thorough:
            wanted |= optimality.is_free(beta, lower, upper) & (error > tol / 10)
            wanted |= (beta != 0) & (error > _BOUND_PESSIMISM * tol)
        self._recompute(wanted & (error > 0))
        return optimality.violation(*self.point)

    def forget_errors(self, problems: np.ndarray) -> None:
        """Recompute every inexact gradient of these problems."""
        self._recompute(problems[:, None] & (self._error > 0))

    def _stretch(self, C: np.ndarray) -> None:
        """Scale a start from a smaller C up to the new bounds, if the objective falls that way."""
        alpha, products = np.abs(self.beta), self.gradient + self._y
        room = np.where(alpha > 0, C / alpha, np.inf).min(1)
        best = alpha.sum(1) / (self.beta * products).sum(1)
        extra = np.where(best > (1 + room) / 2, room - 1, 0)[:, None]
        self.beta = add_within(self.beta, extra * self.beta, self.lower, self.upper, np.float64)
        self.gradient = self.gradient + extra * products

    def _recompute(self, wanted: np.ndarray) -> None:
        values = float(wanted.sum(1) @ np.count_nonzero(self.beta, axis=1))
        work = values * (self._source.row_width + tuning.FEATURES_PER_EXPONENTIAL)
        n_pieces = int(work // tuning.PRODUCT_WORK) + int(wanted.any())
        for piece in range(n_pieces):
            part = np.zeros_like(wanted)
            part[:, piece::n_pieces] = wanted[:, piece::n_pieces]
            products = self._source.products(self._rows, part, self.beta)
            self.gradient = np.where(part, products - self._y, self.gradient)
        self._error[wanted] = 0
