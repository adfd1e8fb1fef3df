"""Values that an op accepts: indices in range, and maps that agree with each other."""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from math import log, prod
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opreg.core.op import Op
from opreg.core.plan import Decline
from opreg.core.tensors import tensors_in

# Sets the values of one argument, given all of them by the planner's names.
Rule = Callable[[Any, SimpleNamespace], object]
Bound = Callable[[SimpleNamespace], int]

# Arguments whose integers are only data. Any others need a rule.
DATA = ("input", "tensors", "source", "src", "values", "x", "table", "out")


def make_valid(op: Op, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Overwrite those of a call's random values that the op would reject."""
    if op.family == "pointwise":
        return
    bound = signature(op.plan).bind(None, *args, **kwargs)
    bound.apply_defaults()
    named, rules = bound.arguments, RULES.get(op.name, {})
    for name in named.keys() - rules.keys() - set(DATA):
        if not all(tensor.is_floating_point() for tensor in tensors_in(named[name])):
            raise Decline(f"valid values for {op.name}'s {name} are not known")
    for name, rule in rules.items():
        if any(tensor.numel() for tensor in tensors_in(named[name])):
            rule(named[name], SimpleNamespace(**named))


def _own(tensor: Tensor) -> Tensor:
    """Each element once, so that an expanded tensor can be written."""
    shape = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride())]
    return tensor.as_strided(shape, tensor.stride())


def _spread(count: int, bound: int, like: Tensor) -> Tensor:
    """Numbers below `bound` in random order, which repeat only if they must."""
    return torch.randperm(max(count, bound), device=like.device)[:count] % bound


def _fill_distinct(index: Tensor, bound: int, dim: int) -> None:
    lines = torch.atleast_1d(_own(index)).movedim(dim, -1)
    starts = torch.randint(bound, (*lines.shape[:-1], 1), device=index.device)
    lines.copy_((starts + _spread(lines.shape[-1], bound, index)) % bound)


def below(bound: Bound) -> Rule:
    return lambda index, a: _own(index).random_(bound(a))


def distinct(bound: Bound) -> Rule:
    """Within each row, as a token's experts are."""
    return lambda index, a: _fill_distinct(index, bound(a), -1)


def _along(a: SimpleNamespace) -> int:
    return a.input.shape[a.dim] if a.input.dim() else 1


def _subscript(indices: list[Tensor | None], a: SimpleNamespace) -> None:
    """Picks distinct elements where it can, since a write to one twice has no one result."""
    dim, picks = 0, []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            _fill_mask(index, a, dims_after=a.input.dim() - dim - index.dim())
            dim += index.dim()
            continue
        if index is not None:
            picks.append((_own(index), a.input.shape[dim]))
        dim += 1
    for shape in dict.fromkeys(index.shape for index, _ in picks):
        alike = [(index, size) for index, size in picks if index.shape == shape]
        places = _spread(prod(shape), prod(size for _, size in alike), alike[0][0]).view(shape)
        for index, size in alike:
            index.copy_(places % size)
            places = places // size


def _fill_mask(mask: Tensor, a: SimpleNamespace, dims_after: int) -> None:
    """As many are true as there are values to write, or else half."""
    own, values = _own(mask), vars(a).get("values")
    if values is not None and values.dim() > dims_after and values.shape[-dims_after - 1] != 1:
        count = values.shape[-dims_after - 1] * own.numel() // mask.numel()
    else:
        count = (own.numel() + 1) // 2 if len(tensors_in(a.indices)) == 1 else 1
    own.copy_((_spread(own.numel(), own.numel(), own) < count).view(own.shape))


def _slots(slots: Tensor, a: SimpleNamespace) -> None:
    """Each slot has a row of its own, or is unrouted if there are too few."""
    rows = a.sources.numel()
    chosen = _spread(slots.numel(), max(slots.numel(), rows), slots)
    slots.copy_(chosen.where(chosen < rows, -1).view(slots.shape))


def _sources(sources: Tensor, a: SimpleNamespace) -> None:
    rows = a.slots.flatten().long()
    routed = (rows >= 0).nonzero().flatten()
    sources.fill_(-1)[rows[routed]] = routed.to(sources.dtype)


def _positive(statistic: Tensor, _: SimpleNamespace) -> None:
    _own(statistic).uniform_(0.5, 2)


def _matrices(weights: Tensor, _: SimpleNamespace) -> None:
    """Of a scale at which products stay within fp16."""
    _own(weights).mul_(weights.shape[-1] ** -0.5)


def _result_of(forward: Callable[..., Tensor]) -> Rule:
    return lambda output, a: _own(output).copy_(forward(_own(output), a.dim))


def _classes(a: SimpleNamespace) -> int:
    return a.logits.shape[-1]


def _experts(a: SimpleNamespace) -> int:
    return a.input.shape[1] if a.expert_map is None else len(a.expert_map)


_MAPS: dict[str, Rule] = {"slots": _slots, "sources": _sources}

# By op, and then by argument in the order in which they are filled.
RULES: dict[str, dict[str, Rule]] = {
    "gather": {"index": below(_along)},
    "index_select": {"index": below(_along)},
    "index_add": {"index": below(_along)},
    "scatter_add": {"index": below(_along)},
    "index_copy": {"index": distinct(_along)},
    "scatter": {"index": lambda index, a: _fill_distinct(index, _along(a), a.dim)},
    "index": {"indices": _subscript},
    "index_put": {"indices": _subscript},
    "embedding_dense_backward": {"indices": below(lambda a: a.num_weights)},
    "layer_norm_backward": {"rstd": _positive},
    "rms_norm_backward": {"rstd": _positive},
    "softmax_backward": {"output": _result_of(torch.softmax)},
    "log_softmax_backward": {"output": _result_of(torch.log_softmax)},
    "take_rows": {"index": below(lambda a: max(1, len(a.table)))},
    "merge_rows": {"ids": below(lambda a: max(1, a.bound))},
    "moe_sort": {"ids": distinct(lambda a: a.buckets * a.width)},
    "moe_sum": {"topk_ids": distinct(_experts), "expert_map": below(lambda a: len(a.expert_map))},
    "moe_permute": _MAPS,
    "moe_unpermute": _MAPS,
    "moe_unpermute_backward": _MAPS,
    "cross_entropy": {"labels": below(_classes)},
    "cross_entropy_backward": {
        "labels": below(_classes),
        "statistics": lambda both, a: _own(both).fill_(log(_classes(a)) / 2),  # sums of about 1
    },
    "moe_glu_backward": _MAPS,
    "moe_route_backward": {"ids": distinct(_classes)},
    "moe_decode": {
        "topk_ids": distinct(lambda a: len(a.gate_up)),
        "gate_up": _matrices,
        "down": _matrices,
    },
}
