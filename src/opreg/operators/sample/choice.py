"""The kernels that score the tokens, run the race among those that are kept, and name the winner.

`multinomial` takes the token whose probability is greatest over an exponential random number.
"""

from __future__ import annotations

from opreg.core.faults import asserting_if, require
from opreg.core.language import jit, tl
from opreg.operators.sample.keys import (
    BEYOND,
    ID_MASK,
    blocks_of,
    key_of,
    leader_of,
    rank_of,
    row_leader,
    score_of,
)
from opreg.operators.sample.reference import NO_DISTRIBUTION

GROUP = tl.constexpr(8)  # neighbours, whose highest score stands for them in a search by count
IDS = tl.constexpr(512)  # read at a time
_NO_DISTRIBUTION = tl.constexpr(NO_DISTRIBUTION)


# fmt: off
@jit
def _ids_within(
    ids: tl.tensor, step: tl.tensor, start: tl.tensor, count: tl.tensor, low: tl.tensor,
    high: tl.tensor,
) -> tl.tensor:
    n = start + tl.arange(0, IDS)
    token = tl.load(ids + n.to(tl.int64) * step, n < count, -1).to(tl.int64)
    return token, (token >= low) & (token < high)


@jit(do_not_specialize=[
    "seen", "banned", "tasks", "blocks", "seen_pitch", "seen_step", "seen_count", "banned_step",
    "banned_count",
])
def sample_score_kernel(
    logits: tl.tensor, seen: tl.tensor, banned: tl.tensor, scores: tl.tensor, maxima: tl.tensor,
    leaders: tl.tensor, tasks: int, blocks: int, vocabulary: int, pitch: int, step: int,
    seen_pitch: int, seen_step: int, seen_count: int, banned_step: int, banned_count: int,
    penalty: float, inverse_penalty: float, inverse_temperature: float, BLOCK: tl.constexpr,
) -> None:
    """Rows of `scores` are whole blocks, filled with -inf. On a card PyTorch too divides by a
    number by multiplying.
    """
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, block, _ = blocks_of(task, blocks, 1)
        source, token = logits + row * pitch, block * BLOCK + tl.arange(0, BLOCK)
        score = tl.load(source + token * step, token < vocabulary, -float("inf")).to(tl.float32)
        score *= inverse_temperature
        if scores is not None:
            own = scores + row * blocks * BLOCK
            low, high = block * BLOCK, tl.minimum((block + 1) * BLOCK, vocabulary)
            tl.store(own + token, score)
            if seen is not None:
                tl.debug_barrier()
                for start in range(0, seen_count, IDS):
                    ids, is_own = _ids_within(
                        seen + row * seen_pitch, seen_step, start, seen_count, low, high
                    )
                    logit = tl.load(source + ids * step, is_own, 0.0).to(tl.float32)
                    logit *= tl.where(logit < 0, penalty, inverse_penalty)
                    tl.store(own + ids, logit * inverse_temperature, is_own)
            if banned is not None:
                tl.debug_barrier()
                for start in range(0, banned_count, IDS):
                    ids, is_own = _ids_within(banned, banned_step, start, banned_count, low, high)
                    tl.store(own + ids, -float("inf"), is_own)
            if seen is not None or banned is not None:
                tl.debug_barrier()
                score = tl.load(own + token)
        if maxima is not None:
            groups = (row * blocks + block) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
            tl.store(maxima + groups, tl.max(tl.reshape(score, [BLOCK // GROUP, GROUP]), 1))
        tl.store(leaders + task, leader_of(score, token))


@asserting_if(lambda constants: "noise" not in constants)
@jit(do_not_specialize=["tasks", "blocks", "span", "has_floors", "has_spared"])
def sample_race_kernel(
    scores: tl.tensor, noise: tl.tensor, leaders: tl.tensor, floors: tl.tensor, spared: tl.tensor,
    winners: tl.tensor, kept: tl.tensor, tasks: int, blocks: int, span: int, vocabulary: int,
    has_floors: int, has_spared: int, min_p: float, BLOCK: tl.constexpr, faults: tl.tensor,
) -> None:
    """No filter drops a key from `spared` upwards. With no `noise`, it only copies the scores."""
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, first, stop = blocks_of(task, blocks, span)
        if noise is not None:
            floor = tl.load(floors + row, has_floors != 0, -BEYOND)
            lowest_spared = tl.load(spared + row, has_spared != 0, BEYOND)
            peak = score_of(row_leader(leaders, row, blocks))
            require(tl.abs(peak) < float("inf"), faults, _NO_DISTRIBUTION)
        for block in range(first, stop):
            token = block * BLOCK + tl.arange(0, BLOCK)
            score, place = tl.load(scores + row * blocks * BLOCK + token), row * vocabulary + token
            if noise is not None:
                time = tl.load(noise + place, token < vocabulary, 1.0)
                key, weight = key_of(rank_of(score), token), tl.exp(score - peak)
                is_kept = ((key >= floor) & (weight >= min_p)) | (key >= lowest_spared)
                winner = leader_of(tl.where(is_kept, weight / time, 0.0), token)
                tl.store(winners + row * blocks + block, winner)
                score = tl.where(is_kept, score, -float("inf"))
            if kept is not None:
                tl.store(kept + place, score, token < vocabulary)


@jit(do_not_specialize=["tasks", "blocks"])
def sample_pick_kernel(winners: tl.tensor, tokens: tl.tensor, tasks: int, blocks: int) -> None:
    for row in range(tl.program_id(0), tasks, tl.num_programs(0)):
        tl.store(tokens + row, ID_MASK - (row_leader(winners, row, blocks) & ID_MASK))
# fmt: on
