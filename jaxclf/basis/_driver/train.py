"""The host driver for training: scale the rows, descend in chunks, and keep the best start."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from scipy import sparse

from jaxclf._core.memory import require_memory
from jaxclf._core.monitor import Monitor
from jaxclf._status import Status
from jaxclf.basis._batches import SMALLEST_TILE
from jaxclf.basis._driver import scaling
from jaxclf.basis._driver.columns import in_use, is_wide_and_thin, selected
from jaxclf.basis._driver.data import Data, hold_out, shuffled
from jaxclf.basis._driver.defaults import Settings, resolved, usual_epochs
from jaxclf.basis._driver.dense_table import DenseTable
from jaxclf.basis._driver.epochs import Epochs
from jaxclf.basis._driver.model import Model, with_columns
from jaxclf.basis._driver.scaling import Scaler, Scaling
from jaxclf.basis._driver.sparse_table import SparseTable
from jaxclf.basis._driver.stopping import Validation
from jaxclf.basis._driver.table import Table
from jaxclf.basis._params import Params, from_draws

# float32 copies of the parameters at a fit's peak: state, gradient, and the float64 result.
PARAMETER_COPIES = {"adam": 10, "gd": 8, "lbfgs": 56}
# Divergence is gross, so this many batches show it.
PROBED_BATCHES = 16
# Held-out rows in one batch; it only decides how much of the last is padding.
VALIDATION_BATCH = 2048
# A trial of two scalings uses this many rows, and holds out a quarter.
TRIAL_ROWS = 2700
# The robust scaling must lower the held-out loss by this over √rows, which chance seldom does.
TRIAL_MARGIN = 1.5


class Outcome(NamedTuple):
    model: Model
    settings: Settings
    """With every "auto" resolved."""
    status: Status
    costs: list[float]
    validation_losses: list[float]
    final_cost: float


def train(
    data: Data,
    held_out: Data | None,
    n_classes: int,
    settings: Settings,
    previous: Model | None,
    rng: np.random.Generator,
    monitor: Monitor,
    mesh: Mesh | None,
) -> Outcome:
    """Train from the ``previous`` model if there is one, and otherwise from random starts."""
    n_features, columns = data.X.shape[1], _columns(data, previous)
    if columns is not None:
        previous = previous and with_columns(previous, columns)
        data, held_out = _in_columns(data, columns), held_out and _in_columns(held_out, columns)
    settings = resolved(settings, data)
    if settings.solver == "lbfgs" and data.stays_sparse:
        raise ValueError("solver='lbfgs' cannot train on wide sparse rows; use solver='adam'.")
    _require_room(data, n_classes, settings)
    # Its own generator keeps the start apart from the number of rows.
    row_rng = rng.spawn(1)[0]
    data = shuffled(data, row_rng)
    job = _Job(n_features, n_classes, settings, monitor, mesh)

    if previous is None:
        rows_seen, scaler = len(data.rows), job.first_scaler(data, row_rng)
        params = job.random_starts(scaler.scaling, rng)
    else:
        rows_seen = len(data.rows) + previous.rows_seen
        scaler = job.next_scaler(previous.scaler, data, rows_seen)
        # As behind a running scaler, it is the parameters for scaled rows that carry over.
        params = job.stacked([scaling.unfold(previous.params, previous.scaler.scaling)])

    table = job.tabulate(data, scaler.scaling, settings.batch_size)
    moments = previous.optimizer_state if previous and settings.keeps_moments else []
    epochs = Epochs(table, settings, data.total_weight, params, moments, monitor)
    # Choosing among starts takes every row.
    probed = table.n_batches if len(params.V) > 1 else min(table.n_batches, PROBED_BATCHES)
    # With one batch, the first step gives the cost at the start.
    first_costs = epochs.cost_of(params, probed) if table.n_batches > 1 else None

    validation = None
    if held_out is not None:
        held_table = job.tabulate(held_out, scaler.scaling, VALIDATION_BATCH)
        validation = Validation(held_table, params, settings.tol, settings.n_iter_no_change)
    status = epochs.run(validation, rng)

    params = epochs.state.params if validation is None else validation.best
    final_costs = epochs.cost_of(params, probed)
    final_costs = np.where(np.isnan(final_costs), np.inf, final_costs)
    best = int(np.argmin(final_costs if validation is None else validation.lowest))
    # One part of a longer training may well rise a little, but not by the cost of guessing.
    is_part = previous is not None or settings.keeps_moments
    first_cost = (epochs.costs[0] if first_costs is None else first_costs)[best]
    ceiling = first_cost + (math.log(n_classes) if is_part else 0)
    if not final_costs[best] <= min(ceiling, np.finfo(job.dtype).max):
        status = Status.DIVERGED

    def of_best(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: np.array(np.asarray(leaf)[best]), tree)

    kept_state = jax.tree.leaves(epochs.state.opt_state) if settings.keeps_moments else []
    with np.errstate(invalid="ignore"):
        for_raw_rows = scaling.fold(of_best(params), scaler.scaling)
    model = Model(for_raw_rows, columns, scaler, rows_seen, of_best(kept_state))
    losses = [] if validation is None else [float(row[best]) for row in validation.losses]
    costs = [float(row[best]) for row in epochs.costs]
    return Outcome(model, settings, status, costs, losses, float(final_costs[best]))


class _Job(NamedTuple):
    """What a fit shares with the trials that choose its scaling."""

    n_features: int
    n_classes: int
    settings: Settings
    monitor: Monitor
    mesh: Mesh | None

    @property
    def dtype(self) -> Any:
        # The textbook recipe is chaotic, so only float64 follows it for long.
        return np.float64 if self.settings.is_textbook else np.float32

    def tabulate(self, data: Data, scale: Scaling, batch_size: int) -> Table:
        if data.stays_sparse:
            return SparseTable(data, scale, batch_size, self.n_classes, self.dtype)
        return DenseTable(data, scale, batch_size, self.n_classes, self.dtype, self.mesh)

    def stacked(self, starts: list[Params]) -> Params:
        return jax.tree.map(lambda *leaves: np.stack(leaves, dtype=self.dtype), *starts)

    def random_starts(self, scale: Scaling, rng: np.random.Generator) -> Params:
        settings = self.settings
        shape = self.n_features, settings.n_hidden, self.n_classes
        options = settings.activation, settings.init, len(scale.factor)
        starts = [from_draws(rng.random, *shape, *options) for _ in range(settings.n_init)]
        params = self.stacked(starts)
        params.V[..., scale.factor == 0] = 0
        return params

    def first_scaler(self, data: Data, rng: np.random.Generator) -> Scaler:
        """The standard scaler, unless a robust one clearly does better on held-out rows.

        Outliers flatten a standard column, and saturate the units in a robust one. Which is worse
        depends on whether the column matters.
        """
        if not self.settings.standardize:
            return scaling.identity(data.X.shape[1])
        standard = scaling.standard(data, self.settings.is_stream)
        sample = data._replace(rows=data.rows[:TRIAL_ROWS], capacity=len(data.rows))
        if self.settings.is_stream or len(sample.rows) <= self.n_classes:
            return standard
        robust = scaling.robust(standard, data)
        if robust is None:
            return standard
        trained, held_out = hold_out(sample, 0.25, rng)
        epochs = min(
            math.ceil(usual_epochs(self.settings, len(trained.rows)) / 3),
            self.settings.max_iter * len(data.rows) // len(trained.rows),
        )
        brief = dataclasses.replace(self.settings, max_iter=epochs)
        seed = rng.integers(2**63)

        def held_out_loss(scale: Scaling) -> float:
            rng = np.random.default_rng(seed)
            table, params = (
                self.tabulate(trained, scale, brief.batch_size),
                self.random_starts(scale, rng),
            )
            trial = Epochs(table, brief, data.total_weight, params, [], self.monitor)
            trial.run(None, rng)
            table = self.tabulate(held_out, scale, brief.batch_size)
            return table.probe(brief.solver, trial.state, 0.0, table.n_batches).min()

        gain = held_out_loss(standard.scaling) - held_out_loss(robust.scaling)
        return robust if gain > TRIAL_MARGIN / math.sqrt(len(held_out.rows)) else standard

    def next_scaler(self, scaler: Scaler, data: Data, rows_seen: int) -> Scaler:
        if not self.settings.standardize:
            return scaler
        if self.settings.weight_seen is None:
            return scaling.refreshed(scaler, data)
        return scaling.running(scaler, data, rows_seen, self.settings.weight_seen)


def _columns(data: Data, previous: Model | None) -> np.ndarray | None:
    """The columns of a model whose rows stay sparse, as its first rows decide; else None."""
    if previous is None:
        return in_use(data.X[data.rows]) if is_wide_and_thin(data.X) else None
    if previous.columns is None:
        return None
    return np.union1d(previous.columns, in_use(sparse.csr_array(data.X[data.rows])))


def _in_columns(data: Data, columns: np.ndarray) -> Data:
    return data._replace(X=selected(data.X, columns), stays_sparse=is_wide_and_thin(data.X))


def _require_room(data: Data, n_classes: int, settings: Settings) -> None:
    n_rows, n_features = len(data.rows), data.X.shape[1]
    table = 0.0 if data.stays_sparse else 4.0 * n_rows * n_features
    require_memory(table, f"A scaled copy of {n_rows:,} rows", "Use partial_fit on parts of X.")
    per_unit = PARAMETER_COPIES[settings.solver] * (n_features + n_classes)
    per_unit += 3 * SMALLEST_TILE  # Z, T and D
    require_memory(
        table + 4.0 * settings.n_init * settings.n_hidden * per_unit,
        f"Training {settings.n_hidden:,} units on {n_features:,} features",
        "Lower n_hidden or n_init.",
    )
