"""The ops under `fused.attention`, which takes all that the kernels can do."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.core.op import Target
from opreg.core.plan import Decline, Plan, TensorSpec
from opreg.core.values import own
from opreg.operators.attention import reference
from opreg.operators.attention.planner import plan_backward, plan_forward, token_major
from opreg.operators.attention.problem import INDICES, TOKEN_MAJOR, Problem, laid_out
from opreg.operators.attention.reference import TENSORS, Arguments, check
from opreg.operators.attention.settings import BACKWARD, FORWARD
from opreg.runtime.custom_op import custom_op, for_backward

FP32 = torch.float32
MAX_SOFTCAP = 1000  # the kernels' tanh is off by 1e-7, which the cap multiplies
FALLS_BACK_ON = f"fp64; heads over 256; a cap over {MAX_SOFTCAP}; empty inputs"


def _spread(starts: Tensor, total: int) -> None:
    own(starts).copy_(torch.arange(len(starts)) * total // max(1, len(starts) - 1))


_VALID = {
    "cu_queries": lambda starts, a: _spread(starts, a.q.shape[2]),
    "cu_keys": lambda starts, a: _spread(starts, a.k.shape[2]),
    "key_starts": lambda starts, _: own(starts).zero_(),
    "key_lengths": lambda lengths, a: own(lengths).fill_(a.k.shape[2]),
    "seed": lambda seed, _: own(seed).random_(),
}


def problem_of(*arguments: Any) -> Problem:
    """The reference says what is wrong with a call that this declines."""
    problem = Problem(**dict(zip(Arguments._fields, arguments)), from_end=True, with_top=False)
    problem.check()
    batches, heads = problem.q.shape[:2]
    vectors = [
        (problem.sinks, heads, (torch.float16, torch.bfloat16, FP32)),
        (problem.seed, 1, (torch.int64,)),
        *[(each, batches, INDICES) for each in (problem.key_starts, problem.key_lengths)],
    ]
    if problem.cu_queries or problem.cu_keys:
        others = problem.mask, problem.key_starts, problem.key_lengths
        if batches != 1 or any(others) or not (problem.cu_queries and problem.cu_keys):
            raise Decline("packed sequences come with arguments that they cannot take")
        count = max(1, problem.cu_queries.numel)
        vectors += [(each, count, INDICES) for each in (problem.cu_queries, problem.cu_keys)]
    for vector, length, dtypes in vectors:
        if vector and not (
            vector.shape == (length,) and vector.contiguous and vector.dtype in dtypes
        ):
            raise Decline("a vector is strided, or has another length or dtype than is due")
    window, softcap = problem.window, problem.softcap
    if window is not None and window < 1:
        raise Decline("the window is empty")
    if softcap is not None and not 0 < softcap <= MAX_SOFTCAP:
        raise Decline(f"the cap is not positive, or is over {MAX_SOFTCAP}")
    if (problem.seed is None) != (problem.dropout == 0):
        raise Decline("the seed does not go with the dropout")
    return problem


def _empty_heads(like: Tensor, size: int) -> Tensor:
    batches, heads, tokens, _ = like.shape
    return like.new_empty(batches, tokens, heads, size).transpose(1, 2)


def _for_each_query(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, FP32))


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    check(a := Arguments(*arguments))
    return _empty_heads(a.q, a.v.shape[3]), _for_each_query(a.q)


def _fake_backward(
    grad: Tensor, result: Tensor, lse: Tensor, wants_mask: bool, *arguments: Any
) -> tuple[Tensor | None, ...]:
    a, grad_mask = Arguments(*arguments), None
    if wants_mask and a.mask is not None:
        grad_mask = a.mask.new_empty(*a.q.shape[:3], a.k.shape[2])
    grad_sinks = None if a.sinks is None else _for_each_query(a.q)
    return *[_empty_heads(each, each.shape[3]) for each in a[:3]], grad_mask, grad_sinks


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSORS])
    ctx.options = inputs[TENSORS:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(Arguments._fields)
    result, lse, *tensors = ctx.saved_tensors
    a, wants_mask = Arguments(*tensors, *ctx.options), ctx.needs_input_grad[3]
    backward = for_backward(attention_backward)
    *grads, grad_mask, grad_sinks = backward(grad, result, lse, wants_mask, *a)
    if a.mask is not None and grad_mask is not None:
        grad_mask = grad_mask.sum_to_size(a.mask.shape)
    if a.sinks is not None:
        grad_sinks = grad_sinks.sum((0, 2)).to(a.sinks.dtype)
    return *grads, grad_mask, grad_sinks, *[None] * (len(a) - 5)


def _gradient_call(plan: Plan, *arguments: Any) -> tuple[str, tuple[Any, ...]]:
    return "attention_backward", (plan.result, plan.result, plan.extras[0], False, *arguments)


# fmt: off
def _reference(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None,
    seed: Tensor | None, cu_queries: Tensor | None, cu_keys: Tensor | None,
    key_starts: Tensor | None, key_lengths: Tensor | None, causal: bool, window: int | None,
    scale: float | None, softcap: float | None, dropout: float,
) -> tuple[Tensor, Tensor]:
    return reference.forward(Arguments(
        q, k, v, mask, sinks, seed, cu_queries, cu_keys, key_starts, key_lengths,
        causal, window, scale, softcap, dropout,
    ))


def _reference_backward(
    grad: Tensor, result: Tensor, lse: Tensor, wants_mask: bool,
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None,
    seed: Tensor | None, cu_queries: Tensor | None, cu_keys: Tensor | None,
    key_starts: Tensor | None, key_lengths: Tensor | None, causal: bool, window: int | None,
    scale: float | None, softcap: float | None, dropout: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    arguments = Arguments(
        q, k, v, mask, sinks, seed, cu_queries, cu_keys, key_starts, key_lengths,
        causal, window, scale, softcap, dropout,
    )
    return reference.backward(arguments, grad, result, wants_mask)


@custom_op(
    _reference, _fake, save=_save, gradient=_gradient,
    gradient_call=_gradient_call, reads_flags=True,
    falls_back_on=FALLS_BACK_ON, valid=_VALID, **FORWARD,
)
def attention(
    target: Target, q: TensorSpec, k: TensorSpec, v: TensorSpec, mask: TensorSpec | None,
    sinks: TensorSpec | None, seed: TensorSpec | None, cu_queries: TensorSpec | None,
    cu_keys: TensorSpec | None, key_starts: TensorSpec | None, key_lengths: TensorSpec | None,
    causal: bool, window: int | None, scale: float | None, softcap: float | None, dropout: float,
) -> Plan:
    problem = problem_of(
        q, k, v, mask, sinks, seed, cu_queries, cu_keys, key_starts, key_lengths,
        causal, window, scale, softcap, dropout,
    )
    out, lse = laid_out(q, problem.out_shape, TOKEN_MAJOR), laid_out(q, q.shape[:3], dtype=FP32)
    return plan_forward(target, problem, out, lse)


@custom_op(
    _reference_backward, _fake_backward, reads_flags=True,
    aliases=("attention",), falls_back_on=FALLS_BACK_ON, valid=_VALID, **BACKWARD,
)
def attention_backward(
    target: Target, grad: TensorSpec, result: TensorSpec, lse: TensorSpec, wants_mask: bool,
    q: TensorSpec, k: TensorSpec, v: TensorSpec, mask: TensorSpec | None,
    sinks: TensorSpec | None, seed: TensorSpec | None, cu_queries: TensorSpec | None,
    cu_keys: TensorSpec | None, key_starts: TensorSpec | None, key_lengths: TensorSpec | None,
    causal: bool, window: int | None, scale: float | None, softcap: float | None, dropout: float,
) -> Plan:
    problem = problem_of(
        q, k, v, mask, sinks, seed, cu_queries, cu_keys, key_starts, key_lengths,
        causal, window, scale, softcap, dropout,
    )
    gradients = token_major(problem)._replace(
        mask=laid_out(mask, problem.scores_shape) if mask and wants_mask else None,
        sinks=sinks and laid_out(q, q.shape[:3], dtype=FP32),
    )
    return plan_backward(target, problem, (grad, result, lse), gradients, len(gradients))
# fmt: on
