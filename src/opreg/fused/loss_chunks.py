"""Walk a linear layer and its cross-entropy a chunk of tokens at a time.

One buffer holds a chunk's logits, and then their gradient, which two matmuls take on at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opreg.core.geometry import cdiv
from opreg.fused.loss import overwrite_with_gradient, summarise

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
    classes, width = head.weight.shape
    target = head.target.flatten()
    hidden = head.hidden.reshape(len(target), width).to(head.dtype)
    weight, bias = (
        head.weight.to(head.dtype),
        None if head.bias is None else head.bias.to(head.dtype),
    )
    size, widens = chunking(len(target), width, dtypes[1])
    summed_in = (dtypes[0], torch.float32 if widens else dtypes[1], dtypes[2])
    grad_hidden, grad_weight, grad_bias = (
        dtype and hidden.new_empty(shape, dtype=dtype)
        for shape, dtype in zip((hidden.shape, weight.shape, classes), summed_in)
    )
    buffer = hidden.new_empty(min(size, len(target)), cdiv(classes, ALIGNMENT) * ALIGNMENT)
    # The odd classes go first, so that a sum over the many is rounded only once.
    even = classes - classes % WHOLE_CLASSES
    parts = [slice(*ends) for ends in ((even, classes), (0, even)) if ends[0] < ends[1]]

    def visit(chunk: slice) -> Tensor:
        x, labels, is_first = hidden[chunk], target[chunk], chunk.start == 0
        logits = buffer[: len(x), :classes]
        for part in parts:
            if bias is None:
                torch.mm(x, weight[part].t(), out=logits[:, part])
            else:
                torch.addmm(bias[part], x, weight[part].t(), out=logits[:, part])
        losses, statistics, _ = summarise(logits, labels, head.ignore_index, "none", head.softcap)
        if scale is None:
            return losses
        scales = scale.flatten()[chunk] if scale.dim() else scale
        overwrite_with_gradient(logits, labels, statistics, scales, head.ignore_index, head.softcap)
        for part in parts:
            if grad_hidden is not None:
                _add_product(grad_hidden[chunk], logits[:, part], weight[part], part is parts[0])
            if grad_weight is not None:
                _add_product(grad_weight[part], logits[:, part].t(), x, is_first)
        if grad_bias is not None:
            column_sums = logits.sum(0, dtype=grad_bias.dtype)
            grad_bias.copy_(column_sums) if is_first else grad_bias.add_(column_sums)
        return losses

    losses = torch.cat([visit(slice(at, at + size)) for at in range(0, len(target) or 1, size)])
    buffer.set_()  # before the weight's gradient is cast
    return losses.view(head.target.shape), [
        None if grad_hidden is None else grad_hidden.view(head.hidden.shape),
        None if grad_weight is None else grad_weight.to(dtypes[1]),
        grad_bias,
    ]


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
