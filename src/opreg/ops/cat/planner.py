"""Sort a cat into a shape class, and lay out its kernel and its inputs' records."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain
from math import gcd, prod
from operator import attrgetter, mul
from typing import Any

import torch

from opreg.core.compiler import TRITON_TYPES
from opreg.core.geometry import (
    VECTOR_BYTES,
    WORDS,
    cdiv,
    dividers,
    is_aligned,
    is_dense,
    next_power_of_two,
)
from opreg.core.op import FLAG, WARPS, Target, op, powers_of_two
from opreg.core.plan import OUT, TABLE, Config, Decline, Launch, Plan, PointerTable, TensorSpec
from opreg.ops.cat.kernels import cat_flat, cat_tiles
from opreg.ops.cat.problem import Cat, check

SLOTS = 8  # records that travel as kernel arguments
MIN_TILE_SIDE = 16

Columns = list[list[int]]


def triage(target: Target, tensors: list[torch.Tensor]) -> None:
    """Describing many small inputs takes longer than the native kernel does to copy them."""
    size = sum(map(attrgetter("nbytes"), tensors)) // len(tensors)
    if size < target.entries["many"].native_below:
        first, last = tensors[0], tensors[-1]
        # Native copies strided and converted inputs far more slowly. Two samples keep this cheap.
        if first.is_contiguous() and last.is_contiguous() and first.dtype == last.dtype:
            raise Decline("native is faster for many small inputs")


@op(
    "cat",
    overloads=("cat", "cat.out"),
    aliases=("vstack",),
    triage=triage,
    classes=(
        *("aligned", "unaligned", "converted"),
        *("many", "many_strided", "many_unaligned", "many_converted"),
        *("transposed", "transposed_unaligned"),
    ),
    settings={
        "BLOCK": powers_of_two(256, 2**16),
        "TILE_BYTES": powers_of_two(2**12, 2**18),
        "TILE_ROWS": powers_of_two(MIN_TILE_SIDE, 256),
        "num_warps": WARPS,
        "evict_first": FLAG,
    },
)
def plan(
    target: Target, tensors: Sequence[TensorSpec], dim: int = 0, *, out: TensorSpec | None = None
) -> Plan:
    cat = check(tensors, dim, out)
    count = len(cat.inputs)
    if count == 0:
        return Plan(cat.result)
    row = _transposed_dim(cat)
    shape_class, launch, columns = _flat(cat, target) if row is None else _tiles(cat, row, target)

    size = cat.result.numel * cat.result.dtype.itemsize
    if count <= SLOTS:
        return Plan(cat.result, (launch,), shape_class, size)
    words = array("q" if launch.wide else "i", chain.from_iterable(columns))
    table = PointerTable(cat.positions, words.tobytes())
    # The host's cost grows with the count, so the crossover goes by the size of an input.
    return Plan(cat.result, (launch,), shape_class, size // count if row is None else size, table)


def _transposed_dim(cat: Cat) -> int | None:
    """The dim along which the inputs that are strided on the result's innermost one are not."""
    size, inner = cat.dims[0]
    count = len(cat.inputs)
    if max(inner) <= 1 or inner[-1] != 1 or cat.result.dtype.itemsize > 8:
        return None
    mean = cat.dims[cat.axis][0] // count
    if (mean if cat.axis == 0 else size) < MIN_TILE_SIDE:
        return None
    for d, (size, strides) in enumerate(cat.dims):
        if d > 0 and (mean if d == cat.axis else size) >= MIN_TILE_SIDE:
            if any(strides[i] == 1 < inner[i] for i in range(count)):
                return d
    return None


def _flat(cat: Cat, target: Target) -> tuple[str, Launch, Columns]:
    result, count = cat.result, len(cat.inputs)
    sizes, strides = map(list, zip(*cat.dims, strict=True))
    itemsizes = [tensor.dtype.itemsize for tensor in cat.inputs]
    itemsize = result.dtype.itemsize
    vec = VECTOR_BYTES // max(itemsize, *itemsizes)
    runs = cat.lengths if cat.axis == 0 else sizes[:1]
    vectors = vec == 1 or (
        strides[0].count(1) == count + 1
        and gcd(vec, *runs, *chain.from_iterable(strides[1:])) == vec
        and not any([t.misalignment % (vec * t.dtype.itemsize) for t in (*cat.inputs, result)])
    )
    starts = list(accumulate(cat.lengths, initial=0))
    out_strides = [stride[-1] for stride in strides]
    if not vectors:
        vec = 1
    elif vec > 1:
        sizes[0] //= vec
        strides[0] = (vec,) * count
        out_strides[1:] = [stride // vec for stride in out_strides[1:]]
        if cat.axis == 0:
            starts = [start // vec for start in starts]

    if cat.converts:
        shape_class, word = "converted", result.dtype
        dtypes, kinds = _kinds([tensor.dtype for tensor in cat.inputs])
    else:
        shape_class, word = ("aligned", WORDS[8]) if vectors else ("unaligned", WORDS[itemsize])
        dtypes, kinds, vec = [word], [0] * count, 2 if vectors else 1
    if not vectors:
        shape_class = "unaligned"
    if count > SLOTS:
        if shape_class == "aligned" and cat.inputs[0].span != cat.inputs[0].numel:
            shape_class = "strided"
        shape_class = "many" if shape_class == "aligned" else f"many_{shape_class}"
    config = target.config(shape_class)
    total = prod(sizes)
    columns = [starts[:-1], kinds, *[list(map(mul, itemsizes, stride)) for stride in strides]]
    constants = {
        "BLOCK": config["BLOCK"],
        "VEC": vec,
        "DENSE": not result.misalignment and is_dense(sizes, out_strides),
        "EVICT": "evict_first" if config["evict_first"] else "",
    }
    scalars = (total, dividers(sizes, cat.wide), tuple(out_strides))
    programs = cdiv(total, config["BLOCK"])
    launch = _launch(cat, cat_flat, programs, word, dtypes, columns, scalars, constants, config)
    return shape_class, launch, columns


def _tiles(cat: Cat, row: int, target: Target) -> tuple[str, Launch, Columns]:
    result, axis = cat.result, cat.axis
    sizes, strides = zip(*cat.dims, strict=True)
    itemsizes = [tensor.dtype.itemsize for tensor in cat.inputs]
    out_strides = tuple([stride[-1] for stride in strides])
    transposed = [stride == 1 for stride in strides[row][:-1]]

    load_align = VECTOR_BYTES // max(itemsizes)
    runs = cat.lengths if axis == row else [sizes[row]]
    across = [stride for d, stride in enumerate(strides) if d != row]
    if gcd(load_align, *runs) != load_align or not all(
        is_aligned(tensor, load_align, *[stride[i] for stride in across])
        for i, tensor in enumerate(cat.inputs)
        if transposed[i]
    ):
        load_align = 1
    store_align = VECTOR_BYTES // result.dtype.itemsize
    runs = cat.lengths if axis == 0 else [sizes[0]]
    if not is_aligned(result, store_align, *runs, *out_strides[1:]):
        store_align = 1
    shape_class = "transposed" if min(load_align, store_align) > 1 else "transposed_unaligned"
    config = target.config(shape_class)

    # A tile keeps its area, and narrows to fit inputs that are short one way.
    extents = [size // len(cat.inputs) if d == axis else size for d, size in enumerate(sizes)]
    area = config["TILE_BYTES"] // max(2, result.dtype.itemsize, *itemsizes)
    tile_rows = min(config["TILE_ROWS"], next_power_of_two(extents[row]))
    tile_columns = max(MIN_TILE_SIDE, min(area // tile_rows, next_power_of_two(extents[0])))
    tile_rows = area // tile_columns
    # Offsets count from a tile's corner, which may lie a tile's length outside an input.
    overhang = max(*strides[0], *strides[row]) * max(itemsizes) * max(tile_rows, tile_columns)
    cat = cat._replace(reach=cat.reach + overhang)
    grid = list(sizes)
    grid[0], grid[row] = cdiv(sizes[0], tile_columns), cdiv(sizes[row], tile_rows)

    word = result.dtype if cat.converts else WORDS[result.dtype.itemsize]
    read_as = [tensor.dtype if cat.converts else word for tensor in cat.inputs]
    distinct, kinds = _kinds(list(zip(read_as, transposed, strict=True)))
    dtypes, flags = zip(*distinct, strict=True)
    starts = list(accumulate(cat.lengths[:-1], initial=0))
    columns = [starts, kinds, *[list(map(mul, itemsizes, stride)) for stride in strides]]
    constants = {
        "TRANSPOSED": flags,
        "ROW": row,
        "ROWS": tile_rows,
        "COLUMNS": tile_columns,
        "LOAD_ALIGN": load_align,
        "STORE_ALIGN": store_align,
    }
    scalars = (dividers(grid, cat.wide), sizes, out_strides)
    launch = _launch(cat, cat_tiles, prod(grid), word, dtypes, columns, scalars, constants, config)
    return shape_class, launch, columns


def _kinds(traits: list[Any]) -> tuple[list[Any], list[int]]:
    """The distinct traits, and each input's index among them. Their order is not the inputs'."""
    distinct = sorted(set(traits), key=str)
    return distinct, list(map(distinct.index, traits))


def _launch(
    cat: Cat,
    kernel: Any,
    programs: int,
    word: torch.dtype,
    dtypes: Sequence[torch.dtype],
    columns: Columns,
    scalars: tuple[Any, ...],
    constants: dict[str, Any],
    config: Config,
) -> Launch:
    """Put the records, or the table that holds them, in front of a kernel's own arguments."""
    count = len(cat.inputs)
    constants["AXIS"] = cat.axis
    constants["DTYPES"] = tuple([TRITON_TYPES[dtype] for dtype in dtypes])
    constants["TABLE"] = count > SLOTS
    constants["num_warps"] = config["num_warps"]
    if count > SLOTS:
        scalars = (count, 0, *scalars)
        return Launch(
            kernel, programs, (TABLE, OUT), (torch.int64, word), scalars, constants, cat.wide
        )
    # Spare slots start past every lane, so that none owns a place.
    spare = (2**63 - 1 if cat.wide else 2**31 - 1,) * (SLOTS - count)
    sources = (*cat.positions, *[OUT] * len(spare))
    scalars = (count, tuple([(*column, *spare) for column in columns]), *scalars)
    return Launch(
        kernel, programs, (sources, OUT), (torch.int8, word), scalars, constants, cat.wide
    )
