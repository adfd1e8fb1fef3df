"""Decoder layers, which run as one chain of steps up to the attention, and one after it.

A layer still takes and returns the hidden states, as hooks, checkpointing and FSDP expect.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.torch_private import children_of, is_exporting
from opreg.models.attention import Attention
from opreg.models.linear import is_idle
from opreg.models.mlp import Mlp
from opreg.models.moe import compiles_only_fused
from opreg.models.norm import Norm, add, add_and_fork, add_and_normalize, normalize
from opreg.models.steps.chain import Chain
from opreg.models.swap import Swap, arguments_of, inlined, keywords_in, parts_of, swap_of
from opreg.models.tracing import Call, Reads, Tape
from opreg.models.unseeded import UnseededAttention


class Wiring(NamedTuple):
    """The names of the children, if any, between each residual add and the layer that it spans."""

    before_attention: str
    after_attention: str
    before_mlp: str
    after_mlp: str


class Decoder(Swap):
    does = "residual adds"
    wiring = Wiring("input_layernorm", "", "post_attention_layernorm", "")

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
        if {"self_attn", "mlp", *filter(None, cls.wiring)} <= children_of(module).keys():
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
            def through(name: str, x: Any) -> Any:
                return getattr(module, name)(x) if name else x

            normed = through(self.wiring.before_attention, x)
            attended = module.self_attn(hidden_states=normed, **self.defaults | kwargs)[0]
            x = x + through(self.wiring.after_attention, attended)
            fed = module.mlp(through(self.wiring.before_mlp, x))
            return x + through(self.wiring.after_mlp, fed)

        return [reference]

    def why_not(self, module: Any) -> str | None:
        norms = [getattr(module, name) for name in self.wiring if name]
        if not any(isinstance(swap_of(type(each)), Norm) for each in norms):
            return "its norms are not fused RMSNorms, which would take the residual adds"
        return None

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or self.retired in kwargs:
            return self.stock.forward(module, *args, **kwargs)
        cache = kwargs.get("cache" if self.retired else "past_key_values")
        fused_step = getattr(cache, "fused_step", None)  # in a captured step of `generate`
        if fused_step and (result := fused_step(module, *args, self.defaults | kwargs)) is not None:
            return result
        children, wiring = parts_of(module), self.wiring
        if wiring.before_attention:
            normalize(chain := Chain(*args), children[wiring.before_attention], forks=True)
        else:
            chain = Chain(*args, *args)
        _attend(chain, children["self_attn"], self.defaults | kwargs)
        _finish(chain, children.get(wiring.after_attention))
        if wiring.before_mlp:
            add_and_normalize(chain, children[wiring.before_mlp])
        else:
            add_and_fork(chain)
        _feed_forward(chain, children["mlp"])
        _finish(chain, children.get(wiring.after_mlp))
        add(chain)
        return chain.run()[0]

    def compiled(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A layer that the stock model would run eagerly must draw no seed for being compiled."""
        trains = torch.is_grad_enabled() and not is_exporting()
        if trains and compiles_only_fused(getattr(module.mlp, "experts", None)):
            with UnseededAttention():
                return self.stock.forward(module, *args, **kwargs)
        return self.stock.forward(module, *args, **kwargs)


class SandwichDecoder(Decoder):
    """Gemma 2's and 3's, which have a norm after the attention and the MLP as well."""

    wiring = Wiring(
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    )


class GlmDecoder(Decoder):
    wiring = Decoder.wiring._replace(
        after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"
    )


class PhiDecoder(Decoder):
    wiring = Decoder.wiring._replace(
        after_attention="resid_attn_dropout", after_mlp="resid_mlp_dropout"
    )


class OlmoDecoder(Decoder):
    wiring = SandwichDecoder.wiring._replace(before_attention="", before_mlp="")


def _attend(chain: Chain, module: Any, kwargs: dict[str, Any]) -> None:
    if (attention := inlined(module, Attention)) is not None:
        attention.extend(chain, module, **kwargs)
    else:
        chain.call(lambda x: module(hidden_states=x, **kwargs)[0])


def _feed_forward(chain: Chain, module: Any) -> None:
    if (mlp := inlined(module, Mlp)) is not None:
        mlp.extend(chain, module)
    else:
        chain.call(module)


def _finish(chain: Chain, module: Any) -> None:
    if module is not None and not is_idle(module):
        normalize(chain, module)
