"""Sort a gather into a shape class, and lay out the kernel that its config asks for."""

from __future__ import annotations

from math import prod

from opreg.blocks.picking import Lines, pays_to_stage, pick_launch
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
from opreg.operators.move.gather.kernels import gather_flat
from opreg.operators.move.gather.problem import Gather, check

LAYOUTS = ("inner", "outer", "transposed")
LINE_KIB = (2, 4, 8, 16, 32, 64, 128)
MIN_TILED_ELEMENTS = 2**16  # below this the launch is all that costs
MAX_STAGED_BYTES = 256 * 1024
# To have this much of lines side by side, it pays to stage them only in part.
ABREAST_BYTES = {"inner": 0, "outer": 32, "transposed": 16}
MIN_LINE = 128  # where picks lie along memory, the L1 cache serves shorter lines as well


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
    found = None if vectors or numel < MIN_TILED_ELEMENTS else _find_lines(gather, negative_indices)
    shape_class = _class_of(target, *found) if found else "expanded" if vectors else "sparse"
    config = target.config(shape_class)
    if not found or config["method"] == "flat" or (found[0] != "outer" and gather.size < MIN_LINE):
        launch = _flat(gather, dims, vectors, config, negative_indices)
    else:
        launch = _tiles(target, *found, config)
    if found and config["method"] == "strips":  # which gain only on an input that outgrows L2
        numel = min(numel, input.numel)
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


def _find_lines(gather: Gather, wrap: bool) -> tuple[str, Lines] | None:
    """For a gather that picks densely from lines of its input, also their layout."""
    picks = gather.dims[gather.axis]
    if picks[0] < 8 or picks[0] * 8 < gather.size:
        return None  # most of a line would be read for nothing
    others = merge_dims(dim for d, dim in enumerate(gather.dims) if d != gather.axis)
    across: Dim | None
    if picks[1][1:] != (1, 1):
        layout, across = "outer", others[0] if others and others[0][1][1:] == (1, 1) else None
    elif gather.step != 1:
        layout, across = "transposed", next((dim for dim in others if dim[1][0] == 1), None)
    else:
        layout, across = "inner", others[0] if others else (1, (0, 0, 0))
    if across is None or (gather.step != 1 and across[1][0] != 1):
        return None
    if layout != "inner" and across[0] < 8:
        return None
    batch = [dim for dim in others if dim is not across]
    along = gather.input, gather.index.dtype, gather.size, gather.step
    return layout, Lines(*along, picks, across, batch, wrap, gather.wide)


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


def _class_of(target: Target, layout: str, lines: Lines) -> str:
    """Lines that it would not pay to stage count as long, whatever their length."""
    line_bytes = lines.size * max(2, lines.input.dtype.itemsize)
    kib = next((kib for kib in LINE_KIB if line_bytes <= kib * 1024), LINE_KIB[-1])
    if height := _staged_lines(target, layout, lines, target.config(f"{layout}_{kib}k")):
        is_long = not pays_to_stage(target, lines, height)
    else:
        is_long = line_bytes > kib * 1024
    return f"{layout}_long" if is_long else f"{layout}_{kib}k"


def _staged_lines(target: Target, layout: str, lines: Lines, config: Config) -> int:
    """How many lines a program stages, if any."""
    room = target.device.onchip_bytes
    if config["method"] != "staged" or not room:
        return 0
    wanted = min(config["STAGED_BYTES"], next_power_of_two(room))
    height = max(1, wanted // lines.staged_bytes)
    is_broad = height > 1 and height * lines.input.dtype.itemsize > ABREAST_BYTES[layout]
    return height // 2 if wanted > room and is_broad else height


def _tiles(target: Target, layout: str, lines: Lines, config: Config) -> Launch:
    staged = _staged_lines(target, layout, lines, config)
    height = staged or config["STRIP"]
    return pick_launch(target, lines, height, config["BLOCK"], config["num_warps"], staged > 0)
