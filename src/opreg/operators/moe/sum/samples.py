"""The expert counts and hidden sizes of current MoE models."""

from functools import partial

import torch

from opreg.operators.moe.sum.function import moe_sum
from opreg.runtime.edges import (
    Edge,
    far_apart,
    into_a_slice,
    whole_numbers,
)
from opreg.runtime.samples import SHORT_NAMES, Case, Goal, Workloads, random, sector_bytes


def experts(
    tokens: int,
    topk: int,
    hidden: int,
    dtype: torch.dtype = torch.bfloat16,
    by_expert: bool = False,
) -> Case:
    def build() -> tuple[torch.Tensor]:
        if by_expert:
            return (random(topk, tokens, hidden, dtype=dtype).transpose(0, 1),)
        return (random(tokens, topk, hidden, dtype=dtype),)

    name = f"top-{topk} {tokens}x{hidden} {SHORT_NAMES[dtype]}" + ", by expert" * by_expert
    return Case("moe_sum", name, lambda x: x.sum(1), build, sector_bytes, Goal(1.08))


def routed(tokens: int, topk: int, hidden: int) -> Case:
    """A quarter of the slots went to other ranks."""

    def build() -> tuple[torch.Tensor, torch.Tensor]:
        return random(tokens, topk, hidden), torch.randint(-16, 48, (tokens, topk))

    return Case(
        "moe_sum",
        f"top-{topk} {tokens}x{hidden} bf16, with topk_ids",
        lambda x, ids: torch.where(ids[..., None] >= 0, x, 0).sum(1),
        build,
        lambda x, ids: int((ids >= 0).sum()) * x[0, 0].nbytes + ids.nbytes,
        Goal(1.15),
        lambda x, ids: moe_sum(x, topk_ids=ids),
    )


def _sample(topk: int, hidden: int, size: int) -> Case:
    return experts(max(1, size // (hidden * topk)), topk, hidden)


WORKLOADS = Workloads(
    benchmarks=[
        experts(1, 8, 7168),
        experts(256, 8, 5120),
        experts(4096, 2, 4096),
        experts(32768, 2, 2048),
        experts(3001, 4, 2880),
        experts(5000, 6, 2048),
        experts(1000, 8, 5120),
        experts(4096, 8, 7168),
        experts(4096, 8, 4096, torch.float16),
        experts(2500, 4, 4096, torch.float32),
        experts(4096, 8, 2048, by_expert=True),
        experts(4096, 10, 2048),
        experts(4096, 4, 2881),
        routed(4096, 8, 7168),
    ],
    samples=[
        partial(_sample, topk, hidden)
        for topk, hidden in [
            *((2, 3072), (2, 6144), (3, 1536), (4, 6144), (6, 3584), (8, 6144), (9, 3072)),
            *((16, 1024), (2, 3071), (8, 1531)),
        ]
    ]
    + [lambda size: routed(max(1, size // (6 * 3584)), 6, 3584)],
    small=[experts(4, 2, 512), experts(4, 8, 512)],
    growing=lambda n: experts(n, 2, 64),
    edges=[
        Edge("moe_sum", "70,000 tokens", lambda to: moe_sum(to(whole_numbers(70000, 2, 4)))),
        Edge("moe_sum", "no tokens", lambda to: moe_sum(to(whole_numbers(0, 2, 8)))),
        Edge("moe_sum", "strided hidden dim", lambda to: moe_sum(to(whole_numbers(5, 999, 3).mT))),
        Edge(
            "moe_sum",
            "moe_sum into a slice",
            lambda to: into_a_slice(lambda out: moe_sum(to(whole_numbers(10, 4, 67)), out), to),
        ),
        Edge("moe_sum", "moe_sum past 2^31", lambda to: moe_sum(far_apart(to, 2, 64))),
    ],
)
