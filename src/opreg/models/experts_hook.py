"""Add "opreg" to the experts implementations of `transformers`, without importing it."""

from __future__ import annotations

import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

INTERFACE = "transformers.integrations.moe"


def register_experts() -> None:
    """Now if the interface is loaded, or else as soon as it is."""
    if INTERFACE in sys.modules:
        _register(sys.modules[INTERFACE])
    else:
        sys.meta_path.insert(0, _Watcher())


def _register(interface: ModuleType) -> None:
    if hasattr(interface, "ExpertsInterface"):
        interface.ExpertsInterface.register("opreg", _forward)


def _forward(*args: Any, **kwargs: Any) -> Any:
    from opreg.models.experts import experts_forward

    return experts_forward(*args, **kwargs)


class _Watcher(MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name == INTERFACE else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == INTERFACE:  # an archive's modules share their loader
                    _register(module)

            spec.loader.exec_module = execute_and_register
        return spec
