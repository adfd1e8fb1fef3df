"""Walk a linear layer and its cross-entropy a chunk of tokens at a time.

One buffer holds a chunk's logits, and then their gradient, which two matmuls take on at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from opreg.blocks.references import widened
from opreg.core.geometry import cdiv
from opreg.operators.loss.cross_entropy import ops, reference
from opreg.runtime.custom_op import run_plainly

ALIGNMENT = 128  # of a chunk's tokens, and of its rows' stride
# On an H100, a matmul over classes that are no multiple of this is up to seven times slower.
WHOLE_CLASSES = 8
# The tokens in a chunk. On an H100, products with the weight run at 90% of their speed on the
# second count, and adding to its gradient does on the third.
FEWEST_TOKENS, FROZEN_TOKENS, SUMMING_TOKENS = 256, 512, 2048
# Each chunk rounds a 16-bit sum again. Four leave 1.6 times the error of a single matmul.
MOST_ROUNDINGS = 4


class Head(NamedTuple):
    """The arguments that the forward and the backward share."""

    hidden: Tensor
    weight: Tensor
    target: Tensor
    bias: Tensor | None
    ignore_index: int
    softcap: float | None
    dtype: torch.dtype  # of the matmuls

    @property
    def leaves(self) -> list[Any]:
        """What may have a gradient."""
        return [self.hidden, self.weight, self.bias]

    @property
    def loss_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def operands(self) -> list[Any]:
        return [None if leaf is None else leaf.to(self.dtype) for leaf in self.leaves]


def has_wide_matmul(device: torch.device) -> bool:
    """Whether a product of 16-bit matrices can be added to an fp32 one as it is computed."""
    if device.type != "cuda" or torch.version.hip or torch.__version__ < "2.8":
        return False
    return torch.cuda.get_device_properties(device).major >= 8


def chunking(tokens: int, width: int, summed_in: torch.dtype | None) -> tuple[int, bool]:
    """The tokens in a chunk, and whether the weight's gradient needs a wider type than its own."""
    share = max(FEWEST_TOKENS, cdiv(tokens, MOST_ROUNDINGS * ALIGNMENT) * ALIGNMENT)
    if summed_in is None:
        return min(share, FROZEN_TOKENS), False
    rounds = summed_in.itemsize == 2
    # An fp32 sum takes the memory of `2 * width` more tokens' logits.
    if rounds and share <= max(SUMMING_TOKENS, 2 * width):
        return share, False
    return min(share, SUMMING_TOKENS), rounds


def walk(
    head: Head, scale: Tensor | None, dtypes: Sequence[torch.dtype | None]
) -> tuple[Tensor, list[Tensor | None]]:
    """Each token's loss, and the gradients of those times `scale`, which is one number or one each.

    `dtypes` are those of the gradients of the hidden states, the weight and the bias, or `None`.
    """
    size, widens = chunking(head.target.numel(), head.weight.shape[1], dtypes[1])
    grads = gradients_like(head, (dtypes[0], torch.float32 if widens else dtypes[1], dtypes[2]))
    losses = _visit_chunks(head, size, scale, *grads)
    return losses, [None if grad is None else grad.to(dtype) for grad, dtype in zip(grads, dtypes)]


def at_once(
    head: Head, scale: Tensor | None, dtypes: Sequence[torch.dtype | None]
) -> tuple[Tensor, list[Tensor | None]]:
    """`walk` in plain PyTorch, which holds all the logits."""
    hidden, weight, bias = head.operands()
    logits, target = linear(hidden, weight, bias), head.target
    losses, statistics, _ = reference.forward(
        logits, target, head.ignore_index, "none", head.softcap
    )
    if scale is None:
        return losses, [None] * 3
    grad = reference.backward(logits, target, statistics, scale, head.ignore_index, head.softcap)
    rows = widened(grad).reshape(target.numel(), weight.shape[0])
    of_weight = rows.t() @ widened(hidden).reshape(target.numel(), weight.shape[1])
    grads = (rows @ widened(weight)).view(hidden.shape), of_weight, rows.sum(0)
    return losses, [None if dtype is None else each.to(dtype) for each, dtype in zip(grads, dtypes)]


def gradients_like(head: Head, dtypes: Sequence[torch.dtype | None]) -> list[Tensor | None]:
    pairs = zip(head.leaves, dtypes)
    return [None if dtype is None else x.new_empty(x.shape, dtype=dtype) for x, dtype in pairs]


def _visit_chunks(
    head: Head,
    size: int,
    scale: Tensor | None,
    grad_hidden: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> Tensor:
    (classes, width), tokens = head.weight.shape, head.target.numel()
    hidden, weight, bias = head.operands()
    hidden, target = hidden.reshape(tokens, width), head.target.flatten()
    losses = hidden.new_empty(head.target.shape, dtype=head.loss_dtype)
    buffer = hidden.new_empty(min(size, tokens), cdiv(classes, ALIGNMENT) * ALIGNMENT)
    buffer[:, classes:].zero_()  # bf16 matmuls on some CPUs read past a row, and spread its NaNs
    # The odd classes go first, so that a sum over the many is rounded only once.
    even = classes - classes % WHOLE_CLASSES
    parts = [slice(*ends) for ends in ((even, classes), (0, even)) if ends[0] < ends[1]]
    if grad_bias is not None:
        grad_bias.zero_()

    for first in range(0, tokens or 1, size):
        chunk = slice(first, first + size)
        x, labels = hidden[chunk], target[chunk]
        logits = buffer[: len(x), :classes]
        for part in parts:
            if bias is None:
                torch.mm(x, weight[part].t(), out=logits[:, part])
            else:
                torch.addmm(bias[part], x, weight[part].t(), out=logits[:, part])
        each, statistics, _ = ops.cross_entropy(
            logits, labels, head.ignore_index, "none", head.softcap
        )
        losses.view(tokens)[chunk] = each
        if scale is None:
            continue
        scales = scale.flatten()[chunk] if scale.dim() else scale
        run_plainly(
            ops.cross_entropy_backward,
            logits,
            labels,
            statistics,
            scales,
            head.ignore_index,
            head.softcap,
            out=logits,
        )
        for part in parts:
            if grad_hidden is not None:
                rows = grad_hidden.view(tokens, width)[chunk]
                _add_product(rows, logits[:, part], weight[part], overwrite=part is parts[0])
            if grad_weight is not None:
                _add_product(grad_weight[part], logits[:, part].t(), x, overwrite=first == 0)
        if grad_bias is not None:
            grad_bias += logits.sum(0, dtype=grad_bias.dtype)
    return losses


def _add_product(total: Tensor, a: Tensor, b: Tensor, overwrite: bool) -> None:
    beta = 0 if overwrite else 1
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=beta)
    elif total.dtype == torch.float32 and has_wide_matmul(total.device):
        torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
    elif overwrite:
        total.copy_(a @ b)
    else:
        total.add_(a @ b)
