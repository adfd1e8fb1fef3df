"""Compile and launch through Triton's compiler interface, the private parts of which stay here.

`kernel[grid](...)` would specialise on every integer's value, so that new sizes compile new
kernels, and it spends about 15 µs a call working that out. Here a `Launch` fixes the signature.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from functools import partial
from inspect import ismodule
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from opreg.core.arguments import Grid, by_name, map_leaves, reader_of
from opreg.core.chain import link_kernel
from opreg.core.crashes import despite_crashes
from opreg.core.device import TRITON_LOCK, Launcher
from opreg.core.faults import can_fault
from opreg.core.kernel_names import kernel_name
from opreg.core.plan import Launch

TRITON_TYPES = {
    torch.bool: tl.uint8,
    torch.uint8: tl.uint8,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}

# Triton 3.2, on which the vendors' forks stand, leaves constexprs out of a kernel's signature and
# of its launches. Its cache knows a function among them by name, and not by source.
_IS_3_2 = triton.__version__.startswith("3.2.")


def split_constants(launch: Launch) -> tuple[dict[str, Any], dict[str, Any]]:
    """The launch's constexprs, with Triton's dtypes for PyTorch's, and its launch options."""
    # Triton drops `device_assert` unless `debug` is set, and then adds overflow checks of its own.
    # Triton 3.9 warns unless fusion is stated.
    defaults = {"sanitize_overflow": False, "enable_fp_fusion": True}
    options = defaults | {"debug": can_fault(launch)} | launch.constants
    variables = by_name(launch)
    names = [name for name in launch.kernel.arg_names if name not in variables]
    if "faults" in names:
        options.setdefault("faults", None)
    constexprs = {name: map_leaves(_as_constexpr, options.pop(name)) for name in names}
    return constexprs, options


def _as_constexpr(value: Any) -> Any:
    return TRITON_TYPES[value] if isinstance(value, torch.dtype) else value


def current_target() -> GPUTarget:
    return triton.runtime.driver.active.get_current_target()


def driver_properties(index: int) -> dict[str, Any]:
    return triton.runtime.driver.active.utils.get_device_properties(index)


def known_options() -> set[str]:
    """The launch options that the installed Triton takes for the current device."""
    return set(vars(make_backend(current_target()).parse_options({})))


def signature_of(
    launch: Launch, flagged: bool = False
) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The types of the launch's arguments by name, its constexprs, and its options.

    If `flagged`, the kernel reports to a flag, and makes no assertion: see `faults`.
    """
    constexprs, options = split_constants(launch)
    signature = {
        name: map_leaves(partial(_type_of, dtype, launch.wide), value)
        for name, (value, dtype) in by_name(launch).items()
    }
    if flagged:
        del constexprs["faults"]
        signature["faults"], options["debug"] = "*i32", False
    return signature, constexprs, options


def compile_launch(
    launch: Launch, target: GPUTarget, flagged: bool = False, source: Any = ASTSource
) -> Any:
    """Compile the launch's variant. No device is needed.

    Two options are not Triton's: `signals`, from `chained`, and `shared_bytes`, for `onchip`.
    """
    kernel, (signature, constexprs, options) = launch.kernel, signature_of(launch, flagged)
    if not _IS_3_2:
        signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
    prefix = (0,) if "signals" in options else ()
    multiples = [(*prefix, kernel.arg_names.index(name)) for name in launch.multiples]
    hints = None if _IS_3_2 else {path: [["tt.divisibility", 16]] for path in multiples}
    if "signals" in options:
        own = {"KERNEL": kernel, "SIGNALS": options.pop("signals")}
        paths: dict[Any, Any] = {(0, kernel.arg_names.index(n)): v for n, v in constexprs.items()}
        signature = {"arguments": tuple(signature.values())} | dict.fromkeys(own, "constexpr")
        kernel, constexprs = link_kernel, paths | own
    own_bytes = options.pop("shared_bytes", 0)
    with TRITON_LOCK:
        parts = (*constexprs.values(), kernel)
        # Worked out once, and not for each copy.
        keys = [source_key(each) for each in parts if isinstance(each, triton.JITFunction)]
        kernel = _named(kernel, kernel_name(launch))
        if _IS_3_2:
            kernel.hash = "".join(keys)
        compiled = triton.compile(source(kernel, signature, constexprs, hints), target, options)
    if own_bytes:
        compiled.metadata = compiled.metadata._replace(shared=compiled.metadata.shared + own_bytes)
        compiled.packed_metadata = make_backend(target).pack_metadata(compiled.metadata)
    return compiled


def _named(kernel: Any, name: str) -> Any:
    """Triton names the binary's entry by `repr`, and its files in the cache by `__name__`."""
    kernel = copy(kernel)
    kernel.__name__, kernel.repr = name, lambda _: name
    return kernel


def source_key(function: Any) -> str:
    """Triton's hash of a jit function, with those of its callees worked out first.

    It counts the constants of only those callees that already have theirs. So it would depend on
    what the process had compiled before, and miss the cache on disk.
    """
    if function.hash is None:
        names, scope = function.fn.__code__.co_names, function.fn.__globals__
        modules = [vars(scope[name]) for name in names if ismodule(scope.get(name))]
        for callee in [each.get(name) for each in (scope, *modules) for name in names]:
            if isinstance(callee, triton.JITFunction) and callee is not function:
                source_key(callee)
    return str(function.cache_key)


def _type_of(pointee: torch.dtype | None, wide: bool, value: Any) -> str:
    if pointee is None:
        return "fp32" if isinstance(value, float) else "i64" if wide else "i32"
    return "*" + TRITON_TYPES[pointee].name.replace("uint", "u").replace("int", "i")


class _Missing(Exception):
    pass


class _LookUp(ASTSource):  # type: ignore[misc]
    def make_ir(self, *_: Any) -> None:
        raise _Missing  # Triton asks for this only if its cache lacks the kernel


def is_cached(launch: Launch, target: GPUTarget) -> bool:
    try:
        compile_launch(launch, target, source=_LookUp)
    except _Missing:
        return False
    return True


def cache_has_any() -> bool:
    """Of opreg's kernels."""
    return any(Path(triton.knobs.cache.dir).glob("*/opreg_*.json"))


def hash_triton() -> None:
    """Every key of its cache begins with a hash of Triton's files, which takes half a second."""
    from triton.runtime.cache import triton_key

    with TRITON_LOCK:  # or a compile that comes meanwhile would start it again
        triton_key()


def cuda_target(major: int, minor: int) -> GPUTarget:
    """What `current_target` gives, without building Triton's C module for the driver."""
    return GPUTarget("cuda", 10 * major + minor, 32)


def _arguments_of(launch: Launch, as_pointer: Callable[[int], Any]) -> Any:
    """A function from a launch's words to what the compiled kernel's entry point takes."""
    read = reader_of(launch, lambda address, _: as_pointer(address), lambda number: number)
    constexprs = {} if _IS_3_2 else split_constants(launch)[0]

    def arguments(words: list[int], **given: Any) -> tuple[Any, ...]:
        named = constexprs | read(words) | given
        return tuple([named[name] for name in launch.kernel.arg_names if name in named])

    return arguments


def standard_launcher(
    launch: Launch, compiled: Any, stream_of: Callable[[int], int], index: int
) -> Launcher:
    """Launch through the compiled kernel's own entry point, on any GPU."""
    arguments_of = _arguments_of(launch, int)
    compiled[1, 1, 1]  # loads the binary, so that a kernel which does not fit fails now

    def run(grid: Grid, words: list[int]) -> None:
        arguments = arguments_of(words)
        if "signals" in launch.constants:
            arguments = (arguments, launch.kernel, launch.constants["signals"])
        compiled[grid](*arguments, stream=stream_of(index))

    return run


def load_through_driver(
    launch: Launch, flagged: bool, as_pointer: Callable[[int], Any]
) -> Callable[..., None]:
    """Compile and load for the current device, on any vendor's Triton.

    The result is a `Launcher` that also takes the flag, if any, as `faults=`.
    """
    # A fork may raise on an option that it does not know, and its releases know different ones.
    known = {*known_options(), *launch.kernel.arg_names}
    launch = launch._replace(constants={n: v for n, v in launch.constants.items() if n in known})
    compiled = despite_crashes(partial(compile_launch, launch, current_target(), flagged))
    compiled[1, 1, 1]  # builds the launcher and loads the binary, so that either fails now
    arguments_of = _arguments_of(launch, as_pointer)
    return lambda grid, words, **flag: compiled[grid](*arguments_of(words, **flag))


class Binary(NamedTuple):
    name: str
    cubin: bytes
    ptx: str
    threads: int
    shared_bytes: int
    scratch_bytes: int  # of device memory, for each program
    starts_early: bool


def plain_cuda_binary(compiled: Any) -> Binary | None:
    """`None` if its launch needs clusters, a profiler's memory or a cooperative grid."""
    metadata = compiled.metadata
    if "ptx" not in compiled.asm:  # under TRITON_STORE_BINARY_ONLY
        return None
    if metadata.num_ctas != 1 or metadata.profile_scratch_size or metadata.launch_cooperative_grid:
        return None
    return Binary(
        *(metadata.name, compiled.asm["cubin"], compiled.asm["ptx"]),
        *(metadata.num_warps * metadata.target.warp_size, metadata.shared),
        *(metadata.global_scratch_size, metadata.launch_pdl),
    )


def hasten_autotuners(threads: int, timer: Callable[..., Any]) -> None:
    """Have every `triton.autotune` compile its candidates side by side, and time them so."""
    from triton import testing

    prune = triton.runtime.Autotuner.prune_configs

    def prune_and_compile(tuner: Any, keywords: dict[str, Any]) -> list[Any]:
        candidates = prune(tuner, keywords)
        with (
            suppress(Exception),  # the tuner meets the error again, and knows what to do
            ThreadPoolExecutor(threads) as pool,
            triton.AsyncCompileMode(pool, ignore_errors=True),
        ):
            # Each process in another order, so that they find each other's kernels on the disk.
            for candidate in random.SystemRandom().sample(candidates, len(candidates)):
                given = keywords | candidate.all_kwargs()
                if candidate.pre_hook:  # it may set the tile of a descriptor
                    candidate.pre_hook(tuner.nargs | given)
                tuner.fn.run(*tuner.nargs.values(), **given | {"warmup": True})
        return candidates

    triton.runtime.Autotuner.prune_configs = prune_and_compile
    testing.do_bench = timer
