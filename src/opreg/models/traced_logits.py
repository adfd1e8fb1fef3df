"""Stands for the logits under `torch.compile`, whose graph would compute any real output.

A read in compiled code puts them into the graph. Once out of it, this turns into `Logits`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opreg.core.torch_private import (
    as_plain_tensors,
    assert_in_graph,
    hide_from_dynamo,
    is_compiler_looking,
    is_inside_function,
)
from opreg.models.logits import REMEDY, TOO_LATE, deferred
from opreg.models.projection import Projection


class TracedLogits(Tensor):
    source: Projection
    casts: tuple[torch.dtype, ...]
    computed: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_dynamo_compiling():
            if is_compiler_looking():  # at an input of the graph after a break
                with as_plain_tensors():
                    return func(*args, **kwargs)
        elif args and isinstance(args[0], TracedLogits):
            first = args[0]
            if func == Tensor.dtype.__get__:  # type: ignore[attr-defined]
                return first.casts[-1]
            if func is Tensor.float and first.computed is None:
                return traced(first.source, (*first.casts, torch.float32))
        return func(*_real(args), **{name: _real(each) for name, each in kwargs.items()})


def traced(source: Projection, casts: tuple[torch.dtype, ...]) -> Tensor:
    # It has no values, so code that gets past `__torch_function__` cannot take wrong ones.
    made = torch.empty(0, device=source.hidden.device).as_subclass(TracedLogits)
    made.source, made.casts, made.computed = source, casts, None
    return made


def _real(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)([_real(each) for each in argument])
    if not isinstance(argument, TracedLogits):
        return argument
    if not is_dynamo_compiling():
        return _turned(argument)
    if argument.source.copy is not None:  # the head itself is freed, which a graph cannot know
        return torch.compiler.disable(_turned)(argument)
    return _computed(argument)


def _computed(logits: TracedLogits) -> Tensor:
    if logits.computed is None:
        source = logits.source
        for before, now in zip(source.checksums, source.checksums_now()):
            assert_in_graph((before == now).all(), TOO_LATE)
        with torch.enable_grad():
            logits.computed = _cast(source.logits(), logits.casts)
    return logits.computed


@hide_from_dynamo
def _turned(logits: TracedLogits) -> Tensor:
    """In place, so that an `autograd.Function` which is given the same object finds its graph."""
    if is_inside_function():
        raise RuntimeError(
            "The logits of a compiled training step cannot be read first by an autograd.Function,"
            f" which would lose their gradient. Pass it logits.contiguous(). {REMEDY}"
        )
    with torch.inference_mode(False), torch.enable_grad():
        if logits.computed is None:
            real = _cast(deferred(logits.source), logits.casts)
        else:
            real = logits.computed.view_as(logits.computed)
    logits.__class__ = Tensor  # type: ignore[assignment]
    torch.utils.swap_tensors(logits, real)
    return logits


def _cast(x: Tensor, casts: tuple[torch.dtype, ...]) -> Tensor:
    for dtype in casts:
        x = x.to(dtype)
    return x
