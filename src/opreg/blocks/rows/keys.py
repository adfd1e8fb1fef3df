"""Integers that compare as PyTorch orders values, so that one maximum serves every dtype."""

from __future__ import annotations

from opreg.core.language import jit, tl


@jit
def highest(like: tl.tensor) -> tl.tensor:
    if like.dtype == tl.int64:
        return tl.full([], 2**63 - 1, tl.int64)
    else:
        return tl.full([], 2**31 - 1, tl.int32)


@jit
def lowest(like: tl.tensor) -> tl.tensor:
    return -highest(like) - 1


@jit
def _mirror(bits: tl.tensor) -> tl.tensor:
    """Negative floats count the wrong way. This is its own inverse."""
    return tl.where(bits < 0, bits ^ highest(bits), bits)


@jit
def key_of(x: tl.tensor, LEAST: tl.constexpr, NAN_WINS: tl.constexpr) -> tl.tensor:
    """`x` has 32 or 64 bits. NaN is the greatest value, or with `NAN_WINS` the least one too."""
    if x.dtype == tl.float32:
        key = _mirror(x.to(tl.int32, bitcast=True))
    elif x.dtype == tl.float64:
        key = _mirror(x.to(tl.int64, bitcast=True))
    else:
        key = x
    nan = highest(key)
    if LEAST:
        key = key ^ -1
        if not NAN_WINS:
            nan = lowest(key)
    if x.dtype != key.dtype:
        key = tl.where(x == x, key, nan)
    return key


@jit
def greatest_key(x: tl.tensor, valid: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    """Of each row's valid values, with NaN as the greatest value. Floats are compared as they are,
    which takes half the instructions of making a key of each.
    """
    if LEAST or x.dtype.is_int():
        keys = key_of(x, LEAST, False)
        return tl.max(tl.where(valid, keys, lowest(keys)), 1)
    else:
        x = tl.where(valid, x, -float("inf"))
        size = tl.sum(tl.abs(x), 1)  # NaN if any is, which `tl.max` would skip
        return key_of(tl.where(size == size, tl.max(x, 1), size), LEAST, False)


@jit
def value_of(key: tl.tensor, LEAST: tl.constexpr, ACC: tl.constexpr) -> tl.tensor:
    if LEAST:
        key = key ^ -1
    if key.dtype != ACC:
        key = _mirror(key).to(ACC, bitcast=True)
    return key


@jit
def worst(like: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    """Zeros, turned into the value that `beats` no other."""
    if like.dtype == tl.int32:
        return like + value_of(lowest(like), LEAST, tl.int32)
    elif like.dtype == tl.int64:
        return like + value_of(lowest(like), LEAST, tl.int64)
    elif LEAST:
        return like + float("inf")
    else:
        return like - float("inf")


@jit
def beats(x: tl.tensor, best: tl.tensor, LEAST: tl.constexpr) -> tl.tensor:
    """NaN beats every number, and nothing beats NaN. In a loop this is cheaper than keys."""
    if LEAST:
        return ~(x >= best) & (best == best)
    else:
        return ~(x <= best) & (best == best)


# The key of a 16-bit float leaves at least these low bits unused.
SPARE_BITS = tl.constexpr(2**13 - 1)


# fmt: off
@jit
def greatest(
    loaded: tl.tensor, r: tl.tensor, c: tl.tensor, rank: tl.tensor, length: tl.tensor, k: tl.tensor,
    LEAST: tl.constexpr, PACKED: tl.constexpr, ACC: tl.constexpr,
    COLS: tl.constexpr, AXIS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Take the maximum out of short rows, `k` times. `PACKED` keys carry their own column.

    Returns the values and their columns by `rank`. Of equal values, the first goes first.
    """
    keys = key_of(loaded.to(ACC), LEAST, False)
    places = (r * 0 + c).to(tl.int32)
    if PACKED:
        keys = (keys | SPARE_BITS) - places
    keys = tl.where(c < length, keys, lowest(keys))

    chosen = tl.zeros((r + rank).shape, keys.dtype)
    chosen_places = tl.zeros((r + rank).shape, tl.int32)
    shift = tl.zeros(r.shape, keys.dtype)
    for turn in range(k):
        if PACKED:
            # No two are equal, so a shift can make those already taken wrap round to the bottom.
            best = tl.max(keys - shift, AXIS, keep_dims=True) + shift
            shift = best ^ lowest(best)
        else:
            best = tl.max(keys, AXIS, keep_dims=True)
            taken = keys == best
            place = tl.min(tl.where(taken, places, COLS), AXIS, keep_dims=True)
            taken = places == place
            places = tl.where(taken, COLS, places)
            chosen_places = tl.where(rank == turn, place, chosen_places)
            keys = tl.where(taken, lowest(keys), keys)
        chosen = tl.where(rank == turn, best, chosen)
    if PACKED:
        chosen_places = SPARE_BITS - (chosen & SPARE_BITS)
        chosen = tl.where(chosen < 0, chosen | SPARE_BITS, (chosen | SPARE_BITS) - SPARE_BITS)
    return value_of(chosen, LEAST, ACC), chosen_places
# fmt: on
