"""Queue a layer's steps, and run them as one autograd node.

Steps work on a stack of `[tokens, features]` tensors, with the residual at the bottom. A module
that has no step is called as it is, once those before it have run. Steps never broadcast, so they
neither take nor make a single feature.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling

from opreg.core.torch_private import (
    can_bypass_dispatcher,
    has_batched_gradient,
    hide_from_dynamo,
    is_ordinary,
    is_transforming,
)
from opreg.models.recompute import Role, apply_node
from opreg.models.swap import autocast_dtype

Tensors = Sequence[Any]  # of which any may be `None`
Wanted = Sequence[torch.dtype | None]  # for each tensor that needs a gradient, its dtype


class Step:
    """Holds settings. Its tensors come as arguments, so that it can be run again on others."""

    needs_node = True  # false if, alone, it takes values of any rank and autograd does as well

    def forward(self, values: list[Tensor], tensors: Tensors, trains: bool) -> Tensors:
        """Replace the top of the stack, by differentiable ops. Returns what `backward` needs."""
        raise NotImplementedError

    def backward(
        self, grads: list[Tensor], kept: Tensors, wanted: Wanted, goes_on: bool
    ) -> Tensors:
        """Undo that on the gradients' stack, if the pass `goes_on`. Returns the tensors' own."""
        raise NotImplementedError

    def give_up(self) -> bool:
        """Nobody will read its results. Returns whether that is then true of its inputs too."""
        return False


class Fork(Step):
    """`x` becomes `x, x`."""

    def forward(self, values: list[Tensor], tensors: Tensors, trains: bool) -> Tensors:
        values.append(values[-1])
        return ()

    def backward(
        self, grads: list[Tensor], kept: Tensors, wanted: Wanted, goes_on: bool
    ) -> Tensors:
        grads.append(grads.pop() + grads.pop())
        return ()


Steps = list[tuple[Step, slice]]  # each with the place of its tensors among the node's


class Chain:
    def __init__(self, *values: Any) -> None:
        self.steps: Steps = []
        self.start([*values])

    def start(self, values: list[Any]) -> None:
        """With nothing queued. Steps may be added only if the chain `is_plain`."""
        self.values, self.tensors, self.is_plain = values, [*values], False
        if is_compiling():  # a frame beneath one that Dynamo gave up on
            return
        for each in values:
            if type(each) is not Tensor or not is_ordinary(each) or each.shape[-1:] < (2,):
                return
        x = values[-1]
        self.tokens = x.shape[:-1]
        self.autocast = None if x.dtype is torch.float64 else autocast_dtype(x)
        self.is_plain = not is_transforming() and all(
            each.shape[:-1] == self.tokens for each in values[:-1]
        )

    @property
    def has_pair(self) -> bool:
        """Whether a step may take the top two values for tensors of one shape."""
        return self.is_plain and (
            bool(self.steps) or self.values[-1].shape == self.values[-2].shape
        )

    def add(self, step: Step, *tensors: Any) -> None:
        first = len(self.tensors)
        self.tensors += tensors
        self.steps.append((step, slice(first, len(self.tensors))))

    def call(self, *functions: Callable[..., Any], takes: int = 1) -> None:
        """Replace so many of the top values by what each function makes of them."""
        given = self.pop(takes)
        self.push(*[each(*given) for each in functions])

    def pop(self, count: int) -> list[Any]:
        """Take the top values, for code that will `push` its result."""
        values = self.run()
        self.values, self.tensors = values[:-count], []
        return values[-count:]

    def push(self, *values: Any) -> None:
        self.start([*self.values, *values])

    @hide_from_dynamo
    def run(self) -> list[Any]:
        """The stack, after all that is queued."""
        steps, tensors = self.steps, self.tensors
        if not steps:
            return self.values
        if isinstance(steps[-1][0], Fork):
            # As two results of a node, a write to one would change the other but not its gradient.
            steps.pop()
            values = [*self.run(), self.values[-1]]
        elif len(steps) == 1 and not steps[0][0].needs_node:
            values = self.values
            steps[0][0].forward(values, tensors[steps[0][1]], False)
        elif is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
            values = [*apply_node(_Node.apply, steps, *tensors)]
        else:
            values = _own(_forward(steps, tensors, None))
        self.steps, self.values, self.tensors = [], values, [*values]
        return values


def _forward(steps: Steps, tensors: Tensors, kept: list[Tensors] | None) -> list[Tensor]:
    tokens, trains = tensors[0].shape[:-1], kept is not None
    values = [each.reshape(-1, each.shape[-1]) for each in tensors[: steps[0][1].start]]
    for step, own in steps:
        if kept is None:
            step.forward(values, tensors[own], trains)
        else:
            kept.append(step.forward(values, tensors[own], trains))
    return [each.view(*tokens, each.shape[1]) if each.dim() == 2 else each for each in values]


def _own(values: list[Tensor]) -> list[Tensor]:
    """Autograd lets nobody write to a view that was made out of its sight."""
    return [each.detach() for each in values]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, role: Role, steps: Steps, *tensors: Any) -> tuple[Tensor, ...]:
        # A selective checkpoint is a dispatch mode that has to see the same ops twice.
        if role is Role.LAST and can_bypass_dispatcher(()):
            for step, _ in reversed(steps):
                if not step.give_up():
                    break
        kept: list[Tensors] = []
        values = _forward(steps, tensors, kept)
        needs, saved = ctx.needs_input_grad[2:], [*tensors]
        ctx.wanted = [each.dtype if need else None for each, need in zip(tensors, needs)]
        ctx.steps, ctx.tokens, ctx.spans = steps, tensors[0].shape[:-1], []
        for each in kept:
            ctx.spans.append(slice(len(saved), len(saved) + len(each)))
            saved += each
        # Saving a parameter only has autograd watch for writes to it. The arguments need none, as
        # only `_by_autograd` reads them, and a checkpoint's slow hooks do not watch.
        unwatched = tensors if role is Role.NONE else saved
        ctx.held = {at: each for at, each in enumerate(unwatched) if type(each) is nn.Parameter}
        for at in ctx.held:
            saved[at] = None
        ctx.save_for_backward(*saved)
        return tuple(_own(values))

    @staticmethod
    @hide_from_dynamo
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if autocast_dtype(grads[0]) is not None:
            with torch.autocast(grads[0].device.type, enabled=False):
                return _Node.backward(ctx, *grads)
        saved, wanted, tokens = [*ctx.saved_tensors], ctx.wanted, ctx.tokens
        for at, each in ctx.held.items():
            saved[at] = each
        if is_grad_enabled() or is_transforming() or has_batched_gradient(grads):
            return None, None, *_by_autograd(ctx.steps, saved, wanted, grads)
        stack = [g.reshape(-1, g.shape[-1]) if g.dim() == len(tokens) + 1 else g for g in grads]
        found: list[Tensor | None] = [None] * len(wanted)
        for (step, own), span in zip(reversed(ctx.steps), reversed(ctx.spans)):
            goes_on = any(wanted[: own.start])
            found[own] = step.backward(stack, saved[span], wanted[own], goes_on)
            if not goes_on:
                return None, None, *found
        found[: len(stack)] = [each.view(*tokens, each.shape[1]) for each in stack]
        return None, None, *found


def _by_autograd(steps: Steps, given: Tensors, wanted: Wanted, grads: Tensors) -> Tensors:
    """Run the steps again, each recorded, for gradients that are differentiated or batched."""
    records = is_grad_enabled()
    with torch.enable_grad():
        # Views, or a gradient would include what reaches the tensor by way of another argument.
        tensors = [each.view_as(each) if dtype else each for each, dtype in zip(given, wanted)]
        pairs = zip(_forward(steps, tensors, []), grads)
        values, grads = zip(*[(value, grad) for value, grad in pairs if value.requires_grad])
    inputs = [each for each, dtype in zip(tensors, wanted) if dtype]
    found = iter(torch.autograd.grad(values, inputs, grads, create_graph=records))
    return [next(found) if dtype else None for dtype in wanted]
