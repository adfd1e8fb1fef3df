"""The ops that `scaled_dot_product_attention` chooses among, below autograd.

Either direction may be ours and the other PyTorch's, so each result has the layout and the meaning
that PyTorch's kernel gives it. That rules dropout out, except on a chip with no kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, log
from typing import Any

import torch

from opreg.core.device import BARE_TYPES
from opreg.core.flags import flags
from opreg.core.geometry import cdiv
from opreg.core.op import Bound, Op, Target, op
from opreg.core.plan import Decline, Plan, TensorSpec
from opreg.operators.attention.planner import Gradients, plan_backward, plan_forward, token_major
from opreg.operators.attention.problem import TOKEN_MAJOR, Problem, in_order_of, laid_out
from opreg.operators.attention.settings import BACKWARD, FORWARD

FP32 = torch.float32
# cuDNN and efficient attention multiply a mask by log2(e) in fp32, so from here on it is -inf.
_OVERFLOWING = torch.finfo(FP32).min * log(2)
_IS_HIP = torch.version.hip is not None
_TAKES_SEEDS = BACKWARD | {"host_scalars": True}


def _declare(name: str, overload: str, fields: dict[str, Any]) -> Callable[..., Op]:
    """These are families apart from `fused.attention`, as they have fast rivals and it has none."""
    is_backward = name.endswith("backward")
    return op(
        name,
        overloads=(f"_scaled_dot_product_{overload}",),
        aliases=("scaled_dot_product_attention", "attention"),
        family="sdpa_backward" if is_backward else "sdpa",
        gradient_call=None if is_backward else partial(_gradient_call, name),
        reads_flags=True,
        unset_integers=True,
        valid=None,
        bound=Bound.REDUCE,
        falls_back_on="unforced dropout; fp64; heads over 256; a choice by `sdpa_kernel`",
        **fields,
    )


def backward_arguments(
    name: str, given: Sequence[Any], grad: Any, out: Any, lse: Any, seed: Any
) -> tuple[Any, ...]:
    """What autograd passes to the backward op of `name`, which was `given` all its arguments."""
    backend, (q, k, v, *rest) = name.partition("_")[0], given
    bias = None if backend in ("flash", "cpu") else rest.pop(0)
    options = rest[1:3] if backend in ("cudnn", "efficient") else rest[:2]  # dropout and causality
    wanted = [True, True, True, False]
    start, lengths = (grad, q, k, v), (None, None, q.shape[2], k.shape[2], *options)
    return {
        "flash": (*start, out, lse, *lengths, seed, seed),
        "cpu": (*start, out, lse, *options),
        "cudnn": (*start, out, lse, seed, seed, bias, *lengths),
        "efficient": (*start, bias, out, lse, seed, seed, options[0], wanted, options[1]),
        "overrideable": (*start, bias, wanted, out, lse, *lengths, seed, seed),
    }[backend]


def _gradient_call(name: str, plan: Plan, *given: Any) -> tuple[str, Sequence[Any]]:
    out, lse = plan.result, laid_out(plan.result, plan.result.shape[:3], dtype=FP32)
    return f"{name}_backward", backward_arguments(name, given, out, out, lse, _unused(out))


def _checked(problem: Problem) -> Problem:
    if flags().chooses_attention:
        raise Decline("the program has chosen among PyTorch's attention kernels")
    if problem.dropout != 0:
        raise Decline("PyTorch's kernels draw other random numbers for dropout")
    problem.check()
    if any(each.strides[3] != 1 and each.shape[3] > 1 for each in problem[:3]):
        raise Decline("the elements of a head are not adjacent")
    if problem.mask is not None and problem.mask.dtype == torch.bool:
        raise Decline("the mask is not additive")
    return problem


def _for_halves(problem: Problem, returns_debug_mask: bool = False) -> Problem:
    if problem.q.dtype == FP32 or returns_debug_mask:
        raise Decline("the inputs are fp32, or a debug mask is wanted")
    return _checked(problem)


def _unused(like: TensorSpec, dtype: torch.dtype = torch.int64, *shape: int) -> TensorSpec:
    """A seed or the like, which nothing reads without dropout."""
    return laid_out(like, shape, dtype=dtype)


def _with_lengths(plan: Plan, problem: Problem) -> Plan:
    return plan._replace(integers=problem.scores_shape[2:])


def _like_inputs(problem: Problem) -> Gradients:
    return Gradients(*[in_order_of(each, each.shape) for each in problem[:3]])


def _flash(problem: Problem, returns_debug_mask: bool = False) -> Problem:
    q, k, v, *_ = _for_halves(problem, returns_debug_mask)
    if q.shape[3] != v.shape[3] or (problem.causal and q.shape[2] != k.shape[2]):
        raise Decline("the values' heads have another size, or a causal call is not square")
    return problem


def _cudnn(problem: Problem, returns_debug_mask: bool = False) -> Problem:
    if problem.mask is not None and len(problem.mask.shape) not in (2, 4):
        raise Decline("the mask does not have two or four dims")
    problem = _for_halves(problem, returns_debug_mask)
    return problem._replace(least=_OVERFLOWING, blank=-inf, is_replanned=True)


def _efficient(problem: Problem) -> Problem:
    if _checked(problem).group != 1:
        raise Decline("the keys have fewer heads than the queries")
    return problem._replace(least=_OVERFLOWING)


def _overrideable(
    problem: Problem, seed: TensorSpec | None, returns_debug_mask: bool = False
) -> Problem:
    """Where a chip has no kernel, ours is the only choice and has no other's numbers to match."""
    if returns_debug_mask:
        raise Decline("a debug mask is wanted")
    if problem.q.device.type not in BARE_TYPES:
        return _checked(problem)
    problem.check()
    if problem.dropout == 0:
        return problem
    if seed is None or (seed.shape, seed.dtype) != ((), torch.int64):
        raise Decline("the seed is not one that the forward pass gives")
    return problem._replace(seed=seed)


# fmt: off
@_declare("flash_attention", "flash_attention", FORWARD)
def flash_attention(
    target: Target, query: TensorSpec, key: TensorSpec, value: TensorSpec, dropout_p: float = 0.0,
    is_causal: bool = False, return_debug_mask: bool = False, *, scale: float | None = None,
) -> Plan:
    problem = Problem(query, key, value, None, scale, is_causal, dropout=dropout_p)
    out = in_order_of(query, _flash(problem, return_debug_mask).out_shape)
    lse = laid_out(query, query.shape[:3], dtype=FP32)
    state = _unused(query, torch.uint64, 2), _unused(query, torch.uint64)
    if _IS_HIP:
        state = _unused(query), _unused(query)
    rest = None, None, *state, _unused(query, query.dtype, 0)
    return _with_lengths(plan_forward(target, problem, out, lse, *rest), problem)


@_declare("flash_attention_backward", "flash_attention_backward", BACKWARD)
def flash_attention_backward(
    target: Target, grad_out: TensorSpec, query: TensorSpec, key: TensorSpec, value: TensorSpec,
    result: TensorSpec, logsumexp: TensorSpec, cum_seq_q: TensorSpec | None,
    cum_seq_k: TensorSpec | None, max_q: int, max_k: int, dropout_p: float, is_causal: bool,
    philox_seed: TensorSpec | None, philox_offset: TensorSpec | None, *, scale: float | None = None,
) -> Plan:
    problem = _flash(Problem(query, key, value, None, scale, is_causal, dropout=dropout_p))
    return plan_backward(target, problem, (grad_out, result, logsumexp), _like_inputs(problem), 3)


@_declare("cudnn_attention", "cudnn_attention", FORWARD)
def cudnn_attention(
    target: Target, query: TensorSpec, key: TensorSpec, value: TensorSpec,
    attn_bias: TensorSpec | None, compute_log_sumexp: bool, dropout_p: float = 0.0,
    is_causal: bool = False, return_debug_mask: bool = False, *, scale: float | None = None,
) -> Plan:
    problem = Problem(query, key, value, attn_bias, scale, is_causal, dropout=dropout_p)
    problem = _cudnn(problem, return_debug_mask)
    out = in_order_of(query, problem.out_shape)
    lse = laid_out(query, (*query.shape[:3], 1), dtype=FP32) if compute_log_sumexp else None
    rest = None, None, _unused(query), _unused(query), None
    return _with_lengths(plan_forward(target, problem, out, lse, *rest), problem)


@_declare("cudnn_attention_backward", "cudnn_attention_backward", BACKWARD)
def cudnn_attention_backward(
    target: Target, grad_out: TensorSpec, query: TensorSpec, key: TensorSpec, value: TensorSpec,
    result: TensorSpec, logsumexp: TensorSpec, philox_seed: TensorSpec | None,
    philox_offset: TensorSpec | None, attn_bias: TensorSpec | None, cum_seq_q: TensorSpec | None,
    cum_seq_k: TensorSpec | None, max_q: int, max_k: int, dropout_p: float, is_causal: bool,
    *, scale: float | None = None,
) -> Plan:
    problem = _cudnn(Problem(query, key, value, attn_bias, scale, is_causal, dropout=dropout_p))
    return plan_backward(target, problem, (grad_out, result, logsumexp), _like_inputs(problem), 3)


@_declare("efficient_attention", "efficient_attention", FORWARD)
def efficient_attention(
    target: Target, query: TensorSpec, key: TensorSpec, value: TensorSpec,
    attn_bias: TensorSpec | None, compute_log_sumexp: bool, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None,
) -> Plan:
    problem = _efficient(Problem(query, key, value, attn_bias, scale, is_causal, dropout=dropout_p))
    batches, heads, queries, _ = query.shape
    length = queries if _IS_HIP else cdiv(queries, 32) * 32
    lse = laid_out(query, (batches, heads, length if compute_log_sumexp else 0), dtype=FP32)
    out = laid_out(query, problem.out_shape, TOKEN_MAJOR)
    # Checkpointing compares the devices of saved tensors, and PyTorch keeps these on the host.
    seeds = [_unused(query)._replace(device=torch.device("cpu")) for _ in range(2)]
    return plan_forward(target, problem, out, lse, *seeds)


@_declare("efficient_attention_backward", "efficient_attention_backward", _TAKES_SEEDS)
def efficient_attention_backward(
    target: Target, grad_out: TensorSpec, query: TensorSpec, key: TensorSpec, value: TensorSpec,
    attn_bias: TensorSpec | None, result: TensorSpec, logsumexp: TensorSpec,
    philox_seed: TensorSpec | None, philox_offset: TensorSpec | None, dropout_p: float,
    grad_input_mask: list[bool], is_causal: bool = False, *, scale: float | None = None,
) -> Plan:
    problem = _efficient(Problem(query, key, value, attn_bias, scale, is_causal, dropout=dropout_p))
    gradients = token_major(problem)
    if attn_bias is not None and grad_input_mask[3]:
        *outer, keys = shape = problem.scores_shape
        padded = laid_out(attn_bias, (*outer, cdiv(keys, 16) * 16))
        gradients = gradients._replace(mask=padded._replace(shape=shape))
    return plan_backward(target, problem, (grad_out, result, logsumexp), gradients, 4)


@_declare("cpu_attention", "flash_attention_for_cpu", FORWARD)
def cpu_attention(
    target: Target, query: TensorSpec, key: TensorSpec, value: TensorSpec, dropout_p: float = 0.0,
    is_causal: bool = False, *, attn_mask: TensorSpec | None = None, scale: float | None = None,
) -> Plan:
    problem = _checked(Problem(query, key, value, attn_mask, scale, is_causal, dropout=dropout_p))
    lse = laid_out(query, query.shape[:3], TOKEN_MAJOR[1:], FP32)
    return plan_forward(target, problem, in_order_of(query, problem.out_shape), lse)


@_declare("cpu_attention_backward", "flash_attention_for_cpu_backward", BACKWARD)
def cpu_attention_backward(
    target: Target, grad_out: TensorSpec, query: TensorSpec, key: TensorSpec, value: TensorSpec,
    result: TensorSpec, logsumexp: TensorSpec, dropout_p: float, is_causal: bool,
    *, attn_mask: TensorSpec | None = None, scale: float | None = None,
) -> Plan:
    problem = _checked(Problem(query, key, value, attn_mask, scale, is_causal, dropout=dropout_p))
    return plan_backward(target, problem, (grad_out, result, logsumexp), token_major(problem), 3)


@_declare("overrideable_attention", "fused_attention_overrideable", FORWARD)
def overrideable_attention(
    target: Target, query: TensorSpec, key: TensorSpec, value: TensorSpec,
    attn_bias: TensorSpec | None = None, dropout_p: float = 0.0, is_causal: bool = False,
    return_debug_mask: bool = False, *, scale: float | None = None,
) -> Plan:
    seed = _unused(query)
    problem = Problem(query, key, value, attn_bias, scale, is_causal, dropout=dropout_p)
    problem = _overrideable(problem, seed, return_debug_mask)
    out, lse = in_order_of(query, problem.out_shape), laid_out(query, query.shape[:3], dtype=FP32)
    plan = plan_forward(target, problem, out, lse, None, None, seed, _unused(query), None)
    return _with_lengths(plan, problem)._replace(seed=3 if problem.seed else None)


@_declare("overrideable_attention_backward", "fused_attention_overrideable_backward", BACKWARD)
def overrideable_attention_backward(
    target: Target, grad_out: TensorSpec, query: TensorSpec, key: TensorSpec, value: TensorSpec,
    attn_bias: TensorSpec | None, grad_input_mask: list[bool], result: TensorSpec,
    logsumexp: TensorSpec, cum_seq_q: TensorSpec | None, cum_seq_k: TensorSpec | None, max_q: int,
    max_k: int, dropout_p: float, is_causal: bool, philox_seed: TensorSpec | None,
    philox_offset: TensorSpec | None, *, scale: float | None = None,
) -> Plan:
    problem = Problem(query, key, value, attn_bias, scale, is_causal, dropout=dropout_p)
    problem = _overrideable(problem, philox_seed)
    gradients = _like_inputs(problem)
    if attn_bias is not None and grad_input_mask[3]:  # autograd sums it to the bias's shape
        gradients = gradients._replace(mask=laid_out(attn_bias, problem.scores_shape))
    return plan_backward(target, problem, (grad_out, result, logsumexp), gradients, 4)
# fmt: on
