"""`opreg ops`, whose output is `docs/ops.md`."""

from __future__ import annotations

from opreg.core.op import Op
from opreg.core.text import table
from opreg.runtime.registry import portable_ops

INTRODUCTION = """\
# Ops

This page is the output of `opreg ops`.

An op's name, another of its names or its family's selects it in `include` and `exclude`. Functions
that PyTorch builds from these overloads, such as `contiguous` and `stack`, reach them too. Every op
also falls back on PyTorch's kernel for [the common causes](routing.md#when-a-call-goes-native)."""


def ops() -> int:
    """List the ops, the overloads that each patches, and what it leaves to PyTorch."""
    families: dict[str, list[Op]] = {}
    for op in sorted(portable_ops().values(), key=lambda op: (op.family, op.name.lstrip("_"))):
        families.setdefault(op.family, []).append(op)
    print(INTRODUCTION)
    for family, members in families.items():
        print(f"\n## {f'The `{family}` family' if family else 'Ops of no family'}\n")
        print(table(("op", "patches", "falls back on"), map(_row, members)))
    return 0


def _row(op: Op) -> tuple[str, str, str]:
    names = ", ".join(f"`{name}`" for name in (op.name, *op.aliases))
    overloads = ", ".join(f"`{overload}`" for overload in op.overloads)
    return names, overloads or "nothing: it is called directly", op.falls_back_on
