"""What follows a backward pass, made aware of shards: clipping, loss scaling and optimizers.

PyTorch has no hook that reaches every optimizer, or any clipping. So the first table or experts
wrap these functions, which treat all other tensors as before.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer, SparseAdam

from opreg.core import torch_private
from opreg.core.torch_private import wrap
from opreg.distributed import clipping
from opreg.distributed.layout import Layout, is_spread, layouts, owners


@cache
def install() -> None:
    wrap(Optimizer, "state_dict", _state_dict)
    wrap(Optimizer, "load_state_dict", _load_state_dict)
    wrap(Optimizer, "add_param_group", _add_param_group)
    wrap(SparseAdam, "step", _sparse_adam_step)
    torch_private.wrap_unscaling(_unscale)
    torch_private.wrap_clipping(clipping.total_norm, clipping.clip_with_norm)


def _shards(optimizer: Optimizer) -> Iterator[tuple[int, nn.Parameter, Layout]]:
    """Each with its position among the optimizer's parameters."""
    owner_of = owners()
    for position, parameter in enumerate(_parameters(optimizer.param_groups)):
        if parameter in owner_of:
            yield position, parameter, layouts[owner_of[parameter]]


def _parameters(groups: Iterable[dict[str, Any]]) -> list[Any]:
    return [parameter for group in groups for parameter in group["params"]]


def _with_shards_changed(
    optimizer: Optimizer, saved: Any, change: Callable[[str, Tensor, Tensor, Layout], Tensor]
) -> Any:
    """A copy of a state dict, in which each array of a shard's state has gone through `change`."""
    keys, state = _parameters(saved["param_groups"]), dict(saved["state"])
    for position, shard, layout in _shards(optimizer):
        if position < len(keys) and keys[position] in state:
            state[keys[position]] = {
                name: change(name, value, shard, layout) if _is_array(name, value, shard) else value
                for name, value in state[keys[position]].items()
            }
    return {**saved, "state": state}


def _is_array(name: str, value: object, shard: Tensor) -> bool:
    """Counts of steps, and the like, are the same on all ranks."""
    return isinstance(value, Tensor) and name != "step" and (value.ndim > 0 or shard.ndim == 0)


def _state_dict(original: Any, optimizer: Optimizer) -> Any:
    def spread(name: str, value: Tensor, shard: Tensor, layout: Layout) -> Tensor:
        if layout.channel.ranks > 1 and value.shape[:1] != shard.shape[:1]:
            raise RuntimeError(
                f"opreg cannot save {type(optimizer).__name__}'s {name} for this rank's shard of "
                f"shape {list(shard.shape)}: shape {list(value.shape)} has other rows"
            )
        return layout.spread(value)

    return _with_shards_changed(optimizer, original(optimizer), spread)


def _load_state_dict(original: Any, optimizer: Optimizer, state_dict: Any) -> None:
    def take(name: str, value: Tensor, shard: Tensor, layout: Layout) -> Tensor:
        if is_spread(value) or value.shape[:1] != shard.shape[:1]:
            like = torch.empty((*shard.shape[:1], *value.shape[1:]), device="meta")
            value = layout.own_part(f"the optimizer's {name}", value, like)
        # SGD's momentum is sparse if the gradient is, and a checkpoint holds it dense.
        sparse = layout.table_rows and isinstance(optimizer, SGD) and _uses_nesterov(optimizer)
        return value.to_sparse(1) if sparse else value

    original(optimizer, _with_shards_changed(optimizer, state_dict, take))


def _uses_nesterov(optimizer: Optimizer) -> bool:
    return any(group["nesterov"] for group in optimizer.param_groups)


def _add_param_group(original: Any, optimizer: Optimizer, param_group: Any) -> None:
    original(optimizer, param_group)
    shards = [shard for _, shard, layout in _shards(optimizer) if layout.channel.ranks > 1]
    if any(map(is_spread, shards)):
        raise ValueError(
            "ExpertParallel's experts are this rank's own, but a wrapper has made DTensors of "
            "them, which mixes them with the other ranks': name them in its ignored_params"
        )
    if shards and type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        raise ValueError(
            "ZeroRedundancyOptimizer would copy one rank's shard of an EngramEmbedding, or its "
            "ExpertParallel experts, over the others': give those an optimizer of their own"
        )


def _sparse_adam_step(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """SparseAdam moves each row that a gradient names, so padding must not name one."""
    grads = {
        shard: shard.grad
        for _, shard, layout in _shards(optimizer)
        if layout.table_rows and shard.grad is not None
    }
    owner_of = owners() if grads else {}
    try:
        for shard, grad in grads.items():
            if not grad.is_sparse:  # as `get_state_dict` makes for a new optimizer
                shard.grad = grad.to_sparse(1)
            elif owner_of[shard].gradients.padded:  # type: ignore[union-attr]
                shard.grad = _without_padding(grad.coalesce())
        return original(optimizer, *args, **kwargs)
    finally:
        for shard, grad in grads.items():
            shard.grad = grad  # a captured graph writes to this one


def _without_padding(grad: Tensor) -> Tensor:
    entries, values = grad.indices(), grad.values()
    first = int(((entries[0, :1] == 0) & ~values[:1].any()).sum())
    with torch.sparse.check_sparse_tensor_invariants(False):
        return torch.sparse_coo_tensor(entries[:, first:], values[first:], grad.shape)


def _unscale(original: Any, scaler: Any, optimizer: Optimizer, *rest: Any) -> Any:
    """An overflow in one rank's shard must make all ranks skip the step."""
    overflows = original(scaler, optimizer, *rest)
    channels = dict.fromkeys(layout.channel for *_, layout in _shards(optimizer))
    for channel in channels:
        if channel.ranks > 1:
            own = any(found.item() for found in overflows.values())
            if any(found for (found,) in channel.gather([own])):
                for found in overflows.values():
                    found.fill_(1)
    return overflows
