"""A stable counting sort, for ids in few buckets. Its two kernels serve any number of ids.

The ids are cut into chunks. One launch counts each chunk's ids, and the other places them behind
those of lower buckets and of earlier chunks. Ids outside the buckets go last.
"""

from __future__ import annotations

import triton
import triton.language as tl

from opreg.core.geometry import cdiv, next_power_of_two
from opreg.core.op import Target
from opreg.core.plan import Config, Launch
from opreg.core.tasks import task_launch
from opreg.operators.sorting import INT32, Keys, Scratch

MAX_BUCKETS = 512
MAX_CHUNKS = 128  # each reads the counts of all


# fmt: off
@triton.jit
def _keys_at(ids: tl.tensor, position: tl.tensor, end: tl.tensor, buckets: tl.tensor) -> tl.tensor:
    id = tl.load(ids + position, position < end, -1)
    return tl.where((id >= 0) & (id < buckets), id, -1).to(tl.int32)


@triton.jit
def count_chunks(
    ids: tl.tensor, counts: tl.tensor,
    tasks: tl.tensor, length: tl.tensor, chunk: tl.tensor, buckets: tl.tensor,
    ROWS: tl.constexpr, BUCKETS: tl.constexpr,
) -> None:
    bucket = tl.arange(0, BUCKETS)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        end = tl.minimum((task + 1) * chunk, length)
        found = tl.zeros([BUCKETS], tl.int32)
        for start in range(task * chunk, end, ROWS):
            key = _keys_at(ids, start + tl.arange(0, ROWS), end, buckets)
            found += tl.sum((key[:, None] == bucket[None, :]).to(tl.int32), 0)
        tl.store(counts + (task * BUCKETS + bucket), found)


@triton.jit
def place_chunks(
    ids: tl.tensor, counts: tl.tensor, order: tl.tensor, places: tl.tensor, tally: tl.tensor,
    tasks: tl.tensor, length: tl.tensor, chunk: tl.tensor, buckets: tl.tensor,
    ROWS: tl.constexpr, BUCKETS: tl.constexpr,
) -> None:
    bucket, lane = tl.arange(0, BUCKETS), tl.arange(0, ROWS)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        totals, earlier = tl.zeros([BUCKETS], tl.int32), tl.zeros([BUCKETS], tl.int32)
        for first in range(0, tasks, ROWS):
            other = first + lane[:, None]
            at = tl.multiple_of(counts + (other * BUCKETS + bucket[None, :]), [16, 16])
            theirs = tl.load(at, other < tasks, 0)
            totals += tl.sum(theirs, 0)
            earlier += tl.sum(tl.where(other < task, theirs, 0), 0)
        inside = tl.sum(totals)
        if task == 0:
            tl.store(tally + bucket, totals, bucket < buckets)
            tl.store(tally + buckets, length - inside)

        # The next free place of each bucket, and of the ids outside.
        free = tl.cumsum(totals, 0) - totals + earlier
        spare = inside + task * chunk - tl.sum(earlier)
        end = tl.minimum((task + 1) * chunk, length)
        for start in range(task * chunk, end, ROWS):
            mine = start + lane
            key = _keys_at(ids, mine, end, buckets)
            hit = key[:, None] == bucket[None, :]
            before = (key[:, None] == key[None, :]) & (lane[None, :] < lane[:, None])
            place = tl.where(key < 0, spare, tl.sum(tl.where(hit, free[None, :], 0), 1))
            place += tl.sum(before.to(tl.int32), 1)
            tl.store(order + place, mine, mine < end)
            tl.store(places + mine, tl.where(key < 0, -1, place), mine < end)
            free += tl.sum(hit.to(tl.int32), 0)
            spare += tl.sum((key < 0).to(tl.int32))
# fmt: on


def counting_sort(
    target: Target, config: Config, of: Keys, scratch: Scratch, outputs: tuple[int, int, int]
) -> tuple[Launch, ...]:
    """The `outputs` are the order, its inverse with -1 for dead ids, and the number of each key."""
    buckets = next_power_of_two(max(of.buckets, 64))
    rows = max(2, config["BLOCK"] // buckets)
    chunk = rows * max(1, cdiv(of.length, rows * MAX_CHUNKS))
    tasks = max(1, cdiv(of.length, chunk))
    counts, scalars = scratch.vector(tasks * buckets), (tasks, of.length, chunk, of.buckets)
    constants = {"ROWS": rows, "BUCKETS": buckets, "num_warps": config["num_warps"]}
    return tuple(
        task_launch(
            target,
            kernel,
            tasks,
            (of.ids, *written),
            (of.dtype, *[INT32] * len(written)),
            scalars,
            constants,
            False,
        )
        for kernel, written in ((count_chunks, [counts]), (place_chunks, [counts, *outputs]))
    )
