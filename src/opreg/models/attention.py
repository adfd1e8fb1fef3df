"""Attention layers, whose rotary embedding is fused. The attention itself stays the model's."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from opreg import fused
from opreg.models.decoding import without_cudnn
from opreg.models.norm import Norm, normalize
from opreg.models.swap import Swap, inlined, odd_projections, parts_of, project, weight_of

Tables = tuple[Tensor, Tensor]


class Attention(Swap):
    does = "rotary embedding"
    functions: ClassVar[tuple[str, ...]] = ("apply_rotary_pos_emb", "rotate_half")
    inputs: ClassVar[tuple[str, ...]] = ("q_proj", "k_proj", "v_proj")  # all that read its input

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        # transformers 5.24 renamed the argument, and began to hand the cache the other keywords.
        self.renamed = "cache" in self.signature.parameters

    def why_not(self, module: Any) -> str | None:
        kernels = vars(module).get("_kernel_funcs", {}).values()
        if any("forward" in vars(function) for function in kernels):
            return "its rotary embedding is a kernel from the hub"
        return None

    def leaves(self, module: Any) -> dict[str, str]:
        return odd_projections(module)

    def options(self, module: Any) -> dict[str, Any]:
        """What the family passes to the attention function, beyond what Llama does."""
        return {}

    def forward(
        self,
        module: Any,
        hidden_states: Tensor,
        position_embeddings: Tables,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        cache = kwargs.pop("cache", past_key_values) if self.renamed else past_key_values
        x, cos = hidden_states, position_embeddings[0]
        if not (x.dim() == cos.dim() == 3 and x.shape[1] == cos.shape[1]):
            given = x, position_embeddings, attention_mask, cache
            return self.stock.forward(module, *given, **kwargs)
        children = parts_of(module)
        q, k, v = self.states(module, children, x, position_embeddings, cache, kwargs)
        chosen, eager = module.config._attn_implementation, self.file.eager_attention_forward
        attend = self.file.ALL_ATTENTION_FUNCTIONS.get_interface(chosen, eager)
        dropout = module.attention_dropout if module.training else 0.0
        options = dict(dropout=dropout, scaling=module.scaling, **self.options(module), **kwargs)
        out = weights = None
        if cache is not None and x.shape[1] == 1 and q.is_cuda:
            out = without_cudnn(attend, q, k, v, attention_mask, options)
        if out is None:
            out, weights = attend(module, q, k, v, attention_mask, **options)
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


class MistralAttention(Attention):
    def options(self, module: Any) -> dict[str, Any]:
        return {"sliding_window": getattr(module.config, "sliding_window", None)}


class Qwen2Attention(Attention):
    def options(self, module: Any) -> dict[str, Any]:
        return {"sliding_window": module.sliding_window}


class Gemma2Attention(Attention):
    def options(self, module: Any) -> dict[str, Any]:
        return {"sliding_window": module.sliding_window, "softcap": module.attn_logit_softcapping}


class Gemma3Attention(Qwen2Attention):
    def embed(self, children: Any, q: Tensor, k: Tensor, tables: Tables) -> tuple[Tensor, Tensor]:
        q = normalize(children["q_norm"], q.transpose(1, 2))
        return self.rotate(q, normalize(children["k_norm"], k.transpose(1, 2)), *tables)


class Qwen3Attention(Qwen2Attention):
    does = "RMSNorm of q and k, with their rotary embedding"

    def embed(self, children: Any, q: Tensor, k: Tensor, tables: Tables) -> tuple[Tensor, Tensor]:
        of_q, of_k = children["q_norm"], children["k_norm"]
        norm, q_weight, k_weight = inlined(of_q, Norm), weight_of(of_q), weight_of(of_k)
        if (
            type(norm) is Norm
            and norm is inlined(of_k, Norm)
            and (eps := norm.eps(of_q)) == norm.eps(of_k)
            and q_weight is not None
            and k_weight is not None
            and type(q) is type(k) is type(tables[0]) is Tensor
        ):
            q, k = q.transpose(1, 2), k.transpose(1, 2)
            return fused.rotary(q, k, *tables, q_weight=q_weight, k_weight=k_weight, eps=eps)
        return super().embed(children, of_q(q), of_k(k), tables)


class LatentAttention(Attention):
    """DeepSeek-V3's. Only the end of each head is rotated, and the cache holds the latent."""

    functions = (*Attention.functions, "apply_rotary_pos_emb_interleave")
    inputs = ()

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
