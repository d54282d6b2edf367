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
    """`BasisClassifier`'s parameters of the same names. Those typed Any may be "auto"."""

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
    weight_seen: float | None = None
    """In a stream, the weight of all rows so far, against which the penalty counts."""

    @property
    def is_textbook(self) -> bool:
        return self.solver == "gd" and self.init == "textbook"

    @property
    def anneals(self) -> bool:
        return self.solver == "adam" and self.weight_seen is None


def resolved(plan: Plan, data: Data) -> Plan:
    """``plan`` with every "auto" replaced by its value for ``data``."""
    n_rows = len(data.rows)
    is_small = n_rows <= tuning.LBFGS_ROWS and plan.weight_seen is None
    plan = _filled(plan, solver="lbfgs" if is_small and not stays_sparse(data.X) else "adam")
    if plan.is_textbook:
        plan = _filled(plan, standardize=False, l2=0.0, learning_rate=0.01, tol=0.0)
    plan = _filled(plan, standardize=True, l2=tuning.L2, tol=tuning.TOL)
    if plan.solver == "adam":
        plan = _filled(plan, batch_size=tuning.BATCH_SIZE, learning_rate=_adam_step(plan, data))
    else:
        step = tuning.DESCENT_STEP / math.sqrt(plan.n_hidden) / data.total_weight
        plan = _filled(dataclasses.replace(plan, batch_size=sys.maxsize), learning_rate=step)
    return _filled(plan, max_iter=usual_epochs(plan, n_rows))


def usual_epochs(plan: Plan, n_rows: int) -> int:
    if plan.solver != "adam":
        return tuning.FULL_BATCH_STEPS[plan.solver]
    n_batches = math.ceil(n_rows / plan.batch_size)
    return max(tuning.ADAM_EPOCHS, math.ceil(tuning.FEWEST_ADAM_STEPS / n_batches))


def _adam_step(plan: Plan, data: Data) -> float:
    X = data.X
    width = max(X.nnz / X.shape[0], 1) if stays_sparse(X) else X.shape[1]
    step = min(tuning.ADAM_STEP / math.sqrt(width), tuning.LARGEST_ADAM_STEP)
    return step if plan.anneals else step * tuning.STREAM_STEP_SHARE


def _filled(plan: Plan, **values: Any) -> Plan:
    open_values = {name: value for name, value in values.items() if getattr(plan, name) == "auto"}
    return dataclasses.replace(plan, **open_values)
