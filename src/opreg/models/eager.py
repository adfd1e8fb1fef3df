"""The families' own attention functions that do what `sdpa` cannot: sinks, and soft caps."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch.nn import functional

from opreg.models.formula import Example, Formula, Random
from opreg.models.stock import Unknown, Watched, is_unpatched, need_traceable, undecorated, watch
from opreg.models.tracing import MISSING, Call, Reads, Tape

EAGER = "eager_attention_forward"  # what a model's file calls the interface's default


def _repeated(x: Any, groups: int) -> Any:
    if groups == 1:
        return x
    batch, heads, seq, dim = x.shape
    x = x[:, :, None, :, :].expand(batch, heads, groups, seq, dim)
    return x.reshape(batch, heads * groups, seq, dim)


class Eager(Formula):
    """A function of transformers' attention interface."""

    says: ClassVar[str]

    def references(self) -> list[Callable[..., Any]]:
        def reference(
            module: Any, q: Any, k: Any, v: Any, mask: Any, dropout: Any = 0.0, **options: Any
        ) -> Any:
            k, v = (_repeated(each, module.num_key_value_groups) for each in (k, v))
            scores = q @ k.transpose(2, 3) * options["scaling"]
            weights = self.weights(module, q, v, scores, mask, dropout, options["softcap"])
            return (weights @ v).transpose(1, 2), weights

        return [reference]

    def weights(
        self, module: Any, q: Any, v: Any, scores: Any, mask: Any, dropout: Any, cap: Any
    ) -> Any:
        raise NotImplementedError

    def terms(self, module: Any, options: dict[str, Any]) -> dict[str, Any]:
        """What `fused.attention` must be given besides."""
        raise NotImplementedError

    def calls(self, tape: Tape) -> list[Call]:
        heads = [tape.input(name, rank=4) for name in "qkv"]
        names = "scaling", "dropout", "sliding_window", "s_aux", "softcap", "position_bias"
        options = {name: tape.input(name) for name in names}
        return [((*heads, mask), options) for mask in (tape.input("mask"), None)]

    def example(self, module: Any, values: Random, weights: Random) -> Example:
        parts = {"sinks": weights(4), "num_key_value_groups": 2, "training": False}
        heads = [values(2, count, 3, 8) for count in (4, 2, 2)]
        return parts, (*heads, values(2, 1, 3, 3))

    def probe(self, function: Any, reference: Any, module: Any, reads: Reads) -> None:
        def with_options(attend: Any) -> Any:
            return lambda *args: attend(*args, scaling=0.5, softcap=0.7)

        super().probe(with_options(function), with_options(reference), module, reads)


class Sinks(Eager):
    says = "attention with sinks"

    def weights(
        self, module: Any, q: Any, v: Any, scores: Any, mask: Any, dropout: Any, cap: Any
    ) -> Any:
        sinks = module.sinks.reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[2], -1)
        scores = torch.cat((scores if mask is None else scores + mask, sinks), -1)
        scores = scores - scores.max(dim=-1, keepdim=True).values
        weights = functional.softmax(scores, -1, dtype=scores.dtype)[..., :-1]
        return functional.dropout(weights, dropout, module.training).to(v.dtype)

    def terms(self, module: Any, options: dict[str, Any]) -> dict[str, Any]:
        return {"sinks": getattr(module, "sinks", None)}


class Capped(Eager):
    says = "attention with a soft cap"

    def weights(
        self, module: Any, q: Any, v: Any, scores: Any, mask: Any, dropout: Any, cap: Any
    ) -> Any:
        scores = torch.tanh(scores / cap) * cap
        scores = scores if mask is None else scores + mask
        weights = functional.softmax(scores, -1, dtype=torch.float32).to(q.dtype)
        return functional.dropout(weights, dropout, module.training)

    def terms(self, module: Any, options: dict[str, Any]) -> dict[str, Any]:
        return {"softcap": options.get("softcap")}


_examined: dict[Any, tuple[Eager | None, Watched]] = {}


def examine(file: Any) -> None:
    """Find the formula of the file's function now: a checkpoint would keep a probe's tensors."""
    function = getattr(file, EAGER, None)
    if function is not None and not (function in _examined and formula_of(function)):
        watched = watch(file, EAGER)
        fitting = (each for each in (Sinks(), Capped()) if _computes(each, watched))
        _examined[function] = next(fitting, None), watched[1:]


def formula_of(function: Any) -> Eager | None:
    formula, helpers = _examined.get(function, (None, []))
    return formula if is_unpatched(helpers) else None


def _computes(formula: Eager, watched: Watched) -> bool:
    reads: Reads = {}
    with suppress(Unknown):
        for *_, function in watched:
            need_traceable(function)
        for groups in (1, 2):
            layer = SimpleNamespace(num_key_value_groups=groups, sinks=torch.empty(0))
            formula.compare(undecorated(watched[0][2]), layer, reads)
        return MISSING not in reads.values()  # which a real layer might have
    return False
