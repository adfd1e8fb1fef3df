"""Watch one step's ops, and stop at any that a graph could not repeat. It has not run by then."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from opreg.core.tensors import tensors_in
from opreg.core.torch_private import Watching, named_arguments, written_by
from opreg.models.stock import Unknown

_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_aten = torch.ops.aten


def rehearse(model: nn.Module, draws: bool, forward: Callable[[], Tensor]) -> None:
    device = next(model.parameters()).device
    # Long RoPE picks its frequencies anew in each pass, and stores them.
    weights = [each for name, each in model.named_buffers() if not name.endswith("inv_freq")]
    weights += tensors_in([each for it in model.modules() for each in vars(it).values()])
    protected = {_memory(each) for each in (*weights, *model.parameters()) if each.numel()}

    def check(op: Any, args: Any, kwargs: Any) -> Any:
        tensors = [*tensors_in([*args, *kwargs.values()])]
        if _reads(op, args, kwargs, tensors):
            raise Unknown(
                f"its forward reads the device ({op}), as dynamic RoPE does past its length"
            )
        if any(_memory(each) in protected for each in tensors_in(written_by(op, args, kwargs))):
            raise Unknown("its forward changes a weight or a buffer")
        if _draws(op, args, kwargs) and (not draws or any(each.dim() > 3 for each in tensors)):
            raise Unknown(f"its forward draws random numbers that depend on the length ({op})")
        results = op(*args, **kwargs)
        made = tensors_in([results] if isinstance(results, Tensor) else results or ())
        places = {each.device for each in (*tensors, *made) if each.dim() or not each.is_cpu}
        is_uploaded = op is _aten.lift_fresh.default and not results.is_cpu
        if is_uploaded or (len(places) > 1 and device in places):
            raise Unknown(f"its forward copies between the host and the device ({op})")
        return results

    with Watching(check):
        forward()


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _reads(op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> bool:
    if op is _aten.index.Tensor:
        return any(each.dtype in (torch.bool, torch.uint8) for each in tensors[1:])
    if op is _aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return not _READS.isdisjoint(op.tags)


def _draws(op: Any, args: Any, kwargs: Any) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in op.tags
    return is_seeded and bool(named_arguments(op, args, kwargs).get("dropout_p", True))
