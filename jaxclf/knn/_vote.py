"""The vote among neighbours. Each function takes NumPy or JAX arrays of (queries, neighbours)."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxclf.knn._metrics import power_of_two_below

Weights: TypeAlias = str | Callable[[Any], Any] | None

TIE_BREAKS = ("lowest", "nearest")
BAD_WEIGHTS = (
    "All neighbors of some sample are getting zero weights, or one has a negative or NaN weight. "
    "Change weights, class_weight or the metric."
)


def neighbor_weights(distances: Any, weights: Weights) -> Any:
    """How much each neighbour's vote counts. Where some count infinitely, only they vote."""
    xp = distances.__array_namespace__()
    if weights in (None, "uniform"):
        return xp.ones_like(distances)
    if callable(weights):
        values = xp.asarray(weights(distances), dtype=distances.dtype)
        if values.shape != distances.shape:
            raise ValueError(
                f"weights must return the shape of its distances, {distances.shape}; "
                f"got {values.shape}."
            )
    elif weights == "distance":
        is_zero = xp.abs(distances) < xp.finfo(distances.dtype).tiny
        apart = xp.where(is_zero, 1, distances)
        # Only ratios matter. In this unit, neither a sum of weights nor a derivative overflows.
        unit = power_of_two_below(xp.abs(apart).min(axis=1, keepdims=True))
        with np.errstate(over="ignore"):
            values = xp.where(is_zero, xp.inf, 1 / (apart * (1 / unit)))
    else:
        raise ValueError(f"weights must be 'uniform', 'distance' or a function; got {weights!r}.")
    is_infinite = values == xp.inf
    return xp.where(is_infinite.any(axis=1, keepdims=True), is_infinite, values)


def tally(codes: Any, weights: Any, n_classes: int) -> Any:
    """The (queries, classes) sums of the weights."""
    if isinstance(codes, np.ndarray):
        cells = codes + n_classes * np.arange(len(codes))[:, None]
        sums = np.bincount(cells.ravel(), weights.ravel(), minlength=len(codes) * n_classes)
        return sums.reshape(-1, n_classes)
    # A scatter-add is not repeatable on a GPU.
    return jnp.where(codes[..., None] == jnp.arange(n_classes), weights[..., None], 0).sum(axis=1)


def running_tallies(
    codes: np.ndarray, distances: np.ndarray, weights: Weights, n_classes: int
) -> Iterator[np.ndarray]:
    """`tally` of the first 1, 2, ... neighbours; each is overwritten by the next."""
    if callable(weights):  # it may weigh a neighbour by the others' distances too
        for k in range(1, codes.shape[1] + 1):
            yield tally(codes[:, :k], neighbor_weights(distances[:, :k].copy(), weights), n_classes)
        return
    sums, queries = np.zeros((len(codes), n_classes)), np.arange(len(codes))
    for code, weight in zip(codes.T, neighbor_weights(distances, weights).T, strict=True):
        sums[queries, code] += weight
        yield sums


def is_void(weights: Any, votes: Any) -> Any:
    """Whether any query's vote means nothing; see `BAD_WEIGHTS`."""
    return ~((weights >= 0).all() & (votes.sum(axis=1) > 0).all())


def winners(votes: Any, codes: Any, tie_break: str) -> Any:
    """The class with the most votes: among equals the lowest, or that of the nearest neighbour."""
    if tie_break not in TIE_BREAKS:
        raise ValueError(f"tie_break must be one of {TIE_BREAKS}; got {tie_break!r}.")
    if tie_break == "lowest":
        return votes.argmax(axis=1)
    xp = votes.__array_namespace__()
    first_best = xp.take_along_axis(votes, codes, axis=1).argmax(axis=1, keepdims=True)
    return xp.take_along_axis(codes, first_best, axis=1)[:, 0]


def shares(votes: Any) -> Any:
    return votes / votes.sum(axis=1, keepdims=True)
