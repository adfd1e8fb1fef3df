"""Serve the fused head that TRL's trainers give a model.

`trl.trainer.add_fused_lm_head` puts a `forward` on the instance, which calls the base model and
then `trl.kernels.ChunkedLogProbFunction`. An accelerated model gets a copy of that `forward`, which
finds opreg's scoring under that name. So TRL's own code makes the outputs, and TRL is not changed.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from functools import partial, wraps
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from opreg.blocks.references import matmul_dtype
from opreg.fused.logprobs import Choice, score_tokens
from opreg.models.padding.request import dropping
from opreg.models.stock import is_own, with_globals
from opreg.models.swap import swap_of
from opreg.operators.loss.scores.reference import SCORES, Scores, Statistics

_KEYWORD, _IGNORED = "fused_lm_head", -100
# Of TRL 1.21's function. With others it may compute something else, and is left to do so.
_ARGUMENTS = (
    "ctx hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale"
    " outputs support_ids score_ids vocab_size"
)
_OUTPUTS = {"log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"}


def served(forward: Any) -> Any:
    """What a model is to keep when it is given this `forward`."""
    if isinstance(forward, MethodType) and _is_trls(forward.__func__):
        return MethodType(_serving(forward.__func__), forward.__self__)
    return forward


def has_trl_head(module: Any) -> bool:
    """Whether TRL's is the only change to its `forward`, wrappers such as autocast's aside."""
    theirs = next(filter(_is_trls, _layers(vars(module).get("forward"))), None)
    return theirs is not None and any(map(_leads_to_class, _contents(theirs)))


def scores_for_trl(module: Any) -> bool:
    """Whether opreg computes the log-probabilities of its TRL head."""
    return any(map(_is_ours, _layers(vars(module).get("forward")))) and _known_kernel() is not None


def serve_trl_head(module: Any) -> None:
    """For a model that had the head before it was accelerated."""
    layers = [*_layers(vars(module).get("forward"))]
    at = next((at for at, each in enumerate(layers) if _is_trls(each)), None)
    if at == 0:
        module.forward = MethodType(_serving(layers[0]), module)
    elif at is not None and not _is_ours(layers[at - 1]):
        wrapper, ours = layers[at - 1], _serving(layers[at])
        for cell in getattr(wrapper, "__closure__", None) or ():
            if _content(cell) is layers[at]:
                cell.cell_contents = wrapper.__wrapped__ = ours


def release_trl_head(module: Any) -> None:
    """Under somebody else's wrapper ours has to stay, and does nothing."""
    outermost: Any = next(_layers(vars(module).get("forward")), None)
    if _is_ours(outermost):
        vars(module)["forward"] = MethodType(outermost.__wrapped__, module)


def _layers(forward: Any) -> Iterator[Any]:
    while forward is not None:
        yield (forward := getattr(forward, "__func__", forward))
        forward = getattr(forward, "__wrapped__", None)


def _is_ours(function: Any) -> bool:
    return is_own(function, __name__)


def _is_trls(function: Any) -> bool:
    if not isinstance(function, FunctionType) or _KEYWORD not in (function.__kwdefaults__ or ()):
        return False
    return function.__globals__.get("__name__", "").startswith("trl.")


def _contents(function: Any) -> list[Any]:
    return [*map(_content, function.__closure__ or ())]


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable was never assigned
        return None


def _is_class_forward(method: Any) -> bool:
    if not isinstance(method, MethodType):
        return False
    return any(
        vars(kind).get("forward") is method.__func__ for kind in type(method.__self__).__mro__
    )


def _leads_to_class(method: Any) -> bool:
    """A second trainer puts its head around the first one's."""
    if not isinstance(method, MethodType):
        return False
    earlier = next(filter(_is_trls, _layers(method)), None)
    if earlier is not None:
        return any(map(_leads_to_class, _contents(earlier)))
    return _is_class_forward(method) or hasattr(method, "leads_to_swap")


def _by_class(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return type(model).forward(model, *args, **kwargs)


def _known_kernel() -> Any:
    kernel = getattr(sys.modules.get("trl.kernels"), "ChunkedLogProbFunction", None)
    forward = getattr(kernel, "forward", None)
    is_known = forward and " ".join(inspect.signature(forward).parameters) == _ARGUMENTS
    return kernel if is_known else None


def _serving(theirs: Any) -> Any:
    names = {}
    if (kernel := _known_kernel()) is not None:
        names = {name: _Scoring(kernel) for name, it in theirs.__globals__.items() if it is kernel}
    # Other calls are passed on to the forward that the model had then, which may be the stock one.
    cells = tuple(
        CellType(partial(_by_class, each.__self__)) if _is_class_forward(each) else cell
        for each, cell in zip(_contents(theirs), theirs.__closure__ or ())
    )
    copy = with_globals(theirs, names, cells)

    @wraps(theirs)
    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or swap_of(type(model)) is None:
            return theirs(model, *args, **kwargs)
        if not kwargs.get(_KEYWORD):
            return copy(model, *args, **kwargs)
        with dropping(_targets_in(kwargs)):
            return copy(model, *args, **kwargs)

    return forward


def _targets_in(keywords: dict[str, Any]) -> Tensor | None:
    """TRL reads no hidden state but those that have one of these to predict."""
    labels, shifted = keywords.get("labels"), keywords.get("shift_labels")
    if shifted is None and labels is not None:
        return functional.pad(labels[:, 1:], (0, 1), value=_IGNORED)
    return shifted


class _Scoring:
    """Stands for TRL's `ChunkedLogProbFunction`, and leaves it the calls that need more."""

    def __init__(self, theirs: Any) -> None:
        self.theirs, self.signature = theirs, inspect.signature(theirs.forward)

    def apply(self, *args: Any) -> tuple[Tensor | None, ...]:
        bound = self.signature.bind(None, *args)
        bound.apply_defaults()
        hidden, weight, bias, tokens, temperature, _, softcap, scale = bound.args[1:9]
        outputs, support_ids, score_ids, classes = bound.args[9:]
        is_more = support_ids is not None or score_ids is not None or not set(outputs) <= _OUTPUTS
        # DeepSpeed's ZeRO-3 frees the weight again before the backward.
        if is_more or scale <= 0 or hasattr(weight, "ds_id"):
            return self.theirs.apply(*args)
        if classes is not None:
            weight, bias = weight[:classes], None if bias is None else bias[:classes]
        if matmul_dtype(weight) != (dtype := matmul_dtype(hidden)):
            weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        choice = Choice(tokens, _IGNORED, float(scale), softcap, temperature)
        return _outputs(hidden, weight, bias, choice, outputs)


def _outputs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, choice: Choice, names: tuple[str, ...]
) -> tuple[Tensor | None, ...]:
    logprobs, entropy, found = score_tokens(hidden, weight, bias, choice)
    scores, statistics = Scores(*found[:SCORES]), Statistics(*found[SCORES:])
    squares = mean = is_best = None
    if "log_sum_sq_probs" in names:
        with torch.no_grad():  # half the temperature squares the exponentials
            sharper = choice._replace(temperature=choice.temperature / 2)
            doubled = Scores(*score_tokens(hidden, weight, bias, sharper)[2][:SCORES])
        squares = doubled.log_partition - 2 * scores.log_partition
    if "mean_logits" in names:
        mean = torch.sub(scores.log_partition, scores.surprise, alpha=1 / len(weight))
    if "is_top1" in names:
        is_best = statistics.is_best.bool()
    return logprobs, entropy if "entropy" in names else None, squares, mean, is_best, None
