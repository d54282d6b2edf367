"""The pure functions: the whole ladder of attempts inside one trace."""

import functools
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxclf._core.checks import Faults, as_matrix, as_vector, checked, class_indices, finite
from jaxclf._core.tiling import map_tiles, pad_rows, round_up
from jaxclf._core.types import Numeric
from jaxclf._tuning import knn as tuning
from jaxclf.knn import _vote
from jaxclf.knn._metrics import (
    INFINITE_DISTANCE,
    NAN_DISTANCE,
    Metric,
    MetricLike,
    distances,
    resolve,
)
from jaxclf.knn._plans import Plan
from jaxclf.knn._search import (
    Index,
    Neighbors,
    attempt,
    fit_sketches,
    in_order,
    nearest,
    plans_for,
)


@checked("metric", "p")
def build(X: Numeric, *, metric: MetricLike = "euclidean", p: float = 2) -> tuple[Index, Faults]:
    """Check and prepare training rows once. The result stands for ``X`` in the other functions."""
    return _as_index(X, metric, p)


@checked("k", "metric", "p")
def search(
    X: Index | Numeric, queries: Numeric, k: int, *, metric: MetricLike | None = None, p: float = 2
) -> tuple[Neighbors, Faults]:
    """The ``k`` rows of ``X`` nearest to each query, ordered by distance and then by index.

    ``metric`` defaults to that of an `Index`, and otherwise to "euclidean"; ``p`` is the power of
    "minkowski". The distances are differentiable in ``X`` and ``queries``.

    >>> search([[0.0], [1.0], [3.0]], [[2.5]], k=2).indices.tolist()
    [[2, 1]]
    """
    return _search(X, queries, k, metric, p)


@checked("k", "metric", "p", "weights", "tie_break")
def predict(
    X: Index | Numeric,
    y: Numeric,
    queries: Numeric,
    k: int,
    *,
    metric: MetricLike | None = None,
    p: float = 2,
    weights: _vote.Weights = "uniform",
    tie_break: str = "lowest",
) -> tuple[Array, Faults]:
    """The label, any integer of ``y``, that wins the vote of each query's ``k`` neighbours."""
    y, neighbors, strengths, faults = _consult(X, y, queries, k, metric, p, weights)

    def elect(tile: tuple[Array, Array]) -> tuple[Array, Array]:
        labels, strengths = tile
        # The number of classes is not static, so each query ranks the labels that it sees.
        ranks = (labels[:, None, :] < labels[:, :, None]).sum(axis=2)
        votes = _vote.tally(ranks, strengths, k)
        winner = (ranks == _vote.winners(votes, ranks, tie_break)[:, None]).argmax(axis=1)
        return labels[jnp.arange(len(labels)), winner], votes

    tile = max(tuning.BLOCK_VALUES // k**2, 1)
    predicted, votes = map_tiles(elect, (y[neighbors.indices], strengths), tile)
    faults["y must hold integer labels."] = ~(jnp.isfinite(y) & (y == jnp.round(y * 1))).all()
    return predicted, {**faults, _vote.BAD_WEIGHTS: _vote.is_void(strengths, votes)}


@checked("k", "n_classes", "metric", "p", "weights")
def predict_proba(
    X: Index | Numeric,
    y: Numeric,
    queries: Numeric,
    k: int,
    *,
    n_classes: int,
    metric: MetricLike | None = None,
    p: float = 2,
    weights: _vote.Weights = "uniform",
) -> tuple[Array, Faults]:
    """Each class's share of the vote, for labels ``0..n_classes-1``."""
    if not isinstance(n_classes, Integral) or n_classes < 1:
        raise ValueError(f"n_classes must be a positive integer; got {n_classes}.")
    y, neighbors, strengths, faults = _consult(X, y, queries, k, metric, p, weights)
    votes = map_tiles(
        lambda tile: _vote.tally(tile[0], tile[1], n_classes),
        (y[neighbors.indices], strengths),
        max(tuning.BLOCK_VALUES // (k * n_classes), 1),
    )
    faults |= class_indices(y * 1, n_classes)
    return _vote.shares(votes), {**faults, _vote.BAD_WEIGHTS: _vote.is_void(strengths, votes)}


def _consult(
    X: Any, y: Numeric, queries: Numeric, k: int, metric: Any, p: float, weights: _vote.Weights
) -> tuple[Array, Neighbors, Array, Faults]:
    neighbors, faults = _search(X, queries, k, metric, p)
    y = as_vector("y", y, len(X.rows if isinstance(X, Index) else X))
    return y, neighbors, _vote.neighbor_weights(neighbors.distances, weights), faults


def _as_index(X: Any, metric: MetricLike | None, p: float) -> tuple[Index, Faults]:
    if p != 2 and metric != "minkowski":
        raise ValueError(f"p={p} applies only with metric='minkowski'; got metric={metric!r}.")
    if not isinstance(X, Index):
        X = as_matrix("X", X)
        chosen = resolve("euclidean" if metric is None else metric, p)
        if chosen.name == "precomputed" and X.shape[0] != X.shape[1]:
            raise ValueError(f"Precomputed distances X must be square; got shape {X.shape}.")
        n_rows = jnp.int32(len(X))
        return Index(X, n_rows, fit_sketches(X, n_rows, chosen), None, *chosen), finite("X", X)
    if metric is not None and resolve(metric, p) != (X.metric, X.p):
        raise ValueError(
            f"The index was built for the metric {X.metric!r} (p={X.p}); leave metric out."
        )
    # An index that was refused under a trace has NaN in every float.
    return X, finite("X", X.rows[:1])


def _search(X: Any, queries: Numeric, k: int, metric: Any, p: float) -> tuple[Neighbors, Faults]:
    index, faults = _as_index(X, metric, p)
    queries = as_matrix("queries", queries, index.rows.shape[1])
    if not isinstance(k, Integral) or not 1 <= k <= len(index.rows):
        raise ValueError(f"k must be an integer from 1 to the {len(index.rows)} rows; got {k}.")
    faults |= finite("queries", queries)

    if index.metric == "precomputed":
        faults["Precomputed distances must not be negative."] = (queries < 0).any()
        matrix = lax.stop_gradient(queries).T
        rows = lax.broadcasted_iota(jnp.int32, matrix.shape, 0)
        indices = in_order(nearest(matrix, rows, jnp.int32(k), k)).indices
        return Neighbors(jnp.take_along_axis(queries, indices, axis=1), indices), faults

    is_valid = ~jnp.array(list(faults.values())).any()
    found, indices = _climb(*lax.stop_gradient((index, queries)), k, is_valid)
    faults[NAN_DISTANCE] = (found == -jnp.inf).any()
    if not callable(index.metric):
        faults[INFINITE_DISTANCE] = (found == jnp.inf).any()
    found = _differentiable(Metric(index.metric, index.p), found, indices, index.rows, queries)
    return Neighbors(found, indices), faults


def _climb(index: Index, queries: Array, k: int, is_valid: Array) -> Neighbors:
    """Give the queries that each plan leaves undecided to the next."""
    dtype = jnp.promote_types(index.rows.dtype, queries.dtype)

    def try_plan(plan: Plan, tile: Array) -> tuple[Neighbors, Array]:
        candidates, decided = attempt(index, tile, jnp.int32(k), plan, dtype)
        return Neighbors(*(part[:, :k] for part in in_order(candidates))), decided

    def retry(plan: Plan, state: tuple[Neighbors, Array]) -> tuple[Neighbors, Array]:
        tile = min(plan.query_tile, tuning.RETRY_TILE, len(queries))
        waiting = jnp.argsort(state[1], stable=True)
        waiting = pad_rows(waiting, round_up(len(waiting), tile)).reshape(-1, tile)

        def redo(number: Array, state: Any) -> Any:
            chosen = waiting[number]
            fresh = try_plan(plan, queries[chosen])
            return jax.tree.map(lambda old, new: old.at[chosen].set(new), state, fresh)

        return lax.fori_loop(0, -(-(~state[1] & is_valid).sum() // tile), redo, state)

    first, *later = plans_for(index, k)
    state = map_tiles(functools.partial(try_plan, first), queries, first.query_tile)
    for plan in later:
        state = retry(plan, state)
    return state[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(
    metric: Metric, found: Array, indices: Array, X: Array, queries: Array
) -> Array:
    """``found`` as a function of the points, between which the neighbours do not change."""
    return found


@_differentiable.defjvp
def _distance_tangents(metric: Metric, primals: Any, tangents: Any) -> tuple[Array, Array]:
    found, indices, X, queries = primals

    def recompute(X: Array, queries: Array) -> Array:
        def for_tile(tile: tuple[Array, Array, Array]) -> Array:
            a, b, is_zero = tile[0][:, None], X[tile[1]], tile[2] == 0
            # Where the distance has a kink, the derivative is 0 and not NaN.
            is_kink = is_zero[..., None] | ((a == b) & ((metric.p or 2) <= 1))
            is_kink &= metric.name != "sqeuclidean"
            a, b = (jnp.where(is_kink, lax.stop_gradient(side), side) for side in (a, b))
            fresh = distances(metric, a, b, found.dtype)
            return jnp.where(is_kink.all(axis=2), 0, fresh)

        tile = max(tuning.BLOCK_VALUES // (indices.shape[1] * X.shape[1]), 1)
        return map_tiles(for_tile, (queries, indices, lax.stop_gradient(found)), tile)

    primal = _differentiable(metric, *primals)
    return primal, jax.jvp(recompute, (X, queries), tangents[2:])[1]
