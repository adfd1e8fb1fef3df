"""topk: by repeated maxima in short rows, and by bisection in long ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from opreg.blocks.rows.layout import (
    FLOATS,
    HALVES,
    INTEGERS,
    MAX_WARPS,
    SETTINGS,
    Rows,
    accumulator,
    arrange,
    dims_of,
    is_wide,
    require,
    scratch,
    tile,
)
from opreg.blocks.scratch import MAX_SCRATCH
from opreg.core.chain import chained
from opreg.core.geometry import WORDS, cdiv, dense_like, next_power_of_two, wrap_dim
from opreg.core.op import Bound, Target, op
from opreg.core.plan import OUT, Config, Decline, Launch, Plan, TensorSpec, extra
from opreg.core.tasks import task_launch
from opreg.operators.reduce.topk_kernels import extract_kernel, peaks_kernel, select_kernel
from opreg.runtime.edges import (
    edges_of_rows,
)
from opreg.runtime.samples import (
    BF16,
    FP32,
    NEAR_THE_FLOOR,
    SHORT_NAMES,
    THRICE_EAGER_AND_AHEAD,
    Case,
    Goal,
    Workloads,
    random,
)

EXTRACT_LENGTH, EXTRACT_K = 1024, 32  # repeated maxima cost their product
MAX_K = 256  # sorting costs its square
MAX_CANDIDATES = 16384
COMPARED = 4096  # pairs at once, in sorting
MIN_GROUP = 8
KEYS_PER_WARP = 512
THREAD_KEYS = 16  # the most that `_pick` has bits for
UNUSED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of their keys


class TopK(NamedTuple):
    input: TensorSpec
    values: TensorSpec
    layout: Rows
    k: int
    least: bool
    wide: bool


def _in_natives_order(
    ours: list[torch.Tensor],
    native: list[torch.Tensor],
    input: torch.Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> list[torch.Tensor]:
    """Unsorted results may come in any order, and tied zeros may differ in sign."""
    if not sorted:
        order = ours[0].argsort(dim).gather(dim, native[0].argsort(dim).argsort(dim))
        ours = [each.gather(dim, order) for each in ours]
    return [torch.where(ours[0] == native[0], native[0], ours[0]), *ours[1:]]


@op(
    "topk",
    overloads=("topk",),
    matches="values",
    invariant=True,
    bound=Bound.REDUCE,
    ambiguous=_in_natives_order,
    classes=("router", "long", "outer"),
    settings={name: SETTINGS[name] for name in ("BLOCK", "num_warps", "evict_first")},
    falls_back_on=f"k over {MAX_K}; rows of millions; on NPUs and MLUs, rows over 1,024",
)
def plan_topk(
    target: Target,
    input: TensorSpec,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> Plan:
    require(input, FLOATS + INTEGERS[1:])
    dim = wrap_dim(dim, input)
    if not 0 < k <= dims_of(input)[dim][0]:
        raise Decline("k is 0, or out of range")
    if k > MAX_K:
        raise Decline(f"k is over {MAX_K}")
    values = dense_like(input, tuple(k if n == dim else size for n, size in enumerate(input.shape)))
    dims = dims_of(input, values)
    layout = arrange(dims.pop(dim), dims)
    call = TopK(input, values, layout, k, not largest, is_wide(input, values))

    extras: list[TensorSpec | None] = [values._replace(dtype=torch.int64)]
    is_router = layout.length <= EXTRACT_LENGTH and k <= EXTRACT_K
    shape_class = "outer" if layout.outer else "router" if is_router else "long"
    config = {**target.config(shape_class), "stages": 1}
    # Selection scatters single elements, which a chip with few cores does one at a time.
    if is_router or target.device.limits.has_few_cores:
        launches = [_extract(target, config, call)]
    else:
        launches = _select(target, config, call, extras)
    size = input.numel * input.dtype.itemsize
    return Plan(values, chained(target, launches), shape_class, size, None, tuple(extras), 1)


def _extract(target: Target, config: Config, call: TopK) -> Launch:
    input, layout = call.input, call.layout
    acc = accumulator(input.dtype)
    # A tile holds whole rows. Across memory, then, it is as wide as those leave room for.
    config = {**config, "WIDTH": 1 if layout.outer else EXTRACT_LENGTH}
    if layout.outer:
        config["BLOCK"] = max(config["BLOCK"], EXTRACT_LENGTH)
    tiling = tile(target, layout, config, [input], 12 * acc.itemsize, may_skew=False)
    if tiling.tiles > 1 or layout.length > EXTRACT_LENGTH:
        raise Decline("a row is too long to stay on the chip")
    x_strides, out_strides = layout.strides
    tasks = tiling.all_bands
    return task_launch(
        target,
        extract_kernel,
        tasks,
        (0, OUT, extra(0)),
        (input.dtype, input.dtype, torch.int64),
        (tasks, call.k, *tiling.scalars, *x_strides, *out_strides),
        {
            "K": max(8, next_power_of_two(call.k)),
            "LEAST": call.least,
            "PACKED": input.dtype in HALVES,
            "ACC": acc,
            "X_RUN": tiling.run(input, x_strides),
            "OUT_RUN": 1 if out_strides[0] == 1 else -1 if out_strides[1] == 1 else 0,
            **tiling.constants(call.wide),
        },
        call.wide,
        tiling.buffer_bytes,
    )


def _select(
    target: Target, config: Config, call: TopK, extras: list[TensorSpec | None]
) -> list[Launch]:
    input, wide = call.input, call.wide
    layout = call.layout._replace(outer=False)
    x_strides, out_strides = layout.strides
    acc = accumulator(input.dtype)
    key = WORDS[acc.itemsize]
    slots = next_power_of_two(call.k)
    rivals = min(slots, COMPARED // slots)
    # About as many groups as there are candidates in the groups picked.
    group = 1 << (layout.length // slots).bit_length() // 2
    if group < MIN_GROUP:
        group = 1
    block = max(group, min(config["BLOCK"], next_power_of_two(layout.length) // 2))
    may_skew = not target.invariant  # where the groups begin decides among ties
    tiling = tile(target, layout, {**config, "BLOCK": block, "WIDTH": block}, [input], 0, may_skew)
    rows = layout.rows * layout.batches[0] * layout.batches[1]
    groups = cdiv(layout.length + max(tiling.skew - 1, 0), group)
    candidates = slots * group if group > 1 else next_power_of_two(layout.length)
    held = max(candidates, next_power_of_two(groups) if group > 1 else 0)
    if held > MAX_CANDIDATES:
        raise Decline("a row has too many candidates to stay on the chip")

    warps = min(max(1, max(held, slots * rivals // 2) // KEYS_PER_WARP), MAX_WARPS)
    threads = min(candidates, max(32 * warps, held // THREAD_KEYS, slots))

    geometry = (layout.rows, layout.batches[0], layout.rows, layout.length, *x_strides)
    shared = {"SKEW": tiling.skew, "BATCHED": layout.batches[0] > 1, "WIDE": wide}
    order = {"GROUP": group, "LEAST": call.least, "ACC": acc}
    peaks, at_once = 0, rows
    if group > 1:
        peaks = extra(len(extras))
        at_once = cdiv(rows, cdiv(rows, MAX_SCRATCH // (groups * key.itemsize)))
        extras.append(scratch(input, at_once * groups, key))
    finding = {
        "X_RUN": tiling.run(input, x_strides),
        "COLS": block,
        "EVICT": tiling.eviction,
        "UNIT": tiling.constants(wide)["UNIT"],
        **order,
        **shared,
        "num_warps": max(1, config["num_warps"] * block // config["BLOCK"]),
    }
    selecting = {
        "K": slots,
        "THREADS": threads,
        "PEAKS": cdiv(next_power_of_two(groups), threads) if group > 1 else 1,
        "CANDIDATES": candidates // threads,
        "RIVALS": rivals,
        "UNUSED_BITS": UNUSED_BITS.get(input.dtype, 0),
        **order,
        **shared,
        "num_warps": warps,
    }
    launches, first = [], 0
    while first < rows:
        count = min(at_once, rows - first)
        if group > 1:
            arguments = (0, peaks), (input.dtype, key), (first, tiling.tiles, groups, *geometry)
            launches.append(Launch(peaks_kernel, count * tiling.tiles, *arguments, finding, wide))
        pointers, dtypes = (0, peaks, OUT, extra(0)), (input.dtype, key, input.dtype, torch.int64)
        scalars = (first, call.k, groups, *geometry, *out_strides)
        launches.append(Launch(select_kernel, count, pointers, dtypes, scalars, selecting, wide))
        first += at_once
    return launches


def top(
    k: int,
    rows: int,
    length: int,
    dtype: torch.dtype = BF16,
    dim: int = -1,
    goal: Goal = THRICE_EAGER_AND_AHEAD,
) -> Case:
    shape = (length, rows) if dim == 0 else (rows, length)
    return Case(
        "topk",
        f"top-{k} of {length}, {rows} rows {SHORT_NAMES[dtype]}" + ", dim 0" * (dim == 0),
        torch.topk,
        lambda: (random(*shape, dtype=dtype), k, dim),
        lambda input, *_: input.nbytes,
        goal,
    )


def _sample(k: int, length: int, dtype: torch.dtype = BF16, dim: int = -1) -> Callable[[int], Case]:
    return lambda size: top(k, max(2, size // (length * dtype.itemsize)), length, dtype, dim)


# Routers of MoE models, and top-k sampling.
WORKLOADS = Workloads(
    benchmarks=[
        top(8, 4096, 128, FP32),
        top(8, 16384, 256, FP32),
        top(8, 32768, 256),
        top(6, 10000, 160),
        top(2, 32768, 8, FP32),
        top(50, 1, 151936, FP32),
        top(50, 8, 32000, FP32),
        top(50, 64, 128256),
        top(20, 256, 151936, FP32),
        top(200, 32, 50257),
        top(64, 1024, 128256, goal=NEAR_THE_FLOOR),
        top(32, 4096, 4096, goal=NEAR_THE_FLOOR),
        top(4, 65536, 64, dim=0, goal=NEAR_THE_FLOOR),
    ],
    samples=[
        _sample(4, 96),
        _sample(10, 384, FP32),
        _sample(16, 6144),
        _sample(100, 900, FP32),
        _sample(40, 100352),
        _sample(10, 65537, FP32),
        _sample(3, 48, dim=0),
    ],
    small=[top(8, 1, 128, FP32), top(2, 4, 8)],
    growing=lambda n: top(8, n, 64),
    edges=edges_of_rows("topk", lambda x: x.topk(4).values),
)
