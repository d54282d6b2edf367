"""Where the driver's kernel values come from."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from jaxclf.kernels import Kernel
from jaxclf.svc._advance import Advance


class Scales(NamedTuple):
    """The rounding error in kernel values, in epsilons, for each row and its padding."""

    worst: np.ndarray
    """Against any other row; infinite if that is not known."""
    own: np.ndarray
    """Against a row of its own size."""
    typical: float


@np.errstate(over="ignore", invalid="ignore")  # reported later, as a status
def scales_of(kernel: Kernel, norms: np.ndarray, n_rows: int) -> Scales:
    own = kernel.error_scale(norms, norms)
    return Scales(kernel.error_scale(norms, norms.max()), own, np.median(own[:n_rows]))


Products = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From a mask and β, Kβ in float64 where the mask is set; other entries mean nothing."""


class Access(NamedTuple):
    """The kernel values of one batch of problems. Indices are positions in a problem's rows."""

    solver: Callable[[np.dtype, bool], Advance]
    """For a dtype, and for easy problems or not."""
    products: Products


class Source(Protocol):
    n_rows: int
    scales: Scales
    fits_float32: bool
    """Whether ``scales`` hold in float32 too."""
    separated: bool
    """Whether large problems are expected to have few support vectors."""
    workers: int
    """Threads that may use the source at once."""
    masks_rows: bool
    """Whether every problem must list all rows, in order, and mask those it does not use."""

    def row_width(self, n_rows: int) -> int:
        """Numbers that a problem of so many rows holds on the device, for each of them."""

    def access(self, rows: np.ndarray) -> Access:
        """``rows[p]`` lists the rows of problem p."""


class Limits(NamedTuple):
    cache_bytes: float
    shrinking: bool
