"""Most of the interpreter's time goes on working out the same few types again. Remember them.

Every answer is still Triton's own, so what a kernel computes does not change.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from triton.language import core, semantic
from triton.runtime import interpreter


def memos() -> list[tuple[Any, str, Any]]:
    """Owners, names and replacements. Triton's types are told apart by their names."""
    rules = semantic.TritonSemantic
    remembered: list[tuple[Any, str, Callable[..., Hashable]]] = [
        (interpreter, "_get_np_dtype", lambda type: type.name),
        (core.block_type, "to_ir", lambda self, _: self.name),
        (core.block_type, "with_element_ty", lambda self, scalar: (self.name, scalar.name)),
        (rules, "computation_type_impl", lambda _, a, b, c, d, e: (a.name, b, c.name, d, e)),
    ]
    matching_up = ("broadcast_impl_value", "binary_op_type_checking_impl")
    return [
        *[(owner, name, _memo(getattr(owner, name), key)) for owner, name, key in remembered],
        (core.tensor, "__init__", _init_tensor),
        (core.block_type, "__init__", _init_block_type),
        *[(rules, name, _skipping(getattr(rules, name))) for name in matching_up],
    ]


def _memo(function: Callable[..., Any], key_of: Callable[..., Hashable]) -> Callable[..., Any]:
    known: dict[Hashable, Any] = {}

    def remembering(*args: Any) -> Any:
        key = key_of(*args)
        if key not in known:
            known[key] = function(*args)
        return known[key]

    return remembering


_stock_tensor, _stock_block_type = core.tensor.__init__, core.block_type.__init__
_fields: dict[Hashable, dict[str, Any]] = {}


def _init_tensor(self: Any, handle: Any, type: Any) -> None:
    if type.name not in _fields:
        _stock_tensor(self, None, type)
        _fields[type.name] = dict(vars(self))
    self.__dict__.update(_fields[type.name], handle=handle)


def _init_block_type(self: Any, element_ty: Any, shape: Any) -> None:
    key = (element_ty.name, *[getattr(size, "value", size) for size in shape])
    if key not in _fields:
        _stock_block_type(self, element_ty, shape)
        _fields[key] = dict(vars(self))
    self.__dict__.update(_fields[key])


def _skipping(match_up: Callable[..., Any]) -> Callable[..., Any]:
    """For a rule that casts or broadcasts two operands: skip it where it left their types alone."""
    matched: set[Hashable] = set()

    def skipping(rules: Any, left: Any, right: Any, *flags: Any, **named: Any) -> Any:
        if named or not type(left) is type(right) is core.tensor:
            return match_up(rules, left, right, *flags, **named)
        key = (left.type.name, right.type.name, flags)
        if key in matched:
            return left, right
        result = match_up(rules, left, right, *flags)
        if result[0] is left and result[1] is right:
            matched.add(key)
        return result

    return skipping
