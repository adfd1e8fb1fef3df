"""Any layer that takes its attention function from transformers' attention interface."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from opreg.models import eager
from opreg.models.attending import INTERFACE, Interface, Mask, can_stand_in
from opreg.models.stock import file_of, names_in, rebound
from opreg.models.swap import Swap, arguments_of
from opreg.models.tracing import Reads


def uses_interface(forward: Any) -> bool:
    return INTERFACE in names_in(forward) and hasattr(file_of(forward), INTERFACE)


class Interfaced(Swap):
    """Its own code runs, and finds `attend` in the interface. So it can take `Spans` for a mask."""

    does = "attention"
    interfaced: Callable[..., Any]

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        forward = type(module).forward
        if uses_interface(forward) and "attention_mask" in arguments_of(module):
            yield ()

    def confirm(self, module: Any, reads: Reads) -> None:
        self.watched = self.watched[:1]
        self.forward = self.with_interface({})

    def with_interface(self, functions: dict[str, Any]) -> Any:
        """The stock `forward`, with these in place of its file's functions as well."""
        eager.examine(self.file)
        names = {INTERFACE: Interface(self.file)} if uses_interface(self.stock.forward) else {}
        self.interfaced = rebound(self.stock.forward, names)
        return rebound(self.stock.forward, names | functions)

    def unfused(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        needs_us = any(isinstance(each, Mask) for each in (*args, *kwargs.values()))
        return (self.interfaced if needs_us else self.stock.forward)(module, *args, **kwargs)

    def attention_in(self, module: Any) -> str | None:
        """What is fused of the attention itself."""
        chosen = getattr(getattr(module, "config", None), "_attn_implementation", "")
        if chosen not in (None, "eager"):
            return (
                "attention (packed; in 16 bits, masked or decoding too)"
                if chosen == "sdpa"
                else None
            )
        function: Any = getattr(self.file, eager.EAGER, None)
        options = {"scaling": 1.0, "softcap": getattr(module, "attn_logit_softcapping", None)}
        formula = eager.formula_of(function)
        return formula.says if formula and can_stand_in(function, module, options) else None

    def says(self, module: Any) -> str:
        attention = self.attention_in(module) if uses_interface(self.stock.forward) else None
        if type(self) is Interfaced:
            rotates = any("rotary" in name for name in names_in(self.stock.forward))
            rest = "; any rotary embedding stays stock" if rotates else ""
            return (attention or "nothing, as its attention stays the chosen one") + rest
        return f"{attention}, and {self.does}" if attention else self.does
