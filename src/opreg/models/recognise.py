"""Find the fused form of a module, by what the module computes."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from typing import Any, NamedTuple

from opreg.core.torch_private import children_of, parameters_of
from opreg.models import (
    attention,
    decoder,
    functions,
    head,
    interfaced,
    lora,
    mlp,
    moe,
    norm,
    rotary,
    table,
)
from opreg.models.adjusted_heads import CappedHead, ScaledHead
from opreg.models.formula import DIFFERS
from opreg.models.padding.stack import Stack
from opreg.models.stock import Unknown, Watched, is_unpatched, names_in, undecorated, watch
from opreg.models.swap import Swap
from opreg.models.tracing import Reads, describe

# The first that fits is taken.
SWAPS: tuple[type[Swap], ...] = (
    lora.Lora,
    norm.Norm,
    norm.WeightlessNorm,
    mlp.Mlp,
    mlp.PackedMlp,
    table.Table,
    attention.Attention,
    attention.WindowedAttention,
    attention.LayerWindowedAttention,
    attention.CappedAttention,
    attention.NormedAttention,
    attention.TokenNormedAttention,
    attention.WindowedTokenNormedAttention,
    attention.LatentAttention,
    rotary.Rotating,
    interfaced.Interfaced,
    decoder.Decoder,
    decoder.SandwichDecoder,
    decoder.GlmDecoder,
    decoder.PhiDecoder,
    decoder.OlmoDecoder,
    moe.Router,
    moe.MixtralRouter,
    moe.Experts,
    Stack,
    CappedHead,
    head.LogitlessHead,
    ScaledHead,
    head.Head,
    functions.Calling,
)
# A name decides only whether the summary mentions a module that is left.
_NOTABLE = re.compile(
    r"(Norm\w*|MLP|Mlp|FeedForward|FFN|Attention|DecoderLayer|Router|Experts|RotaryEmbedding"
    r"|Mixer|DeltaNet)$"
)
_OPERATORS = {
    "layer_norm": "its norm",
    "rms_norm": "its norm",
    "scaled_dot_product_attention": "its attention",
    "ALL_ATTENTION_FUNCTIONS": "with sdpa, its attention",
    "cross_entropy": "its loss",
    "CrossEntropyLoss": "its loss",
}


class _Finding(NamedTuple):
    """It is true of any module of the class that reads alike, while the code is unpatched."""

    reads: Reads
    watched: Watched
    result: Swap | str | None


_findings: defaultdict[Any, list[_Finding]] = defaultdict(list)


def recognise(module: Any, fused_loss: bool) -> Swap | None:
    """Returns `None` for a module of no interest, and raises `Unknown` for one that is left."""
    kind = type(module)
    parameters = [(name, each) for name, each in parameters_of(module).items() if each is not None]
    ranks = [(name, each.dim(), each.numel() == 1) for name, each in parameters]
    findings = _findings[(kind, fused_loss or not head.is_head(kind), *children_of(module), *ranks)]
    for finding in findings:
        reads_alike = all(describe(module, path) == was for path, was in finding.reads.items())
        if reads_alike and is_unpatched(finding.watched):
            break
    else:
        findings.append(finding := _examine(module, fused_loss))
    if isinstance(finding.result, str):
        raise Unknown(finding.result)
    return finding.result


def _examine(module: Any, fused_loss: bool) -> _Finding:
    kind, reasons = type(module), []
    if not inspect.isfunction(inspect.getattr_static(kind, "forward")):
        return _Finding({}, [], None)
    reads: Reads = {}
    watched = watch(kind, "forward")
    try:
        undecorated(kind.forward)
        for form in (functions.Calling,) if kind.__module__.startswith("torch.nn.") else SWAPS:
            if issubclass(form, head.LogitlessHead) and not fused_loss:
                continue
            for settings in form.guesses(module):
                swap = form(kind, *settings)
                try:
                    swap.confirm(module, reads)
                    return _Finding(reads, watched + swap.watched, swap)
                except Unknown as reason:
                    watched += swap.watched
                    reasons.append(str(reason))
    except Unknown as reason:
        reasons.append(str(reason))
    return _Finding(reads, watched, _why_left(module, reasons[-1] if reasons else DIFFERS))


def _why_left(module: Any, reason: str) -> str | None:
    kind = type(module)
    names = [name for name in names_in(kind.forward) if name not in children_of(module)]
    served = next((what for name, what in _OPERATORS.items() if name in names), None)
    if served is not None:
        served += " is PyTorch's own operator, which opreg.enable() serves"
        return served if reason == DIFFERS else f"{reason}; {served}"
    is_notable = any(_NOTABLE.search(base.__name__) for base in kind.__mro__)
    is_adapter = hasattr(kind, "adapter_layer_names")  # of PEFT's
    return reason if is_notable or is_adapter or head.is_head(kind) else None
