"""Gated experts for a few tokens, as in generation: two launches of matrix-vector products.

Nothing is sorted. Neighbouring tasks read the same rows for other slots, so an expert that slots
share comes from the cache.
"""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from opreg.blocks.activations import activation_named
from opreg.blocks.division import divide, magic
from opreg.blocks.references import (
    INDICES,
)
from opreg.blocks.row_tiles import KERNEL_FLOATS, at, need_dense, need_rows, vector_of
from opreg.core.geometry import cdiv, dense_like
from opreg.core.language import jit, tl
from opreg.core.op import WARPS, Target, op, powers_of_two
from opreg.core.plan import INT32_LIMIT, OUT, Decline, Launch, Plan, TensorSpec, extra
from opreg.core.tasks import task_launch
from opreg.core.values import distinct, scaled
from opreg.operators.moe.maps import MAX_UNROLLED, choices
from opreg.runtime.samples import (
    AT_BANDWIDTH,
    Case,
    Workloads,
    random,
)

LANE_BYTES = 40  # of a core's buffer


# fmt: off
@jit
def moe_decode_up_kernel(
    x: tl.tensor, ids: tl.tensor, gate_up: tl.tensor, gated: tl.tensor,
    tasks: tl.tensor, experts: tl.tensor, width: tl.tensor, height: tl.tensor,
    slots: tl.tensor, multiplier: tl.tensor, code: tl.tensor,
    topk: tl.tensor, topk_multiplier: tl.tensor, topk_code: tl.tensor, stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        band = divide(task, slots, multiplier, code, False, False)
        slot = task - band * slots
        row = band * ROWS + tl.arange(0, ROWS)
        token = divide(slot, topk, topk_multiplier, topk_code, False, False)
        expert = tl.load(ids + slot)
        length = tl.where((expert >= 0) & (expert < experts), width.to(tl.int32) * VEC, 0)
        gate_row = expert.to(tl.int32) * 2 * height + row
        gate, up = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, length, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            mask = (row[:, None] < height) & (column < length)
            value = tl.load(at(x, token, stride, column, VEC, WIDE), column < length, 0.0)
            for_gate = tl.load(at(gate_up, gate_row, width, column, VEC, WIDE), mask, 0.0)
            for_up = tl.load(at(gate_up, gate_row + height, width, column, VEC, WIDE), mask, 0.0)
            gate += for_gate.to(tl.float32) * value.to(tl.float32)
            up += for_up.to(tl.float32) * value.to(tl.float32)
        result = ACTIVATION(tl.sum(gate, 1)) * tl.sum(up, 1)
        tl.store(gated + (slot * height + row), result.to(gated.dtype.element_ty), row < height)


@jit
def moe_decode_down_kernel(
    gated: tl.tensor, ids: tl.tensor, weights: tl.tensor, down: tl.tensor, out: tl.tensor,
    tasks: tl.tensor, experts: tl.tensor, width: tl.tensor, height: tl.tensor,
    tokens: tl.tensor, multiplier: tl.tensor, code: tl.tensor, topk: tl.tensor,
    UNROLL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VEC: tl.constexpr, WIDE: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        band = divide(task, tokens, multiplier, code, False, False)
        token = task - band * tokens
        row = band * ROWS + tl.arange(0, ROWS)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, width.to(tl.int32) * VEC, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            for first in range(0, topk, UNROLL):
                for k in tl.static_range(UNROLL):  # so that the slots' loads overlap
                    slot = token * topk + (first + k)
                    expert = tl.load(ids + slot, first + k < topk, -1)
                    live = (expert >= 0) & (expert < experts)
                    weight = tl.load(weights + slot, live, 0.0).to(tl.float32)
                    inside = column < tl.where(live, width.to(tl.int32), 0) * VEC
                    value = tl.load(at(gated, slot, width, column, VEC, WIDE), inside, 0.0)
                    rows = at(down, expert.to(tl.int32) * height + row, width, column, VEC, WIDE)
                    matrix = tl.load(rows, (row[:, None] < height) & inside, 0.0)
                    total += matrix.to(tl.float32) * (value.to(tl.float32) * weight)
        result = tl.sum(total, 1).to(out.dtype.element_ty)
        tl.store(out + (token * height + row), result, row < height)
# fmt: on


def _through_the_layer(*args: Any) -> Tensor:
    """The op's reference is a whole layer of other ops, so `fused.experts` defines its function."""
    return import_module("opreg.fused.experts").decode(*args)


@op(
    "moe_decode",
    valid={"topk_ids": distinct(lambda a: len(a.gate_up)), "gate_up": scaled, "down": scaled},
    function=_through_the_layer,
    settings={
        "ROWS": powers_of_two(2, 256),
        "COLUMNS": powers_of_two(64, 4096),
        "num_warps": WARPS,
    },
    falls_back_on="fp64; weights that are transposed, or of another dtype than the tokens",
)
def plan(
    target: Target,
    x: TensorSpec,
    topk_ids: TensorSpec,
    topk_weights: TensorSpec,
    gate_up: TensorSpec,
    down: TensorSpec,
    activation: str,
) -> Plan:
    need_rows(x)
    need_dense(topk_ids, 2, INDICES)
    need_dense(topk_weights, 2, KERNEL_FLOATS)
    if any(len(w.shape) != 3 or w.dtype != x.dtype or not w.contiguous for w in (gate_up, down)):
        raise Decline("the experts' weights are not dense, or not of the tokens' dtype")
    (tokens, topk), (experts, hidden, inner) = topk_ids.shape, down.shape
    shapes = (x.shape, topk_weights.shape, gate_up.shape)
    if shapes != ((tokens, hidden), (tokens, topk), (experts, 2 * inner, hidden)):
        raise Decline("the shapes do not match")
    if not 0 < max(tokens * topk, 2 * experts) * max(hidden, inner) < INT32_LIMIT:
        raise Decline("there are too many rows")
    if 0 in (*topk_ids.shape, *down.shape):
        raise Decline("there is nothing to multiply")

    config, slots = target.config("any"), tokens * topk
    rows = target.device.limits.lanes_within(config["ROWS"], config["COLUMNS"] * LANE_BYTES)
    config = {**config, "ROWS": rows}
    wide = max(gate_up.span, x.span, *x.strides) >= INT32_LIMIT

    def product(
        kernel: Any,
        pointers: dict[int, torch.dtype],
        matrix: tuple[int, int, int],
        vectors: int,
        *scalars: int,
        **constants: Any,
    ) -> Launch:
        height, width, vec = matrix
        tasks = cdiv(height, config["ROWS"]) * vectors
        scalars = (tasks, experts, width // vec, height, *magic(vectors), *scalars)
        constants |= {**config, "VEC": vec, "WIDE": wide}
        buffer_bytes = config["ROWS"] * config["COLUMNS"] * LANE_BYTES
        arguments = ((*pointers,), (*pointers.values(),), scalars, constants)
        return task_launch(target, kernel, tasks, *arguments, wide, buffer_bytes)

    vec = vector_of(x, gate_up)
    launches = (
        product(
            moe_decode_up_kernel,
            {0: x.dtype, 1: topk_ids.dtype, 3: x.dtype, extra(0): x.dtype},
            (inner, hidden, vec),
            slots,
            *magic(topk),
            x.strides[0] // vec,
            ACTIVATION=activation_named(activation)[0],
        ),
        product(
            moe_decode_down_kernel,
            {extra(0): x.dtype, 1: topk_ids.dtype, 2: topk_weights.dtype, 4: x.dtype, OUT: x.dtype},
            (hidden, inner, vector_of(down)),
            tokens,
            topk,
            UNROLL=1 if target.device.limits.has_few_cores else min(topk, MAX_UNROLLED),
        ),
    )
    result, gated = dense_like(x, x.shape), dense_like(x, (slots, inner))
    return Plan(result, launches, "any", result.numel * x.dtype.itemsize, None, (gated,))


# Tokens, top-k, experts, hidden size and intermediate size.
LAYERS = [(1, 8, 128, 2048, 768), (8, 8, 128, 2048, 768), (1, 2, 8, 4096, 14336)]


def _eager(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, _: str
) -> Tensor:
    """The batched matmul that `transformers` uses in generation."""
    gate, up = (gate_up[ids] @ x[:, None, :, None]).chunk(2, 2)
    outputs = down[ids] @ (torch.nn.functional.silu(gate) * up)
    return (outputs[..., 0] * weights[..., None]).sum(1).to(x.dtype)


def _inputs(tokens: int, topk: int, experts: int, hidden: int, inner: int) -> tuple[Any, ...]:
    gate_up = random(experts, 2 * inner, hidden).mul_(hidden**-0.5)
    down = random(experts, hidden, inner).mul_(inner**-0.5)
    routing = (choices(tokens, topk, experts), torch.rand(tokens, topk))
    return random(tokens, hidden), *routing, gate_up, down, "silu"


def _bytes_read(x: Tensor, ids: Tensor, _: Tensor, gate_up: Tensor, down: Tensor, __: str) -> int:
    return x.nbytes + len(ids.unique()) * (gate_up[0].nbytes + down[0].nbytes)


def layer(tokens: int, topk: int, experts: int, hidden: int, inner: int) -> Case:
    return Case(
        "moe_decode",
        f"top-{topk} of {experts}, {tokens}x{hidden}x{inner} bf16",
        _eager,
        partial(_inputs, tokens, topk, experts, hidden, inner),
        _bytes_read,
        AT_BANDWIDTH,
    )


def _sample(tokens: int, topk: int, hidden: int, size: int) -> Case:
    """Here the size is that of the weights read."""
    inner = 8 * max(1, size // (48 * tokens * topk * hidden))
    return layer(tokens, topk, 2 * tokens * topk, hidden, inner)


WORKLOADS = Workloads(
    benchmarks=[layer(*each) for each in LAYERS],
    samples=[partial(_sample, 1, 4, 2880), partial(_sample, 2, 6, 1024)],
    small=[layer(1, 8, 128, 128, 64)],
    growing=lambda n: layer(n, 1, 256, 64, 32),
)
