"""The weights of a call, and enough of their values to have them back or to miss them."""

from __future__ import annotations

from itertools import islice

import torch
from torch import Tensor, nn

from opreg.core.torch_private import as_plain_tensors, flattened, version_of

_SMALL = 2**24  # elements, which cost nothing to copy
_SHARE = 16  # nor does one part in so many of the weights
_SAMPLED = 4096  # elements of a matrix


class Weights:
    def __init__(self, own: list[Tensor], head: list[Tensor]) -> None:
        self.own = own
        with as_plain_tensors():
            everything = [*{id(each): each for each in own + head}.values()]
            self.trained = [each for each in everything if each.requires_grad]
            # Others may be shards, or computed from one another.
            self.are_plain = {*map(type, self.trained)} <= {nn.Parameter}
            # Logits outlast the optimizer's step if `lm_head` is frozen. So should their padding.
            self.copies = (
                self.are_plain
                and not any(each.requires_grad for each in head)
                and _count(self.trained) <= max(_SMALL, _count(everything) // _SHARE)
            )
            uncopied = (
                [it for it in everything if not it.requires_grad] if self.copies else everything
            )
            self.tracked = [each for each in uncopied if not each.is_inference()]
        self.versions, self.values = self._versions_now(), self._values_now()

    def of_the_call(self) -> dict[int, Tensor] | None:
        """The old values of those that have changed, by their id, or `None` if they are lost."""
        if self.versions != self._versions_now():
            return None
        if self.values is None or _same_bits(self.values, self._values_now()):
            return {}
        if not self.copies:
            return None
        parts = zip(self.values.split([*map(Tensor.numel, self.trained)]), self.trained)
        return {id(now): nn.Parameter(old.view_as(now).to(now, copy=True)) for old, now in parts}

    def _versions_now(self) -> list[int]:
        with as_plain_tensors():
            return [*map(version_of, self.tracked)]

    @torch.no_grad()
    def _values_now(self) -> Tensor | None:
        """Fused optimizers and writes through `.data` leave no trace but in the values."""
        parts = self.trained
        if not self.copies:
            # In 16 bits, a norm's weights near 1 are too coarse to show a step.
            matrices = (it for it in reversed(parts) if type(it) is nn.Parameter and it.dim() > 1)
            parts = [each.flatten()[:_SAMPLED] for each in islice(matrices, 4)]
        # The empty one has a single tensor copied too.
        return flattened([*parts, parts[0].new_empty(0)]) if parts else None


def _count(tensors: list[Tensor]) -> int:
    return sum(map(Tensor.numel, tensors))


def _same_bits(one: Tensor, other: Tensor | None) -> bool:
    return other is not None and torch.equal(
        one.view(torch.uint8), other.to(one.device).view(torch.uint8)
    )
