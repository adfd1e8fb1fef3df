"""Which fused layer stands in for which class of transformers."""

from __future__ import annotations

from opreg.models import attention
from opreg.models.decoder import Decoder, SandwichDecoder
from opreg.models.head import CappedHead, LogitlessHead
from opreg.models.mlp import Mlp
from opreg.models.moe import Experts, MixtralRouter, Qwen3Router
from opreg.models.norm import GemmaNorm, Norm
from opreg.models.swap import Swap
from opreg.models.table import Table

# By the end of a class's name. Text says why the class is never swapped.
Roles = dict[str, type[Swap] | str]

_LLAMA: Roles = {
    "RMSNorm": Norm,
    "MLP": Mlp,
    "RotaryEmbedding": Table,
    "Attention": attention.Attention,
    "DecoderLayer": Decoder,
    "ForCausalLM": LogitlessHead,
}
_MISTRAL: Roles = _LLAMA | {"Attention": attention.MistralAttention}
_QWEN3: Roles = _LLAMA | {"Attention": attention.Qwen3Attention}
_GEMMA: Roles = _LLAMA | {"RMSNorm": GemmaNorm}
_GEMMA2: Roles = _GEMMA | {"DecoderLayer": SandwichDecoder, "ForCausalLM": CappedHead}
_GEMMA3: Roles = {
    "Attention": attention.Gemma3Attention,
    "RotaryEmbedding": "it has a table for each type of layer",
    "ForConditionalGeneration": "the loss of a model with images is not fused, and it keeps logits",
}
_DEEPSEEK: Roles = {
    "Attention": attention.LatentAttention,
    "Experts": Experts,
    "TopkRouter": "it picks by sigmoid scores within groups, which has no fused form",
}

# By the start of a class's name, with the folder in transformers.
FAMILIES: dict[str, tuple[str, Roles]] = {
    "Llama": ("llama", _LLAMA),
    "Mistral": ("mistral", _MISTRAL),
    "Mixtral": ("mixtral", _MISTRAL | {"Experts": Experts, "TopKRouter": MixtralRouter}),
    "Qwen2": ("qwen2", _LLAMA | {"Attention": attention.Qwen2Attention}),
    "Qwen3": ("qwen3", _QWEN3),
    "Qwen3Moe": ("qwen3_moe", _QWEN3 | {"Experts": Experts, "TopKRouter": Qwen3Router}),
    "Gemma": ("gemma", _GEMMA),
    "Gemma2": ("gemma2", _GEMMA2 | {"Attention": attention.Gemma2Attention}),
    "Gemma3": ("gemma3", _GEMMA2 | _GEMMA3),
    "DeepseekV3": ("deepseek_v3", _LLAMA | _DEEPSEEK),
}

# By a class's module and name.
SWAPS = {
    (f"transformers.models.{folder}.modeling_{folder}", family + role): swap
    for family, (folder, roles) in FAMILIES.items()
    for role, swap in roles.items()
}
