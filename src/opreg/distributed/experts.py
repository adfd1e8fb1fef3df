"""`ExpertParallel`, its handle, and the op beneath its `combine`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from opreg.blocks.references import FLOATS
from opreg.distributed import shortcut
from opreg.distributed.agreement import Call, carries_payload
from opreg.distributed.channel import Group, channel_named, is_capturing, name_of
from opreg.distributed.checks import (
    check_choice,
    check_count,
    check_device,
    check_shape,
    check_tensor,
)
from opreg.distributed.collective import define, dense, like, runs_directly, size_of, wants_grad
from opreg.distributed.dispatch import BAD_IDS, dispatch, dispatch_op
from opreg.distributed.endpoint import Endpoint, endpoints
from opreg.distributed.keeper import keep_own
from opreg.distributed.layout import Layout, tensors_of
from opreg.distributed.route import (
    ROUTE,
    Counts,
    Route,
    combine_backward,
    come_home,
    save_for_combine,
)
from opreg.distributed.transport import TRANSPORTS, check_punctual, put_and_sum, window_for
from opreg.distributed.wrappers import check_untouched
from opreg.operators.moe.unpermute import unpermute_rows
from opreg.operators.table.take_rows import look_up

Experts = TypeVar("Experts", bound=nn.Module)


@dataclass(frozen=True, eq=False)
class DispatchHandle:
    """Where a dispatch took each row. It may be combined with any number of times."""

    group: str
    ranks: int
    key: int
    local_experts: int
    tally: Tensor
    slots: Tensor
    sources: Tensor
    places: Tensor | None = None
    origins: Tensor | None = None
    counts: Tensor | None = None
    labels: Tensor | None = None

    @property
    def tokens_per_expert(self) -> Tensor:
        """int32 [L]: how many consecutive rows each of this rank's experts has."""
        return self.tally[: self.local_experts]

    @property
    def recv_counts(self) -> Tensor:
        """int32 [1]: how many leading rows are live."""
        return self.tokens_per_expert.sum(0, keepdim=True, dtype=torch.int32)

    @property
    def assist_info(self) -> Tensor:
        """int32 [A, 3]: each row's (rank, token there, k), or -1 past the live rows."""
        if self.labels is None or self.origins is None:
            owners, slots = torch.zeros_like(self.sources), self.sources
        else:
            owners, slots = _addresses(self.labels, self.origins, self.ranks).unbind()
        top_k = self.slots.shape[1]
        live = torch.arange(slots.shape[0], device=slots.device) < self.recv_counts
        triples = torch.stack((owners, slots // top_k, slots % top_k), 1)
        return torch.where(live[:, None], triples, -1)

    @property
    def send_splits(self) -> list[int]:
        """How many rows this rank sent to each, padding included."""
        return self._splits(Counts.unpack(self.counts, False).send)

    @property
    def recv_splits(self) -> list[int]:
        """How many rows this rank received from each, padding included."""
        return self._splits(Counts.unpack(self.counts, False).receive)

    def _splits(self, exact: Any) -> list[int]:
        return exact or [len(self.sources) // self.ranks] * self.ranks


class ExpertParallel:
    """Takes tokens to their experts and back. Expert e lives on rank `e // (num_experts // W)`.

    Making one is collective, as are `dispatch`, `combine` and their backward passes. With
    `max_tokens` it is in static mode: shapes are fixed, and bad ids raise only from `check`.
    """

    def __init__(self, num_experts: int, group: Group = None, max_tokens: int | None = None):
        self._group = name_of(group)
        channel = channel_named(self._group)
        with Call(channel, "ExpertParallel") as call:
            check_count("num_experts", num_experts)
            if max_tokens is not None:
                check_count("max_tokens", max_tokens)
            if num_experts % channel.ranks:
                raise ValueError(f"{num_experts} experts do not divide among {channel.ranks} ranks")
            call.terms = {"num_experts": num_experts, "max_tokens": max_tokens}
        self.num_experts, self.max_tokens = num_experts, max_tokens
        self.rank, self.world_size = channel.rank, channel.ranks
        self.num_local_experts = num_experts // channel.ranks
        # Exact mode keeps nothing, so that one compiled graph serves every layer's object.
        self._endpoint = Endpoint(channel, BAD_IDS) if max_tokens else None
        self._key = self._endpoint.key if self._endpoint else 0

    def keep_local(self, experts: Experts) -> Experts:
        """Declare that the module's parameters and buffers are this rank's own, and return it.

        DDP and FSDP2 then leave them alone, and their gradients are averaged like the others. In a
        checkpoint each is the ranks' tensors laid end to end. Call it before wrapping the model, on
        every rank.
        """
        channel = channel_named(self._group)
        first = next(experts.parameters(), None) if isinstance(experts, nn.Module) else None
        with Call(channel, "keep_local", near=first) as call:
            if not isinstance(experts, nn.Module):
                raise TypeError(
                    "experts must be a module that holds nothing else, such as a ParameterList, "
                    f"not {type(experts).__name__}"
                )
            check_untouched(experts)
            shapes = {
                f"{prefix}.{name}".lstrip("."): list(tensor.shape)
                for prefix, module in experts.named_modules()
                for name, tensor in tensors_of(module)
            }
            call.terms = {"the layout of the experts": shapes}
        keep_own(experts, Layout(channel))
        return experts

    def dispatch(
        self, x: Tensor, topk_ids: Tensor, *, check: bool = True
    ) -> tuple[Tensor, DispatchHandle]:
        """Send `x[T, H]` to the experts in `topk_ids[T, K]`, where -1 is an unused slot.

        Returns this rank's experts' rows, ordered by (expert, source rank, token, k). In static
        mode zero rows follow them, and `check=False` leaves out the header.
        """
        if not (self._group or self.max_tokens):
            if quick := shortcut.dispatch(x, topk_ids, self.num_experts):
                rows, tally, slots, sources = quick
                return rows, DispatchHandle("", 1, 0, self.num_experts, tally, slots, sources)
        group, ranks, key, tracked = self._group, self.world_size, self._key, wants_grad(x)
        settings = group, ranks, self.num_experts, self.max_tokens or 0, key, bool(check), tracked
        if runs_directly(x, group, tracked):
            rows, *rest = dispatch(x, topk_ids, *settings)
        else:
            rows, *rest = dispatch_op(dense(x), dense(topk_ids), *settings)
        return rows, DispatchHandle(group, ranks, key, self.num_local_experts, *rest)

    def combine(
        self,
        y: Tensor,
        handle: DispatchHandle,
        topk_weights: Tensor,
        *,
        transport: str = "collective",
        check: bool = True,
    ) -> Tensor:
        """Send the experts' outputs home, and sum them with fp32 `topk_weights[T, K]` in fp32.

        `y` has the rows of `dispatch`'s result, in that order. `check=False` leaves out the header.
        """
        group, key = self._group, self._key
        route: tuple[Tensor | None, ...] = (None,) * 6
        if isinstance(handle, DispatchHandle) and handle.group == group and handle.key == key:
            if not group and transport == "collective":
                out = shortcut.combine(y, topk_weights, handle.slots, handle.sources)
                if out is not None:
                    return out
            route = handle.slots, handle.sources, handle.places, handle.origins
            route += handle.counts, handle.labels
        tracked = wants_grad(y), wants_grad(topk_weights)
        settings = group, key, self.max_tokens or 0, str(transport), bool(check), *tracked
        if runs_directly(y, group, tracked[0] or tracked[1]):
            return _combine(y, topk_weights, *settings, *route)[0]
        return _combine_op(dense(y), dense(topk_weights), *settings, *route)[0]

    def check(self) -> None:
        """Raise if any rank has passed bad ids in static mode since the last check.

        It reads the device, so call it outside a graph. It sends nothing: every rank knows already.
        """
        if self._endpoint is not None:
            for window in self._endpoint.windows.values():
                check_punctual(self._endpoint.channel, "combine", window)
            self._endpoint.check("dispatch")


def _addresses(labels: Tensor, origins: Tensor, ranks: int) -> Tensor:
    """The owner of each of the experts' rows, or -1, and below that its slot there."""
    addresses, slots = look_up(labels, origins).unbind(1)
    return torch.stack((torch.where(origins < 0, -1, addresses % ranks), slots))


@carries_payload
def _combine(
    y: Any,
    weights: Any,
    group: str,
    key: int,
    max_tokens: int,
    transport: str,
    check: bool,
    y_tracked: bool,
    weights_tracked: bool,
    *tensors: Any,
) -> list[Tensor]:
    """The sum and, for a backward pass across ranks, the rows that came home."""
    channel, route = channel_named(group), Route(*tensors[:5])
    checked = check and bool(group) and not is_capturing(y)
    with Call(channel, "combine", checked, y) as call:
        _check(y, weights, route, transport)
        if group:
            counts = Counts.unpack(route.counts, checked)
            call.terms = {
                "the number of the handle's dispatch": counts.number,
                "the dtype of y": y.dtype,
                "the width of y": y.shape[1],
                "transport": transport,
                "y.requires_grad": y_tracked,
                "topk_weights.requires_grad": weights_tracked,
            }
    if not group:
        return [unpermute_rows(y, route.slots, route.sources, weights)]
    keep = y_tracked or weights_tracked
    if transport == "collective":
        returned = come_home(channel, route, counts, y)
        out = unpermute_rows(returned, route.slots, route.sources, weights)
    else:
        windows = endpoints[key].windows if max_tokens else channel.windows
        window = window_for(channel, windows, y, max_tokens * weights.shape[1] or counts.extent)
        addresses = _addresses(tensors[5], route.origins, channel.ranks)
        out, returned = put_and_sum(window, y, addresses, route, weights, keep)
        if not max_tokens:
            check_punctual(channel, "combine", window)
    return [out, returned] if keep else [out]


def _check(y: Any, weights: Any, route: Any, transport: str) -> None:
    slots, sources, _, origins, _ = route
    if slots is None:
        raise TypeError("handle must come from this ExpertParallel's dispatch")
    check_tensor("y", y, ("rows", "hidden"), FLOATS)
    check_tensor("topk_weights", weights, ("tokens", "top_k"), (torch.float32,))
    check_choice("transport", transport, TRANSPORTS)
    device = slots.device
    check_device("y", y, device)
    check_device("topk_weights", weights, device)
    check_shape("topk_weights", weights, slots.shape)
    (rows, hidden), expected = y.shape, (sources if origins is None else origins).shape[0]
    if rows != expected:
        raise ValueError(f"y must have the {expected} rows that dispatch returned, not {rows}")
    if not hidden:
        raise ValueError("y must have at least one column")


def _fake(y: Any, weights: Any, group: str, *rest: Any) -> list[Tensor]:
    *_, y_tracked, weights_tracked, slots, sources = rest[:8]
    hidden = size_of(y, -1)
    out = like(y, (size_of(weights if slots is None else slots, 0), hidden))
    keep = group and (y_tracked or weights_tracked)
    return [out, like(y, (size_of(sources, 0), hidden))] if keep else [out]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    y, weights, group, _, _, _, check, _, _, *route, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    returned = output[-1] if group or y is None else y
    save_for_combine(ctx, y, weights, returned, Route(*route), group, check)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    return *combine_backward(ctx, grads[0]), *[None] * 13


_combine_op = define(
    "ep_combine(Tensor? y, Tensor? weights, str group, SymInt key, int max_tokens, str transport, "
    f"bool check, bool y_tracked, bool weights_tracked, {ROUTE}, Tensor? labels) -> Tensor[]",
    _combine,
    _fake,
    _setup_context,
    _backward,
)
