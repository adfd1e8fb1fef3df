"""The loss of a causal language model.

The model's own `forward` still runs, on a stand-in for the model that has another head and loss.
So its arguments, outputs and auxiliary loss are those of the installed transformers.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import functional

from opreg import fused
from opreg.core.torch_private import (
    children_of,
    is_exporting,
    is_transforming,
    reshards_after_forward,
)
from opreg.models.formula import Formula
from opreg.models.labelled import Labelled, count_labels
from opreg.models.logits import Logits, deferred, linked
from opreg.models.padding.head import call_with_labels, with_packed_balance
from opreg.models.padding.padded import is_packed
from opreg.models.projection import Projection
from opreg.models.recompute import as_in_forward
from opreg.models.stand_in import CallableStandIn, StandIn
from opreg.models.stock import Unknown, around, names_in, need_contained, undecorated, watch
from opreg.models.swap import Swap, arguments_of, linear_terms, why_not_linear
from opreg.models.traced_logits import TracedLogits, traced
from opreg.models.tracing import Call, Reads, Tape, View
from opreg.models.trainers import scores_for_trl, served

_LOSSES = "transformers.loss.loss_utils"


class _CausalLoss(Formula):
    """transformers' `ForCausalLMLoss`."""

    rounds_once = True

    def calls(self, tape: Tape) -> list[Call]:
        given = tuple(map(tape.input, ("logits", "labels", "vocab_size")))
        names = "num_items_in_batch", "ignore_index", "shift_labels", "another_keyword"
        return [(given, {name: tape.input(name) for name in some}) for some in ((), names)]

    def references(self) -> list[Callable[..., Any]]:
        def reference(_: Any, logits: Any, labels: Any, classes: Any, **options: Any) -> Any:
            ignored, count = options.get("ignore_index", -100), options.get("num_items_in_batch")
            if (target := options.get("shift_labels")) is None:
                target = functional.pad(labels, (0, 1), value=ignored)[..., 1:]
            loss = functional.cross_entropy(
                logits.view(-1, classes),
                target.view(-1),
                ignore_index=ignored,
                reduction="mean" if count is None else "sum",
            )
            return loss if count is None else loss / count

        return [reference]


class _Reached(Exception):
    """Ends the trace of a model at its loss, and carries the logits."""


def is_head(kind: type) -> bool:
    """Whether this is a model of transformers that predicts tokens."""
    return hasattr(kind, "loss_function") and hasattr(kind, "generate")


def takes_loss(kind: Any) -> bool:
    """Whether this is such a model, and computes the loss itself from what its parts return."""
    losses = {"loss_function", "CrossEntropyLoss", "cross_entropy"}
    return is_head(kind) and not losses.isdisjoint(names_in(kind.forward))


def _inside_collector(forward: Any, run: Callable[..., Any]) -> Any:
    """`forward` with `run` inside the decorator that collects its layers' outputs, if it has that.

    The decorator looks the model up, and would find nothing for a stand-in.
    """
    if (inner := getattr(forward, "__wrapped__", None)) is None:
        return None
    if "_CAN_RECORD_REGISTRY" in forward.__code__.co_names:
        return around(forward, partial(run, inner))
    return (changed := _inside_collector(inner, run)) and around(forward, changed)


@as_in_forward
def _loss_function(module: Any) -> Any:
    return module.loss_function


class Head(Swap):
    does = "cross-entropy, of logits that are kept"

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.loss = sys.modules[_LOSSES].ForCausalLMLoss
        self.labels_at = list(self.signature.parameters).index("labels") - 1

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        if is_head(type(module)) and "labels" in arguments_of(module):
            yield ()

    def confirm(self, module: Any, reads: Reads) -> None:
        """The model's own code runs, so it has only to call the known loss, and bear a stand-in."""
        self.watched = self.watched[:1] + watch(sys.modules[_LOSSES], "ForCausalLMLoss")
        forward = undecorated(self.stock.forward)
        if "loss_function" not in names_in(forward):
            raise Unknown("it does not use the loss_function of transformers, and keeps its logits")
        stores = any(each.opname == "STORE_ATTR" for each in dis.get_instructions(forward))
        if stores or {"super", "setattr"} & {*names_in(forward)}:
            raise Unknown("its forward sets attributes or calls super(), so its loss is not fused")
        self.collecting = _inside_collector(self.stock.forward, self.run)
        try:
            _CausalLoss().compare(lambda _, *args, **options: self.loss(*args, **options), None, {})
        except Unknown:
            raise Unknown("transformers' loss is not the cross-entropy that opreg fuses") from None
        self.balanced = with_packed_balance(self.stock.forward, self.file)

    def why_not(self, module: Any) -> str | None:
        return None if module.loss_function is self.loss else "it has a loss function of its own"

    def says(self, module: Any) -> str:
        does = Head.does if self.leaves(module) else self.does
        return f"{does}; TRL's log-probabilities" if scores_for_trl(module) else does

    def subclass(self, base: Any, **methods: Callable[..., Any]) -> type:
        def set_attribute(module: Any, name: str, value: Any) -> None:
            base.__setattr__(module, name, served(value) if name == "forward" else value)

        return super().subclass(base, __setattr__=set_attribute, **methods)

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        if self.collecting is not None:
            return self.collecting(module, *args, **kwargs)
        return self.run(self.stock.forward, module, *args, **kwargs)

    def run(self, forward: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        cache: Any = kwargs.get("cache", kwargs.get("past_key_values"))
        if hasattr(cache, "with_fused_head"):  # in a captured step of `generate`
            return forward(cache.with_fused_head(module), *args, **kwargs)
        if labels is None or _loss_function(module) is not self.loss:
            return forward(module, *args, **kwargs)
        model = self.stand_in(module, labels, kwargs)
        if is_compiling():
            return forward(model, *args, **kwargs)
        balanced = None if self.collecting else self.balanced
        return call_with_labels(forward, balanced, module, model, labels, args, kwargs)

    compiled = forward

    def stand_in(self, module: Any, labels: Any, keywords: dict[str, Any]) -> Any:
        model: Any = StandIn(module)
        model.loss_function = self.loss_of_logits
        return model

    def loss_of_logits(
        self, logits: Tensor, labels: Any, vocab_size: int, *args: Any, **kwargs: Any
    ) -> Tensor:
        if type(logits) is not Tensor or logits.shape[-1] != vocab_size:
            return self.loss(logits, labels, vocab_size, *args, **kwargs)
        return _loss(partial(_of_logits, logits), logits, labels, vocab_size, *args, **kwargs)


class LogitlessHead(Head):
    does = "cross-entropy, with lm_head in training"

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        if "lm_head" in children_of(module):
            yield from super().guesses(module)

    def confirm(self, module: Any, reads: Reads) -> None:
        super().confirm(module, reads)
        need_contained(self.stock.forward)
        if not self.gives_loss(module, reads, lambda config: config, lambda logits: logits):
            raise Unknown("its logits change between lm_head and the loss")

    def gives_loss(self, module: Any, reads: Reads, change: Any, expected: Any) -> bool:
        """Whether the loss gets `expected` of what `lm_head` returns, under the changed config."""

        def stop(logits: Any, *_: Any, **__: Any) -> None:
            raise _Reached(repr(logits))

        verdicts = set()
        for answer in (False, True):  # to each branch on a tensor
            tape = Tape(torch.bfloat16, skips_casts=True)
            tape.answers = [answer] * 16
            logits = tape.input("logits")
            head = CallableStandIn(tape.input("lm_head"), self.lm_head(lambda *_: logits))  # noqa: B023
            given = {"training": True, "lm_head": head, "loss_function": stop}
            given["config"] = change(View(module, {}, tape, reads).config)
            inputs = {name: tape.input(name) for name in ("input_ids", "labels")}
            with tape, suppress(Exception):  # such as a check of the arguments
                try:
                    undecorated(self.stock.forward)(View(module, given, tape, reads), **inputs)
                except _Reached as reached:
                    verdicts.add(reached.args[0] == repr(expected(logits)))
        return verdicts == {True}

    def lm_head(self, project: Callable[..., Any]) -> Callable[[Any], Any]:
        """What the model is to call, given a function from the hidden states to their logits."""
        return project

    def take_softcap(self, model: Any) -> float | None:
        """The soft cap of the logits, which the stand-in then no longer applies."""
        return None

    def leaves(self, module: Any) -> dict[str, str]:
        why = why_not_linear(module.lm_head)
        return {"lm_head": f"{why}, so the logits are kept"} if why else {}

    def stand_in(self, module: Any, labels: Any, keywords: dict[str, Any]) -> Any:
        terms = linear_terms(module.lm_head)
        trains = module.training and torch.is_grad_enabled()
        if terms is None or not trains or is_exporting() or is_transforming():
            return super().stand_in(module, labels, keywords)
        model: Any = StandIn(module)
        (weight, bias), softcap = terms, self.take_softcap(model)
        labelled = count_labels(labels, keywords)

        def project(hidden: Any, factor: float = 1) -> Tensor:
            if is_packed(hidden):
                return hidden.then(partial(project_rows, factor=factor))
            return project_rows(hidden, factor)

        def project_rows(hidden: Tensor, factor: float) -> Tensor:
            if factor == 1:
                return _logits(Projection(hidden, weight, bias, softcap), module)
            scaled_bias = None if bias is None else bias * factor
            return _logits(Projection(hidden * factor, weight, scaled_bias, softcap), module)

        def loss_function(logits: Any, labels: Any, *args: Any, **kwargs: Any) -> Tensor:
            if not (_is_untouched(logits) and logits.source.weight is weight):
                return self.loss_of_logits(logits, labels, *args, **kwargs)
            is_counted = labelled is not None and labelled.describes(labels, args, kwargs)
            criterion = partial(_without_logits, logits, labelled if is_counted else None)
            return _loss(criterion, logits.source.hidden, labels, *args, **kwargs)

        model.lm_head = CallableStandIn(module.lm_head, self.lm_head(project))
        model.loss_function = loss_function
        return model


def _is_untouched(logits: Tensor) -> bool:
    """Whether these are still what `lm_head` gave, or a cast of it, and have had no loss yet."""
    if isinstance(logits, TracedLogits):
        return logits.computed is None
    return isinstance(logits, Logits) and logits.source is not None and logits.detour is None


def _of_logits(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return fused.cross_entropy(logits.flatten(0, -2), target, **options)


def _without_logits(
    logits: Any, labelled: Labelled | None, target: Tensor, **options: Any
) -> Tensor:
    source = logits.source
    rows, kept = source.hidden.flatten(0, -2), target
    if labelled is not None and type(rows) is Tensor:
        rows, kept = labelled.select(rows, target, options["ignore_index"])
    loss = fused.linear_cross_entropy(
        rows, source.weight, kept, source.bias, softcap=source.softcap, **options
    )
    source.drop_copy_at_backward_of(loss)
    if not (isinstance(logits, Logits) and logits.requires_grad):
        return loss
    return linked(loss, logits, partial(_of_logits, target=target, **options))


def _logits(source: Projection, module: Any) -> Tensor:
    if type(source.hidden) is not Tensor or source.hidden.is_meta:
        return source.logits()
    if reshards_after_forward(module):
        source.copy_head()
    return traced(source, (source.dtype,)) if is_dynamo_compiling() else deferred(source)


def _loss(
    criterion: Callable[..., Tensor],
    source: Tensor,
    /,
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
