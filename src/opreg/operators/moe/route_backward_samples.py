"""The backward of a router."""

from functools import partial

from torch import Tensor

from opreg.fused.routing import plain_backward, route_backward
from opreg.operators.moe.route_samples import ROUTERS
from opreg.operators.moe.sort_samples import choices
from opreg.runtime.samples import Case, Goal, Workloads, random, sector_bytes


def _bytes_read(grad: Tensor, logits: Tensor, ids: Tensor, _: bool) -> int:
    chosen = sector_bytes(logits, lambda touched: touched.scatter_(1, ids, True))
    return grad.nbytes + chosen + ids.nbytes


def router(tokens: int, topk: int, experts: int) -> Case:
    return Case(
        "moe_route_backward",
        f"top-{topk} of {experts}, {tokens} tokens",
        plain_backward,
        lambda: (
            random(tokens, topk),
            random(tokens, experts),
            choices(tokens, topk, experts),
            True,
        ),
        _bytes_read,
        Goal(1.15),
        route_backward,
    )


def _sample(topk: int, experts: int, size: int) -> Case:
    return router(max(1, size // (16 * experts)), topk, experts)


WORKLOADS = Workloads(
    benchmarks=[router(*each) for each in ROUTERS[1:]],
    samples=[partial(_sample, 6, 160), partial(_sample, 4, 60)],
    small=[router(4, 8, 128)],
    growing=lambda n: router(n, 2, 8),
)
