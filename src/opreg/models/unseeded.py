"""Attention that the compiler does not take for random.

PyTorch tags its attention ops as random, with or without dropout. On a card, a compiled graph that
recomputes one draws a seed for it from the CPU's generator when it first runs. Without dropout,
the same kernels can go into the graph under names that have no such tag.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from opreg.core.torch_private import Watching, attention_schemas

_LIBRARY: Any = torch.library.Library("opreg_unseeded", "FRAGMENT")


def _untagged(op: Any, schema: str) -> Any:
    name = _LIBRARY.define(schema.lstrip("_"), tags=(torch.Tag.pt2_compliant_tag,))

    def call(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    _LIBRARY.impl(name, call, "CompositeExplicitAutograd")
    alias = getattr(torch.ops.opreg_unseeded, name).default
    torch.library.register_fake(alias, call, lib=_LIBRARY)
    return alias


_UNTAGGED = {op: _untagged(op, schema) for op, schema in attention_schemas().items()}


@torch.compiler.allow_in_graph  # type: ignore[no-untyped-call, untyped-decorator]
def _attend(*args: Any, **kwargs: Any) -> Tensor:
    with Watching(lambda op, args, kwargs: _UNTAGGED.get(op, op)(*args, **kwargs)):
        return scaled_dot_product_attention(*args, **kwargs)


class UnseededAttention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_attention = func is scaled_dot_product_attention and type(args[0]) is Tensor
        if is_attention and kwargs.get("dropout_p") == 0:
            return _attend(*args, **kwargs)
        return func(*args, **kwargs)
