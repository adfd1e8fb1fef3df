"""How opreg's attention stands in for a layer's own in a step."""

from __future__ import annotations

from typing import Any

from opreg.models.attending import Attend, can_stand_in, terms_of
from opreg.models.stock import is_own

_FLASH = "transformers.integrations.flash_attention"
_FLASH_NAMES = {"scale": "scaling", "softcap": "softcap", "sinks": "s_aux"}


def step_terms(
    stock: Attend, module: Any, options: dict[str, Any], window: int | None
) -> dict[str, Any] | None:
    """The window, scale, soft cap and sinks, or `None` if it cannot. `window` is the cache's."""
    if options.get("sliding_window") not in (None, window):
        return None
    if is_own(stock, _FLASH) and not options.get("dropout"):
        terms = {ours: options.get(theirs) for ours, theirs in _FLASH_NAMES.items()}
    elif can_stand_in(stock, module, options):
        terms = terms_of(stock, module, options)
    else:
        return None
    return terms | {"window": window}
