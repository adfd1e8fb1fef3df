"""The cache that a model returns by default, and that hardly any training step reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from transformers import DynamicCache

from opreg.models.logits import TooLate

_ATTRIBUTES = vars(DynamicCache()).keys()


class LateCache(DynamicCache):  # type: ignore[misc]
    """Becomes the cache that `fill` gives, when it is first used."""

    _fill: Callable[[], Any]

    @classmethod
    def of(cls, empty: Any, fill: Callable[[], Any]) -> Any:
        """It is the `empty` cache itself, if the call was given one."""
        late = object.__new__(cls) if empty is None else empty
        late.__class__, late.__dict__ = cls, {"_fill": fill}
        return late

    def _become_real(self) -> None:
        real = self._fill()
        self.__class__, self.__dict__ = type(real), vars(real)

    def __getattr__(self, name: str) -> Any:
        if name not in _ATTRIBUTES:  # wrappers ask every output for its `dtype`
            raise AttributeError(name)
        self._become_real()
        return getattr(self, name)

    def __repr__(self) -> str:
        try:
            self._become_real()
        except TooLate as reason:
            return f"<no cache: {reason}>"
        return repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._become_real()
        return self.__reduce_ex__(protocol)
