"""The settings of one fit, and what "auto" means for each."""

import dataclasses
import math
import sys
from typing import Any

from jaxclf._tuning import basis as tuning
from jaxclf.basis._activations import Activation
from jaxclf.basis._data import Data, stays_sparse


@dataclasses.dataclass(frozen=True)
class Plan:
    """`BasisClassifier`'s parameters of the same names. Until `resolved`, some are "auto"."""

    n_hidden: int
    activation: Activation
    solver: str
    init: str
    n_init: int
    n_iter_no_change: int
    standardize: Any
    l2: Any
    learning_rate: Any
    batch_size: Any
    max_iter: Any
    tol: Any
    warm_start: bool
    weight_seen: float | None = None
    """In a stream, the weight of all rows so far, against which the penalty counts."""

    @property
    def is_textbook(self) -> bool:
        return self.solver == "gd" and self.init == "textbook"

    @property
    def is_stream(self) -> bool:
        return self.weight_seen is not None

    @property
    def keeps_moments(self) -> bool:
        """Whether Adam's state is kept for the next call, which would else begin with a jolt."""
        return self.solver == "adam" and (self.warm_start or self.is_stream)

    @property
    def anneals(self) -> bool:
        return self.solver == "adam" and not self.is_stream


def resolved(plan: Plan, data: Data) -> Plan:
    """``plan`` with every "auto" replaced by its value for ``data``."""
    X, n_rows = data.X, len(data.rows)
    width = max(X.nnz / X.shape[0], 1) if stays_sparse(X) else X.shape[1]
    # Weights count as repeats, but small ones do not make the rows fewer.
    weight = plan.weight_seen or data.total_weight
    count = max(weight, n_rows)
    plan = _filled(plan, solver="lbfgs" if _suits_lbfgs(plan, data) else "adam")
    if plan.is_textbook:
        plan = _filled(plan, standardize=False, l2=0.0, learning_rate=0.01, tol=0.0)
    plan = _filled(
        plan,
        init="spread" if _suits_spread(plan) else "glorot",
        standardize=True,
        l2=tuning.l2(count, width) * weight / count,
        tol=tuning.TOL,
    )
    if plan.solver == "adam":
        step = tuning.ADAM_STEP / math.sqrt(width)
        step *= 1 if plan.anneals else tuning.STREAM_STEP_SHARE
        plan = _filled(plan, batch_size=tuning.BATCH_SIZE)
    else:
        step = tuning.DESCENT_STEP / math.sqrt(plan.n_hidden) / data.total_weight
        plan = dataclasses.replace(plan, batch_size=sys.maxsize)
    return _filled(plan, learning_rate=step, max_iter=usual_epochs(plan, n_rows))


def usual_epochs(plan: Plan, n_rows: int) -> int:
    if plan.solver != "adam":
        return tuning.FULL_BATCH_STEPS[plan.solver]
    n_batches = math.ceil(n_rows / plan.batch_size)
    epochs = math.ceil(tuning.ADAM_STEPS / n_batches)
    return min(max(epochs, tuning.FEWEST_EPOCHS), tuning.MOST_EPOCHS)


def _suits_lbfgs(plan: Plan, data: Data) -> bool:
    is_small = len(data.rows) <= tuning.LBFGS_ROWS and plan.n_hidden <= tuning.FEW_UNITS
    # L-BFGS would ignore a step size or a batch size, so setting one asks for Adam.
    is_free = plan.learning_rate == plan.batch_size == "auto" and not plan.is_stream
    return is_small and is_free and not stays_sparse(data.X)


def _suits_spread(plan: Plan) -> bool:
    # A unit with a large offset starts nearly flat, and for ReLU dead; few units cannot spare it.
    return plan.n_hidden > tuning.FEW_UNITS and plan.activation in ("tanh", "sigmoid", "softplus")


def _filled(plan: Plan, **values: Any) -> Plan:
    open_values = {name: value for name, value in values.items() if getattr(plan, name) == "auto"}
    return dataclasses.replace(plan, **open_values)
