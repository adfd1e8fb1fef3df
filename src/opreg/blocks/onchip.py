"""Scattered access to a GPU's shared memory, which Triton has no words for.

These are PTX, so they need `Device.runs_ptx`, and `fetch` needs `Device.onchip_bytes`. A *cell*
holds 32 bits. Put `tl.debug_barrier()` between accesses that depend on one another. What speaks of
warps takes a vector with one lane for each thread.
"""

from __future__ import annotations

from opreg.core.language import jit, tl


def bytes_for(cells: int) -> int:
    """The `shared_bytes` of a launch that allocates so many, with room for any padding."""
    return cells and 4 * cells + 1024


# fmt: off
@jit
def allocate(CELLS: tl.constexpr) -> tl.tensor:
    """The address of the program's cells. Call it once."""
    # Dynamic shared memory follows what is declared. Triton uses its start, and this its end.
    end = tl.inline_asm_elementwise(
        "{ .shared .align 16 .b8 start[16]; .reg .b32 size; mov.u32 size, %dynamic_smem_size;"
        " mov.u32 $0, start; add.u32 $0, $0, size; }",
        "=r,r", [tl.program_id(0)], tl.int32, False, 1,
    )
    return (end - 4 * CELLS) & -16


@jit
def read(cells: tl.tensor, cell: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "ld.shared.b32 $0, [$1];", "=r,r", [cells + 4 * cell], tl.int32, False, 1
    )


@jit
def write(cells: tl.tensor, cell: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p st.shared.b32 [$1], $2; mov.u32 $0, 0; }",
        "=r,r,r,r", [cells + 4 * cell, bits, mask.to(tl.int32)], tl.int32, False, 1,
    )


@jit
def add(cells: tl.tensor, cell: tl.tensor, term: tl.tensor, mask: tl.tensor) -> None:
    """Add fp32 atomically. Threads share the lanes of a small tensor, so give each its own."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p red.shared.add.f32 [$1], $2; mov.u32 $0, 0; }",
        "=r,r,f,r", [cells + 4 * cell, term, mask.to(tl.int32)], tl.int32, False, 1,
    )


@jit
def count(cells: tl.tensor, cell: tl.tensor, mask: tl.tensor) -> None:
    """Add 1 atomically."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p red.shared.add.u32 [$1], 1; mov.u32 $0, 0; }",
        "=r,r,r", [cells + 4 * cell, mask.to(tl.int32)], tl.int32, False, 1,
    )


@jit
def take_turns(cells: tl.tensor, cell: tl.tensor) -> tl.tensor:
    """The lanes of a warp, in order, each read their cell and add 1 to it."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 peers, before, old; .reg .pred p; match.any.sync.b32 peers, $1, -1;"
        " ld.shared.b32 old, [$1]; mov.u32 before, %lanemask_lt; and.b32 before, before, peers;"
        " setp.eq.s32 p, before, 0; popc.b32 before, before; popc.b32 peers, peers;"
        " add.s32 peers, peers, old; bar.warp.sync -1; @p st.shared.b32 [$1], peers;"
        " bar.warp.sync -1; add.s32 $0, old, before; }",
        "=r,r", [cells + 4 * cell], tl.int32, False, 1,
    )


@jit
def votes(mask: tl.tensor) -> tl.tuple:
    """How many lanes of the warp are true: before each, and in all."""
    return tl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 all, before; setp.ne.s32 p, $2, 0;"
        " vote.sync.ballot.b32 all, p, -1; mov.u32 before, %lanemask_lt;"
        " and.b32 before, before, all; popc.b32 $0, before; popc.b32 $1, all; }",
        "=r,=r,r", [mask.to(tl.int32)], (tl.int32, tl.int32), False, 1,
    )


@jit
def fetch(
    cells: tl.tensor, byte: tl.tensor, address: tl.tensor, mask: tl.tensor, BYTES: tl.constexpr
) -> None:
    """Start to copy an aligned 4, 8 or 16 bytes of device memory, through no register."""
    if BYTES == 16:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $3, 0; mov.u32 $0, 0;"
            " @p cp.async.cg.shared.global.L2::128B [$1], [$2], 16; }",
            "=r,r,l,r", [cells + byte, address, mask.to(tl.int32)], tl.int32, False, 1,
        )
    else:
        size = tl.full(byte.shape, BYTES, tl.int32)
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $3, 0; mov.u32 $0, 0;"
            " @p cp.async.ca.shared.global.L2::128B [$1], [$2], $4; }",
            "=r,r,l,r,n", [cells + byte, address, mask.to(tl.int32), size], tl.int32, False, 1,
        )


@jit
def await_fetches() -> None:
    """Those of all the program's threads."""
    tl.inline_asm_elementwise("cp.async.wait_all;", "=r", [], tl.int32, False, 1)
    tl.debug_barrier()
# fmt: on
