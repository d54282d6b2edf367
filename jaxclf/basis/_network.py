"""The network on one tile of rows: its outputs, its cost and the gradient derived by hand.

Arrays here have a column for each point, the transpose of the formulas in docs/basis.md. The long
axis is then the contiguous one, so sums over a few classes vectorise.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxclf._core.products import matmul, row_products
from jaxclf._core.types import Numeric
from jaxclf.basis._activations import unit
from jaxclf.basis._params import Params


def hidden(params: Params, projected: Array) -> tuple[Array, Array]:
    """The units' inputs Z and outputs T, from ``projected`` = V Xᵀ."""
    Z = projected + params.c[:, None]
    return Z, unit(params.activation).value(Z)


def scores(params: Params, T: Array) -> Array:
    """f for each point: one row for two classes, else a row for each class."""
    return matmul(_output_weights(params).T, T) + params.b.reshape(-1, 1)


def forward(params: Params, X: Array) -> Array:
    """`scores` from the rows of ``X``."""
    projected = row_products(params.V, X)
    if X.shape[1] >= len(projected):
        # From jax 0.12, XLA would fuse a wide product with a softmax, at a third of the speed.
        projected = lax.optimization_barrier(projected)
    return scores(params, hidden(params, projected)[1])


def decisions(F: Array) -> Array:
    """Scores in the callers' layout: (P,) for two classes, else (P, K)."""
    return F[0] if len(F) == 1 else F.T


def winners(F: Array) -> Array:
    """The index of each point's class; ties go to the lowest."""
    if len(F) == 1:
        return (F[0] > 0).astype(jnp.int32)
    # Two plain reductions are many times faster than argmax on a CPU.
    classes = jnp.arange(len(F), dtype=jnp.int32)[:, None]
    return jnp.where(F.max(axis=0) > F, len(F) - 1, classes).min(axis=0)


def log_probabilities(F: Array) -> Array:
    if len(F) == 1:
        return jax.nn.log_sigmoid(jnp.stack([-F[0], F[0]], axis=1))
    return jax.nn.log_softmax(F, axis=0).T


def probabilities(F: Array) -> Array:
    if len(F) == 1:
        return jax.nn.sigmoid(jnp.stack([-F[0], F[0]], axis=1))
    return jax.nn.softmax(F, axis=0).T


def loss(F: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """The weighted sum of the points' losses, and its derivative R with respect to ``F``."""
    if len(F) == 1:
        signs = y.astype(F.dtype)
        losses = jnp.logaddexp(0, -signs * F[0])
        R = -signs * jax.nn.sigmoid(-signs * F)
    else:
        is_label = y == jnp.arange(len(F), dtype=y.dtype)[:, None]
        shifted = F - lax.stop_gradient(F.max(axis=0))
        odds = jnp.exp(shifted)
        total = odds.sum(axis=0)
        losses = jnp.log(total) - jnp.where(is_label, shifted, 0).sum(axis=0)
        R = odds / total - is_label.astype(F.dtype)
    return _weighted(losses, weights).sum(), _weighted(R, weights)


def backpropagate(
    params: Params, projected: Array, y: Array, weights: Array
) -> tuple[Array, Params]:
    """The loss and its gradient. ``V`` holds D, the gradient with respect to ``projected``.

    The caller, who knows how X is stored, finishes with ∂V = D X.
    """
    # A row of weight 0 must not count even if it overflowed.
    Z, T = hidden(params, _finite_if_weightless(projected, weights))
    value, R = loss(scores(params, T), y, weights)
    w = _output_weights(params)
    D = (w * R if len(R) == 1 else matmul(w, R)) * unit(params.activation).slope(Z, T)
    db = R.sum(axis=1).reshape(params.b.shape)
    dw = row_products(T, R).reshape(params.w.shape)
    return value, Params(db, dw, D.sum(axis=1), D, params.activation)


def penalty(params: Params, l2: Numeric, emphasis: Numeric = 1) -> Array:
    """(l2 / 2)(‖w‖² + ‖V‖²), in NumPy or JAX. ``emphasis`` weights the entries of V."""
    return l2 / 2 * ((params.w**2).sum() + (emphasis * params.V**2).sum())


def penalised(
    params: Params, l2: Array, value: Array, slope: Params, emphasis: Numeric = 1
) -> tuple[Array, Params]:
    """A loss and its gradient, with the penalty's added."""
    w, V = slope.w + l2 * params.w, slope.V + l2 * emphasis * params.V
    return value + penalty(params, l2, emphasis), dataclasses.replace(slope, w=w, V=V)


def _output_weights(params: Params) -> Array:
    return params.w.reshape(len(params.w), -1)


def _weighted(values: Array, weights: Array) -> Array:
    return weights * _finite_if_weightless(values, weights)


def _finite_if_weightless(values: Array, weights: Array) -> Array:
    """Since ∞ × 0 is NaN. Finite values stay, for the derivative in a weight that is 0."""
    return jnp.where((weights != 0) | jnp.isfinite(values), values, 0)
