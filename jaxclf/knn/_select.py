"""Pick the smallest values of each column, in any float dtype, with ties in a fixed order.

``lax.top_k`` keeps a heap for each query and sorts everything for float64. Insertion into a short
list, and counting below a threshold, need only passes that run across all the queries at once.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxclf._core.products import matmul
from jaxclf._core.tiling import pad_rows, round_up
from jaxclf._tuning.knn import INSERTION_SLOTS, SELECTION_FANOUT

LAST_RANK = 2**31 - 2
"""The rank of padding, which loses every tie."""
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
    fanout = SELECTION_FANOUT
    if len(values) < 2 * fanout * slots:
        select = _by_insertion if slots <= INSERTION_SLOTS else _by_bisection
        return select(values, slots, slots if count is None else count, ranks)

    def as_runs(array: Array, fill: float) -> Array:
        return pad_rows(array, round_up(len(array), fanout), fill).reshape(
            -1, fanout, array.shape[1]
        )

    # The smallest values lie in the runs whose first values, in the same order, come first.
    runs = as_runs(values, jnp.inf)
    minima, run_ranks = runs.min(axis=1), None
    if ranks is not None:
        ranks = as_runs(ranks, LAST_RANK)
        run_ranks = jnp.where(runs == minima[:, None], ranks, LAST_RANK).min(axis=1)
    best = smallest(minima, slots, ranks=run_ranks)

    def members(array: Array) -> Array:
        return take(array, best.positions[:, None]).reshape(-1, values.shape[1])

    chosen = smallest(members(runs), slots, count, None if ranks is None else members(ranks))
    positions = take(best.positions, chosen.positions // fanout) * fanout
    return Selection(positions + chosen.positions % fanout, jnp.minimum(best.floor, chosen.floor))


def take(values: Array, positions: Array) -> Array:
    """Each column's entries at its own ``positions``."""
    return jnp.take_along_axis(values, positions, axis=0, mode="clip")


def members_of(groups: Array, size: int) -> Array:
    """The positions in each of (n, columns) ``groups`` of ``size``, as (n * size, columns)."""
    members = groups[:, None] * size + jnp.arange(size, dtype=jnp.int32)[:, None]
    return members.reshape(-1, groups.shape[1])


def _by_insertion(values: Array, slots: int, count: Array | int, ranks: Array | None) -> Selection:
    size = max(len(values), slots + 1)
    values = pad_rows(values, size, jnp.inf)
    keys = [_ordered_integers(values)]
    if ranks is not None:
        keys.append(pad_rows(ranks, size, LAST_RANK))

    def shifted(array: Array) -> Array:
        return jnp.concatenate([jnp.zeros_like(array[:1]), array[:-1]])

    def insert(position: Array, held: list[Array]) -> list[Array]:
        entry = [*(key[position] for key in keys), position]
        is_ahead = entry[0] < held[0]
        if ranks is not None:
            is_ahead |= (entry[0] == held[0]) & (entry[1] < held[1])
        return [
            jnp.where(is_ahead, jnp.where(shifted(is_ahead), shifted(old), new), old)
            for old, new in zip(held, entry, strict=True)
        ]

    # One more slot holds the floor. Even infinity has a lower key than an empty slot.
    dtypes = [*(key.dtype for key in keys), jnp.int32]
    empty = [jnp.full((slots + 1, values.shape[1]), jnp.iinfo(d).max, d) for d in dtypes]
    positions = lax.fori_loop(jnp.int32(0), jnp.int32(size), insert, empty)[-1]
    floor = take(values, positions[count][None])[0]

    slot = jnp.arange(slots, dtype=jnp.int32)[:, None]
    positions = jnp.where(slot < count, positions[:slots], size + slot)
    places = (positions[:, None] < positions).sum(axis=0, dtype=jnp.int32)
    ascending = jnp.where(places[:, None] == slot, positions[:, None], 0).sum(0, dtype=jnp.int32)
    return Selection(ascending, floor)


def _by_bisection(values: Array, slots: int, count: Array | int, ranks: Array | None) -> Selection:
    size = round_up(len(values), _WORD_BITS)
    values = pad_rows(values, size, jnp.inf)
    last = size if ranks is None else LAST_RANK
    ranks = (
        jnp.arange(size, dtype=jnp.int32)[:, None] if ranks is None else pad_rows(ranks, size, last)
    )
    keys = _ordered_integers(values)
    # Every one of `slots` disjoint sets has a key at or below the largest of their minima.
    high = keys[: size // slots * slots].reshape(-1, slots, keys.shape[1]).min(0).max(0)
    cut, is_clean = _threshold(keys, count, keys.min(axis=0), high)
    # Where a tie straddles the cut, a second search settles it by rank.
    tie_keys = jnp.where(keys < cut, -1, jnp.where(keys == cut, ranks, last + 1))
    end = jnp.full(cut.shape, last, jnp.int32)
    chosen = tie_keys <= _threshold(tie_keys, count, jnp.where(is_clean, end, 0), end)[0]
    return Selection(_positions_of(chosen, slots), jnp.where(chosen, jnp.inf, values).min(axis=0))


def _ordered_integers(values: Array) -> Array:
    bits = lax.bitcast_convert_type(values, f"int{jnp.finfo(values.dtype).bits}")
    return jnp.where(bits < 0, jnp.iinfo(bits.dtype).min - bits, bits)


def _threshold(keys: Array, count: Array | int, low: Array, high: Array) -> tuple[Array, Array]:
    """Bisect for a cut with ``count`` keys at or below it, and say whether one exists.

    Where a tie prevents it, the cut is the tied key.
    """

    def halve(state: Any) -> Any:
        low, trial, high, _ = state
        below = _count(keys <= trial)
        low = jnp.where(below < count, trial + 1, jnp.where(below == count, trial, low))
        high = jnp.where(below < count, high, trial)
        middle = (low & high) + ((low ^ high) >> 1)  # their sum could overflow
        return low, middle, high, below == count

    # The first trial is `high` itself, which bisection would be slowest to reach.
    start = (low, high, high, jnp.zeros(low.shape, bool))
    *_, cut, is_clean = lax.while_loop(lambda state: (state[0] < state[2]).any(), halve, start)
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
