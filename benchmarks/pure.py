"""jaxclf's pure functions behind ``fit`` and ``predict``, for the cases that time them."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxclf import basis, kernels, svc

TEXTBOOK_STEP = optax.sgd(0.01)
PROBLEMS_AT_ONCE = 25


def _place(arrays: Any, device: str) -> Any:
    return jax.device_put(arrays, jax.devices(device)[0])


@jax.jit
def _fit_stack(X: jax.Array, y: jax.Array, C: float, gamma: float) -> Any:
    fit = functools.partial(svc.fit, kernel=kernels.RBF(gamma), C=C)
    return jax.lax.map(lambda problem: fit(*problem), (X, y), batch_size=PROBLEMS_AT_ONCE)


class StackedSVC:
    """``svc.fit`` under ``vmap``, a chunk of problems at a time."""

    def __init__(self, C: float, gamma: float, device: str):
        self.C, self.gamma, self.device = C, gamma, device

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        fitted = _fit_stack(*_place((X, y), self.device), self.C, self.gamma)
        self.models = jax.block_until_ready(fitted)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return np.asarray(jax.vmap(svc.predict)(self.models, X))


@jax.jit
@jax.grad
def _autodiff_gradient(params: basis.Params, X: jax.Array, y: jax.Array) -> jax.Array:
    matmul = functools.partial(jnp.matmul, precision="highest")
    scores = params.b + matmul(jnp.tanh(params.c + matmul(X, params.V.T)), params.w)
    return jnp.logaddexp(0, -y * scores).sum()


class Gradient:
    """One gradient of the two-class cost: by hand, or by ``jax.grad`` of its plain formula."""

    def __init__(self, n_features: int, n_hidden: int, by_hand: bool, device: str):
        self.params = _place(basis.init(jax.random.key(0), n_features, n_hidden), device)
        self.gradient = basis.gradient if by_hand else _autodiff_gradient

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        jax.block_until_ready(self.gradient(self.params, X, y))
        return self


class TextbookRecipe:
    def __init__(self, n_hidden: int, steps: int, device: str):
        self.params = _place(basis.init(jax.random.key(0), 2, n_hidden, scheme="textbook"), device)
        self.steps = steps

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        result = basis.fit(self.params, X, y, optimizer=TEXTBOOK_STEP, steps=self.steps)
        self.params = jax.block_until_ready(result.params)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return np.asarray(basis.predict(self.params, X))
