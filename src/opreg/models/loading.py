"""With `enable(accelerate=True)`, accelerate each model that transformers loads."""

from __future__ import annotations

from functools import cache, wraps
from typing import Any

from opreg.models.imports import after_import
from opreg.runtime import scopes


@cache
def watch_loading() -> None:
    after_import("transformers.modeling_utils", "PreTrainedModel", _wrap)


def _wrap(base: Any) -> None:
    load = base.from_pretrained.__func__

    @wraps(load)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        loaded, scope = load(*args, **kwargs), scopes.active()
        if scope is not None and scope.options.get("accelerate"):
            from opreg.models.api import accelerate

            accelerate(loaded[0] if isinstance(loaded, tuple) else loaded)  # `output_loading_info`
        return loaded

    base.from_pretrained = classmethod(from_pretrained)
