"""PEFT's LoRA layers, in any model, whether they come before `accelerate` or after it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from opreg.core.torch_private import children_of
from opreg.models.linear import LORA, adapted_by, is_lora, why_not_adapted
from opreg.models.steps.chain import Chain
from opreg.models.steps.projections import add_linears
from opreg.models.stock import Unknown
from opreg.models.swap import Swap, swap_of
from opreg.models.tracing import Reads


class Lora(Swap):
    does = "LoRA's casts, scaling and add, while one plain adapter is active"

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        if (type(module).__module__, type(module).__name__) == (LORA, "Linear"):
            yield ()

    def confirm(self, module: Any, reads: Reads) -> None:
        """Its code looks adapters up by name, so it cannot be traced."""
        if not is_lora(self.stock):
            raise Unknown("its code is not that of a release of PEFT that opreg knows")

    def why_not(self, module: Any) -> str | None:
        return why_not_adapted(module)

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and not kwargs:
            if add_linears(chain := Chain(*args), [adapted_by(module)]):
                return chain.run()[0]
        return self.stock.forward(module, *args, **kwargs)


class LateAdapters:
    """Hands `swap` each LoRA layer that PEFT puts around a layer of an accelerated model."""

    def __init__(self, swap: Callable[[nn.Module], object]) -> None:
        self.swap = swap
        self.hook: Any = None
        self.modules: WeakSet[nn.Module] = WeakSet()

    def watch(self, model: nn.Module) -> None:
        self.modules.update(model.modules())
        if self.hook is None:
            self.hook = nn.modules.module.register_module_module_registration_hook(self.see)

    def forget(self, model: nn.Module) -> None:
        self.modules.difference_update(model.modules())
        if self.hook is not None and not self.modules:
            self.hook = self.hook.remove()

    def see(self, parent: nn.Module, name: str, child: Any) -> None:
        if type(child).__module__ == LORA and not swap_of(type(child)):
            # A copy of an accelerated model is known by its classes alone.
            if swap_of(type(parent)) or children_of(child).get("base_layer") in self.modules:
                with suppress(Unknown):
                    self.swap(child)
