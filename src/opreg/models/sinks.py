"""Attention with sinks, which `sdpa` cannot express, so that transformers holds all its scores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg import fused
from opreg.core.torch_private import is_bare
from opreg.models.formula import Example, Formula, Random
from opreg.models.recompute import as_in_forward
from opreg.models.swap import PLAIN
from opreg.models.tracing import Call, Tape

EAGER = "eager_attention_forward"  # what a model's file calls the interface's default


def _repeated(x: Any, groups: int) -> Any:
    if groups == 1:
        return x
    batch, heads, seq, dim = x.shape
    x = x[:, :, None, :, :].expand(batch, heads, groups, seq, dim)
    return x.reshape(batch, heads * groups, seq, dim)


def _reference(
    module: Any, q: Any, k: Any, v: Any, mask: Any, scaling: Any, dropout: Any = 0.0, **_: Any
) -> Any:
    k, v = (_repeated(each, module.num_key_value_groups) for each in (k, v))
    scores = q @ k.transpose(2, 3) * scaling
    sinks = module.sinks.reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[2], -1)
    scores = torch.cat((scores if mask is None else scores + mask, sinks), -1)
    scores = scores - scores.max(dim=-1, keepdim=True).values
    weights = functional.softmax(scores, -1, dtype=scores.dtype)[..., :-1]
    weights = functional.dropout(weights, dropout, module.training).to(v.dtype)
    return (weights @ v).transpose(1, 2), weights


class Sinks(Formula):
    """A function of transformers' attention interface."""

    def references(self) -> list[Callable[..., Any]]:
        return [_reference]

    def calls(self, tape: Tape) -> list[Call]:
        heads = [tape.input(name, rank=4) for name in "qkv"]
        names = "scaling", "dropout", "sliding_window", "s_aux", "softcap", "position_bias"
        options = {name: tape.input(name) for name in names}
        return [((*heads, mask), options) for mask in (tape.input("mask"), None)]

    def example(self, module: Any, values: Random, weights: Random) -> Example:
        parts = {"sinks": weights(4), "num_key_value_groups": 2, "training": False}
        heads = [values(2, count, 3, 8) for count in (4, 2, 2)]
        return parts, (*heads, values(2, 1, 3, 3), 0.5)


@as_in_forward
def _hides_weights(module: Any) -> bool:
    """transformers collects the attention's weights with hooks."""
    return is_bare(module) and type(module.sinks) in PLAIN


def attend(stock: Any, module: Any, *args: Any, **options: Any) -> Any:
    """Like `sdpa`, this returns no weights."""
    if (
        len(args) != 4
        or options.get("dropout")
        or options.get("output_attentions")
        or not _hides_weights(module)
        or any(each is not None and type(each) is not Tensor for each in args)
        or (args[3] is not None and not args[3].is_floating_point())
    ):
        return stock(module, *args, **options)
    out = fused.attention(*args, scale=options["scaling"], sinks=module.sinks)
    return out.transpose(1, 2).contiguous(), None
