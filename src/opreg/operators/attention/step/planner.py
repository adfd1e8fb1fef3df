"""Plan `attention_step`: as one launch, or else as one that writes and then those of attention."""

from __future__ import annotations

from typing import Any

import torch

from opreg.core.floats import float_bits
from opreg.core.geometry import cdiv, next_power_of_two
from opreg.core.op import Target
from opreg.core.plan import Decline, Plan, TensorSpec
from opreg.core.values import own
from opreg.operators.attention import planner
from opreg.operators.attention.direct import FALLS_BACK_ON, problem_of
from opreg.operators.attention.draft import Draft
from opreg.operators.attention.problem import FLOATS, Problem, laid_out, width_of
from opreg.operators.attention.reference import Arguments
from opreg.operators.attention.settings import STEP, forward_tile, has_fixed_order
from opreg.operators.attention.softmax import NOTES
from opreg.operators.attention.step import reference
from opreg.operators.attention.step.kernel import attention_step_kernel
from opreg.operators.attention.step.reference import Step
from opreg.runtime.custom_op import custom_op
from opreg.runtime.samples import random, samples

JOINED = 8  # parts at a time. A short row has no more, and each costs time even if absent
JOINED_WORDS = 2**14  # of parts, that a program's registers hold
MOST_SPLITS = 64  # of a free order, as one program joins them


def _one_token(heads: TensorSpec) -> TensorSpec:
    if len(heads.shape) != 3:
        raise Decline("q, k or v does not have three dims")
    shape, strides = [(*each[:2], n, each[2]) for each, n in zip(heads[:2], (1, 0))]
    return heads._replace(shape=shape, strides=strides)


def _problem(a: Step) -> Problem:
    """The reference says what is wrong with a call that this declines."""
    given = Arguments(_one_token(a.q), a.key_cache, a.value_cache)  # type: ignore[arg-type]
    options = {name: getattr(a, name) for name in ("sinks", "window", "scale", "softcap")}
    problem = problem_of(*given._replace(key_starts=a.starts, key_lengths=a.lengths, **options))
    batches, heads, size = a.q.shape
    for new, cache in (a.k, a.key_cache), (a.v, a.value_cache):
        if new.dtype != cache.dtype or new.shape != (*cache.shape[:2], cache.shape[3]):
            raise Decline("k or v does not match its cache")
    for one, other in (a.cos, a.sin), (a.q_weight, a.k_weight):
        if (one and one[:3]) != (other and other[:3]) or (one and one.dtype not in FLOATS):
            raise Decline("the two tables or weights differ, or are not fp16, bf16 or fp32")
    if a.cos and not (
        a.cos.shape[:-1] in ((1,), (batches,))
        and a.cos.strides[1] == 1
        and a.cos.shape[1] % 2 == 0
        and a.cos.shape[1] <= size
    ):
        raise Decline("the tables are strided, or do not match the heads")
    if a.q_weight and not (a.q_weight.shape == (size,) and a.q_weight.contiguous):
        raise Decline("the weights are strided, or not as long as a head")
    if a.arrivals and not (a.arrivals.strides == (1,) and a.arrivals.dtype == torch.int32):
        raise Decline("the arrivals are not a vector of int32")
    if a.lengths is None or (a.arrivals and a.arrivals.numel < batches * heads):
        raise Decline("there are no lengths, or too few arrivals")
    return problem


def _draft(target: Target, problem: Problem, a: Step) -> Draft:
    draft = Draft(target, problem)
    draft.read(new_k=_one_token(a.k), new_v=_one_token(a.v))
    if draft.launches:
        raise Decline("a head is strided or misaligned")
    draft.values |= {name: getattr(a, name) for name in ("q", "cos", "sin", "q_weight", "k_weight")}
    draft.values |= {
        "new_k": a.k,
        "new_v": a.v,
        "cos_batch": a.cos.strides[0] if a.cos and a.cos.shape[0] > 1 else 0,
        "size": a.q.shape[2],
        "eps": float_bits(a.eps),
        "offset": None if a.offset is None else float(a.offset),
        "GROUP": int(problem.group),
        "HALF": int(a.cos.shape[1]) // 2 if a.cos else 0,
        "INTERLEAVED": bool(a.interleaved),
    }
    return draft


def _plan(target: Target, a: Step) -> Plan:
    problem = _problem(a)
    draft, (batches, heads, _, capacity) = _draft(target, problem, a), problem.scores_shape
    config, is_fixed = target.config("decode"), has_fixed_order(target, "decode")
    tile, v_width = forward_tile(target, problem, "decode", True), width_of(problem.v)
    pack = min(next_power_of_two(int(problem.group)), tile.rows)
    units = batches * problem.k.shape[1] * cdiv(problem.group, pack)
    out = laid_out(a.q, (batches, heads, a.v.shape[2]))
    # A chip with few cores need not see its own writes within a launch.
    attends = a.arrivals is not None and not draft.limits.has_few_cores

    splits, reach = 1, min(capacity, a.window or capacity)
    if attends and (wanted := draft.sharers(config, units)) > 1:
        splits = min(wanted, MOST_SPLITS, cdiv(reach, tile.keys * config["LEAST_SPLIT"]))
        splits = cdiv(reach, planner.FIXED_SPLIT) + 1 if is_fixed else splits
    words = batches * heads * splits * (v_width + NOTES.value) if splits > 1 else 1
    queries = laid_out(a.q, problem.q.shape)
    draft.name("out", out if attends else queries)
    is_early = attends and target.device.looks_ahead
    is_dense = all(each.strides[2] == each.shape[3] for each in problem[1:3])
    options = tile.for_launch(target, problem, tile.keys)
    at_once = min(planner.JOINED if is_fixed else JOINED, JOINED_WORDS // (pack * v_width))
    del options["FEWER"]
    draft.launch(
        attention_step_kernel,
        units * splits,
        **options,
        **({"launch_pdl": True} if is_early else {}),
        enable_fp_fusion=not is_fixed,
        parts=draft.allocate(words, torch.float32) if attends else None,
        arrivals=a.arrivals if attends else None,
        units=units,
        splits=splits,
        least=config["LEAST_SPLIT"],
        ahead=config["AHEAD"] * is_dense if is_early else None,
        PACK=pack,
        SPLIT=planner.FIXED_SPLIT if is_fixed else 0,
        AT_ONCE=max(1, at_once),
    )
    if attends:
        return Plan(out, tuple(draft.launches), "decode", problem.size, None, (*draft.scratch,))
    rest = planner.plan_forward(target, problem._replace(q=queries), out, None)
    launches = (*draft.launches, *rest.launches)
    return rest._replace(launches=launches, extras=(queries, *rest.extras), returned=0)


_VALID: dict[str, Any] = {
    "lengths": lambda lengths, a: own(lengths).fill_(a.key_cache.shape[2]),
    "starts": lambda starts, _: own(starts).zero_(),
    "arrivals": lambda arrivals, _: own(arrivals).zero_(),
}


# fmt: off
@custom_op(
    reference.step, reference.fake, aliases=("attention",), valid=_VALID,
    falls_back_on=f"{FALLS_BACK_ON}; strided or misaligned heads", **STEP,
)
def attention_step(
    target: Target, q: TensorSpec, k: TensorSpec, v: TensorSpec, key_cache: TensorSpec,
    value_cache: TensorSpec, lengths: TensorSpec, starts: TensorSpec | None,
    cos: TensorSpec | None, sin: TensorSpec | None, q_weight: TensorSpec | None,
    k_weight: TensorSpec | None, sinks: TensorSpec | None, arrivals: TensorSpec | None, eps: float,
    offset: float | None, interleaved: bool, window: int | None, scale: float | None,
    softcap: float | None,
) -> Plan:
    return _plan(target, Step(
        q, k, v, key_cache, value_cache, lengths, starts, cos, sin, q_weight, k_weight, sinks,
        arrivals, eps, offset, interleaved, window, scale, softcap,
    ))
# fmt: on


@samples(
    attention_step,
    tune=[(128, 2, 8, 2, True)],
    small=[(300,)],
)
def steps(
    tokens: int,
    size: int = 128,
    batches: int = 2,
    heads: int = 8,
    key_heads: int = 2,
    normed: bool = False,
) -> Step:
    """With a full cache."""
    q, k, v = random(batches, heads + 2 * key_heads, size).split([heads, key_heads, key_heads], 1)
    keys, values = (random(batches, key_heads, tokens, size) for _ in range(2))
    lengths, angles = torch.full([batches], tokens, dtype=torch.int32), random(batches, size)
    arrivals = torch.zeros(batches * heads, dtype=torch.int32)
    cos, sin = angles.cos(), angles.sin()
    step = Step(q, k, v, keys, values, lengths, 0 * lengths, cos, sin, arrivals=arrivals)
    return step._replace(q_weight=random(size), k_weight=random(size)) if normed else step
