"""List the registry's overloads for `shortcut.h`, so that no table of them needs keeping.

An overload that is left out works too, and pays for boxing its arguments.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from opreg.core.op import Op
from opreg.core.torch_private import exists, schema_of

UNITS = 4  # each takes a core, and seconds to read PyTorch's headers

# What `shortcut.h` takes, as schemas spell it.
_TYPES = {"Tensor", "number", "int", "float", "bool", "str", "Generator"}


def called_often(ops: Iterable[Op]) -> list[str]:
    """Programs seldom pass `out=`. But PyTorch does, for an op that has no other overload here."""
    found: list[str] = []
    for op in ops:
        known = [each for each in op.overloads if exists(each) and _is_simple(each)]
        found += [each for each in known if not _has_out(each)] or known
    return sorted(set(found), key=_parameters)  # so that a unit has few signatures to compile


def write_units(overloads: list[str], folder: Path) -> list[Path]:
    paths = [folder / f"shortcuts{number}.cpp" for number in range(UNITS)]
    signatures = list(dict.fromkeys(map(_parameters, overloads)))
    for number, path in enumerate(paths):
        own = [each for each in overloads if _parameters(each) in signatures[number::UNITS]]
        headers = [f"#include <ATen/ops/{_header(each)}_ops.h>" for each in own]
        names = ", ".join(f"at::_ops::{each.replace('.', '_')}" for each in own)
        listed = f"static bool is_added = opreg::add_shortcuts<{names}>();"
        path.write_text("\n".join(['#include "shortcut.h"', *headers, listed, ""]), "utf-8")
    return paths


def _header(overload: str) -> str:
    return overload.partition(".")[0].removesuffix("_")


def _parameters(overload: str) -> tuple[str, ...]:
    schema = schema_of(overload)
    return tuple(f"{each.real_type}{'!' * bool(each.alias_info)}" for each in schema.arguments)


def _has_out(overload: str) -> bool:
    return any(each.is_out for each in schema_of(overload).arguments)


def _is_simple(overload: str) -> bool:
    arguments, results = schema_of(overload).arguments, schema_of(overload).returns
    if not {str(each.type) for each in results} <= {"Tensor", "List[Tensor]"}:
        return False
    types = {str(each.type).rpartition("[")[2].rstrip("]") for each in arguments}
    names = {each.name for each in arguments}
    return types <= _TYPES and not names & {"layout", "memory_format"}
