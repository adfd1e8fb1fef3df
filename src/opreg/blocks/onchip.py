"""Scattered access to a GPU's shared memory, which Triton has no words for.

These are PTX, so they need `Device.runs_ptx`. A *cell* holds 32 bits. Put `tl.debug_barrier()`
between accesses that depend on one another.
"""

from __future__ import annotations

from opreg.core.language import jit, tl

MOST_DECLARED = tl.constexpr(8192)  # cells: a kernel may declare only 48 KiB


def bytes_for(cells: int) -> int:
    """The `shared_bytes` of a launch that allocates so many, with room for any padding."""
    return 0 if cells <= MOST_DECLARED.value else 4 * cells + 1024


# fmt: off
@jit
def allocate(CELLS: tl.constexpr) -> tl.tensor:
    """The address of the program's cells. Call it once."""
    if CELLS <= 4096:
        return tl.inline_asm_elementwise(
            "{ .shared .align 16 .b32 cells[4096]; mov.u32 $0, cells; }",
            "=r,r", [tl.program_id(0)], tl.int32, False, 1,
        )
    elif CELLS <= MOST_DECLARED:
        return tl.inline_asm_elementwise(
            "{ .shared .align 16 .b32 cells[8192]; mov.u32 $0, cells; }",
            "=r,r", [tl.program_id(0)], tl.int32, False, 1,
        )
    else:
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
# fmt: on
