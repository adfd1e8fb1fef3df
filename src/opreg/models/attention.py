"""Attention layers, whose rotary embedding is fused."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from opreg import fused
from opreg.models.attending import attend
from opreg.models.interfaced import Interfaced
from opreg.models.norm import Norm, normalize
from opreg.models.rotary import rotation_of, why_not_local
from opreg.models.stock import Unknown, file_of, names_in, rebound, watch, without_plumbing
from opreg.models.swap import (
    Swap,
    arguments_of,
    inlined,
    keywords_in,
    odd_projections,
    parts_of,
    project,
    weight_of,
)
from opreg.models.tracing import Call, Reads, Tape

Tables = tuple[Tensor, Tensor]

_ROTATE, _INTERLEAVE = "apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave"
_ATTEND = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"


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
            if not found or found.has_short_tables or found.is_interleaved != (name == _INTERLEAVE):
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
        """What `embed` rotates."""
        return q.transpose(1, 2), k.transpose(1, 2)

    def why_not(self, module: Any) -> str | None:
        return why_not_local(module)

    def leaves(self, module: Any) -> dict[str, str]:
        return odd_projections(module)

    def options(self, module: Any) -> dict[str, Any]:
        """What the family passes to the attention function, beyond what Llama does."""
        return {}

    def forward(
        self,
        module: Any,
        hidden_states: Tensor,
        position_embeddings: Tables | None = None,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        cache = kwargs.pop("cache", past_key_values) if self.renamed else past_key_values
        x, tables = hidden_states, position_embeddings
        if tables is None or not (
            x.dim() == tables[0].dim() == 3 and x.shape[1] == tables[0].shape[1]
        ):
            given = x, tables, attention_mask, cache
            return self.interfaced(module, *given, **kwargs)
        children = parts_of(module)
        q, k, v = self.states(module, children, x, tables, cache, kwargs)
        chosen, eager = module.config._attn_implementation, self.file.eager_attention_forward
        stock = self.file.ALL_ATTENTION_FUNCTIONS.get_interface(chosen, eager)
        dropout = module.attention_dropout if module.training else 0.0
        options = dict(dropout=dropout, scaling=module.scaling, **self.options(module), **kwargs)
        out, weights = attend(stock, module, q, k, v, attention_mask, **options)
        out = out.reshape(x.shape[0], x.shape[1], -1).contiguous()
        return project(children["o_proj"], out), weights

    def states(
        self, module: Any, children: Any, x: Tensor, tables: Tables, cache: Any, kwargs: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, and all the keys and values, each `[batch, heads, seq, dim]`."""
        heads = x.shape[0], x.shape[1], -1, module.head_dim
        q = project(children["q_proj"], x).view(heads)
        k = project(children["k_proj"], x).view(heads)
        v = project(children["v_proj"], x).view(heads).transpose(1, 2)
        q, k = self.embed(children, q, k, tables)
        return q, *self.remember(module, cache, k, v, kwargs)

    def embed(self, children: Any, q: Tensor, k: Tensor, tables: Tables) -> tuple[Tensor, Tensor]:
        return self.rotate(q.transpose(1, 2), k.transpose(1, 2), *tables)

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

    def embed(self, children: Any, q: Tensor, k: Tensor, tables: Tables) -> tuple[Tensor, Tensor]:
        q = normalize(children["q_norm"], q.transpose(1, 2))
        return self.rotate(q, normalize(children["k_norm"], k.transpose(1, 2)), *tables)


class TokenNormedAttention(Attention):
    """Qwen3's, whose norms see each token's heads together."""

    does = "rotary embedding, with any RMSNorm of q and k"

    def plain_heads(self, module: Any, q: Any, k: Any) -> Any:
        return module.q_norm(q).transpose(1, 2), module.k_norm(k).transpose(1, 2)

    def embed(self, children: Any, q: Tensor, k: Tensor, tables: Tables) -> tuple[Tensor, Tensor]:
        of_q, of_k = children["q_norm"], children["k_norm"]
        norm, q_weight, k_weight = inlined(of_q, Norm), weight_of(of_q), weight_of(of_k)
        if (
            norm is not None
            and not norm.offset
            and norm is inlined(of_k, Norm)
            and (eps := norm.eps(of_q)) == norm.eps(of_k)
            and q_weight is not None
            and k_weight is not None
            and type(q) is type(k) is type(tables[0]) is Tensor
        ):
            q, k = q.transpose(1, 2), k.transpose(1, 2)
            return fused.rotary(q, k, *tables, q_weight=q_weight, k_weight=k_weight, eps=eps)
        return super().embed(children, of_q(q), of_k(k), tables)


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
        self, module: Any, children: Any, x: Tensor, tables: Tables, cache: Any, kwargs: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        (batch, seq, _), rot = x.shape, module.qk_rope_head_dim
        if module.q_lora_rank is None:
            q = project(module.q_proj, x)
        else:
            q = normalize(children["q_a_layernorm"], project(module.q_a_proj, x))
            q = project(module.q_b_proj, q)
        q = q.view(batch, seq, -1, module.qk_head_dim).transpose(1, 2)
        q_still, q_turning = q.split([module.qk_nope_head_dim, rot], -1)
        both = project(module.kv_a_proj_with_mqa, x)
        latent, k = both.split([module.kv_lora_rank, rot], -1)
        latent, k = normalize(children["kv_a_layernorm"], latent)[:, None], k[:, None]
        if not module.config.rope_interleave:
            q_turning, k = self.rotate(q_turning, k, *tables)
        elif type(q) is type(k) is type(tables[0]) is Tensor:
            q_turning, k = fused.rotary(q_turning, k, *tables, interleaved=True)
        else:
            q_turning, k = self.file.apply_rotary_pos_emb_interleave(q_turning, k, *tables)
        if cache is not None:  # under autocast the latent is wider, but a cache may have one dtype
            k = k.to(torch.promote_types(k.dtype, tables[0].dtype))
        k, v = module.expand_kv(*self.remember(module, cache, latent, k, kwargs))
        return torch.cat((q_still, q_turning), -1), k, v
