"""Run kernels on CPU memory under Triton's interpreter, the private parts of which stay here.

`TRITON_INTERPRET=1` would turn every kernel in the process into an interpreted one. This patches
the language for one launch at a time, and mends what the interpreter gets wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import product
from time import monotonic_ns
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language import core
from triton.language.extra import cuda, libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from opreg.core.arguments import Grid, reader_of
from opreg.core.compiler import TRITON_TYPES, split_constants
from opreg.core.device import TRITON_LOCK, Device, Launcher, Limits
from opreg.core.graphs import Capturer, SimulatedCapturer
from opreg.core.interpreter_memos import memos
from opreg.core.plan import Decline, Launch, Plan

MAX_ELEMENTS = 2**26  # about a minute of interpreting
SIMULATED_MEMORY = 2**33  # bytes

_builder = interpreter.interpreter_builder
_stock_cast, _stock_binary, _stock_dot = _builder.cast_impl, _builder.binary_op, _builder.create_dot
_rewritten: dict[Any, Any] = {}

# The interpreter has no libdevice. These are NumPy's functions under its names.
_LIBDEVICE = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "log10", "fmod")},
    **{name: getattr(np, name) for name in ("tan", "sinh", "cosh", "tanh", "hypot", "copysign")},
    **{f"a{it}": getattr(np, f"arc{it}") for it in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "pow": np.power,
    "erfinv": lambda x: torch.tensor(x, device="cpu").erfinv().numpy(),  # which NumPy lacks
}


class SimulatedDevice(Device):
    """The CPU, standing in for a card."""

    def __init__(self, name: str, limits: Limits) -> None:
        if not hasattr(interpreter, "_LangPatchScope"):
            raise RuntimeError(
                "simulate=True needs the interpreter of upstream Triton 3.6 or later. "
                "Use another environment for it, since upstream Triton overwrites a vendor's."
            )
        super().__init__(torch.device("cpu"), name, limits)

    def load(self, launch: Launch) -> Launcher:
        return _launcher(launch)

    def guard(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def is_current(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def capturer(self) -> Capturer:
        return SimulatedCapturer()

    def stream(self) -> Hashable:
        return None

    def total_memory(self) -> int:
        return SIMULATED_MEMORY

    def fetch(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        return tensor.clone().cpu

    def admit(self, plan: Plan) -> None:
        super().admit(plan)
        if plan.result.numel > MAX_ELEMENTS:
            raise Decline(f"the interpreter takes results of up to {MAX_ELEMENTS:,} elements")


def _launcher(launch: Launch) -> Launcher:
    real: tuple[Any, Any] = tl.float32, np.float32
    integer: tuple[Any, Any] = (tl.int64, np.int64) if launch.wide else (tl.int32, np.int32)
    constexprs, _ = split_constants(launch)
    read = reader_of(
        launch,
        lambda address, dtype: _scalar(tl.pointer_type(TRITON_TYPES[dtype]), np.uint64, address),
        lambda n: _scalar(*(real if isinstance(n, float) else integer), n),
    )

    def interpret(grid: Grid, words: list[int]) -> None:
        arguments = read(words)
        with TRITON_LOCK, _interpreted_language(), np.errstate(all="ignore"):
            _builder.set_grid_dim(*grid)
            for z, y, x in product(*map(range, reversed(grid))):
                _builder.set_grid_idx(x, y, z)
                _call(launch.kernel, **arguments, **constexprs)

    return interpret


def _scalar(dtype: Any, storage: Any, value: float) -> Any:
    return tl.tensor(interpreter.TensorHandle(np.array([value], storage), dtype), dtype)


@contextmanager
def _interpreted_language() -> Iterator[None]:
    patches = interpreter._LangPatchScope()
    try:
        for replacement in _replacements():
            patches.set_attr(*replacement)
        yield
    finally:
        patches.restore()


@cache
def _replacements() -> list[tuple[Any, str, Any]]:
    """Triton's own, which take it milliseconds to find, and then ours."""
    # Triton patches the language modules that the function's file imports: `tl` and `core`.
    patches = interpreter._patch_lang(_launcher)
    stock = {(id(o), name): (o, name, vars(o)[name]) for o, name, _ in patches._changes}
    patches.restore()
    return [
        *stock.values(),
        *memos(),
        # As in compiled kernels. The checks never fire here, and take most of the time.
        (_builder, "options", replace(_builder.options, sanitize_overflow=False)),
        (JITFunction, "__call__", _call),
        (_builder, "cast_impl", _cast),
        (_builder, "binary_op", _binary),
        (_builder, "create_dot", _dot),
        (tl, "device_assert", _device_assert),
        (cuda, "globaltimer", lambda: _scalar(tl.int64, np.int64, monotonic_ns())),
        # Triton replaces `tl.range` by name, which misses `forks.flat_range`.
        (core.range, "__iter__", lambda self: iter(range(self.start, self.end, self.step))),
        # Triton 3.6 converts loop bounds in a way that NumPy 2.4 refuses.
        (core.tensor, "__index__", lambda self: self.handle.data.item()),
        *[(libdevice, name, partial(_through_numpy, each)) for name, each in _LIBDEVICE.items()],
    ]


def _call(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kernel.fn not in _rewritten:
        _rewritten[kernel.fn] = interpreter.InterpretedFunction(kernel.fn).rewrite()
    return _rewritten[kernel.fn](*args, **kwargs)


def _through_numpy(function: Any, *operands: Any) -> Any:
    values = function(*[operand.handle.data for operand in operands])
    return tl.tensor(interpreter.TensorHandle(values, operands[0].dtype), operands[0].type)


def _device_assert(condition: Any, message: str = "") -> None:
    """The stock one does nothing. Declining lets the native kernel raise its own error."""
    if not condition.handle.data.all():
        raise Decline(message)


def _binary(*operands: Any) -> Any:
    """The stock comparison keeps its operands' type, so a broadcast turns a mask into integers."""
    result = _stock_binary(*operands)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _dot(a: Any, b: Any, total: Any, precision: Any, imprecise_terms: int) -> Any:
    """The stock one multiplies bf16's bits as integers, ignores TF32, and sums in an order that
    depends on the tile's shape. This rounds the total after every 16 products, as tensor cores do.
    """
    if a.dtype.scalar not in (tl.bfloat16, tl.float16, tl.float32):
        return _stock_dot(a, b, total, precision, imprecise_terms)
    factors = [_cast(each, tl.float32).data for each in (a, b)]
    if precision.name == "TF32":
        factors = [(each.view(np.uint32) & 0xFFFFE000).view(np.float32) for each in factors]
    # Not `matmul`: the threads of BLAS spin for longer than a tile takes.
    wide = [each.astype(np.float64, order="C") for each in factors]
    values = total.data
    for start in range(0, wide[0].shape[-1], 16):
        step = wide[0][..., start : start + 16], wide[1][..., start : start + 16, :]
        values = (np.einsum("...ik,...kj->...ij", *step) + values).astype(values.dtype)
    return interpreter.TensorHandle(values, total.dtype.scalar)


def _cast(source: Any, to: Any) -> Any:
    """The stock cast truncates to bf16, and mistakes its bits for an integer."""
    if source.dtype.scalar == tl.bfloat16:
        widened = (source.data.astype(np.uint32) << 16).view(np.float32)
        source = interpreter.TensorHandle(widened, tl.float32)
    if to.scalar != tl.bfloat16:
        return _stock_cast(source, to)
    value = source.data.astype(np.float32)
    bits = value.view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    rounded = np.where(np.isnan(value), 0x7FC0, nearest_even)
    return interpreter.TensorHandle(rounded.astype(np.uint16), tl.bfloat16)
