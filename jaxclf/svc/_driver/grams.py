"""Choose where kernel values come from."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from jax.sharding import Mesh

from jaxclf._core import devices
from jaxclf._core.forms import ProductForm
from jaxclf._core.threads import one_blas_thread
from jaxclf._core.tiling import dense, is_thin, n_rows
from jaxclf._core.types import Rows
from jaxclf.kernels import Kernel
from jaxclf.svc._driver import host_grams
from jaxclf.svc._driver.dense_gram import DenseGram
from jaxclf.svc._driver.device_gram import DeviceGram
from jaxclf.svc._driver.gram import Gram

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


def of_points(X: Rows, form: ProductForm, mesh: Mesh | None) -> Gram:
    if is_thin(X, DENSE_CELLS_PER_VALUE):
        return host_grams.SparseGram(X, form)
    if mesh or not devices.on_cpu():
        gram = DeviceGram(dense(X), form, mesh)
        if gram.fits_float32:  # direct differences are taken on the host
            return gram
    with one_blas_thread():
        return DenseGram(dense(X), form)


def for_training(X: Any, kernel: AnyKernel, mesh: Mesh | None) -> Gram:
    if form := product_form(kernel):
        return of_points(X, form, mesh)
    if isinstance(kernel, str):
        return host_grams.with_sampled_scales(host_grams.StoredGram(host_grams.symmetric(X)))
    return host_grams.with_sampled_scales(host_grams.FunctionGram(X, kernel))


def stored_if_faster(gram: Gram, n_classes: int, cache_bytes: float) -> Gram:
    size = n_rows(gram.X)
    if 8 * size**2 > cache_bytes or not gram.worth_storing(size / n_classes):
        return gram
    with gram.scope():
        stored = host_grams.StoredGram(gram.whole())
    stored.scales = gram.scales
    return stored
