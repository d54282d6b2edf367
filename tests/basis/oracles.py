"""The model written straight from its formulas, in float64 NumPy."""

import numpy as np
from scipy.special import expit, logsumexp, softmax

ACTIVATIONS = {
    "tanh": np.tanh,
    "sigmoid": expit,
    "relu": lambda z: np.maximum(z, 0),
    "softplus": lambda z: np.logaddexp(0, z),
}


def unpack(params):
    return [np.array(leaf, np.float64) for leaf in (params.b, params.w, params.c, params.V)]


def features(params, X):
    _, _, c, V = unpack(params)
    return ACTIVATIONS[params.activation](c + np.asarray(X, np.float64) @ V.T)


def decisions(params, X):
    b, w, _, _ = unpack(params)
    return b + features(params, X) @ w


def probabilities(params, X):
    f = decisions(params, X)
    return np.column_stack([expit(-f), expit(f)]) if f.ndim == 1 else softmax(f, axis=1)


def cost(params, X, y, l2=0.0, weights=1.0):
    """``y`` holds ±1 for two classes and 0..K-1 for more."""
    _, w, _, V = unpack(params)
    f = decisions(params, X)
    if f.ndim == 1:
        losses = np.logaddexp(0, -y * f)
    else:
        losses = logsumexp(f, axis=1) - f[np.arange(len(f)), y]
    return np.sum(weights * losses) + l2 / 2 * (np.sum(w**2) + np.sum(V**2))


def textbook_descent(params, X, y, steps):
    """b, w, c and V after ``steps`` steps of 0.01 on the summed cost of tanh units."""
    b, w, c, V = unpack(params)
    for _ in range(steps):
        Z = c + X @ V.T
        T, S = np.tanh(Z), 1 / np.cosh(Z) ** 2
        r = -y * expit(-y * (b + T @ w))
        b, w, c, V = (
            b - 0.01 * r.sum(),
            w - 0.01 * T.T @ r,
            c - 0.01 * w * (S.T @ r),
            V - 0.01 * w[:, None] * ((S * r[:, None]).T @ X),
        )
    return b, w, c, V
