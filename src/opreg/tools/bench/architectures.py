"""Published models' shapes, built with random weights."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch


@dataclass(frozen=True)
class Architecture:
    name: str
    model_type: str
    depth: int  # as published
    config: dict[str, Any] = field(hash=False)
    lora_rank: int = 0

    def changed(self, **config: Any) -> Architecture:
        return replace(self, config=self.config | config)

    def cut_to(self, layers: int) -> Architecture:
        return self.changed(num_hidden_layers=layers)

    def with_lora(self, rank: int) -> Architecture:
        return replace(self, lora_rank=rank)

    @property
    def layers(self) -> int:
        return self.config.get("num_hidden_layers", self.depth)

    def __str__(self) -> str:
        cut = f", {self.layers} of {self.depth} layers" * (self.layers < self.depth)
        return self.name + cut + f", LoRA {self.lora_rank}" * bool(self.lora_rank)

    def configured(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.for_model(self.model_type, **self.cut_to(self.layers).config)

    def build(self, device: torch.device | str, dtype: torch.dtype = torch.bfloat16) -> Any:
        """The same weights each time."""
        from transformers import AutoModelForCausalLM

        torch.manual_seed(0)
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(self.configured(), dtype=dtype)
            return _adapted(model, self.lora_rank) if self.lora_rank else model


def _adapted(model: Any, rank: int) -> Any:
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    return get_peft_model(model, lora)


def _shape(hidden: int, mlp: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 32768,
    }


_TIED = {"tie_word_embeddings": True}
_EXPERTS = {
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}

LLAMA_1B = Architecture("Llama-3.2-1B", "llama", 16, _shape(2048, 8192, 32, 8, 128256) | _TIED)
LLAMA_8B = Architecture("Llama-3.1-8B", "llama", 32, _shape(4096, 14336, 32, 8, 128256))
QWEN_MOE = Architecture(
    "Qwen3-30B-A3B", "qwen3_moe", 48, _shape(2048, 6144, 32, 4, 151936) | _EXPERTS
)
SMOLLM = Architecture("SmolLM3-3B", "smollm3", 36, _shape(2048, 11008, 16, 4, 128256) | _TIED)
PHI = Architecture(
    "Phi-3-mini", "phi3", 32, _shape(3072, 8192, 32, 32, 32064) | {"sliding_window": 2047}
)
OLMO = Architecture("OLMo-2-1B", "olmo2", 16, _shape(2048, 8192, 16, 16, 100352))
