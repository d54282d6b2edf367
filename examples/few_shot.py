"""Train a small feature network through a linear SVC, on tasks of five examples a class.

Each task's classes differ along a random direction in the first two features; the other features
are louder noise. The network learns to pass only what tells classes apart in any task.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxclf import kernels, svc

N_FEATURES, SHOTS, QUERIES, TASKS = 12, 10, 20, 16


def task(key: Array) -> tuple[Array, Array]:
    angle_key, noise_key = jax.random.split(key)
    angle = jax.random.uniform(angle_key, maxval=2 * jnp.pi)
    y = jnp.tile(jnp.array([-1, 1]), (SHOTS + QUERIES) // 2)
    noise = jax.random.normal(noise_key, (len(y), N_FEATURES))
    signal = y[:, None] * jnp.array([jnp.cos(angle), jnp.sin(angle)]) + 0.4 * noise[:, :2]
    return jnp.hstack([signal, 1.5 * noise[:, 2:]]), y


def margins(network: list[Array], key: Array) -> Array:
    X, y = task(key)
    features = jnp.tanh(X @ network[0]) @ network[1]
    model = svc.fit(features[:SHOTS], y[:SHOTS], kernel=kernels.Linear())
    return y[SHOTS:] * svc.decision_function(model, features[SHOTS:])


def loss(network: list[Array], key: Array) -> tuple[Array, Array]:
    values = jax.vmap(margins, (None, 0))(network, jax.random.split(key, TASKS))
    return jax.nn.softplus(-values).mean(), (values > 0).mean()


def main() -> tuple[float, float]:
    """The accuracy on unseen tasks, before and after training."""
    first, second, test_key, *keys = jax.random.split(jax.random.key(0), 103)
    network = [
        0.2 * jax.random.normal(first, (N_FEATURES, 16)),
        0.2 * jax.random.normal(second, (16, 4)),
    ]
    optimizer = optax.adam(0.02)

    @jax.jit
    def step(network: list[Array], state: optax.OptState, key: Array) -> tuple:
        gradient, accuracy = jax.grad(loss, has_aux=True)(network, key)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(network, updates), state, accuracy

    state = optimizer.init(network)
    before = float(step(network, state, test_key)[2])
    for key in keys:
        network, state, _ = step(network, state, key)
    after = float(step(network, state, test_key)[2])
    print(f"accuracy on unseen tasks: {before:.3f} before training, {after:.3f} after")
    return before, after


if __name__ == "__main__":
    main()
