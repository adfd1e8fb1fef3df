"""One call of attention, in the form that every overload is brought to."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

import torch

from opreg.core.geometry import dense_strides, memory_order, next_power_of_two
from opreg.core.plan import Decline, TensorSpec
from opreg.operators.attention.extents import FAR

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64)
MAX_HEAD_SIZE = 256
FEW_KEYS = 128
LEAST_TILE = 16  # of `tl.dot`, each way
TOKEN_MAJOR = (3, 1, 2, 0)  # dims, innermost first, of heads that are views of a projection


class Problem(NamedTuple):
    """`q`, `k` and `v` are [batch, heads, tokens, size]. `mask` broadcasts to the scores."""

    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    mask: TensorSpec | None
    scale: float | None
    causal: bool
    from_end: bool = False  # the last query lines up with the last key; else the first ones do
    window: int | None = None
    softcap: float | None = None
    sinks: TensorSpec | None = None
    dropout: float = 0.0
    seed: TensorSpec | None = None
    cu_queries: TensorSpec | None = None
    cu_keys: TensorSpec | None = None
    key_starts: TensorSpec | None = None
    key_lengths: TensorSpec | None = None
    # Whether the log-sum-exp holds its row's largest mask entry, as PyTorch's does. It may drown.
    with_top: bool = True
    least: float = -inf  # a row whose mask is all this or under sees no key
    blank: float = 0.0  # the log-sum-exp of a row that sees none
    is_replanned: bool = False  # by the native kernel, for each new length

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:3], self.v.shape[3])

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:3], self.k.shape[2])

    @property
    def group(self) -> int:
        """How many query heads share a key head."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def sequences(self) -> int:
        return 0 if self.cu_queries is None else self.cu_queries.shape[0] - 1

    @property
    def mask_strides(self) -> tuple[int, ...]:
        """For each dim of the scores."""
        if self.mask is None:
            return 0, 0, 0, 0
        *outer, last = self.mask.strides or (0,)
        strides = [stride if size > 1 else 0 for size, stride in zip(self.mask.shape, outer)]
        is_spread = self.mask.shape[-1:] == (1,) and self.k.shape[2] > 1
        return (*[0] * (3 - len(strides)), *strides, 0 if is_spread else last)

    @property
    def is_biased(self) -> bool:
        """A mask that differs by head is most likely a dense bias."""
        return self.mask_strides[1] != 0

    @property
    def row_bytes(self) -> int:
        """Of a tile of keys or values."""
        return max(width_of(self.q), width_of(self.v)) * self.q.dtype.itemsize

    @property
    def size(self) -> int:
        """As thresholds count it. Few keys leave no tile to skip, however many the windows."""
        if self.k.shape[2] < FEW_KEYS and not self.is_replanned:
            return 0
        return (self.q.numel + self.k.numel + self.v.numel) * self.q.dtype.itemsize

    def check(self) -> None:
        q, k, v, mask = self[:4]
        if q.dtype not in FLOATS or k.dtype != q.dtype or v.dtype != q.dtype:
            raise Decline("the inputs are not all fp16, all bf16 or all fp32")
        if any(len(each.shape) != 4 or 0 in each.shape for each in (q, k, v)):
            raise Decline("an input is empty, or does not have four dims")
        if k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3] or q.shape[1] % k.shape[1]:
            raise Decline("the shapes do not match")
        if max(q.shape[3], v.shape[3]) > MAX_HEAD_SIZE:
            raise Decline(f"the heads are larger than {MAX_HEAD_SIZE}")
        if max(q.shape[2], k.shape[2]) >= FAR:
            raise Decline("the sequences are too long")
        if not 0 <= self.dropout < 1:
            raise Decline("dropout is not from 0 to under 1")
        if mask is not None:
            dims = zip(reversed(mask.shape), reversed(self.scores_shape))
            if len(mask.shape) > 4 or any(size != due and size != 1 for size, due in dims):
                raise Decline("the mask does not broadcast to the scores")
            if mask.dtype not in (*FLOATS, torch.bool):
                raise Decline("the mask is not boolean, fp16, bf16 or fp32")


def width_of(heads: TensorSpec) -> int:
    return max(LEAST_TILE, next_power_of_two(int(heads.shape[3])))


def laid_out(
    like: TensorSpec,
    shape: tuple[int, ...],
    order: tuple[int, ...] | None = None,
    dtype: torch.dtype | None = None,
) -> TensorSpec:
    """A new tensor on the device of `like`. `order` is innermost first; by default row-major."""
    return TensorSpec(shape, dense_strides(shape, order), dtype or like.dtype, like.device)


def in_order_of(like: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """As `empty_like` lays it out, except that a head's elements are always adjacent."""
    outer = memory_order(like.shape[:3], [like.strides[:3]])
    return laid_out(like, shape, (3, *outer))
