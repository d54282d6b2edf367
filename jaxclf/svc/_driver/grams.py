"""Choose where kernel values come from."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax.sharding import Mesh
from scipy import sparse

from jaxclf._core import devices, workers
from jaxclf._core.forms import ProductForm
from jaxclf._core.tiling import dense, is_thin
from jaxclf._core.types import Rows
from jaxclf.kernels import Kernel
from jaxclf.svc._driver.dense_gram import DenseGram
from jaxclf.svc._driver.device_gram import DeviceGram
from jaxclf.svc._driver.gram import Gram, n_rows
from jaxclf.svc._driver.host_grams import (
    FunctionGram,
    SparseGram,
    StoredGram,
    sampled_scales,
    symmetric,
)

AnyKernel: TypeAlias = Kernel | Callable[[Any, Any], Any] | str
"""One of ours, a caller's function of two sets of rows, or "precomputed"."""

# Sparse data with at most this many cells for each stored value is faster made dense.
DENSE_CELLS_PER_VALUE = 32


def product_form(kernel: AnyKernel) -> ProductForm | None:
    """The kernel's fast path, with its parameters in NumPy."""
    form = kernel.product_form() if isinstance(kernel, Kernel) else None
    if form is None:
        return None
    scale, constant = np.asarray(form.scale, np.float64), float(form.constant)
    return dataclasses.replace(form, scale=scale, constant=constant)


class Columns(NamedTuple):
    """The columns that some sparse rows use, so that no cost follows their declared width."""

    used: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, X: Rows, form: ProductForm) -> "Columns | None":
        is_wide = sparse.issparse(X) and X.shape[1] > max(X.nnz, 1024)
        return cls(np.unique(X.indices), form.scale) if is_wide else None

    def narrow(self, X: Rows) -> Rows:
        """Only the used columns, and a last one for the norm of all the others."""
        X, count = sparse.csr_array(X), len(self.used)
        places = np.searchsorted(self.used, X.indices)
        is_used = np.append(self.used, -1)[places] == X.indices
        owners = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
        values = X.data.astype(np.float64)
        squares = values**2 * (self.scale[X.indices] if self.scale.ndim else 1)
        rest = np.sqrt(np.bincount(owners[~is_used], squares[~is_used], X.shape[0]))
        (others,) = rest.nonzero()
        rows, columns = np.append(owners[is_used], others), places[is_used]
        cells = rows, np.append(columns, np.full(len(others), count))
        return sparse.csr_array(
            (np.append(values[is_used], rest[others]), cells), (X.shape[0], count + 1)
        )

    def narrow_form(self, form: ProductForm) -> ProductForm:
        scale = np.append(self.scale[self.used], 1) if self.scale.ndim else self.scale
        return dataclasses.replace(form, scale=scale)


def of_points(X: Rows, form: ProductForm, mesh: Mesh | None) -> Gram:
    if is_thin(X, DENSE_CELLS_PER_VALUE):
        return SparseGram(X, form)
    if mesh or not devices.on_cpu():
        gram = DeviceGram(dense(X), form, mesh)
        if gram.fits_float32:  # direct differences are taken on the host
            return gram
    with workers.sharing():
        return DenseGram(dense(X), form)


def for_training(X: Any, kernel: AnyKernel, mesh: Mesh | None) -> Gram:
    if form := product_form(kernel):
        if columns := Columns.of(X, form):
            X, form = columns.narrow(X), columns.narrow_form(form)
        return of_points(X, form, mesh)
    gram = StoredGram(symmetric(X)) if isinstance(kernel, str) else FunctionGram(X, kernel)
    gram.scales = sampled_scales(gram, n_rows(X))
    return gram


def stored_if_faster(gram: Gram, n_classes: int, cache_bytes: float) -> Gram:
    size = n_rows(gram.X)
    if 8 * size**2 > cache_bytes or not gram.worth_storing(size / n_classes):
        return gram
    with gram.scope():
        stored = StoredGram(gram.whole())
    stored.scales = gram.scales
    return stored
