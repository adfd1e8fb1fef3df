"""The ops of a back end: its own modules over the portable ones."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from opreg.core import torch_private
from opreg.core.backend import Backend
from opreg.core.names import match_name
from opreg.core.op import Op

NO_TRITON = (
    "opreg needs Triton. Install your vendor's build of it, or else opreg's `triton` extra: "
    "pip install 'opreg[triton]'"
)


@cache
def has_triton() -> bool:
    return find_spec("triton") is not None


@cache
def portable_ops() -> dict[str, Op]:
    return _declared_in("opreg.operators")


@cache
def ops_of(backend: Backend) -> dict[str, Op]:
    return portable_ops() | _declared_in(backend.package)


def _declared_in(package: str) -> dict[str, Op]:
    if not has_triton():
        raise ModuleNotFoundError(NO_TRITON, name="triton")
    ops = {}
    for module in pkgutil.iter_modules(import_module(package).__path__, f"{package}."):
        for op in vars(import_module(module.name)).values():
            # A vendor's module also imports the portable op that it overrides.
            if isinstance(op, Op) and op.plan.__module__.startswith(module.name):
                _refuse_composites(op)
                ops[op.name] = op
    return ops


def _refuse_composites(op: Op) -> None:
    known = filter(torch_private.aten_overload, op.overloads)
    for overload in filter(torch_private.is_composite, known):
        raise ValueError(
            f"aten::{overload} is a composite op, and patching it would lose gradients; "
            "patch the ops that it decomposes to"
        )


def select(
    ops: Mapping[str, Op], include: Iterable[str] | None, exclude: Iterable[str] | None
) -> frozenset[str]:
    meanings: dict[str, list[str]] = {}
    for op in ops.values():
        for name in filter(None, (op.name, *op.aliases, op.family)):
            meanings.setdefault(name, []).append(op.name)

    def resolve(names: Iterable[str], argument: str) -> frozenset[str]:
        try:
            return frozenset(op for n in names for op in meanings[match_name(n, meanings, "op")])
        except ValueError as error:
            raise ValueError(f"{argument}: {error}") from None

    included = frozenset(ops) if include is None else resolve(include, "include")
    return included - resolve(exclude or (), "exclude")
