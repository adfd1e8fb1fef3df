"""What a model's own `forward` runs on, when some of its parts are to be opreg's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class StandIn:
    """Has the attributes of `original`, but for those that are set on it."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class CallableStandIn(StandIn):
    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        super().__init__(original)
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)
