"""A stable sort of bounded integer keys, as launches that any plan can embed.

Short runs are ranked by comparing all pairs, and then merged many at a time by binary search. That
takes one launch for 2,048 keys and two for 16,384, no atomics, and no program waits for another.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from opreg.blocks.division import divide, magic
from opreg.blocks.scratch import Scratch
from opreg.core.geometry import cdiv
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import INT32_LIMIT, Decline, Launch
from opreg.core.tasks import task_launch

MAX_KEYS = 2**26
PAIR_BYTES = 48  # of a core's buffer, for two keys that are compared
ONE_RUN = 2048
SHORTEST_RUN = 256
INT32 = torch.int32
PAST_ANY_KEY = tl.constexpr(2**31 - 1)


# fmt: off
@jit
def _keys_at(
    ids: tl.tensor, position: tl.tensor, count: tl.tensor, limit: tl.tensor, dead: tl.tensor,
    width: tl.tensor, width_multiplier: tl.tensor, width_code: tl.tensor,
    group: tl.tensor, group_multiplier: tl.tensor, group_code: tl.tensor,
    CHECKED: tl.constexpr, WRAPS: tl.constexpr,
) -> tl.tensor:
    inside = position < count
    id = tl.load(ids + position, inside, 0)
    if WRAPS:
        id = tl.where(id < 0, id + limit, id)
    valid = (id >= 0) & (id < limit)
    key = tl.where(valid, divide(id, width, width_multiplier, width_code, False, False), dead)
    if CHECKED:
        member = divide(position, group, group_multiplier, group_code, False, False)
        member = position - member * group
        repeats = tl.zeros(position.shape, tl.int32)
        for first in range(1, group, 4):
            for step in tl.static_range(4):
                back = first + step
                earlier = tl.load(ids + position - back, inside & (member >= back), -1)
                repeats += (earlier == id).to(tl.int32)
        key = tl.where(valid & (repeats > 0), dead + 2, key)
        key = tl.where(valid | (id == -1), key, dead + 1)
    return tl.where(inside, key, PAST_ANY_KEY)


@jit
def _place(
    order: tl.tensor, places: tl.tensor,
    key: tl.tensor, source: tl.tensor, place: tl.tensor, inside: tl.tensor, dead: tl.tensor,
    PLACES: tl.constexpr,
) -> None:
    tl.store(order + place, source, inside)
    if PLACES:
        tl.store(places + source, tl.where(key < dead, place, -1), inside)


@jit
def rank_runs(
    ids: tl.tensor, keys: tl.tensor, order: tl.tensor, places: tl.tensor,
    tasks: tl.tensor, count: tl.tensor, shift: tl.tensor, limit: tl.tensor, dead: tl.tensor,
    width: tl.tensor, width_multiplier: tl.tensor, width_code: tl.tensor,
    group: tl.tensor, group_multiplier: tl.tensor, group_code: tl.tensor,
    CHECKED: tl.constexpr, WRAPS: tl.constexpr, PLACES: tl.constexpr, TALLIES: tl.constexpr,
    BLOCK: tl.constexpr, OTHERS: tl.constexpr,
) -> None:
    """Sort each run of `1 << shift` keys: a key's place is the number that go before it.

    With `TALLIES` there is one run, and `keys` gets the number of each key instead.
    """
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        mine = task * BLOCK + tl.arange(0, BLOCK)
        key = _keys_at(
            ids, mine, count, limit, dead, width, width_multiplier, width_code,
            group, group_multiplier, group_code, CHECKED, WRAPS,
        )
        first = tl.cast(task * BLOCK, tl.int32) >> shift << shift
        tally = tl.zeros([BLOCK], tl.int32)
        place = first + tally
        for start in range(first, tl.minimum(first + (1 << shift), count), OTHERS):
            other = start + tl.arange(0, OTHERS)
            other_key = _keys_at(
                ids, other, count, limit, dead, width, width_multiplier, width_code,
                group, group_multiplier, group_code, CHECKED, WRAPS,
            )
            wins_ties = (other[:, None] < mine[None, :]).to(tl.int32)
            place += tl.sum((other_key[:, None] - wins_ties < key[None, :]).to(tl.int32), 0)
            if TALLIES:
                tally += tl.sum((other_key[:, None] == mine[None, :]).to(tl.int32), 0)
        if TALLIES:
            tl.store(keys + mine, tally, mine <= dead + 2 * CHECKED)
        else:
            tl.store(keys + place, key, mine < count)
        _place(order, places, key, mine, place, mine < count, dead, PLACES)


@jit
def count_below(
    keys: tl.tensor, first: tl.tensor, length: tl.tensor, bound: tl.tensor, shift: tl.tensor
) -> tl.tensor:
    """How many of the `length < 2 << shift` sorted keys from `first` are under `bound`."""
    found = bound * 0
    for done in range(shift + 1):
        probe = found + (1 << shift - done)
        key = tl.load(keys + (first + probe - 1), probe <= length, PAST_ANY_KEY)
        found = tl.where(key < bound, probe, found)
    return found


@jit
def merge_runs(
    run_keys: tl.tensor, run_order: tl.tensor,
    keys: tl.tensor, order: tl.tensor, places: tl.tensor,
    tasks: tl.tensor, count: tl.tensor, shift: tl.tensor, dead: tl.tensor,
    PLACES: tl.constexpr, BLOCK_SHIFT: tl.constexpr, WAYS: tl.constexpr,
) -> None:
    """Merge every `WAYS` runs of `1 << shift` keys into one."""
    BLOCK: tl.constexpr = 1 << BLOCK_SHIFT
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        run = tl.cast(task * BLOCK, tl.int32) >> shift
        mine = task * BLOCK + tl.arange(0, BLOCK)
        # Flat, so that neighbouring lanes search one run for neighbouring keys.
        lane = tl.arange(0, WAYS * BLOCK)
        searcher = task * BLOCK + (lane & BLOCK - 1)
        other = (run & -WAYS) + (lane >> BLOCK_SHIFT)
        bound = tl.load(run_keys + searcher, searcher < count, 0) + (other < run).to(tl.int32)
        length = tl.where(other == run, 0, tl.minimum(count - (other << shift), 1 << shift))
        before = count_below(run_keys, other << shift, length, bound, shift)
        place = mine - ((run & WAYS - 1) << shift) + tl.sum(tl.reshape(before, [WAYS, BLOCK]), 0)
        inside = mine < count
        key, source = tl.load(run_keys + mine, inside), tl.load(run_order + mine, inside)
        tl.store(keys + place, key, inside)
        _place(order, places, key, source, place, inside, dead, PLACES)
# fmt: on


class Keys(NamedTuple):
    """An id's key is `id // width`. One outside the buckets is dead, and has the key `buckets`.

    With a `group`, that key is kept for ids of -1. Other dead ids have the next, and an id that
    repeats one in its group of so many neighbours has the one after.
    """

    ids: int  # the position of a dense tensor
    dtype: torch.dtype
    length: int
    buckets: int
    width: int = 1
    group: int = 0
    wraps: bool = False  # a negative id counts from the end

    @property
    def kinds(self) -> int:
        return self.buckets + (3 if self.group else 1)


class Sorted(NamedTuple):
    launches: tuple[Launch, ...]
    keys: int  # positions of int32 vectors: the keys in order, and where each came from
    order: int


def sort(
    target: Target, of: Keys, scratch: Scratch, order: int | None = None, places: int | None = None
) -> Sorted:
    """Write the order to `order`, if given. `places` gets its inverse, with -1 for dead ids."""
    count, limit = of.length, of.buckets * of.width
    if count > MAX_KEYS or limit >= 2**31 or of.buckets >= INT32_LIMIT:
        raise Decline("there are too many ids or buckets to sort")
    shift, merges = _schedule(count)
    buffers = [(scratch.vector(count), scratch.vector(count) if order is None else order)]
    if merges:
        buffers.append((scratch.vector(count), scratch.vector(count)))
    if count == 0:
        return Sorted((), *buffers[0])

    tiles = _tiles_for(target, count)
    inverse = buffers[0][1] if places is None else places
    outputs = (*buffers[len(merges) % 2], inverse)
    launches = [_ranking(target, of, shift, outputs, places is not None and not merges, False)]
    for left, ways in zip(range(len(merges), 0, -1), merges):
        block = min(SHORTEST_RUN, tiles.searches // ways)
        tasks = cdiv(count, block)
        launches.append(
            task_launch(
                target,
                merge_runs,
                tasks,
                (*buffers[left % 2], *buffers[1 - left % 2], inverse),
                (INT32,) * 5,
                (tasks, count, shift, of.buckets),
                {
                    "PLACES": places is not None and left == 1,
                    "BLOCK_SHIFT": block.bit_length() - 1,
                    "WAYS": ways,
                    "num_warps": tiles.merge_warps,
                },
                False,
            )
        )
        shift += ways.bit_length() - 1
    return Sorted(tuple(launches), *buffers[0])


def sort_and_tally(target: Target, of: Keys, order: int, places: int, tally: int) -> Launch | None:
    """One launch that also counts the keys of each kind, if the keys and kinds are few enough."""
    if max(of.length, of.kinds) > ONE_RUN or of.buckets * of.width >= 2**31:
        return None
    return _ranking(target, of, ONE_RUN.bit_length() - 1, (tally, order, places), True, True)


def _ranking(
    target: Target, of: Keys, shift: int, outputs: tuple[int, ...], places: bool, tallies: bool
) -> Launch:
    tiles = _tiles_for(target, of.length)
    tasks = cdiv(max(of.length, of.kinds * tallies), tiles.ranked)
    bounds = (of.buckets * of.width, of.buckets, *magic(of.width), *magic(of.group or 1))
    constants = {
        "CHECKED": of.group > 0,
        "WRAPS": of.wraps,
        "PLACES": places,
        "TALLIES": tallies,
        "BLOCK": tiles.ranked,
        "OTHERS": tiles.others,
        "num_warps": tiles.rank_warps,
    }
    pointers, dtypes = (of.ids, *outputs), (of.dtype, INT32, INT32, INT32)
    scalars = (tasks, of.length, shift, *bounds)
    return task_launch(target, rank_runs, tasks, pointers, dtypes, scalars, constants, False)


class _Tiles(NamedTuple):
    ranked: int  # keys in a task
    others: int  # that they are compared with at a time; neither may pass the shortest run
    rank_warps: int
    searches: int  # in a task of a merge
    merge_warps: int


def _tiles_for(target: Target, count: int) -> _Tiles:
    limits = target.device.limits
    if limits.has_few_cores:
        pairs = limits.lanes_within(64 * 64, PAIR_BYTES)
        ranked = 1 << (pairs.bit_length() - 1) // 2
        return _Tiles(ranked, pairs // ranked, 4, pairs // 2, 4)
    if limits.cores == 1:  # the interpreter, to which any task costs the same
        return _Tiles(SHORTEST_RUN, SHORTEST_RUN, 4, 2**13, 4)
    # Measured on an H100. Few keys want many small tasks, to fill the card.
    if count <= 2**14:
        return _Tiles(16 if count <= ONE_RUN else 32, 256, 8, 512, 4)
    return _Tiles(32, 128, 4, 256, 4) if count <= 2**16 else _Tiles(128, 128, 4, 1024, 8)


def _schedule(count: int) -> tuple[int, list[int]]:
    """The first runs' length as a shift, and how many runs each merge takes.

    Wide merges save launches, and narrow ones searches.
    """
    if count <= ONE_RUN:
        return 11, []
    if count <= 2**14:
        return 9, [32]
    if count <= 2**16:
        return 8, [16, 8 if count <= 2**15 else 16]
    if count <= 2**17:
        return 8, [8, 8, 8]
    return 8, [4] * cdiv((count - 1).bit_length() - 8, 2)
