"""Kernel code for one tile, which the forward and backward kernels share."""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from typing import Any

from opreg.core.language import jit, tl

# A block runs one of these loops: with no mask, with one whose rows begin anywhere, or with one
# whose rows are aligned. A kernel holds them all, as alignment comes and goes with the length.
UNMASKED, RAGGED, ALIGNED = map(tl.constexpr, range(3))
LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)

DROPOUT_BITS = 24
# The multipliers of MurmurHash3's finaliser, as signed words.
MULTIPLIERS = (-0x7A143595, -0x3D4D51CB)
_ONE, _OTHER = map(tl.constexpr, MULTIPLIERS)


def kernel(*specialised: str) -> Callable[[Any], Any]:
    """`jit`, with no variants for the value or alignment of any parameter but those named."""

    def decorate(function: Any) -> Any:
        others = [name for name in signature(function).parameters if name not in specialised]
        return jit(function, do_not_specialize=[name for name in others if not name.isupper()])

    return decorate


# fmt: off
@jit
def at(
    base: tl.tensor, batch: tl.tensor, head: tl.tensor, token: tl.tensor, batch_stride: tl.tensor,
    head_stride: tl.tensor, token_stride: tl.tensor, VEC: tl.constexpr,
) -> tl.tensor:
    """Where a row starts, or each. Strides count `VEC` elements, which tells their alignment."""
    offset = batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride
    return base + (offset + tl.cast(token, tl.int64) * token_stride) * VEC


@jit
def load_rows(
    rows: tl.tensor, is_real: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, WIDTH)[None, :]
    return tl.load(rows[:, None] + column, is_real[:, None] & (column < SIZE), 0.0)


@jit
def store_rows(rows: tl.tensor, values: tl.tensor, is_real: tl.tensor, SIZE: tl.constexpr) -> None:
    column = tl.arange(0, values.shape[1])[None, :]
    values = values.to(rows.dtype.element_ty)
    tl.store(rows[:, None] + column, values, is_real[:, None] & (column < SIZE))


@jit
def load_tile(
    head: tl.tensor, stride: tl.tensor, start: tl.tensor, low: tl.tensor, high: tl.tensor,
    ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:
    """A head's rows from `start` on. Those outside `low` to `high` are zeros."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    pointers = head + start.to(tl.int64) * stride + (row * stride + column)
    is_real = (row < high - start) & (column < SIZE)
    if low is not None:
        is_real &= row >= low - start
    return tl.load(pointers, is_real, 0.0)


@jit
def is_within(key: tl.tensor, first: tl.tensor, stop: tl.tensor, LOOPS: tl.constexpr) -> tl.tensor:
    """A GPU needs one comparison for each element. Huawei's compiler has no unsigned one."""
    if LOOPS:
        is_seen = (key >= first) & (key < stop)
    else:
        is_seen = (key - first).to(tl.uint32) < tl.maximum(stop - first, 0).to(tl.uint32)
    return is_seen


@jit
def loop_for(is_general: tl.tensor, strides: tl.tensor, GRAIN: tl.constexpr) -> tl.tensor:
    """`strides` are those of the mask, or-ed. `GRAIN` of its entries make a vector."""
    loop = is_general
    if GRAIN > 1:
        loop *= tl.where(strides % GRAIN == 0, ALIGNED, RAGGED)
    return loop


@jit
def load_bias(
    mask: tl.tensor, row: tl.tensor, is_real: tl.tensor, key: tl.tensor, key_stride: tl.tensor,
    keys: tl.tensor, GRAIN: tl.constexpr,
) -> tl.tensor:
    """`row` is an offset. With a `GRAIN`, it and the first key are multiples of that, and the last
    vector is read whole: memory never ends within one.
    """
    pointers = mask + row // GRAIN * GRAIN + key * key_stride
    bias = tl.load(pointers, is_real & (key < tl.cdiv(keys, GRAIN) * GRAIN), 0).to(tl.float32)
    if mask.dtype.element_ty == tl.uint8:
        bias = tl.where(bias == 0, -float("inf"), 0.0)
    return bias


@jit
def logits(
    products: tl.tensor, scale: tl.tensor, softcap: tl.tensor, DEFERS: tl.constexpr
) -> tl.tensor:
    """Scores, the positive factor that makes them powers of two, and the cap's derivative.

    If it `DEFERS`, the factor holds the scale, which saves a multiply for each element.
    """
    factor, slope = LOG2_E, 1.0
    if DEFERS:
        factor = scale * LOG2_E
    elif softcap is None:
        products *= scale
    else:
        tanh = 1.0 - 2.0 / (tl.exp2(products * (2.0 * LOG2_E * scale / softcap)) + 1.0)
        products, slope = tanh * softcap, 1.0 - tanh * tanh
    return products, factor, slope


@jit
def sink_logit(sinks: tl.tensor, head: tl.tensor, top: tl.tensor) -> tl.tensor:
    """As a power of two, and finite even beside a mask of the least float."""
    return tl.minimum(tl.load(sinks + head).to(tl.float32) - top, 1e30) * LOG2_E


@jit
def mixed(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16 & 0xFFFF)) * _ONE
    bits = (bits ^ (bits >> 13 & 0x7FFFF)) * _OTHER
    return bits ^ (bits >> 16 & 0xFFFF)


@jit
def is_kept(
    seed: tl.tensor, head: tl.tensor, token: tl.tensor, key: tl.tensor, cutoff: tl.tensor
) -> tl.tensor:
    """Dropout's choice. It is a hash of the position, so any tiling and the reference repeat it."""
    word = tl.load(seed)
    for_row = mixed(mixed(head ^ word.to(tl.int32)) + token)
    for_key = mixed(key ^ (word >> 32).to(tl.int32))
    return (mixed(for_row + for_key) & 0xFFFFFF) >= cutoff
# fmt: on
