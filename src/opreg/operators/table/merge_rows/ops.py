"""All but the kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.blocks.references import (
    FLOATS,
    INDICES,
    adjacent,
    need_one_device,
    need_tensor,
)
from opreg.blocks.row_tiles import CLASSES, SETTINGS, need_dense, need_rows, tiling
from opreg.blocks.scratch import Scratch
from opreg.blocks.sorting import INT32, Keys, sort
from opreg.core.chain import chained
from opreg.core.geometry import cdiv, dense_like
from opreg.core.op import Target
from opreg.core.plan import INT32_LIMIT, OUT, Decline, Launch, Plan, TensorSpec
from opreg.core.tasks import task_launch
from opreg.core.values import below
from opreg.operators.table.merge_rows.kernels import (
    count_runs,
    number_runs,
    sum_continuations,
    sum_runs,
)
from opreg.runtime.custom_op import custom_op
from opreg.runtime.samples import (
    THRICE_EAGER,
    random,
    samples,
)

FP32 = torch.float32
NUMBERED = 1024  # keys in a task that counts or numbers runs
NO_FAR_SUMS = 30  # a shift past any number of rows


def _fake(rows: Tensor, ids: Tensor, bound: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    need_tensor("merge_rows", "rows", rows, ("count", "width"), FLOATS)
    need_tensor("merge_rows", "ids", ids, ("count",), INDICES)
    need_one_device("merge_rows", rows=rows, ids=ids)
    count = rows.shape[0]
    if ids.shape[0] != count:
        raise ValueError(f"merge_rows: there are {count} rows, but {ids.shape[0]} ids")
    if not 0 <= bound < 2**31 or (size < count and size < bound):
        raise ValueError(f"merge_rows: {count} ids below {bound} do not fit a size of {size}")
    unique, runs = (ids.new_empty(length, dtype=torch.int32) for length in (size, 1))
    return rows.new_empty(size, rows.shape[1]), unique, runs


def _reference(rows: Tensor, ids: Tensor, bound: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    _fake(rows, ids, bound, size)
    keys, order = torch.where((ids >= 0) & (ids < bound), ids, bound).sort(stable=True)
    starts = (keys.diff(prepend=keys.new_full((1,), -1)) != 0) & (keys < bound)
    run = torch.where(keys < bound, starts.cumsum(0) - 1, size)  # dead rows go to a spare one
    precise = rows[order].to(torch.promote_types(rows.dtype, torch.float32))
    sums = precise.new_zeros(size + 1, rows.shape[1])
    # Each is the one that adds in a fixed order there.
    if rows.is_cpu:
        sums.index_add_(0, run, precise)
    else:
        sums.index_put_((run,), precise, accumulate=True)
    unique = keys.new_full((size + 1,), -1, dtype=torch.int32).scatter_(0, run, keys.int())
    count = starts.sum(0, keepdim=True, dtype=torch.int32)
    return sums[:size].to(rows.dtype, copy=True), unique[:size].clone(), count


def _numbering(
    target: Target,
    keys: int,
    count: int,
    bound: int,
    size: int,
    outputs: tuple[int, ...],
    counts: int,
) -> tuple[Launch, Launch]:
    blocks, tasks = cdiv(count + 1, NUMBERED), cdiv(max(count + 1, size), NUMBERED)
    constants = {"BLOCK": NUMBERED, "num_warps": 8}
    counting = (blocks, (keys, counts), (INT32,) * 2, (blocks, count, bound))
    numbering = (tasks, (keys, counts, *outputs), (INT32,) * 5, (tasks, blocks, count, bound, size))
    return (
        task_launch(target, count_runs, *counting, constants, False),
        task_launch(target, number_runs, *numbering, constants, False),
    )


@custom_op(
    _reference,
    _fake,
    valid={"ids": below(lambda a: max(1, a.bound))},
    classes=CLASSES,
    settings=SETTINGS | {"CHUNK": (8, 16, 32, 64), "UNROLL": (4, 8, 16)},
    falls_back_on="fp64; over 2^26 rows",
)
def merge_rows(target: Target, rows: TensorSpec, ids: TensorSpec, bound: int, size: int) -> Plan:
    need_rows(rows)
    need_dense(ids, 1, INDICES)
    count, width = rows.shape
    if ids.shape[0] != count or not 0 <= min(count, bound) <= size < INT32_LIMIT:
        raise Decline("the ids or the size do not fit the rows")
    result, scratch = dense_like(rows, (size, width)), Scratch(rows.device)
    unique, runs = scratch.vector(size), scratch.vector(1)
    done = sort(target, Keys(1, ids.dtype, count, bound), scratch)
    firsts, counts = scratch.vector(count + 1), scratch.vector(cdiv(count + 1, NUMBERED))
    outputs = (firsts, unique, runs)
    launches = [*done.launches, *_numbering(target, done.keys, count, bound, size, outputs, counts)]

    tiles = tiling(target, rows, result)
    # The sums are dense, whatever the rows' strides.
    tiles = tiles._replace(wide=tiles.wide or count * width >= INT32_LIMIT)
    chunk = tiles.config["CHUNK"]
    constants = {"SHIFT": chunk.bit_length() - 1, "UNROLL": tiles.config["UNROLL"]}
    has_far_sums = count > 16 * chunk**2
    levels = [(0, rows.dtype)]
    for every in (1, chunk) if has_far_sums else (1,):
        chunks = cdiv(count, every * chunk)
        sums = scratch.add(dense_like(rows._replace(dtype=FP32), (chunks, width)))
        launches.append(
            tiles.launch(
                sum_continuations,
                tiles.tasks(chunks),
                [levels[-1], (done.keys, INT32), (done.order, INT32), (sums, FP32)],
                (cdiv(count, every), count, bound, tiles.stride(rows if every == 1 else result)),
                EVERY=every,
                **constants,
            )
        )
        levels.append((sums, FP32))
    maps = [(done.order, INT32), (firsts, INT32), (runs, INT32)]
    launches.append(
        tiles.launch(
            sum_runs,
            tiles.tasks(size),
            [levels[0], *maps, levels[1], levels[-1], (OUT, rows.dtype)],
            (size, 2 * constants["SHIFT"] if has_far_sums else NO_FAR_SUMS, tiles.stride(rows)),
            **constants,
        )
    )
    needed = chained(target, [launch for launch in launches if launch.programs])
    return Plan(
        result, needed, tiles.shape_class, rows.numel * rows.dtype.itemsize, None, (*scratch,), 2
    )


def sum_by_id(rows: Tensor, ids: Tensor, bound: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sum the rows that share an id, and ignore ids outside `[0, bound)`. It records no gradient.

    Returns `size` sums, their ids in ascending order, and how many there are. Past that count the
    sums are zero and the ids -1.
    """
    rows = adjacent(rows.detach() if rows.requires_grad else rows)
    return merge_rows(rows, ids.contiguous(), bound, size)


def _eager(rows: Tensor, ids: Tensor, bound: int, size: int) -> tuple[Tensor, Tensor]:
    unique, inverse = ids.unique(return_inverse=True)
    precise = rows.to(torch.promote_types(rows.dtype, torch.float32))
    sums = precise.new_zeros(len(unique), rows.shape[1]).index_add_(0, inverse, precise)
    return sums.to(rows.dtype), unique


def _trimmed(result: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Ours has a fixed size, and pays for writing the zeros past its count."""
    return result if len(result) == 2 else (result[0][: result[2]], result[1][: result[2]])


@samples(
    merge_rows,
    tune=[(width, 300_000, zipf) for width in (96, 256, 1280, 333) for zipf in (False, True)],
    bench=[
        (count, width, 2**19, zipf)
        for count, width in [(512 * 24, 128), (4096 * 24, 128), (2**20, 128), (30_000, 1024)]
        for zipf in (False, True)
    ],
    small=[(24,)],
    cost=4,
    eager=_eager,
    compared=_trimmed,
    goal=THRICE_EAGER,
)
def gradients(
    count: int, width: int = 128, bound: int = 1000, zipf: bool = False
) -> tuple[Any, ...]:
    """Of an Engram table."""
    # Under Zipf's law the logarithm of a rank is uniform. A hash then scatters the ranks.
    ranks = (bound ** torch.rand(count)).long() if zipf else torch.randint(bound, (count,))
    return random(count, width), (ranks * 2654435761 % bound).int(), bound, count
