"""The metrics, and their distances by direct differences: the definition of the right answer."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from jaxclf._core.products import matmul
from jaxclf._tuning.knn import UNROLLED_FEATURES

MetricLike: TypeAlias = str | Callable[..., Any]

POWERS = {"euclidean": 2, "sqeuclidean": 2, "manhattan": 1, "chebyshev": math.inf}
ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan", "infinity": "chebyshev"}
_WITHOUT_POWER = ("cosine", "haversine", "precomputed")
NAMES = (*POWERS, *ALIASES, "minkowski", *_WITHOUT_POWER)

NAN_DISTANCE = "The metric gave NaN for some pair of points."
INFINITE_DISTANCE = (
    "The distance to some neighbour overflows, so the neighbours cannot be ordered. Scale the "
    "features down, or change the metric or p."
)

# A cosine distance below this has lost digits to cancellation, and is computed another way.
NEARLY_PARALLEL = 1e-3
# A ratio below 2 raised to a higher power could overflow float32.
_LARGEST_EXACTLY_SCALED_POWER = 64


class Metric(NamedTuple):
    """A canonical name or a function of two points, and the power if it is a Minkowski metric."""

    name: MetricLike
    p: float | None = None


def resolve(metric: MetricLike, p: Any = 2) -> Metric:
    if callable(metric) or metric in _WITHOUT_POWER:
        return Metric(metric)
    if metric not in NAMES:
        raise ValueError(f"metric must be a function or one of {NAMES}; got {metric!r}.")
    if metric != "minkowski":
        name = ALIASES.get(metric, metric)
        return Metric(name, POWERS[name])
    if p is None or not p > 0:
        raise ValueError(f"The Minkowski metric needs p above 0; got {p}.")
    return Metric(next((name for name in POWERS if POWERS[name] == p), metric), float(p))


def distances(metric: Metric, a: Array, b: Array, dtype: Any, rescale: bool = True) -> Array:
    """Distances in ``dtype`` between points along the last axis; the other axes broadcast.

    Without ``rescale``, squares may overflow, or vanish unless the points are `clear_of_underflow`.
    """
    rescale &= dtype in (a.dtype, b.dtype)  # the squares of a narrower dtype can do neither
    a, b = a.astype(dtype), b.astype(dtype)
    if callable(metric.name):
        found = jnp.vectorize(metric.name, signature="(n),(n)->()")(a, b).astype(dtype)
        return jnp.where(jnp.isnan(found), -jnp.inf, found)  # sorts first, so it cannot be missed
    if metric.name == "haversine":
        return _haversine(a, b)
    if metric.name == "cosine":
        return _cosine(*((_near_one(a), _near_one(b)) if rescale else (a, b)))
    if metric.name == "sqeuclidean":
        return _sum(jnp.square(a - b))
    if metric.p == 2 and not rescale:
        return jnp.sqrt(_sum(jnp.square(a - b)))
    return norms(a - b, metric.p or 2)


def least_magnitudes(points: Array) -> Array:
    """The smallest size of a nonzero coordinate of each point."""
    return jnp.where(points == 0, jnp.inf, jnp.abs(points)).min(axis=-1)


def clear_of_underflow(least_magnitude: Array, dtype: Any) -> Array:
    """Whether every nonzero difference between such coordinates has a normal square."""
    info = jnp.finfo(dtype)
    return least_magnitude.astype(dtype) > math.sqrt(info.tiny) / info.eps


def norms(vectors: Array, p: float) -> Array:
    """``p``-norms along the last axis, whose powers neither overflow nor vanish."""
    sizes = jnp.abs(vectors)
    if p == math.inf:
        return _max(sizes)
    if p <= 1:
        return _sum(sizes) if p == 1 else _sum(sizes**p) ** (1 / p)
    largest = lax.stop_gradient(_max(sizes))
    unit = power_of_two_below(largest)
    ratios = (vectors if p == 2 else sizes) * (1 / unit)[..., None]
    if p > _LARGEST_EXACTLY_SCALED_POWER:
        top = jnp.clip(largest / unit, 1, 4)
        # A higher power would give the same norm, but blow up the rounding of the largest ratio.
        p = min(p, 16 / float(jnp.finfo(sizes.dtype).eps))
        return unit * (top * _sum((ratios / top[..., None]) ** p) ** (1 / p))
    total = _sum(ratios ** (int(p) if p == int(p) else p))
    return unit * (jnp.sqrt(total) if p == 2 else total ** (1 / p))


def power_of_two_below(sizes: Any) -> Any:
    """Scaling by it is exact, so that ties stay ties. Its reciprocal is a normal number too."""
    info = jnp.finfo(sizes.dtype)
    power = (sizes.view(f"int{info.bits}") >> info.nmant << info.nmant).view(sizes.dtype)
    return power.clip(info.tiny, 1 / info.tiny)


def directions(points: Array) -> Array:
    """Points scaled to length 1; the origin stays where it is."""
    points = _near_one(points)
    lengths = jnp.sqrt(_sum(points * points))
    return points / jnp.where(lengths > 0, lengths, 1)[..., None]


def on_sphere(points: Any) -> Any:
    """NumPy or JAX (latitude, longitude) pairs as points of length 1 in three dimensions."""
    xp = points.__array_namespace__()
    north, east = _angles(points)
    radius = xp.cos(north)
    return xp.stack([radius * xp.cos(east), radius * xp.sin(east), xp.sin(north)], axis=-1)


def longest_chord(arcs: Array, dtype: Any) -> Array:
    """How far apart points `on_sphere` in ``dtype`` can be, at these haversine distances."""
    # Beyond the poles the formula's two terms cancel, so the error in their sum is absolute.
    squared = 4 * jnp.sin(jnp.minimum(arcs, math.pi) / 2) ** 2 + 64 * jnp.finfo(arcs.dtype).eps
    return jnp.sqrt(squared) + 16 * float(jnp.finfo(dtype).eps)


def require_angles(n_features: int) -> None:
    if n_features != 2:
        raise ValueError(
            "Haversine distance only valid in 2 dimensions: latitude and longitude, in radians."
        )


def _angles(points: Any) -> tuple[Any, Any]:
    require_angles(points.shape[-1])
    return points[..., 0], points[..., 1]


def _near_one(points: Array) -> Array:
    return points * (1 / power_of_two_below(lax.stop_gradient(_max(jnp.abs(points)))))[..., None]


def _cosine(a: Array, b: Array) -> Array:
    aa, ab, bb = _sum(a * a), _sum(a * b), _sum(b * b)
    has_angle = aa * bb > 0
    cosines = ab / jnp.sqrt(jnp.where(has_angle, aa * bb, 1))
    # 1 - cos cancels between nearly parallel points, and sin² / (1 + cos) does not.
    across = b * aa[..., None] - a * ab[..., None]
    precise = _sum(across * across) / jnp.where(has_angle, aa * aa * bb * (1 + abs(cosines)), 1)
    found = jnp.where(1 - cosines < NEARLY_PARALLEL, precise, jnp.minimum(1 - cosines, 2))
    # Rounding in the sums must not put a point at a distance from itself.
    return jnp.where((_max(jnp.abs(a - b)) == 0) & has_angle, 0, found)


def _haversine(a: Array, b: Array) -> Array:
    north, east = _angles(jnp.sin((a - b) / 2) ** 2)
    squared_half_chord = north + jnp.cos(a[..., 0]) * jnp.cos(b[..., 0]) * east
    return 2 * jnp.arcsin(jnp.sqrt(jnp.clip(squared_half_chord, 0, 1)))


def _sum(terms: Array) -> Array:
    if terms.shape[-1] <= UNROLLED_FEATURES:
        return functools.reduce(operator.add, jnp.unstack(terms, axis=-1))
    # On a CPU this is twice as fast as a reduction.
    return matmul(terms, jnp.ones(terms.shape[-1], terms.dtype))


def _max(terms: Array) -> Array:
    if terms.shape[-1] <= UNROLLED_FEATURES:
        return functools.reduce(jnp.maximum, jnp.unstack(terms, axis=-1))
    return terms.max(axis=-1)
