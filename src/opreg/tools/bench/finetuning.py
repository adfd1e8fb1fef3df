"""Fine-tuning as people run it: padded batches of changing length, autocast, clipping and AdamW."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import opreg
from opreg.tools.bench.architectures import LLAMA_1B, OLMO, PHI, QWEN_MOE, SMOLLM, Architecture
from opreg.tools.bench.autotuning import hasten_autotuning
from opreg.tools.bench.jobs import Result
from opreg.tools.bench.sides import (
    EAGER,
    ENABLE,
    INVARIANT,
    LIGER,
    OPREG,
    Outcomes,
    attempt,
    gradient_sketch,
    now,
    running,
    take_peak,
    undisturbed,
)

Batch = dict[str, Tensor]

ROWS = 4
LENGTHS = (2000, 725, 1575, 300, 1150)  # of the longest rows of the first turn's batches
TURNS = 3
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
    is_headline: bool = False
    lengths: tuple[int, ...] = LENGTHS

    def __str__(self) -> str:
        return str(self.architecture) + ", all weights" * (not self.architecture.lora_rank)

    @property
    def sides(self) -> tuple[str, ...]:
        return (EAGER, OPREG, LIGER) + (INVARIANT, ENABLE) * self.is_headline

    def process(self, side: str) -> str:
        if side == LIGER:  # it patches transformers for good
            return f"Liger on {self.architecture.name if self.is_headline else 'other families'}"
        return str(self) if self.is_headline else "other families"

    def build(self, device: torch.device | str) -> Any:
        return self.architecture.build(device).train()

    def rehearse(self, device: torch.device, side: str) -> None:
        shallow = replace(self, architecture=self.architecture.cut_to(2))
        # The logits of a long batch would fill the card.
        lengths = (min(self.lengths),) if side in (EAGER, ENABLE) else self.lengths
        model = _prepared(shallow.build(device), side)
        # One part's optimizer has the same kernels as the whole model's, in far less memory.
        optimizer = adamw(next(it for name, it in model.named_modules() if name.endswith("attn")))
        with running(side):
            for batch in batches(model, 0, lengths):
                step(model, optimizer, batch)
                model.zero_grad()
        opreg.wait_for_kernels()

    def measure(self, device: torch.device, sides: Sequence[str]) -> Outcomes:
        """The sides share their weights and take turns, as the host's speed drifts."""
        stock = self.build(device)
        optimizer, models = adamw(stock), {}

        def check(side: str) -> Result:
            model = models[side] = _prepared(stock, side)
            with running(side):
                loss = backward(model, batches(model, 0, self.lengths)[1])
            return {"loss": loss.item(), "gradient": gradient_sketch(model), "seconds": []}

        def take_turn(side: str, turn: int) -> Result:
            model, result = models[side], results[side]
            work = batches(model, turn, self.lengths)
            with running(side), undisturbed():
                # Entering a scope cools the host's caches.
                step(model, optimizer, batches(model, 0, (min(self.lengths),))[0])
                take_peak(device)
                started = now(device)
                for batch in work:
                    step(model, optimizer, batch)
                seconds = (now(device) - started) / len(work)
            opreg.wait_for_kernels()
            if turn == 0:
                return result
            peak = max(take_peak(device), result.get("peak_bytes", 0))
            return result | {"seconds": [*result["seconds"], seconds], "peak_bytes": peak}

        results = {}
        for side in sides:
            results[side] = attempt(check, side)
            stock.zero_grad()
        for turn in range(1 + TURNS):
            for side in sides[:: -1 if turn % 2 else 1]:
                if "error" not in results[side]:
                    results[side] = attempt(take_turn, side, turn)
                    stock.zero_grad()
        yield from results.items()


def _prepared(stock: Any, side: str) -> Any:
    """A model for this side, on the same weights."""
    model = deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    if side in (OPREG, INVARIANT):
        opreg.accelerate(model)
    elif side == LIGER:
        apply_liger(model.get_base_model() if hasattr(model, "peft_config") else model)
    return model


def apply_liger(model: Any) -> None:
    """With its defaults, which include the fused loss and the fused experts."""
    hasten_autotuning()
    from liger_kernel import transformers as liger

    getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)


# Depths are cut so that eager fits a card of 80 GB.
JOBS = (
    FineTuning(LLAMA_1B, goal=2.0, is_headline=True),
    FineTuning(LLAMA_1B.with_lora(16), goal=2.2, is_headline=True),
    FineTuning(QWEN_MOE.cut_to(4), goal=1.7, is_headline=True),
    FineTuning(SMOLLM.cut_to(16), goal=1.5),
    FineTuning(PHI.cut_to(16), goal=1.5),
    FineTuning(OLMO, goal=1.5),
)
