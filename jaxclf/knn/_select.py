"""Pick the smallest values of each column, in any float dtype, with ties in a fixed order.

``lax.top_k`` keeps a heap for each query and sorts everything for float64. Counting below a
threshold needs only passes that run across all the queries at once.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxclf._products import matmul
from jaxclf._tiling import pad_rows, round_up
from jaxclf._tuning.knn import SELECTION_FANOUT

_WORD_BITS = 32


class Selection(NamedTuple):
    positions: Array
    """(slots, columns), ascending. Slots beyond the count that was asked for mean nothing."""
    floor: Array
    """(columns,): the smallest value left out."""


def smallest(
    values: Array, slots: int, count: Array | None = None, ranks: Array | None = None
) -> Selection:
    """The ``count`` smallest of each column; by default as many as there are ``slots``.

    Ties go to the lower position, or to the lower of ``ranks``, which are distinct integers.
    """
    fanout, n_columns = SELECTION_FANOUT, values.shape[1]
    if ranks is not None or len(values) < 2 * fanout * slots:
        return _by_threshold(values, slots, slots if count is None else count, ranks)
    # The smallest values lie in the runs with the smallest minima.
    runs = pad_rows(values, round_up(len(values), fanout), jnp.inf).reshape(-1, fanout, n_columns)
    best = smallest(runs.min(axis=1), slots)
    members = take(runs, best.positions[:, None]).reshape(-1, n_columns)
    chosen = smallest(members, slots, count)
    positions = take(best.positions, chosen.positions // fanout) * fanout
    return Selection(positions + chosen.positions % fanout, jnp.minimum(best.floor, chosen.floor))


def take(values: Array, positions: Array) -> Array:
    """Each column's entries at its own ``positions``."""
    return jnp.take_along_axis(values, positions, axis=0, mode="clip")


def members_of(groups: Array, size: int) -> Array:
    """The positions in each of (n, columns) ``groups`` of ``size``, as (n * size, columns)."""
    members = groups[:, None] * size + jnp.arange(size, dtype=jnp.int32)[:, None]
    return members.reshape(-1, groups.shape[1])


def _by_threshold(values: Array, slots: int, count: Array | int, ranks: Array | None) -> Selection:
    size = round_up(len(values), _WORD_BITS)
    values = pad_rows(values, size, jnp.inf)
    if ranks is None:
        ranks = lax.broadcasted_iota(jnp.int32, values.shape, 0)
        last = jnp.full(values.shape[1], size, jnp.int32)
    else:
        last = ranks.max(axis=0) + 1
        ranks = jnp.concatenate([ranks, jnp.tile(last, (size - len(ranks), 1))])
    keys = _ordered_integers(values)
    # Each of `slots` runs has a key at or below its minimum, which narrows the search.
    minima = keys[: size // slots * slots].reshape(-1, slots, keys.shape[1]).min(axis=0)
    cut, is_clean = _threshold(keys, count, keys.min(axis=0), minima.max(axis=0))
    tie_keys = jnp.where(keys < cut, -1, jnp.where(keys == cut, ranks, last + 1))
    tie_cut, _ = _threshold(tie_keys, count, jnp.where(is_clean, last, 0), last)
    chosen = tie_keys <= tie_cut
    return Selection(_positions_of(chosen, slots), jnp.where(chosen, jnp.inf, values).min(axis=0))


def _ordered_integers(values: Array) -> Array:
    bits = lax.bitcast_convert_type(values, f"int{jnp.finfo(values.dtype).bits}")
    return jnp.where(bits < 0, jnp.iinfo(bits.dtype).min - bits, bits)


def _threshold(keys: Array, count: Array | int, low: Array, high: Array) -> tuple[Array, Array]:
    """Bisect for a cut with ``count`` keys at or below it, and say whether one exists.

    Where a tie prevents it, the cut is the tied key.
    """

    def halve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, _ = state
        middle = (low & high) + ((low ^ high) >> 1)  # their sum could overflow
        below = _count(keys <= middle)
        low = jnp.where(below < count, middle + 1, jnp.where(below == count, middle, low))
        return jnp.minimum(low, high), jnp.where(below < count, high, middle), below == count

    start = (low, high, jnp.zeros(low.shape, bool))
    _, cut, is_clean = lax.while_loop(lambda state: (state[0] < state[1]).any(), halve, start)
    return cut, is_clean


def _count(flags: Array) -> Array:
    # XLA stores the flags before it adds them, so they are bytes; it adds the rest fastest as a
    # product. float32 counts exactly up to 2**24, and a larger count only has to stay large.
    subtotals = flags.reshape(-1, _WORD_BITS, flags.shape[1]).sum(axis=1, dtype=jnp.int8)
    return matmul(jnp.ones(len(subtotals), jnp.float32), subtotals.astype(jnp.float32))


def _positions_of(chosen: Array, slots: int) -> Array:
    """Where each column is true. Packing it into words leaves a short search and no scatter."""
    flags = chosen.reshape(-1, _WORD_BITS, chosen.shape[1]).astype(jnp.int32)
    words = (flags << jnp.arange(_WORD_BITS, dtype=jnp.int32)[:, None]).sum(1, dtype=jnp.int32)
    counts = lax.population_count(words)
    starts = jnp.cumsum(counts, axis=0, dtype=jnp.int32) - counts
    slot = lax.broadcasted_iota(jnp.int32, (slots, chosen.shape[1]), 0)

    def advance(step: Array, word: Array) -> Array:
        trial = jnp.minimum(word + (1 << (n_steps - 1 - step)), len(words) - 1)
        return jnp.where(take(starts, trial) <= slot, trial, word)

    n_steps = (len(words) - 1).bit_length()
    word = lax.fori_loop(jnp.int32(0), jnp.int32(n_steps), advance, jnp.zeros_like(slot))
    bits, skip, bit = take(words, word), slot - take(starts, word), jnp.zeros_like(slot)
    for step in (16, 8, 4, 2, 1):
        before = lax.population_count(bits & ((1 << (bit + step)) - 1))
        bit = jnp.where(before <= skip, bit + step, bit)
    return word * _WORD_BITS + bit
