"""The experts of current MoE models: each product alone, and a whole layer with its backward."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg.core.op import Op
from opreg.core.tensors import tensors_in
from opreg.operators.matmul.grouped import ops
from opreg.runtime.samples import BF16, Case, Pace, Workloads, random

Sizes = tuple[int, int, int, int]  # top-k, experts, hidden size and intermediate size
QWEN3_30B, MIXTRAL, TUNED = (8, 128, 2048, 768), (2, 8, 4096, 14336), (4, 16, 1536, 512)
TINY = (2, 4, 32, 16)


def _choices(tokens: int, top_k: int, experts: int) -> Tensor:
    return torch.rand(tokens, experts).topk(top_k).indices


def _sorted(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each row's slot, and where each expert's rows end."""
    keys, sources = ids.flatten().sort(stable=True)
    numbers = torch.arange(experts, device=ids.device)
    return sources.int(), (keys <= numbers[:, None]).sum(1).int()


def _matrices(experts: int, height: int, width: int) -> Tensor:
    return random(experts, height, width).mul_(width**-0.5)


def _arguments(form: str, tokens: int, sizes: Sizes) -> tuple[Any, ...]:
    top_k, experts, hidden, inner = sizes
    rows, (sources, ends) = tokens * top_k, _sorted(_choices(tokens, top_k, experts), experts)
    if form == "gate and up":
        slots, gate_up = (
            sources.argsort().view(tokens, top_k),
            _matrices(experts, 2 * inner, hidden),
        )
        return random(tokens, hidden), gate_up, ends, slots.int(), sources, "silu", True
    if form == "down":
        return random(rows, inner), _matrices(experts, hidden, inner).mT, ends
    if form == "input's gradient":
        return random(rows, 2 * inner), _matrices(experts, 2 * inner, hidden), ends
    return random(rows, hidden).t(), random(rows, inner), ends


def _all_bytes(*args: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(args))


def product(form: str, tokens: int, sizes: Sizes) -> Case:
    op: Op = ops.grouped_glu if form == "gate and up" else ops.grouped_mm
    assert op.reference is not None
    name = "{}, {} tokens, top-{} of {}, {}x{}".format(form, tokens, *sizes)
    build = partial(_arguments, form, tokens, sizes)
    return Case(op.name, name, op.reference, build, _all_bytes, Pace(1))


def patched(tokens: int, sizes: Sizes) -> Case:
    case = product("down", tokens, sizes)
    return case._replace(
        op="grouped_matmul", function=lambda *args: torch.ops.aten._grouped_mm(*args)
    )


def _sample(form: str, sizes: Sizes, size: int) -> Case:
    """Small samples have smaller experts too."""
    top_k, experts, hidden, inner = sizes if size >= 2**22 else (*TINY[:3], sizes[3] % 8 + 16)
    return product(form, max(2, size // (2 * top_k * hidden)), (top_k, experts, hidden, inner))


def layer(tokens: int, sizes: Sizes) -> tuple[Tensor, ...]:
    top_k, experts, hidden, inner = sizes
    routing = _choices(tokens, top_k, experts), torch.rand(tokens, top_k)
    matrices = _matrices(experts, 2 * inner, hidden), _matrices(experts, hidden, inner)
    return random(tokens, hidden), random(tokens, hidden), *routing, *matrices


def _eager_experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """As `transformers` has them. PyTorch's kernel lacks the fp64 in which results are judged."""
    sources, ends = _sorted(ids, len(down))
    has_kernel = x.dtype == BF16 and hasattr(functional, "grouped_mm")

    def project(rows: Tensor, matrices: Tensor) -> Tensor:
        if has_kernel:
            return functional.grouped_mm(rows, matrices.mT, offs=ends)
        return torch.cat([*map(functional.linear, rows.tensor_split(ends[:-1].tolist()), matrices)])

    gate, up = project(x[sources // ids.shape[1]], gate_up).chunk(2, 1)
    rows = project(functional.silu(gate) * up, down) * weights.flatten()[sources, None]
    return rows[sources.argsort()].view(*ids.shape, -1).sum(1).to(x.dtype)


def _fused_experts(*args: Tensor) -> Tensor:
    return import_module("opreg.fused").moe_experts(*args)


def with_backward(experts: Callable[..., Tensor], grad: Tensor, *args: Tensor) -> list[Tensor]:
    """Gives a corner of the result and of each gradient, as judging them all would take minutes."""
    inputs = [each.detach().requires_grad_(each.is_floating_point()) for each in args]
    result = experts(*inputs)
    grads = torch.autograd.grad(result, [each for each in inputs if each.requires_grad], grad)
    return [each.flatten()[:64] for each in (result.detach(), *grads)]


def training(tokens: int) -> Case:
    return Case(
        "grouped_glu",
        f"the experts of Qwen3-30B-A3B with backward, {tokens} tokens",
        partial(with_backward, _eager_experts),
        partial(layer, tokens, QWEN3_30B),
        _all_bytes,
        Pace(1.15, of="opreg without"),
        partial(with_backward, _fused_experts),
        without=("grouped_mm",),
    )


FORMS = ("gate and up", "down", "input's gradient", "weights' gradient")
WORKLOADS = Workloads(
    benchmarks=[
        *map(training, (4000, 9001, 16384)),
        *(product(form, 4096, MIXTRAL) for form in FORMS[1:]),
        *(patched(tokens, QWEN3_30B) for tokens in (200, 3001)),
    ],
    samples=[
        *(partial(_sample, form, TUNED) for form in FORMS),
        partial(_sample, "down", (*TUNED[:3], 501)),
    ],
    small=[product("down", 16, (2, 8, 256, 128)), patched(16, (2, 8, 256, 128))],
    growing=lambda tokens: product("down", tokens, TINY),
)
