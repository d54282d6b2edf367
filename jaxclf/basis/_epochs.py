"""Run epochs on a table in bounded chunks: the order of batches, the step sizes and the end."""

import math

import numpy as np

from jaxclf._core.monitor import Monitor
from jaxclf._status import Status
from jaxclf._tuning import basis as tuning
from jaxclf.basis._descent import State, resumed
from jaxclf.basis._params import Params
from jaxclf.basis._plan import Plan
from jaxclf.basis._stopping import Validation, has_settled
from jaxclf.basis._table import Table


class Epochs:
    """Trains every start. ``costs`` gains a row for each epoch: the mean of its steps' costs."""

    def __init__(
        self,
        table: Table,
        plan: Plan,
        params: Params,
        moments: list[np.ndarray],
        monitor: Monitor,
    ):
        """``moments`` are the leaves of an earlier optimizer's state, if there is one to resume."""
        self._table = table
        self._plan = plan
        self._monitor = monitor
        # The table gives the mean cost, whereas l2 and a plain step refer to the sum.
        self.l2 = plan.l2 / (plan.weight_seen or table.total_weight)
        rate = plan.learning_rate
        self._step_size = {"adam": rate, "gd": rate * table.total_weight, "lbfgs": 1.0}[plan.solver]
        if moments:
            state = resumed(plan.solver, params, [np.array(leaf)[None] for leaf in moments])
        else:
            state = table.start(plan.solver, params, self.l2)
        self._state = table.swap_layout(state)
        self.costs: list[np.ndarray] = []

    @property
    def state(self) -> State:
        return self._table.swap_layout(self._state)

    def run(self, validation: Validation | None, rng: np.random.Generator) -> Status:
        plan = self._plan
        block = math.ceil(tuning.STEPS_BETWEEN_TESTS[plan.solver] / self._table.n_batches)
        while len(self.costs) < plan.max_iter:
            left = plan.max_iter - len(self.costs)
            finished = self._run_epochs(min(block, left) if validation is None else 1, rng)
            if validation is not None:
                validation.record(self.state.params)
            if not finished:
                return Status.TIME_LIMIT
            if not np.isfinite(self.costs[-1]).any():
                return Status.DIVERGED
            if has_settled(self.costs, plan.tol, plan.n_iter_no_change) or (
                validation is not None and validation.has_settled
            ):
                return Status.CONVERGED
            if self._monitor.out_of_time and len(self.costs) < plan.max_iter:
                return Status.TIME_LIMIT
        return Status.STEP_LIMIT

    def _run_epochs(self, n_epochs: int, rng: np.random.Generator) -> bool:
        """Returns False if time ran out first."""
        plan, n_batches = self._plan, self._table.n_batches
        order = rng.permuted(np.tile(np.arange(n_batches), (n_epochs, 1)), axis=1).ravel()
        step_sizes = np.full(len(order), self._step_size, float)
        if plan.anneals:
            taken = len(self.costs) * n_batches + np.arange(len(order))
            step_sizes *= np.minimum((taken + 1) / tuning.WARM_UP_STEPS, 1)
            step_sizes *= 1 - taken / n_batches / plan.max_iter
        work = self._table.step_work(self._state.params)
        costs = np.empty((0, len(self._state.params.V)))
        for budget in self._monitor.chunks(max(tuning.sizes().first_call_work // work, 1)):
            steps = slice(len(costs), len(costs) + min(budget, tuning.MOST_STEPS_A_CALL))
            self._state, latest = self._table.advance(
                plan.solver, self._state, order[steps], step_sizes[steps], self.l2
            )
            costs = np.concatenate([costs, latest])
            done = (len(self.costs) + len(costs) / n_batches) / plan.max_iter
            self._monitor.report(done, f"loss {latest[-1].min():.4g}")
            if len(costs) == len(order):
                break
        firsts = np.arange(0, len(costs), n_batches)
        lengths = np.diff(firsts, append=len(costs))
        self.costs.extend(np.add.reduceat(costs, firsts) / lengths[:, None])
        return len(costs) == len(order)
