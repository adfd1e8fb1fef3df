"""Stand-ins for a call's sizes and numbers, which record what a planner does with them.

The record is a *trace*: a short program of arithmetic, and of *guards* that hold the outcomes of
comparisons. For another call on which the guards come out alike, it gives what the planner would.
A stand-in that is used in any other way, as by `hash`, `range` or `int`, is *fixed*: a guard then
holds its very value. `runtime/gate/trace.h` runs traces.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable
from enum import IntEnum
from math import ceil, floor, isfinite
from typing import Any

MAX_REGISTERS = 1024
LOWEST, HIGHEST = -(2**63), 2**63 - 1

Code = IntEnum(
    "Code",
    "CONSTANT ADD SUBTRACT MULTIPLY DIVIDE MODULO SHIFT_LEFT SHIFT_RIGHT AND OR XOR GCD "
    "BIT_LENGTH RECIPROCAL TO_FLOAT NARROW WIDEN FLOAT_SUBTRACT FLOAT_DIVIDE "
    "EQUAL LESS GREATER FLOAT_EQUAL FLOAT_LESS FLOAT_GREATER",
    start=0,
)

_pack_step = struct.Struct("BBHIq").pack


def _word(number: float) -> int:
    """What a register holds for it."""
    return number if isinstance(number, int) else struct.unpack("q", struct.pack("d", number))[0]


class Tape:
    def __init__(self) -> None:
        self.steps: list[bytes] = []
        self.registers = 0
        self.is_open = True  # once it is not, its stand-ins act as plain numbers
        self._known: dict[tuple[int, int, bool, int], Any] = {}

    def input(self, value: float, least: int = LOWEST) -> Any:
        """Inputs come first, in the order in which the gate lists them."""
        made = (Float if type(value) is float else Integer)(self, self.registers, value)
        made.least, self.registers = least, self.registers + 1
        return made

    def compute(self, code: int, a: Any, b: Any, result: Any) -> Any:
        key = (code, self._register_of(a), *self._operand(b))
        if (found := self._known.get(key)) is None:
            self.steps.append(_pack_step(code, key[2], self.registers, key[1], key[3]))
            found = self._known[key] = self.input(result)
        return found

    def guard(self, code: int, a: Symbol, b: Any, outcome: bool) -> bool:
        key = (code, a.register, *self._operand(b))
        if key not in self._known:
            self.steps.append(_pack_step(code, key[2], outcome, key[1], key[3]))
            self._known[key] = outcome
        return outcome

    def _operand(self, b: Any) -> tuple[bool, int]:
        return (False, b.register) if type(b) in _SYMBOLS else (True, _word(b))

    def _register_of(self, a: Any) -> int:
        if type(a) in _SYMBOLS:
            return a.register
        key = (Code.CONSTANT, 0, True, _word(a))
        if key not in self._known:
            self.steps.append(_pack_step(Code.CONSTANT, True, self.registers, 0, key[3]))
            self._known[key] = self.input(a)
        return self._known[key].register


class Symbol:
    """It is no subclass of `int` or `float`, or C code would read its value unrecorded."""

    __slots__ = ("is_free", "least", "most", "register", "tape", "value")

    def __init__(self, tape: Tape, register: int, value: Any) -> None:
        self.tape, self.register, self.value, self.is_free = tape, register, value, True
        self.least, self.most = LOWEST, HIGHEST  # as far as the guards so far say

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self.value)  # for `isinstance`

    def fixed(self) -> Any:
        if self.is_free and self.tape.is_open:
            self.tape.guard(Code.EQUAL, self, self.value, True)
        self.is_free = False
        return self.value

    def __bool__(self) -> bool:
        return self.__ne__(0)

    def __ne__(self, other: object) -> bool:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.value, name)
        self.fixed()
        return attribute


def live(value: Any) -> Any:
    """The stand-in, or a plain number if it can have no other value."""
    if type(value) in _SYMBOLS and not (value.is_free and value.tape.is_open):
        return value.value
    return value


def fixed(value: Any) -> Any:
    """With a plain number for each stand-in, also in tuples."""
    if type(value) is tuple:
        return tuple(map(fixed, value))
    return value.fixed() if type(value) in _SYMBOLS else value


def step(code: int, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """`function(a, b)`, which is what `code` does in C++ wherever that does not give up."""
    a, b = live(a), live(b)
    is_a, is_b = type(a) in _SYMBOLS, type(b) in _SYMBOLS
    if not (is_a or is_b):
        return function(a, b)
    x, y = a.value if is_a else a, b.value if is_b else b
    result = function(x, y)
    if not _fits(code, x, y, result):
        return function(fixed(a), fixed(b))
    return (a if is_a else b).tape.compute(code, a, b, result)


def _fits(code: int, x: Any, y: Any, result: Any) -> bool:
    for each in (x, y, result):
        if not (LOWEST <= each <= HIGHEST if isinstance(each, int) else each == each):
            return False
    limit = _DOMAINS.get(code)
    return limit is None or limit(x, y)


_DOMAINS: dict[int, Callable[[Any, Any], bool]] = {
    Code.DIVIDE: lambda x, y: y > 0,
    Code.MODULO: lambda x, y: y > 0,
    Code.SHIFT_LEFT: lambda x, y: y < 63,
    Code.SHIFT_RIGHT: lambda x, y: y < 64,
    Code.GCD: lambda x, y: x >= 0 and y >= 0,
    Code.BIT_LENGTH: lambda x, y: x >= 0,
    Code.RECIPROCAL: lambda x, y: x > 0 and (y == 64 or x < 2**31),
}


def _arithmetic(code: int, function: Any, neutral: int | None, commutes: bool = False) -> Any:
    """An operator's method, and its reflected one."""

    def forward(self: Any, other: Any) -> Any:
        other = live(other)
        if type(other) is not Integer:
            if not isinstance(other, int):
                return function(self.fixed(), other)
            if other == neutral:
                return self
            if code == Code.MULTIPLY and not other:
                return 0
        return step(code, function, self, other)

    def reflected(self: Any, other: Any) -> Any:
        if not isinstance(other, int):
            return function(other, self.fixed())
        return forward(self, other) if commutes else step(code, function, other, self)

    return forward, reflected


class Integer(Symbol):
    __slots__ = ()

    __add__, __radd__ = _arithmetic(Code.ADD, operator.add, 0, commutes=True)
    __sub__, __rsub__ = _arithmetic(Code.SUBTRACT, operator.sub, 0)
    __mul__, __rmul__ = _arithmetic(Code.MULTIPLY, operator.mul, 1, commutes=True)
    __floordiv__, __rfloordiv__ = _arithmetic(Code.DIVIDE, operator.floordiv, 1)
    __mod__, __rmod__ = _arithmetic(Code.MODULO, operator.mod, None)
    __lshift__, __rlshift__ = _arithmetic(Code.SHIFT_LEFT, operator.lshift, 0)
    __rshift__, __rrshift__ = _arithmetic(Code.SHIFT_RIGHT, operator.rshift, 0)
    __and__, __rand__ = _arithmetic(Code.AND, operator.and_, -1, commutes=True)
    __or__, __ror__ = _arithmetic(Code.OR, operator.or_, 0, commutes=True)
    __xor__, __rxor__ = _arithmetic(Code.XOR, operator.xor, 0, commutes=True)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __index__(self) -> int:
        return self.fixed()

    def bit_length(self) -> Any:
        return step(Code.BIT_LENGTH, lambda x, _: x.bit_length(), self, 0)

    def __eq__(self, other: Any) -> Any:
        other = live(other)
        if type(other) is Integer:
            return other is self or self._against(Code.EQUAL, operator.eq, other)
        if not isinstance(other, int):
            return self.fixed() == other if isinstance(other, float) else NotImplemented
        outcome = self.value == other
        if live(self) is self and self.least <= other <= self.most:
            self.tape.guard(Code.EQUAL, self, other, outcome)
            self.is_free = not outcome
            self._narrow(self.least + (other == self.least), self.most)
        return outcome

    def __lt__(self, other: Any) -> bool:
        other = live(other)
        if type(other) is Integer:
            return self._against(Code.LESS, operator.lt, other)
        return self._is_below(other, ceil)

    def __gt__(self, other: Any) -> bool:
        other = live(other)
        if type(other) is Integer:
            return self._against(Code.GREATER, operator.gt, other)
        return not self._is_below(other, lambda limit: floor(limit) + 1)

    def __le__(self, other: Any) -> bool:
        return other == other and not self > other

    def __ge__(self, other: Any) -> bool:
        return other == other and not self < other

    def _against(self, code: int, compare: Callable[[Any, Any], bool], other: Integer) -> bool:
        if live(self) is not self:
            return compare(self.value, other)
        return self.tape.guard(code, self, other, compare(self.value, other.value))

    def _is_below(self, number: Any, rounded: Callable[[Any], int]) -> bool:
        number = fixed(number)
        if isinstance(number, float) and not isfinite(number):
            return number > 0 if rounded is ceil else not number < 0
        limit = rounded(number)
        outcome = self.value < limit
        if live(self) is self and self.least < limit <= self.most:
            self.tape.guard(Code.LESS, self, limit, outcome)
            self._narrow(*((self.least, limit - 1) if outcome else (limit, self.most)))
        return outcome

    def _narrow(self, least: int, most: int) -> None:
        self.least, self.most, self.is_free = least, most, self.is_free and least != most


class Float(Symbol):
    """A scalar such as a learning rate. It is compared, subtracted, inverted and rounded."""

    __slots__ = ()

    def __neg__(self) -> Any:
        return step(Code.XOR, lambda x, _: -x, self, -0.0)

    def __rsub__(self, other: Any) -> Any:
        return step(Code.FLOAT_SUBTRACT, operator.sub, float(other), self)

    def __rtruediv__(self, other: Any) -> Any:
        return step(Code.FLOAT_DIVIDE, operator.truediv, float(other), self)

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return self._against(Code.FLOAT_EQUAL, operator.eq, other)

    def __lt__(self, other: Any) -> bool:
        return self._against(Code.FLOAT_LESS, operator.lt, other)

    def __gt__(self, other: Any) -> bool:
        return self._against(Code.FLOAT_GREATER, operator.gt, other)

    def __le__(self, other: Any) -> bool:
        return self < other or self == other

    def __ge__(self, other: Any) -> bool:
        return self > other or self == other

    def _against(self, code: int, compare: Callable[[Any, Any], bool], other: Any) -> bool:
        if other is self and live(self) is self:  # a test for NaN
            return self.tape.guard(code, self, self, compare(self.value, self.value))
        other = fixed(other)
        if live(self) is not self or (isinstance(other, int) and abs(other) > 2**53):
            return compare(self.fixed(), other)
        return self.tape.guard(code, self, float(other), compare(self.value, other))


def _fixing(name: str) -> Any:
    def method(self: Symbol, *others: Any) -> Any:
        return getattr(self.fixed(), name)(*map(fixed, others))

    return method


_SYMBOLS = (Integer, Float)
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "divmod")
_CONVERSIONS = ("hash", "int", "float", "repr", "str", "format", "abs", "round", "ceil", "floor")
for _kind in _SYMBOLS:
    for _name in (*_OPERATORS, *(f"r{each}" for each in _OPERATORS), *_CONVERSIONS):
        if vars(_kind).get(f"__{_name}__") is None:
            setattr(_kind, f"__{_name}__", _fixing(f"__{_name}__"))
