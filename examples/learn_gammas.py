"""Learn a gamma for each feature by gradient descent through ``svc.fit``.

Two of the ten features carry the classes and the rest are noise, which no single gamma can ignore.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxclf import kernels, svc

N_FEATURES = 10


def ring(seed: int, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    X = np.random.default_rng(seed).normal(size=(n_rows, N_FEATURES))
    return X, np.where(np.hypot(X[:, 0], X[:, 1]) > 1.2, 1, -1)


def main() -> tuple[float, float]:
    """The test accuracy of the best single gamma, and of the learned ones."""
    train, validation, test = ring(0, 120), ring(1, 120), ring(2, 1000)

    def margins(gamma: Array, X: np.ndarray, y: np.ndarray) -> Array:
        return y * svc.decision_function(svc.fit(*train, kernel=kernels.RBF(gamma), C=10.0), X)

    @jax.jit
    def accuracy(gamma: Array) -> Array:
        return (margins(gamma, *test) > 0).mean()

    @jax.jit
    @jax.grad
    def gradient(log_gamma: Array) -> Array:
        return jax.nn.softplus(-margins(jnp.exp(log_gamma), *validation)).mean()

    # The single gamma is even allowed to peek at the test set.
    single = max(float(accuracy(jnp.ones(N_FEATURES) * g)) for g in np.logspace(-3, 1, 17).tolist())

    optimizer = optax.adam(0.2)
    log_gamma = jnp.log(jnp.ones(N_FEATURES) / N_FEATURES)
    state = optimizer.init(log_gamma)
    for _ in range(40):
        updates, state = optimizer.update(gradient(log_gamma), state)
        log_gamma = optax.apply_updates(log_gamma, updates)
    learned = float(accuracy(jnp.exp(log_gamma)))

    print("gammas:", np.exp(log_gamma).round(3))
    print(f"test accuracy: {single:.3f} with the best single gamma, {learned:.3f} with these")
    return single, learned


if __name__ == "__main__":
    main()
