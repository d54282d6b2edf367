"""Move and scale points so that their kernel values lose as few digits as possible."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxclf._core.pytrees import pytree
from jaxclf._core.sharding import place_rows
from jaxclf._core.tiling import aligned_empty
from jaxclf._tuning.svc import CENTRE_SAMPLE, DIRECT_DIFFERENCE_NORM
from jaxclf.kernels import RBF, Kernel, Linear
from jaxclf.svc._operators import Computed


@pytree
class DirectRBF(RBF):
    """The RBF kernel from differences: slow, but in float64 exact however far apart points lie."""

    def between(self, A: Array, a_norms: Array, B: Array, b_norms: Array) -> Array:
        return jnp.exp(-self.norms(A[:, None] - B))

    def error_scale(self, norms: Any, largest_norm: Any) -> Any:
        return np.full_like(norms, 2)


def can_centre(kernel: Kernel) -> bool:
    """Whether moving all rows alike leaves α as it is. For `Linear`, that is because Σβ = 0."""
    return kernel.shift_invariant or isinstance(kernel, Linear)


class Frame(NamedTuple):
    """``kernel`` on (rows - origin) × stretch stands in for the caller's kernel on the rows."""

    kernel: Kernel
    origin: np.ndarray
    stretch: np.ndarray

    def place(self, X: Array) -> Computed:
        X = (X.astype(jnp.float64) - self.origin) * self.stretch
        return Computed(X, self.kernel.norms(X), self.kernel)


@np.errstate(over="ignore", invalid="ignore")  # overflow is reported later, as a status
def framed(X: np.ndarray, kernel: Kernel, size: int, mesh: Mesh | None) -> tuple[Frame, Computed]:
    """A good frame for ``X``, and ``X`` in it: on the device, in float64, padded to ``size``."""
    nowhere = np.zeros(X.shape[1])
    # A median, since one far row would drag the mean away from all the others.
    sample = X[:: max(len(X) // CENTRE_SAMPLE, 1)].astype(np.float64)
    origin = np.median(sample, axis=0) if can_centre(kernel) else nowhere
    # With gamma inside the rows, they are of a size that float32 can hold.
    frame = Frame(_without_gamma(kernel), origin, np.sqrt(nowhere + kernel.gamma))
    # The same as frame.place, but in one buffer and with nothing to compile.
    rows = aligned_empty((size, X.shape[1]), np.float64)
    rows[len(X) :] = 0
    np.subtract(X, origin, out=rows[: len(X)])
    rows *= frame.stretch
    norms = np.einsum("ij,ij->i", rows, rows)
    if isinstance(kernel, RBF) and not norms.max() <= DIRECT_DIFFERENCE_NORM:
        frame, rows[: len(X)] = Frame(DirectRBF(kernel.gamma), nowhere, nowhere + 1), X
    return frame, Computed(place_rows(rows, mesh), place_rows(norms, mesh), frame.kernel)


def _without_gamma(kernel: Any) -> Kernel:
    return kernel if isinstance(kernel, Linear) else dataclasses.replace(kernel, gamma=None)
