"""The weighted combine's gradients, for the rows and for the weights."""

from functools import partial

from torch import Tensor

from opreg.bench.case import Case, Goal, Workloads, random
from opreg.bench.workloads.moe_sort import LAYERS, SAMPLE_ROWS
from opreg.bench.workloads.moe_unpermute import inputs
from opreg.direct.moe import unpermute_backward


def _plain(
    grad: Tensor, y: Tensor, slots: Tensor, order: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Written out, which is faster than autograd's accumulating `index_put_`."""
    upstream = grad[order // slots.shape[1]].to(weights.dtype)
    grad_y = upstream * weights.flatten()[order, None]
    return grad_y.to(y.dtype), (upstream * y).sum(1)[slots]


def layer(tokens: int, topk: int, experts: int, hidden: int) -> Case:
    return Case(
        "moe_unpermute_backward",
        f"top-{topk} {tokens}x{hidden} bf16",
        _plain,
        lambda: (random(tokens, hidden), *inputs(tokens, topk, experts, hidden)),
        lambda grad, y, slots, _, weights: grad.nbytes + y.nbytes + slots.nbytes + weights.nbytes,
        Goal(1.15),
        unpermute_backward,
    )


def _sample(topk: int, hidden: int, size: int) -> Case:
    return layer(max(1, size // (topk * hidden)), topk, 64, hidden)


WORKLOADS = Workloads(
    benchmarks=[layer(*each) for each in LAYERS],
    samples=[partial(_sample, *each) for each in SAMPLE_ROWS],
    small=[layer(4, 8, 128, 512)],
    growing=lambda n: layer(n, 2, 8, 64),
)
