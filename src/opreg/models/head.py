"""The loss of a causal language model.

The model's own `forward` still runs, on a stand-in for the model that has another head and loss.
So its arguments, outputs and auxiliary loss are those of the installed transformers.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from opreg import fused
from opreg.core.torch_private import is_exporting, is_transforming, reshards_after_forward
from opreg.models.logits import Logits, deferred, linked
from opreg.models.projection import Projection
from opreg.models.recompute import as_in_forward
from opreg.models.swap import Swap, linear_terms, why_not_linear
from opreg.models.traced_logits import traced

_LOSSES = "transformers.loss.loss_utils"


class _StandIn:
    """Has the attributes of `original`, but for those that are set on it."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


@as_in_forward
def _loss_function(module: Any) -> Any:
    return module.loss_function


class Head(Swap):
    does = "cross-entropy"

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.loss = sys.modules[_LOSSES].ForCausalLMLoss
        self.labels_at = list(self.signature.parameters).index("labels") - 1

    @classmethod
    def replaces(cls, stock: type) -> list[tuple[Any, str]]:
        losses = sys.modules[_LOSSES]
        return [(stock, "forward"), (losses, "ForCausalLMLoss"), (losses, "fixed_cross_entropy")]

    def why_not(self, module: Any) -> str | None:
        return None if module.loss_function is self.loss else "it has a loss function of its own"

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        if labels is not None and _loss_function(module) is self.loss:
            module = self.stand_in(module)
        return self.stock.forward(module, *args, **kwargs)

    compiled = forward

    def stand_in(self, module: Any) -> Any:
        model: Any = _StandIn(module)
        model.loss_function = self.loss_of_logits
        return model

    def loss_of_logits(self, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if type(logits) is not Tensor:
            return self.loss(logits, *args, **kwargs)
        return _loss(partial(_of_logits, logits), logits, *args, **kwargs)


class LogitlessHead(Head):
    does = "cross-entropy, with lm_head in training"
    capped = False

    def leaves(self, module: Any) -> dict[str, str]:
        why = why_not_linear(module.lm_head)
        return {"lm_head": f"{why}, so the logits are kept"} if why else {}

    def stand_in(self, module: Any) -> Any:
        terms = linear_terms(module.lm_head)
        trains = module.training and torch.is_grad_enabled()
        if terms is None or not trains or is_exporting() or is_transforming():
            return super().stand_in(module)
        model: Any = _StandIn(module)
        (weight, bias), softcap, inputs = terms, None, []
        if self.capped:
            softcap, model.config = module.config.final_logit_softcapping, _StandIn(module.config)
            model.config.final_logit_softcapping = None

        def lm_head(hidden: Tensor) -> Tensor:
            inputs.append(Projection(hidden, weight, bias, softcap))
            return _logits(inputs[0], module)

        def criterion(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
            source = inputs.pop()
            loss = fused.linear_cross_entropy(
                source.hidden.flatten(0, -2), weight, target, bias, softcap=softcap, **options
            )
            source.drop_copy_at_backward_of(loss)
            if not (isinstance(logits, Logits) and logits.requires_grad):
                return loss
            return linked(loss, logits, partial(_of_logits, target=target, **options))

        def loss_function(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return _loss(partial(criterion, logits), inputs[0].hidden, *args, **kwargs)

        model.lm_head, model.loss_function = lm_head, loss_function
        return model


class CappedHead(LogitlessHead):
    """Gemma 2's and 3's, whose logits may go through a `tanh`."""

    capped = True


def _of_logits(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return fused.cross_entropy(logits.flatten(0, -2), target, **options)


def _logits(source: Projection, module: Any) -> Tensor:
    if type(source.hidden) is not Tensor or source.hidden.is_meta:
        return source.logits()
    if reshards_after_forward(module):
        source.copy_head()
    return traced(source, (source.dtype,)) if is_dynamo_compiling() else deferred(source)


def _loss(
    criterion: Callable[..., Tensor],
    source: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    """What transformers' `ForCausalLMLoss` does around its cross-entropy."""
    if shift_labels is None:
        shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    target = shift_labels.reshape(-1).to(source.device)
    if num_items_in_batch is None:
        return criterion(target, ignore_index=ignore_index)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(source.device)
    return criterion(target, ignore_index=ignore_index, reduction="sum") / num_items_in_batch
