"""A call that can be run: a recorded one's layouts, with seeded values that are valid."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from inspect import signature
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import opreg
from opreg.blocks.references import FLOATS
from opreg.core.memory import is_out_of_memory
from opreg.core.names import match_name
from opreg.core.op import Op
from opreg.core.plan import Decline
from opreg.core.tensors import map_tensors, tensors_in, twin, with_copies
from opreg.core.torch_private import aten_overload, exists, schema_of
from opreg.formats.workload.calls import RecordedCall, RecordedTensor
from opreg.runtime import gate
from opreg.runtime.direct.dispatch import run
from opreg.runtime.profile import Profile
from opreg.runtime.router import is_inplace

# What a call from a file may raise, before anything has been launched for it.
UNUSABLE = (Decline, RuntimeError, TypeError, ValueError, LookupError, AttributeError)


# Arguments whose integers are only data. Any others need a rule.
DATA = ("input", "tensors", "source", "src", "values", "x", "table", "out")


class Runnable(NamedTuple):
    """Both functions take the arguments as the op's planner does."""

    name: str
    function: Callable[..., Any]  # leads to the op wherever a scope includes it
    args: Sequence[Any]
    kwargs: dict[str, Any]
    inplace: bool = False
    native: Callable[..., Any] | None = None  # if not `function`, with the op left out
    compared: Callable[[Any], Any] = lambda result: result  # the part that `native` returns too

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def fresh(self) -> Runnable:
        """With a copy of any argument that it overwrites."""
        args = with_copies(self.args) if self.inplace else self.args
        written = {"out": map_tensors(twin, self.kwargs["out"])} if "out" in self.kwargs else {}
        return self._replace(args=args, kwargs=self.kwargs | written)


def op_of(call: RecordedCall, ops: Mapping[str, Op]) -> Op:
    """Raises `Decline` unless the call is one of that op's, so a file can reach nothing else."""
    try:
        op = ops.get(call.op) or _by_any_name(call.op, ops)
    except ValueError as error:
        raise Decline(str(error).partition(" Valid names")[0]) from None
    if call.overload and not (call.overload in op.overloads and exists(call.overload)):
        raise Decline(f"{op.name} does not patch aten::{call.overload} here")
    if not call.overload and op.overloads and op.function is None:
        raise Decline(f"the call needs an overload, one of {', '.join(op.overloads)}")
    return op


def _by_any_name(typed: str, ops: Mapping[str, Op]) -> Op:
    named = {alias: op for op in ops.values() for alias in op.aliases} | dict(ops)
    return named[match_name(typed, named, "op")]


def rebuild(call: RecordedCall, op: Op, device: torch.device) -> Runnable:
    """It reseeds PyTorch's generators. Run the result within `settings_of(call)`."""
    torch.manual_seed(0)
    args, kwargs = call.arguments(partial(_random, device))
    _make_valid(op, args, kwargs)
    function = _aten(call.overload, args) if call.overload else _direct(op, bool(kwargs))
    return Runnable(layouts_of(call), function, args, kwargs, is_inplace(call.overload))


def layouts_of(call: RecordedCall) -> str:
    tensors = call.tensors
    shown = [f"{each.dtype}[{'×'.join(map(str, each.shape))}]" for each in tensors[:3]]
    return ", ".join(shown).replace("torch.", "") + f" and {len(tensors) - 3} more" * (
        len(tensors) > 3
    )


@contextmanager
def settings_of(call: RecordedCall) -> Iterator[None]:
    """PyTorch's global settings as they were for the call."""
    dtype, deterministic = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    torch.set_default_dtype(call.default_dtype)
    if switches := call.deterministic != deterministic:  # the first switch imports Inductor
        torch.use_deterministic_algorithms(call.deterministic, warn_only=True)
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
        if switches:
            torch.use_deterministic_algorithms(deterministic)


def scope_of(
    profile: Profile, op: str | None, force: bool = False, configs: Path | None = None
) -> opreg.use:
    """With one op patched or none, and nothing from the environment that would change a time."""
    plain: Any = {"exclude": (), "autotune": False, "verify": False}
    return opreg.use(
        backend=profile.backend.name,
        simulate=profile.simulate,
        include=[op] if op else [],
        force=force,
        configs=configs,
        **plain,
    )


def cause(error: Exception) -> str:
    if is_out_of_memory(error):
        return "there is not enough memory"
    return (str(error) or type(error).__name__).splitlines()[0][:200]


def _make_valid(op: Op, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Overwrite those of a call's random values that the op would reject."""
    if op.valid is None:
        return
    bound = signature(op.plan).bind(None, *args, **kwargs)
    bound.apply_defaults()
    named, rules = bound.arguments, op.valid
    for name in named.keys() - rules.keys() - set(DATA):
        if not all(tensor.is_floating_point() for tensor in tensors_in(named[name])):
            raise Decline(f"valid values for {op.name}'s {name} are not known")
    for name, rule in rules.items():
        if any(tensor.numel() for tensor in tensors_in(named[name])):
            rule(named[name], SimpleNamespace(**named))


def _random(device: torch.device, tensor: RecordedTensor) -> Tensor:
    spec, dtype = tensor.spec(device), tensor.dtype
    offset, odd_bytes = divmod(spec.misalignment, dtype.itemsize)
    if odd_bytes:
        raise Decline("a tensor's address is not a multiple of its element size")
    size = (offset + spec.span,)
    if dtype in FLOATS or dtype.is_complex:
        memory = torch.randn(size, dtype=dtype, device=spec.device)
    else:  # none is zero, so that any can divide
        low, high = (0, 2) if dtype == torch.bool else (1, 8)
        memory = torch.randint(low, high, size, dtype=torch.int8, device=spec.device).to(dtype)
    return memory.as_strided(spec.shape, spec.strides, offset)


def _aten(overload: str, args: Sequence[Any]) -> Callable[..., Any]:
    """Planners know every output as `out`, and take numbers for tensors."""
    function, parameters = aten_overload(overload), schema_of(overload).arguments
    output = next((each.name for each in parameters if each.is_out), "out")
    numbers = [
        position
        for position, (parameter, value) in enumerate(zip(parameters, args))
        if isinstance(value, int | float) and "Tensor" in str(parameter.type)
    ]
    wrap = gate.as_number if numbers and not gate.why_missing() else lambda number: number

    def call(*args: Any, **kwargs: Any) -> Any:
        values = list(args)
        for position in numbers:
            values[position] = wrap(values[position])
        if "out" in kwargs:
            kwargs[output] = kwargs.pop("out")
        result = function(*values, **kwargs)
        return values[0] if result is None else result  # a list that was updated

    return call


def _direct(op: Op, has_keywords: bool) -> Callable[..., Any]:
    function, reference = op.function, op.reference
    if function is None:
        raise Decline(f"{op.name} has no function")
    if has_keywords and reference is not None:  # the op's schema lacks them
        return lambda *args, **kwargs: run(op.name, reference, args[0], *args, **kwargs)
    return function
