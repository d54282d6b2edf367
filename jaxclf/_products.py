"""The one matrix product."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def matmul(a: Array, b: Array, result_dtype: Any = None) -> Array:
    """``a @ b`` at the dtype's full precision; a GPU's default keeps about three digits."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST, preferred_element_type=result_dtype)


def row_products(a: Array, b: Array) -> Array:
    """``a @ b.T`` at full precision, without forming the transpose."""
    return jnp.einsum("ik,jk->ij", a, b, precision=lax.Precision.HIGHEST)
