"""Clipping by a norm that counts every rank's shards, so that all ranks scale alike."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.distributed.agreement import Call
from opreg.distributed.channel import Channel
from opreg.distributed.layout import is_spread, layouts, owners


def total_norm(
    original: Any,
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    tensors = _listed(tensors)
    channel_of = {shard.grad: layouts[module].channel for shard, module in owners().items()}
    shards: dict[Channel, list[Tensor]] = {}
    for grad in tensors:
        if grad in channel_of:
            values = grad.coalesce().values() if grad.is_sparse else grad
            shards.setdefault(channel_of[grad], []).append(values)
    if not shards:
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    norms = []
    if others := [tensor for tensor in tensors if tensor not in channel_of]:
        norm = original(others, norm_type, False, foreach)
        norms.append(norm.full_tensor() if is_spread(norm) else norm)
    for channel, grads in shards.items():
        with Call(channel, "clip_grad_norm_", near=grads[0]) as call:
            own = original([each for each in grads if each.numel()], norm_type, False, foreach)
            own = channel.sendable(own.to(grads[0].device, torch.float64))
            call.terms = {"norm_type": float(norm_type)}
        norms.append(channel.exchange(own.repeat(channel.ranks)).to(grads[0].dtype))
    return original(norms, norm_type, error_if_nonfinite, False).to(tensors[0].device)


def clip_with_norm(
    original: Any, parameters: Any, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """One `foreach` call cannot take shards together with FSDP's `DTensor`s."""
    parameters, owner_of = _listed(parameters), owners()
    original([each for each in parameters if each not in owner_of], max_norm, total_norm, foreach)
    original([each for each in parameters if each in owner_of], max_norm, total_norm, False)


def _listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)
