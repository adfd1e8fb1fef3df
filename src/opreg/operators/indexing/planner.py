"""Sort an access into a shape class, and draft the launches that the class calls for."""

from __future__ import annotations

import torch

from opreg.core.geometry import VECTOR_BYTES
from opreg.core.op import FLAG, WARPS, Target, powers_of_two
from opreg.core.plan import Decline, Plan
from opreg.operators.indexing import moves, slabs, sums
from opreg.operators.indexing.access import Access, Operand
from opreg.operators.indexing.draft import Draft, as_words, halves
from opreg.operators.indexing.moves import MIN_ROW, arranged, moves_rows

CLASSES = (
    *("take_rows", "take_slices", "take_elements", "put_rows", "put_elements"),
    *("atomic_rows", "atomic_elements", "slabs", "sum_table", "sum_rows", "sum_elements"),
)
SETTINGS = {
    "TILE_BYTES": powers_of_two(2**7, 2**18),
    "ROW_BYTES": powers_of_two(2**5, 2**18),
    "num_warps": WARPS,
    "evict_first": FLAG,
    "UNROLL": (1, 2, 4, 8),
    "BLOCK": powers_of_two(64, 1024),
    "SLAB_BYTES": powers_of_two(2**10, 2**26),
}

HALVES = (torch.float16, torch.bfloat16)
ATOMIC = (torch.float32, torch.float64, torch.int32, torch.int64)
SUMMED = (*HALVES, *ATOMIC, torch.uint8, torch.int8, torch.int16)


def take(target: Target, access: Access) -> Plan:
    """The values become what the indices pick."""
    table, result = access.table.spec, access.values.spec
    dims = arranged(access.dims)
    if not moves_rows(dims):
        shape_class = "take_elements"
    else:
        # Whole, aligned rows of a dense matrix, which PyTorch has a kernel of its own for.
        is_plain = len(dims) <= 2 and table.contiguous
        is_aligned = not (table.misalignment or dims[0][0] * table.dtype.itemsize % VECTOR_BYTES)
        shape_class = "take_rows" if is_plain and is_aligned else "take_slices"
    draft = Draft(target, shape_class, access)
    moves.move(draft, moves.TAKE, _in_words(access))
    return draft.plan(result, access.numel * table.dtype.itemsize)


def put(target: Target, access: Access, input: Operand, value: complex | None = None) -> Plan:
    """The table becomes `input`, with the values or else `value` where the indices pick."""
    table, fills = access.table, value is not None
    _check_values(access)
    by_rows = moves_rows(arranged(access.dims), fills)
    draft = Draft(target, "put_rows" if by_rows else "put_elements", access, input)
    words = _in_words(access)
    if input is not table:
        moves.copy(draft, input, table)
    if value is None:
        moves.move(draft, moves.PUT, words)
    else:
        moves.move(draft, moves.FILL, words, halves(value, table.spec.dtype))
    return draft.plan(table.spec, access.numel * table.spec.dtype.itemsize)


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
    rows = sums.as_rows(access)
    is_long = rows.width >= MIN_ROW and rows.table_column == 1
    by_key = sums.visits_table(rows, input)
    shape_class = "sum_elements" if not is_long else "sum_table" if by_key else "sum_rows"
    if input is not None and not (in_order and dtype.is_floating_point):
        if dtype in ATOMIC:
            by_rows = moves_rows(arranged(access.dims)) and dtype.itemsize == 4
            shape_class = "atomic_rows" if by_rows else "atomic_elements"
        elif dtype in HALVES and not is_long:
            fits = slabs.fits_slabs(access, target.config("slabs")["SLAB_BYTES"])
            shape_class = "slabs" if fits else shape_class

    draft = Draft(target, shape_class, access, input or table)
    if input is None or shape_class.startswith("sum"):
        sums.add_in_order(draft, rows, input, by_key, alpha, skip)
    elif shape_class == "slabs":
        slabs.add_through_slabs(draft, access, input, alpha)
    else:
        if input is not table:
            moves.copy(draft, input, table)
        moves.move(draft, moves.ADD, access, halves(alpha, dtype))
    return draft.plan(table.spec, access.numel * dtype.itemsize)


def _check_values(access: Access) -> None:
    if access.values.spec.dtype != access.table.spec.dtype:
        raise Decline("the values and the input differ in dtype")


def _in_words(access: Access) -> Access:
    return access._replace(table=as_words(access.table), values=as_words(access.values))
