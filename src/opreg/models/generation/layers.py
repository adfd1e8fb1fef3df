"""One token's step through a decoder layer, in five launches where its parts are known.

Whatever part the kernels do not take runs as in any other forward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.references import matmul_dtype
from opreg.models.activation import activation_name
from opreg.models.attention import Attention, NormedAttention, Tables
from opreg.models.generation.cache import Slots
from opreg.models.generation.layers_experts import through_experts
from opreg.models.generation.layers_linear import added, entered, folded, left
from opreg.models.generation.terms import step_terms
from opreg.models.linear import is_idle, linear_of
from opreg.models.mlp import Mlp
from opreg.models.norm import Norm
from opreg.models.swap import inlined, parts_of, swap_of, weight_of
from opreg.operators.attention.step import attention_step
from opreg.operators.attention.step.reference import Step


def step(
    layer: Any,
    x: Tensor,
    tables: Tables | None,
    slots: Slots | None,
    own_attention: Callable[[Tensor], Tensor] | None = None,
) -> Tensor | None:
    """What a layer that is swapped for a `Decoder` makes of `x`, `[batch, 1, hidden]`.

    `own_attention` stands in for an attention that has no step here, given its normed input.
    Without one such a layer gives `None`, and nothing has been written.
    """
    if type(x) is not Tensor or x.shape[1:-1] != (1,) or torch.is_grad_enabled():
        return None
    children = parts_of(layer)
    before_attention, after_attention, before_mlp, after_mlp = (
        _unless_idle(children.get(name)) for name in swap_of(type(layer)).wiring
    )
    attention = children["self_attn"]
    if settings := _settings(attention, x, tables, slots):
        x = _attend(attention, settings, x, before_attention, after_attention)
    elif own_attention is not None:
        normed = x if before_attention is None else before_attention(x)
        x = added(own_attention(normed), after_attention, x)
    else:
        return None
    return _feed_forward(children["mlp"], x, before_mlp, after_mlp)


def _unless_idle(module: Any) -> Any:
    return None if module is None or is_idle(module) else module


def _attend(module: Any, settings: Step, x: Tensor, before: Any, after: Any) -> Tensor:
    children = parts_of(module)
    inputs = [children[name] for name in swap_of(type(module)).inputs]
    q, k, v = (each.view(len(x), -1, module.head_dim) for each in entered(x, before, inputs))
    out = attention_step(*settings._replace(q=q, k=k, v=v))
    return left(out.view(len(x), 1, -1), children["o_proj"], after, x)


def _settings(module: Any, x: Tensor, tables: Tables | None, slots: Slots | None) -> Step | None:
    """All the arguments of `attention_step` but `q`, `k` and `v`, if it does as the module does."""
    attention = inlined(module, Attention)
    if attention is None or len(attention.inputs) != 3 or tables is None or slots is None:
        return None
    cos, sin = tables
    if not type(cos) is type(sin) is Tensor or cos.shape[1:-1] != (1,):
        return None
    stock, options = attention.function_and_options(module)
    norms = _head_norms(attention, parts_of(module))
    terms = step_terms(stock, module, options, slots.window)
    if terms is None or norms is None:
        return None
    if not slots.keys.dtype is slots.values.dtype is matmul_dtype(x):
        return None
    cache = slots.keys, slots.values, slots.lengths, slots.starts
    settings = Step(None, None, None, *cache, cos[:, 0], sin[:, 0])
    return settings._replace(arrivals=slots.arrivals, **norms, **terms)


def _head_norms(attention: Attention, children: Any) -> dict[str, Any] | None:
    if not isinstance(attention, NormedAttention):
        norms = attention.norms(children)
        return norms and norms._asdict()
    of_q, of_k = children["q_norm"], children["k_norm"]
    norm, weights = inlined(of_q, Norm), {"q_weight": weight_of(of_q), "k_weight": weight_of(of_k)}
    if norm is None or norm is not inlined(of_k, Norm) or norm.eps(of_q) != norm.eps(of_k):
        return None
    if not norm.narrows or any(each is None for each in weights.values()):
        return None
    return weights | {"eps": norm.eps(of_q), "offset": norm.offset}


def _feed_forward(module: Any, x: Tensor, before: Any, after: Any) -> Tensor:
    mlp, children = inlined(module, Mlp), parts_of(module)
    if mlp is not None and (not mlp.dropout or is_idle(children[mlp.dropout])):
        activation = activation_name(getattr(module, mlp.activation)) if mlp.activation else "silu"
        linears = [linear_of(children[name]) for name in mlp.inputs]
        if activation and (product := folded(x, _halves(linears), before, activation=activation)):
            return left(product[0], children[mlp.down], after, x, is_ours=True)
    elif after is None and (out := through_experts(module, x, before)) is not None:
        return out
    return added(module(x if before is None else before(x)), after, x)


def _halves(linears: list[Any]) -> list[Any]:
    """The gate's projection and the other, of which a packed one gives views."""
    if len(linears) == 2 or (both := linears[0]) is None:
        return linears
    cut = {name: getattr(both, name) for name in ("weight", "bias", "up")}
    cut = {name: each.chunk(2) for name, each in cut.items() if each is not None}
    return [both._replace(**dict(zip(cut, half))) for half in zip(*cut.values())]
