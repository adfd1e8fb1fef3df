"""`opreg.moe_sum`, and the custom ops `opreg::moe_sum` and `opreg::moe_sum_into` beneath it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from opreg.blocks.references import FLOATS, INDICES, need_one_device, need_tensor, rows_or_zeros
from opreg.core.torch_private import is_transforming
from opreg.runtime.direct.dispatch import is_plain, is_read_only, needs_grad, run, run_if_bare
from opreg.runtime.direct.library import register
from opreg.runtime.direct.shards import on_shards
from opreg.runtime.direct.subclasses import has_dtensor, has_subclass


def moe_sum(
    input: Tensor,
    output: Tensor | None = None,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
) -> Tensor:
    """Sum `input[tokens, top_k, hidden]` over `top_k`, into `output[tokens, hidden]` if given.

    The sum is taken in fp32 (fp64 for an fp64 input) and rounded once. Returns the output.

    With `topk_ids[tokens, top_k]`, a slot whose id is negative is skipped, whatever it holds. With
    `expert_map[experts]` too, so is one whose id maps to a negative number or is past the map.
    """
    is_bare = output is None and topk_ids is None and expert_map is None
    if is_bare and not is_compiling():
        if (result := run_if_bare("moe_sum", _reference, (input,))) is not NotImplemented:
            return result
    routing = [each for each in (topk_ids, expert_map) if each is not None]
    if is_plain((input, *routing), output) and not needs_grad((input,)):
        return _forward(input, topk_ids, expert_map, output)
    _check(input, output, topk_ids, expert_map)
    is_subclass = has_subclass((input, output, *routing))
    if is_subclass and has_dtensor((input, output, *routing)):
        args = (input, topk_ids, expert_map)
        if not has_dtensor(args):
            raise TypeError("moe_sum: the tensors must be all DTensors, or none")
        total = on_shards("moe_sum", _returned, _fake, "t_h t_ _ -> th", args)
        return total if output is None else output.copy_(total)
    if is_subclass or is_transforming() or (output is not None and is_read_only(output)):
        return _reference(input, topk_ids=topk_ids, expert_map=expert_map, out=output)
    if output is None:
        return torch.ops.opreg.moe_sum(input, topk_ids, expert_map)
    if not needs_grad((input, output)):
        torch.ops.opreg.moe_sum_into(input, output, topk_ids, expert_map)
        return output
    # Copying lets autograd track the write, whatever `output` is a view of.
    return output.copy_(torch.ops.opreg.moe_sum(input, topk_ids, expert_map))


def _returned(input: Tensor, *routing: Tensor | None) -> Tensor:
    return moe_sum(input, None, *routing)


def _check(
    input: Tensor,
    output: Tensor | None,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
) -> None:
    if not isinstance(input, Tensor):
        raise TypeError(f"moe_sum: input must be a tensor, not {type(input).__name__}")
    if input.dim() != 3:
        raise ValueError(
            f"moe_sum: input must have shape [tokens, top_k, hidden], not {list(input.shape)}"
        )
    if input.dtype not in FLOATS:
        raise TypeError(f"moe_sum: input must be fp16, bf16, fp32 or fp64, not {input.dtype}")
    _check_routing(input, topk_ids, expert_map)
    if output is None:
        return
    if not isinstance(output, Tensor):
        raise TypeError(f"moe_sum: output must be a tensor, not {type(output).__name__}")
    shape = (input.shape[0], input.shape[2])
    if output.shape != shape:
        raise ValueError(f"moe_sum: output must have shape {list(shape)}, not {list(output.shape)}")
    if output.dtype != input.dtype:
        raise TypeError(f"moe_sum: output must have dtype {input.dtype}, not {output.dtype}")
    if output.device != input.device:
        raise ValueError(f"moe_sum: output must be on device {input.device}, not {output.device}")
    if any(size > 1 and stride == 0 for size, stride in zip(shape, output.stride(), strict=True)):
        raise ValueError("moe_sum: output is an expanded view, whose elements share memory")


def _check_routing(input: Tensor, topk_ids: Tensor | None, expert_map: Tensor | None) -> None:
    if expert_map is not None:
        if topk_ids is None:
            raise ValueError("moe_sum: expert_map needs topk_ids")
        need_tensor("moe_sum", "expert_map", expert_map, ("experts",), INDICES)
    if topk_ids is not None:
        need_tensor("moe_sum", "topk_ids", topk_ids, ("tokens", "top_k"), INDICES)
        need_one_device("moe_sum", input=input, topk_ids=topk_ids, expert_map=expert_map)
        if topk_ids.shape != input.shape[:2]:
            expected, found = list(input.shape[:2]), list(topk_ids.shape)
            raise ValueError(f"moe_sum: topk_ids must have shape {expected}, not {found}")


def _only_routed(slots: Tensor, topk_ids: Tensor | None, expert_map: Tensor | None) -> Tensor:
    if topk_ids is None:
        return slots
    routed = topk_ids >= 0
    if expert_map is not None:
        routed = rows_or_zeros((expert_map >= 0).unsqueeze(1), topk_ids).squeeze(2)
    return torch.where(routed.unsqueeze(2), slots, 0)


def _reference(
    input: Tensor,
    *,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    _check(input, out, topk_ids, expert_map)
    precise = torch.promote_types(input.dtype, torch.float32)
    total = _only_routed(input, topk_ids, expert_map).sum(1, dtype=precise)
    return total.to(input.dtype).contiguous() if out is None else out.copy_(total)


def _forward(
    input: Tensor,
    topk_ids: Tensor | None = None,
    expert_map: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor:
    keywords = {}
    if topk_ids is not None:
        keywords["topk_ids"] = topk_ids.contiguous()
    if expert_map is not None:
        keywords["expert_map"] = expert_map.contiguous()
    if output is not None:
        keywords["out"] = output
    return run("moe_sum", _reference, input, input, **keywords)


def _forward_into(
    input: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
) -> None:
    _forward(input, topk_ids, expert_map, output)


def _plain(
    input: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
) -> Tensor:
    return _reference(input, topk_ids=topk_ids, expert_map=expert_map)


def _plain_into(
    input: Tensor, output: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
) -> None:
    _reference(input, topk_ids=topk_ids, expert_map=expert_map, out=output)


def _fake(
    input: Tensor, topk_ids: Tensor | None = None, expert_map: Tensor | None = None
) -> Tensor:
    _check(input, None, topk_ids, expert_map)
    return input.new_empty((input.shape[0], input.shape[2]))


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.top_k = inputs[0].shape[1]
    ctx.save_for_backward(*inputs[1:])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    each_slot = grad.unsqueeze(1).expand(-1, ctx.top_k, -1)
    return _only_routed(each_slot, *ctx.saved_tensors), None, None


_ROUTING = "Tensor? topk_ids=None, Tensor? expert_map=None"
register(
    f"moe_sum(Tensor input, {_ROUTING}) -> Tensor",
    _forward,
    _fake,
    _setup_context,
    _backward,
    plain=_plain,
)
register(
    f"moe_sum_into(Tensor input, Tensor(a!) output, {_ROUTING}) -> ()",
    _forward_into,
    _check,
    plain=_plain_into,
)
