"""Put and signal. `window.py` describes the protocol. No kernel waits for its own programs.

A window holds a counter for each rank, a stamp for each row, and then the rows. `peers` has the
address of each rank's. `state` is this rank's own: the number of the exchange, and its deadline.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import cuda

from opreg.blocks.row_tiles import at

# What `late` holds for a peer: it missed a deadline, or the window was already broken by then.
MISSED = tl.constexpr(1)
GIVEN_UP = tl.constexpr(2)


# fmt: off
@triton.jit
def _await(
    counters: tl.tensor, wanted: tl.tensor, value: tl.tensor, deadline: tl.tensor
) -> tl.tensor:
    """Which of the wanted counters had not reached `value` by the deadline.

    For a program of one warp, or its threads could read different times and part ways.
    """
    missing, waiting = wanted, tl.full([], 1, tl.int32)
    while waiting > 0:
        in_time = cuda.globaltimer() < deadline
        missing = missing & (tl.atomic_add(counters, 0, missing, "acquire", "sys") < value)
        waiting = tl.max((missing & in_time).to(tl.int32))
    return missing


@triton.jit
def _mark(late: tl.tensor, which: tl.tensor, deadline: tl.tensor) -> None:
    tl.store(late, tl.where(deadline == 0, GIVEN_UP, MISSED), tl.load(late, which, MISSED) == 0)


@triton.jit
def begin(
    finished: tl.tensor, state: tl.tensor, late: tl.tensor,
    ranks: tl.tensor, patience: tl.tensor, RANKS: tl.constexpr,
) -> None:
    """Start the next exchange, once every peer has finished sending in the last."""
    rank = tl.arange(0, RANKS)
    last = tl.load(state)
    is_broken = tl.max(tl.load(late + rank, rank < ranks, 0)) > 0
    deadline = tl.where(is_broken, 0, cuda.globaltimer() + patience)
    _mark(late + rank, _await(finished + rank, rank < ranks, last, deadline), deadline)
    tl.store(state, last + 1)
    tl.store(state + 1, deadline)


@triton.jit
def put(
    x: tl.tensor, owners: tl.tensor, places: tl.tensor,
    peers: tl.tensor, state: tl.tensor, late: tl.tensor,
    count: tl.tensor, ranks: tl.tensor, rows: tl.tensor, header_bytes: tl.tensor,
    width: tl.tensor, stride: tl.tensor, COLUMNS: tl.constexpr, VEC: tl.constexpr,
) -> None:
    for row in range(tl.program_id(0), count, tl.num_programs(0)):
        owner, place = tl.load(owners + row), tl.load(places + row)
        live = (owner >= 0) & (owner < ranks) & (place >= 0) & (place < rows)
        if tl.load(late + owner, live, MISSED) == 0:
            exchange, window = tl.load(state), tl.load(peers + owner)
            place_in_half = (exchange & 1) * rows + place
            data = (window + header_bytes).to(tl.pointer_type(x.dtype.element_ty))
            for start in range(0, width * VEC, COLUMNS):
                column = start + tl.arange(0, COLUMNS)[None, :]
                value = tl.load(at(x, row, stride, column, VEC, True), column < width * VEC)
                there = at(data, place_in_half, width, column, VEC, True)
                tl.store(there, value, column < width * VEC)
            tl.debug_barrier()  # one thread signals for all
            stamp = window.to(tl.pointer_type(tl.int64)) + ranks + place_in_half
            tl.atomic_xchg(stamp, exchange, sem="release", scope="sys")


@triton.jit
def finish(
    peers: tl.tensor, state: tl.tensor, late: tl.tensor,
    ranks: tl.tensor, me: tl.tensor, RANKS: tl.constexpr,
) -> None:
    """A late peer was sent nothing, so it must not hear that all was sent."""
    rank = tl.arange(0, RANKS)
    served = tl.load(late + rank, rank < ranks, MISSED) == 0
    counters = tl.load(peers + rank, served, 0).to(tl.pointer_type(tl.int64)) + me
    tl.atomic_xchg(counters, tl.load(state), served, "release", "sys")


@triton.jit
def collect(
    finished: tl.tensor, state: tl.tensor, late: tl.tensor, expected: tl.tensor, slots: tl.tensor,
    count: tl.tensor, ranks: tl.tensor, rows: tl.tensor,
    EXPECTS: tl.constexpr, RANKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Wait for the expected slots, or else for all peers, and give each slot that came its row."""
    exchange, deadline = tl.load(state), tl.load(state + 1)
    rank, slot = tl.arange(0, RANKS), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = (exchange & 1) * rows + slot
    wanted = slot < count
    if EXPECTS:
        wanted = tl.load(expected + slot, wanted, 0) != 0
        missing = _await(finished + ranks + row, wanted, exchange, deadline)
        if tl.max(missing.to(tl.int32)) > 0:
            unfinished = _await(finished + rank, rank < ranks, exchange, 0)
            # If all have finished by now, any of them may have been the slow one.
            nobody = tl.max(unfinished.to(tl.int32)) == 0
            _mark(late + rank, (unfinished | nobody) & (rank < ranks), deadline)
    else:
        _mark(late + rank, _await(finished + rank, rank < ranks, exchange, deadline), deadline)
        missing = _await(finished + ranks + row, wanted, exchange, 0)
    tl.store(slots + slot, tl.where(wanted & ~missing, row, -1), slot < count)
# fmt: on
