"""For whole models: a token's logits have the same bits however it is run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import opreg
from opreg.tools.bench.architectures import Architecture
from opreg.tools.invariance.locate import first_difference
from opreg.tools.invariance.ops import bits

Logits = list[Tensor]  # of the last tokens of the first sequences
GRADIENTS = "gradients"

_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "norm_topk_prob": True}
FAMILIES = {
    "llama": {},
    "qwen2": {},  # has biases
    "qwen3_moe": _EXPERTS,
    "mistral": {"sliding_window": 100},
}


class Scale(NamedTuple):
    """A card's sizes reach the thin matmuls, and split attention's keys."""

    config: dict[str, Any]
    prompts: tuple[int, ...]
    steps: int  # of decoding
    batches: tuple[int, ...]  # in generation


def _config(layers: int, hidden: int, head: int, vocabulary: int) -> dict[str, Any]:
    return {
        **{"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": 2 * hidden},
        **{"num_attention_heads": hidden // head, "num_key_value_heads": 2, "head_dim": head},
        **{"moe_intermediate_size": hidden // 4, "vocab_size": vocabulary},
        **{"initializer_range": 2 * hidden**-0.5},  # so that attention is far from uniform
        **{"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None},
    }


ON_CARD = Scale(_config(2, 2048, 128, 9000), (506, 3, 130, *range(5, 72)), 11, (1, 3, 12, 24, 70))
SIMULATED = Scale(_config(1, 64, 32, 48), (5, 2), 2, (2,))


class Subject(NamedTuple):
    family: str
    dtype: torch.dtype = torch.bfloat16
    accelerated: bool = True
    lora: bool = False
    autocast: bool = False  # to bf16

    def __str__(self) -> str:
        traits = ["stock"] * (not self.accelerated) + ["LoRA"] * self.lora
        dtype = str(self.dtype).removeprefix("torch.")
        return ", ".join([self.family, dtype, *traits, *["autocast"] * self.autocast])

    def build(self, device: str, scale: Scale) -> Any:
        config = scale.config | FAMILIES[self.family]
        model = Architecture("", self.family, 0, config).build(device, self.dtype)
        if self.lora:
            from peft import LoraConfig, get_peft_model

            lora = LoraConfig(r=16, lora_alpha=24, target_modules="all-linear")
            model = get_peft_model(model, lora)
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or "lora_B" in name:  # they start as zeros or ones
                parameter.data += 0.05 * torch.randn_like(parameter)
        if self.accelerated:
            opreg.accelerate(model)
        return model.eval()


SUBJECTS = (
    Subject("llama"),
    Subject("qwen3_moe"),
    Subject("llama", lora=True),
    Subject("llama", accelerated=False),
    Subject("qwen3_moe", accelerated=False),
    Subject("qwen2", torch.float32, autocast=True),
    Subject("qwen3_moe", torch.float32, autocast=True),
    Subject("llama", lora=True, autocast=True),
    Subject("mistral"),
    Subject("qwen2", torch.float16),
    Subject("qwen3_moe", torch.float16),
    Subject("llama", torch.float32),
    Subject("qwen3_moe", torch.float32),
    Subject("qwen2", torch.float32, accelerated=False),
)


class Runs:
    """The ways to run a model over the same sequences, each a prompt and a few more tokens."""

    def __init__(self, subject: Subject, device: str, scale: Scale) -> None:
        self.subject, self.device, self.scale = subject, device, scale
        self.model = subject.build(device, scale)
        vocabulary, random = scale.config["vocab_size"], torch.Generator().manual_seed(0)
        self.sequences = [
            torch.randint(1, vocabulary, (prompt + scale.steps,), generator=random).to(device)
            for prompt in scale.prompts
        ]
        with self._ambient():
            self.expected = self.alone()

    def difference(self, way: str) -> str | None:
        """From each sequence alone, for one of `ways`."""
        if not all(each.isfinite().all() for each in self.expected):
            return "its logits are not finite, so their bits would prove nothing"
        with self._ambient():
            if way == GRADIENTS:
                return self._gradients_difference()
            run = partial(ways(self.scale)[way], self)
            differs = self._differing(run)
            if not (wrong := int(torch.cat(differs).sum())):
                return None
            first = next(number for number, each in enumerate(differs) if each.any())
            with opreg.use(graphs=False):
                where = "only where a graph is replayed"
                if self._differing(run)[first].any():
                    where = first_difference(self.model, partial(self.alone, first), run)
        return f"{wrong} of {sum(map(len, differs))} tokens differ; in sequence {first}, {where}"

    def _differing(self, run: Callable[[], Logits]) -> list[Tensor]:
        return [
            (bits(found.float()) != bits(expected[-len(found) :].float())).any(-1)
            for found, expected in zip(run(), self.expected)
        ]

    def _gradients_difference(self) -> str | None:
        """Between two runs, and then with a recomputed forward."""
        expected = self.gradients()
        for checkpoints in (False, True):
            found = self.gradients(checkpoints)
            for name, due in expected.items():
                if name not in found or not torch.equal(bits(found[name]), bits(due)):
                    return f"that of {name} differs{' with checkpoints' * checkpoints}"
        return None

    def alone(self, only: int | None = None) -> Logits:
        chosen = self.sequences if only is None else [self.sequences[only]]
        return [self.model(input_ids=each[None], use_cache=False).logits[0] for each in chosen]

    def padded(self, side: str, after: int = 0) -> Logits:
        batch = self._batch(self.sequences, side)
        inputs = {name: functional.pad(each, (0, after)) for name, each in batch.items()}
        logits = self.model(**inputs, use_cache=False).logits
        return [row[mask.bool()] for row, mask in zip(logits, inputs["attention_mask"])]

    def packed(self) -> Logits:
        lengths = [len(each) for each in self.sequences]
        positions = torch.cat([torch.arange(length, device=self.device) for length in lengths])
        ids = torch.cat(self.sequences)
        output = self.model(input_ids=ids[None], position_ids=positions[None], use_cache=False)
        return [*output.logits[0].split(lengths)]

    def chunked(self) -> Logits:
        tokens, sizes = self.sequences[0], cycle((2, 1, 70, 17, 300))
        ends = [*accumulate(next(sizes) for _ in tokens)]
        cache, parts = None, []
        for chunk in tokens.tensor_split([end for end in ends if end < len(tokens)]):
            output = self.model(input_ids=chunk[None], past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            parts.append(output.logits[0])
        return [torch.cat(parts)]

    def decoded(self) -> Logits:
        """A padded batch, token by token, with no graph."""
        inputs = self._batch(self.sequences[:3], "left")
        mask, length = inputs.pop("attention_mask"), inputs["input_ids"].shape[1]
        start, cache, parts = 0, None, []
        for end in range(length - self.scale.steps, length + 1):
            step = {name: each[:, start:end] for name, each in inputs.items()}
            output = self.model(
                **step, attention_mask=mask[:, :end], past_key_values=cache, use_cache=True
            )
            start, cache = end, output.past_key_values
            parts.append(output.logits[:, -1])
        return [*torch.stack(parts, 1)]

    def trained(self, checkpoints: bool) -> tuple[Logits, dict[str, Tensor]]:
        model, inputs = self.model.train(), self._batch(self.sequences[:4], "right")
        is_real = inputs["attention_mask"].bool()
        labels = inputs["input_ids"].masked_fill(~is_real, -100)
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        try:
            with torch.enable_grad():
                output = model(**inputs, labels=labels, use_cache=False)
                logits = [row[mask].detach() for row, mask in zip(output.logits, is_real)]
            with torch.autocast(self.device, enabled=False):
                output.loss.backward()
            return logits, {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
        finally:
            model.eval().zero_grad()
            if checkpoints:
                model.gradient_checkpointing_disable()

    def gradients(self, checkpoints: bool = False) -> dict[str, Tensor]:
        return self.trained(checkpoints)[1]

    def generated(self, batch: int) -> Logits:
        inputs, steps = self._batch(self.sequences[:batch], "left"), self.scale.steps
        ids = inputs["input_ids"]

        def dictate(so_far: Tensor, scores: Tensor) -> Tensor:
            due = ids[:, so_far.shape[1] % ids.shape[1], None]  # any, after the last
            return torch.zeros_like(scores).scatter_(1, due, 1.0)

        output = self.model.generate(
            input_ids=ids[:, :-steps],
            attention_mask=inputs["attention_mask"][:, :-steps],
            max_new_tokens=steps + 1,
            do_sample=False,
            logits_processor=[dictate],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return [*torch.stack(output.logits, 1)]

    def _batch(self, sequences: list[Tensor], side: str) -> dict[str, Tensor]:
        def pad(rows: list[Tensor]) -> Tensor:
            return pad_sequence(rows, batch_first=True, padding_side=side)

        mask = pad([torch.ones_like(each) for each in sequences])
        inputs = {"input_ids": pad(sequences), "attention_mask": mask}
        if side == "left" and not self.subject.accelerated:  # which derives them
            inputs["position_ids"] = (mask.cumsum(1) - 1) * mask
        return inputs

    @contextmanager
    def _ambient(self) -> Iterator[None]:
        # A cast that autocast kept from a run without gradients would pass none on.
        autocast = torch.autocast(self.device, torch.bfloat16, self.subject.autocast, False)
        with torch.no_grad(), autocast, warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # of names that every release takes
            yield


def ways(scale: Scale) -> dict[str, Callable[[Runs], Any]]:
    return {
        "padded on the right": lambda runs: runs.padded("right"),
        "padded on the left": lambda runs: runs.padded("left"),
        "padded on both sides": lambda runs: runs.padded("left", 3),
        "packed": Runs.packed,
        "in chunks": Runs.chunked,
        "decoded by hand": Runs.decoded,
        **{f"generated, {n} at once": partial(Runs.generated, batch=n) for n in scale.batches},
        "trained": lambda runs: runs.trained(False)[0],
        "trained with checkpoints": lambda runs: runs.trained(True)[0],
        GRADIENTS: Runs.gradients,
    }
