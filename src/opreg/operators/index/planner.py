"""Sort an access into a shape class, and draft the launches that the class calls for."""

from __future__ import annotations

import torch

from opreg.core.floats import float_bits
from opreg.core.geometry import VECTOR_BYTES
from opreg.core.op import FLAG, WARPS, Target, powers_of_two
from opreg.core.plan import Decline, Plan
from opreg.operators.index import moves, passes, slabs, sums
from opreg.operators.index.access import Access, Operand
from opreg.operators.index.draft import Draft, as_words, halves
from opreg.operators.index.lines import Lines, as_lines, move_by_lines, take_by_lines
from opreg.operators.index.moves import MIN_ROW, arranged, moves_rows

CLASSES = (
    *("take_rows", "take_slices", "take_lines", "take_elements"),
    *("put_rows", "put_lines", "put_elements", "points"),
    *("atomic_rows", "atomic_elements", "add_lines", "slabs", "slabs_inner"),
    *("sum_table", "sum_rows", "sum_narrow", "sum_elements", "sum_sparse"),
)
SETTINGS = {
    "TILE_BYTES": powers_of_two(2**7, 2**18),
    "ROW_BYTES": powers_of_two(2**5, 2**18),
    "STRIP_BYTES": powers_of_two(2**5, 2**18),
    "WINDOW": powers_of_two(16, 1024),
    "num_warps": WARPS,
    "evict_first": FLAG,
    "UNROLL": (1, 2, 4, 8),
    "BLOCK": powers_of_two(64, 1024),
    "TURNS": range(1, 17),
    "CELLS": powers_of_two(2**12, 2**15),
    "SLAB_BYTES": powers_of_two(2**10, 2**26),
}

LONG_ROW = 1024  # bytes
NARROW_ROW = 512  # bytes, under which a sum's time goes by its number of ids
CROWDED = 8  # values for each element of the table, beside which widening it costs nothing
SORTED_ROW = 64  # elements: the atomics of a shorter row cost less than sorting it
SORTED_BYTES = 2**26  # of values, under which fp32 atomics cost less than a sort's launches
COPY_SHARE = 16  # a copy of the input counts for little, as PyTorch's is only 3% slower

FP32 = torch.float32
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, FP32)
ATOMIC = (FP32, torch.float64, torch.int32, torch.int64)
SUMMED = (*HALVES, *ATOMIC, torch.uint8, torch.int8, torch.int16)


def take(target: Target, access: Access) -> Plan:
    """The values become what the indices pick."""
    table, result = access.table.spec, access.values.spec
    dims, by_lines = arranged(access.dims), as_lines(target, access, writes=False)
    shape_class = _moving_class("take", target, access, moves_rows(dims), by_lines)
    if shape_class == "take_rows":
        # PyTorch has a kernel of its own for the long, aligned rows of a dense matrix.
        row_bytes = dims[0][0] * table.dtype.itemsize
        is_plain = len(dims) <= 2 and len(access.picks) == 1 and table.contiguous
        if not is_plain or table.misalignment or row_bytes % VECTOR_BYTES or row_bytes < LONG_ROW:
            shape_class = "take_slices"
    draft = Draft(target, shape_class, access)
    if by_lines and target.device.onchip_bytes:
        take_by_lines(draft, by_lines)
    else:
        moves.move(draft, moves.TAKE, _in_words(access))
    return draft.plan(result, access.numel * table.dtype.itemsize)


def put(target: Target, access: Access, input: Operand, value: complex | None = None) -> Plan:
    """The table becomes `input`, with the values or else `value` where the indices pick."""
    table, fills = access.table, value is not None
    _check_values(access)
    by_rows = moves_rows(arranged(access.dims), fills)
    by_lines = as_lines(target, access, writes=True)
    shape_class = _moving_class("put", target, access, by_rows, by_lines)
    draft, words = Draft(target, shape_class, access, input), _in_words(access)
    if by_lines and target.device.runs_ptx:
        move_by_lines(draft, moves.PUT, by_lines, input)
    else:
        if input is not table:
            moves.copy_unpicked(draft, input, access)
        if value is None:
            moves.move(draft, moves.PUT, words)
        else:
            moves.move(draft, moves.FILL, words, halves(value, table.spec.dtype))
    return draft.plan(table.spec, _written_bytes(access, input))


def add(
    target: Target,
    access: Access,
    input: Operand | None,
    in_order: bool,
    alpha: float = 1,
    skip: int | None = None,
) -> Plan:
    """The table becomes `input`, or zeros, plus `alpha` times the values where the indices pick.

    Floats are added in a fixed order if `in_order`. An index that equals `skip` adds nothing, and
    nor then does one that is out of range, as in an embedding's backward on the CPU.
    """
    table, dtype = access.table, access.table.spec.dtype
    _check_values(access)
    if dtype not in SUMMED:
        raise Decline(f"{dtype} is not summed here")
    is_single = dtype in FLOATS and _is_single(access) and not target.device.limits.has_few_cores
    if is_single and input is not None and input is not table:
        draft = Draft(target, "put_elements", access, input)
        moves.copy(draft, input, table)
        moves.move(draft, moves.GAIN, access, halves(alpha, FP32))
        return draft.plan(table.spec, _written_bytes(access, input))
    rows = sums.as_rows(access)
    by_key = sums.visits_table(rows, input)
    by_lines = None if in_order or dtype not in FLOATS else as_lines(target, access, writes=True)
    in_order = in_order and dtype.is_floating_point
    if input is not None and not in_order:
        shape_class = _in_any_order(target, rows)
    else:
        shape_class = None if rows.is_at_least(MIN_ROW) else "sum_elements"
    is_narrow = rows.width * dtype.itemsize < NARROW_ROW
    shape_class = shape_class or (
        "sum_narrow" if is_narrow else "sum_table" if by_key else "sum_rows"
    )

    draft = Draft(target, "add_lines" if by_lines else shape_class, access, input or table)
    if input is not None and by_lines and target.device.runs_ptx:
        move_by_lines(draft, moves.ADD, by_lines, input, float_bits(alpha))
    elif input is None or shape_class.startswith("sum"):
        passes.add_in_passes(draft, rows, input, in_order, alpha, skip)
    elif shape_class.startswith("slabs"):
        slabs.add_through_slabs(draft, access, input, alpha)
    else:
        if input is not table:
            moves.copy(draft, input, table)
        moves.move(draft, moves.ADD, access, halves(alpha, dtype))
    return draft.plan(table.spec, access.numel * dtype.itemsize)


def _moving_class(
    verb: str, target: Target, access: Access, by_rows: bool, by_lines: Lines | None
) -> str:
    # Several indices are first combined, one element at a time.
    if len(access.picks) > 1 and (not by_rows or target.device.limits.has_few_cores):
        return "points"
    return f"{verb}_{'rows' if by_rows else 'lines' if by_lines else 'elements'}"


def _in_any_order(target: Target, rows: sums.Rows) -> str | None:
    """The class of a sum that may use atomics, or `None` if sorting its rows is faster."""
    access, dtype = rows.access, rows.access.table.spec.dtype
    repays_sorting = rows.is_at_least(SORTED_ROW)
    if dtype in ATOMIC:
        is_large = access.numel * dtype.itemsize >= SORTED_BYTES
        if repays_sorting and is_large and not target.device.limits.has_few_cores:
            return None
        by_rows = moves_rows(arranged(access.dims)) and dtype.itemsize == 4
        return "atomic_rows" if by_rows else "atomic_elements"
    if repays_sorting:
        return None
    if dtype not in HALVES or not slabs.fits_slabs(access, target.config("slabs")["SLAB_BYTES"]):
        return "sum_sparse"
    # Widening repays itself through the cache, which picks along the innermost dim hit anyway.
    is_inner = access.picks[0].step == 1 and rows.number < CROWDED * rows.size
    return "slabs_inner" if is_inner else "slabs"


def _is_single(access: Access) -> bool:
    """Whether each line of the table has one value, as in the backward of a loss's gather."""
    return all(strides[0] and any(strides[2:]) for size, strides in access.dims if size > 1)


def _written_bytes(access: Access, input: Operand) -> int:
    copied = 0 if input is access.table else input.spec.numel // COPY_SHARE
    return max(access.numel, copied) * input.spec.dtype.itemsize


def _check_values(access: Access) -> None:
    if access.values.spec.dtype != access.table.spec.dtype:
        raise Decline("the values and the input differ in dtype")


def _in_words(access: Access) -> Access:
    return access._replace(table=as_words(access.table), values=as_words(access.values))
