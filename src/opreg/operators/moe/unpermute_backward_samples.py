"""The weighted combine's gradients, for the rows and for the weights."""

from torch import Tensor

from opreg.operators.moe.functions import unpermute_backward
from opreg.operators.moe.sort_samples import step_workloads
from opreg.operators.moe.unpermute_samples import inputs
from opreg.runtime.samples import Case, Goal, random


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


WORKLOADS = step_workloads(layer)
