"""Find out whether a stack's tokens meet only in attention, by running a ghost of it."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from threading import Thread
from typing import Any

import torch
from torch import Tensor, nn

from opreg.models.attending import Attend, Mask, can_stand_in, is_sdpa, terms_of
from opreg.models.padding import masks
from opreg.models.padding.ghost import Ghosts
from opreg.models.padding.request import setting
from opreg.models.padding.rowwise import (
    BATCH,
    LENGTH,
    HiddenSizes,
    Origins,
    Rowwise,
    counts_tokens,
    tensors_in,
)
from opreg.models.padding.state import PLAIN_VALUES, frozen
from opreg.models.stock import Unknown

Arguments = dict[str, Any]
Shape = tuple[int, int]  # the batch and the length


@dataclass
class Findings:
    """What holds for every call of one form."""

    why_not: str = ""  # if its tokens may meet elsewhere. Nothing below then counts.
    has_noise: bool = False  # which would fall on other tokens if they were packed
    adapters_draw: bool = False  # random numbers, as they would with the padding
    attention_draws: bool = False  # and so does that
    counts_positions: bool = False  # whether missing `position_ids` stand for 0, 1, 2 and so on
    follows_longest: bool = False  # whether the rotary embedding depends on the greatest position
    takes_spans: bool = True  # whether `fused.attention` can stand in everywhere
    is_sdpa: bool = True
    blind_is_zero: bool = True  # what a query gets that sees no key. Eager's sees all, or none.
    largest_head: int = 0
    outputs: set[str] = field(default_factory=set)


def is_per_token(name: str, value: Any, shape: Shape) -> bool:
    if not isinstance(value, Tensor):
        return False
    if name == "position_ids":  # which may have several planes, and be shared by the batch
        return value.shape[-2:] in (shape, (1, shape[1]))
    return value.shape[:2] == shape


def form_of(arguments: Arguments, shape: Shape) -> tuple[Any, ...]:
    """Leaves out what changes from step to step."""
    forms = [(name, _form(name, value, shape)) for name, value in arguments.items()]
    return torch.is_grad_enabled(), *forms


def _form(name: str, value: Any, shape: Shape) -> Any:
    if is_per_token(name, value, shape):
        return value.dtype, value.shape[:-2] if name == "position_ids" else value.shape[2:]
    if isinstance(value, Tensor):
        return value.dtype, value.dim(), value.shape[:1] == (1,)
    if isinstance(value, list | tuple):
        if next(tensors_in(value), None) is None:  # such as the texts of a batch
            return frozenset(map(type, value))
        return tuple(_form("", each, shape) for each in value)
    return value if isinstance(value, bool | str) else type(value)


def survey(
    forward: Callable[..., Any],
    stack: nn.Module,
    arguments: Arguments,
    shape: Shape,
    training: bool | None = None,
) -> Findings:
    """`forward` is the stack's, with the mask makers of `masks`. The arguments have no cache."""
    # No autocast, mode or checkpoint of the caller's reaches another thread.
    # An executor would refuse once the main thread has ended, though others still train or serve.
    found = [Findings("opreg could not start a thread to look at it")]
    given = forward, stack, arguments, shape, training, torch.is_grad_enabled()
    thread = Thread(target=lambda: found.append(_survey(*given)))
    with suppress(RuntimeError):
        thread.start()
        thread.join()
    return found[-1]


def _survey(
    forward: Any, stack: Any, arguments: Arguments, shape: Shape, training: Any, has_grad: bool
) -> Findings:
    names: dict[Any, str] = {}
    try:
        ghosts = Ghosts(stack, training)
        names, findings = ghosts.names, Findings()
        findings.follows_longest = ghosts.follows_longest
        findings.adapters_draw = ghosts.adapters_draw
        before = [frozen(_public(each)) for each in names]
        with torch.set_grad_enabled(has_grad), torch.device("meta"):
            run = partial(forward, ghosts.root)
            _run_rowwise(run, arguments, shape, findings)
            if arguments.get("position_ids") is None:
                findings.counts_positions = _counts_positions(run, arguments, shape)
        for name in ("hidden_states", "router_logits"):
            asked = arguments.get(f"output_{name}", getattr(stack.config, f"output_{name}", None))
            if asked and name not in findings.outputs:
                return Findings(f"another model collects its {name}")
        for ghost, was in zip(names, before):
            if was != _public(ghost):
                return Findings(f"{names[ghost] or 'it'} keeps something of each call")
    except Exception as error:
        return Findings(_explained(error, names) if names else str(error))
    return findings


def _public(module: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in vars(module).items() if "hook" not in name}


def _explained(error: Exception, names: dict[Any, str]) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    selves = [frame.f_locals.get("self") for frame in frames]
    found = [names[each] for each in selves if isinstance(each, nn.Module) and each in names]
    if any("recurrent" in frame.f_code.co_name for frame in frames):
        return "it has recurrent or convolutional layers, which mix positions"
    reason = error if isinstance(error, Unknown) else "does something that opreg cannot follow"
    return f"{(found[-1] if found else '') or 'it'} {reason}"


def _ghost_arguments(arguments: Arguments, shape: Shape, new: Shape, mode: Origins) -> Arguments:
    def ghost(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(ghost("", each) for each in value)
        if isinstance(value, PLAIN_VALUES):
            return value
        if type(value) is not Tensor:
            raise Unknown(f"is given a {type(value).__name__}")
        sizes: tuple[int, ...] = value.shape
        if is_per_token(name, value, shape):
            sizes = (*sizes[:-2], *new) if name == "position_ids" else (*new, *sizes[2:])
        return mode.mark(torch.empty(sizes, dtype=value.dtype), name)

    return {name: ghost(name, value) for name, value in arguments.items()}


class _Witness(Mask):
    """Stands for every mask, and notes what the attention functions are asked to do."""

    def __init__(self, findings: Findings, mode: Rowwise, has_mask: bool) -> None:
        self.findings, self.mode, self.is_used = findings, mode, False
        self.origin = "attention_mask" if has_mask else None

    def make(self, maker: Any, options: Arguments) -> Mask:
        mask = options.get("attention_mask")
        is_given = mask is None if self.origin is None else self.mode.origin_of(mask) == self.origin
        if masks.has_overlay(options) or not is_given:
            raise Unknown("makes a mask of its own")
        return self

    def attend(
        self, stock: Attend, module: Any, q: Tensor, k: Tensor, v: Tensor, options: Arguments
    ) -> tuple[Tensor, None]:
        home = getattr(stock, "__globals__", {}).get("__name__", "")
        if not (is_sdpa(stock) or home.startswith("transformers.models.")):
            raise Unknown("has an attention function that opreg does not know")
        sizes = [[size.__index__() for size in each.shape] for each in (q, k, v)]
        if any(len(each) != 4 or each[::2] != [BATCH, LENGTH] for each in sizes):
            raise Unknown("attends over something other than its tokens")
        for name, value in options.items():
            per_token = any(
                counts_tokens(n.__index__()) for it in tensors_in(value) for n in it.shape
            )
            if per_token and not (self.mode.origin_of(value) and name not in _read_by(stock)):
                raise Unknown(f"gives its attention a {name}")
        found, self.is_used = self.findings, True
        found.attention_draws |= bool(options.get("dropout"))
        found.takes_spans &= can_stand_in(stock, module, options)
        found.is_sdpa &= is_sdpa(stock)
        has_sinks = terms_of(stock, module, options).get("sinks") is not None
        found.blind_is_zero &= is_sdpa(stock) or has_sinks
        found.largest_head = max(found.largest_head, sizes[0][3], sizes[2][3])
        return q.new_empty(BATCH, LENGTH, sizes[0][1], sizes[2][3]), None


def _read_by(function: Any) -> tuple[Any, ...]:
    code = inspect.unwrap(function).__code__
    return code.co_varnames + code.co_consts


def _run_rowwise(run: Any, arguments: Arguments, shape: Shape, findings: Findings) -> None:
    mode = Rowwise()
    mask = arguments.get("attention_mask")
    witness = _Witness(findings, mode, has_mask := getattr(mask, "shape", None) == shape)
    given = arguments | {"attention_mask": mask if has_mask else None}
    if given.get("position_ids") is None:
        given["position_ids"] = torch.empty(shape, dtype=torch.long)
    given = _ghost_arguments(given, shape, (BATCH, LENGTH), mode)
    if isinstance(mask, dict):
        given["attention_mask"] = dict.fromkeys(mask, witness)
    with setting(masks.maker, witness.make), mode, HiddenSizes(mode):
        output = run(**given)
    if not witness.is_used:
        raise Unknown("has no attention that takes its mask")
    if not isinstance(output, dict) or "last_hidden_state" not in output:
        raise Unknown("returns no last_hidden_state")
    for each in tensors_in(dict(output)):
        if each.shape[:2] != (BATCH, LENGTH) and (each.dim(), len(each)) != (2, BATCH * LENGTH):
            raise Unknown("returns something other than a row for each token")
    findings.has_noise = mode.draws
    findings.outputs = set(output)


class _Reached(Exception):
    """Ends a run where the positions are known, and says whether they are a count from zero."""


def _local(name: str, frame: Any) -> Any:
    """That variable of the innermost function that takes it, from this frame outwards."""
    while name not in frame.f_code.co_varnames:
        frame = frame.f_back
    return frame.f_locals[name]


def _counts_positions(run: Any, arguments: Arguments, shape: Shape) -> bool:
    mode, length = Origins(), 7

    def stop(maker: Any, options: Arguments) -> None:
        # A stack with several planes of positions gives its mask none.
        positions = _local("position_ids", inspect.currentframe())
        raise _Reached(mode.origin_of(positions) == "count" and positions.shape[-1] == length)

    with suppress(Exception):
        given = _ghost_arguments(arguments | {"attention_mask": None}, shape, (2, length), mode)
        given["attention_mask"] = torch.empty(2, length, dtype=torch.long)
        try:
            with setting(masks.maker, stop), mode:
                run(**given)
        except _Reached as reached:
            return reached.args[0]
    return False
