"""Ask for memory that a later program will read, so that it finds it in the L2 cache.

A kernel whose programs compute or wait between their loads then keeps the memory busy all the same.
This is PTX, and needs `Device.looks_ahead`.
"""

from __future__ import annotations

from opreg.core.language import jit, tl


# fmt: off
@jit
def prefetch(tensor: tl.tensor, piece: tl.tensor, share: tl.tensor, span: tl.tensor) -> None:
    """The `piece`-th run of `share` elements, as far as it lies within the first `span`."""
    SIZE: tl.constexpr = tensor.dtype.element_ty.primitive_bitwidth // 8
    first = tl.cast(piece, tl.int64) * share
    count = tl.minimum(span - first, share)
    if count > 0:
        start, size = (tensor + first).to(tl.int64) & -16, (count.to(tl.int32) * SIZE + 15) & -16
        tl.inline_asm_elementwise(
            "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;"
            " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=r,l,r", [start, size], tl.int32, False, 1,
        )


@jit
def prefetch_each(starts: tl.tensor, count: tl.tensor, WARPS: tl.constexpr) -> None:
    """The first `count` elements behind each of some aligned pointers."""
    SIZE: tl.constexpr = starts.dtype.element_ty.primitive_bitwidth // 8
    # An element for every thread, or several threads would hold the same one and all ask for it.
    is_first = tl.arange(0, max(1, 32 * WARPS // starts.shape[0]))[None, :] == 0
    sizes = tl.where(is_first, count.to(tl.int32) * SIZE & -16, 0)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r", [starts.to(tl.int64)[:, None], sizes], tl.int32, False, 1,
    )
# fmt: on
