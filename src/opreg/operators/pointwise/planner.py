"""Lay a problem out for the GPU kernels."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from opreg.core.geometry import VECTOR_BYTES, cdiv, dividers, is_dense, next_power_of_two
from opreg.core.plan import OUT, Config, Launch
from opreg.operators.pointwise import kernels
from opreg.operators.pointwise.formula import Input
from opreg.operators.pointwise.problem import MIN_COLUMNS, Problem, alignment, kernel_type

NUMBER, ADJACENT, SINGLE, DENSE, DOWN = (
    getattr(kernels, name).value for name in ("NUMBER", "ADJACENT", "SINGLE", "DENSE", "DOWN")
)

Strides = tuple[int, ...]


def flat(problem: Problem, config: Config) -> Launch:
    vec, block, sizes, access, strides = _lanes(problem, config)
    wide, total = problem.is_wide, prod(sizes)
    constants = {
        "BLOCK": block,
        "VEC": vec,
        "BACKWARDS": config["backwards"],
        "num_warps": config["num_warps"],
    }
    scalars = (total, dividers(sizes, wide))
    kernel, programs = kernels.pointwise_flat, cdiv(total, block)
    return _launch(problem, kernel, programs, scalars, strides, access, constants, wide)


def masked(problem: Problem, config: Config) -> Launch:
    """For a selection in place between a number and the result itself."""
    vec, block, sizes, access, strides = _lanes(problem, config, may_be_dense=False)
    mask, bits = problem.arguments[:2]
    assert isinstance(mask, Input)
    wide, total = problem.is_wide, prod(sizes)
    return Launch(
        kernels.fill_masked,
        cdiv(total, block),
        (mask.position, OUT),
        (torch.bool, problem.result.dtype),
        (total, dividers(sizes, wide), (strides[0], (bits,), strides[-1])),
        {"ACCESS": access[0], "BLOCK": block, "VEC": vec, "num_warps": config["num_warps"]},
        wide,
    )


def _lanes(
    problem: Problem, config: Config, may_be_dense: bool = True
) -> tuple[int, int, list[int], list[int], list[Strides]]:
    """Elements in a unit, units in a block, the dims' sizes, and each tensor's access and strides.

    A unit is 16 bytes of the widest tensor, so that all tensors spread alike over the threads.
    """
    sizes = [size for size, _ in problem.dims]
    given = list(zip(*[strides for _, strides in problem.dims]))
    full = VECTOR_BYTES // problem.widest
    if max(problem.dims[0][1]) == 1 and alignment(problem, 0, full) > 1:
        sizes[0] //= full
        access = [ADJACENT if each[0] else SINGLE for each in given]
        strides = [(1, *[s // full for s in each[1:]]) if each[0] else each for each in given]
        # A wide tensor that is only broadcast makes units small, so a block takes more of them.
        streamed = max([t.dtype.itemsize for t, s in zip(problem.tensors, given) if all(s)])
        return full, config["BLOCK"] * problem.widest // streamed, sizes, access, strides
    access = [
        DENSE if may_be_dense and not tensor.misalignment and is_dense(sizes, each) else SINGLE
        for tensor, each in zip(problem.tensors, given)
    ]
    return 1, config["BLOCK"] * min(full, 8), sizes, access, given


def tiles(problem: Problem, row: int, config: Config) -> Launch:
    dims = problem.dims
    dims = [dims[0], dims[row], *dims[1:row], *dims[row + 1 :]]
    width, height, *outer = [size for size, _ in dims]
    strides = list(zip(*[strides for _, strides in dims]))
    access = [ADJACENT if each[0] == 1 else DOWN if each[1] == 1 else SINGLE for each in strides]
    full = VECTOR_BYTES // problem.widest

    # A tile keeps its area, and narrows to fit tensors that are short one way.
    area = config["TILE_BYTES"] // max(2, problem.widest)
    rows = min(config["TILE_ROWS"], next_power_of_two(height))
    columns = max(MIN_COLUMNS, min(area // rows, next_power_of_two(width)))
    rows = area // columns
    grid = [cdiv(width, columns), cdiv(height, rows), *outer]
    wide = problem.is_wide
    constants = {
        "TILE": (columns, rows),
        "ALIGN": (
            min(columns, alignment(problem, 0, full)),
            min(rows, alignment(problem, row, full)),
        ),
        "num_warps": config["num_warps"],
    }
    scalars = (width, height, dividers(grid, wide))
    kernel = kernels.pointwise_tiles
    return _launch(problem, kernel, prod(grid), scalars, strides, access, constants, wide)


def _launch(
    problem: Problem,
    kernel: Any,
    programs: int,
    scalars: tuple[Any, ...],
    strides: Sequence[Strides],
    access: Sequence[int],
    constants: dict[str, Any],
    wide: bool,
) -> Launch:
    rest = zip(strides, access)
    pointers, sources, steps, ways = zip(
        *[
            (each.position, kernel_type(each.dtype), *next(rest))
            if isinstance(each, Input)
            else (OUT, torch.int8, (each,), NUMBER)
            for each in problem.arguments
        ]
    )
    return Launch(
        kernel,
        programs,
        (pointers, OUT),
        (torch.int8, problem.result.dtype),
        (*scalars, (*steps, strides[-1])),
        {
            **problem.constants(),
            "SOURCES": sources,
            "ACCESS": (*ways, access[-1]),
            **constants,
        },
        wide,
    )
