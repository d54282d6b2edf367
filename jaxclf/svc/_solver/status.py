"""The one rule for how a fit ends."""

from typing import Any

from jaxclf._status import Status
from jaxclf.svc._solver.arrays import namespace
from jaxclf.svc._solver.block import MOST_STEPS
from jaxclf.svc._solver.dual import Dual

OPEN = -1
"""The status of a problem that is still being solved."""

# Aim a little inside tol, so that rounding seldom forces another round.
TOL_MARGIN = 0.8
# In units of the margin.
_WIDEST_BLUR = 3e-3


def stall_steps(n_rows: int) -> int:
    """Steps after which a problem is given up."""
    return min(400 * (1000 + n_rows), MOST_STEPS)


def aim(tol: Any, allowance: Any) -> Any:
    """The violation for the next round to reach."""
    return TOL_MARGIN * namespace(allowance).maximum(tol - allowance, tol / 4)


def margin_is_lost(noise: Any, dual: Dual) -> Any:
    """Whether a hard margin's multipliers have grown until rounding blurs the margin itself.

    Without a margin they grow for ever, so this is how overlapping classes show.
    """
    return (noise > _WIDEST_BLUR) & dual.is_hard


def ending(
    dual: Dual,
    violation: Any,
    allowance: Any,
    tol: Any,
    stuck: Any,
    steps: Any,
    limits: Any,
    overflows: Any,
) -> Any:
    """The first ending that applies, or `OPEN`.

    ``violation`` is recomputed from scratch, and ``allowance`` is for the rounding in that.
    ``stuck`` says that rounds have stopped gaining. ``limits`` are the steps that the caller allows
    and those after which a problem has stalled. ``overflows`` says that kernel values do.
    """
    xp, (max_steps, stall) = namespace(violation), limits
    stuck = stuck | (violation <= xp.maximum(allowance, tol) / 4)
    # The two margins are 2 apart, so such a violation leaves a row on the wrong side.
    overlaps = dual.is_hard & (violation + allowance >= 2) & (stuck | (steps >= stall))
    has_blown_up = xp.isnan(violation) | ~xp.isfinite(allowance)
    endings = {
        Status.DIVERGED: overflows | (has_blown_up & ~dual.is_hard),
        Status.CONVERGED: xp.maximum(violation, 0) + allowance <= tol,
        Status.NOT_SEPARABLE: overlaps | has_blown_up | margin_is_lost(allowance, dual),
        Status.STEP_LIMIT: steps >= max_steps,
        Status.STALLED: steps >= stall,
        Status.PRECISION_LIMIT: stuck,
    }
    return xp.select(list(endings.values()), list(map(int, endings)), OPEN).astype("int32")
