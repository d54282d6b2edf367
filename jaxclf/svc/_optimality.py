"""The dual's optimality conditions, for NumPy or JAX vectors or batches of them.

The variables are β = y ⊙ α, so the dual is ½ βᵀKβ - yᵀβ over ``lower ≤ β ≤ upper`` and Σβ = 0, and
its gradient is Kβ - y. A row whose bounds are equal is masked: it takes no part in anything.
"""

from typing import Any

# In units of the margin.
_WIDEST_BLUR = 1e-3


def bounds(y: Any, C: Any) -> tuple[Any, Any]:
    xp = y.__array_namespace__()
    return xp.where(y < 0, -C, 0), xp.where(y > 0, C, 0)


def is_free(beta: Any, lower: Any, upper: Any) -> Any:
    return (beta > lower) & (beta < upper)


def extremes(beta: Any, gradient: Any, lower: Any, upper: Any) -> tuple[Any, Any]:
    """The largest gradient among β that may fall, and the smallest among β that may rise."""
    xp = gradient.__array_namespace__()
    return (
        xp.where(beta > lower, gradient, -xp.inf).max(-1),
        xp.where(beta < upper, gradient, xp.inf).min(-1),
    )


def violation(beta: Any, gradient: Any, lower: Any, upper: Any) -> Any:
    """How far β is from optimal; at the optimum it is zero or less."""
    falling, rising = extremes(beta, gradient, lower, upper)
    return falling - rising


def midpoint(beta: Any, gradient: Any, lower: Any, upper: Any) -> Any:
    """The middle of the two extremes, or the only one there is."""
    xp = gradient.__array_namespace__()
    ends = xp.stack(extremes(beta, gradient, lower, upper))
    present = ~xp.isinf(ends)
    return xp.where(present, ends, 0).sum(0) / xp.maximum(present.astype(ends.dtype).sum(0), 1)


def intercept(beta: Any, gradient: Any, lower: Any, upper: Any) -> Any:
    """The mean over free rows, or the middle of the feasible interval if none is free."""
    xp = gradient.__array_namespace__()
    free = is_free(beta, lower, upper)
    count = free.astype(gradient.dtype).sum(-1)
    mean = xp.where(free, gradient, 0).sum(-1) / xp.maximum(count, 1)
    return -xp.where(count > 0, mean, midpoint(beta, gradient, lower, upper))


def add_within(x: Any, delta: Any, lower: Any, upper: Any, precision: Any) -> Any:
    """``x + delta``, exactly on a bound wherever only rounding at ``precision`` keeps it off."""
    xp = x.__array_namespace__()
    slack = 4 * xp.finfo(precision).eps * abs(delta)
    at_lower, at_upper = delta - slack <= lower - x, delta + slack >= upper - x
    return xp.where(at_lower, lower, xp.where(at_upper, upper, xp.clip(x + delta, lower, upper)))


def balance(beta: Any, lower: Any, upper: Any) -> Any:
    """Make β feasible: clip it, then move its free rows if they suffice, or else shrink a class.

    Unlike a projection, this leaves zeros at zero, so it adds no support vectors.
    """
    xp = beta.__array_namespace__()
    beta = xp.clip(beta, lower, upper)
    excess = beta.sum(-1, keepdims=True)
    heavy = xp.maximum(beta * xp.sign(excess), 0)
    room = xp.minimum(xp.where(excess > 0, beta - lower, upper - beta), abs(beta))
    room = xp.where(is_free(beta, lower, upper), room, 0)
    # A row that only the sum's rounding keeps off its bound would count as free, and so decide the
    # intercept. None is lifted for that little, and none is left short by it.
    rounding = 4 * xp.finfo(beta.dtype).eps * heavy.sum(-1, keepdims=True)
    share = xp.where(room.sum(-1, keepdims=True) + rounding >= abs(excess), room, heavy)
    total = share.sum(-1, keepdims=True)
    taken = xp.where(
        total > abs(excess) + rounding, excess / xp.where(total > 0, total, 1), xp.sign(excess)
    )
    return add_within(beta, -taken * share, lower, upper, beta.dtype)


def margin_is_lost(noise: Any, upper: Any) -> Any:
    """Whether a hard margin's multipliers have grown until rounding blurs the margin itself.

    Without a margin they grow for ever, so this is how overlapping classes show.
    """
    return (noise > _WIDEST_BLUR) & (upper.max(-1) == float("inf"))


def overlaps(found_violation: Any, upper: Any) -> Any:
    """Whether a hard margin's β leaves a row on the wrong side: the two margins are 2 apart."""
    return (found_violation >= 2) & (upper.max(-1) == float("inf"))
