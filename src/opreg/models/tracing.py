"""What a function computes, found by running it on symbols.

A symbol has a dtype, and no values, sizes or device. So a branch on any of those raises, wherever
its threshold lies, and no operator runs. A child module is a symbol too, and its call is one step.
"""

from __future__ import annotations

import hashlib
import inspect
import weakref
from collections.abc import Callable, Iterator
from functools import partialmethod, reduce
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from opreg.models.stock import Unknown, need_contained, need_traceable

Path = tuple[str, ...]  # of attributes, from a module
Reads = dict[Path, Any]  # with what `describe` gave

MISSING, PART, OPAQUE = "<missing>", "<tensor, module or config>", "<object>"
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_CASTS = {"float", "to", "type", "type_as"}
# Steps that change nothing, so that it does not matter if their result is dropped.
_QUERIES = {"input", "shape", "device", "getitem", "size", "floordiv"}
_SYNONYMS = {"view": "reshape", "truediv": "div", "concat": "cat", "concatenate": "cat"}
# The names of the arguments after the first, where code gives them either way.
_KEYWORDS = {
    "mean": ("dim", "keepdim"),
    "sum": ("dim", "keepdim"),
    "cat": ("dim",),
    "stack": ("dim",),
    "repeat_interleave": ("repeats", "dim"),
    "softmax": ("dim",),
    "chunk": ("chunks", "dim"),
    "topk": ("k", "dim"),
}


class Symbol:
    """Stands for a tensor, or for whatever else a traced function gets or makes."""

    def __init__(self, tape: Tape, term: str, dtype: torch.dtype) -> None:
        self._tape, self._term, self.dtype = tape, term, dtype
        tape.symbols.append(weakref.ref(self))

    def __repr__(self) -> str:
        return self._term

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        # Those two are fields of what `max` and `topk` give, and methods only of a sparse tensor.
        if inspect.isroutine(getattr(Tensor, name, None)) and name not in ("values", "indices"):
            return lambda *args, **kwargs: self._tape.step(name, self, *args, **kwargs)
        # Any other may be compared with `None`, which leaves no step. So reading it is one.
        return self._tape.step(name if name in _QUERIES else f".{name}", self)

    def __iter__(self) -> Iterator[Symbol]:
        """All that the known layers unpack are pairs."""
        return iter((self._step("getitem", 0), self._step("getitem", 1)))

    def _step(self, name: str, /, *args: Any, **kwargs: Any) -> Symbol:
        return self._tape.step(name, self, *args, **kwargs)

    def _reflected(self, name: str, other: Any) -> Symbol:
        return self._tape.step(name, other, self)

    def __bool__(self) -> bool:
        return self._tape.answers.pop() if self._tape.answers else self._branch()

    def _branch(self, *_: Any) -> NoReturn:
        self._tape.has_branched = True  # in case the code catches this
        raise Unknown("what it does depends on the sizes, values or device of its input")

    __int__ = __float__ = __contains__ = _branch

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Makes PyTorch take a symbol for a tensor. The tape gets the call first."""
        return NotImplemented


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    setattr(Symbol, f"__{_name}__", partialmethod(Symbol._step, _name))
    setattr(Symbol, f"__i{_name}__", partialmethod(Symbol._step, f"{_name}_"))
    setattr(Symbol, f"__r{_name}__", partialmethod(Symbol._reflected, _name))
for _name in ("call", "getitem", "setitem", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Symbol, f"__{_name}__", partialmethod(Symbol._step, _name))


class Tape(TorchFunctionMode):
    """Names each result by a digest of how it was made, alike for the usual spellings of a step."""

    def __init__(self, dtype: torch.dtype, skips_casts: bool) -> None:
        super().__init__()
        self.dtype, self.skips_casts = dtype, skips_casts
        self.steps: set[str] = set()
        self.symbols: list[weakref.ref[Symbol]] = []
        self.has_branched = False
        self.answers: list[bool] = []  # for branches that are to be taken on trust

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("_set_grad_enabled", "device"):
            return func(*args, **kwargs or {})
        return self.step(func.__name__, *args, **kwargs or {})

    def input(self, name: str, rank: int | None = None) -> Any:
        made: Any = self.step("input", name)
        if rank is not None:
            made.shape = tuple(self.step("size", made, dim) for dim in range(rank))
        return made

    def step(self, name: str, /, *args: Any, **kwargs: Any) -> Symbol:
        if name == "contiguous" and not kwargs:
            return args[0]
        if name in _CASTS and self.skips_casts and (dtype := self._cast(name, args, kwargs)):
            return Symbol(self, repr(args[0]), dtype)
        dtypes = [each.dtype for each in args if isinstance(each, Symbol)] or [self.dtype]
        name, spelled, kwargs = _canonical(name, args, kwargs)
        facts: list[Any] = [name, spelled, sorted(kwargs.items(), key=lambda item: item[0])]
        if name not in _QUERIES:
            # A matmul's precision can decide which expert a token goes to.
            facts += [torch.is_grad_enabled(), dtypes if name == "linear" else None]
        term = hashlib.blake2b(_spelled(facts).encode(), digest_size=12).hexdigest()
        if name not in _QUERIES:
            self.steps.add(term)
        return Symbol(self, term, reduce(_wider, dtypes))

    def _cast(self, name: str, args: Any, kwargs: dict[str, Any]) -> torch.dtype | None:
        """The new dtype, if this only widens to fp32, narrows again, or follows another tensor."""
        dtype = torch.float32 if name == "float" else args[0].dtype
        for each in (*args[1:], *kwargs.values()):
            if not isinstance(each, Symbol):
                dtype = each
            elif name == "type_as":
                dtype = each.dtype
        return dtype if dtype in (torch.float32, self.dtype) else None


def _wider(one: torch.dtype, other: torch.dtype) -> torch.dtype:
    return one if one is other else torch.float32


def _canonical(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[str, Any, dict[str, Any]]:
    name = _SYNONYMS.get(name, name)
    if name == "square" or (name == "mul" and args[0] is args[1]):
        name, args = "pow", (args[0], 2)
    elif name == "pow" and repr(args[1:]) == "(-0.5,)":
        name, args = "rsqrt", args[:1]
    elif name in ("add", "mul") and not kwargs:
        args = sorted(args, key=_spelled)
    elif name == "reshape" and len(args) == 2 and isinstance(args[1], tuple | list):
        args = args[0], *args[1]
    elif name in _KEYWORDS and len(args) <= len(_KEYWORDS[name]) + 1:
        args, kwargs = args[:1], dict(zip(_KEYWORDS[name], args[1:])) | kwargs
    if name == "softmax":
        kwargs.pop("_stacklevel", None)
        if kwargs.get("dtype") in (None, torch.float32):
            kwargs.pop("dtype", None)
    return name, args, kwargs


def _spelled(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({','.join(map(_spelled, value))})"
    if isinstance(value, dict):
        return _spelled([(key, value[key]) for key in sorted(value)])
    if isinstance(value, slice) and type(value.start) is int and value.start == 0:
        value = slice(None, value.stop, value.step)
    if type(value) is int:
        return repr(float(value))
    if isinstance(value, (*_PLAIN, Symbol, slice, type(...))):
        return repr(value)
    return "self" if isinstance(value, View) else f"<{id(value)}>"


def describe(module: Any, path: Path) -> Any:
    """All that a trace can learn of an attribute."""
    value = module
    for name in path:
        value = getattr(value, name, MISSING)
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, MethodType):
        return value.__func__
    if isinstance(value, Tensor | nn.Module) or _is_config(value):
        return PART
    is_plain = isinstance(value, tuple) and all(isinstance(each, _PLAIN) for each in value)
    return value if is_plain else OPAQUE


def _is_config(value: Any) -> bool:
    return type(value).__name__.endswith(("Config", "Args"))


class View:
    """A module as a trace or a probe sees it: `given` comes first, and nothing can be changed."""

    def __init__(
        self, module: Any, given: dict[str, Any], tape: Tape | None, reads: Reads, path: Path = ()
    ) -> None:
        vars(self)["_viewed"] = module, given, tape, reads, path

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Unknown(f"it sets its {name}")

    def __getattr__(self, name: str) -> Any:
        module, given, tape, reads, path = self._viewed
        path = *path, name
        if (dotted := ".".join(path)) in given:
            return given[dotted]
        kind = reads[path] = describe(module, path)
        value = reduce(getattr, path, module)
        if isinstance(value, MethodType) and value.__self__ is module:
            if tape is not None:
                (need_contained if tape.answers else need_traceable)(value)
            return MethodType(value.__func__, self)
        if tape is None or isinstance(value, MethodType):
            return value
        if kind is OPAQUE:
            raise Unknown(f"it uses its {name}, which opreg cannot follow")
        if kind is not PART:
            return value
        return View(module, given, tape, reads, path) if _is_config(value) else tape.input(dotted)


Call = tuple[tuple[Any, ...], dict[str, Any]]
# Each dtype, `training` and the gradient's mode, so that any two of them meet in every way.
MODES = [
    (torch.float32, True, True),
    (torch.float32, False, False),
    (torch.bfloat16, True, True),
    (torch.bfloat16, False, False),
    (torch.float16, True, False),
    (torch.float16, False, True),
]


def trace(tape: Tape, function: Callable[..., Any], calls: Callable[[], list[Call]]) -> list[Any]:
    """The result and the steps of each call."""

    def run(args: Any, kwargs: Any) -> Any:
        tape.steps = set()
        return _spelled(function(*args, **kwargs)), tape.steps

    try:
        with tape:
            found = [run(*call) for call in calls()]
    except Unknown:
        raise
    except Exception as error:
        raise Unknown("opreg cannot follow its code") from error
    if tape.has_branched or any(symbol() is not None for symbol in tape.symbols):
        raise Unknown("it keeps or inspects the tensors that it computes")
    return found
