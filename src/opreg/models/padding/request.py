"""What the code around a stack of layers tells it about a call, and what it tells its layers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import functional

from opreg.models.recompute import as_in_forward


@dataclass
class Labels:
    """Those of the model that is being called."""

    given: Tensor
    is_shifted: bool
    ignored: int
    head: list[Tensor] = field(default_factory=list)  # its weights, if the padding can wait
    balances: bool = False  # whether its auxiliary loss takes `Padded` router logits
    has_no_cache: bool = False  # whether its caller neither gave a cache nor asked for one

    def counted(self) -> Tensor:
        """For each position, whether the loss reads its logits."""
        counts = self.given != self.ignored
        return counts if self.is_shifted else functional.pad(counts[:, 1:], (0, 1))


labels: ContextVar[Labels | None] = ContextVar("labels", default=None)
wants_zeros: ContextVar[bool] = ContextVar("wants_zeros", default=False)
packing: ContextVar[Any] = ContextVar("packing", default=None)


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


def packing_of(rows: int) -> Any:
    """The `Packing`, if these are the packed tokens. Dropout must draw for their padding too.

    A reentrant checkpoint runs first without gradients, then after the call. Both get `None`.
    """
    found = _packing_now(None) if is_grad_enabled() else None
    return found if found is not None and found.tokens == rows else None


@as_in_forward
def _packing_now(_: None) -> Any:
    return packing.get()
