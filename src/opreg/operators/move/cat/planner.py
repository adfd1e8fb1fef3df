"""Sort a cat into a shape class, and lay out its kernel."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from math import prod

from opreg.core.geometry import (
    VECTOR_BYTES,
    WORDS,
    cdiv,
    dividers,
    gcd,
    is_aligned,
    is_dense,
    next_power_of_two,
)
from opreg.core.op import FLAG, WARPS, Bound, Target, op, powers_of_two
from opreg.core.plan import INT32_LIMIT, Plan, TensorSpec
from opreg.operators.move.cat import cores
from opreg.operators.move.cat.function import cat
from opreg.operators.move.cat.kernels import cat_flat, cat_tiles
from opreg.operators.move.cat.problem import Cat, check
from opreg.operators.move.cat.records import (
    columns_of,
    kinds_of,
    plan_with_records,
    slots_for,
)

MIN_TILE_SIDE = 16


@op(
    "cat",
    overloads=("cat", "cat.out"),
    aliases=("vstack",),
    matches="bits",
    bound=Bound.JOIN,
    needs_gate=False,
    function=cat,
    falls_back_on="converting complex, fp8 or wide unsigned dtypes; over 8 inputs in a graph",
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
    cat = check(target.device, tensors, dim, out)
    if not cat.inputs:
        return Plan(cat.result)
    if target.device.limits.has_few_cores:
        return cores.plan(target, cat)
    row = _transposed_dim(cat) if max(cat.dims[0][1]) > 1 else None
    return _flat(cat, target) if row is None else _tiles(cat, row, target)


def _transposed_dim(cat: Cat) -> int | None:
    """The dim along which the inputs that are strided on the result's innermost one are not."""
    inner = cat.dims[0][1]
    extents = _extents(cat)
    if inner[-1] != 1 or cat.result.dtype.itemsize > 8 or extents[0] < MIN_TILE_SIDE:
        return None
    for d, (_, strides) in enumerate(cat.dims):
        if extents[d] >= MIN_TILE_SIDE and any(s == 1 < i for s, i in zip(strides, inner)):
            return d
    return None


def _extents(cat: Cat) -> list[int]:
    """The shape of an average input."""
    return [n // len(cat.inputs) if d == cat.axis else n for d, (n, _) in enumerate(cat.dims)]


def _flat(cat: Cat, target: Target) -> Plan:
    result, inputs, lengths, count = cat.result, cat.inputs, cat.lengths, len(cat.inputs)
    dims, outer = cat.dims, cat.axis + 1
    if len(dims) > outer + 1 and cat.axis == 0 and dims[0][0] * result.dtype.itemsize % 128 == 0:
        # L2 gathers scattered writes of whole rows, but nothing can gather scattered reads.
        longest = lengths.index(max(lengths))
        dims = dims[:outer] + sorted(dims[outer:], key=lambda dim: dim[1][longest])
    sizes, strides = [size for size, _ in dims], [each for _, each in dims]
    itemsize = result.dtype.itemsize
    itemsizes = [t.dtype.itemsize for t in inputs] if cat.converts else [itemsize] * count
    vec = VECTOR_BYTES // max(itemsize, *itemsizes)
    runs = lengths if cat.axis == 0 else sizes[:1]
    vectors = vec == 1 or (
        strides[0].count(1) == count + 1
        and gcd(vec, *runs, *chain(*strides[1:])) == vec
        and not result.misalignment % (vec * itemsize)
        and not any([t.misalignment and not is_aligned(t, vec) for t in inputs])
    )
    if not vectors:
        vec = 1
    out_strides = [stride[-1] // vec for stride in strides]
    if vec > 1:
        sizes[0] //= vec
        strides[0], out_strides[0] = (vec,) * count, 1
        if cat.axis == 0:
            lengths = [length // vec for length in lengths]

    if cat.converts:
        word = result.dtype
        dtypes, kinds = kinds_of([tensor.dtype for tensor in inputs])
    else:
        word, vec = (WORDS[8], 2) if vectors else (WORDS[itemsize], 1)
        dtypes, kinds = [word], (0,) * count
    shape_class = "unaligned" if not vectors else "converted" if cat.converts else "aligned"
    size = prod(result.shape) * itemsize
    slots = slots_for(count)
    if not slots:
        size = cat.size_of_long_list
        if shape_class != "aligned":
            shape_class = f"many_{shape_class}"
        else:
            shape_class = "many" if inputs[0].contiguous else "many_strided"

    config = target.config(shape_class)
    block, total, wide = config["BLOCK"], prod(sizes), cat.reach >= INT32_LIMIT
    touched = slots
    if not slots and cat.axis == len(sizes) - 1 and min(lengths) * prod(sizes[:-1]) >= block:
        touched = 2
    columns = columns_of(lengths, kinds, itemsizes, strides)
    constants = {
        "DTYPES": tuple(dtypes),
        "INPUTS": touched,
        "BLOCK": block,
        "VEC": vec,
        "DENSE": not result.misalignment and is_dense(sizes, out_strides),
        "EVICT": "evict_first" if config["evict_first"] else "",
        "num_warps": config["num_warps"],
    }
    scalars = (total, dividers(sizes, wide), tuple(out_strides))
    return plan_with_records(
        cat,
        shape_class,
        size,
        columns,
        cat_flat,
        cdiv(total, block),
        word,
        scalars,
        constants,
        wide,
    )


def _tiles(cat: Cat, row: int, target: Target) -> Plan:
    result, axis = cat.result, cat.axis
    sizes, strides = zip(*cat.dims)
    itemsizes = [tensor.dtype.itemsize for tensor in cat.inputs]
    out_strides = tuple([stride[-1] for stride in strides])
    transposed = [stride == 1 for stride in strides[row][:-1]]

    load_align = VECTOR_BYTES // max(itemsizes)
    runs = cat.lengths if axis == row else [sizes[row]]
    across = zip(*strides[:row], *strides[row + 1 :])
    if gcd(load_align, *runs) != load_align or not all(
        is_aligned(tensor, load_align, *others)
        for tensor, others, is_transposed in zip(cat.inputs, across, transposed)
        if is_transposed
    ):
        load_align = 1
    store_align = VECTOR_BYTES // result.dtype.itemsize
    runs = cat.lengths if axis == 0 else [sizes[0]]
    if not is_aligned(result, store_align, *runs, *out_strides[1:]):
        store_align = 1
    shape_class = "transposed" if min(load_align, store_align) > 1 else "transposed_unaligned"
    config = target.config(shape_class)

    # A tile keeps its area, and narrows to fit inputs that are short one way.
    extents = _extents(cat)
    area = config["TILE_BYTES"] // max(2, result.dtype.itemsize, *itemsizes)
    tile_rows = min(config["TILE_ROWS"], next_power_of_two(extents[row]))
    tile_columns = max(MIN_TILE_SIDE, min(area // tile_rows, next_power_of_two(extents[0])))
    tile_rows = area // tile_columns
    grid = list(sizes)
    grid[0], grid[row] = cdiv(sizes[0], tile_columns), cdiv(sizes[row], tile_rows)
    # Offsets count from a tile's corner, which may lie a tile's length outside an input.
    overhang = max(*strides[0], *strides[row]) * max(itemsizes) * max(tile_rows, tile_columns)
    wide = cat.reach + overhang >= INT32_LIMIT

    word = result.dtype if cat.converts else WORDS[result.dtype.itemsize]
    read_as = [tensor.dtype if cat.converts else word for tensor in cat.inputs]
    distinct, kinds = kinds_of(list(zip(read_as, transposed)))
    dtypes, flags = zip(*distinct)
    columns = columns_of(cat.lengths, kinds, itemsizes, strides)
    constants = {
        "DTYPES": tuple(dtypes),
        "TRANSPOSED": flags,
        "ROW": row,
        "ROWS": tile_rows,
        "COLUMNS": tile_columns,
        "LOAD_ALIGN": load_align,
        "STORE_ALIGN": store_align,
        "num_warps": config["num_warps"],
    }
    size, scalars = result.numel * result.dtype.itemsize, (dividers(grid, wide), sizes, out_strides)
    return plan_with_records(
        cat, shape_class, size, columns, cat_tiles, prod(grid), word, scalars, constants, wide
    )
