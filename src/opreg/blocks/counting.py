"""A stable counting sort, for ids in few buckets. Its two kernels serve any number of ids.

The ids are cut into chunks. One launch counts each chunk's ids, and the other places them behind
those of lower buckets and of earlier chunks. Ids outside the buckets go last.
"""

from __future__ import annotations

from opreg.blocks.scratch import Scratch
from opreg.blocks.sorting import INT32, Keys
from opreg.core.geometry import cdiv, next_power_of_two
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import Config, Launch
from opreg.core.tasks import task_launch

MAX_BUCKETS = 512
MAX_BLOCK = 512  # ids, of which all pairs are compared
MAX_CHUNKS = 128  # each reads the counts of all
COUNTS_AT_ONCE = tl.constexpr(4096)


# fmt: off
@jit
def _keys_at(ids: tl.tensor, position: tl.tensor, end: tl.tensor, buckets: tl.tensor) -> tl.tensor:
    id = tl.load(ids + position, position < end, -1)
    return tl.where((id >= 0) & (id < buckets), id, -1).to(tl.int32)


@jit
def count_chunks(
    ids: tl.tensor, counts: tl.tensor,
    tasks: tl.tensor, length: tl.tensor, chunk: tl.tensor, buckets: tl.tensor,
    BLOCK: tl.constexpr, BUCKETS: tl.constexpr,
) -> None:
    bucket = tl.arange(0, BUCKETS)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        end = tl.minimum((task + 1) * chunk, length)
        found = tl.zeros([BUCKETS], tl.int32)
        for start in range(task * chunk, end, BLOCK):
            key = _keys_at(ids, start + tl.arange(0, BLOCK), end, buckets)
            found += tl.histogram(tl.maximum(key, 0), BUCKETS, key >= 0)
        tl.store(counts + (task * BUCKETS + bucket), found)


@jit
def place_chunks(
    ids: tl.tensor, counts: tl.tensor, order: tl.tensor, places: tl.tensor, tally: tl.tensor,
    tasks: tl.tensor, length: tl.tensor, chunk: tl.tensor, buckets: tl.tensor,
    BLOCK: tl.constexpr, BUCKETS: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = COUNTS_AT_ONCE // BUCKETS
    bucket, lane = tl.arange(0, BUCKETS), tl.arange(0, BLOCK)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        totals = tl.zeros([CHUNKS, BUCKETS], tl.int32)
        earlier = totals
        for first in range(0, tasks, CHUNKS):
            other = first + tl.arange(0, CHUNKS)[:, None]
            at = tl.multiple_of(counts + (other * BUCKETS + bucket[None, :]), [16, 16])
            theirs = tl.load(at, other < tasks, 0)
            totals += theirs
            earlier += tl.where(other < task, theirs, 0)
        totals, earlier = tl.sum(totals, 0), tl.sum(earlier, 0)
        inside = tl.sum(totals)
        if task == 0:
            tl.store(tally + bucket, totals, bucket < buckets)
            tl.store(tally + buckets, length - inside)

        # The next free place of each bucket, and of the ids outside.
        free = tl.cumsum(totals, 0) - totals + earlier
        spare = inside + task * chunk - tl.sum(earlier)
        end = tl.minimum((task + 1) * chunk, length)
        for start in range(task * chunk, end, BLOCK):
            mine = start + lane
            key = _keys_at(ids, mine, end, buckets)
            before = (key[:, None] == key[None, :]) & (lane[:, None] < lane[None, :])
            place = tl.where(key < 0, spare, tl.gather(free, tl.maximum(key, 0), 0))
            place += tl.sum(before.to(tl.int32), 0)
            tl.store(order + place, mine, mine < end)
            tl.store(places + mine, tl.where(key < 0, -1, place), mine < end)
            free += tl.histogram(tl.maximum(key, 0), BUCKETS, key >= 0)
            spare += tl.sum((key < 0).to(tl.int32))
# fmt: on


def counting_sort(
    target: Target, config: Config, of: Keys, scratch: Scratch, outputs: tuple[int, int, int]
) -> tuple[Launch, ...]:
    """The `outputs` are the order, its inverse with -1 for dead ids, and the number of each key."""
    buckets = next_power_of_two(max(of.buckets, 64))
    block = min(config["BLOCK"], MAX_BLOCK)
    chunk = block * max(1, cdiv(of.length, block * MAX_CHUNKS))
    tasks = max(1, cdiv(of.length, chunk))
    counts, scalars = scratch.vector(tasks * buckets), (tasks, of.length, chunk, of.buckets)
    constants = {"BLOCK": block, "BUCKETS": buckets, "num_warps": config["num_warps"]}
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
