"""A router's softmax, top-k and normalisation in one pass over its logits; and the backward."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.ordered import tile_sum
from opreg.blocks.references import (
    FLOATS,
    need_one_device,
    widened,
)
from opreg.blocks.row_tiles import KERNEL_FLOATS, at, vector_of
from opreg.blocks.rows.keys import greatest
from opreg.core.geometry import cdiv, dense_like, is_integer, next_power_of_two
from opreg.core.language import jit, tl
from opreg.core.op import WARPS, Target, powers_of_two
from opreg.core.plan import INT32_LIMIT, OUT, Config, Decline, Launch, Plan, TensorSpec, extra
from opreg.core.tasks import task_launch
from opreg.core.values import distinct
from opreg.operators.moe.maps import (
    choices,
)
from opreg.runtime.custom_op import StaticInt, custom_op, for_backward
from opreg.runtime.samples import (
    AT_BANDWIDTH,
    random,
    samples,
    sector_bytes,
)

MAX_EXPERTS = 2048
MAX_TOP_K = 64
LANE_BYTES = 48  # of a core's buffer
ROUTER: dict[str, Any] = {
    "settings": {"BLOCK": powers_of_two(64, 2**16), "num_warps": WARPS},
    "falls_back_on": f"fp64; over {MAX_EXPERTS} experts or top-{MAX_TOP_K}",
}


def _fake(
    logits: Tensor, top_k: StaticInt, normalize: bool, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    if not isinstance(logits, Tensor) or logits.dtype not in FLOATS:
        found = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
        raise TypeError(f"moe_route: logits must be a floating-point tensor, not {found}")
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"moe_route: dtype must be a floating-point dtype, not {dtype}")
    if isinstance(top_k, bool) or not isinstance(top_k, int):
        raise TypeError(f"moe_route: top_k must be an int, not {type(top_k).__name__}")
    if logits.dim() == 0:
        raise ValueError("moe_route: logits must have shape [..., experts], not []")
    *tokens, experts = logits.shape
    if not 1 <= top_k <= experts:
        raise ValueError(f"moe_route: top_k must be from 1 to the {experts} experts, not {top_k}")
    weights = logits.new_empty(*tokens, top_k, dtype=dtype or logits.dtype)
    return weights, logits.new_empty(weights.shape, dtype=torch.int64)


def _reference(
    logits: Tensor, top_k: StaticInt, normalize: bool, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    _fake(logits, top_k, normalize, dtype)
    ids = logits.argsort(dim=-1, descending=True, stable=True)[..., :top_k].contiguous()
    if normalize:
        weights = widened(logits).gather(-1, ids).softmax(-1)
    else:
        weights = widened(logits).softmax(-1).gather(-1, ids)
    return weights.to(dtype or logits.dtype), ids


def _fake_backward(grad: Tensor, logits: Tensor, ids: Tensor, normalize: bool) -> Tensor:
    need_one_device("moe_route", grad=grad, logits=logits, ids=ids)
    if grad.shape != ids.shape or ids.shape[:-1] != logits.shape[:-1]:
        raise ValueError("moe_route: the gradient and the ids do not match the logits")
    return logits.new_empty(logits.shape)


def _reference_backward(grad: Tensor, logits: Tensor, ids: Tensor, normalize: bool) -> Tensor:
    _fake_backward(grad, logits, ids, normalize)
    x = widened(logits).contiguous()
    if normalize:
        x = torch.full_like(x, -torch.inf).scatter(-1, ids, x.gather(-1, ids))
    shares, upstream = x.softmax(-1), torch.zeros_like(x).scatter(-1, ids, grad.to(x.dtype))
    return (shares * (upstream - (shares * upstream).sum(-1, keepdim=True))).to(logits.dtype)


# fmt: off
@jit
def moe_route_kernel(
    logits: tl.tensor, weights: tl.tensor, ids: tl.tensor,
    tasks: tl.tensor, tokens: tl.tensor, width: tl.tensor, topk: tl.tensor,
    PACKED: tl.constexpr, NORMALIZE: tl.constexpr, FIXED: tl.constexpr,
    K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr,
) -> None:
    column, rank = tl.arange(0, COLUMNS)[None, :], tl.arange(0, K)[None, :]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row = task * ROWS + tl.arange(0, ROWS)
        token = row[:, None]
        inside = (token < tokens) & (column < width * VEC)
        x = tl.load(at(logits, row, width, column, VEC, False), inside, 0.0).to(tl.float32)
        x = tl.where(x == 0, 0.0, x)  # the two zeros tie
        best, places = greatest(
            x, token, column, rank, width * VEC, topk, False, PACKED, tl.float32, COLUMNS, 1
        )
        peak = tl.sum(tl.where(rank == 0, best, 0.0), 1, keep_dims=True)
        shares = tl.exp(tl.where(rank < topk, best, float("-inf")) - peak)
        if NORMALIZE:
            total = tile_sum(shares, 1, FIXED)
        else:
            x = tl.where(column < width * VEC, x, float("-inf"))
            total = tile_sum(tl.exp(x - peak), 1, FIXED)
        slot, chosen = token * topk + rank, (token < tokens) & (rank < topk)
        tl.store(weights + slot, (shares / total).to(weights.dtype.element_ty), chosen)
        tl.store(ids + slot, places.to(tl.int64), chosen)


@jit
def moe_route_backward_kernel(
    grad: tl.tensor, logits: tl.tensor, ids: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, tokens: tl.tensor, width: tl.tensor, topk: tl.tensor,
    NORMALIZE: tl.constexpr,
    K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr,
) -> None:
    """A softmax's backward: whole rows as if no expert were chosen, and then those that are.

    Normalised weights are the softmax of the chosen logits alone.
    """
    DTYPE: tl.constexpr = out.dtype.element_ty
    column, rank = tl.arange(0, COLUMNS)[None, :], tl.arange(0, K)[None, :]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row = task * ROWS + tl.arange(0, ROWS)
        token = row[:, None]
        inside, slot = (token < tokens) & (column < width * VEC), token * topk + rank
        id = tl.load(ids + slot, (token < tokens) & (rank < topk), -1).to(tl.int32)
        place, chosen = token * (width * VEC) + id, (id >= 0) & (id < width * VEC)
        upstream = tl.load(grad + slot, chosen, 0.0).to(tl.float32)
        best = tl.where(chosen, tl.load(logits + place, chosen).to(tl.float32), float("-inf"))
        peak = tl.max(best, 1, keep_dims=True)
        shares = tl.exp(best - peak)
        if NORMALIZE:
            total = tl.sum(shares, 1, keep_dims=True)
        else:
            x = tl.load(at(logits, row, width, column, VEC, False), inside).to(tl.float32)
            others = tl.exp(tl.where(inside, x, float("-inf")) - peak)
            total = tl.sum(others, 1, keep_dims=True)
        mean = tl.sum(shares * upstream, 1, keep_dims=True) / total
        if NORMALIZE:
            others = tl.zeros([ROWS, COLUMNS], tl.float32)
        else:
            others *= -mean / total
        tl.store(at(out, row, width, column, VEC, False), others.to(DTYPE), inside)
        tl.debug_barrier()
        tl.store(out + place, (shares / total * (upstream - mean)).to(DTYPE), chosen)
# fmt: on


def need_logits(logits: TensorSpec, top_k: int) -> None:
    if not logits.shape or logits.dtype not in KERNEL_FLOATS or not logits.contiguous:
        raise Decline("the logits are not dense, or of a dtype that the kernel takes")
    if not is_integer(top_k) or not 1 <= top_k <= min(logits.shape[-1], MAX_TOP_K):
        raise Decline("top_k is out of range")
    if logits.shape[-1] > MAX_EXPERTS or logits.numel >= INT32_LIMIT:
        raise Decline("there are too many experts or tokens")


def _launches(
    target: Target,
    config: Config,
    kernel: Any,
    logits: TensorSpec,
    top_k: int,
    pointers: dict[int, torch.dtype],
    **constants: Any,
) -> tuple[Launch, ...]:
    experts, vec = logits.shape[-1], vector_of(logits)
    columns = next_power_of_two(max(experts, 16))
    rows, tokens = max(1, config["BLOCK"] // columns), logits.numel // experts
    if tokens == 0:
        return ()
    tasks, lanes = cdiv(tokens, rows), rows * columns
    constants |= {"K": next_power_of_two(max(top_k, 8)), "ROWS": rows, "COLUMNS": columns}
    constants |= {"VEC": vec, "num_warps": config["num_warps"]}
    arguments = ((*pointers,), (*pointers.values(),), (tasks, tokens, experts // vec, top_k))
    return (task_launch(target, kernel, tasks, *arguments, constants, False, lanes * LANE_BYTES),)


def routing(
    target: Target,
    config: Config,
    logits: TensorSpec,
    top_k: int,
    normalize: bool,
    pointers: dict[int, torch.dtype],
) -> tuple[Launch, ...]:
    """`pointers` are those of the logits, the weights and the ids."""
    constants = {"PACKED": logits.dtype.itemsize == 2, "NORMALIZE": bool(normalize)}
    constants["FIXED"] = target.invariant
    return _launches(target, config, moe_route_kernel, logits, top_k, pointers, **constants)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.normalize = inputs[2]


def _gradient(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    backward = for_backward(moe_route_backward)
    logits, ids = ctx.saved_tensors
    return backward(grad.contiguous(), logits, ids, ctx.normalize), None, None, None


@custom_op(
    _reference,
    _fake,
    save=_save,
    gradient=_gradient,
    shards="*_ -> *_ *_",
    invariant=True,
    **ROUTER,
)
def moe_route(
    target: Target, logits: TensorSpec, top_k: int, normalize: bool, dtype: torch.dtype | None
) -> Plan:
    need_logits(logits, top_k)
    if dtype is not None and dtype not in KERNEL_FLOATS:
        raise Decline("the weights are not of a dtype that the kernel takes")
    shape = (*logits.shape[:-1], top_k)
    weights = dense_like(logits._replace(dtype=dtype or logits.dtype), shape)
    ids = dense_like(logits._replace(dtype=torch.int64), shape)
    pointers = {0: logits.dtype, OUT: weights.dtype, extra(0): ids.dtype}
    launches = routing(target, target.config("any"), logits, top_k, normalize, pointers)
    return Plan(weights, launches, "any", logits.numel * logits.dtype.itemsize, None, (ids,), 1)


@custom_op(
    _reference_backward,
    _fake_backward,
    valid={"ids": distinct(lambda a: a.logits.shape[-1])},
    **ROUTER,
)
def moe_route_backward(
    target: Target, grad: TensorSpec, logits: TensorSpec, ids: TensorSpec, normalize: bool
) -> Plan:
    need_logits(logits, ids.shape[-1] if ids.shape else 0)
    if not (grad.contiguous and ids.contiguous and grad.dtype in KERNEL_FLOATS):
        raise Decline("the gradient or the ids are not dense, or of another dtype")
    if grad.shape != ids.shape or ids.shape[:-1] != logits.shape[:-1] or ids.dtype != torch.int64:
        raise Decline("the gradient and the ids do not match the logits")
    pointers = {0: grad.dtype, 1: logits.dtype, 2: ids.dtype, OUT: logits.dtype}
    kernel, size = moe_route_backward_kernel, logits.numel * logits.dtype.itemsize
    arguments = target.config("any"), kernel, logits, ids.shape[-1], pointers
    launches = _launches(target, *arguments, NORMALIZE=bool(normalize))
    return Plan(dense_like(logits, logits.shape), launches, "any", size)


def _eager(logits: Tensor, top_k: int, normalize: bool, dtype: None) -> tuple[Tensor, Tensor]:
    weights, ids = logits.softmax(-1, dtype=torch.float32).topk(top_k)
    return (weights / weights.sum(-1, keepdim=True)).to(logits.dtype), ids


def _bytes_read(grad: Tensor, logits: Tensor, ids: Tensor, _: bool) -> int:
    chosen = sector_bytes(logits, lambda touched: touched.scatter_(1, ids, True))
    return grad.nbytes + chosen + ids.nbytes


ROUTERS = [(8, 8, 128), (8192, 8, 128), (16384, 2, 8), (131072, 8, 256)]  # tokens, top-k, experts
_samples = partial(
    samples, tune=[(6, 160), (4, 60)], small=[(4, 8, 128)], cost=8, goal=AT_BANDWIDTH
)


@_samples(moe_route, bench=ROUTERS, eager=_eager)
def scores(tokens: int, topk: int = 2, experts: int = 8) -> tuple[Any, ...]:
    """No two in a row are equal, as `topk` may break a tie either way."""
    return (torch.rand(tokens, experts).argsort(1) / 32 - 4).bfloat16(), topk, True, None


@_samples(moe_route_backward, bench=ROUTERS[1:], reads=_bytes_read)
def gradients(tokens: int, topk: int = 2, experts: int = 8) -> tuple[Any, ...]:
    return random(tokens, topk), random(tokens, experts), choices(tokens, topk, experts), True
