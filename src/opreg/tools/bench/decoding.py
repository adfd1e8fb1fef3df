"""The time that `generate` takes for a token, once the prompt is in the cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from math import ceil
from statistics import mean, median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

import opreg
from opreg.tools.bench.architectures import LLAMA_1B, LLAMA_8B, QWEN_MOE, Architecture
from opreg.tools.bench.jobs import Result
from opreg.tools.bench.sides import (
    COMPILE,
    EAGER,
    FIRST_CALL,
    GENERATE_BATCH,
    INVARIANT,
    OPREG,
    Outcomes,
    attempt,
    now,
    running,
    undisturbed,
)

SHORT, LONG = 8, 136  # new tokens in opreg's two calls
STAMPED, SETTLING = 16, 4  # new tokens in the others' call, and how many of them are not timed
LARGE_PREFILL = 16_000  # tokens, from which a call is not repeated more than it must be
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}
BATCHED_TOKENS, PAGE = 4096, 256  # in a step of `generate_batch`, and in a block of its cache


@dataclass(frozen=True)
class Decoding:
    architecture: Architecture
    batch: int
    context: int  # halfway through the timed tokens
    is_sampled: bool = False
    sides: tuple[str, ...] = (EAGER, OPREG, COMPILE, GENERATE_BATCH)
    goal: float | None = None  # times the floor
    is_headline: bool = False

    def __str__(self) -> str:
        shape = f"batch {self.batch}, context {self.context:,}"
        return f"{self.architecture}, {shape}" + ", sampled" * self.is_sampled

    def process(self, side: str) -> str:
        if side == COMPILE:  # a second shape would make its graph dynamic, and slower
            return f"{side} {self.architecture} {self.batch} {self.context}"
        if side == GENERATE_BATCH:
            return side
        return f"{side if side == FIRST_CALL else 'decoding'} {self.architecture}"

    def rehearse(self, device: torch.device, side: str) -> None:
        model = _without_weights(self.architecture, device)
        if side in (OPREG, INVARIANT):
            shallow = self.architecture.cut_to(2).build(device).eval()
            with running(side), _accelerated(shallow):
                self._generate(shallow, self._prompt(shallow, LONG + SHORT), LONG)
            opreg.wait_for_kernels()
            return
        side = EAGER if side in (FIRST_CALL, GENERATE_BATCH) else side
        with _weights(model, device, shared=True), running(side):
            self._generate(model, self._prompt(model, STAMPED)[:, :SHORT], 2, **self._cache(side))

    def measure(self, device: torch.device, sides: Sequence[str]) -> Outcomes:
        model = _without_weights(self.architecture, device)
        with _weights(model, device), undisturbed():
            for side in sides:
                yield side, attempt(self._checked, model, side)

    def _checked(self, model: Any, side: str) -> Result:
        timed = {FIRST_CALL: self._first_call, GENERATE_BATCH: self._batched}
        timed |= dict.fromkeys((EAGER, COMPILE), self._stamped)
        with running(side):
            result, row, count = timed.get(side, self._by_difference)(model, side)
        if side != EAGER:
            rank = SAMPLING["top_k"] if self.is_sampled else 1
            with running(EAGER):
                result["shortfall"] = shortfall(model, row, count, int(rank))
        return result

    # Each of these gives a result, the first row's text, and how many of its tokens are new.

    def _by_difference(self, model: Any, side: str) -> tuple[Result, Tensor, int]:
        """Between a long call and a short one. Noting each token's time would make opreg wait."""
        prompt, differences = self._prompt(model, LONG + SHORT), []
        with _accelerated(model):
            with opreg.record() as log:
                self._generate(model, prompt, SHORT)
            self._generate(model, prompt, LONG)
            opreg.wait_for_kernels()
            for _round in range(1 if prompt.numel() >= LARGE_PREFILL else 3):
                long, text = self._time(model, prompt, LONG)
                differences.append(long - self._time(model, prompt, SHORT)[0])
        result: Result = {"seconds": median(differences) / (LONG - SHORT)}
        if reasons := {
            row.reason for row in log.rows if (row.op, row.path) == ("generate", "native")
        }:
            result["note"] = f"not captured: {'; '.join(sorted(reasons))}"
        return result, text[0], LONG

    def _first_call(self, model: Any, side: str) -> tuple[Result, Tensor, int]:
        prompt = self._prompt(model, LONG + SHORT)
        with _accelerated(model):
            first, text = self._time(model, prompt, LONG)
            opreg.wait_for_kernels()
            later = min(self._time(model, prompt, LONG)[0] for _ in range(2))
        return {"seconds": first - later}, text[0], LONG

    def _stamped(self, model: Any, side: str) -> tuple[Result, Tensor, int]:
        """The ordinary loop waits for each token, so the host's clock tells their times."""
        stamps = []

        def stamp(_: Tensor, scores: Tensor) -> Tensor:
            stamps.append(perf_counter())
            return scores

        prompt, options = self._prompt(model, STAMPED), self._cache(side)
        with _experts_chosen(model if side == EAGER else nn.Module()) as chosen:
            text = self._generate(model, prompt, STAMPED, logits_processor=[stamp], **options)
        result = {"seconds": _interval(stamps)}
        if side == EAGER:
            steps = [len(each.unique()) for each in chosen if len(each) == self.batch]
            result["bytes"] = self._bytes_read(model, mean(steps or [0]))
        return result, text[0], STAMPED

    def _batched(self, model: Any, side: str) -> tuple[Result, Tensor, int]:
        from transformers import ContinuousBatchingConfig, GenerationConfig

        prompt = self._prompt(model, STAMPED)
        count = STAMPED + ceil(prompt.numel() / BATCHED_TOKENS)  # prompts are let in by turns
        blocks = 2 * self.batch * ceil((self.context + count) / PAGE) + 16
        outputs = model.generate_batch(
            prompt.tolist(),
            GenerationConfig(max_new_tokens=count, eos_token_id=-1, **self._choice),
            ContinuousBatchingConfig(num_blocks=blocks, max_batch_tokens=BATCHED_TOKENS),
            record_timestamps=True,
        ).values()
        if errors := [each.error for each in outputs if each.error] or len(outputs) < self.batch:
            raise RuntimeError(f"generate_batch lost requests: {errors}")
        start = max(each.timestamps[0] for each in outputs)
        first = min(outputs, key=lambda each: each.timestamps[-1])
        stamps = [stamp for stamp in first.timestamps if stamp >= start]  # of the whole batch
        text = prompt.new_tensor(first.prompt_ids + first.generated_tokens)
        return {"seconds": _interval(stamps)}, text, count

    @property
    def _choice(self) -> dict[str, Any]:
        return SAMPLING if self.is_sampled else {"do_sample": False}

    def _cache(self, side: str) -> dict[str, Any]:
        static = {"cache_implementation": "static", "max_cache_len": self.context + STAMPED // 2}
        return static if side == COMPILE else {}

    def _prompt(self, model: Any, new_tokens: int) -> Tensor:
        shape = self.batch, self.context - new_tokens // 2
        random = torch.Generator().manual_seed(0)
        return torch.randint(model.config.vocab_size, shape, generator=random).to(model.device)

    def _generate(self, model: Any, prompt: Tensor, count: int, **options: Any) -> Tensor:
        options |= {"min_new_tokens": count, "max_new_tokens": count} | self._choice
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, pad_token_id=0, **options)

    def _time(self, model: Any, prompt: Tensor, count: int) -> tuple[float, Tensor]:
        torch.manual_seed(0)
        started = now(model.device)
        text = self._generate(model, prompt, count)
        return now(model.device) - started, text

    def _bytes_read(self, model: Any, experts: float) -> float:
        """By a step that uses so many of a layer's experts: the weights, and the cache."""
        config = model.config
        weights = model.lm_head.weight.nbytes + sum(
            weight.nbytes * (experts / len(weight) if ".experts." in name else 1)
            for name, weight in model.get_decoder().layers.named_parameters()
        )
        token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        return weights + self.batch * self.context * token * model.dtype.itemsize


def _interval(stamps: list[float]) -> float:
    return median(later - earlier for earlier, later in pairwise(stamps[SETTLING:]))


@torch.no_grad()
def shortfall(model: Any, text: Tensor, count: int, rank: int = 1) -> float:
    """How far the last tokens' logits fall short of the `rank` best, as a share, on average.

    Tokens alone cannot be compared in bf16: rounding breaks a near tie, and the texts then part.
    """
    logits = model(text[None, :-1], logits_to_keep=count, use_cache=False).logits[0].float()
    chosen = logits.gather(1, text[-count:, None])[:, 0]
    return (1 - chosen / logits.topk(rank).values[:, -1]).clamp(min=0).mean().item()


@contextmanager
def _accelerated(model: Any) -> Iterator[None]:
    opreg.accelerate(model)
    try:
        yield
    finally:
        opreg.restore(model)


@contextmanager
def _experts_chosen(model: nn.Module) -> Iterator[list[Tensor]]:
    chosen: list[Tensor] = []
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                hook = module.register_forward_pre_hook(lambda _, args: chosen.append(args[1]))
                hooks.enter_context(hook)
        yield chosen


@cache
def _without_weights(architecture: Architecture, device: torch.device) -> Any:
    """A process keeps its model, and what was compiled for it, while others use the card."""
    alike: dict[tuple[torch.Size, torch.dtype], Tensor] = {}

    def share(_module: nn.Module, _name: str, weight: nn.Parameter) -> None:
        weight.data = alike.setdefault((weight.shape, weight.dtype), weight.data)

    with nn.modules.module.register_module_parameter_registration_hook(share):
        model = architecture.build(device).eval()
    _drop_weights(model)
    return model


def _drop_weights(model: Any) -> None:
    for weight in model.parameters():
        weight.data = weight.new_zeros(()).expand(weight.shape)


@contextmanager
def _weights(model: Any, device: torch.device, shared: bool = False) -> Iterator[None]:
    """If `shared`, those of one shape have one storage, so that many models fit on the card."""

    def new(shape: torch.Size, dtype: torch.dtype) -> Tensor:
        weight = torch.empty(shape, dtype=dtype, device=device)
        return (
            weight.normal_(0, model.config.initializer_range) if len(shape) > 1 else weight.fill_(1)
        )

    torch.manual_seed(0)
    make = cache(new) if shared else new
    try:
        for weight in model.parameters():
            weight.data = make(weight.shape, weight.dtype)
        yield
    finally:
        _drop_weights(model)


def _jobs() -> Iterator[Decoding]:
    """The most telling first."""
    goals = {LLAMA_8B: 1.2, LLAMA_1B: 1.7, QWEN_MOE.cut_to(16): 2.0}
    in_both_modes = (EAGER, OPREG, INVARIANT)
    with_rivals = (*in_both_modes, COMPILE, GENERATE_BATCH)
    for model, goal in goals.items():
        yield Decoding(model, 1, 300, False, (*with_rivals, FIRST_CALL), goal, is_headline=True)
    for model in goals:
        yield Decoding(model, 16, 300, False, with_rivals, 1.45 if model == LLAMA_8B else None)
    yield from (Decoding(model, 1, 300, is_sampled=True) for model in goals)
    yield from (Decoding(model, 64, 300, sides=in_both_modes) for model in goals)
    adapted = LLAMA_1B.with_lora(16)
    yield from (Decoding(adapted, batch, 300, sides=in_both_modes) for batch in (1, 16, 64))
    for batch, context, is_sampled in ((128, 300, False), (1, 32_000, False), (16, 300, True)):
        yield from (Decoding(model, batch, context, is_sampled) for model in goals)
    yield from (Decoding(model, 16, 4000, sides=(EAGER, OPREG)) for model in goals)


JOBS = tuple(_jobs())
