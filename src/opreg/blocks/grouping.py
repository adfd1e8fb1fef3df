"""Bring equal ids together, in an order that depends on nothing but the ids.

On NVIDIA that takes one launch of a counting sort in shared memory. Each program *owns* some keys,
and reads all the ids: it places its own behind those of the programs before it. The keys are dealt
out in turn, as a vocabulary's most common ones are neighbours. Elsewhere the ids are sorted.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from opreg.blocks import onchip
from opreg.blocks.prefetch import prefetch
from opreg.blocks.scratch import Scratch
from opreg.blocks.sorting import INT32, Keys, sort
from opreg.core.geometry import VECTOR_BYTES, cdiv
from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import Launch

OWNER_BITS = tl.constexpr(7)
OWNERS = tl.constexpr(1 << OWNER_BITS.value)
WARPS = 16
UNROLL = 8
MAX_IDS = 2**18  # every program reads them all, so that merging overtakes it
MIN_LIST = 256
AHEAD = 6 * 2**20  # bytes that the memory can deliver meanwhile


# fmt: off
@jit
def _owner_of(key: tl.tensor) -> tl.tensor:
    """Also turns an owner back into the low bits of its key."""
    return (key ^ key >> OWNER_BITS) & OWNERS - 1


@jit
def is_marked(marks: tl.tensor, key: tl.tensor, buckets: tl.tensor) -> tl.tensor:
    """Whether any id has this key."""
    span = (buckets >> OWNER_BITS) + 1
    return tl.load(marks + (_owner_of(key) * span + (key >> OWNER_BITS)), key < buckets, 0) != 0


@jit
def _owned_keys(
    ids: tl.tensor, first: tl.tensor, end: tl.tensor, buckets: tl.tensor,
    WRAPS: tl.constexpr, UNROLL: tl.constexpr,
) -> tl.tuple:
    """The next keys of each warp, and their owners. Past the `end` those are nobody."""
    loaded: tl.tuple = ()
    for step in tl.static_range(UNROLL):
        loaded = loaded + (tl.load(ids + first + 32 * step, first < end - 32 * step, 0),)
    found: tl.tuple = ()
    for step in tl.static_range(UNROLL):
        id = loaded[step].to(tl.int64)
        if WRAPS:
            id = tl.where(id < 0, id + buckets, id)
        key = tl.where(id.to(tl.uint64) < buckets.to(tl.uint64), id.to(tl.int32), buckets)
        found = found + ((key, tl.where(first < end - 32 * step, _owner_of(key), OWNERS)),)
    return found


@jit
def _to_places(
    cells: tl.tensor, marks: tl.tensor, base: tl.tensor, span: tl.tensor, WARPS: tl.constexpr
) -> None:
    """Turn each warp's count of each key into the place of its first."""
    for first in range(0, span, 32 * WARPS):
        own = tl.minimum(first + tl.arange(0, 32 * WARPS), span)
        earlier: tl.tuple = ()
        total = own * 0
        for warp in tl.static_range(WARPS):
            earlier = earlier + (total,)
            total += onchip.read(cells, warp * (span + 1) + own)
        tl.store(marks + own, total > 0, own < span)
        start = base + tl.cumsum(total) - total
        for warp in tl.static_range(WARPS):
            onchip.write(cells, warp * (span + 1) + own, start + earlier[warp], own < span)
        if first + 32 * WARPS < span:
            base += tl.sum(total)


@jit
def group_ids(
    ids: tl.tensor, keys: tl.tensor, order: tl.tensor, marks: tl.tensor, wanted: tl.tensor,
    count: tl.tensor, buckets: tl.tensor, chunk: tl.tensor, room: tl.tensor, ahead: tl.tensor,
    CELLS: tl.constexpr, WARPS: tl.constexpr, UNROLL: tl.constexpr,
    WRAPS: tl.constexpr, FETCHES: tl.constexpr,
) -> None:
    """A warp reads a `chunk` of the ids. It counts those of the program, in a cell for each key
    and a spare one, and lists as many as it has `room` for. If any has more, all read them again.
    """
    me, span = tl.program_id(0), (buckets >> OWNER_BITS) + 1
    if FETCHES:
        prefetch(ids, me, tl.cdiv(count, OWNERS), count)
    cells, thread = onchip.allocate(CELLS), tl.arange(0, 32 * WARPS)
    warp, lane, counters = thread >> 5, thread & 31, WARPS * (span + 1)
    counts, listed, begin = warp * (span + 1), counters + warp * room, warp * chunk
    end = tl.minimum(begin + chunk, count)
    for first in range(0, counters, 32 * WARPS):
        onchip.write(cells, first + thread, thread * 0, first + thread < counters)
    tl.debug_barrier()
    if FETCHES:
        prefetch(wanted, me, ahead, ahead * OWNERS)

    before, found = thread * 0, thread * 0
    for done in range(0, chunk, 32 * UNROLL):
        some = _owned_keys(ids, begin + lane + done, end, buckets, WRAPS, UNROLL)
        for step in tl.static_range(UNROLL):
            key, owner = some[step]
            before += (owner < me).to(tl.int32)
            onchip.count(cells, counts + (key >> OWNER_BITS), owner == me)
            earlier, total = onchip.votes(owner == me)
            entry = (key >> OWNER_BITS << 16) + (lane + done + 32 * step)
            slot = found + earlier
            onchip.write(cells, listed + slot, entry, (owner == me) & (slot < room))
            found += total
    tl.debug_barrier()
    _to_places(cells, marks + me * span, tl.sum(before), span, WARPS)
    tl.debug_barrier()

    longest = tl.max(found)
    if longest <= room:
        for done in range(0, longest, 32):
            is_mine = lane + done < found
            entry = onchip.read(cells, listed + lane + done)
            high = entry >> 16 << OWNER_BITS
            place = onchip.take_turns(cells, counts + tl.where(is_mine, entry >> 16, span))
            tl.store(keys + place, high + _owner_of(high + me), is_mine)
            tl.store(order + place, begin + (entry & 0xFFFF), is_mine)
    else:
        for done in range(0, chunk, 32 * UNROLL):
            some = _owned_keys(ids, begin + lane + done, end, buckets, WRAPS, UNROLL)
            for step in tl.static_range(UNROLL):
                key, owner = some[step]
                own = tl.where(owner == me, key >> OWNER_BITS, span)
                place = onchip.take_turns(cells, counts + own)
                tl.store(keys + place, key, owner == me)
                tl.store(order + place, begin + lane + done + 32 * step, owner == me)
# fmt: on


class Groups(NamedTuple):
    launches: tuple[Launch, ...]
    keys: int  # positions of int32 vectors: the keys in their groups, and where each came from
    order: int
    marks: int | None = None  # for `is_marked`; without them, the keys are sorted


def group(target: Target, of: Keys, scratch: Scratch, wanted: int, wanted_bytes: int) -> Groups:
    """An id is its own key, and one outside the buckets has the key `buckets`.

    The tensor at the position `wanted` will be read next, so its start may go to the cache.
    """
    cells, span = target.device.onchip_bytes // 4, (of.buckets >> OWNER_BITS.value) + 1
    room = (cells // WARPS - span - 1) // 32 * 32
    if of.length > MAX_IDS or room < MIN_LIST:
        return Groups(*sort(target, of, scratch))
    keys, order = scratch.vector(of.length), scratch.vector(of.length)
    marks = scratch.vector(OWNERS.value * span, torch.int8)
    constants = {
        "CELLS": cells,
        "WARPS": WARPS,
        "UNROLL": UNROLL,
        "WRAPS": of.wraps,
        "FETCHES": target.device.looks_ahead,
        "num_warps": WARPS,
        "shared_bytes": onchip.bytes_for(cells),
    }
    pointers = (of.ids, keys, order, marks, wanted)
    dtypes = (of.dtype, INT32, INT32, torch.int8, torch.int8)
    ahead = min(AHEAD, wanted_bytes) // OWNERS.value & -VECTOR_BYTES
    scalars = (of.length, of.buckets, cdiv(of.length, 32 * WARPS) * 32, room, ahead)
    launch = Launch(group_ids, OWNERS.value, pointers, dtypes, scalars, constants, False)
    return Groups((launch,), keys, order, marks)
