"""The estimator's neighbours are those of float64 differences, on every path of the search."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jaxclf._core import devices
from jaxclf._tuning import knn as tuning
from jaxclf.knn import _repeats
from jaxclf.knn._select import smallest
from tests.knn import oracles
from tests.knn.oracles import assert_nearest
from tests.knn.problems import KINDS, draw, fitted

seeds = st.integers(0, 1000)
select = jax.jit(smallest, static_argnames="slots")


@pytest.fixture
def every_rung(monkeypatch):
    """Copies of a row stay apart, and wider shortlists are tried however few the rows."""
    monkeypatch.setattr(tuning, "REPEATS_FROM_ROWS", np.inf)
    monkeypatch.setattr(tuning, "EXHAUSTIVE_RETRY_COST", 0)
    monkeypatch.setattr(tuning, "RETRY_SHARE", tuning.FIRST_SHARE)


def set_sizes(monkeypatch, **changes):
    sizes = tuning.sizes()._replace(**changes)
    monkeypatch.setattr(tuning, "sizes", lambda: sizes)


@pytest.mark.parametrize("slots", [8, 24], ids=["insertion", "bisection"])
@given(seeds, st.integers(1, 8), st.sampled_from([2, 30, 10**6]), st.sampled_from([0.3, 0.99]))
def test_selection_is_a_stable_sort(slots, seed, eighths, n_distinct, infinite_share):
    rng, count = np.random.default_rng(seed), eighths * slots // 8
    values = rng.integers(-n_distinct, n_distinct, (203, 5)).astype(np.float32)
    values[rng.random(values.shape) < infinite_share] = np.inf
    ranks = rng.permuted(np.indices(values.shape, np.int32)[0], axis=0)
    positions, floor = map(np.asarray, select(values, slots=slots, count=count, ranks=ranks))
    order = np.lexsort((ranks, values), axis=0)
    assert_array_equal(positions[:count], np.sort(order[:count], axis=0))
    assert_array_equal(floor, np.take_along_axis(values, order, axis=0)[count])


@given(seeds, st.sampled_from(list(KINDS)), st.integers(513, 1024), st.integers(1, 5))
def test_search_is_a_brute_force_sort(seed, kind, n_rows, k):
    X, queries = draw(kind, n_rows, seed=seed)
    assert_nearest(fitted(X, k).kneighbors(queries), oracles.distances(X, queries))


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_filter_in_segments(monkeypatch, every_rung, attempts, kind):
    set_sizes(monkeypatch, narrow_products=True, row_tile=256, minima_bytes=2**15)
    monkeypatch.setattr(tuning, "NARROW_FROM_VALUES", 0)
    X, queries = draw(kind, 2000, 33)
    assert_nearest(fitted(X).kneighbors(queries), oracles.distances(X, queries))
    assert attempts[0].filter == "bfloat16"
    assert attempts[0].segment * attempts[0].row_tile < len(X)


@pytest.mark.parametrize("kind", KINDS)
def test_boxes(every_rung, attempts, kind):
    X, queries = draw(kind, 2000, 2)
    assert_nearest(fitted(X).kneighbors(queries), oracles.distances(X, queries))
    assert attempts[0].filter == "boxes"


@pytest.mark.parametrize("scale", [1e200, 1e-200, 1e-40])
def test_boxes_beyond_the_range_of_float32(every_rung, scale):
    X, queries = draw("heavy tails", 2000, 2)
    found = fitted(X * scale).kneighbors(queries * scale)
    assert_nearest(found, oracles.distances(X, queries) * scale, rtol=1e-10)


@pytest.mark.parametrize("kind", ["gaussian", "small integers"])
@pytest.mark.parametrize("container", [np.asfortranarray, sparse.csr_array])
def test_repeated_rows_are_searched_once(attempts, kind, container):
    distinct, queries = draw(kind)
    X = distinct[(600 * np.random.default_rng(0).random(9000) ** 2).astype(int)]
    model = fitted(container(X))
    for k in (1, 5):
        assert_nearest(model.kneighbors(queries, k), oracles.distances(X, queries))
    assert [plan.filter for plan in attempts] == ["float32"] * 2


@pytest.mark.parametrize("collide", [False, True])
def test_more_neighbours_than_distinct_rows(monkeypatch, collide):
    if collide:
        monkeypatch.setattr(_repeats, "_hashes", lambda words: np.zeros(len(words), np.uint64))
    # Two rows tie, so that their copies interleave.
    X = np.repeat([[1.0, 0, 0], [0, 1, 0], [0, 0, 2]] * 10, 70, axis=0)
    queries = np.zeros((1, 3))
    assert_nearest(fitted(X, 1500).kneighbors(queries), oracles.distances(X, queries))


def test_boxes_open_enough_leaves_for_a_large_k(attempts):
    X, queries = draw(n_rows=9000, n_features=1)
    assert_nearest(fitted(X, 1000).kneighbors(queries), oracles.distances(X, queries))
    assert attempts[0].filter == "boxes"


def test_a_run_of_hard_queries_does_not_slow_the_others(monkeypatch, attempts):
    set_sizes(monkeypatch, query_tile=32)
    X, _ = draw()
    X[:50] = 100.5
    queries = np.concatenate([X[:32], X[100:388]])
    assert_nearest(fitted(X).kneighbors(queries), oracles.distances(X, queries))
    assert [plan.filter for plan in attempts] == ["float32"] * 10 + ["none"]


@pytest.mark.parametrize("kind", ["gaussian", "offset", "small integers"])
def test_ordinary_and_tie_heavy_data_need_one_attempt(attempts, kind):
    X, queries = draw(kind)
    assert_nearest(fitted(X).kneighbors(queries), oracles.distances(X, queries))
    assert [plan.filter for plan in attempts] == ["float32"]


@pytest.mark.parametrize(
    ("metric", "p"),
    [(name, 2) for name in ("sqeuclidean", "manhattan", "chebyshev", "cosine")]
    + [("minkowski", 0.5), ("minkowski", 1.5)],
)
def test_metrics(metric, p):
    X, queries = draw()
    X[7] = 0
    found = fitted(X, metric=metric, p=p).kneighbors(queries)
    assert_nearest(found, oracles.distances(X, queries, metric, p), atol=1e-15)
    assert_array_equal(found[0][:4, 0], 0)


def test_cosine_tells_nearly_parallel_rows_apart():
    X, queries = (points + 1e8 for points in draw())
    directions = [points / np.linalg.norm(points, axis=1, keepdims=True) for points in (X, queries)]
    matrix = oracles.distances(*directions, "sqeuclidean") / 2
    assert_nearest(fitted(X, metric="cosine").kneighbors(queries), matrix, rtol=1e-6)


def test_cosine_ties_between_multiples_go_by_index():
    X = np.outer(np.arange(600, 0, -1), np.arange(16))
    distances, indices = fitted(X, metric="cosine").kneighbors(1.0 * X[-32:])
    assert_array_equal(indices, [range(5)] * 32)
    assert_array_equal(distances, 0)


@pytest.mark.parametrize(("boxes_from", "first"), [(0, "boxes"), (np.inf, "float32")])
def test_great_circles(monkeypatch, attempts, boxes_from, first):
    monkeypatch.setitem(tuning.BOXES_FROM_ROWS, 2, boxes_from)
    for scale, centre in [(1, 0), (1e-4, [0.9, np.pi])]:  # past the poles; across the date line
        X, queries = (scale * points + centre for points in draw(n_rows=2000, n_features=2))
        X[:, 1] = (X[:, 1] + np.pi) % (2 * np.pi) - np.pi
        found = fitted(X, metric="haversine").kneighbors(queries)
        assert_nearest(found, oracles.distances(X, queries, "haversine"), atol=1e-9 * scale)
    assert [plan.filter for plan in attempts] == [first] * 2


@pytest.mark.parametrize(
    ("scale", "options"), [(1e200, {"metric": "sqeuclidean"}), (1, {"p": 1e-3})]
)
def test_distances_that_overflow_are_refused(scale, options):
    X, queries = draw(n_rows=50, n_features=3)
    with pytest.raises(ValueError, match="overflows"):
        fitted(X * scale, **options).predict(queries * scale)


def test_a_high_power_neither_overflows_nor_vanishes():
    X, queries = draw(n_rows=50, n_features=3)
    found = fitted(1e3 * X, p=150).kneighbors(1e3 * queries[4:])
    assert_nearest(found, 1e3 * oracles.distances(X, queries[4:], "minkowski", 150))
    assert_nearest(
        fitted(X, p=1e30).kneighbors(queries), oracles.distances(X, queries, "chebyshev")
    )


def test_an_offset_in_float32_alone_and_in_many_batches():
    X = np.full((3, 16), 20_000, np.float32)
    X[:, 0] += [9, 2, 0]
    for n_queries in (1, 9000):
        distances, indices = fitted(X, 3).kneighbors(np.tile(X[2], (n_queries, 1)))
        assert_array_equal(indices, [[2, 1, 0]] * n_queries)
        assert_array_equal(distances, [[0, 2, 9]] * n_queries)


@pytest.mark.parametrize("scale", [1e25, 1e-25, 1e200, 1e-200])
def test_extreme_magnitudes(scale):
    X, queries = draw()
    found = fitted(X * scale).kneighbors(queries * scale)
    assert_nearest(found, oracles.distances(X, queries) * scale)


@pytest.mark.parametrize("row", [0, 1])
def test_one_enormous_row_or_query_hides_nothing(row):
    X, queries = draw()
    expected = oracles.distances(X, queries)
    X[row], expected[:, row] = 1e300, np.inf
    model = fitted(X)
    assert_nearest(model.kneighbors(queries), expected)
    assert model.kneighbors(np.full_like(queries, 0.9e300))[1][0, 0] == row


def test_bytes_neither_wrap_nor_widen():
    X = np.random.default_rng(0).integers(256, size=(632, 16), dtype=np.uint8)
    model = fitted(X[:600])
    assert_nearest(model.kneighbors(X[600:]), oracles.distances(X[:600], X[600:]))
    assert model._fit_X.dtype == np.uint8


def test_large_integers_keep_their_last_digit():
    X = np.random.default_rng(0).integers(50, size=(82, 3)) + 2**40
    assert_nearest(fitted(X[:50]).kneighbors(X[50:]), oracles.distances(X[:50], X[50:]))


def test_every_k_starts_the_next_up_to_all_the_rows():
    X, queries = draw("small integers", 50, 3)
    for k in (5, 9, 50):
        assert_nearest(fitted(X, k).kneighbors(queries), oracles.distances(X, queries))


def test_a_row_is_left_out_by_index():
    X = np.array([[1.0, 0, 0], [1, 0, 0], [1, 0, 0], [5, 0, 0]])
    distances, indices = fitted(X, 1).kneighbors()
    assert_array_equal(indices.ravel(), [1, 0, 0, 0])
    assert_allclose(distances.ravel(), [0, 0, 0, 4])


def test_leave_one_out_across_blocks(monkeypatch):
    monkeypatch.setattr(tuning, "BLOCK_VALUES", 4 * 32)
    X, _ = draw("small integers")
    matrix = oracles.distances(X, X)
    np.fill_diagonal(matrix, np.inf)
    assert_nearest(fitted(X, 4).kneighbors(), matrix)


def test_gpu_sizes_give_the_same_neighbours(monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    X, queries = draw("small integers", 3000)
    assert_nearest(fitted(X, 17).kneighbors(queries), oracles.distances(X, queries))


def test_a_nearly_full_gpu_takes_fewer_queries_at_once(monkeypatch):
    monkeypatch.setattr(devices, "platform", lambda: "gpu")
    for free, tile in [(0, 2048), (2**36, 2048), (2**30, 256), (1, tuning.SMALLEST_QUERY_TILE)]:
        monkeypatch.setattr(devices, "free_bytes", lambda free=free: free)
        assert tuning.within_free_memory(2048) == tile


@pytest.mark.parametrize(
    ("kind", "n_rows"), [("small integers", 1001), ("gaussian", 801), ("gaussian", 5)]
)
def test_several_devices_each_hold_a_share(kind, n_rows):
    X, queries = draw(kind, n_rows)
    model = fitted(X, device=jax.devices()[:3])
    assert_nearest(model.kneighbors(queries), oracles.distances(X, queries))
    _, indices = oracles.nearest(oracles.distances(X, queries), 5)
    assert_array_equal(model.predict(queries), [oracles.vote(row % 3) for row in indices])
    rows = model._searcher()._ladder.__self__._index.rows
    assert [len(shard.data) for shard in rows.addressable_shards] == [len(rows) // 3] * 3
