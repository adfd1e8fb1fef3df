"""Plan both directions for a `Problem`. Its overload has chosen the results' layouts."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from opreg.core.chain import chained
from opreg.core.geometry import cdiv
from opreg.core.op import Target
from opreg.core.plan import Config, Decline, Plan, TensorSpec
from opreg.operators.attention.backward_keys import (
    attention_backward_keys_kernel,
    attention_backward_shares_kernel,
)
from opreg.operators.attention.backward_queries import (
    NOTE_PLANES,
    OUTLINE_PLANES,
    attention_backward_queries_kernel,
)
from opreg.operators.attention.draft import Draft
from opreg.operators.attention.forward import attention_kernel, attention_merge_kernel
from opreg.operators.attention.problem import LEAST_TILE, TOKEN_MAJOR, Problem, laid_out, width_of
from opreg.operators.attention.settings import (
    class_of,
    configured_tile,
    forward_tile,
    has_fixed_order,
)
from opreg.operators.attention.softmax import NOTES

DECODED = 8  # queries at most, as in speculative decoding
LEAST_SPLIT = 2  # tiles
MERGED = 4096  # words at a time
IDLE_SHARE = 8  # one program to a core will do, if that leaves no more than one in so many idle
JOINED = 16  # parts at a time, where they are joined in order
FIXED_SPLIT = 512  # keys, under `fixed_order`
SHARES_PER_CORE = 4


def plan_forward(
    target: Target, problem: Problem, out: TensorSpec, lse: TensorSpec | None, *rest: Any
) -> Plan:
    """`lse` is [batch, heads, queries], and may have more of the last. `rest` follow them."""
    (batches, heads, queries, keys), draft = problem.scores_shape, Draft(target, problem)
    written = lse if lse and lse.shape[2] else None
    lse_length = written.shape[2] if written else queries
    decodes = queries <= DECODED and problem.cu_queries is None and lse_length == queries
    shape_class, pack = ("decode", int(problem.group)) if decodes else (class_of(problem), 1)
    config, is_fixed = target.config(shape_class), has_fixed_order(target, shape_class)
    tile = forward_tile(target, problem, shape_class, decodes)
    packs, blocks = batches * heads // pack, draft.blocks(lse_length * pack, tile.rows)

    # Whether keys are split does not depend on their number, so a growing cache compiles nothing.
    splits, parts, v_width = 1, None, width_of(problem.v)
    if decodes and (wanted := _sharers(draft, config, packs)) > 1:
        splits = min(cdiv(wanted, blocks), cdiv(keys, tile.keys * LEAST_SPLIT))
        splits = cdiv(keys, FIXED_SPLIT) + 1 if is_fixed else splits
        words = batches * heads * queries * splits * (v_width + NOTES.value)
        parts = draft.allocate(words, torch.float32)

    draft.survey(tile.keys, skips=not is_fixed, aligns=not is_fixed)
    draft.name("out", out)
    draft.name("lse", written, 1)
    draft.values |= {"parts": parts, "splits": splits}
    fusion = {"enable_fp_fusion": not is_fixed}
    draft.launch(
        attention_kernel,
        packs * blocks * splits,
        **tile.for_launch(target, problem, tile.keys),
        **fusion,
        padding=lse_length - queries,
        blocks=blocks,
        gang=draft.gang(packs, keys, problem.group // pack),
        PACK=pack,
        SPLIT=FIXED_SPLIT if is_fixed else 0,
    )
    if parts is not None:
        at_once = draft.limits.lanes_within(MERGED, 32) // v_width
        at_once = min(at_once, JOINED) if is_fixed else at_once
        rows = batches * heads * queries
        draft.launch(attention_merge_kernel, rows, AT_ONCE=at_once, FIXED=is_fixed, **fusion)
    launches = chained(target, draft.launches) if decodes else tuple(draft.launches)
    extras = (lse, *rest, *draft.scratch)
    return Plan(out, launches, shape_class, problem.size, extras=extras, returned=1 + len(rest))


def _sharers(draft: Draft, config: Config, packs: int) -> int:
    """With one program to a core there are fewer parts to merge, or none."""
    fills_the_chip = draft.cores % packs * IDLE_SHARE <= draft.cores
    return draft.cores // packs if fills_the_chip else draft.sharers(config, packs)


class Gradients(NamedTuple):
    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    mask: TensorSpec | None = None  # of the scores' shape, with adjacent keys
    sinks: TensorSpec | None = None  # a row-major share for each query


def token_major(problem: Problem) -> Gradients:
    return Gradients(*[laid_out(each, each.shape, TOKEN_MAJOR) for each in problem[:3]])


def plan_backward(
    target: Target,
    problem: Problem,
    saved: tuple[TensorSpec, TensorSpec, TensorSpec],
    gradients: Gradients,
    results: int,
) -> Plan:
    """`saved` is the result's gradient, the result and its log-sum-exp. The plan gives the first
    `results` of the gradients.
    """
    (grad, out, lse), (batches, heads, queries, keys) = saved, problem.scores_shape
    if any(each.shape != problem.out_shape or each.dtype != problem.q.dtype for each in saved[:2]):
        raise Decline("the result or its gradient does not match the inputs")
    is_float = lse.dtype == torch.float32 and len(lse.shape) >= 3 and 0 not in lse.shape
    if not (is_float and lse.shape[:2] == (batches, heads) and lse.shape[2] >= queries):
        raise Decline("the log-sum-exp does not match the inputs")
    draft, shape_class = Draft(target, problem), class_of(problem)
    first, second = (configured_tile(target, problem, shape_class, each) for each in ("", "keys_"))
    second = second._replace(rows=min(second.rows, first.rows))
    blocks, key_blocks = draft.blocks(queries, first.rows), draft.blocks(keys, second.keys)
    outlined = batches * heads * blocks

    draft.survey(max(first.keys, second.keys), skips=gradients.mask is None)
    draft.read(grad=grad, out=out)
    draft.name("lse", lse, 1)
    draft.name("grad_mask", gradients.mask, 1)
    for name, tensor in zip(("grad_q", "grad_k", "grad_v"), gradients):
        draft.name(name, tensor)
    draft.values |= {
        "grad_sinks": gradients.sinks,
        "notes": draft.allocate(outlined * NOTE_PLANES.value * first.rows, torch.float32),
        "outlines": draft.allocate(outlined * OUTLINE_PLANES.value, torch.int32),
    }
    draft.launch(
        attention_backward_queries_kernel,
        outlined,
        **first.for_launch(target, problem, first.keys),
        blocks=blocks,
        gang=draft.gang(batches * heads, keys, problem.group),
    )
    key_heads, shares, parts = batches * problem.k.shape[1], 1, None
    if problem.group > 1 and not draft.limits.has_few_cores:
        wanted = SHARES_PER_CORE * draft.cores // (key_heads * key_blocks)
        shares = max(1, min(problem.group, wanted))
        words = key_heads * keys * shares * (width_of(problem.q) + width_of(problem.v))
        parts = draft.allocate(words if shares > 1 else 1, torch.float32)
    draft.values |= {"parts": parts, "shares": shares}
    draft.launch(
        attention_backward_keys_kernel,
        key_heads * key_blocks * shares,
        **second.for_launch(target, problem, second.rows),
        blocks=key_blocks,
        gang=draft.gang(key_heads, queries, 1),
        outlined=blocks,
        NOTED=first.rows,
    )
    if shares > 1:
        tasks = key_heads * cdiv(keys, LEAST_TILE)
        draft.launch(attention_backward_shares_kernel, tasks, KEYS=LEAST_TILE)
    extras, launches = (*gradients[1:results], *draft.scratch), tuple(draft.launches)
    return Plan(gradients.q, launches, shape_class, problem.size, None, extras, results - 1)
