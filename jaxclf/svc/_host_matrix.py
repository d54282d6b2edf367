"""Read a kernel matrix where it lies in host memory."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from jaxclf._tuning.svc import SQUARE_TILE
from jaxclf.svc._host_kernels import cached_tiles


def symmetric(K: np.ndarray) -> np.ndarray:
    """K's symmetric part, which is all that the dual sees, as rows of floats. Seldom a copy."""
    K = K.T if K.flags.f_contiguous else K
    K = np.ascontiguousarray(K, np.float32 if K.dtype == np.float32 else np.float64)
    spans = [slice(at, at + SQUARE_TILE) for at in range(0, len(K), SQUARE_TILE)]
    tiles = list(itertools.combinations_with_replacement(spans, 2))
    if K.dtype == np.float64:
        with np.errstate(over="ignore", invalid="ignore"):
            probe = np.cos(np.arange(len(K)))
            left, right = probe @ K, K @ probe
            is_symmetric = np.abs(left - right).max() <= 1e-12 * np.abs(right).max()
    else:  # a large C can feel an asymmetry that a float32 probe's own rounding would hide
        is_symmetric = all((K[a, b] == K[b, a].T).all() for a, b in tiles)
    if is_symmetric:
        return K
    part = np.empty(K.shape)
    for a, b in tiles:
        part[a, b] = np.add(K[a, b], K[b, a].T, dtype=np.float64) / 2
        part[b, a] = part[a, b].T
    return part


def look_up(K: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """K[rows, columns], in a third of the time that ``np.ix_`` takes."""
    if 16 * len(columns) < len(K):
        return K.take(rows[:, None] * np.intp(len(K)) + columns)
    block = np.empty((len(rows), len(columns)), K.dtype)
    for tile in cached_tiles(len(rows), len(K)):
        K[rows[tile]].take(columns, 1, block[tile], mode="wrap")  # "raise" would buffer
    return block


def weighted_rows(matrix: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """``weights @ matrix[rows]``, in the more precise of their dtypes."""
    total = np.zeros(matrix.shape[1], np.result_type(matrix, weights))
    for tile in cached_tiles(len(rows), len(total)):
        total += weights[tile] @ matrix[rows[tile]]
    return total


class InPlace(NamedTuple):
    """The operator of some rows and columns of K."""

    K: np.ndarray
    own: np.ndarray
    dtype: np.dtype

    def block(self, rows: Any, columns: Any) -> Any:
        rows, columns = self.own[np.asarray(rows)], self.own[np.asarray(columns)]
        return look_up(self.K, rows, columns).astype(self.dtype, copy=False)

    def matvec(self, rows: Any, delta: Any, tile: tuple[int, int]) -> Any:
        rows, delta = self.own[np.asarray(rows)], np.asarray(delta)
        change = weighted_rows(self.K, rows[delta != 0], delta[delta != 0])
        return change[self.own].astype(self.dtype)
