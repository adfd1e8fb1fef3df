"""Time common models under `enable` and autocast, from an empty cache."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from math import inf
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor

import opreg
from opreg.core.text import table
from opreg.tools.bench.architectures import LLAMA_1B, QWEN_MOE
from opreg.tools.bench.budget import Budget, OutOfTime
from opreg.tools.bench.sides import undisturbed
from opreg.tools.bench.worker import Team, Worker

ROUNDS = 20
SETTLING = 4  # rounds, after which no call should stall
Row = dict[str, Any]
Inputs = dict[str, Tensor]


def _tokens(batch: int, length: int) -> Tensor:
    return torch.randint(1000, 20_000, (batch, length))


def text(batch: int, length: int, number: int) -> Inputs:
    """Another length in each round, padded as a tokenizer pads a batch."""
    tokens = _tokens(batch, length + number * 89 % 211)
    padding = torch.arange(batch)[:, None] * (length // batch // 2)
    mask = torch.arange(tokens.shape[1]) < tokens.shape[1] - padding
    return {"input_ids": tokens, "attention_mask": mask.long()}


def translation(number: int) -> Inputs:
    return text(8, 200, number) | {"decoder_input_ids": _tokens(8, 60 + number * 37 % 67)}


def speech(number: int) -> Inputs:
    features = torch.randn(4, 80, 3000)
    return {"input_features": features, "decoder_input_ids": _tokens(4, 60 + number * 37 % 67)}


def images(_: int) -> Inputs:
    return {"pixel_values": torch.randn(32, 3, 224, 224)}


class Subject(NamedTuple):
    model_type: str
    inputs: Callable[[int], Inputs]
    config: Mapping[str, Any] = {}  # over transformers' defaults, which are a published model's
    dtype: torch.dtype = torch.float32


SUBJECTS = {
    "BERT": Subject("bert", partial(text, 16, 200)),
    "GPT-2": Subject("gpt2", partial(text, 8, 400)),
    "T5": Subject("t5", translation),
    "Whisper": Subject("whisper", speech),
    "ViT": Subject("vit", images),
    "Swin": Subject("swin", images),
    "ConvNeXt": Subject("convnext", images),
    "ResNet": Subject("resnet", images),
    "Llama": Subject("llama", partial(text, 4, 1200), LLAMA_1B.cut_to(8).config, torch.bfloat16),
    "Qwen3-MoE": Subject(
        "qwen3_moe", partial(text, 1, 500), QWEN_MOE.cut_to(4).config, torch.bfloat16
    ),
}


class Trial:
    """One model, in a process of its own."""

    current: Trial

    def __init__(self, subject: Subject, device: torch.device) -> None:
        from transformers import AutoConfig, AutoModel

        self.subject, self.device = subject, device
        config = AutoConfig.for_model(subject.model_type, **subject.config)
        with torch.device(device):
            self.model = AutoModel.from_config(config, dtype=subject.dtype)

    def seconds(self, is_training: bool, number: int) -> float:
        model, runtime = self.model.train(is_training), torch.get_device_module(self.device)
        with torch.device(self.device):
            inputs = self.subject.inputs(number)
        casts = self.subject.dtype == torch.float32
        with torch.set_grad_enabled(is_training):
            runtime.synchronize()
            started = time.perf_counter()
            with torch.autocast(self.device.type, torch.bfloat16, casts):
                hidden = model(**inputs).last_hidden_state
            if is_training:
                hidden.sum().backward()
            runtime.synchronize()
            seconds = time.perf_counter() - started
        model.zero_grad()
        return seconds

    def in_a_run(self, is_training: bool, number: int, is_ours: bool) -> float:
        """After a step of the same side, as entering or leaving a scope cools the host's caches."""
        with opreg.use() if is_ours else nullcontext():
            self.seconds(is_training, 0)
            return self.seconds(is_training, number)

    def compare(self, is_training: bool, rounds: int) -> Row:
        """Eager meets each length first, so that no side pays what it costs PyTorch itself."""
        with opreg.use():
            first = self.seconds(is_training, 0)
        opreg.wait_for_kernels()
        pairs = []
        for number in range(1, rounds + 1):
            self.seconds(is_training, number)
            order = (False, True) if number % 2 else (True, False)
            times = {is_ours: self.in_a_run(is_training, number, is_ours) for is_ours in order}
            pairs.append((times[False], times[True]))
        return {
            "job": "training" if is_training else "inference",
            "eager": median(eager for eager, _ in pairs),
            "speedup": median(eager / ours for eager, ours in pairs),
            "worst": min(eager / ours for eager, ours in pairs[min(SETTLING, rounds - 1) :]),
            "first": first,
        }


def _load(device: torch.device, subject: Subject, triton_cache: str) -> None:
    os.environ["TRITON_CACHE_DIR"] = triton_cache
    Trial.current = Trial(subject, device)
    for is_training in (False, True):
        Trial.current.seconds(is_training, 0)


def _compare(_: torch.device, rounds: int) -> list[Row]:
    with undisturbed():
        return [Trial.current.compare(is_training, rounds) for is_training in (True, False)]


def survey(
    team: Team, budget: Budget, subjects: Mapping[str, Subject] = SUBJECTS, rounds: int = ROUNDS
) -> Iterator[Row]:
    """The models load side by side, and are timed one at a time."""
    with ExitStack() as stack, suppress(OutOfTime):
        caches = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        workers = {name: stack.enter_context(closing(Worker(team))) for name in subjects}

        def load(name: str) -> None:
            workers[name].call(_load, subjects[name], f"{caches}/{name}", limit=inf, budget=budget)

        team.side_by_side(load, workers, budget.share(1))
        for name, worker in workers.items():
            rows = worker.call(_compare, rounds, limit=inf, budget=budget)
            yield from ({"model": name} | row for row in rows)
            worker.close()


def survey_table(rows: list[Row]) -> str:
    header = ("model", "job", "eager ms", "speed-up", "worst step", "first step, s")
    cells = [
        (
            *(row["model"], row["job"], f"{row['eager'] * 1e3:.1f}"),
            *(f"{row[name]:.2f}" for name in ("speedup", "worst", "first")),
        )
        for row in rows
    ]
    return (
        "Common models under `enable` and autocast, with a new length in each step. The worst "
        f"step is the lowest speed-up after the first {SETTLING} lengths. The first training step "
        "starts with an empty kernel cache, and inference follows it.\n\n" + table(header, cells)
    )
