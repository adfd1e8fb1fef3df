"""Tell whether a class of transformers still runs the code that a fused layer was written for."""

from __future__ import annotations

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from types import CodeType
from typing import Any

from torch import nn

# Whose decorators may wrap stock code. So may `torch.no_grad`, where the source has it.
_PACKAGES = {"transformers", "kernels"}
# Fields of a syntax tree that do not change what it computes.
_IDLE = ("annotation", "returns", "type_comment", "ctx", "kind")


class Unknown(Exception):
    """Why a layer cannot be trusted to compute what its fused form does."""


def fingerprint(functions: Iterable[tuple[Any, str]]) -> str:
    """Of the live functions, each named by its class or module. Raises `Unknown` for a stranger."""
    outlines = [_outline(_code(owner, name)) for owner, name in functions]
    return hashlib.sha256("".join(outlines).encode()).hexdigest()[:12]


@cache
def known_fingerprints() -> dict[str, list[str]]:
    """By class name. `scripts/fingerprints` writes the file."""
    lines = files("opreg.models").joinpath("fingerprints.txt").read_text().splitlines()
    return {name: prints for name, *prints in map(str.split, lines)}


def is_own(function: Any, module: str) -> bool:
    """Whether the function was written in that module. `functools.wraps` cannot feign this."""
    return getattr(function, "__globals__", {}).get("__name__") == module


def _code(owner: Any, name: str) -> CodeType:
    function = getattr(owner, name, None)
    if function is None:
        raise Unknown(f"this version of transformers has no {name}")
    if isinstance(function, nn.Module) and "forward" not in vars(function):
        # The `kernels` package makes a module of each function that the hub can replace.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    packages = set()
    while inspect.isfunction(function):
        packages.add(function.__globals__.get("__name__", "").partition(".")[0])
        if not hasattr(function, "__wrapped__"):
            strangers, code = packages - _PACKAGES, function.__code__
            if not strangers or (strangers == {"torch"} and "'no_grad'" in _outline(code)):
                return code
            break
        function = function.__wrapped__
    raise Unknown(f"{owner.__name__.rpartition('.')[2]}.{name} has been replaced")


@cache
def _outline(code: CodeType) -> str:
    try:
        source = inspect.getsource(code)
    except OSError:
        raise Unknown("transformers was installed without its source") from None
    return _spelled(ast.parse(textwrap.dedent(source)))


def _spelled(node: Any) -> str:
    """`ast.dump` without docstrings and annotations, and the same in every version of Python."""
    if isinstance(node, list):
        return ",".join(_spelled(each) for each in node if not _is_docstring(each))
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [
        f"{name}={_spelled(value)}"
        for name, value in sorted(ast.iter_fields(node))
        if name not in _IDLE and value not in (None, [])
    ]
    return f"{type(node).__name__}({';'.join(fields)})"


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
