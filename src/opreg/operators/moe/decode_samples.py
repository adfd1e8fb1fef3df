"""The experts in generation, against the batched matmul that `transformers` uses there."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opreg.fused import moe_experts
from opreg.operators.moe.sort_samples import choices
from opreg.runtime.samples import Case, Goal, Workloads, random

# Tokens, top-k, experts, hidden size and intermediate size.
LAYERS = [(1, 8, 128, 2048, 768), (8, 8, 128, 2048, 768), (1, 2, 8, 4096, 14336)]


def _plain(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, _: str
) -> Tensor:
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
        _plain,
        partial(_inputs, tokens, topk, experts, hidden, inner),
        _bytes_read,
        Goal(1.15),
        lambda *args: moe_experts(*args[:5]),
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
