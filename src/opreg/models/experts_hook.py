"""Add "opreg" to the experts implementations of `transformers`, without importing it."""

from __future__ import annotations

from typing import Any

from opreg.models.imports import after_import

INTERFACE = "transformers.integrations.moe"


def register_experts() -> None:
    after_import(INTERFACE, "ExpertsInterface", lambda known: known.register("opreg", _forward))


def _forward(*args: Any, **kwargs: Any) -> Any:
    from opreg.models.experts import experts_forward

    return experts_forward(*args, **kwargs)
