"""Kernels as pytrees: ``kernel(A, B)`` is the matrix of k(a, b) over the rows of A and B.

Their parameters are traced, so a new ``gamma`` compiles nothing and can be differentiated.
``gamma`` is one number, or one for each feature.

Every kernel is a function of the weighted product Σ γ a b and the two weighted squared norms. That
function takes NumPy arrays too, so products of sparse rows go through the same formulas.
"""

import abc
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxclf._core.checks import Faults, as_matrix, checked, finite
from jaxclf._core.products import row_products
from jaxclf._core.pytrees import pytree, static
from jaxclf._core.types import Numeric

__all__ = ["RBF", "Kernel", "Linear", "Polynomial", "Sigmoid"]


class Kernel(abc.ABC):
    """The base of the four kernels. For another kernel, give `SVC` a function."""

    gamma: Any
    """None, inside the library, means that the rows are already weighted."""
    shift_invariant: ClassVar[bool] = False
    """Whether moving all rows alike leaves the values as they are."""

    def __call__(self, A: Numeric, B: Numeric) -> Array:
        return _matrix(self, A, B)

    @abc.abstractmethod
    def from_products(self, products: Any, left_norms: Any, right_norms: Any) -> Any:
        """The kernel's values, elementwise."""

    @abc.abstractmethod
    def error_scale(self, norms: Any, largest_norm: Any) -> Any:
        """For each row, the size of the rounding error in any of its values, in epsilons."""

    def norms(self, X: Array) -> Array:
        """The weighted squared norm of each row."""
        return (self._weigh(X) * X).sum(-1)

    def between(self, A: Array, a_norms: Array, B: Array, b_norms: Array) -> Array:
        """The matrix for rows whose norms are known, unchecked."""
        A, B = (self._weigh(A), B) if len(A) < len(B) else (A, self._weigh(B))
        return self.from_products(row_products(A, B), a_norms[:, None], b_norms)

    def faults(self, n_features: int) -> Faults:
        """What is wrong with the parameters, for data of this width."""
        gamma = jnp.asarray(self.gamma)
        if gamma.shape not in [(), (n_features,)]:
            raise ValueError(
                f"gamma must be one number or one for each of the {n_features} features; "
                f"got shape {gamma.shape}."
            )
        return {
            **finite("gamma", gamma),
            "gamma must not be negative.": (gamma < 0).any(),
            **finite("coef0", jnp.asarray(getattr(self, "coef0", 0.0))),
        }

    def _weigh(self, X: Array) -> Array:
        return X if self.gamma is None else X * jnp.asarray(self.gamma, X.dtype)


@pytree
class Linear(Kernel):
    """k(a, b) = a·b"""

    gamma: ClassVar[float] = 1.0  # type: ignore[misc]

    def from_products(self, products: Any, left_norms: Any, right_norms: Any) -> Any:
        return products

    def error_scale(self, norms: Any, largest_norm: Any) -> Any:
        return norms**0.5 * largest_norm**0.5


@pytree
class RBF(Kernel):
    """k(a, b) = exp(-γ ‖a - b‖²)"""

    gamma: Numeric = 1.0
    shift_invariant: ClassVar[bool] = True

    def from_products(self, products: Any, left_norms: Any, right_norms: Any) -> Any:
        xp = products.__array_namespace__()
        return xp.exp(xp.minimum(2 * products - left_norms - right_norms, 0))

    def error_scale(self, norms: Any, largest_norm: Any) -> Any:
        # Only near rows, whose norms are alike, give values large enough to carry an error.
        return 2 + 3 * norms


@pytree
class Polynomial(Kernel):
    """k(a, b) = (γ a·b + coef0) ** degree. ``degree`` is static."""

    gamma: Numeric = 1.0
    coef0: Numeric = 0.0
    degree: int = static(default=3)

    def from_products(self, products: Any, left_norms: Any, right_norms: Any) -> Any:
        return _shifted(products, self.coef0) ** self.degree

    def error_scale(self, norms: Any, largest_norm: Any) -> Any:
        largest_base = _shifted(norms**0.5 * largest_norm**0.5, abs(self.coef0))
        return (1 + self.degree) * largest_base**self.degree

    def faults(self, n_features: int) -> Faults:
        if self.degree < 0 or self.degree != int(self.degree):
            raise ValueError(f"degree must be a whole number, 0 or more; got {self.degree}.")
        return super().faults(n_features)


@pytree
class Sigmoid(Kernel):
    """k(a, b) = tanh(γ a·b + coef0). It is not positive definite, so optima may be local."""

    gamma: Numeric = 1.0
    coef0: Numeric = 0.0

    def from_products(self, products: Any, left_norms: Any, right_norms: Any) -> Any:
        return products.__array_namespace__().tanh(_shifted(products, self.coef0))

    def error_scale(self, norms: Any, largest_norm: Any) -> Any:
        return 2 + norms**0.5 * largest_norm**0.5


def _shifted(values: Any, coef0: Numeric) -> Any:
    return values + values.__array_namespace__().asarray(coef0, dtype=values.dtype)


@checked()
def _matrix(kernel: Kernel, A: Numeric, B: Numeric) -> tuple[Array, Faults]:
    A = as_matrix("A", A)
    B = as_matrix("B", B, A.shape[1])
    faults = finite("A", A) | finite("B", B) | kernel.faults(A.shape[1])
    if kernel.shift_invariant:
        A, B = A - B.mean(0), B - B.mean(0)
    return kernel.between(A, kernel.norms(A), B, kernel.norms(B)), faults
