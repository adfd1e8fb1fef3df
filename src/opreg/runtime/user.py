"""Ops that a user's own script declares."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opreg.core.names import match_name
from opreg.core.op import Entry, Op
from opreg.core.plan import Plan
from opreg.core.torch_private import exists, schema_of
from opreg.runtime import registry, scopes
from opreg.runtime.detect import known_backends
from opreg.runtime.patchable import need_reachable, overloads_of
from opreg.runtime.router import is_inplace


def op(
    name: str,
    *,
    backend: str | None = None,
    native_below: int = 0,
    exact: bool = False,
    ambient: Callable[[], dict[str, Any]] = dict,
    **declaration: Any,
) -> Callable[[Callable[..., Plan]], Op]:
    """Declare the decorated planner as an op, and register it, also with a scope that is live.

    It takes the keywords of `opreg.core.op.op`, which declares opreg's own ops. `overloads`
    defaults to `name`, and a setting to the first of its values. The op replaces any that has its
    name, and takes its overloads over from any other.

    Keyword args:
        backend: the one back end that it is for. By default, all.
        native_below: calls with a smaller `Plan.size` go native, unless a config file differs.
        exact: whether checks ask for native's very values.
        ambient: gives the planner further keywords, from the determinism flags or default dtype.
    """
    if backend is not None:
        backend = match_name(backend, known_backends(), "back end")
    fields: dict[str, Any] = {"classes": ("any",), "settings": {}}
    fields["matches"] = "values" if exact else "rounding"
    fields |= declaration
    fields["overloads"] = _overloads(declaration.get("overloads", name))
    first_values = {setting: values[0] for setting, values in fields["settings"].items()}

    def register(plan: Callable[..., Plan]) -> Op:
        @functools.wraps(plan)
        def with_ambient(*args: Any, **kwargs: Any) -> Plan:
            return plan(*args, **kwargs, **ambient())

        declared = Op(name, with_ambient, default=Entry(first_values, native_below), **fields)
        # The registry finds what a back end's package declares, for that back end alone.
        packages = tuple(f"{each.package}." for each in known_backends().values())
        is_users = not plan.__module__.startswith(packages)
        if is_users:
            need_reachable(declared, backend)
        registry.refuse_composites(declared)
        for overload in declared.overloads:
            _check_schema(overload)
            _check_parameters(declared, overload, [*ambient()])
        if is_users:
            scopes.register(declared, backend)
        return declared

    return register


def _overloads(typed: str | Sequence[str]) -> tuple[str, ...]:
    overloads = tuple(
        each.removeprefix("aten::").removesuffix(".default")
        for each in ([typed] if isinstance(typed, str) else typed)
    )
    for overload in overloads:
        if not exists(overload):
            name = overload.partition(".")[0]
            if not hasattr(torch.ops.aten, name):
                raise ValueError(f"PyTorch has no op aten::{name}")
            valid = ", ".join(overloads_of(name))
            raise ValueError(f"aten::{name} has no overload {overload!r}; it has {valid}")
    return overloads


def _check_schema(overload: str) -> None:
    schema = schema_of(overload)
    written = [each for each in schema.arguments if each.alias_info]
    expected = schema.arguments[:1] if is_inplace(overload) else schema.arguments[-1:]
    is_expected = [each.name for each in written] == [each.name for each in expected]
    if not schema.returns or any(str(each.type) != "Tensor" for each in schema.returns):
        problem = "returns something other than tensors"
    elif not all(each.alias_info.is_write for each in written):
        problem = "returns a view"
    elif written and not (is_expected and (is_inplace(overload) or written[0].is_out)):
        problem = "writes to other arguments than its first, or one output"
    else:
        return
    raise ValueError(f"opreg cannot patch {schema}: it {problem}")


def _check_parameters(declared: Op, overload: str, further: list[str]) -> None:
    arguments = schema_of(overload).arguments
    positional = [each.name for each in arguments if not each.kwarg_only]
    keywords = ["out" if each.is_out else each.name for each in arguments if each.kwarg_only]
    keywords += ["inplace"] * is_inplace(overload)
    keywords += further
    try:
        inspect.signature(declared.plan).bind("target", *positional, **dict.fromkeys(keywords))
    except TypeError as error:
        wanted = ", ".join(["target", *positional, *["*"] * bool(keywords), *keywords])
        raise TypeError(f"a planner for aten::{overload} must take ({wanted}): {error}") from None
