"""`transformers` models with random weights, and the jobs that they are timed on."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

NO_TRANSFORMERS = "whole models need transformers: pip install 'opreg[models]'"
NEW_TOKENS = 16

SIDES = EAGER, ENABLE, ACCELERATE, LIGER, COMPILE = (
    "eager",
    "enable",
    "accelerate",
    "liger",
    "compile",
)
RIVALS = (LIGER, COMPILE)


class Architecture(NamedTuple):
    model_type: str
    config: dict[str, Any]  # the published one, but for the number of layers
    speedup: float  # asked of prefill and of a training step, with `enable` alone
    fused_speedup: float  # and with `accelerate` as well

    def changed(self, **config: Any) -> Architecture:
        return self._replace(config=self.config | config)


ARCHITECTURES = {
    "Llama-3.2-1B": Architecture(
        "llama",
        {
            "num_hidden_layers": 8,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "vocab_size": 128256,
            "tie_word_embeddings": True,
        },
        speedup=1.12,
        fused_speedup=1.35,
    ),
    "Qwen3-30B-A3B": Architecture(
        "qwen3_moe",
        {
            "num_hidden_layers": 4,
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "vocab_size": 151936,
        },
        speedup=1.25,
        fused_speedup=1.7,
    ),
}


def build(
    architecture: Architecture, device: torch.device | str, dtype: torch.dtype = torch.bfloat16
) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(architecture.model_type, **architecture.config)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def prompt(model: Any, batch: int, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (batch, length), generator=generator)
    return tokens.to(model.device)


@torch.no_grad()
def prefill(model: Any, tokens: Tensor) -> Tensor:
    """Fills the KV cache, and returns the last position's logits."""
    return model.eval()(tokens, use_cache=True, logits_to_keep=1).logits


def training_step(model: Any, tokens: Tensor) -> Tensor:
    """Forward, loss and backward. Returns the embedding's gradient, which all the rest feeds."""
    model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    gradient = model.get_input_embeddings().weight.grad
    model.zero_grad()
    return gradient


def generation(model: Any, tokens: Tensor, count: int = NEW_TOKENS) -> Tensor:
    """The next `count` greedy tokens."""
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    mask = torch.ones_like(tokens)
    whole = model.eval().generate(
        tokens, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths
    )
    return whole[:, -count:]


@torch.no_grad()
def shortfall(model: Any, tokens: Tensor, generated: Tensor) -> float:
    """The most that a generated token's logit falls short of the best one's, as a share of it.

    Tokens alone cannot be compared in bf16: rounding breaks a near tie, and the texts then part.
    """
    whole = torch.cat([tokens, generated[:, :-1]], 1)
    logits = model.eval()(whole, logits_to_keep=generated.shape[1]).logits.float()
    chosen = logits.gather(2, generated[..., None])[..., 0]
    return (1 - chosen / logits.amax(2)).max().item()


class Job(NamedTuple):
    run: Callable[[Any, Tensor], Tensor]
    batch: int
    length: int
    rounds: int
    sides: tuple[str, ...] = SIDES
    # Each round at a length never seen before, as in serving. Such a job is bound by the host.
    serving: bool = False

    def beside(self, peers: Collection[str]) -> Job:
        """Without the rivals that are not among these."""
        return self._replace(sides=tuple(s for s in self.sides if s in peers or s not in RIVALS))

    def __str__(self) -> str:
        name = f"{self.run.__name__.replace('_', ' ')} {self.batch}x{self.length}"
        return name + ", new lengths" * self.serving


# The first two are large enough that the device is the limit.
JOBS = (
    Job(prefill, 4, 2048, rounds=7),
    Job(training_step, 4, 2048, rounds=5),
    Job(prefill, 1, 600, rounds=15, sides=(EAGER, ENABLE), serving=True),
    Job(generation, 1, 128, rounds=9, serving=True),
    Job(generation, 8, 128, rounds=5, sides=(EAGER, ACCELERATE, *RIVALS), serving=True),
)
