"""Run code on meta tensors, and stop it where one token could affect another.

The batch and the length are large primes, so a dim counts tokens exactly if one of them divides it.
An op that sums over tokens, or picks some, loses a prime. One that pairs tokens has it twice. The
few that mix tokens and keep the shape name the dim that they work along.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opreg.core.torch_private import TorchDispatchMode, named_arguments
from opreg.models.stock import Unknown

BATCH, LENGTH = 10_007, 10_000_019
_PRIMES = BATCH, LENGTH


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# For these, the shapes say all. So they do for the ops that PyTorch tags as pointwise.
_BY_SHAPE = _names("""
    _to_copy copy clone detach alias lift_fresh expand permute transpose t unsqueeze stack repeat
    mm addmm bmm baddbmm embedding native_layer_norm _fused_rms_norm fill zero masked_fill where
    empty zeros ones full empty_like zeros_like ones_like full_like new_empty new_zeros new_ones
    new_full view_as_real view_as_complex polar complex floor_divide rsub gelu silu softplus
    log_sigmoid_forward native_dropout bernoulli uniform normal rand_like randn_like""")
_RESHAPES = _names("view _unsafe_view")
_ALONG_DIMS = _names("""
    slice select split split_with_sizes unbind cat squeeze sum mean var var_mean std amax amin max
    min argmax any all logsumexp linalg_vector_norm _softmax _log_softmax cumsum topk sort flip roll
    gather scatter scatter_add index_select glu""")
_KEEP_VALUES = _names("_to_copy clone detach alias expand unsqueeze view slice select")

_results: dict[Any, Any] = {}  # PyTorch works most shapes out in Python, slowly


class Size:
    """A size that grows with the tokens. Code may make shapes of it, and learn nothing from it."""

    def __init__(self, value: int) -> None:
        self.value = value

    def __index__(self) -> int:
        return self.value

    def __mul__(self, other: Any) -> Size:
        return Size(self.value * other.__index__()) if type(other) in (int, Size) else self.refuse()

    def __floordiv__(self, other: Any) -> Size:
        divides = type(other) is int and self.value % other == 0
        return Size(self.value // other) if divides else self.refuse()

    def __eq__(self, other: object) -> bool:
        return (isinstance(other, Size) and other.value == self.value) or self.refuse()

    def __gt__(self, other: Any) -> bool:
        return (type(other) is int and other <= 0) or self.refuse()

    def __le__(self, other: Any) -> bool:
        return not self > other

    def refuse(self, *_: Any) -> NoReturn:
        raise Unknown("depends on the length or the size of the batch")

    __rmul__ = __mul__
    __lt__ = __ge__ = __int__ = __float__ = __add__ = __radd__ = __sub__ = __rsub__ = refuse
    __truediv__ = __rtruediv__ = __rfloordiv__ = __mod__ = __pow__ = refuse


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def counts_tokens(size: Any) -> bool:
    return type(size) is int and size != 0 and not (size % BATCH and size % LENGTH)


def _plain(value: Any) -> Any:
    if isinstance(value, slice):
        return slice(*map(_plain, (value.start, value.stop, value.step)))
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.value if isinstance(value, Size) else value


def _hidden(value: Any) -> Any:
    if isinstance(value, torch.Size) and any(map(counts_tokens, value)):
        return tuple(map(_hidden, value))
    return Size(value) if counts_tokens(value) else value


class Origins(TorchDispatchMode):
    """Knows the tensors that still hold the values of an argument, or of a count from zero."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._origins: dict[int, tuple[str, Tensor]] = {}

    def mark(self, tensor: Tensor, origin: str) -> Tensor:
        self._origins[id(tensor)] = origin, tensor
        return tensor

    def origin_of(self, value: Any) -> str | None:
        return self._origins.get(id(value), (None,))[0]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if any(not each.is_meta and each.dim() for each in tensors_in(args)):
            raise Unknown("uses a tensor that is not its own")
        result = self.run(op, args, kwargs)
        adds_zero = name == "add" and type(args[1]) is int and args[1] == 0
        if op is torch.ops.aten.arange.default:
            self.mark(result, "count")
        elif (name in _KEEP_VALUES or adds_zero) and (origin := self.origin_of(args[0])):
            self.mark(result, origin)
        elif name.endswith("_") and self.origin_of(args[0]):
            raise Unknown("writes to an argument")
        return result

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Layers are alike, so each kind of call is worked out and checked once."""
        key = type(self), op, _spec(args), _spec([*kwargs.items()])
        is_new = key not in _results
        if is_new or op.is_view or op.overloadpacket.__name__.endswith("_") or "out" in kwargs:
            result = op(*args, **kwargs)
            if is_new:
                self.check(op, args, kwargs, result)
                _results[key] = _fresh(result)
            return result
        return _fresh(_results[key])

    def check(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        pass


def _spec(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_spec, value)) if isinstance(value, tuple | list) else (type(value), value)


def _fresh(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return type(result)(map(_fresh, result))
    return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="meta")


class Rowwise(Origins):
    """Raises `Unknown` at an op that may mix tokens."""

    draws = False  # random numbers

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.draws |= torch.Tag.nondeterministic_seeded in op.tags
        return super().run(op, args, kwargs)

    def check(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = op.overloadpacket.__name__.removesuffix("_")
        read = () if name.startswith("new_") else (args, kwargs)
        given = {prime for each in tensors_in(read) for prime in _places(each)}
        made = [_places(each) for each in tensors_in(result)]
        if (given or any(made)) and not (
            all(given <= each.keys() for each in made) and _keeps_apart(op, name, args, kwargs)
        ):
            raise Unknown(f"may mix positions, in {name}")
        if name in _RESHAPES and made[0] != _places(args[0]):
            raise Unknown("may mix positions, in a reshape")


def _places(x: Tensor) -> dict[int, int]:
    """For the batch and the length, if it has them: the product of the sizes before."""
    sizes = [part for n in x.shape for part in (_PRIMES if n == BATCH * LENGTH else (n,))]
    counting = [size for size in sizes if counts_tokens(size)]
    if len({*counting}) < len(counting) or not {*counting} <= {*_PRIMES}:
        raise Unknown("may mix positions, as it pairs them or joins them with another dim")
    return {prime: prod(sizes[: sizes.index(prime)]) for prime in counting}


def _keeps_apart(op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in _BY_SHAPE or name in _RESHAPES or torch.Tag.pointwise in op.tags:
        return True
    if (first := next(tensors_in(args), None)) is None:
        return False
    named = named_arguments(op, args, kwargs)
    if name == "slice":  # which would have lost a prime if it had left a token out
        return True
    if name in _ALONG_DIMS:
        dims = named.get("dim", named.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims or range(first.dim())
    elif name == "index":
        dims = [dim for dim, index in enumerate(named["indices"]) if index is not None]
    elif name == "constant_pad_nd":
        dims = [-1 - place // 2 for place, width in enumerate(named["pad"]) if width]
    else:
        return False
    return not any(counts_tokens(first.shape[dim]) for dim in dims)


class HiddenSizes(TorchFunctionMode):
    """Gives code a `Size` where it asks a tensor how many tokens it has."""

    def __init__(self, origins: Origins) -> None:
        super().__init__()
        self.origins = origins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("__getitem__", "__setitem__") and self._selects(*args[:2]):
            # The same tokens are picked with padding and without, so anything may be done to them.
            return args[0].new_empty(1, *args[0].shape[2:])
        keywords = {name: _plain(each) for name, each in (kwargs or {}).items()}
        result = _hidden(func(*_plain(args), **keywords))
        return result.refuse() if func.__name__ == "__len__" and type(result) is Size else result

    def _selects(self, x: Tensor, index: Any) -> bool:
        """Whether the index is an argument that marks some tokens, as those of an image."""
        marks, *rest = index if isinstance(index, tuple) and index else (index,)
        return (
            self.origins.origin_of(marks) is not None
            and marks.dtype is torch.bool
            and marks.shape == x.shape[:2] == _PRIMES
            and all(isinstance(each, slice) and each == slice(None) for each in rest)
        )
