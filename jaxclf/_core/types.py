"""Names for the kinds of array that pass between the layers."""

from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

# Both are Any because SciPy has no types and NumPy's and JAX's do not mix; the names tell readers.
Rows: TypeAlias = Any
"""What a driver takes as data: a 2-D NumPy or JAX array of any real dtype, or a CSR matrix."""

Numeric: TypeAlias = Any
"""What a pure function takes: a JAX or NumPy array, a Python number or a list of numbers."""


def namespace(array: Any) -> Any:
    return np if isinstance(array, np.ndarray | np.generic) else jnp
