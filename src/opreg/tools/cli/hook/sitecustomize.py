"""Enable opreg as soon as torch is imported, in each Python process under `opreg run`.

Python imports this at start-up, as its folder is on `PYTHONPATH`. Waiting for torch lets a program
set variables such as `CUDA_VISIBLE_DEVICES` first, and costs children that need no torch nothing.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.util import find_spec

TYPE_CHECKING = False  # importing `typing` would slow every child down
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Each of these may import torch, and must be whole before opreg can use it.
PACKAGES = ("torch", "triton", "opreg")


class Watcher:
    """A finder that leaves the finding to the others, and only learns when a module has run."""

    def __init__(self) -> None:
        self.finding: set[str] = set()
        self.running = 0

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in PACKAGES or name in self.finding:
            return None
        self.finding.add(name)
        try:
            spec = find_spec(name)
        finally:
            self.finding.remove(name)
        if spec is not None and spec.origin is not None:
            self.watch(spec.loader)
        return spec

    def watch(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            loader.exec_module = execute
            self.running += 1
            try:
                execute(module)
            finally:
                self.running -= 1
            if not self.running and "torch" in sys.modules and self in sys.meta_path:
                sys.meta_path.remove(self)
                if find_spec("opreg"):  # a child may be the Python of another environment
                    import_module("opreg.runtime.program").start()

        loader.exec_module = exec_module


def _make_way() -> None:
    """Leave `sys.path` as it would be, and run the `sitecustomize` that this one hides."""
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    if find_spec(__name__):
        import_module(__name__)
    else:
        sys.modules[__name__] = this


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Watcher())  # type: ignore[arg-type]
    _make_way()
