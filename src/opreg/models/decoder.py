"""Decoder layers, whose residual adds go into the norm or the matmul beside them.

A layer still takes and returns the hidden states, as hooks, checkpointing and FSDP expect.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opreg.core.torch_private import children_of, is_exporting
from opreg.models.attention import Attention
from opreg.models.mlp import Mlp
from opreg.models.moe import compiles_only_fused
from opreg.models.norm import Norm, add_and_normalize, normalize, normalize_and_pass
from opreg.models.swap import (
    Swap,
    arguments_of,
    autocast_dtype,
    inlined,
    keywords_in,
    linear_terms,
    parts_of,
    swap_of,
)
from opreg.models.tracing import Call, Reads, Tape
from opreg.models.unseeded import UnseededAttention


class Decoder(Swap):
    does = "residual adds"
    joining = "post_attention_layernorm"  # the norm that takes the first add

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        parameters = self.signature.parameters.values()
        self.defaults = {
            each.name: each.default for each in parameters if each.default is not each.empty
        }
        # The stock layer turns this old name into the new one.
        self.retired = "past_key_values" if "cache" in self.defaults else None

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        if {"input_layernorm", "self_attn", "mlp", cls.joining} <= children_of(module).keys():
            yield ()

    def confirm(self, module: Any, reads: Reads) -> None:
        named = [name for name in arguments_of(module)[1:] if name.isidentifier()]
        others = keywords_in(self.stock.forward, module) if "**" in arguments_of(module) else []
        self.keywords = named + others
        super().confirm(module, reads)

    def calls(self, tape: Tape) -> list[Call]:
        """With all its keywords, with all as `None`, and with each that is optional alone."""
        x, given = tape.input("x"), {name: tape.input(name) for name in self.keywords}
        needed = {
            n: given[n] for n in self.signature.parameters if n in given.keys() - self.defaults
        }
        alone = (needed | {name: given[name]} for name in given)
        return [((x,), each) for each in (given, dict.fromkeys(given), needed, *alone)]

    def references(self) -> list[Callable[..., Any]]:
        def reference(module: Any, x: Any, **kwargs: Any) -> Any:
            normed = module.input_layernorm(x)
            attended = module.self_attn(hidden_states=normed, **self.defaults | kwargs)[0]
            return self.rest(module, x, attended)

        return [reference]

    def rest(self, module: Any, x: Any, attended: Any) -> Any:
        x = x + attended
        return x + module.mlp(module.post_attention_layernorm(x))

    def why_not(self, module: Any) -> str | None:
        if not isinstance(swap_of(type(getattr(module, self.joining))), Norm):
            return f"its {self.joining} is not a fused RMSNorm, which would take the residual add"
        return None

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or self.retired in kwargs:
            return self.stock.forward(module, *args, **kwargs)
        children = parts_of(module)
        # In steps, so that what the attention made is freed before the MLP's peak.
        joined = self.join(children, *self.attend(children, args[0], kwargs))
        return self.feed_forward(children, *joined)

    def compiled(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A layer that the stock model would run eagerly must draw no seed for being compiled."""
        trains = torch.is_grad_enabled() and not is_exporting()
        if trains and compiles_only_fused(getattr(module.mlp, "experts", None)):
            with UnseededAttention():
                return self.stock.forward(module, *args, **kwargs)
        return self.stock.forward(module, *args, **kwargs)

    def attend(self, children: Any, x: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The attention's output, and the residual."""
        attention = children["self_attn"]
        dtype = _read_as(attention, Attention, x)
        normed, residual = normalize_and_pass(children["input_layernorm"], x, dtype)
        return attention(hidden_states=normed, **self.defaults | kwargs)[0], residual

    def join(self, children: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, bool]:
        dtype = _read_as(children["mlp"], Mlp, residual)
        return add_and_normalize(children["post_attention_layernorm"], x, residual, dtype)

    def feed_forward(self, children: Any, normed: Tensor, total: Tensor, unseen: bool) -> Tensor:
        mlp = children["mlp"]
        swap = inlined(mlp, Mlp) if unseen else None
        return total + mlp(normed) if swap is None else swap.apply(mlp, normed, total)


class SandwichDecoder(Decoder):
    """Gemma 2's and 3's, which have a norm after the attention and the MLP as well."""

    joining = "pre_feedforward_layernorm"

    def rest(self, module: Any, x: Any, attended: Any) -> Any:
        x = x + module.post_attention_layernorm(attended)
        return x + module.post_feedforward_layernorm(
            module.mlp(module.pre_feedforward_layernorm(x))
        )

    def join(self, children: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, bool]:
        x = normalize(children["post_attention_layernorm"], x)
        dtype = _read_as(children["mlp"], Mlp, residual)
        return add_and_normalize(children["pre_feedforward_layernorm"], x, residual, dtype)

    def feed_forward(self, children: Any, normed: Tensor, total: Tensor, unseen: bool) -> Tensor:
        return total + normalize(children["post_feedforward_layernorm"], children["mlp"](normed))


def _read_as(module: Any, kind: type[Swap], x: Tensor) -> torch.dtype | None:
    """Autocast's dtype, if only matmuls read the module's input: each would cast it for itself."""
    if x.dtype is not torch.float32 or (dtype := autocast_dtype(x)) is None:
        return None
    swap, children = inlined(module, kind), parts_of(module)
    if swap and swap.inputs and all(linear_terms(children[name]) for name in swap.inputs):
        return dtype
    return None
