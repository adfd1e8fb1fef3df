"""`opreg.moe_sum`, and the custom ops `opreg::moe_sum` and `opreg::moe_sum_into` beneath it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.core.torch_private import is_transforming
from opreg.direct.dispatch import is_plain, is_read_only, needs_grad, run

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def moe_sum(input: Tensor, output: Tensor | None = None) -> Tensor:
    """Sum `input[tokens, top_k, hidden]` over `top_k`, into `output[tokens, hidden]` if given.

    The sum is taken in fp32 (fp64 for an fp64 input) and rounded once. Returns the output.
    """
    if is_plain((input,), output) and not needs_grad((input,)):
        return _forward(input, output)
    _check(input, output)
    if is_transforming() or (output is not None and is_read_only(output)):
        return _reference(input, out=output)
    if output is None:
        return torch.ops.opreg.moe_sum(input)
    if not needs_grad((input, output)):
        torch.ops.opreg.moe_sum_into(input, output)
        return output
    # Copying lets autograd track the write, whatever `output` is a view of.
    return output.copy_(torch.ops.opreg.moe_sum(input))


def _check(input: Tensor, output: Tensor | None) -> None:
    if not isinstance(input, Tensor):
        raise TypeError(f"moe_sum: input must be a tensor, not {type(input).__name__}")
    if input.dim() != 3:
        raise ValueError(
            f"moe_sum: input must have shape [tokens, top_k, hidden], not {list(input.shape)}"
        )
    if input.dtype not in _DTYPES:
        raise TypeError(f"moe_sum: input must be fp16, bf16, fp32 or fp64, not {input.dtype}")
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


def _reference(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    _check(input, out)
    total = input.sum(1, dtype=torch.promote_types(input.dtype, torch.float32))
    return total.to(input.dtype).contiguous() if out is None else out.copy_(total)


def _forward(input: Tensor, output: Tensor | None = None) -> Tensor:
    if output is None:
        return run("moe_sum", _reference, input, input)
    return run("moe_sum", _reference, input, input, out=output)


def _forward_into(input: Tensor, output: Tensor) -> None:
    if needs_grad((input, output)):
        raise RuntimeError("opreg::moe_sum_into has no gradient; call opreg.moe_sum instead")
    _forward(input, output)


def _fake(input: Tensor) -> Tensor:
    _check(input, None)
    return input.new_empty((input.shape[0], input.shape[2]))


def _setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.top_k = inputs[0].shape[1]


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    return grad.unsqueeze(1).expand(-1, ctx.top_k, -1)


# `torch.library.custom_op` would add 20 µs to each call.
_library: Any = torch.library.Library("opreg", "FRAGMENT")
_tags = (torch.Tag.pt2_compliant_tag,)
_library.define("moe_sum(Tensor input) -> Tensor", tags=_tags)
_library.define("moe_sum_into(Tensor input, Tensor(a!) output) -> ()", tags=_tags)
_library.impl("moe_sum", _forward, "CompositeExplicitAutograd")
_library.impl("moe_sum_into", _forward_into, "CompositeExplicitAutograd")
torch.library.register_fake("opreg::moe_sum", _fake, lib=_library)
torch.library.register_fake("opreg::moe_sum_into", _check, lib=_library)
torch.library.register_autograd(
    "opreg::moe_sum", _backward, setup_context=_setup_context, lib=_library
)
