"""Run a call again with its padding, for whoever wants what stock would have given there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn

from opreg.core.torch_private import flattened, version_of
from opreg.models.padding.masks import UNCACHED
from opreg.models.padding.state import State
from opreg.models.swap import autocast_dtype

TOO_LATE = (
    "opreg.accelerate computes what a training step gives at its padding when that is first read,"
    " and the model has changed since this step. Read it before the optimizer's step, or call"
    " opreg.accelerate(model, drop_padding=True) to get zeros there."
)
_SMALL = 2**24  # elements, which cost nothing to copy
_SAMPLED = 4096  # elements of a weight


class Weights:
    """Those that a call trains, and enough of their values to have them back or to miss them."""

    def __init__(self, state: State, head: list[Tensor]) -> None:
        self.state, self.own = state, state.parameters()
        everything = self.own + head
        self.trained = [*{id(each): each for each in everything if each.requires_grad}.values()]
        # Logits outlast the optimizer's step if `lm_head` is frozen. So must their padding.
        head_trains = any(each.requires_grad for each in head)
        self.copies = not head_trains and (
            (count := _count(self.trained)) <= _SMALL or 4 * count <= _count(everything)
        )
        is_plain = {*map(type, self.trained)} <= {nn.Parameter}
        self.can_wait = is_plain and (head_trains or self.copies)
        self.marked = self.trained if is_plain else []

    def marks(self) -> tuple[list[int], Tensor | None]:
        """Fused optimizers and writes through `.data` leave no trace but in the values."""
        with torch.no_grad():
            if self.copies:
                return [], _joined(self.marked)
            samples = [each.flatten()[:_SAMPLED] for each in self.marked[-2:]]
            return [*map(version_of, self.marked)], _joined(samples)

    @contextmanager
    def as_marked(self, versions: list[int], values: Any) -> Iterator[None]:
        versions_now, values_now = self.marks()
        is_same = values is None or _same_bits(values, values_now)
        is_replaced = any(map(is_not, self.own, self.state.parameters()))
        if is_replaced or versions != versions_now or not (is_same or self.copies):
            raise RuntimeError(TOO_LATE)
        changed = [] if is_same else self.marked
        data = [each.data for each in changed]
        try:
            if changed:
                parts = zip(values.split([*map(Tensor.numel, data)]), data)
                _set(changed, "data", [old.view_as(now).to(now, copy=True) for old, now in parts])
            yield
        finally:
            _set(changed, "data", data)


class Replay:
    """The arguments of a call and its surroundings, taken before it runs."""

    def __init__(
        self,
        call: Callable[[dict[str, Any]], Any],
        arguments: dict[str, Any],
        weights: Weights,
        like: Tensor,
        draws: bool,
    ) -> None:
        self.call, self.weights, self.state = call, weights, weights.state
        self.inputs = [each for each in arguments.values() if _needs_grad(each)]
        self.arguments = {name: _kept(each) for name, each in arguments.items()}
        self.versions, self.marks = [*map(version_of, self.inputs)], weights.marks()
        self.device, self.autocast = like.device, autocast_dtype(like)
        self.has_grad = torch.is_grad_enabled()
        self.random = _random_state(self.device) if draws else None
        self.output: Any = None
        self.pending: list[tuple[Callable[[Any], Tensor], Tensor]] = []

    @contextmanager
    def as_it_was(self) -> Iterator[None]:
        modules: list[Any] = [each() for each in self.state.modules]
        if None in modules or self.versions != [*map(version_of, self.inputs)]:
            raise RuntimeError(TOO_LATE)
        with ExitStack() as undo:
            undo.callback(_set, modules, "training", [each.training for each in modules])
            _set(modules, "training", [each["training"] for each in self.state.attributes])
            if not self.state.computes_alike(modules):
                raise RuntimeError(TOO_LATE)
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(self.weights.as_marked(*self.marks))
            is_on = self.autocast is not None
            undo.enter_context(torch.autocast(self.device.type, self.autocast, is_on, False))
            if self.random is not None:
                undo.callback(_set_random_state, _random_state(self.device), self.device)
                _set_random_state(self.random, self.device)
            yield

    def values(self) -> Any:
        """The stack's output, which is computed once. Call it `as_it_was`, without gradients."""
        if self.output is None:
            self.output = self.call(self.arguments | UNCACHED)
        return self.output

    def cache(self, name: str) -> Any:
        with self.as_it_was(), torch.set_grad_enabled(self.has_grad):
            return self.call(self.arguments | {"return_dict": True})[name]

    def anchor(self) -> Tensor | None:
        """Through it, the gradients in `pending` reach the weights and the inputs."""
        leaves = *self.weights.trained, *self.inputs
        return _Anchor.apply(self, *leaves) if leaves and self.has_grad else None

    def gradients(self) -> tuple[Tensor | None, ...]:
        (pending, self.pending), goes_on = (self.pending, []), torch.is_grad_enabled()
        # Cut off, or a gradient would go on from an input to a weight, and get there twice.
        cut = {
            n: it.detach().requires_grad_() for n, it in self.arguments.items() if _needs_grad(it)
        }
        with self.as_it_was():
            with torch.enable_grad():
                output = self.call(self.arguments | cut | UNCACHED)
                ends, grads = [of(output) for of, _ in pending], [grad for _, grad in pending]
            leaves = *self.weights.trained, *cut.values()
            with torch.autocast(self.device.type, enabled=False):
                return torch.autograd.grad(ends, leaves, grads, goes_on, goes_on, allow_unused=True)


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, *leaves: Tensor) -> Tensor:
        ctx.replay, ctx.count = replay, len(leaves)
        ctx.set_materialize_grads(False)
        return leaves[0].new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[Tensor | None, ...]:
        return None, *(ctx.replay.gradients() if ctx.replay.pending else [None] * ctx.count)


def _needs_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _kept(value: Any) -> Any:
    """A data loader may fill the same buffers again."""
    return value.clone() if isinstance(value, Tensor) and not value.requires_grad else value


def _count(tensors: list[Tensor]) -> int:
    return sum(map(Tensor.numel, tensors))


def _joined(tensors: list[Tensor]) -> Tensor | None:
    """A copy."""
    return flattened([*tensors, tensors[0].new_empty(0)]) if tensors else None


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_random_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def _same_bits(one: Tensor, other: Any) -> bool:
    return torch.equal(one.view(torch.uint8), other.to(one.device).view(torch.uint8))


def _set(owners: list[Any], name: str, values: list[Any]) -> None:
    for owner, value in zip(owners, values):
        setattr(owner, name, value)
