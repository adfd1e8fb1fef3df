"""Heads whose logits are capped or scaled on their way to the loss."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from opreg.models.head import Head, LogitlessHead
from opreg.models.stand_in import StandIn
from opreg.models.stock import Unknown
from opreg.models.tracing import Reads
from opreg.runtime import invariance

_SOFTCAP = "final_logit_softcapping"


def _need_known_file(head: Head) -> None:
    """The step moves to `lm_head`, ahead of whatever an argument that no trace had may do."""
    if not getattr(head.file, "__name__", "").startswith("transformers.models."):
        raise Unknown("its logits may change before they are capped or scaled")


class CappedHead(LogitlessHead):
    """Gemma's since the second, whose logits may go through a `tanh`."""

    def confirm(self, module: Any, reads: Reads) -> None:
        Head.confirm(self, module, reads)
        _need_known_file(self)
        self.is_nested = not hasattr(module.config, _SOFTCAP)
        config = getattr(module.config, "text_config", None) if self.is_nested else module.config
        cases = (None, lambda logits: logits), (7.0, lambda logits: (logits / 7).tanh() * 7)
        if not hasattr(config, _SOFTCAP) or not all(
            self.gives_loss(module, reads, partial(self.with_softcap, cap), expected)
            for cap, expected in cases
        ):
            raise Unknown("its logits are not capped")

    def with_softcap(self, cap: float | None, config: Any) -> Any:
        changed: Any = StandIn(config)
        text: Any = StandIn(config.text_config) if self.is_nested else changed
        text.final_logit_softcapping = cap
        if self.is_nested:
            changed.text_config, changed.get_text_config = text, lambda: text
        return changed

    def take_softcap(self, model: Any) -> float | None:
        config = model.config
        model.config = self.with_softcap(None, config)
        return getattr(config.text_config if self.is_nested else config, _SOFTCAP, None)


class _Unscaled:
    """What `lm_head` returns to a model that next multiplies or divides it by a number."""

    def __init__(self, scaled: Callable[[float], Any]) -> None:
        self._scaled = scaled

    def __mul__(self, factor: Any) -> Any:
        return self._scaled(_number(factor))

    def __truediv__(self, divisor: Any) -> Any:
        return self._scaled(1 / _number(divisor))


def _number(value: Any) -> float:
    if not isinstance(value, int | float):
        raise TypeError(f"the logits' scale must be a number, not {type(value).__name__}")
    return value


class ScaledHead(LogitlessHead):
    """Granite's and Cohere's. The scale goes onto the hidden states."""

    def confirm(self, module: Any, reads: Reads) -> None:
        _need_known_file(self)
        own: Reads = {}
        try:
            super().confirm(module, own)
        finally:
            reads |= own
        # A model may skip the step for another setting.
        self.assumed = [(path, was) for path, was in own.items() if "scal" in path[-1]]
        if not self.assumed:
            raise Unknown("its logits are not scaled by a setting")

    def lm_head(self, project: Callable[..., Any]) -> Callable[[Any], Any]:
        return lambda hidden: _Unscaled(partial(project, hidden))

    def stand_in(self, module: Any, *args: Any) -> Any:
        # Generation scales the logits themselves, which rounds otherwise.
        return (Head if invariance.is_on else LogitlessHead).stand_in(self, module, *args)
