"""With `enable(accelerate=True)`, accelerate each model that transformers loads."""

from __future__ import annotations

from functools import wraps
from typing import Any

from opreg.models.imports import after_import, stop_waiting
from opreg.runtime import scopes

_HOME = "transformers.modeling_utils"
_wrapped: list[tuple[Any, Any, Any]] = []  # the class, its own method and ours, while that is in


def watch_loading(is_wanted: bool) -> None:
    if is_wanted:
        if not _wrapped:
            after_import(_HOME, "PreTrainedModel", _wrap)
        return
    stop_waiting(_wrap)
    for base, own, ours in _wrapped:
        # Under somebody else's wrapper ours has to stay, and does nothing.
        if vars(base)["from_pretrained"] is ours:
            base.from_pretrained = own
            _wrapped.clear()


def _wrap(base: Any) -> None:
    own, load = vars(base)["from_pretrained"], base.from_pretrained.__func__

    @wraps(load)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        loaded, scope = load(*args, **kwargs), scopes.active()
        if scope is not None and scope.options.get("accelerate"):
            from opreg.models.api import accelerate

            model = loaded[0] if isinstance(loaded, tuple) else loaded  # `output_loading_info`
            accelerate(model, drop_padding=scope.options["accelerate"] == "drop_padding")
        return loaded

    base.from_pretrained = ours = classmethod(from_pretrained)
    _wrapped.append((base, own, ours))
