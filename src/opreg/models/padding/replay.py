"""Run a call again with its padding, for whoever wants what stock would have given there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from opreg.core.torch_private import flattened, version_of
from opreg.models.padding.state import State
from opreg.models.swap import PLAIN, autocast_dtype

TOO_LATE = (
    "opreg.accelerate computes what a training step gives at its padding when that is first read,"
    " and the model has changed since this step. Read it before the optimizer's step, or call"
    " opreg.accelerate(model, drop_padding=True) to get zeros there."
)
_SAMPLED = 4096  # elements of a weight


def can_copy(trained: list[Tensor], parameters: list[Tensor]) -> bool:
    """As of adapters. Their outputs can then still be read after the optimizer's step."""
    return 4 * sum(map(Tensor.numel, trained)) <= sum(map(Tensor.numel, parameters))


class Replay:
    """The arguments of a call, and enough of the weights to have them back or to miss them."""

    def __init__(
        self,
        call: Callable[[dict[str, Any]], Any],
        arguments: dict[str, Any],
        state: State,
        trained: list[Tensor],
        copies: bool,
        like: Tensor,
    ) -> None:
        self.call, self.state, self.weights = call, state, trained
        self.inputs = [each for each in arguments.values() if _needs_grad(each)]
        self.arguments = {name: _kept(each) for name, each in arguments.items()}
        self.modes = [each["training"] for each in state.attributes]
        self.device, self.autocast = like.device.type, autocast_dtype(like)
        self.has_grad, self.copies = torch.is_grad_enabled(), copies
        self.marks = self._marks()
        self.output: Any = None
        self.pending: list[tuple[Callable[[Any], Tensor], Tensor]] = []

    def _marks(self) -> tuple[list[int], Tensor | None]:
        """Fused optimizers and writes through `.data` leave no trace but in the values."""
        weights = [each for each in self.weights if type(each) in PLAIN]
        versions = [*map(version_of, self.inputs if self.copies else weights + self.inputs)]
        with torch.no_grad():
            if not self.copies:
                weights = [each.flatten()[:_SAMPLED].float() for each in weights[-2:]]
            return versions, flattened(weights).clone() if weights else None

    @contextmanager
    def as_it_was(self) -> Iterator[None]:
        (versions, values), (versions_now, values_now) = self.marks, self._marks()
        is_same = values is None or (values_now is not None and _same_bits(values, values_now))
        modules: list[Any] = [each() for each in self.state.modules]
        if versions != versions_now or not (is_same or self.copies) or None in modules:
            raise RuntimeError(TOO_LATE)
        modes, data = [each.training for each in modules], [each.data for each in self.weights]
        try:
            _set(modules, "training", self.modes)
            if not self.state.has_attributes(modules):
                raise RuntimeError(TOO_LATE)
            if values is not None and not is_same:
                parts = zip(values.split([*map(Tensor.numel, data)]), data)
                _set(self.weights, "data", [old.view_as(now).to(now.dtype) for old, now in parts])
            is_on = self.autocast is not None
            with (
                torch.inference_mode(False),
                torch.autocast(self.device, self.autocast, is_on, False),
            ):
                yield
        finally:
            _set(modules, "training", modes)
            _set([] if is_same else self.weights, "data", data)

    def values(self, of: Callable[[Any], Tensor]) -> Tensor:
        """Of the stack's output, which is computed once."""
        with self.as_it_was(), torch.no_grad():
            if self.output is None:
                self.output = self.call(self.arguments | {"use_cache": False})
            return of(self.output).contiguous().clone()

    def cache(self, name: str) -> Any:
        with self.as_it_was(), torch.set_grad_enabled(self.has_grad):
            return self.call(self.arguments)[name]

    def anchor(self) -> Tensor | None:
        """Through it, the gradients in `pending` reach the weights and the inputs."""
        leaves = *self.weights, *self.inputs
        return _Anchor.apply(self, *leaves) if leaves and self.has_grad else None

    def gradients(self) -> tuple[Tensor | None, ...]:
        (pending, self.pending), goes_on = (self.pending, []), torch.is_grad_enabled()
        # Cut off, or a gradient would go on from an input to a weight, and get there twice.
        cut = {
            n: it.detach().requires_grad_() for n, it in self.arguments.items() if _needs_grad(it)
        }
        with self.as_it_was():
            with torch.enable_grad():
                output = self.call(self.arguments | cut | {"use_cache": False})
                ends, grads = [of(output) for of, _ in pending], [grad for _, grad in pending]
            leaves = *self.weights, *cut.values()
            with torch.autocast(self.device, enabled=False):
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


def _same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def _set(owners: list[Any], name: str, values: list[Any]) -> None:
    for owner, value in zip(owners, values):
        setattr(owner, name, value)
