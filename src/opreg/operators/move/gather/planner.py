"""Sort a gather into a shape class, and lay out the kernel that its config asks for."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from opreg.core.geometry import (
    VECTOR_BYTES,
    WORDS,
    Dim,
    cdiv,
    dividers,
    is_aligned,
    is_dense,
    merge_dims,
    next_power_of_two,
)
from opreg.core.op import WARPS, Bound, Target, op, powers_of_two
from opreg.core.plan import OUT, Config, Launch, Plan, TensorSpec
from opreg.core.values import along, below
from opreg.operators.move.gather import cores
from opreg.operators.move.gather.function import gather
from opreg.operators.move.gather.kernels import gather_flat, gather_tiles
from opreg.operators.move.gather.problem import Gather, check

LAYOUTS = ("inner", "outer", "transposed")
LINE_KIB = (2, 4, 8, 16, 32, 64, 128)
MIN_TILED_ELEMENTS = 2**16  # below this the launch is all that costs
MIN_DEPTH = 64
MAX_STAGED_BYTES = 128 * 1024


class Lines(NamedTuple):
    """A gather that picks densely from lines of its input."""

    layout: str
    picks: Dim
    across: Dim  # from one line to the next
    batch: list[Dim]


@op(
    "gather",
    overloads=("gather", "gather.out"),
    matches="bits",
    bound=Bound.LOOK_UP,
    needs_gate=False,
    function=gather,
    valid={"index": below(along)},
    classes=(
        "expanded",
        "sparse",
        *(f"{layout}_{kib}k" for layout in LAYOUTS for kib in LINE_KIB),
        *(f"{layout}_long" for layout in LAYOUTS),
    ),
    settings={
        "method": ("flat", "strips", "staged"),
        "BLOCK": powers_of_two(64, 2**16),
        "STRIP": powers_of_two(1, 64),
        "STAGED_BYTES": powers_of_two(2**10, MAX_STAGED_BYTES),
        "num_warps": WARPS,
    },
)
def plan(
    target: Target,
    input: TensorSpec,
    dim: int,
    index: TensorSpec,
    *,
    sparse_grad: bool = False,
    out: TensorSpec | None = None,
    negative_indices: bool = False,
) -> Plan:
    gather = check(input, dim, index, out)
    numel = index.numel
    if numel == 0:
        return Plan(gather.result)
    itemsize = input.dtype.itemsize
    dims = gather.merged_dims()
    if target.device.limits.has_few_cores:
        return cores.plan(target, gather, dims, negative_indices)
    vectors = _moves_whole_vectors(gather, dims)
    lines = None if vectors or numel < MIN_TILED_ELEMENTS else _find_lines(gather)
    if lines is None:
        shape_class = "expanded" if vectors else "sparse"
    else:
        fits = (f"{kib}k" for kib in LINE_KIB if gather.size * max(2, itemsize) <= kib * 1024)
        shape_class = f"{lines.layout}_{next(fits, 'long')}"
    config = target.config(shape_class)
    if lines is None or config["method"] == "flat":
        launch = _flat(gather, dims, vectors, config, negative_indices)
    else:
        launch = _tiles(gather, lines, config, target.device.limits.cores, negative_indices)
    return Plan(gather.result, (launch,), shape_class, numel * itemsize)


def _moves_whole_vectors(gather: Gather, dims: list[Dim]) -> bool:
    """Whether each index picks an aligned 16 bytes or more, as an expanded index does."""
    vec = VECTOR_BYTES // gather.input.dtype.itemsize
    size, inner = dims[0]
    if vec == 1:
        return True
    return (
        inner == (1, 0, 1)
        and is_aligned(gather.input, vec, size, gather.step, *[s[0] for _, s in dims[1:]])
        and is_aligned(gather.result, vec, *[s[2] for _, s in dims[1:]])
    )


def _find_lines(gather: Gather) -> Lines | None:
    picks = gather.dims[gather.axis]
    if picks[0] < 8 or picks[0] * 8 < gather.size:
        return None  # most of a line would be read for nothing
    others = merge_dims(dim for d, dim in enumerate(gather.dims) if d != gather.axis)
    if picks[1][1:] == (1, 1):
        if gather.step == 1:
            return Lines("inner", picks, others[0] if others else (1, (0, 0, 0)), others[1:])
        layout = "transposed"
        across = next((dim for dim in others if dim[1][0] == 1), None)
    else:
        layout = "outer"
        across = others[0] if others and others[0][1][1:] == (1, 1) else None
    if across is None or across[0] < 8 or (gather.step != 1 and across[1][0] != 1):
        return None
    return Lines(layout, picks, across, [dim for dim in others if dim is not across])


def _flat(gather: Gather, dims: list[Dim], vectors: bool, config: Config, wrap: bool) -> Launch:
    itemsize, step = gather.input.dtype.itemsize, gather.step
    if vectors and itemsize < VECTOR_BYTES:
        vec = VECTOR_BYTES // itemsize
        (size, inner), *outer = dims
        dims = [(size // vec, inner), *[(n, (x // vec, i, o // vec)) for n, (x, i, o) in outer]]
        step //= vec
    sizes, strides = zip(*dims)
    x_strides, index_strides, out_strides = zip(*strides)
    total = prod(sizes)
    word = WORDS[8 if vectors else itemsize]
    return Launch(
        gather_flat,
        cdiv(total, config["BLOCK"]),
        (0, 1, OUT),
        (word, gather.index.dtype, word),
        (
            total,
            gather.size,
            step,
            dividers(sizes, gather.wide),
            x_strides,
            index_strides,
            out_strides,
        ),
        {
            "BLOCK": config["BLOCK"],
            "VEC": 2 if vectors else 1,
            "DENSE_INDEX": not (vectors or gather.index.misalignment)
            and is_dense(sizes, index_strides),
            "DENSE_OUT": not gather.result.misalignment and is_dense(sizes, out_strides),
            "WRAP": wrap,
            "num_warps": config["num_warps"],
        },
        gather.wide,
    )


def _tiles(gather: Gather, lines: Lines, config: Config, sms: int, wrap: bool) -> Launch:
    input, index, result = gather.input, gather.index, gather.result
    itemsize = input.dtype.itemsize
    count, (_, index_step, out_step) = lines.picks
    line_count, (x_across, index_across, out_across) = lines.across
    along, x_along = lines.layout != "outer", gather.step == 1

    depth = max(MIN_DEPTH, next_power_of_two(gather.size))
    line_bytes = depth * max(2, itemsize)  # bytes are staged in 16 bits
    if config["method"] == "staged" and line_bytes <= MAX_STAGED_BYTES:
        tile_lines = max(1, config["STAGED_BYTES"] // line_bytes)
    else:
        depth, tile_lines = 0, config["STRIP"]
    tile_lines = min(tile_lines, next_power_of_two(line_count), config["BLOCK"] // 16)
    picks = share = config["BLOCK"] // tile_lines
    sizes = [cdiv(line_count, tile_lines), *[size for size, _ in lines.batch]]
    if depth:
        # Several programs stage the same lines only where the card would otherwise idle.
        share = cdiv(count, picks * cdiv(2 * sms, prod(sizes))) * picks
    sizes.insert(0, cdiv(count, share))
    x_grid, index_grid, out_grid = zip(
        # A step that is never taken might not fit the offset type.
        (0, share * index_step, share * out_step) if share < count else (0, 0, 0),
        [tile_lines * stride if tile_lines < line_count else 0 for stride in lines.across[1]],
        *[strides for _, strides in lines.batch],
    )

    if along:
        width, length, index_stride, out_stride = picks, count, index_across, out_across
    else:
        width, length, index_stride, out_stride = tile_lines, line_count, index_step, out_step
    align = min(width, VECTOR_BYTES // min(itemsize, index.dtype.itemsize))
    aligned = is_aligned(index, align, length, index_stride, *index_grid[2:]) and is_aligned(
        result, align, out_stride, *out_grid[2:]
    )
    x_align = min(VECTOR_BYTES // itemsize, MIN_DEPTH if x_along else tile_lines)
    x_counts = (gather.size, x_across) if x_along else (line_count, gather.step)
    x_aligned = depth > 0 and is_aligned(input, x_align, *x_counts, *x_grid[2:])
    return Launch(
        gather_tiles,
        prod(sizes),
        (0, 1, OUT),
        (WORDS[itemsize], index.dtype, WORDS[itemsize]),
        (
            *(gather.size, count, line_count, share),
            *((gather.step, x_across), index_stride, out_stride),
            *(dividers(sizes, gather.wide), x_grid, index_grid, out_grid),
        ),
        {
            "LINES": tile_lines,
            "PICKS": picks,
            "DEPTH": depth,
            "X_ALONG": x_along,
            "X_ALIGN": x_align if x_aligned else 1,
            "ALONG": along,
            "ALIGN": align if aligned else 1,
            "WRAP": wrap,
            "num_warps": config["num_warps"],
            "num_stages": 1,
        },
        gather.wide,
    )
