"""The pointwise kernel for chips with a few large cores, in the subset that `core.tasks` describes.

A task is a 2-D tile. Such a chip moves a tile in one transfer only where the compiler knows that a
stride is 1, so each tensor's strides along the tile come with their kind as a constexpr.
"""

from __future__ import annotations

from math import prod
from typing import Any

import torch

from opreg.blocks.casts import number, operand, stored
from opreg.blocks.division import widen
from opreg.blocks.forks import load_unpadded
from opreg.core.device import BARE_TYPES
from opreg.core.geometry import cdiv
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import OUT, Config, Decline, Launch
from opreg.core.tasks import task_launch
from opreg.operators.pointwise.formula import Input
from opreg.operators.pointwise.problem import Problem, kernel_type

RANK = 5
TILE_WIDTHS = (64, 256, 1024)  # or a whole block; few, since each is a compile
FEW_ROWS = 8
MIN_BLOCK = 64
BYTES = (torch.int8, torch.uint8)

# Bytes of buffer for each element of a tile, beside the tensors' own.
TEMPORARIES = 48
STRIDED = 128  # a transfer moves whole 32-byte blocks
WRAPPED = 448  # what Huawei's compiler takes to cut an integer down to 8 bits

NUMBER = tl.constexpr(0)
ACROSS = tl.constexpr(1)  # adjacent along the tile's rows
ONE_ROW = tl.constexpr(2)  # and every row is the same
ONE_COLUMN = tl.constexpr(3)
DOWN = tl.constexpr(4)
APART = tl.constexpr(5)


# fmt: off
@jit
def _argument(
    pointer: tl.tensor, column: tl.tensor, row: tl.tensor, columns: tl.tensor, rows: tl.tensor,
    across: tl.tensor, down: tl.tensor,
    ACCESS: tl.constexpr, SOURCE: tl.constexpr, COMMON: tl.constexpr, WORKING: tl.constexpr,
) -> tl.tensor:
    """`pointer` is at the tile's corner. A number's bits come as `across`."""
    if ACCESS == NUMBER:
        value = number(across, WORKING)
    else:
        if ACCESS == ONE_ROW:
            loaded = load_unpadded(pointer + column, column < columns)
        elif ACCESS == ONE_COLUMN:
            loaded = load_unpadded(pointer + row * down, row < rows)
        elif ACCESS == DOWN:
            line = tl.arange(0, column.shape[1])[:, None]
            along = tl.arange(0, row.shape[0])[None, :]
            mask = (line < columns) & (along < rows)
            loaded = tl.trans(load_unpadded(pointer + line * across + along, mask))
        else:
            if ACCESS == ACROSS:
                source = pointer + row * down + column
            else:
                source = pointer + row * down + column * across
            loaded = load_unpadded(source, (row < rows) & (column < columns))
        value = operand(loaded, SOURCE, COMMON, WORKING)
    return value


@jit
def pointwise_tasks(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, out: tl.tensor, tasks: tl.tensor,
    width: tl.tensor, height: tl.tensor, size2: tl.tensor, size3: tl.tensor,
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, x4: tl.tensor,
    y0: tl.tensor, y1: tl.tensor, y2: tl.tensor, y3: tl.tensor, y4: tl.tensor,
    z0: tl.tensor, z1: tl.tensor, z2: tl.tensor, z3: tl.tensor, z4: tl.tensor,
    out0: tl.tensor, out1: tl.tensor, out2: tl.tensor, out3: tl.tensor, out4: tl.tensor,
    fourth: tl.tensor, fifth: tl.tensor,
    FUNCTION: tl.constexpr, COMMON: tl.constexpr, WORKING: tl.constexpr,
    RESULT: tl.constexpr, OUT: tl.constexpr, ARGUMENTS: tl.constexpr,
    X: tl.constexpr, Y: tl.constexpr, Z: tl.constexpr, ADJACENT: tl.constexpr,
    X_TYPE: tl.constexpr, Y_TYPE: tl.constexpr, Z_TYPE: tl.constexpr,
    COLUMNS: tl.constexpr, ROWS: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    """Only the first three arguments of the function can be tensors. Strides are named by dim."""
    column, row = tl.arange(0, COLUMNS)[None, :], tl.arange(0, ROWS)[:, None]
    across, down = (width + COLUMNS - 1) // COLUMNS, (height + ROWS - 1) // ROWS
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        place = widen(task, WIDE)
        i0, i1 = place % across * COLUMNS, place // across % down * ROWS
        outer = place // across // down
        i2, i3, i4 = outer % size2, outer // size2 % size3, outer // size2 // size3
        columns = tl.minimum(width - i0, COLUMNS).to(tl.int32)
        rows = tl.minimum(height - i1, ROWS).to(tl.int32)
        a = _argument(
            x + (i0 * x0 + i1 * x1 + i2 * x2 + i3 * x3 + i4 * x4), column, row, columns, rows,
            widen(x0, WIDE), widen(x1, WIDE), X, X_TYPE, COMMON, WORKING,
        )
        b = _argument(
            y + (i0 * y0 + i1 * y1 + i2 * y2 + i3 * y3 + i4 * y4), column, row, columns, rows,
            widen(y0, WIDE), widen(y1, WIDE), Y, Y_TYPE, COMMON, WORKING,
        )
        c = _argument(
            z + (i0 * z0 + i1 * z1 + i2 * z2 + i3 * z3 + i4 * z4), column, row, columns, rows,
            widen(z0, WIDE), widen(z1, WIDE), Z, Z_TYPE, COMMON, WORKING,
        )
        if ARGUMENTS == 1:
            value = FUNCTION(a)
        elif ARGUMENTS == 2:
            value = FUNCTION(a, b)
        elif ARGUMENTS == 3:
            value = FUNCTION(a, b, c)
        elif ARGUMENTS == 4:
            value = FUNCTION(a, b, c, number(fourth, WORKING))
        else:
            value = FUNCTION(a, b, c, number(fourth, WORKING), number(fifth, WORKING))
        result = out + (i0 * out0 + i1 * out1 + i2 * out2 + i3 * out3 + i4 * out4)
        result = result + row * widen(out1, WIDE)
        if ADJACENT:
            result = result + column
        else:
            result = result + column * widen(out0, WIDE)
        tl.store(result, stored(value, RESULT, OUT), (row < rows) & (column < columns))
# fmt: on


def launch(target: Target, problem: Problem, row: int | None, config: Config) -> Launch:
    """`row` is the `transposed_dim`."""
    _check(problem)
    dims = problem.dims
    if row is not None:
        dims = [dims[0], dims[row], *dims[1:row], *dims[row + 1 :]]
    sizes, by_dim = zip(*dims, *[(1, (0,) * len(problem.tensors))] * (RANK - len(dims)))
    *of_inputs, of_result = zip(*by_dim)
    rest = iter(of_inputs)
    arguments = [*problem.arguments, 0, 0, 0, 0]
    pointers, dtypes, strides, access = zip(
        *[
            (each.position, each.dtype, steps := next(rest), _access(steps, sizes[1]))
            if isinstance(each, Input)
            else (OUT, problem.result.dtype, (each, 0, 0, 0, 0), NUMBER.value)
            for each in arguments[:3]
        ]
    )

    each_element = _buffer_for_an_element(problem, access.count(APART.value) + (of_result[0] != 1))
    block = 1 << (max(config["TILE_BYTES"] // each_element, MIN_BLOCK)).bit_length() - 1
    columns = _columns(sizes[0], sizes[1], block, is_transposed=row is not None)
    rows = block // columns
    tasks = cdiv(sizes[0], columns) * cdiv(sizes[1], rows) * prod(sizes[2:])
    constants: dict[str, Any] = {
        **problem.constants(),
        "ARGUMENTS": len(problem.arguments),
        **dict(zip("XYZ", access)),
        "ADJACENT": of_result[0] == 1,
        **dict(zip(("X_TYPE", "Y_TYPE", "Z_TYPE"), map(kernel_type, dtypes))),
        "COLUMNS": columns,
        "ROWS": rows,
        "WIDE": problem.is_wide,
    }
    return task_launch(
        target,
        pointwise_tasks,
        tasks,
        (*pointers, OUT),
        (*dtypes, problem.result.dtype),
        (tasks, *sizes[:-1], *strides[0], *strides[1], *strides[2], *of_result, *arguments[3:5]),
        constants,
        problem.is_wide,
        block * each_element,
    )


def _check(problem: Problem) -> None:
    formula = problem.formula
    if len(problem.dims) > RANK:
        raise Decline(f"more than {RANK} dims do not merge")
    # 64-bit integers take a scalar loop, which is exact, and better than no kernel at all.
    if problem.result.device.type in BARE_TYPES and problem.working != torch.int32:
        return
    if formula.divides:
        raise Decline("the chip has no exact quotient or remainder")
    if problem.working == torch.int64 and (formula.selects or not formula.moves):
        raise Decline("the chip has no 64-bit vector arithmetic")


def _buffer_for_an_element(problem: Problem, strided: int) -> int:
    dtypes = [tensor.dtype for tensor in problem.tensors]
    is_wider = max(problem.widest, problem.working.itemsize) > 1
    wraps = is_wider and not {problem.formula.dtype, dtypes[-1]}.isdisjoint(BYTES)
    transfers = 2 * sum([dtype.itemsize for dtype in dtypes]) + STRIDED * strided
    return TEMPORARIES + transfers + WRAPPED * wraps


def _access(strides: tuple[int, ...], height: int) -> int:
    if strides[0] == 0:
        return int(ONE_COLUMN.value)
    if strides[0] == 1:
        return int((ONE_ROW if strides[1] == 0 and height > 1 else ACROSS).value)
    return int((DOWN if strides[1] == 1 else APART).value)


def _columns(width: int, height: int, block: int, is_transposed: bool) -> int:
    if is_transposed:
        side = 1 << block.bit_length() // 2
        return side if height > FEW_ROWS else max(side, block // FEW_ROWS)
    return next((each for each in TILE_WIDTHS if width <= each < block and height > 1), block)
