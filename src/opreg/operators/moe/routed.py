"""All of an MoE layer that follows its router's logits, for a few tokens: in three launches."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opreg.blocks.activations import APPROXIMATIONS, activate
from opreg.blocks.references import FLOATS, need_one_device, need_shape, need_tensor, widened
from opreg.blocks.row_tiles import KERNEL_FLOATS
from opreg.core.geometry import dense_like
from opreg.core.op import Target
from opreg.core.plan import Decline, Plan, TensorSpec, extra
from opreg.core.values import scaled
from opreg.operators.moe import route, thin
from opreg.runtime.custom_op import StaticInt, custom_op
from opreg.runtime.samples import NEAR_THE_FLOOR, random, samples

_OP = "routed_experts"


# fmt: off
def _fake(
    x: Tensor, logits: Tensor, top_k: StaticInt, normalize: bool, dtype: torch.dtype | None,
    gate_up: Tensor, down: Tensor, activation: str, residual: Tensor | None,
) -> Tensor:
    need_tensor(_OP, "x", x, ("tokens", "hidden"), FLOATS)
    need_tensor(_OP, "logits", logits, ("tokens", "experts"), FLOATS)
    need_tensor(_OP, "gate_up", gate_up, ("experts", "2 * intermediate", "hidden"), (x.dtype,))
    need_tensor(_OP, "down", down, ("experts", "hidden", "intermediate"), (x.dtype,))
    (tokens, hidden), (experts, _, inner) = x.shape, down.shape
    need_shape(_OP, "logits", logits, (tokens, experts))
    need_shape(_OP, "gate_up", gate_up, (experts, 2 * inner, hidden))
    need_shape(_OP, "down", down, (experts, hidden, inner))
    if residual is not None:
        need_tensor(_OP, "residual", residual, ("tokens", "hidden"), (x.dtype,))
        need_shape(_OP, "residual", residual, (tokens, hidden))
    need_one_device(_OP, x=x, logits=logits, gate_up=gate_up, down=down, residual=residual)
    if activation not in APPROXIMATIONS:
        raise ValueError(f"{_OP}: there is no activation {activation!r}")
    route.moe_route.fake(logits, top_k, normalize, dtype)
    return x.new_empty(x.shape)


def _reference(
    x: Tensor, logits: Tensor, top_k: StaticInt, normalize: bool, dtype: torch.dtype | None,
    gate_up: Tensor, down: Tensor, activation: str, residual: Tensor | None,
) -> Tensor:
    """`moe_route`, `moe_experts` and an add. This copies each slot's expert."""
    _fake(x, logits, top_k, normalize, dtype, gate_up, down, activation, residual)
    shares, ids = route.moe_route.reference(logits, top_k, normalize, dtype)
    gate, up = widened(gate_up[ids] @ x[:, None, :, None]).chunk(2, 2)
    rows = down[ids] @ (activate(gate, *APPROXIMATIONS[activation]) * up).to(x.dtype)
    total = (widened(rows[..., 0]) * shares[..., None]).sum(1).to(x.dtype)
    return (total if residual is None else total + residual).contiguous()


@custom_op(
    _reference,
    _fake,
    classes=("one", "several"),
    settings=thin.SETTINGS,
    rounds_midway=True,
    invariant=True,
    valid={"gate_up": scaled, "down": scaled},
    falls_back_on="fp32; unaligned rows; many more slots than experts; chips with few cores",
)
def routed_experts(
    target: Target, x: TensorSpec, logits: TensorSpec, top_k: int, normalize: bool,
    dtype: torch.dtype | None, gate_up: TensorSpec, down: TensorSpec, activation: str,
    residual: TensorSpec | None,
) -> Plan:
    if len(x.shape) != 2 or len(down.shape) != 3 or 0 in (*x.shape, *down.shape):
        raise Decline("there is nothing to multiply, or a tensor has the wrong rank")
    (tokens, hidden), (count, _, inner) = x.shape, down.shape
    due = (gate_up, (count, 2 * inner, hidden)), (down, (count, hidden, inner)), (residual, x.shape)
    for tensor, shape in due:
        if tensor and not (tensor.contiguous and tensor.shape == shape and tensor.dtype == x.dtype):
            raise Decline("the weights or the residual are strided, or do not match the tokens")
    route.need_logits(logits, top_k)
    if logits.shape != (tokens, count) or (dtype or logits.dtype) not in KERNEL_FLOATS:
        raise Decline("the logits do not match, or their shares' dtype has no kernel")
    ids = dense_like(x._replace(dtype=torch.int64), (tokens, top_k))
    shares = dense_like(x._replace(dtype=dtype or logits.dtype), ids.shape)
    experts = thin.Experts(x, ids, shares, gate_up, down, activation, residual)
    experts.need_thin(target)
    if not thin.is_few(ids.shape, down.shape):
        raise Decline("the slots are so many that sorting them pays")

    pointers = {1: logits.dtype, extra(0): shares.dtype, extra(1): ids.dtype}
    alone = {"BLOCK": 1, "num_warps": 1}  # a warp for each token, as only the latency counts
    (routing,) = route.routing(target, alone, logits, top_k, normalize, pointers)
    if target.device.looks_ahead:
        early = {"launch_pdl": True, "signals": True}
        routing = routing._replace(constants=routing.constants | early)
    out, gated = dense_like(x, x.shape), dense_like(x, (tokens * top_k, inner))
    shape_class = "one" if tokens == 1 else "several"
    launches = routing, *experts.launches(target, target.config(shape_class), gated, out)
    size = min(tokens * top_k, count) * 3 * hidden * inner * x.dtype.itemsize
    return Plan(out, launches, shape_class, size, None, (shares, ids, gated))
# fmt: on


def _bytes_read(x: Tensor, logits: Tensor, top_k: int, *rest: Any) -> int:
    gate_up, down = rest[2:4]
    used = len(logits.topk(top_k).indices.unique())
    return 2 * x.nbytes + logits.nbytes + used * (gate_up[0].nbytes + down[0].nbytes)


@samples(
    routed_experts,
    tune=[(1, 4, 8, 1024), (2, 6, 16, 512)],
    bench=[(768, 1, 8, 128, 2048), (768, 8, 8, 128, 2048), (14336, 1, 2, 8, 4096)],
    small=[(4,)],
    cost=4,
    reads=_bytes_read,
    goal=NEAR_THE_FLOOR,
)
def layer(
    width: int, tokens: int = 1, topk: int = 2, experts: int = 4, hidden: int = 32
) -> tuple[Any, ...]:
    width += -width % 8
    gate_up = random(experts, 2 * width, hidden).mul_(hidden**-0.5)
    down = random(experts, hidden, width).mul_(width**-0.5)
    logits = (torch.rand(tokens, experts).argsort(1) / 32).bfloat16()
    x, residual = random(tokens, hidden), random(tokens, hidden)
    return x, logits, topk, True, None, gate_up, down, "silu", residual
