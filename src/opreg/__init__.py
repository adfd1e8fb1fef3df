"""Tuned Triton kernels under PyTorch's operators: `opreg.enable()`, or `with opreg.use():`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opreg.formats.config.document import ConfigError
from opreg.models.experts_hook import register_experts as _register_experts
from opreg.models.invariant import watch_models as _watch_models
from opreg.models.loading import watch_loading as _watch_loading
from opreg.operators.moe.sum.function import moe_sum
from opreg.operators.move.cat.function import cat, vstack
from opreg.operators.move.gather.function import gather
from opreg.runtime import scopes as _scopes
from opreg.runtime.checks.findings import MismatchWarning
from opreg.runtime.report import record
from opreg.runtime.scopes import disable, enable, ops, use
from opreg.runtime.variants import wait_for_kernels

if TYPE_CHECKING:
    from opreg.models.api import accelerate, restore

__version__ = "0.1.0"

__all__ = [
    "ConfigError",
    "MismatchWarning",
    "accelerate",
    "cat",
    "disable",
    "enable",
    "gather",
    "moe_sum",
    "ops",
    "record",
    "restore",
    "use",
    "vstack",
    "wait_for_kernels",
]

_register_experts()
_scopes.on_accelerate.append(_watch_loading)
_scopes.on_invariant.append(_watch_models)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name in ("distributed", "fused"):  # on first use, as most programs have no need of them
        return import_module(f"opreg.{name}")
    if name in ("accelerate", "restore"):
        return getattr(import_module("opreg.models.api"), name)
    raise AttributeError(f"module 'opreg' has no attribute {name!r}")
