"""Plan both directions for a `Problem`. Its overload has chosen the results' layouts."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from opreg.core.chain import chained
from opreg.core.geometry import cdiv
from opreg.core.op import FLAG, Target, powers_of_two
from opreg.core.plan import Decline, Plan, TensorSpec
from opreg.operators.attention.backward_keys import attention_backward_keys_kernel
from opreg.operators.attention.backward_queries import (
    NOTE_PLANES,
    OUTLINE_PLANES,
    attention_backward_queries_kernel,
)
from opreg.operators.attention.draft import Draft
from opreg.operators.attention.forward import NOTES, attention_kernel, attention_merge_kernel
from opreg.operators.attention.problem import LEAST_TILE, Problem, width_of

# The numbers are the heads' sizes, rounded up; `wide` is for larger ones and for fp32. `masked`
# also has the causal calls that the native kernel would most likely have to plan first.
_CLASSES = ("plain_64", "plain_128", "masked_64", "masked_128", "biased", "wide")
_TILE = {
    "ROWS": powers_of_two(LEAST_TILE, 256),
    "KEYS": powers_of_two(LEAST_TILE, 256),
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": (1, 2, 3, 4, 5),
    "REGISTERS": (0, 96, 128, 168),  # a cap, so that more programs share a core; 0 for none
}
FORWARD = {
    "rounds_midway": True,
    "classes": (*_CLASSES, "decode"),
    "settings": _TILE
    | {"TASKS_PER_CORE": (1, 2, 3, 4, 6, 8), "evict_first": FLAG, "fixed_order": FLAG},
}
BACKWARD = {
    "rounds_midway": True,
    "classes": _CLASSES,
    "settings": _TILE | {f"keys_{name}": values for name, values in _TILE.items()},
}

ROW_BYTES = 256  # that configs are written for; twice that in `wide`. Longer rows get fewer keys.
RAGGED_STEP = 32
USUAL_LENGTH = 128  # a program whose lengths do not vary mostly takes a multiple of this
DECODED_ROWS = 64  # at most, of a key head's queries
LEAST_SPLIT = 2  # tiles
MERGED = 4096  # words at a time
FIXED_SPLIT = 512  # keys, under `fixed_order`


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int = 0

    def buffer_bytes(self, problem: Problem) -> int:
        """From what Huawei's compiler accepts."""
        width = problem.row_bytes // problem.q.dtype.itemsize
        return (144 if problem.seed else 48) * self.rows * self.keys + 20 * (
            self.rows + self.keys
        ) * width

    def fitted(self, target: Target, problem: Problem, row_bytes: int) -> Tile:
        cut = max(1, problem.row_bytes // row_bytes)
        rows, keys = max(LEAST_TILE, self.rows // cut), max(LEAST_TILE, self.keys // cut)
        tile = Tile(rows, keys, *self[2:])
        while tile.buffer_bytes(problem) > target.device.limits.buffer_bytes:
            if max(tile[:2]) == LEAST_TILE:
                break
            longer = "keys" if tile.keys >= tile.rows else "rows"
            tile = tile._replace(**{longer: getattr(tile, longer) // 2})
        return tile

    def settings(self, draft: Draft, walked: int) -> dict[str, Any]:
        """For a launch that steps by `walked`. A ragged mask's addresses fill many registers."""
        cap = {"maxnreg": self.registers} if self.registers and draft.device.runs_ptx else {}
        return cap | {
            "ROWS": self.rows,
            "KEYS": self.keys,
            "FEWER": min(walked, RAGGED_STEP),
            "STAGES": self.stages,
            "num_warps": self.warps,
            "num_stages": self.stages,
            "buffer_bytes": self.buffer_bytes(draft.problem),
        }


# No config may change a bit under `fixed_order`, and decoding must reduce a tile as prefill does.
# The second is for few cores, whose buffer must hold the runs' sums too.
FIXED_TILES = Tile(64, 64, 4, 2), Tile(16, 32, 4, 2)


def class_of(problem: Problem) -> str:
    if problem.q.dtype == torch.float32 or problem.row_bytes > ROW_BYTES:
        return "wide"
    if problem.is_biased:
        return "biased"
    is_fresh = problem.is_replanned and problem.causal and problem.q.shape[2] % USUAL_LENGTH != 0
    kind = "masked" if problem.mask or is_fresh else "plain"
    return f"{kind}_{128 if problem.row_bytes == ROW_BYTES else 64}"


def _tile(target: Target, problem: Problem, shape_class: str, prefix: str = "") -> Tile:
    config = target.config(shape_class)
    tile = Tile(*[config[prefix + name] for name in _TILE])
    return tile.fitted(target, problem, ROW_BYTES * (2 if shape_class == "wide" else 1))


def plan_forward(
    target: Target, problem: Problem, out: TensorSpec, lse: TensorSpec | None, *rest: Any
) -> Plan:
    """`lse` is [batch, heads, queries], and may have more of the last. `rest` follow them."""
    (batches, heads, queries, keys), draft = problem.scores_shape, Draft(target, problem)
    written = lse if lse and lse.shape[2] else None
    lse_length = written.shape[2] if written else queries
    is_short = queries == 1 or queries * problem.group <= DECODED_ROWS
    decodes = is_short and problem.cu_queries is None and lse_length == queries
    shape_class = "decode" if decodes else class_of(problem)
    config, tile = target.config(shape_class), _tile(target, problem, shape_class)
    pack, is_fixed = int(problem.group) if decodes else 1, config["fixed_order"]
    if is_fixed:
        tile = FIXED_TILES[draft.limits.has_few_cores].fitted(target, problem, ROW_BYTES)
    elif decodes and queries * pack <= LEAST_TILE:
        tile = tile._replace(rows=LEAST_TILE)
    packs, blocks = batches * heads // pack, draft.blocks(lse_length * pack, tile.rows)

    # Whether keys are split does not depend on their number, so a growing cache compiles nothing.
    splits = (
        config["TASKS_PER_CORE"] * draft.limits.matrix_cores // (packs * blocks) if decodes else 1
    )
    parts, v_width = None, width_of(problem.v)
    if splits <= 1:
        splits = 1
    else:
        most = cdiv(keys, tile.keys * LEAST_SPLIT)
        splits = cdiv(keys, FIXED_SPLIT) + 1 if is_fixed else min(splits, most)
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
        **tile.settings(draft, tile.keys),
        **fusion,
        padding=lse_length - queries,
        blocks=blocks,
        gang=draft.gang(packs, keys, problem.group // pack),
        PACK=pack,
        SPLIT=FIXED_SPLIT if is_fixed else 0,
        EVICTION="evict_first" if config["evict_first"] else "",
    )
    if parts is not None:
        at_once = 1 if is_fixed else draft.limits.lanes_within(MERGED, 32) // v_width
        draft.launch(attention_merge_kernel, batches * heads * queries, AT_ONCE=at_once, **fusion)
    launches = chained(target, draft.launches) if decodes else tuple(draft.launches)
    extras = (lse, *rest, *draft.scratch)
    return Plan(out, launches, shape_class, problem.size, extras=extras, returned=1 + len(rest))


class Gradients(NamedTuple):
    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    mask: TensorSpec | None = None  # of the scores' shape, with adjacent keys
    sinks: TensorSpec | None = None  # a row-major share for each query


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
    first, second = (_tile(target, problem, shape_class, each) for each in ("", "keys_"))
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
        **first.settings(draft, first.keys),
        blocks=blocks,
        gang=draft.gang(batches * heads, keys, problem.group),
    )
    key_heads = batches * problem.k.shape[1]
    draft.launch(
        attention_backward_keys_kernel,
        key_heads * key_blocks,
        **second.settings(draft, second.rows),
        blocks=key_blocks,
        gang=draft.gang(key_heads, queries, 1),
        outlined=blocks,
        NOTED=first.rows,
    )
    extras, launches = (*gradients[1:results], *draft.scratch), tuple(draft.launches)
    return Plan(gradients.q, launches, shape_class, problem.size, None, extras, results - 1)
