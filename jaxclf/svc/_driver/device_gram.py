"""Kernel values of dense rows on an accelerator, or on several devices."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxclf._core.forms import ProductForm
from jaxclf._core.products import matmul
from jaxclf._core.sharding import place_rows, replicated, shard_count
from jaxclf._core.tiling import bucket, dense, pad_rows, power_of_two, round_up
from jaxclf._core.types import Rows
from jaxclf.svc._driver.dense_gram import DenseGram
from jaxclf.svc._solver.operators import Points


class DeviceGram(DenseGram):
    """Every array that it sends is padded to one of a few sizes, so that programs are reused."""

    is_threadsafe, on_device = False, True
    batch_values = 2**27

    def __init__(self, X: np.ndarray, form: ProductForm, mesh: Mesh | None):
        super().__init__(X, form)
        self.is_costly, self._mesh = False, mesh
        self._points = functools.cache(lambda dtype: self._send(np.arange(len(X)), dtype))

    def _send(self, index: np.ndarray, dtype: np.dtype, multiple: int = 1) -> Points:
        n_shards, n_features = self._mesh.size if self._mesh else 1, self.X.shape[1]
        size = round_up(bucket(len(index), 64), multiple * n_shards)
        X = np.zeros((size, round_up(n_features, 8)), dtype)
        X[: len(index), :n_features] = self.rows(index, dtype)[:, :-2]
        norms = pad_rows(self.norms[index].astype(dtype), size)
        return Points(place_rows(X, self._mesh), place_rows(norms, self._mesh), self.form)

    def keep(self, dtype: np.dtype) -> None:
        """The device keeps them."""

    def worth_storing(self, rows_per_class: float) -> bool:
        return False

    def block(self, index: np.ndarray, dtype: np.dtype) -> Array:
        """It stays on the device, and keeps its padding."""
        return _blocks(self._points(dtype), _padded(index, power_of_two(index.shape[1])))

    def expand(self, sources: np.ndarray, weights: np.ndarray, targets: np.ndarray) -> np.ndarray:
        count, width = targets.shape
        size = power_of_two(max(sources.shape[1], 256))
        batch = _padded(sources, size), _padded(weights, size), _padded(targets, bucket(width, 256))
        return np.asarray(_expand(self._points(weights.dtype), *batch))[:count, :width]

    def class_sums(
        self, coefficients: list[np.ndarray], dtype: np.dtype
    ) -> Callable[[Rows], tuple[np.ndarray, np.ndarray]]:
        """Each group's rows are padded to whole tiles, so that all groups take one product."""
        counts = np.array([part.shape[1] for part in coefficients])
        tile = min(power_of_two(int(counts.mean()) // 2 + 1), 256)
        lengths = -(-counts // tile) * tile
        places = np.concatenate([np.arange(count) for count in counts])
        places += np.repeat(lengths.cumsum() - lengths, counts)
        index = np.zeros(lengths.sum(), np.intp)
        index[places] = np.arange(len(places))
        points = self._send(index, dtype, tile)
        weights = np.zeros((len(points.X), len(coefficients[0])), dtype)
        weights[places] = np.hstack(coefficients).T
        owners = pad_rows(np.repeat(np.arange(len(counts)), lengths // tile), len(weights) // tile)
        tiles = weights.reshape(len(owners), tile, -1), np.eye(len(counts), dtype=dtype)[owners]
        tiles = place_rows(tiles, self._mesh)
        frame = np.zeros_like(self.origin) if self.form.is_linear else self.origin, self.stretch

        def sums(X: Rows) -> tuple[np.ndarray, np.ndarray]:
            size = X.shape[0]
            queries = pad_rows(dense(X), power_of_two(max(size, 32)))
            found, norms = jax.device_get(_class_sums(points, *tiles, queries, *frame))
            return found[..., :size], self.form.error_scale(norms[:size], self.norms.max())

        return sums


def _padded(batch: np.ndarray, width: int) -> np.ndarray:
    batch = batch.astype(np.int32) if batch.dtype.kind == "i" else batch
    return np.pad(batch, [(0, power_of_two(len(batch)) - len(batch)), (0, width - batch.shape[1])])


@jax.jit
def _blocks(points: Points, index: Array) -> Array:
    return jax.vmap(points.block)(index)


@jax.jit
def _expand(points: Points, sources: Array, weights: Array, targets: Array) -> Array:
    def expand(sources: Array, weights: Array, targets: Array) -> Array:
        # Rows that are shared among devices stay where they are.
        if len(targets) * 2 * shard_count(points.X) > len(points.X):
            return points.expand(points, sources, weights)[targets]
        return points.take(targets).expand(points, sources, weights)

    return jax.vmap(expand)(sources, weights, targets)


@jax.jit
def _class_sums(
    points: Points, weights: Array, owners: Array, X: Array, origin: Array, stretch: Array
) -> tuple[Array, Array]:
    X = ((X.astype(jnp.float64) - origin) * stretch).astype(weights.dtype)
    queries = Points.of(jnp.pad(X, [(0, 0), (0, points.X.shape[1] - X.shape[1])]), points.form)
    values = points.against(queries).reshape(*weights.shape[:2], -1)
    by_tile = matmul(weights.swapaxes(1, 2), values)
    sums = matmul(owners.T, by_tile.reshape(len(owners), -1))
    return replicated(sums.reshape(-1, *by_tile.shape[1:])), queries.norms
