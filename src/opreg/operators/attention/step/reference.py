"""`attention_step` in plain PyTorch, and the checks on its arguments."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.blocks.normalizing import normalized
from opreg.blocks.references import FLOATS, need_one_device, need_shape, need_tensor, widened
from opreg.blocks.rotation import rotated
from opreg.operators.attention import reference
from opreg.runtime.custom_op import Written

_OP = "attention_step"


class Step(NamedTuple):
    """The op's arguments, in their order: tensors, or for the planner their specs."""

    q: Any  # [batch, heads, size], as the projection gives it
    k: Any
    v: Any
    key_cache: Any  # [batch, heads, capacity, size]
    value_cache: Any
    lengths: Any  # they count the new token, whose slot is the last
    starts: Any = None
    cos: Any = None  # [batch or 1, rot]
    sin: Any = None
    q_weight: Any = None
    k_weight: Any = None
    sinks: Any = None
    arrivals: Any = None  # an int32 zero for each head of the batch, which a call leaves so
    eps: float = 1e-6
    offset: float | None = None  # with one the norm is `rms_norm`'s, which rounds; else `rotary`'s
    interleaved: bool = False
    window: int | None = None
    scale: float | None = None
    softcap: float | None = None

    def attending(self, q: Tensor) -> reference.Arguments:
        return reference.Arguments(
            q[:, :, None],
            self.key_cache,
            self.value_cache,
            sinks=self.sinks,
            key_starts=self.starts,
            key_lengths=self.lengths,
            window=self.window,
            scale=self.scale,
            softcap=self.softcap,
        )


def fake(*arguments: Any) -> Tensor:
    a = Step(*arguments)
    need_tensor(_OP, "q", a.q, ("batch", "heads", "size"), FLOATS)
    reference.check(a.attending(a.q))
    (batches, heads, size), rot = a.q.shape, 0
    for name, new, cache in ("k", a.k, a.key_cache), ("v", a.v, a.value_cache):
        need_tensor(_OP, name, new, ("batch", "heads", "size"), (a.q.dtype,))
        need_shape(_OP, name, new, (*cache.shape[:2], cache.shape[3]))
    if a.lengths is None or a.key_cache.shape[2] == 0:
        raise ValueError(f"{_OP}: the cache has no lengths, or no slots")
    if a.cos is not None or a.sin is not None:
        for name, table in ("cos", a.cos), ("sin", a.sin):
            need_tensor(_OP, name, table, ("batch or 1", "rot"), FLOATS)
            need_shape(_OP, name, table, (1 if len(a.cos) == 1 else batches, rot := a.cos.shape[1]))
    if rot % 2 or rot > size:
        raise ValueError(f"{_OP}: the last dim of cos must be even and at most {size}, not {rot}")
    if a.q_weight is not None or a.k_weight is not None:
        for name, weight in ("q_weight", a.q_weight), ("k_weight", a.k_weight):
            need_tensor(_OP, name, weight, ("size",), FLOATS)
            need_shape(_OP, name, weight, (size,))
    if a.arrivals is not None:
        need_tensor(_OP, "arrivals", a.arrivals, ("heads of the batch",), (torch.int32,))
        if len(a.arrivals) < batches * heads:
            raise ValueError(f"{_OP}: arrivals has {len(a.arrivals)} counts, not {batches * heads}")
    need_one_device(_OP, **dict(zip(a._fields, arguments[: a._fields.index("eps")])))
    return a.q.new_empty(batches, heads, a.v.shape[2])


def _turned(a: Step, x: Tensor, weight: Tensor | None) -> Tensor:
    source = widened(x) if weight is None else normalized(x, weight, a.eps, a.offset or 0.0)
    if a.offset is not None:
        source = widened(source.to(x.dtype))
    return (source if a.cos is None else rotated(source, a.cos, a.sin, a.interleaved)).to(x.dtype)


def _write(cache: Tensor, new: Tensor, slots: Tensor) -> None:
    """A slot outside the cache takes nothing."""
    near = slots.clamp(0, cache.shape[2] - 1)
    rows = torch.arange(len(near), device=near.device)
    cache[rows, :, near] = new.where((near == slots).view(-1, 1, 1), cache[rows, :, near])


# fmt: off
def step(
    q: Tensor, k: Tensor, v: Tensor, key_cache: Written, value_cache: Written, lengths: Tensor,
    starts: Tensor | None, cos: Tensor | None, sin: Tensor | None, q_weight: Tensor | None,
    k_weight: Tensor | None, sinks: Tensor | None, arrivals: Tensor | None, eps: float,
    offset: float | None, interleaved: bool, window: int | None, scale: float | None,
    softcap: float | None,
) -> Tensor:
    a = Step(
        q, k, v, key_cache, value_cache, lengths, starts, cos, sin, q_weight, k_weight, sinks,
        arrivals, eps, offset, interleaved, window, scale, softcap,
    )
    fake(*a)
    slots = lengths.long() - 1
    _write(key_cache, _turned(a, k, k_weight), slots)
    _write(value_cache, v, slots)
    return reference.forward(a.attending(_turned(a, q, q_weight)))[0][:, :, 0].contiguous()
# fmt: on
