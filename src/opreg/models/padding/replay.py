"""Run a call again with its padding, for whoever wants what stock would have given there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from opreg.core.torch_private import map_leaves, version_of
from opreg.models.logits import TooLate
from opreg.models.padding.masks import UNCACHED
from opreg.models.padding.rowwise import tensors_in
from opreg.models.padding.state import State
from opreg.models.padding.twin import twin_of
from opreg.models.padding.weights import Weights
from opreg.models.swap import autocast_dtype

TOO_LATE = (
    "opreg.accelerate computes what a training step gives at its padding when that is first read,"
    " and the model has changed since this step. Read it before the optimizer's step, or call"
    " opreg.accelerate(model, drop_padding=True) to get zeros there."
)


class Replay:
    """The arguments of a call and its surroundings, taken before it runs."""

    def __init__(
        self,
        forward: Callable[..., Any],  # the stack's stock one
        arguments: dict[str, Any],
        state: State,
        head: list[Tensor],
        like: Tensor,
        draws: bool,
    ) -> None:
        self.forward, self.state = forward, state
        self.stack = state.modules[0]()  # which the state alone would not keep alive
        self.weights = Weights(state.parameters(), head)
        self.inputs = [each for each in tensors_in(arguments) if each.requires_grad]
        self.arguments = {name: _kept(each) for name, each in arguments.items()}
        self.versions = [*map(version_of, self.inputs)]
        self.device, self.autocast = like.device, autocast_dtype(like)
        self.has_grad = torch.is_grad_enabled()
        self.random = _random_state(self.device) if draws else None
        self.output: Any = None
        self.pending: list[tuple[Callable[[Any], Tensor], Tensor]] = []

    @contextmanager
    def as_it_was(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(torch.inference_mode(False))
            is_on = self.autocast is not None
            undo.enter_context(torch.autocast(self.device.type, self.autocast, is_on, False))
            if self.random is not None:
                undo.callback(_set_random_state, _random_state(self.device), self.device)
                _set_random_state(self.random, self.device)
            yield

    def run(self, arguments: dict[str, Any]) -> tuple[Any, list[Tensor]]:
        """The stack's output, and what stood for the weights that train."""
        old = self.weights.of_the_call()
        if old is None or self.versions != [*map(version_of, self.inputs)]:
            raise TooLate(TOO_LATE)
        own = [old.get(id(each), each) for each in self.weights.own]
        if (twin := twin_of(self.state, own)) is None:
            raise TooLate(TOO_LATE)
        self.state.readers.note_replay()
        trained = [old.get(id(each), each) for each in self.weights.trained]
        return self.forward(twin, **arguments), trained

    def values(self, pick: Callable[[Any], Tensor]) -> Tensor:
        """A part of the stack's output, which is computed once."""
        with self.as_it_was(), torch.no_grad():
            if self.output is None:
                self.output = self.run(self.arguments | UNCACHED)[0]
            return pick(self.output)

    def cache(self, name: str) -> Any:
        with self.as_it_was(), torch.set_grad_enabled(self.has_grad):
            return self.run(self.arguments | {"return_dict": True})[0][name]

    def anchor(self) -> Tensor | None:
        """Through it, the gradients in `pending` reach the weights and the inputs."""
        leaves = *self.weights.trained, *self.inputs
        return _Anchor.apply(self, *leaves) if leaves and self.has_grad else None

    def gradients(self) -> tuple[Tensor | None, ...]:
        (pending, self.pending), goes_on = (self.pending, []), torch.is_grad_enabled()
        # Cut off, or a gradient would go on from an input to a weight, and get there twice.
        arguments = map_leaves(Tensor, _cut, self.arguments)
        cut = [each for each in tensors_in(arguments) if each.requires_grad]
        with self.as_it_was():
            with torch.enable_grad():
                output, trained = self.run(arguments | UNCACHED)
                ends, grads = [of(output) for of, _ in pending], [grad for _, grad in pending]
            # PEFT freezes an adapter when it turns to another.
            leaves = [it if it.requires_grad else it.detach().requires_grad_() for it in trained]
            with torch.autocast(self.device.type, enabled=False):
                leaves += cut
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


def _cut(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.requires_grad)


def _kept(value: Any) -> Any:
    """A data loader may fill the same buffers again."""
    return value.clone() if isinstance(value, Tensor) and not value.requires_grad else value


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_random_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
