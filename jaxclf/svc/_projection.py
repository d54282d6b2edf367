"""The exact projection onto box ∩ hyperplane."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxclf._core.products import matmul
from jaxclf.svc._optimality import is_free

# Newton needs one or two; bisection needs at most a float64's digits.
_MOST_ITERATIONS = 100


class _Search(NamedTuple):
    shift: Array
    below: Array
    above: Array
    sums: Array  # at this shift: Σx, the number of free entries, and Σ|x|
    iteration: Array


def project(point: Array, lower: Array, upper: Array, shift: Array) -> tuple[Array, Array]:
    """The nearest x with ``lower ≤ x ≤ upper`` and Σx = 0, and the λ with x = clip(point - λ).

    Σ clip(point - λ) falls with λ and is piecewise linear, so Newton's method from ``shift``, kept
    inside a bracket, lands on the root as soon as it is on the right piece.
    """
    dtype = point.dtype

    def sums(shift: Array) -> Array:
        x = jnp.clip(point - shift, lower, upper)
        return matmul(jnp.stack([x, is_free(x, lower, upper), jnp.abs(x)]), jnp.ones_like(x))

    def unfinished(search: _Search) -> Array:
        off = jnp.abs(search.sums[0]) > jnp.finfo(dtype).eps * search.sums[2]
        return off & (search.iteration < _MOST_ITERATIONS)

    def improve(search: _Search) -> _Search:
        shift, excess, n_free = search.shift, search.sums[0], search.sums[1]
        below = jnp.where(excess > 0, shift, search.below)
        above = jnp.where(excess < 0, shift, search.above)
        # A flat piece has no slope to follow, so leap further each time.
        leap = jnp.where(n_free > 0, 1 / n_free, jnp.exp2(search.iteration))
        newton = shift + excess * leap
        inside = (newton > below) & (newton < above)
        settled = (newton == shift) & (n_free > 0)
        halved = jnp.where(jnp.isinf(below + above), newton, (below + above) / 2)
        moved = jnp.where(inside | settled, newton, halved)
        ended = settled | (jnp.isfinite(below + above) & ((moved == below) | (moved == above)))
        iteration = jnp.where(ended, _MOST_ITERATIONS, search.iteration + 1)
        return _Search(moved, below, above, sums(moved), iteration)

    endless = jnp.array(jnp.inf, dtype)
    start = _Search(shift, -endless, endless, sums(shift), jnp.zeros((), dtype))
    shift = lax.while_loop(unfinished, improve, start).shift
    return jnp.clip(point - shift, lower, upper), shift
