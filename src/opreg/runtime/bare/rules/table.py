"""Where rules are declared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
# These replace composite ops, so autograd sees the calls that they make.
COMPOSITES: dict[str, Callable[..., Any]] = {}


def rule(*overloads: str, table: dict[str, Callable[..., Any]] = RULES) -> Callable[[Rule], Rule]:
    def declare(function: Rule) -> Rule:
        table.update(dict.fromkeys(overloads, function))
        return function

    return declare
