"""The network on one tile of rows: its outputs, its cost and the gradient derived by hand.

Arrays here have a column for each point, the transpose of the formulas in docs/basis.md. The long
axis is then the contiguous one, so sums over a few classes vectorise.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxclf._core import devices
from jaxclf._core.products import matmul, row_products
from jaxclf._core.types import Numeric
from jaxclf.basis._activations import sigmoid, unit
from jaxclf.basis._params import Params

# From this many features, a CPU forms D X faster when D is first transposed.
TRANSPOSED_FROM = 512


def scores(params: Params, T: Array) -> Array:
    """f for each point: one row for two classes, else a row for each class."""
    return matmul(_output_weights(params).T, T) + params.b.reshape(-1, 1)


def features(params: Params, projected: Array) -> Array:
    """The units' outputs T, from ``projected`` = V Xᵀ."""
    return unit(params.activation).value(projected + params.c[:, None])


def forward(params: Params, X: Array) -> Array:
    """`scores` from the rows of ``X``."""
    projected = row_products(params.V, X)
    if X.shape[1] >= len(projected):
        # From jax 0.12, XLA would fuse a wide product with a softmax, at a third of the speed.
        projected = lax.optimization_barrier(projected)
    return scores(params, features(params, projected))


# The next four take NumPy scores too.
def decisions(F: Array) -> Array:
    """Scores in the callers' layout: (P,) for two classes, else (P, K)."""
    return F[0] if len(F) == 1 else F.T


def winners(F: Array) -> Array:
    """The index of each point's class; ties go to the lowest."""
    xp = F.__array_namespace__()
    if len(F) == 1:
        return (F[0] > 0).astype(xp.int32)
    # Two plain reductions are many times faster than argmax on a CPU.
    classes = xp.arange(len(F), dtype=xp.int32)[:, None]
    return xp.where(F.max(axis=0) > F, len(F) - 1, classes).min(axis=0)


def log_probabilities(F: Array) -> Array:
    xp = F.__array_namespace__()
    if len(F) == 1:
        return -xp.logaddexp(0, xp.stack([F[0], -F[0]], axis=1))
    shifted = F - F.max(axis=0)
    return (shifted - xp.log(xp.exp(shifted).sum(axis=0))).T


def probabilities(F: Array) -> Array:
    xp = F.__array_namespace__()
    if len(F) == 1:
        return sigmoid(xp.stack([-F[0], F[0]], axis=1))
    odds = xp.exp(F - F.max(axis=0))
    return (odds / odds.sum(axis=0)).T


def loss(F: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """The weighted sum of the points' losses, and its derivative R with respect to ``F``."""
    if len(F) == 1:
        signs = y.astype(F.dtype)
        losses = jnp.logaddexp(0, -signs * F[0])
        R = -signs * sigmoid(-signs * F)
    else:
        is_label = y == jnp.arange(len(F), dtype=y.dtype)[:, None]
        shifted = F - lax.stop_gradient(F.max(axis=0))
        odds = jnp.exp(shifted)
        total = odds.sum(axis=0)
        losses = jnp.log(total) - jnp.where(is_label, shifted, 0).sum(axis=0)
        R = odds / total - is_label.astype(F.dtype)
    return _weighted(losses, weights).sum(), _weighted(R, weights)


def backpropagate(
    params: Params, X: Array | None, y: Array, weights: Array, projected: Array | None = None
) -> tuple[Array, Params, Array]:
    """The loss, its gradient, and D. The steps are those of "The gradient" in docs/basis.md.

    For sparse rows SciPy forms both products with X: it gives ``projected`` = V Xᵀ in place of
    ``X``, and takes D.
    """
    a, w = unit(params.activation), _output_weights(params)
    if X is not None:
        projected = row_products(params.V, X)
    Z = params.c[:, None] + _finite_if_weightless(projected, weights)
    T = a.value(Z)
    S = a.slope(Z, T)

    # 1. The loss: R = ∂g/∂F.
    value, R = loss(scores(params, T), y, weights)
    # 2. The output layer.
    db = R.sum(axis=1).reshape(params.b.shape)
    dw = row_products(T, R).reshape(params.w.shape)
    # 3. The activation: D = ∂g/∂Z.
    D = (w * R if len(R) == 1 else matmul(w, R)) * S
    # 4. The hidden layer.
    dc = D.sum(axis=1)
    dV = None if X is None else _times_rows(D, X)
    return value, Params(db, dw, dc, dV, params.activation), D


def penalty(params: Params, l2: Numeric, emphasis: Numeric = 1) -> Array:
    """(l2 / 2)(‖w‖² + ‖V‖²), in NumPy or JAX. ``emphasis`` weights the entries of V."""
    return l2 / 2 * ((params.w**2).sum() + (emphasis * params.V**2).sum())


def penalised(
    params: Params, l2: Array, value: Array, slope: Params, emphasis: Numeric = 1
) -> tuple[Array, Params]:
    """A loss and its gradient, with the penalty's added."""
    w, V = slope.w + l2 * params.w, slope.V + l2 * emphasis * params.V
    return value + penalty(params, l2, emphasis), dataclasses.replace(slope, w=w, V=V)


def _times_rows(D: Array, X: Array) -> Array:
    if X.shape[1] >= TRANSPOSED_FROM and devices.on_cpu():
        # XLA's CPU backend then picks a product that divides wide rows better among its threads.
        D = lax.optimization_barrier(D.T).T
    return matmul(D, X)


def _output_weights(params: Params) -> Array:
    return params.w.reshape(len(params.w), -1)


def _weighted(values: Array, weights: Array) -> Array:
    return weights * _finite_if_weightless(values, weights)


def _finite_if_weightless(values: Numeric, weights: Array) -> Array:
    """Since ∞ × 0 is NaN. Finite values stay, for the derivative in a weight that is 0."""
    return jnp.where((weights != 0) | jnp.isfinite(values), values, 0)
