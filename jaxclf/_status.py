"""How a fit ended."""

import enum


class Status(enum.IntEnum):
    """How a fit ended. Results hold it as an int32 array: ``model.status == Status.CONVERGED``."""

    CONVERGED = 0
    """The result is finite and the stopping test, recomputed from scratch, holds."""
    STEP_LIMIT = 1
    """The allowed steps were taken; the result is finite."""
    TIME_LIMIT = 2
    """``max_time`` ran out; the result is finite."""
    PRECISION_LIMIT = 3
    """Rounding hides any further progress: scale the data, loosen ``tol`` or use float64."""
    STALLED = 4
    """Progress became too slow ever to reach ``tol``: scale the data or regularise more."""
    NOT_SEPARABLE = 5
    """There is no hard margin that this precision can resolve: use a finite ``C``."""
    DIVERGED = 6
    """A value overflowed, or the cost ended above its start."""
    INVALID_INPUT = 7
    """An input was refused under a trace, where nothing can be raised; floats are NaN."""
