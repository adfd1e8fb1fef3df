"""Run a user's call on the side, into scratch memory, and compare it with native."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.describe import describe, specs_of
from opreg.runtime.step import Runner


class Call(NamedTuple):
    args: Sequence[Any]
    kwargs: dict[str, Any]
    native: Callable[..., Tensor]

    def on_scratch(self) -> Call:
        """The same call, with any `out=` replaced by a tensor of the same layout and alignment."""
        if "out" not in self.kwargs:
            return self
        out = self.kwargs["out"]
        (spec,) = specs_of([out], [])
        offset = spec.misalignment // out.itemsize
        scratch = out.new_empty(offset + spec.span).as_strided(spec.shape, spec.strides, offset)
        return self._replace(kwargs=self.kwargs | {"out": scratch})

    def natively(self) -> Tensor:
        return self.native(*self.args, **self.kwargs)

    def on(self, runner: Runner) -> Tensor:
        addresses: list[int] = []
        describe((*self.args, *self.kwargs.values()), addresses)
        return runner.run(addresses, self.kwargs.get("out"))


def agrees(ours: Tensor, native: Tensor, exact: bool) -> bool:
    """Bit for bit if `exact`, or else within rounding. On the CPU, which is always trusted."""
    if (ours.shape, ours.dtype) != (native.shape, native.dtype):
        return False
    ours, native = (each.detach().cpu().contiguous().flatten() for each in (ours, native))
    if ours.numel() == 0 or torch.equal(_bytes(ours), _bytes(native)):
        return True
    if not ours.is_floating_point() or ours.itemsize == 1:
        return False
    if exact:  # a cast may give a NaN any payload
        return bool(torch.isclose(ours, native, rtol=0, atol=0, equal_nan=True).all())
    # Another order of summing errs in proportion to the largest terms, not to each result.
    scale = native.double().nan_to_num(0, 0, 0).abs().max().item()
    rtol = 2 * torch.finfo(ours.dtype).eps
    return bool(torch.isclose(ours, native, rtol, 1e-6 * scale, equal_nan=True).all())


def _bytes(flat: Tensor) -> Tensor:
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
