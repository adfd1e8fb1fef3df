"""Serve an op's in-place and `out=` overloads by the one that returns new tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opreg.core.torch_private import schema_of
from opreg.runtime.patchable import overloads_of
from opreg.runtime.router import is_inplace


@cache
def functional_of(overload: str) -> str | None:
    """The overload with the same inputs that writes to none, if this one writes its results."""
    schema, name = schema_of(overload), overload.partition(".")[0]
    name = name.removesuffix("_") if is_inplace(overload) else name
    if not (schema.is_mutable and schema.returns and hasattr(torch.ops.aten, name)):
        return None
    for other in overloads_of(name):
        if not schema_of(other).is_mutable and _inputs(other) == _inputs(overload):
            return other
    return None


def write(
    overload: str,
    functional: str,
    compute: Callable[[Sequence[Any], dict[str, Any]], Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    inputs = dict(kwargs)
    outs = [inputs.pop(each.name) for each in schema_of(overload).arguments if each.is_out]
    takes_dtype = any(
        it.name == "dtype" and it.kwarg_only for it in schema_of(functional).arguments
    )
    if outs and takes_dtype and inputs.get("dtype") is None:
        inputs["dtype"] = outs[0].dtype  # which a reduction then computes in
    results = compute(args, inputs)
    targets = outs or [args[0]]
    for target, result in zip(targets, [results] if isinstance(results, Tensor) else results):
        if not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(
                f"result type {result.dtype} can't be cast to the desired output type "
                f"{target.dtype}, in aten::{overload}"
            )
        if target.shape != result.shape:
            if not outs:
                raise RuntimeError(
                    f"output with shape {list(target.shape)} doesn't match the broadcast shape "
                    f"{list(result.shape)}, in aten::{overload}"
                )
            target.resize_(result.shape)
        target.copy_(result)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _inputs(overload: str) -> list[tuple[str, bool]]:
    arguments = schema_of(overload).arguments
    return [(str(each.type), each.kwarg_only) for each in arguments if not each.is_out]
