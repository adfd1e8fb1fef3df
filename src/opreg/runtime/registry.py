"""The ops of a back end: a user's, over its own modules, over the portable ones."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import FunctionType, ModuleType
from typing import Any

import torch

from opreg.core import torch_private
from opreg.core.backend import Backend
from opreg.core.names import match_name
from opreg.core.op import Op

NO_TRITON = (
    "opreg needs Triton. Install your vendor's build of it, or else opreg's `triton` extra: "
    "pip install 'opreg[triton]'"
)

BARE_PACKAGE = "opreg.operators.bare"

# What users have registered, by its name and its back end's, which is `None` for all.
registered_ops: dict[tuple[str, str | None], Op] = {}


@cache
def has_triton() -> bool:
    return find_spec("triton") is not None


@cache
def portable_ops() -> dict[str, Op]:
    return _declared_in("opreg.operators")


@cache
def bare_ops() -> dict[str, Op]:
    return _declared_in(BARE_PACKAGE, declared_by="opreg.operators")


@cache  # so that the answer is from before any patch
def is_bare(backend: Backend) -> bool:
    """A device that is loaded and has a kernel for none of our ops need not say so."""
    if backend.bare or not hasattr(torch, backend.device_type):
        return backend.bare
    overloads = (each for op in portable_ops().values() for each in op.overloads)
    return backend.dispatch_key == "PrivateUse1" and not any(
        torch_private.has_own_kernel(each, backend.dispatch_key)
        for each in filter(torch_private.exists, overloads)
    )


@cache
def shipped_ops(backend: Backend) -> dict[str, Op]:
    return portable_ops() | (bare_ops() if is_bare(backend) else {}) | _declared_in(backend.package)


def users_ops(backend: Backend) -> tuple[Op, ...]:
    """Those for any back end, and then those for this one."""
    registered = list(registered_ops.items())
    return tuple(op for its in (None, backend.name) for (_, of), op in registered if of == its)


def ops_of(backend: Backend) -> dict[str, Op]:
    """By name. Of two that patch the same overload, the later one is to have it."""
    ops = dict(shipped_ops(backend))
    for op in users_ops(backend):
        ops.pop(op.name, None)
        ops[op.name] = op
    return ops


def _declared_in(package: str, declared_by: str = "") -> dict[str, Op]:
    if not has_triton():
        raise ModuleNotFoundError(NO_TRITON, name="triton")
    ops, home = {}, f"{declared_by or package}."
    for module in modules_in(package):
        for value in map(op_behind, vars(module).values()):
            # A vendor's module also imports the portable op that it overrides.
            if isinstance(value, Op) and value.plan.__module__.startswith(home):
                refuse_composites(value)
                ops[value.name] = value
    return ops


def op_behind(value: Any) -> Any:
    """A custom op is declared as its function."""
    return vars(value).get("op") if type(value) is FunctionType else value


def modules_in(package: str, with_samples: bool = False) -> Iterator[ModuleType]:
    """At any depth. Those that hold only samples are not worth importing for a program."""
    for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
        if module.name.startswith(f"{BARE_PACKAGE}.") and package != BARE_PACKAGE:
            continue
        if with_samples or not module.name.endswith("samples"):
            yield import_module(module.name)


def refuse_composites(op: Op) -> None:
    known = filter(torch_private.exists, op.overloads)
    for overload in filter(torch_private.is_composite, known):
        raise ValueError(
            f"aten::{overload} is a composite op, and patching it would lose gradients; "
            "patch the ops that it decomposes to"
        )


class OneOp(str):
    """A name that means the op alone, where its family has the same one, as `softmax`'s does."""


def select(
    ops: Mapping[str, Op], include: Iterable[str] | None, exclude: Iterable[str] | None
) -> frozenset[str]:
    if include is None and not exclude:
        return frozenset(ops)
    meanings: dict[str, list[str]] = {}
    for op in ops.values():
        for name in filter(None, (op.name, *op.aliases, op.family)):
            meanings.setdefault(name, []).append(op.name)

    def meaning(name: str) -> list[str]:
        return [name] if type(name) is OneOp else meanings[match_name(name, meanings, "op")]

    def resolve(names: Iterable[str], argument: str) -> frozenset[str]:
        try:
            return frozenset(op for name in names for op in meaning(name))
        except ValueError as error:
            raise ValueError(f"{argument}: {error}") from None

    included = frozenset(ops) if include is None else resolve(include, "include")
    return included - resolve(exclude or (), "exclude")
