"""The SVC estimator."""

import warnings
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from jaxclf._core.monitor import Monitor
from jaxclf._core.sharding import mesh_for
from jaxclf._core.types import Rows
from jaxclf._status import Status
from jaxclf.estimators._base import (
    CLASS_WEIGHT_CONSTRAINT,
    Classifier,
    DeviceCache,
    check_weights,
    class_multipliers,
    fitting,
    require_two_classes,
)
from jaxclf.estimators._compat import Interval, StrOptions
from jaxclf.estimators._kernel_machine import KernelMachine
from jaxclf.svc._driver import Fits, Machine, Outcome, Settings, Stopping, product_form, scale_gamma

_SCALE = "Scale the features (for example with StandardScaler)"
_ERRORS = {
    Status.NOT_SEPARABLE: (
        "The classes cannot be separated by any margin that float64 can resolve. Use a finite C."
    ),
    Status.DIVERGED: f"Kernel values overflow float64. {_SCALE}, or lower gamma, degree or C.",
}
_ADVICE = {
    Status.STEP_LIMIT: "max_iter ran out. Raise it, or scale the features.",
    Status.TIME_LIMIT: "max_time ran out, so predictions may be poor. Raise it, or use warm_start.",
    Status.PRECISION_LIMIT: f"Rounding in float64 hides the rest. {_SCALE}, lower C or raise tol.",
    Status.STALLED: f"Progress had all but stopped. {_SCALE}, lower C or raise tol.",
}


class SVC(KernelMachine):
    """A kernel support vector classifier, one-vs-one, with scikit-learn's parameters.

    Unless it warns, the optimality conditions hold to ``tol`` in float64.

    Parameters
    ----------
    C : float, default=1.0
        The cost of a margin error; ``inf`` is the hard margin.
    kernel : {"linear", "poly", "rbf", "sigmoid", "precomputed"} or callable, default="rbf"
        A callable maps two sets of rows to their matrix. One from `jaxclf.kernels` runs on the
        device, and may have a gamma for each feature.
    degree : int, default=3
    gamma : {"scale", "auto"} or float, default="scale"
        "scale" is 1 / (features × variance of X), with rows counted by ``sample_weight``.
    coef0 : float, default=0.0
    shrinking : bool, default=True
        Whether to solve a shortlist of rows before updating the others.
    probability : False
        For probabilities, use ``CalibratedClassifierCV(SVC(), ensemble=False)``.
    tol : float, default=1e-3
        The largest violation of the optimality conditions that counts as converged.
    cache_size : float, default=200
        Megabytes for stored kernel values.
    class_weight : dict, "balanced" or None, default=None
    verbose : bool, default=False
        Whether to show a progress bar.
    max_iter : int, default=-1
        Steps for each pair of classes, in units of a gradient step; -1 is until converged or
        stalled.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
    break_ties : bool, default=False
        Whether tied votes are settled by the decision values, not for the lowest class.
    random_state : ignored
        The solver draws no random numbers.
    warm_start : bool, default=False
        Whether to start from the last fit, if that had as many rows and the same classes.
    max_time : float or None, default=None
        Seconds after which the fit ends with a warning.
    device : str, jax.Device, list or None, default=None

    Attributes
    ----------
    classes_, class_weight_, support_, support_vectors_, n_support_, dual_coef_, intercept_, coef_,
    n_iter_, fit_status_, shape_fit_
        As in scikit-learn.
    violation_, dual_objective_ : ndarray
        One for each pair of classes.
    """

    _parameter_constraints = {
        **Classifier._parameter_constraints,
        "C": [Interval(Real, 0, np.inf, closed="right")],
        "kernel": [StrOptions({"linear", "poly", "rbf", "sigmoid", "precomputed"}), callable],
        "degree": [Interval(Integral, 0, None, closed="left")],
        "gamma": [StrOptions({"scale", "auto"}), Interval(Real, 0, None, closed="left")],
        "coef0": [Interval(Real, None, None, closed="neither")],
        "shrinking": ["boolean"],
        "probability": ["boolean", StrOptions({"deprecated"})],
        "tol": [Interval(Real, 0, None, closed="neither")],
        "cache_size": [Interval(Real, 0, None, closed="neither")],
        "class_weight": CLASS_WEIGHT_CONSTRAINT,
        "verbose": ["verbose"],
        "max_iter": [Interval(Integral, -1, None, closed="left")],
        "decision_function_shape": [StrOptions({"ovr", "ovo"})],
        "break_ties": ["boolean"],
        "random_state": ["random_state"],
        "warm_start": ["boolean"],
        "max_time": [Interval(Real, 0, None, closed="neither"), None],
    }

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: Any = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        warm_start: bool = False,
        max_time: float | None = None,
        device: Any = None,
    ):
        self.C = C
        self.kernel = kernel
        self.degree = degree
        self.gamma = gamma
        self.coef0 = coef0
        self.shrinking = shrinking
        self.probability = probability
        self.tol = tol
        self.cache_size = cache_size
        self.class_weight = class_weight
        self.verbose = verbose
        self.max_iter = max_iter
        self.decision_function_shape = decision_function_shape
        self.break_ties = break_ties
        self.random_state = random_state
        self.warm_start = warm_start
        self.max_time = max_time
        self.device = device

    @fitting
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit every pair of classes. A row's cost is C × its weight × its class's weight."""
        monitor = Monitor(type(self).__name__, verbose=bool(self.verbose), max_time=self.max_time)
        with monitor:
            X, y = self._check_training(X, y)
            classes, codes = np.unique(y, return_inverse=True)
            start = self._start(classes, len(y))
            weights = self._prepare(X, classes, codes, check_weights(sample_weight, y))
            fits = Fits(X, codes, weights[None], [float(self.C)], start, self._settings(monitor))
        self._adopt(*fits.at(0, 0))
        return self

    def _start(self, classes: np.ndarray, n_rows: int) -> np.ndarray | None:
        if not (self.warm_start and hasattr(self, "support_")):
            return None
        same = self.shape_fit_[0] == n_rows and np.array_equal(self.classes_, classes)
        return self._machine().spread(n_rows) if same else None

    def _prepare(
        self, X: Rows, classes: np.ndarray, codes: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Settle what does not depend on the solver, and give each row's full weight."""
        if self.probability and self.probability != "deprecated":
            raise ValueError(
                "probability=True is not offered. For probabilities, use "
                "sklearn.calibration.CalibratedClassifierCV(SVC(), ensemble=False)."
            )
        if self.kernel == "precomputed" and X.shape[0] != X.shape[1]:
            raise ValueError(f"Precomputed matrix must be a square matrix; got shape {X.shape}.")
        self.classes_, self.shape_fit_ = classes, tuple(getattr(X, "shape", [len(codes)]))
        self.class_weight_ = class_multipliers(self.class_weight, self.classes_, codes, weights)
        self._gamma = self._resolve_gamma(X, weights)
        weights = weights * self.class_weight_[codes]
        require_two_classes(codes, weights)
        return weights

    def _resolve_gamma(self, X: Rows, weights: np.ndarray) -> float:
        if form := product_form(self.kernel):
            for message, applies in form.faults(X.shape[1]).items():
                if applies:
                    raise ValueError(message)
        if self.kernel not in ("rbf", "poly", "sigmoid"):
            return 0.0
        if self.gamma == "scale":
            return scale_gamma(X, weights)
        return 1 / X.shape[1] if self.gamma == "auto" else float(self.gamma)

    def _settings(self, monitor: Monitor) -> Settings:
        stopping = Stopping(float(self.tol), None if self.max_iter < 0 else self.max_iter, monitor)
        return Settings(
            self._kernel(),
            self.cache_size * 2**20,
            bool(self.shrinking),
            stopping,
            mesh_for(self.device),
        )

    def _adopt(self, machine: Machine, outcome: Outcome) -> None:
        """Become this fit, and explain any pair that did not converge."""
        for status, message in _ERRORS.items():
            if status in outcome.status:
                raise ValueError(message)
        self._cache = DeviceCache()
        self.support_, self.n_support_ = machine.support, machine.n_support
        self.support_vectors_ = machine.vectors
        self.dual_coef_ = self._like_vectors(self._sign * machine.coefficients)
        self.intercept_ = self._sign * machine.intercepts
        self.violation_, self.dual_objective_ = outcome.violation, outcome.objective
        self.n_iter_ = outcome.steps.astype(np.int32)
        failed = outcome.status != Status.CONVERGED
        self.fit_status_ = int(failed.any())
        if failed.any():
            worst = np.where(failed, outcome.violation, -1).argmax()
            warnings.warn(
                f"SVC did not converge for {failed.sum()} of {len(failed)} class pairs: the "
                f"violation reached is {outcome.violation[worst]:.3g}, for tol={self.tol:g}. "
                + _ADVICE[Status(outcome.status[worst])],
                ConvergenceWarning,
                stacklevel=4,
            )
