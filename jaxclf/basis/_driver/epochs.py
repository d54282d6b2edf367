"""Run epochs on a table in bounded chunks: the order of batches, the step sizes and the end."""

import math

import numpy as np

from jaxclf._core import devices
from jaxclf._core.monitor import Monitor
from jaxclf._status import Status
from jaxclf.basis._descent import resumed
from jaxclf.basis._driver.defaults import Settings
from jaxclf.basis._driver.dense_table import MOST_STEPS_A_CALL
from jaxclf.basis._driver.stopping import Validation, has_settled
from jaxclf.basis._driver.table import Table
from jaxclf.basis._params import Params

# Stopping is tested on the host, after whole epochs that hold at least this many steps.
STEPS_BETWEEN_TESTS = {"adam": 256, "gd": 256, "lbfgs": 10}
# Adam's first steps move every entry by the whole step at once, so the step grows over this many.
WARM_UP_STEPS = 10
# Multiply-adds that surely take less than the monitor's chunk, before any were timed.
CPU_FIRST_WORK = 2**29
GPU_FIRST_WORK = 2**32


class Epochs:
    """Trains every start. ``costs`` gains a row for each epoch: the mean of its steps' costs."""

    def __init__(
        self,
        table: Table,
        settings: Settings,
        total_weight: float,
        params: Params,
        moments: list[np.ndarray],
        monitor: Monitor,
    ):
        """``moments`` are the leaves of an earlier optimizer's state, if there is one to resume."""
        self._table = table
        self._settings = settings
        self._monitor = monitor
        # The table gives the mean cost, whereas l2 and a plain step refer to the sum.
        self._l2 = settings.l2 / (settings.weight_seen or total_weight)
        rate = settings.learning_rate
        self._step_size = {"adam": rate, "gd": rate * total_weight, "lbfgs": 1.0}[settings.solver]
        if moments:
            state = resumed(settings.solver, params, [np.array(leaf)[None] for leaf in moments])
        else:
            state = table.start(settings.solver, params, self._l2)
        self.state = state
        self.costs: list[np.ndarray] = []

    def cost_of(self, params: Params, n_batches: int) -> np.ndarray:
        """The mean cost of each start, estimated on the first ``n_batches`` batches."""
        state = self.state._replace(params=params)
        return self._table.probe(self._settings.solver, state, self._l2, n_batches)

    def run(self, validation: Validation | None, rng: np.random.Generator) -> Status:
        settings = self._settings
        block = math.ceil(STEPS_BETWEEN_TESTS[settings.solver] / self._table.n_batches)
        while len(self.costs) < settings.max_iter:
            left = settings.max_iter - len(self.costs)
            finished = self._run_epochs(min(block, left) if validation is None else 1, rng)
            if validation is not None:
                validation.record(self.state.params)
            if not finished:
                return Status.TIME_LIMIT
            if not np.isfinite(self.costs[-1]).any():
                return Status.DIVERGED
            if has_settled(self.costs, settings.tol, settings.n_iter_no_change) or (
                validation is not None and validation.has_settled
            ):
                return Status.CONVERGED
            if self._monitor.out_of_time and len(self.costs) < settings.max_iter:
                return Status.TIME_LIMIT
        return Status.STEP_LIMIT

    def _run_epochs(self, n_epochs: int, rng: np.random.Generator) -> bool:
        """Returns False if time ran out first."""
        settings, n_batches = self._settings, self._table.n_batches
        order = rng.permuted(np.tile(np.arange(n_batches), (n_epochs, 1)), axis=1).ravel()
        step_sizes = np.full(len(order), self._step_size, float)
        if settings.anneals:
            taken = len(self.costs) * n_batches + np.arange(len(order))
            step_sizes *= np.minimum((taken + 1) / WARM_UP_STEPS, 1)
            step_sizes *= 1 - taken / n_batches / settings.max_iter
        work = self._table.step_work(self.state.params)
        costs = np.empty((0, len(self.state.params.V)))
        first_work = CPU_FIRST_WORK if devices.on_cpu() else GPU_FIRST_WORK
        for budget in self._monitor.chunks(max(first_work // work, 1)):
            steps = slice(len(costs), len(costs) + min(budget, MOST_STEPS_A_CALL))
            self.state, latest = self._table.advance(
                settings.solver, self.state, order[steps], step_sizes[steps], self._l2
            )
            costs = np.concatenate([costs, latest])
            done = (len(self.costs) + len(costs) / n_batches) / settings.max_iter
            self._monitor.report(done, f"loss {latest[-1].min():.4g}")
            if len(costs) == len(order):
                break
        firsts = np.arange(0, len(costs), n_batches)
        lengths = np.diff(firsts, append=len(costs))
        self.costs.extend(np.add.reduceat(costs, firsts) / lengths[:, None])
        return len(costs) == len(order)
