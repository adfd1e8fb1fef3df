"""Act on a part of transformers once it is there, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Action = Callable[[Any], None]
_waiting: dict[Action, tuple[str, str]] = {}  # a module, and a name in it


def after_import(module: str, name: str, action: Action) -> None:
    """Call `action` on what the module has under that name: now, or as soon as it is loaded."""
    _waiting[action] = module, name
    _act()
    if _waiting and not any(isinstance(each, _Watcher) for each in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


def stop_waiting(action: Action) -> None:
    _waiting.pop(action, None)


def _act() -> None:
    for action, (module, name) in [*_waiting.items()]:
        found = getattr(sys.modules.get(module), name, None)
        if found is not None and _waiting.pop(action, None) is not None:
            action(found)


class _Watcher(MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        _act()  # for a module that was half loaded when the wait began
        is_awaited = any(name == module for module, _ in [*_waiting.values()])
        spec: Any = PathFinder.find_spec(name, path, target) if is_awaited else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                _act()

            spec.loader.exec_module = execute_and_act
        return spec
