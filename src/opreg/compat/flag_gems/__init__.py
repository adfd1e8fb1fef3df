"""FlagGems' interface, served by opreg. `docs/migrating.md` has the differences."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from opreg.compat.flag_gems import fused, ops, runtime, testing
from opreg.compat.flag_gems.log import Location, call_log
from opreg.compat.flag_gems.names import Names, all_but, only
from opreg.runtime import scopes

__all__ = [
    "all_registered_keys",
    "all_registered_ops",
    "enable",
    "fused",
    "only_enable",
    "ops",
    "runtime",
    "testing",
    "use_gems",
]

_lasting_log = ExitStack()


def enable(
    lib: object = None,
    unused: Names = None,
    registrar: object = None,
    record: bool = False,
    once: bool = False,
    path: Location = None,
) -> None:
    """Patch every op but the `unused`: names, or a YAML file with an `exclude` list.

    `record` logs each call to `path`, or with `once` each op's first. `lib` and `registrar` only
    keep FlagGems' positions.
    """
    _refuse_names_as(lib, "unused")
    _enable(all_but(unused), record, once, path)


def only_enable(
    lib: object = None,
    include: Names = None,
    registrar: object = None,
    record: bool = False,
    once: bool = False,
    path: Location = None,
) -> None:
    """Patch only `include`: names, or a YAML file with an `include` list."""
    _refuse_names_as(lib, "include")
    _enable(only(include), record, once, path)


class use_gems:
    """Patch while a block runs. As in FlagGems, an `include` makes `exclude` count for nothing."""

    def __init__(
        self,
        exclude: Names = None,
        include: Names = None,
        record: bool = False,
        once: bool = False,
        path: Location = None,
    ) -> None:
        self._scope = scopes.use(include=only(include) if include else all_but(exclude))
        self._log = (path, once) if record else None
        self._entered: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as stack:
            if self._log:
                stack.enter_context(call_log(*self._log))
            stack.enter_context(self._scope)
            self._entered.append(stack.pop_all())

    def __exit__(self, *_: object) -> None:
        self._entered.pop().close()


def all_registered_ops() -> list[str]:
    """The ops that are patched, by opreg's names."""
    return [op.name for op in scopes.ops().values() if op.patched]


def all_registered_keys() -> list[str]:
    """Their aten overloads."""
    patched = [op for op in scopes.ops().values() if op.patched]
    return [overload.removeprefix("aten::") for op in patched for overload in op.overloads]


def _enable(ops: list[str], record: bool, once: bool, path: Location) -> None:
    if record:
        _lasting_log.close()
        _lasting_log.enter_context(call_log(path, once))
    scopes.enable(include=ops)


def _refuse_names_as(lib: object, keyword: str) -> None:
    if isinstance(lib, str | list | tuple | set):
        raise TypeError(f"the first argument is `lib`, as in FlagGems; pass ops as {keyword}=")


def __getattr__(name: str) -> Any:
    if name in ("device", "vendor_name"):
        return runtime.device.name if name == "device" else runtime.device.vendor_name
    return getattr(fused if name in fused.__all__ else ops, name)
