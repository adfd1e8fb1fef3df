"""Steps of TRL's trainers with their defaults: fp32 weights under autocast, and checkpointing."""

from __future__ import annotations

import gc
import random
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isfinite
from typing import Any

import torch

import opreg
from opreg.tools.bench.architectures import LLAMA_1B, Architecture
from opreg.tools.bench.autotuning import hasten_autotuning
from opreg.tools.bench.jobs import Result
from opreg.tools.bench.sides import (
    EAGER,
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

WORDS = [f"w{number}" for number in range(1000)]
SPECIAL = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}


@dataclass(frozen=True)
class Training:
    method: str
    batch: int
    longest: int  # of a text
    steps: int  # of which the first third are not timed
    new_tokens: int = 0
    architecture: Architecture = LLAMA_1B

    sides = (EAGER, OPREG, LIGER)
    is_headline = False
    goal = None

    def __str__(self) -> str:
        return f"{self.architecture}, TRL's {self.method}"

    def process(self, side: str) -> str:
        return "TRL with Liger" if side == LIGER else "TRL"

    def rehearse(self, device: torch.device, side: str) -> None:
        replace(self, architecture=self.architecture.cut_to(2))._train(device, side)

    def measure(self, device: torch.device, sides: Sequence[str]) -> Outcomes:
        for side in sides:
            yield side, attempt(self._train, device, side)
            gc.collect()  # a trainer is part of cycles, and holds its models

    def _train(self, device: torch.device, side: str) -> Result:
        from transformers import TrainerCallback

        result: Result = {"seconds": []}
        untimed = self.steps // 3

        class Watch(TrainerCallback):  # type: ignore[misc]
            def on_step_begin(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
                if state.global_step == untimed:
                    opreg.wait_for_kernels()
                    take_peak(device)
                self.started = now(device)

            def on_pre_optimizer_step(self, *_: Any, model: Any = None, **__: Any) -> None:
                if "gradient" not in result:
                    result["gradient"] = gradient_sketch(model)

            def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
                if state.global_step > untimed:
                    result["seconds"].append(now(device) - self.started)

        with tempfile.TemporaryDirectory() as folder, running(side):
            trainer = self._trainer(device, folder, side)
            trainer.add_callback(Watch())
            if side == OPREG:
                opreg.accelerate(trainer)
            with undisturbed():
                trainer.train()
        result |= {"peak_bytes": take_peak(device), "loss": trainer.state.log_history[0]["loss"]}
        if self.new_tokens:  # rounding parts the sampled texts, so sides cannot be compared
            gradient = result.pop("gradient")
            if not any(gradient) or not all(map(isfinite, gradient)):
                raise ArithmeticError("its gradient is zero, or not finite")
        return result

    def _trainer(self, device: torch.device, folder: str, side: str) -> Any:
        if side == LIGER:
            hasten_autotuning()
        import trl

        options: dict[str, Any] = {"max_length": None}
        given = {"model": self.architecture.build(device, torch.float32)}
        if self.method == "DPO":
            given["ref_model"] = self.architecture.build(device, torch.float32)
        elif self.method == "GRPO":
            options, given["reward_funcs"] = {"max_completion_length": self.new_tokens}, _reward
        arguments = getattr(trl, f"{self.method}Config")(
            folder,
            per_device_train_batch_size=self.batch,
            max_steps=self.steps,
            use_liger_kernel=side == LIGER,
            use_cpu=device.type == "cpu",
            logging_first_step=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        return getattr(trl, f"{self.method}Trainer")(
            args=arguments, train_dataset=self._texts(), processing_class=_tokenizer(), **given
        )

    def _texts(self) -> Any:
        from datasets import Dataset

        draw = random.Random(0)
        columns = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[self.method]

        def words(count: int) -> str:
            return " ".join(draw.choices(WORDS, k=max(1, count))) + " "

        def row() -> dict[str, str]:
            third = draw.randint(self.longest // 10, self.longest) // 3
            answers = {name: words(2 * third - draw.randint(0, third // 2)) for name in columns}
            return {"prompt": words(third if answers else 3 * third)} | answers

        return Dataset.from_list([row() for _ in range(self.batch * self.steps)])


def _tokenizer() -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    numbers = {word: number for number, word in enumerate([*SPECIAL.values(), *WORDS])}
    words = Tokenizer(models.WordLevel(numbers, SPECIAL["unk_token"]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, **SPECIAL)


def _reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(each) % 7 for each in completion_ids]


JOBS = (
    Training("SFT", batch=4, longest=2000, steps=9),
    Training("DPO", batch=2, longest=2000, steps=6),
    Training("GRPO", batch=16, longest=300, steps=3, new_tokens=64),
)
