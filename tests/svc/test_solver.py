import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxclf.svc import _qp
from jaxclf.svc._momentum import restarted_momentum
from jaxclf.svc._optimality import balance
from jaxclf.svc._predictor import _winner_is_sure
from jaxclf.svc._projection import project
from jaxclf.svc._row_cache import RowCache
from tests.svc import oracles

seeds = st.integers(0, 2**32 - 1)


def random_box(rng, size, hard=False):
    """Bounds that hold 0, some of them at 0 and some rows masked."""
    lower, upper = -rng.exponential(size=size), rng.exponential(size=size)
    upper = np.where(rng.random(size) < 0.5 * hard, np.inf, upper)
    return lower * (rng.random(size) < 0.6), np.where(rng.random(size) < 0.6, upper, 0)


@given(seeds, st.sampled_from([1e-6, 1.0, 1e3]), st.floats(-1e4, 1e4), st.booleans())
def test_projection_is_feasible_idempotent_and_nearest(x64, seed, spread, shift, hard):
    rng = np.random.default_rng(seed)
    point, (lower, upper) = spread * rng.normal(size=24), random_box(rng, 24, hard)
    x = np.asarray(jax.jit(project)(point, lower, upper, shift)[0])
    assert ((lower <= x) & (x <= upper)).all()
    assert abs(x.sum()) <= 1e-12 * max(spread, 1)
    assert_allclose(jax.jit(project)(x, lower, upper, shift)[0], x, atol=1e-11)
    assert_allclose(x, oracles.project(point, lower, upper), atol=1e-8)


@given(seeds)
def test_balance_is_feasible_and_adds_no_support_vector(seed):
    rng = np.random.default_rng(seed)
    y = rng.choice([-1.0, 1.0], 24)
    lower, upper = np.minimum(y, 0), np.maximum(y, 0)
    start = y * rng.choice([0, 0.5, 3], 24)
    beta = balance(start, lower, upper)
    assert ((lower <= beta) & (beta <= upper)).all()
    assert abs(beta.sum()) < 1e-13
    assert not beta[start == 0].any()


def test_momentum_is_an_optax_optimizer_that_finds_its_own_step():
    curvatures = jnp.geomspace(1, 1e3, 8)
    optimizer = optax.chain(restarted_momentum(jnp.float32(50), jnp.float32(np.inf)))

    def step(carry, _):
        x, state = carry
        updates, state = optimizer.update(curvatures * (x - 1), state, x)
        return (optax.apply_updates(x, updates), state), None

    x, _ = jax.lax.scan(step, (jnp.zeros(8), optimizer.init(jnp.zeros(8))), length=500)[0]
    assert_allclose(x, 1, atol=1e-3)  # plain descent would still be 0.6 away


def test_the_solver_moves_only_by_the_optimizer(monkeypatch):
    X, labels = oracles.overlapping(16)
    y = jnp.asarray(2.0 * labels - 1)
    problem = _qp.Problem(-y, jnp.minimum(y, 0), jnp.maximum(y, 0), 1e-3, 50, 0.0)
    K = jnp.asarray(oracles.gram(X, X))
    assert _qp.solve(K, problem, 4)[0].any()

    def frozen(*sizes):
        real = restarted_momentum(*sizes)
        return real._replace(update=lambda gradient, state, _: (0 * gradient, state))

    monkeypatch.setattr(_qp, "restarted_momentum", frozen)
    assert not _qp.solve(K, problem, 4)[0].any()


@pytest.mark.parametrize("capacity", [1, 7, 40])
def test_row_cache_gives_the_product_whatever_it_evicts(capacity):
    rng = np.random.default_rng(0)
    K, computed = rng.normal(size=(40, 40)), []

    def whole_rows(rows):
        computed.extend(rows)
        return K[rows]

    cache = RowCache(None, whole_rows, 40, capacity * 40 * 8, K.dtype)
    for _ in range(30):
        rows, delta = rng.permutation(40)[:12], rng.normal(size=12) * (rng.random(12) < 0.8)
        assert_allclose(cache.matvec(rows, delta, None), delta @ K[rows], atol=1e-12)
    assert (len(computed) == 40) == (capacity == 40)


def test_a_vote_is_sure_only_if_no_doubtful_sign_can_change_it():
    pairs = list(itertools.combinations(range(4), 2))
    values = np.array(list(itertools.product([-1.0, 0.05, 1.0], repeat=6)), np.float32)
    table = np.zeros((len(values), 4, 4), np.float32)
    table[:, *np.triu_indices(4, 1)] = values
    sure = _winner_is_sure(table + table.transpose(0, 2, 1), np.full_like(table, 0.1))

    def winners(row):
        sides = [p if abs(v) < 0.1 else [p[int(v < 0)]] for p, v in zip(pairs, row, strict=True)]
        return {np.bincount(votes).argmax() for votes in itertools.product(*sides)}

    assert all(len(winners(row)) == 1 for row in values[sure])
    assert sure[(np.abs(values) > 0.1).all(1) | (values[:, :3] == 1).all(1)].all()
