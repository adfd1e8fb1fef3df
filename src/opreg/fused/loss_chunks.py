"""Walk a linear layer, and a function of its logits, a chunk of tokens at a time.

One buffer holds a chunk's logits, and then their gradient, which two matmuls take on at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from opreg.blocks.references import matmul_dtype, need_floats, need_shape, widened
from opreg.core.geometry import cdiv
from opreg.fused.criterion import Call, by_reference, on_kernels
from opreg.operators.loss.cross_entropy.reference import need_target

ALIGNMENT = 128  # of a chunk's tokens, and of its rows' stride
# On an H100, a matmul over classes that are no multiple of this is up to seven times slower.
WHOLE_CLASSES = 8
# The tokens in a chunk. On an H200, products with the weight reach their speed on the second count,
# and adding to its gradient comes near it on the third.
FEWEST_TOKENS, FROZEN_TOKENS, SUMMING_TOKENS = 256, 1024, 2048
# Each chunk rounds a 16-bit sum again. Four leave 1.6 times the error of a single matmul.
MOST_ROUNDINGS = 4


# Takes the logits of a slice of the flattened tokens. It gives values, with those tokens along
# their last dim, and the logits' gradient if any other is wanted.
Visit = Callable[[Call, Tensor, slice], tuple[Tensor, Any]]
Dtypes = Sequence[torch.dtype | None]  # of the leaves' gradients; `None` for one that is not wanted


class Head(NamedTuple):
    """The linear layer, with its input."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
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

    def gradient_dtypes(self, wanted: Sequence[bool]) -> Dtypes:
        dtypes = self.dtype, self.weight.dtype, self.loss_dtype
        return [dtype if is_wanted else None for dtype, is_wanted in zip(dtypes, wanted)]

    def gradients_like(self, dtypes: Dtypes) -> list[Tensor | None]:
        pairs = zip(self.leaves, dtypes)
        return [None if dtype is None else x.new_empty(x.shape, dtype=dtype) for x, dtype in pairs]

    def or_empty(self, grads: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        """An op's results cannot be `None`."""
        return tuple(self.hidden.new_empty(0) if grad is None else grad for grad in grads)

    def differentiable_gradients(
        self, function: Callable[[Tensor], Any], grads: Any, wanted: Sequence[bool]
    ) -> Iterator[Tensor]:
        """Those of `function(logits)`, with all the logits, for a second derivative."""
        # Views, or a tied weight would also get what reaches it through the hidden states.
        views: list[Any] = [None if leaf is None else leaf.view_as(leaf) for leaf in self.leaves]
        found = function(linear(*Head(views[0], views[1], views[2], self.dtype).operands()))
        leaves = list(compress(views, wanted))
        return iter(torch.autograd.grad(found, leaves, grads, create_graph=True))


HEAD_SCHEMA = "Tensor hidden, Tensor weight, Tensor? bias, ScalarType dtype"


def need_head(op: str, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> None:
    need_floats(op, hidden=hidden, weight=weight, **({} if bias is None else {"bias": bias}))
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"{op}: weight must have shape [classes, {hidden.shape[-1]}], not {list(weight.shape)}"
        )
    if bias is not None:
        need_shape(op, "bias", bias, weight.shape[:1])
    need_target(op, target, hidden)


def head_of(op: str, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Head:
    """With the dtype that `F.linear` would compute in here."""
    dtype, *others = (matmul_dtype(each) for each in (hidden, weight, bias) if each is not None)
    if any(other != dtype for other in others):
        raise TypeError(
            f"{op}: outside autocast, the dtypes must be the same, not {[dtype, *others]}"
        )
    return Head(hidden, weight, bias, dtype)


def has_wide_matmul(device: torch.device) -> bool:
    """Whether a product of 16-bit matrices can be added to an fp32 one as it is computed."""
    if device.type != "cuda" or torch.version.hip or torch.__version__ < "2.8":
        return False
    return torch.cuda.get_device_properties(device).major >= 8


def chunking(tokens: int, width: int, summed_in: torch.dtype | None) -> tuple[int, bool]:
    """The tokens in a chunk, and whether the weight's gradient needs a wider type than its own."""
    # As many tokens as the weight is wide have logits of its own size.
    few = min(width // 2, FROZEN_TOKENS) if summed_in is None else min(width, SUMMING_TOKENS)
    share = max(FEWEST_TOKENS, few - few % ALIGNMENT, _part_of(tokens, MOST_ROUNDINGS))
    rounds = summed_in is not None and summed_in.itemsize == 2
    # An fp32 sum takes the memory of `2 * width` more tokens' logits.
    widens = rounds and share > max(SUMMING_TOKENS, 2 * width)
    if widens or not rounds:
        share = min(share, FROZEN_TOKENS if summed_in is None else SUMMING_TOKENS)
    return _part_of(tokens or 1, cdiv(tokens or 1, share)), widens


def _part_of(tokens: int, parts: int) -> int:
    return cdiv(tokens, parts * ALIGNMENT) * ALIGNMENT


def walk(head: Head, visit: Visit, dtypes: Dtypes) -> tuple[Tensor, list[Tensor | None]]:
    """The values of all the tokens, and the gradients of the hidden states, weight and bias."""
    shape, tokens = head.hidden.shape, head.hidden.shape[:-1].numel()
    size, widens = chunking(tokens, shape[-1], dtypes[1])
    rows = head.hidden.reshape(tokens, shape[-1])
    # cuBLAS spends 250 µs of the host's time on each shape that is new to it.
    if filler := -tokens % ALIGNMENT if tokens > ALIGNMENT else 0:
        rows = pad(rows, (0, 0, 0, filler))
    head = head._replace(hidden=rows)
    grads = head.gradients_like((dtypes[0], torch.float32 if widens else dtypes[1], dtypes[2]))
    values = _visit_chunks(head, tokens, size, visit, *grads)
    if grads[0] is not None:
        grads[0] = grads[0][:tokens].view(shape)
    grads = [None if grad is None else grad.to(dtype) for grad, dtype in zip(grads, dtypes)]
    return values[0] if len(values) == 1 else torch.cat(values, -1), grads


def at_once(head: Head, visit: Visit, dtypes: Dtypes) -> tuple[Tensor, list[Tensor | None]]:
    """`walk` in plain PyTorch, which holds all the logits."""
    hidden, weight, bias = head.operands()
    rows = hidden.reshape(hidden.shape[:-1].numel(), weight.shape[1])
    values, grad = visit(by_reference, linear(rows, weight, bias), slice(None))
    if not any(dtypes):
        return values, [None] * 3
    grad = widened(grad)
    grads = (grad @ widened(weight)).view(hidden.shape), grad.t() @ widened(rows), grad.sum(0)
    return values, [None if dtype is None else each.to(dtype) for each, dtype in zip(grads, dtypes)]


def _visit_chunks(
    head: Head,
    tokens: int,
    size: int,
    visit: Visit,
    grad_hidden: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> list[Tensor]:
    """The hidden states are rows, and those past `tokens` are zeros."""
    hidden, weight, bias = head.operands()
    classes, values = len(weight), []
    buffer = hidden.new_empty(min(size, len(hidden)), cdiv(classes, ALIGNMENT) * ALIGNMENT)
    if classes % ALIGNMENT:  # bf16 matmuls on some CPUs read past a row, and spread its NaNs
        buffer[:, classes:].zero_()
    # The odd classes go first, so that a sum over the many is rounded only once.
    even = classes - classes % WHOLE_CLASSES
    parts = [slice(*ends) for ends in ((even, classes), (0, even)) if ends[0] < ends[1]]
    if grad_bias is not None:
        grad_bias.zero_()

    for first in range(0, tokens or 1, size):
        chunk = slice(first, first + size)
        x = hidden[chunk]
        logits = buffer[: len(x), :classes]
        for part in parts:
            if bias is None:
                torch.mm(x, weight[part].t(), out=logits[:, part])
            else:
                torch.addmm(bias[part], x, weight[part].t(), out=logits[:, part])
        values.append(visit(on_kernels, logits[: tokens - first], chunk)[0])
        if bias is not None:  # or else the filler's logits are zeros already
            logits[tokens - first :].zero_()
        for part in parts:
            if grad_hidden is not None:
                is_first = part is parts[0]
                _add_product(grad_hidden[chunk], logits[:, part], weight[part], overwrite=is_first)
            if grad_weight is not None:
                _add_product(grad_weight[part], logits[:, part].t(), x, overwrite=first == 0)
        if grad_bias is not None:
            grad_bias += logits.sum(0, dtype=grad_bias.dtype)
    return values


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
