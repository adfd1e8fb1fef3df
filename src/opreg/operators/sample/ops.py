"""Plan `sample`. Its settings choose among the launches, and are plain arguments of those."""

from __future__ import annotations

from math import inf
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.references import INDICES
from opreg.blocks.row_tiles import KERNEL_FLOATS
from opreg.core.chain import chained
from opreg.core.geometry import cdiv, dense_like
from opreg.core.launching import launch
from opreg.core.op import Target, powers_of_two
from opreg.core.plan import INT32_LIMIT, Decline, Launch, Plan, TensorSpec
from opreg.core.values import below, own
from opreg.operators.sample import choice, floors, reference
from opreg.operators.sample.keys import ID_MASK
from opreg.operators.sample.reference import Settings
from opreg.runtime.custom_op import custom_op
from opreg.runtime.samples import FP32, random, samples

SETTINGS = {
    "BLOCK": powers_of_two(256, 8192),
    "num_warps": (2, 4, 8, 16),
    "TASKS_PER_CORE": range(1, 33),
    "LANES": powers_of_two(64, 2048),  # of the list, and the warps that bisect it
    "list_warps": (1, 2, 4, 8, 16),
}
SPARSE = 4  # groups for each token that is kept, from which on their maxima bound the floor closely
BUFFER_BYTES = 96  # for each token of a block, where a core manages its own buffer
NEGLIGIBLE = 1e-4  # of a row's probability


class _Draft:
    """The kernels share their parameters' names, so each is set once."""

    def __init__(self, target: Target, config: Any, logits: TensorSpec) -> None:
        self.limits, self.config, self.logits = target.device.limits, config, logits
        self.block = self.limits.lanes_within(config["BLOCK"], BUFFER_BYTES)
        self.rows, self.vocabulary = logits.shape
        self.blocks = cdiv(self.vocabulary, self.block)
        self.launches: list[Launch] = []
        self.scratch: list[TensorSpec] = []
        self.values: dict[str, Any] = {"blocks": self.blocks, "vocabulary": self.vocabulary}
        self.values |= {"BLOCK": self.block, "LANES": config["LANES"], "faults": None}
        self.values |= dict.fromkeys(("scores", "maxima", "floors", "spared", "winners"))

    def allocate(self, dtype: torch.dtype, **each_row: int) -> None:
        for name, length in each_row.items():
            self.scratch.append(_new(self.logits, dtype, self.rows * length))
            self.values[name] = self.scratch[-1]

    def name(self, tensor: TensorSpec | None, *names: str) -> None:
        """The tensor's parameter, then those of its strides."""
        dims = zip(*tensor[:2]) if tensor else [(1, 0)] * len(names)
        self.values |= zip(names, (tensor, *[stride if size > 1 else 0 for size, stride in dims]))

    def launch(self, kernel: Any, blocks: int, warps: int = 0, **own: Any) -> None:
        """Over so many `blocks` of each row. A `span` of them shares the work of a task's start."""
        span, most = 1, self.limits.cores * self.config["TASKS_PER_CORE"]
        if "span" in kernel.arg_names:
            span = cdiv(blocks, max(1, most // self.rows))
        tasks = self.rows * cdiv(blocks, span)
        values = self.values | own | {"tasks": tasks, "span": span}
        arguments = {name: values[name] for name in kernel.arg_names}
        if any(isinstance(each, int) and each >= INT32_LIMIT for each in arguments.values()):
            raise Decline("a stride or a count needs 64 bits")
        programs = min(tasks, self.limits.cores) if self.limits.has_few_cores else tasks
        warps = warps or self.config["num_warps"]
        self.launches.append(launch(kernel, programs, **arguments, num_warps=warps, wide=False))

    def search(self, into: str, count: int, share: float) -> None:
        """For the floor that keeps `count` tokens, if given, and drops `share` of their weight."""
        source, width = "scores", self.blocks * self.block
        if 0 < count * SPARSE * choice.GROUP.value <= self.vocabulary:
            source, width = "maxima", width // choice.GROUP.value
        tallied = cdiv(width, self.block)
        self.values |= {"source": self.values[source], "width": width, "tallied": tallied}
        self.values |= {"count": count, "share": share, "keeps_ties": int(into == "floors")}
        for done in range(floors.PASSES.value):
            self.launch(floors.sample_tally_kernel, tallied, done=done)
        self.launch(floors.sample_list_kernel, self.blocks)
        warps = self.config["list_warps"]
        self.launch(floors.sample_floor_kernel, 1, warps, floors=self.values[into])

    def filter(self, settings: Settings) -> None:
        count = settings.top_k and max(settings.top_k, settings.min_keep)
        count = count if count < self.vocabulary else 0
        has_floors = count > 0 or settings.top_p < 1
        has_spared = settings.min_keep > 1 and (settings.top_p < 1 or settings.min_p > 0)
        self.values |= {"has_floors": int(has_floors), "has_spared": int(has_spared)}
        if has_floors or has_spared:
            if self.limits.has_few_cores:
                raise Decline("the search scatters, which a chip with few cores does not")
            records = floors.PASSES.value * (self.blocks + 1)
            self.allocate(FP32, tallies=records * floors.DIGITS.value)
            self.allocate(torch.int32, lengths=1, lists=self.blocks * self.block)
        if has_floors:
            self.search("floors", count, 1 - settings.top_p)
        if has_spared:
            self.search("spared", min(settings.min_keep, self.vocabulary), 0.0)


def _new(like: TensorSpec, dtype: torch.dtype, *shape: int) -> TensorSpec:
    return dense_like(like, shape)._replace(dtype=dtype)


def _check(logits: TensorSpec, noise: TensorSpec | None, *ids: TensorSpec | None) -> None:
    if len(logits.shape) != 2 or logits.dtype not in KERNEL_FLOATS or not logits.shape[1]:
        raise Decline("the logits are not rows of fp16, bf16 or fp32")
    if logits.shape[1] > ID_MASK.value or logits.shape[1] * logits.strides[1] >= INT32_LIMIT:
        raise Decline("the rows are too long")
    if noise and not (noise.shape == logits.shape and noise.dtype == FP32 and noise.contiguous):
        raise Decline("the noise is not contiguous fp32, of the logits' shape")
    for each, outer in zip(ids, (logits.shape[:1], ())):
        is_due = isinstance(each, TensorSpec) and each.shape and each.shape[:-1] == outer
        if each is not None and not (is_due and each.dtype in INDICES):
            raise Decline("the ids have another shape or dtype than is due")


def _near_ties(ours: list[Tensor], native: list[Tensor], *_: Any) -> None:
    """Sums in another order move top-p's floor past a few tokens of no weight."""
    for mine, theirs in zip(ours[1:], native[1:]):
        disputed = (mine == -inf) != (theirs == -inf)
        weight = (torch.maximum(mine, theirs).softmax(1) * disputed).sum(1, keepdim=True)
        mine.copy_(theirs.where(disputed & (weight < NEGLIGIBLE), mine))


_TOKENS = below(lambda a: a.logits.shape[1])


# fmt: off
@custom_op(
    reference.sample, reference.fake, classes=("greedy", "drawn"), settings=SETTINGS,
    invariant=True, ambiguous=_near_ties,
    falls_back_on="fp64; 2**24 tokens or more; top-k and top-p where cores are few",
    valid={"noise": lambda noise, _: own(noise).exponential_(), "seen": _TOKENS, "banned": _TOKENS},
)
def sample(
    target: Target, logits: TensorSpec, noise: TensorSpec | None, seen: TensorSpec | None,
    banned: TensorSpec | None, penalty: float, temperature: float, top_k: int, top_p: float,
    min_p: float, min_keep: int, with_scores: bool,
) -> Plan:
    # fmt: on
    _check(logits, noise, seen, banned)
    settings = Settings(penalty, temperature, top_k, top_p, min_p, min_keep)
    if fault := settings.fault():
        raise Decline(fault)
    tokens, shape_class = _new(logits, torch.int64, logits.shape[0]), "drawn" if noise else "greedy"
    kept = _new(logits, FP32, *logits.shape) if with_scores else None
    if not tokens.numel:
        return Plan(tokens, extras=(kept,), returned=1)

    draft = _Draft(target, target.config(shape_class), logits)
    draft.name(logits, "logits", "pitch", "step")
    draft.name(seen, "seen", "seen_pitch", "seen_step")
    draft.name(banned, "banned", "banned_step")
    draft.values |= {
        "seen_count": seen.shape[1] if seen else 0,
        "banned_count": banned.shape[0] if banned else 0,
        "penalty": float(penalty),
        "inverse_penalty": 1 / penalty,
        "inverse_temperature": 1 / temperature if noise else 1.0,
    }
    draft.allocate(torch.int64, leaders=draft.blocks)
    if noise or seen or banned or kept:
        draft.allocate(FP32, scores=draft.blocks * draft.block)
    if noise:
        draft.allocate(FP32, maxima=draft.blocks * draft.block // choice.GROUP.value)
        draft.allocate(torch.int64, floors=1, spared=1, winners=draft.blocks)
    draft.launch(choice.sample_score_kernel, draft.blocks)
    if noise or kept:
        draft.filter(settings if noise else Settings())
        draft.launch(
            choice.sample_race_kernel, draft.blocks, noise=noise, kept=kept, min_p=float(min_p)
        )
    winners = draft.values["winners" if noise else "leaders"]
    draft.launch(choice.sample_pick_kernel, 1, warps=1, winners=winners, tokens=tokens)
    size, extras = logits.numel * logits.dtype.itemsize, (kept, *draft.scratch)
    return Plan(tokens, chained(target, draft.launches), shape_class, size, None, extras, 1)


_KINDS = {
    "greedy": Settings(),
    "temperature": Settings(1.0, 0.7),
    "top-k": Settings(1.1, 0.7, 50, 0.9),
    "top-p": Settings(1.0, 0.8, 0, 0.95),
}


@samples(
    sample,
    tune=[("greedy",), ("top-k",), ("temperature",)],
    bench=[(rows, kind, 128256) for kind in _KINDS for rows in (1, 128)],
    cost=8,
)
def tokens(rows: int, kind: str = "greedy", vocabulary: int = 4000) -> tuple[Any, ...]:
    noise = None if kind == "greedy" else torch.empty(rows, vocabulary, dtype=FP32).exponential_()
    seen = None if _KINDS[kind].penalty == 1 else torch.randint(vocabulary, (rows, 300))
    return 3 * random(rows, vocabulary), noise, seen, None, *_KINDS[kind], False
