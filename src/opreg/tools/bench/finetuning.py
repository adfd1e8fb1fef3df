"""Fine-tuning as people run it: padded batches of changing length, autocast, clipping and AdamW."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opreg.tools.bench.architectures import LLAMA_1B, OLMO, PHI, QWEN_MOE, SMOLLM, Architecture

Batch = dict[str, Tensor]

ROWS = 4
LENGTHS = (2000, 725, 1575, 300, 1150)  # of the longest rows of the first turn's batches
IGNORED = -100


def batches(model: Any, turn: int, lengths: tuple[int, ...] = LENGTHS) -> list[Batch]:
    """No two turns share a length. A third of the positions are padding."""
    random, device = torch.Generator().manual_seed(turn), model.device
    made = []
    for length in lengths:
        longest = length - 7 * turn
        shares = torch.tensor([1, 7 / 9, 5 / 9, 3 / 9])[torch.randperm(ROWS, generator=random)]
        ends, places = (longest * shares).ceil()[:, None], torch.arange(longest)
        mask, is_prompt = places < ends, places < ends // 3
        tokens = torch.randint(model.config.vocab_size, (ROWS, longest), generator=random) * mask
        labels = tokens.masked_fill(is_prompt | ~mask, IGNORED)
        batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}
        made.append({name: each.to(device) for name, each in batch.items()})
    return made


def adamw(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)


def backward(model: Any, batch: Batch) -> Tensor:
    with torch.autocast(model.device.type, torch.bfloat16):
        loss = model(**batch, use_cache=False).loss
    loss.backward()
    return loss.detach()


def step(model: Any, optimizer: torch.optim.Optimizer, batch: Batch) -> float:
    """Returns the loss, and so waits for the device, as a loop that logs it does."""
    loss = backward(model, batch)
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@dataclass(frozen=True)
class FineTuning:
    architecture: Architecture
    goal: float  # times eager's speed
    lora_rank: int = 0

    def __str__(self) -> str:
        return (
            f"{self.architecture}, {f'LoRA {self.lora_rank}' if self.lora_rank else 'all weights'}"
        )

    def build(self, device: torch.device | str) -> Any:
        model = self.architecture.build(device)
        if self.lora_rank:
            from peft import LoraConfig, get_peft_model

            lora = LoraConfig(
                task_type="CAUSAL_LM",
                r=self.lora_rank,
                lora_alpha=2 * self.lora_rank,
                target_modules="all-linear",
            )
            with torch.device(device):
                model = get_peft_model(model, lora)
        return model.train()


# Depths are cut so that eager fits a card of 80 GB.
JOBS = (
    FineTuning(LLAMA_1B, goal=2.0),
    FineTuning(LLAMA_1B, goal=2.2, lora_rank=16),
    FineTuning(QWEN_MOE.cut_to(4), goal=1.7),
    FineTuning(SMOLLM.cut_to(16), goal=1.5),
    FineTuning(PHI.cut_to(16), goal=1.5),
    FineTuning(OLMO, goal=1.5),
)
