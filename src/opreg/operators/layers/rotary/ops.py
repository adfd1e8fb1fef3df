"""Plan the rotary embedding of q and k as one launch. Its backward is the same kernel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.rows import layout
from opreg.blocks.rows.layout import TRANSFER_BYTES, is_wide, scratch
from opreg.core.chain import chained
from opreg.core.geometry import (
    VECTOR_BYTES,
    cdiv,
    dense_like,
    dense_strides,
    gcd,
    next_power_of_two,
)
from opreg.core.op import Target
from opreg.core.plan import INT32_LIMIT, OUT, Decline, Plan, TensorSpec, extra
from opreg.core.tasks import task_launch
from opreg.operators.layers.rotary import reference
from opreg.operators.layers.rotary.kernel import rotary_kernel
from opreg.operators.layers.rows import need_alike, need_weight, number_bits, stages_for, sum_shares
from opreg.runtime.custom_op import custom_op, for_backward

SETTINGS = {name: values for name, values in layout.SETTINGS.items() if name != "WIDTH"}
MAX_DIM = 1024
# For each element of a tile, where a core manages its own buffer. It pads one that moves alone.
BUFFER_BYTES, STRIDED_BUFFER_BYTES = 96, 384
K_OUT, WEIGHT_GRADIENTS, SHARES = range(3)  # the plan's extras

Pair = Sequence[TensorSpec]  # something of q's, and the same of k's


def _pair(of_q: TensorSpec | None, of_k: TensorSpec | None) -> Pair:
    if (of_q is None) != (of_k is None):
        raise Decline("only one of q and k has a norm")
    return () if of_q is None or of_k is None else (of_q, of_k)


def _check(q: TensorSpec, k: TensorSpec, cos: TensorSpec, sin: TensorSpec) -> None:
    need_alike(q)
    need_alike(k)
    need_alike(cos, sin)
    if (len(q.shape), len(k.shape), len(cos.shape)) != (4, 4, 3):
        raise Decline("q and k must have four dims, and cos and sin three")
    batch, heads, seq, dim = q.shape
    rot = cos.shape[2]
    if k.shape != (batch, k.shape[1], seq, dim) or cos.shape[:2] not in ((1, seq), (batch, seq)):
        raise Decline("the shapes do not match")
    if rot % 2 or rot > dim:
        raise Decline("the last dim of cos is odd, or longer than a head")
    if dim > MAX_DIM or batch * seq * (heads + k.shape[1]) >= INT32_LIMIT:
        raise Decline("the heads are too long, or too many")
    if _strides(cos) != _strides(sin):
        raise Decline("cos and sin have different strides")


def _strides(tensor: TensorSpec) -> tuple[int, ...]:
    """With 0 along a dim of one element, which is how `cos` serves every batch."""
    return tuple([stride * (size > 1) for size, stride in zip(tensor.shape, tensor.strides)])


def _by_token(like: TensorSpec) -> TensorSpec:
    return TensorSpec(like.shape, dense_strides(like.shape, (3, 1, 2, 0)), like.dtype, like.device)


def _run(unit: int, *tensors: TensorSpec) -> int:
    """The `RUN` of `tiles.py` that suits all of `tensors`, whose pieces come in this `unit`."""
    for tensor in tensors:
        *outer, step = _strides(tensor)
        if step != 1:
            return 0
        size = tensor.dtype.itemsize
        unit = gcd(unit, VECTOR_BYTES // size, tensor.misalignment // size, *outer)
    return unit


def _plan(
    target: Target,
    sources: Pair,
    tables: Pair,
    weights: Pair,
    inputs: Pair,
    eps: float,
    interleaved: bool,
    backward: bool = False,
    sums: bool = False,
) -> Plan:
    """The call's tensors come in the order of these arguments. `inputs` are those of the norm."""
    (q, k), (cos, sin) = sources, tables
    _check(q, k, cos, sin)
    batches, _, seq, dim = q.shape
    for weight in weights:
        need_weight(weight, dim)
    for source, input in zip(sources, inputs):
        need_alike(source, input)
    shape_class = "summing" if sums else "normed" if weights else "plain"
    config, limits = target.config(shape_class), target.device.limits

    half = cos.shape[2] // 2
    least = TRANSFER_BYTES // 2 if limits.has_few_cores else 1
    half_lanes, rest_lanes = (
        n and max(least, next_power_of_two(n)) for n in (half, dim - 2 * half)
    )
    width = next_power_of_two(2 * half_lanes + rest_lanes)
    adjacent = all(each.strides[-1] == 1 for each in (*sources, *tables, *inputs))
    element = BUFFER_BYTES if adjacent and not interleaved else STRIDED_BUFFER_BYTES
    room = 1 << (limits.buffer_bytes // element).bit_length() - 1
    rows = max(1, min(config["BLOCK"], room) // width)
    packed = adjacent and not limits.has_few_cores
    q_tiles, k_tiles = (
        cdiv(batches * seq * heads, rows) if packed else batches * heads * cdiv(seq, rows)
        for heads in (q.shape[1], k.shape[1])
    )
    # Tasks that sum are kept even if idle: another number of shares would need another kernel.
    most = limits.cores * (1 if limits.has_few_cores else config["TASKS_PER_CORE"])
    tasks = max(2, most if sums else min(most, q_tiles + k_tiles))
    k_tasks = min(cdiv(tasks * k_tiles, q_tiles + k_tiles), tasks - 1)

    q_out, k_out = _by_token(q), _by_token(k)
    extras: list[TensorSpec | None] = [k_out, None, None]
    if sums:
        dtype = torch.promote_types(weights[0].dtype, weights[1].dtype)
        extras[WEIGHT_GRADIENTS] = dense_like(q, (2, dim))._replace(dtype=dtype)
        extras[SHARES] = scratch(q, tasks * 2 * dim, torch.float32)

    unit = 1 if limits.has_few_cores else gcd(8, half, dim)
    wide = is_wide(*sources, *tables, *inputs, q_out, k_out)
    # Where the kernel has no use for a pair, it gets the sources again.
    pairs = (sources, tables, weights or sources, inputs or sources, (q_out, k_out))
    tile_bytes = rows * width * sum(each[0].dtype.itemsize for each in pairs[:4])
    stages = stages_for(config, tile_bytes, 1)
    # Whole vectors that are loaded ahead skip the nearest cache, where heads share their angles.
    table_unit = unit if stages == 1 else gcd(unit, VECTOR_BYTES // 2 // cos.dtype.itemsize)
    launch = task_launch(
        target,
        rotary_kernel,
        tasks,
        (0, 1, 2, 3, *((4, 5) if weights else (0, 1)), *((6, 7) if inputs else (0, 1)))
        + (OUT, extra(K_OUT), extra(SHARES)),
        (*[each.dtype for pair in pairs for each in pair], torch.float32),
        (tasks - k_tasks, k_tasks, q_tiles, k_tiles, batches, q.shape[1], k.shape[1], seq, half)
        + (dim, number_bits(eps), *[n for each in (cos, q, k, *pairs[3]) for n in _strides(each)]),
        {
            "Q_RUN": _run(unit, q),
            "K_RUN": _run(unit, k),
            "X_RUN": _run(unit, *inputs),
            "COS_RUN": _run(table_unit, *tables),
            "WEIGHT_RUN": _run(unit, *weights) if weights else None,
            "OUT_RUN": _run(unit, q_out, k_out),
            "BACKWARD": backward,
            "INTERLEAVED": bool(interleaved),
            "SUMS": sums,
            "ROWS": rows,
            "WIDTH": width,
            "HALF": half_lanes,
            "REST": rest_lanes,
            "PACKED": packed,
            "WIDE": wide,
            "UNIT": unit,
            "EVICT": "evict_first" if config["evict_first"] else "",
            "STAGES": stages,
            "FIXED": target.invariant,
            "num_warps": config["num_warps"],
        },
        wide,
        rows * width * element * limits.has_few_cores,
    )
    summing = sum_shares(target, config, extras, SHARES, WEIGHT_GRADIENTS) if sums else ()
    size = (q.numel + k.numel) * q.dtype.itemsize
    launches = chained(target, (launch, *summing))
    return Plan(q_out, launches, shape_class, size, None, tuple(extras), 1 + backward)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, cos, sin, q_weight, k_weight, ctx.eps, ctx.interleaved = inputs
    if q_weight is None and not (cos.requires_grad or sin.requires_grad):
        q = k = None
    ctx.save_for_backward(cos, sin, q_weight, k_weight, q, k)


def _gradient(ctx: Any, grad_q: Tensor, grad_k: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin, q_weight, k_weight, q, k = ctx.saved_tensors
    needs = ctx.needs_input_grad
    backward = for_backward(rotary_backward)
    grads = backward(
        grad_q,
        grad_k,
        cos,
        sin,
        q_weight,
        k_weight,
        q,
        k,
        ctx.eps,
        ctx.interleaved,
        needs[4] or needs[5],
    )
    grad_cos = grad_sin = None
    if needs[2] or needs[3]:
        of_q = reference.table_gradients(
            grad_q, reference.source_of(q, q_weight, ctx.eps), cos.shape, ctx.interleaved
        )
        of_k = reference.table_gradients(
            grad_k, reference.source_of(k, k_weight, ctx.eps), cos.shape, ctx.interleaved
        )
        grad_cos, grad_sin = of_q[0] + of_k[0], of_q[1] + of_k[1]
    of_weights = (None, None) if grads[2] is None else grads[2].unbind()
    return *grads[:2], grad_cos, grad_sin, *of_weights, None, None


def _shards(q: Tensor, k: Tensor, cos: Any, *_: Any) -> str:
    table = "_s_" if isinstance(cos, Tensor) and cos.shape[:1] == (1,) else "bs_"
    return f"bhs_ bhs_ {table} {table} -> bhs_ bhs_"


_rotary = partial(
    custom_op,
    family="rotation",
    classes=("plain", "normed", "summing"),
    settings=SETTINGS,
    falls_back_on=f"fp64; empty inputs; heads over {MAX_DIM}; cos and sin with different strides",
)


@_rotary(
    reference.rotary, reference.fake, save=_save, gradient=_gradient, shards=_shards, invariant=True
)
def rotary(
    target: Target,
    q: TensorSpec,
    k: TensorSpec,
    cos: TensorSpec,
    sin: TensorSpec,
    q_weight: TensorSpec | None,
    k_weight: TensorSpec | None,
    eps: float,
    interleaved: bool,
) -> Plan:
    return _plan(target, (q, k), (cos, sin), _pair(q_weight, k_weight), (), eps, interleaved)


@_rotary(reference.backward, reference.fake_backward)
def rotary_backward(
    target: Target,
    grad_q: TensorSpec,
    grad_k: TensorSpec,
    cos: TensorSpec,
    sin: TensorSpec,
    q_weight: TensorSpec | None,
    k_weight: TensorSpec | None,
    q: TensorSpec | None,
    k: TensorSpec | None,
    eps: float,
    interleaved: bool,
    for_weights: bool,
) -> Plan:
    """The weights' gradients come as one tensor, so that one launch sums both."""
    weights = _pair(q_weight, k_weight)
    inputs = _pair(q, k) if weights else ()
    if len(inputs) != len(weights) or (for_weights and not weights):
        raise Decline("the norm's inputs or weights are missing")
    grads, tables = (grad_q, grad_k), (cos, sin)
    return _plan(target, grads, tables, weights, inputs, eps, interleaved, True, for_weights)
