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
def prefetch_rows(first: tl.tensor, rows: tl.tensor, pitch: tl.tensor, count: tl.tensor) -> None:
    """The first `count` elements of aligned rows, of which each thread asks for one."""
    SIZE: tl.constexpr = first.dtype.element_ty.primitive_bitwidth // 8
    size = count.to(tl.int32) * SIZE & -16
    rows = tl.where(size > 0, rows, 0).to(tl.int32)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 n; .reg .b64 row; mov.u32 n, %tid.x; setp.lt.s32 p, n, $2;"
        " cvt.u64.u32 row, n; mad.lo.s64 row, row, $3, $1;"
        " @p cp.async.bulk.prefetch.L2.global [row], $4; mov.u32 $0, 0; }",
        "=r,l,r,l,r", [first.to(tl.int64), rows, pitch.to(tl.int64) * SIZE, size],
        tl.int32, False, 1,
    )
# fmt: on
