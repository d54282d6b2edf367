"""Where the driver's kernel values come from.

A source serves batches of problems. ``rows[p]`` lists the rows of problem p, and all other indices
are positions in that list.
"""

from typing import NamedTuple, Protocol

import numpy as np

from jaxclf.kernels import Kernel
from jaxclf.svc._working_set import Advance


class Scales(NamedTuple):
    """The rounding error in kernel values, in epsilons, for each row and its padding."""

    worst: np.ndarray
    """Against any other row."""
    own: np.ndarray
    """Against a row of its own size."""
    typical: float


@np.errstate(over="ignore", invalid="ignore")  # reported later, as a status
def scales_of(kernel: Kernel, norms: np.ndarray, n_rows: int) -> Scales:
    own = kernel.error_scale(norms, norms)
    return Scales(kernel.error_scale(norms, norms.max()), own, np.median(own[:n_rows]))


class Source(Protocol):
    n_rows: int
    scales: Scales
    fits_float32: bool
    """Whether ``scales`` hold in float32 too."""
    workers: int
    """Threads that may use the source at once."""
    row_width: int
    """Numbers that a problem holds on the device for each of its rows."""
    masks_rows: bool
    """Whether every problem must list all rows, in order, and mask those it does not use."""

    def solver(self, rows: np.ndarray, dtype: np.dtype, easy: bool) -> Advance: ...

    def products(self, rows: np.ndarray, wanted: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """Kβ in float64 where ``wanted``; other entries mean nothing."""


class Limits(NamedTuple):
    cache_bytes: float
    shrinking: bool
