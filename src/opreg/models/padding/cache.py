"""The cache that a model returns by default, and that hardly any training step reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers import DynamicCache

_ATTRIBUTES = vars(DynamicCache()).keys()


class LateCache(DynamicCache):
    """Becomes the cache that `fill` gives, when it is first used."""

    def __init__(self, fill: Callable[[], Any]) -> None:
        self._fill = fill

    def _become_real(self) -> None:
        real = self._fill()
        self.__class__, self.__dict__ = type(real), vars(real)

    def __getattr__(self, name: str) -> Any:
        if name not in _ATTRIBUTES:  # wrappers ask every output for its `dtype`
            raise AttributeError(name)
        self._become_real()
        return getattr(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._become_real()
        return self.__reduce_ex__(protocol)
