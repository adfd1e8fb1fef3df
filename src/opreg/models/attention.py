"""Attention layers, whose rotary embedding is fused."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from opreg import fused
from opreg.models.attending import Spans, attend, terms_of
from opreg.models.interfaced import Interfaced
from opreg.models.linear import odd_projections
from opreg.models.norm import Norm
from opreg.models.rotary import rotation_of, why_not_local
from opreg.models.steps.chain import Chain
from opreg.models.steps.layers import Attend, Rotate
from opreg.models.steps.projections import project
from opreg.models.stock import Unknown, file_of, names_in, rebound, watch, without_plumbing
from opreg.models.swap import Swap, arguments_of, inlined, keywords_in, parts_of, weight_of
from opreg.models.tracing import Call, Reads, Tape

Tables = tuple[Tensor, Tensor]

_ROTATE, _INTERLEAVE = "apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave"
_ATTEND = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"
_NUMBERS = "scale", "softcap"


class Norms(NamedTuple):
    q_weight: Tensor | None
    k_weight: Tensor | None
    eps: float


class Attention(Interfaced):
    does = "rotary embedding"
    rotations: ClassVar[tuple[str, ...]] = (_ROTATE,)  # the functions of its file that it replaces
    inputs: ClassVar[tuple[str, ...]] = ("q_proj", "k_proj", "v_proj")  # all that read its input

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        # transformers 5.24 renamed the argument, and began to hand the cache the other keywords.
        self.renamed = "cache" in self.signature.parameters

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        first, rest = arguments_of(module)[:3], arguments_of(module)[3:]
        if (
            first == ("hidden_states", "position_embeddings", "attention_mask")
            and rest in (("cache", "**"), ("past_key_values", "**"))
            and {*cls.rotations, *_ATTEND} <= {*names_in(type(module).forward)}
            and all(hasattr(file_of(type(module).forward), name) for name in cls.rotations)
        ):
            yield ()

    def confirm(self, module: Any, reads: Reads) -> None:
        # The attention function is looked up for each call, so a patch to it needs no watching.
        attends = [each[:2] for each in watch(self.file, _ATTEND[1])]
        self.watched = [each for each in self.watched if each[:2] not in attends]
        for name in self.rotations:
            found = rotation_of(self.file, name)
            is_plain = found and found.is_plain and not found.has_short_tables
            if not found or not is_plain or found.is_interleaved != (name == _INTERLEAVE):
                raise Unknown("its rotary embedding is of a kind that has no kernel")
        self.keywords = keywords_in(self.stock.forward, module)
        Swap.confirm(self, module, reads)
        self.with_interface({})

    def traceable(self, function: Any, tape: Tape) -> Any:
        names = {name: tape.input(name) for name in (*self.rotations, *_ATTEND)}
        if function is without_plumbing(self.stock.forward):
            return rebound(function, names)
        return partial(function, names)

    def symbols(self, tape: Tape) -> dict[str, Any]:
        names = "layer_idx", "expand_kv", "attention_dropout", "config._attn_implementation"
        return {name: tape.input(name) for name in names}

    def calls(self, tape: Tape) -> list[Call]:
        x, tables = tape.input("x", rank=3), (tape.input("cos"), tape.input("sin"))
        keywords = {name: tape.input(name) for name in self.keywords}
        return [
            ((x, tables, mask, cache), keywords if mask is not None else {})
            for mask in (tape.input("mask"), None)
            for cache in (tape.input("cache"), None)
        ]

    def references(self) -> list[Callable[..., Any]]:
        def reference(
            names: Any, module: Any, x: Any, tables: Any, mask: Any, cache: Any, **kwargs: Any
        ) -> Any:
            remember = partial(self.remember, module, cache, kwargs=kwargs)
            q, k, v = self.plain_states(names, module, x, tables, remember)
            interface, eager = (names[name] for name in _ATTEND)
            stock = interface.get_interface(module.config._attn_implementation, eager)
            dropout = module.attention_dropout if module.training else 0.0
            options = dict(dropout=dropout, scaling=module.scaling, **self.options(module))
            out, weights = stock(module, q, k, v, mask, **options, **kwargs)
            return module.o_proj(out.reshape(*x.shape[:2], -1)), weights

        return [reference]

    def plain_states(self, names: Any, module: Any, x: Any, tables: Any, remember: Any) -> Any:
        """What `states` computes."""
        heads = *x.shape[:2], -1, module.head_dim
        q, k, v = (getattr(module, name)(x).view(heads) for name in self.inputs)
        q, k = names[_ROTATE](*self.plain_heads(module, q, k), *tables)
        return q, *remember(k, v.transpose(1, 2))

    def plain_heads(self, module: Any, q: Any, k: Any) -> Any:
        """What is rotated."""
        return q.transpose(1, 2), k.transpose(1, 2)

    def why_not(self, module: Any) -> str | None:
        return why_not_local(module)

    def leaves(self, module: Any) -> dict[str, str]:
        return odd_projections(module)

    def options(self, module: Any) -> dict[str, Any]:
        """What the family passes to the attention function, beyond what Llama does."""
        return {}

    def forward(
        self, module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        weights = self.extend(chain := Chain(hidden_states), module, *args, **kwargs)
        return chain.run()[0], weights

    def extend(
        self,
        chain: Chain,
        module: Any,
        /,
        position_embeddings: Tables | None = None,
        attention_mask: Any = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Tensor | None:
        """Replace the top value by the layer's output. Returns any weights of the attention."""
        cache = kwargs.pop("cache", past_key_values) if self.renamed else past_key_values
        tables = position_embeddings
        if not chain.is_plain or tables is None or not _fits(tables[0], chain.tokens):
            given = *chain.pop(1), tables, attention_mask, cache
            out, weights = self.interfaced(module, *given, **kwargs)
            chain.push(out)
            return weights
        children, tokens = parts_of(module), chain.tokens
        self.states(chain, module, children, tables, cache, kwargs)
        (stock, options), weights = self.function_and_options(module), None
        if not _queue_attention(chain, stock, module, attention_mask, options | kwargs):
            q, k, v = chain.pop(3)
            out, weights = attend(stock, module, q, k, v, attention_mask, **options, **kwargs)
            chain.push(out.reshape(*tokens, -1).contiguous())
        project(chain, [children["o_proj"]])
        return weights

    def function_and_options(self, module: Any) -> tuple[Any, dict[str, Any]]:
        """The attention function that the module has chosen, and what it tells that."""
        chosen, eager = module.config._attn_implementation, self.file.eager_attention_forward
        stock = self.file.ALL_ATTENTION_FUNCTIONS.get_interface(chosen, eager)
        dropout = module.attention_dropout if module.training else 0.0
        return stock, dict(dropout=dropout, scaling=module.scaling, **self.options(module))

    def states(
        self, chain: Chain, module: Any, children: Any, tables: Tables, cache: Any, kwargs: Any
    ) -> None:
        """Replace the top value by the queries, and all the keys and values, as heads."""
        tokens, (cos, sin) = chain.tokens, tables
        project(chain, [children[name] for name in self.inputs])
        is_fixed = type(cos) is type(sin) is Tensor and not (cos.requires_grad or sin.requires_grad)
        if chain.is_plain and is_fixed and (norms := self.norms(children)):
            chain.add(Rotate(tokens, module.head_dim, norms.eps), cos, sin, *norms[:2])
            if cache is None:
                return
            q, k, v = chain.pop(3)
        else:
            q, k, v = (each.view(*tokens, -1, module.head_dim) for each in chain.pop(3))
            q, k = self.plain_heads(module, q, k)
            (q, k), v = self.rotate(q, k, cos, sin), v.transpose(1, 2)
        chain.push(q, *self.remember(module, cache, k, v, kwargs))

    def norms(self, children: Any) -> Norms | None:
        """What the rotary kernel is to do of `plain_heads`, or `None` if it cannot do all."""
        return Norms(None, None, 0.0)

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if type(q) is type(k) is type(cos) is Tensor:
            return fused.rotary(q, k, cos, sin)
        return self.file.apply_rotary_pos_emb(q, k, cos, sin)

    def remember(
        self, module: Any, cache: Any, k: Tensor, v: Tensor, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        if cache is None:
            return k, v
        if self.renamed:
            return cache.update(k, v, module.layer_idx, kwargs=kwargs)
        return cache.update(k, v, module.layer_idx)


def _queue_attention(chain: Chain, stock: Any, module: Any, spans: Any, options: Any) -> bool:
    """Whether it could be a step, which takes heads straight from the projections' step."""
    if type(spans) is not Spans or len(chain.steps) < 2:
        return False
    terms, starts = terms_of(stock, module, options), spans.cu_seqlens
    if "sinks" in terms or (starts is not None and chain.tokens[0] > 1):
        return False
    numbers = [None if terms.get(name) is None else float(terms[name]) for name in _NUMBERS]
    step = Attend(bool(spans.causal), spans.window, *numbers, 0.0)
    chain.add(step, spans.mask, None, None, starts, starts, spans.key_starts, spans.key_lengths)
    return True


def _fits(cos: Tensor, tokens: tuple[int, ...]) -> bool:
    return cos.dim() == 3 and tokens[1:] == cos.shape[1:2]


class WindowedAttention(Attention):
    def options(self, module: Any) -> dict[str, Any]:
        return {"sliding_window": getattr(module.config, "sliding_window", None)}


class LayerWindowedAttention(Attention):
    def options(self, module: Any) -> dict[str, Any]:
        return {"sliding_window": module.sliding_window}


class CappedAttention(Attention):
    def options(self, module: Any) -> dict[str, Any]:
        return {"sliding_window": module.sliding_window, "softcap": module.attn_logit_softcapping}


class NormedAttention(LayerWindowedAttention):
    """Gemma 3's, whose norms see each head's tokens together."""

    def plain_heads(self, module: Any, q: Any, k: Any) -> Any:
        return module.q_norm(q.transpose(1, 2)), module.k_norm(k.transpose(1, 2))

    def norms(self, children: Any) -> Norms | None:
        return None


class TokenNormedAttention(Attention):
    """Qwen3's, whose norms see each token's heads together."""

    does = "rotary embedding, with any RMSNorm of q and k"

    def plain_heads(self, module: Any, q: Any, k: Any) -> Any:
        return module.q_norm(q).transpose(1, 2), module.k_norm(k).transpose(1, 2)

    def norms(self, children: Any) -> Norms | None:
        of_q, of_k = children["q_norm"], children["k_norm"]
        norm, q_weight, k_weight = inlined(of_q, Norm), weight_of(of_q), weight_of(of_k)
        if (
            norm is not None
            and not norm.offset
            and norm is inlined(of_k, Norm)
            and (eps := norm.eps(of_q)) == norm.eps(of_k)
            and q_weight is not None
            and k_weight is not None
        ):
            return Norms(q_weight, k_weight, eps)
        return None


class WindowedTokenNormedAttention(TokenNormedAttention, LayerWindowedAttention):
    pass


class LatentAttention(Attention):
    """DeepSeek-V3's. Only the end of each head is rotated, and the cache holds the latent."""

    rotations = _ROTATE, _INTERLEAVE
    inputs = ()

    def plain_states(self, names: Any, module: Any, x: Any, tables: Any, remember: Any) -> Any:
        (batch, seq, _), rank, rot = x.shape, module.kv_lora_rank, module.qk_rope_head_dim
        if module.q_lora_rank is None:
            q = module.q_proj(x)
        else:
            q = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(x)))
        q = q.view(batch, seq, -1, module.qk_head_dim).transpose(1, 2)
        q_still, q_turning = torch.split(q, [module.qk_nope_head_dim, rot], dim=-1)
        latent, k = torch.split(module.kv_a_proj_with_mqa(x), [rank, rot], dim=-1)
        latent = module.kv_a_layernorm(latent).view(batch, 1, seq, rank)
        rotate = names[_INTERLEAVE if module.config.rope_interleave else _ROTATE]
        q_turning, k = rotate(q_turning, k.view(batch, 1, seq, rot), *tables)
        return torch.cat((q_still, q_turning), -1), *module.expand_kv(*remember(latent, k))

    def states(
        self, chain: Chain, module: Any, children: Any, tables: Tables, cache: Any, kwargs: Any
    ) -> None:
        (batch, seq), rot, (x,) = chain.tokens, module.qk_rope_head_dim, chain.pop(1)
        if module.q_lora_rank is None:
            q = module.q_proj(x)
        else:
            q = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(x)))
        q = q.view(batch, seq, -1, module.qk_head_dim).transpose(1, 2)
        q_still, q_turning = q.split([module.qk_nope_head_dim, rot], -1)
        latent, k = module.kv_a_proj_with_mqa(x).split([module.kv_lora_rank, rot], -1)
        latent, k = module.kv_a_layernorm(latent)[:, None], k[:, None]
        if not module.config.rope_interleave:
            q_turning, k = self.rotate(q_turning, k, *tables)
        elif type(q) is type(k) is type(tables[0]) is Tensor:
            q_turning, k = fused.rotary(q_turning, k, *tables, interleaved=True)
        else:
            q_turning, k = self.file.apply_rotary_pos_emb_interleave(q_turning, k, *tables)
        if cache is not None:  # under autocast the latent is wider, but a cache may have one dtype
            k = k.to(torch.promote_types(k.dtype, tables[0].dtype))
        k, v = module.expand_kv(*self.remember(module, cache, latent, k, kwargs))
        chain.push(torch.cat((q_still, q_turning), -1), k, v)
