"""Shortlist rows of few features by bounding boxes, without looking at most of them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxclf._core.pytrees import pytree
from jaxclf._core.tiling import pad_rows
from jaxclf._tuning.knn import BOX_FANOUT, LEAF_ROWS, SLABS, SPREAD_SAMPLE
from jaxclf.knn._metrics import Metric, distances, longest_chord, on_sphere, resolve
from jaxclf.knn._select import members_of, smallest, take


@pytree
class Boxes:
    """Nested boxes around runs of rows that have been put in spatial order."""

    order: Any
    """The original index of each row."""
    levels: list[Any]
    """(boxes, 2, features) lower and upper corners, from the largest boxes to the leaves."""


def fit_boxes(metric: Metric, X: np.ndarray, size: int) -> Boxes:
    """Boxes for ``X`` padded to ``size`` rows. NumPy sorts several times faster than XLA."""
    if metric.name == "haversine":
        X = on_sphere(X.astype(np.float64))
    columns = pad_rows(X.astype(np.promote_types(X.dtype, np.float32)), size, np.inf).T.copy()
    order = np.arange(size, dtype=np.int32)
    node_rows = [LEAF_ROWS]
    while size % (node_rows[-1] * SLABS) == 0 and node_rows[-1] * SLABS < size:
        node_rows.append(node_rows[-1] * SLABS)
    for n_rows in [size, *node_rows[:0:-1]]:
        moves = _sort_nodes(columns.reshape(len(columns), -1, n_rows))
        columns, order = columns.take(moves, axis=1), order.take(moves)

    # Padding is infinite, so it has sorted to the end, and it lowers no lower corner.
    lower = columns.reshape(len(columns), -1, LEAF_ROWS).T.copy().min(axis=0)
    columns[:, len(X) :] = -np.inf
    upper = columns.reshape(len(columns), -1, LEAF_ROWS).T.copy().max(axis=0)
    levels = [np.stack([lower, upper], axis=1)]
    while len(levels[0]) % BOX_FANOUT == 0 and len(levels[0]) > BOX_FANOUT:
        children = levels[0].reshape(-1, BOX_FANOUT, 2, len(columns))
        levels.insert(0, np.stack([children[:, :, 0].min(1), children[:, :, 1].max(1)], axis=1))
    return Boxes(order, levels)


def _sort_nodes(nodes: np.ndarray) -> np.ndarray:
    """The permutation that sorts each of (features, nodes, rows) along its widest feature."""
    _, n_nodes, n_rows = nodes.shape
    sample = nodes[:, :, :: max(n_rows // SPREAD_SAMPLE, 1)].T.copy()
    sample = np.where(np.isinf(sample), sample[0], sample)
    with np.errstate(invalid="ignore", over="ignore"):
        widest = np.ptp(sample, axis=0).argmax(axis=1)
    moves = nodes[widest, np.arange(n_nodes)].argsort(axis=1)
    return (moves + n_rows * np.arange(n_nodes)[:, None]).ravel()


def shortlist(
    boxes: Boxes, metric: Metric, queries: Array, width: int, dtype: Any
) -> tuple[Array, Callable[[Array], Array]]:
    """The nearest leaves, (width, queries), and a test of whether they hold the neighbours.

    The test takes each query's k-th smallest distance within its leaves.
    """
    if metric.name == "haversine":
        points = on_sphere(queries.astype(dtype))
        leaves, decides = shortlist(boxes, resolve("euclidean"), points, width, dtype)
        return leaves, lambda farthest: decides(longest_chord(farthest, dtype))

    single = jnp.finfo(jnp.float32)

    def gaps(corners: Array) -> Array:
        nearest = jnp.maximum(corners[..., 0, :], jnp.minimum(queries, corners[..., 1, :]))
        # Selection is faster in float32, and a gap may always be understated.
        return jnp.minimum(distances(metric, nearest, queries, dtype), single.max).astype("float32")

    first = max(
        i for i, level in enumerate(boxes.levels) if i == 0 or len(level) <= width * BOX_FANOUT
    )
    kept, floor = smallest(gaps(boxes.levels[first][:, None]), width)
    for level in boxes.levels[first + 1 :]:
        children = members_of(kept, BOX_FANOUT)
        best = smallest(gaps(level.at[children].get(mode="clip")), width)
        kept, floor = take(children, best.positions), jnp.minimum(floor, best.floor)

    rounding = (2 * queries.shape[1] + 16) * jnp.finfo(dtype).eps / min(metric.p or 1, 1)
    margin = 1 + float(rounding) + 2 * float(single.eps)
    return kept, lambda farthest: floor > farthest * margin + single.tiny
