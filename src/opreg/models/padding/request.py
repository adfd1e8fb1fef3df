"""What the code around a stack of layers tells it about a call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import functional


@dataclass
class Labels:
    """Those of the model that is being called."""

    given: Tensor
    is_shifted: bool
    ignored: int
    head: list[Tensor] = field(default_factory=list)  # its weights, if it takes a `Padded`
    trains: bool = False  # and so is unlikely to have its logits read
    balances: bool = False  # whether its auxiliary loss takes `Padded` router logits
    replays: list[Any] = field(default_factory=list)  # of the stacks that have dropped padding

    def counted(self) -> Tensor:
        """For each position, whether the loss reads its logits."""
        counts = self.given != self.ignored
        return counts if self.is_shifted else functional.pad(counts[:, 1:], (0, 1))


labels: ContextVar[Labels | None] = ContextVar("labels", default=None)
wants_zeros: ContextVar[bool] = ContextVar("wants_zeros", default=False)


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def dropping(targets: Tensor | None = None, ignored: int = -100) -> Iterator[None]:
    """Inside, every accelerated model acts as with `drop_padding=True`.

    `targets` are labels that have been shifted. A position whose target counts is kept.
    """
    told = None if targets is None else Labels(targets, True, ignored)
    with setting(wants_zeros, True), setting(labels, told):
        yield
