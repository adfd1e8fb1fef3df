"""`jit` and `tl` for kernels, so that an op's file can be imported where Triton is absent.

Its reference then takes every call, and its kernels are never run.
"""

from __future__ import annotations

from typing import Any

__all__ = ["INERT", "jit", "tl"]


class _Inert:
    """Stands for whatever a module takes from Triton while it is imported."""

    def __getattr__(self, name: str) -> _Inert:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> _Inert:
        return self


INERT: Any = _Inert()

try:
    import triton.language as tl
    from triton import jit
except ImportError:
    jit = tl = INERT
