"""The host driver for training: scale the rows, descend in chunks, and keep the best start."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxclf._core.memory import require_memory
from jaxclf._core.monitor import Monitor
from jaxclf._status import Status
from jaxclf._tuning import basis as tuning
from jaxclf.basis import _scaling
from jaxclf.basis._data import Data, shuffled, stays_sparse
from jaxclf.basis._dense_table import DenseTable
from jaxclf.basis._epochs import Epochs
from jaxclf.basis._params import Params, from_draws
from jaxclf.basis._plan import Plan
from jaxclf.basis._scaling import Scaling
from jaxclf.basis._sparse_table import SparseTable
from jaxclf.basis._stopping import Validation
from jaxclf.basis._table import Table


class Model(NamedTuple):
    """All that later training and prediction need, in NumPy."""

    params: Params
    """For raw rows, in float64."""
    scaling: Scaling
    rows_seen: int
    optimizer_state: list[np.ndarray]
    """The leaves of Adam's state if training is meant to go on, and otherwise empty."""


class Outcome(NamedTuple):
    model: Model
    status: Status
    costs: list[float]
    validation_losses: list[float]
    final_cost: float


def train(
    data: Data,
    held_out: Data | None,
    n_classes: int,
    plan: Plan,
    previous: Model | None,
    rng: np.random.Generator,
    monitor: Monitor,
    mesh: Mesh | None,
) -> Outcome:
    """Train by a resolved ``plan``, from the ``previous`` model if there is one."""
    if plan.solver == "lbfgs" and stays_sparse(data.X):
        raise ValueError("solver='lbfgs' cannot train on wide sparse rows; use solver='adam'.")
    _require_room(data, n_classes, plan)
    # The recipe is chaotic, so only float64 follows it for long.
    dtype = np.float64 if plan.is_textbook else np.float32
    # Its own generator keeps the start apart from the number of rows.
    data = shuffled(data, rng.spawn(1)[0])
    scaling, params = _first_params(data, n_classes, plan, previous, rng, dtype)

    def tabulate(data: Data, batch_size: int) -> Table:
        if stays_sparse(data.X):
            return SparseTable(data, scaling, batch_size, n_classes, dtype)
        return DenseTable(data, scaling, batch_size, n_classes, dtype, mesh)

    table = tabulate(data, plan.batch_size)
    moments = previous.optimizer_state if previous is not None and plan.keeps_moments else []
    epochs = Epochs(table, plan, params, moments, monitor)
    # Choosing among starts takes every row.
    probed = table.n_batches if len(params.V) > 1 else min(table.n_batches, tuning.PROBED_BATCHES)
    first_costs = table.mean_cost(epochs.state.params, epochs.l2, probed)

    validation = None
    if held_out is not None:
        validation = Validation(
            tabulate(held_out, tuning.VALIDATION_BATCH), params, plan.tol, plan.n_iter_no_change
        )
    status = epochs.run(validation, rng)

    params = epochs.state.params if validation is None else validation.best
    final_costs = np.nan_to_num(
        table.mean_cost(params, epochs.l2, probed), nan=np.inf, posinf=np.inf
    )
    best = int(np.argmin(final_costs if validation is None else validation.lowest))
    # One part of a longer training may well rise a little, but not by the cost of guessing.
    is_part = previous is not None or plan.keeps_moments
    ceiling = first_costs[best] + (math.log(n_classes) if is_part else 0)
    if not final_costs[best] <= min(ceiling, np.finfo(dtype).max):
        status = Status.DIVERGED

    def of_best(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: np.array(np.asarray(leaf)[best], order="C"), tree)

    kept_state = jax.tree.leaves(epochs.state.opt_state) if plan.keeps_moments else []
    with np.errstate(invalid="ignore"):
        for_raw_rows = _scaling.fold(of_best(params), scaling)
    rows_seen = len(data.rows) + (0 if previous is None else previous.rows_seen)
    model = Model(for_raw_rows, scaling, rows_seen, of_best(kept_state))
    losses = [] if validation is None else [float(row[best]) for row in validation.losses]
    costs = [float(row[best]) for row in epochs.costs]
    return Outcome(model, status, costs, losses, float(final_costs[best]))


def _require_room(data: Data, n_classes: int, plan: Plan) -> None:
    n_rows, n_features = len(data.rows), data.X.shape[1]
    table = 0.0 if stays_sparse(data.X) else 4.0 * n_rows * n_features
    require_memory(table, f"A scaled copy of {n_rows:,} rows", "Use partial_fit on parts of X.")
    per_unit = tuning.PARAMETER_COPIES[plan.solver] * (n_features + n_classes)
    per_unit += 3 * tuning.SMALLEST_TILE  # Z, T and D
    require_memory(
        table + 4.0 * plan.n_init * plan.n_hidden * per_unit,
        f"Training {plan.n_hidden:,} units on {n_features:,} features",
        "Lower n_hidden or n_init.",
    )


def _first_params(
    data: Data,
    n_classes: int,
    plan: Plan,
    previous: Model | None,
    rng: np.random.Generator,
    dtype: Any,
) -> tuple[Scaling, Params]:
    """The scaling, and the parameters for scaled rows with a leading axis of starts."""
    n_features = data.X.shape[1]
    if previous is not None:
        scaling = _scaling.extended(previous.scaling, data)
        starts = [_scaling.unfold(previous.params, scaling)]
        if plan.is_stream and plan.standardize and previous.rows_seen < tuning.PROVISIONAL_ROWS:
            # After unfolding, so that units which a narrow scale made steep are flattened with it.
            scaling = _scaling.widened(scaling, data)
    else:
        scaling = _scaling.measure(data) if plan.standardize else _scaling.identity(n_features)
        starts = [
            from_draws(rng.random, n_features, plan.n_hidden, n_classes, plan.activation, plan.init)
            for _ in range(plan.n_init)
        ]
    params = jax.tree.map(lambda *leaves: np.array(leaves, dtype), *starts)
    return scaling, dataclasses.replace(params, V=params.V * (scaling.factor != 0))
