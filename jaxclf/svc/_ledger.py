"""The driver's float64 record of β and its gradient, with a bound on each gradient's error."""

import numpy as np

from jaxclf._tuning.svc import BOUND_PESSIMISM
from jaxclf.svc import _optimality as optimality
from jaxclf.svc._optimality import add_within
from jaxclf.svc._source import Products, Scales
from jaxclf.svc._working_set import State


class Ledger:
    """A batch of problems, one in each row of every array.

    Gradients come cheaply from the float32 solver. Only those whose error could matter are computed
    again, from scratch and in float64.
    """

    def __init__(
        self,
        scales: Scales,
        products: Products,
        rows: np.ndarray,
        y: np.ndarray,
        C: np.ndarray,
        beta: np.ndarray,
    ):
        self._products, self._y = products, y
        self.lower, self.upper = optimality.bounds(y, C)
        self._worst_scale, self._own_roots = scales.worst[rows], np.sqrt(scales.own[rows])
        self.beta, self.gradient, self._error = beta, -y, np.zeros_like(y)
        if beta.any():
            self.beta = optimality.balance(beta, self.lower, self.upper)
            self._recompute((C > 0) & self.beta.any(1, keepdims=True))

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
        roots = self._own_roots * (self.beta != 0)
        return np.finfo(float).eps * roots.max(1) * np.linalg.norm(roots * self.beta, axis=1)

    def widen(self, C: np.ndarray) -> None:
        """Take costs that are no lower, and scale β up to them if the objective falls that way."""
        self.lower, self.upper = optimality.bounds(self._y, C)
        if not self.beta.any():
            return
        alpha, products = np.abs(self.beta), self.gradient + self._y
        room = np.where(alpha > 0, C / alpha, np.inf).min(1)
        best = alpha.sum(1) / (self.beta * products).sum(1)
        extra = np.where(best > (1 + room) / 2, room - 1, 0)[:, None]
        self.beta = add_within(self.beta, extra * self.beta, self.lower, self.upper, np.float64)
        self.gradient = self.gradient + extra * products
        self._error *= 1 + extra
        useless = ~(self.objective <= 0)  # worse than starting afresh
        self.beta[useless], self.gradient[useless], self._error[useless] = 0, -self._y[useless], 0

    def add(self, start: np.ndarray, state: State, kept: np.ndarray) -> None:
        """Take in the ``kept`` problems of a solver that began with the gradient ``start``."""
        dtype, kept = start.dtype, kept[:, None]
        delta = np.where(kept, state.x, 0)
        # Other rows stay at 0, and in an easy problem they are nearly all.
        live = np.s_[:, np.flatnonzero(self.beta.any(0) | delta.any(0))]
        box = self.lower[live], self.upper[live]
        moved = add_within(self.beta[live], delta[live].astype(np.float64), *box, dtype)
        self.beta[live] = optimality.balance(moved, *box)
        self.gradient = self.gradient + np.where(kept, state.gradient - start.astype(np.float64), 0)
        # The solver's gradient knows nothing of the balancing. No kernel value exceeds the scale.
        unseen = np.abs(self.beta[live] - moved).sum(1, keepdims=True)
        epsilon = float(np.finfo(dtype).eps)
        products = self._worst_scale * (2 * epsilon * state.travel[:, None] + unseen)
        sums = 16 * epsilon * (np.abs(start) + np.abs(state.gradient))
        changed = kept & (self.lower < self.upper) & (state.travel[:, None] + unseen > 0)
        self._error += np.where(changed, products + sums, 0)

    def certify(self, tol: float, thorough: bool) -> np.ndarray:
        """The true violation. If ``thorough``, make the intercept and objective accurate too."""
        beta, gradient, lower, upper = self.point
        error = self._error
        if not error.any():
            return optimality.violation(*self.point)
        falling = optimality.extremes(beta, gradient - error, lower, upper)[0][:, None]
        rising = optimality.extremes(beta, gradient + error, lower, upper)[1][:, None]
        wanted = (beta > lower) & (gradient + error >= falling)
        wanted |= (beta < upper) & (gradient - error <= rising)
        if thorough:
            wanted |= optimality.is_free(beta, lower, upper) & (error > tol / 10)
            wanted |= (beta != 0) & (error > BOUND_PESSIMISM * tol)
        self._recompute(wanted & (error > 0))
        return optimality.violation(*self.point)

    def forget_errors(self, problems: np.ndarray) -> None:
        """Recompute every inexact gradient of these problems."""
        self._recompute(problems[:, None] & (self._error > 0))

    def _recompute(self, wanted: np.ndarray) -> None:
        if wanted.any():
            exact = self._products(wanted, self.beta) - self._y
            self.gradient = np.where(wanted, exact, self.gradient)
            self._error[wanted] = 0
