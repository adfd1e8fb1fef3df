"""The log-probabilities of chosen tokens, and the entropy, without holding all the logits.

The backward computes the logits again. A frozen head is spared that: a token's log-probability
depends on its own hidden state alone, so the forward finds that *slope* and the backward scales it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.core.torch_private import is_transforming
from opreg.fused.criterion import Call
from opreg.fused.loss_chunks import HEAD_SCHEMA, Head, at_once, head_of, need_head, walk
from opreg.operators.loss.cross_entropy.reference import need_options
from opreg.operators.loss.scores import reference
from opreg.operators.loss.scores.ops import score_logits, score_logits_backward
from opreg.operators.loss.scores.reference import SCORES, STATISTICS
from opreg.runtime import invariance
from opreg.runtime.direct.library import define_composite
from opreg.runtime.direct.shards import on_shards
from opreg.runtime.direct.subclasses import has_dtensor, has_subclass

OP = "token_logprobs"
WIDENED_TOKENS = 256  # whose logits are in fp32 at once, in the invariant mode


class TokenLogprobs(NamedTuple):
    logprobs: Tensor
    entropy: Tensor


class Choice(NamedTuple):
    """The tokens, and what happens to the logits in this order."""

    tokens: Tensor
    ignore_index: int
    scale: float  # which is positive
    softcap: float | None
    temperature: float

    @property
    def scoring(self) -> tuple[Any, ...]:
        """The options of `score_logits`, with the scale folded into them."""
        softcap = None if self.softcap is None else self.softcap / self.scale
        return None, self.ignore_index, softcap, self.temperature / self.scale


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> TokenLogprobs:
    """The log-probability of each of `tokens[...]`, and the entropy there, both in fp32.

    The distribution is the softmax of `F.linear(hidden, weight, bias)`, soft-capped and then
    divided by `temperature`. Both results have gradients, and are zero at `ignore_index`.
    """
    choice = Choice(tokens, ignore_index, 1.0, softcap, temperature)
    return TokenLogprobs(*score_tokens(hidden, weight, bias, choice)[:2])


def score_tokens(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, choice: Choice
) -> tuple[Tensor, Tensor, Tensor]:
    """`token_logprobs`, and then the `Scores` and `Statistics` in one tensor with no gradient."""
    _check(hidden, weight, bias, choice)
    head, tensors = head_of(OP, hidden, weight, bias), (hidden, weight, bias, choice.tokens)
    is_subclass = has_subclass(tensors)
    if is_subclass and has_dtensor(tensors):

        def local(hidden: Tensor, weight: Tensor, bias: Any, tokens: Tensor) -> tuple[Any, ...]:
            return *score_tokens(hidden, weight, bias, choice._replace(tokens=tokens))[:2], None

        return on_shards(OP, local, lambda *wholes: (wholes[3],) * 3, "*_ __ _ * -> * *", tensors)
    if is_subclass or (not torch.compiler.is_compiling() and is_transforming()):
        return _forward(*head, *choice, False, walk=at_once)[:3]  # type: ignore[return-value]
    is_frozen = not any([each is not None and each.requires_grad for each in (weight, bias)])
    # In fp16, a slope that has not met the loss scale would lose its small terms.
    ahead = is_frozen and hidden.requires_grad and head.dtype != torch.float16
    return _forward_op(*head, *choice, ahead and torch.is_grad_enabled())[:3]


def _check(hidden: Tensor, weight: Tensor, bias: Tensor | None, choice: Choice) -> None:
    need_head(OP, hidden, weight, bias, choice.tokens)
    need_options(OP, choice.ignore_index, "none", choice.softcap)
    reference.need_temperature(OP, choice.temperature)


def _parts(args: Sequence[Any]) -> tuple[Head, Choice]:
    return Head(*args[:4]), Choice(*args[4:9])


def _as_a_sampler_finds_them(logits: Tensor, tokens: Tensor, choice: Choice) -> Tensor:
    """By the very steps that take a model's logits to the log-probabilities of `generate`."""
    if choice.scale != 1:
        logits = logits * choice.scale
    if choice.softcap is not None:
        logits = (logits / choice.softcap).tanh() * choice.softcap
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if choice.temperature != 1:
        logits = logits / choice.temperature
    index = tokens.clamp(0, logits.shape[-1] - 1).long()[:, None]
    return (
        logits.log_softmax(-1).gather(-1, index)[:, 0].masked_fill(tokens == choice.ignore_index, 0)
    )


def _forward(*args: Any, walk: Any = walk) -> tuple[Tensor, ...]:
    (head, choice), ahead = _parts(args), args[-1]
    _check(*head[:3], choice)
    tokens = choice.tokens.flatten()

    def visit(call: Call, logits: Tensor, chunk: slice) -> tuple[Tensor, Any]:
        rows = logits, tokens[chunk]
        scores, statistics = call(score_logits, *rows, *choice.scoring)
        if invariance.is_on:
            pieces = zip(*(each.split(WIDENED_TOKENS) for each in rows))
            logprobs = torch.cat([_as_a_sampler_finds_them(x, ids, choice) for x, ids in pieces])
            scores = torch.cat([logprobs[None], scores[1:]])
        found = torch.cat([scores, statistics])
        if not ahead:
            return found, None
        unit = torch.zeros_like(scores)
        unit[0].fill_(1)
        return found, call(
            score_logits_backward, *rows, statistics, unit, *choice.scoring, out=logits
        )

    found, grads = walk(head, visit, [head.loss_dtype if ahead else None, None, None])
    found = found.view(SCORES + STATISTICS, *choice.tokens.shape)
    return found[0].clone(), found[1].clone(), found, *head.or_empty(grads[:1])


def _forward_fake(*args: Any) -> tuple[Tensor, ...]:
    (head, choice), ahead = _parts(args), args[-1]
    _check(*head[:3], choice)
    shape = choice.tokens.shape
    shapes = shape, shape, (SCORES + STATISTICS, *shape), head.hidden.shape if ahead else (0,)
    dtypes = *[head.loss_dtype] * 3, head.loss_dtype if ahead else head.hidden.dtype
    return tuple(head.hidden.new_empty(each, dtype=dtype) for each, dtype in zip(shapes, dtypes))


def _recompute(*args: Any, walk: Any = walk) -> tuple[Tensor, ...]:
    (head, choice), wanted = _parts(args), args[-1]
    tokens = choice.tokens.flatten()
    statistics, grads = (each.reshape(len(each), len(tokens)) for each in args[-3:-1])

    def visit(call: Call, logits: Tensor, chunk: slice) -> tuple[Tensor, Any]:
        own = tokens[chunk], statistics[:, chunk].contiguous(), grads[:, chunk].contiguous()
        return own[0], call(score_logits_backward, logits, *own, *choice.scoring, out=logits)

    return head.or_empty(walk(head, visit, head.gradient_dtypes(wanted))[1])


def _recompute_fake(*args: Any) -> tuple[Tensor, ...]:
    head = _parts(args)[0]
    return head.or_empty(head.gradients_like(head.gradient_dtypes(args[-1])))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], inputs[4], *output[2:])
    ctx.dtype, ctx.options, ctx.has_slope = inputs[3], inputs[5:9], inputs[9]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, of_logprobs: Any, of_entropy: Any, *_: Any) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, tokens, found, slope = ctx.saved_tensors
    head, choice = _parts((hidden, weight, bias, ctx.dtype, tokens, *ctx.options))
    wanted = [*ctx.needs_input_grad[:2], bias is not None and ctx.needs_input_grad[2]]
    if of_logprobs is None and of_entropy is None:
        return (None,) * 10
    if ctx.has_slope and of_entropy is None and not (any(wanted[1:]) or torch.is_grad_enabled()):
        factor = of_logprobs.masked_fill(tokens == choice.ignore_index, 0)
        return slope * factor[..., None], *(None,) * 9
    zeros = torch.zeros_like(found[0])
    given = (zeros if each is None else each for each in (of_logprobs, of_entropy))
    grads = torch.stack([*given, zeros, zeros])
    if torch.is_grad_enabled():

        def scores(logits: Tensor) -> Tensor:
            return reference.forward(logits, tokens, *choice.scoring)[0]

        results = head.differentiable_gradients(scores, grads, wanted)
    else:
        results = compress(_recompute_op(*head, *choice, found[SCORES:], grads, wanted), wanted)
    return *(next(results) if is_wanted else None for is_wanted in wanted), *(None,) * 7


_SHARED = (
    f"{HEAD_SCHEMA}, Tensor tokens, int ignore_index, float scale, float? softcap,"
    " float temperature"
)
_forward_op = define_composite(
    f"{OP}({_SHARED}, bool ahead) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _forward_fake,
    _save,
    _backward,
    plain=partial(_forward, walk=at_once),
)
_recompute_op = define_composite(
    f"{OP}_backward({_SHARED}, Tensor statistics, Tensor grads, bool[3] wanted)"
    " -> (Tensor, Tensor, Tensor)",
    _recompute,
    _recompute_fake,
    plain=partial(_recompute, walk=at_once),
)
