"""The gated experts of an MoE layer, as one function."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opreg.blocks.activations import APPROXIMATIONS
from opreg.blocks.references import FLOATS, INDICES, matmul_dtype, need_one_device, need_tensor
from opreg.core.torch_private import is_transforming
from opreg.fused import expert_steps as steps
from opreg.fused.grouped import gated
from opreg.operators.moe import thin
from opreg.runtime import invariance
from opreg.runtime.direct.dispatch import is_plain, needs_grad
from opreg.runtime.direct.library import OUTSIDE_GRAPHS, define, register
from opreg.runtime.direct.shards import numbered, on_shards
from opreg.runtime.direct.subclasses import has_dtensor, has_subclass


def moe_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    """The weighted sum of what each token's experts make of it, in the shape and dtype of `x`.

    Args:
        x: `[tokens, hidden]`.
        topk_ids: `[tokens, top_k]`. A slot whose id is outside the experts is skipped.
        topk_weights: `[tokens, top_k]`, of any floating-point dtype.
        gate_up: `[experts, 2 * intermediate, hidden]`, the gate's rows first.
        down: `[experts, hidden, intermediate]`.
        activation: `"silu"`, `"gelu"` or `"gelu_tanh"`.
    """
    tensors = (x, topk_ids, topk_weights, gate_up, down)
    if has_subclass(tensors):
        return _on_subclasses(*tensors, activation)
    try:
        trains = needs_grad(tensors)
        is_few = not trains and not invariance.is_on and thin.is_few(topk_ids.shape, down.shape)
    except (AttributeError, ValueError):
        trains = is_few = False  # the check names the bad argument
    if is_few:
        return decode(*tensors, activation)
    _check(*tensors, activation)
    dtype = matmul_dtype(down)
    cast = (x.to(dtype), topk_ids, topk_weights, gate_up.to(dtype), down.to(dtype))
    if not trains:
        result = steps.forward(*cast, activation, keeps=False)[0]
    elif is_transforming():
        result = steps.any_experts(*cast, gated(activation))
    elif is_plain(cast, None):
        widens = dtype is not down.dtype and down.dtype is torch.float32
        result = _Eager.apply(*cast, activation, *((gate_up, down) if widens else ()))[0]
    else:
        result = _experts(*cast, activation)[0]
    return result.to(x.dtype)


def _on_subclasses(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> Tensor:
    args = (x, ids, weights, gate_up, down, activation)
    _check(*args)
    if not has_dtensor(args):
        return steps.every_expert(*args)
    numbers = numbered(args, down.shape[0])
    signature = "t_ t_ t_ e__ e__ e -> t_"
    own = partial(_own_experts, activation)
    return on_shards("moe_experts", own, lambda x, *_: x, signature, (*args[:5], numbers))


def _own_experts(
    activation: str,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    numbers: Tensor,
) -> Tensor:
    """What the experts that have these `numbers` add. Slots for the others are unrouted here."""
    if numbers.shape[0] == 0:  # this rank's backward must still reach each of its shards
        gate_up, down = (pad(each, (0, 0, 0, 0, 0, 1)) for each in (gate_up, down))
        ids = torch.full_like(ids, -1)
    else:
        ids = ids - numbers[0]
    return moe_experts(x, ids, weights, gate_up, down, activation=activation)


def _check(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> None:
    op = "moe_experts"
    need_tensor(op, "x", x, ("tokens", "hidden"), FLOATS)
    need_tensor(op, "topk_ids", ids, ("tokens", "top_k"), INDICES)
    need_tensor(op, "topk_weights", weights, ("tokens", "top_k"), FLOATS)
    need_tensor(op, "gate_up", gate_up, ("experts", "2 * intermediate", "hidden"), FLOATS)
    need_tensor(op, "down", down, ("experts", "hidden", "intermediate"), (gate_up.dtype,))
    need_one_device(op, x=x, topk_ids=ids, topk_weights=weights, gate_up=gate_up, down=down)
    (tokens, hidden), (experts, _, inner) = x.shape, down.shape
    for name, tensor, shape in (
        ("topk_ids", ids, (tokens, ids.shape[1])),
        ("topk_weights", weights, ids.shape),
        ("down", down, (experts or 1, hidden, inner)),
        ("gate_up", gate_up, (experts, 2 * inner, hidden)),
    ):
        if tensor.shape != shape:
            raise ValueError(
                f"{op}: {name} must have shape {list(shape)}, not {list(tensor.shape)}"
            )
    if activation not in APPROXIMATIONS:
        known = ", ".join(map(repr, APPROXIMATIONS))
        raise ValueError(f"{op}: activation must be one of {known}, not {activation!r}")


def _decode_fake(x: Tensor, *others: Any) -> Tensor:
    _check(x, *others)
    return x.new_empty(x.shape)


def _decode_by_steps(x: Tensor, *others: Any) -> Tensor:
    """In the weights' dtype even under autocast: casting them would cost more than the product."""
    _check(x, *others)
    ids, weights, gate_up, down, activation = others
    cast = (x.to(down.dtype), ids, weights, gate_up, down)
    return steps.forward(*cast, activation, keeps=False)[0].to(x.dtype)


def _fake(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> tuple[Tensor, ...]:
    _check(x, ids, weights, gate_up, down, activation)
    maps = (ids.shape, (ids.numel(),), down.shape[:1])
    projected = x.new_empty(ids.numel(), gate_up.shape[1])
    return x.new_empty(x.shape), projected, *(ids.new_empty(s, dtype=torch.int32) for s in maps)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.activation = inputs
    ctx.save_for_backward(*tensors, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    saved, needed = ctx.saved_tensors, ctx.needs_input_grad[:6]
    if grad is None:
        return (None,) * len(needed)
    if not torch.is_grad_enabled():
        return *steps.backward(grad, saved, ctx.activation, needed), None
    # Views, or the gradient of `x` would include what reaches it through the router.
    x, ids, weights, gate_up, down = inputs = [each.view_as(each) for each in saved[:5]]
    result = steps.any_experts(x, ids, weights, gate_up, down, gated(ctx.activation))
    wanted = [each for each, is_needed in zip(inputs, needed) if is_needed]
    found = iter(torch.autograd.grad(result, wanted, grad, create_graph=True))
    return tuple(next(found) if is_needed else None for is_needed in needed)


class _Eager(torch.autograd.Function):
    """Takes less host time than the registered op.

    Any further arguments are the fp32 matrices behind autocast's. Their gradients come straight
    from the matmuls, with no pass to widen them.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = steps.forward(*inputs[:6])
        _save(ctx, inputs[:6], output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        if not needed[6:] or grad is None or torch.is_grad_enabled():
            return *_gradient(ctx, grad), *[None] * len(needed[6:])
        grads = steps.backward(grad, ctx.saved_tensors, ctx.activation, needed, widens=True)
        return *grads[:3], None, None, None, *grads[3:]


_ARGUMENTS = (
    "(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor gate_up, Tensor down, str activation)"
)
decode = define(f"moe_decode{_ARGUMENTS} -> Tensor", _decode_by_steps, _decode_fake)

# It has no kernel of its own, as its steps are registry ops.
_SCHEMA = f"moe_experts{_ARGUMENTS} -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
_experts = register(
    _SCHEMA, steps.forward, _fake, _save, _gradient, OUTSIDE_GRAPHS, plain=steps.forward
)
