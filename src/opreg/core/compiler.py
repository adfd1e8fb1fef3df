"""Compile and launch through Triton's compiler interface, the private parts of which stay here.

`kernel[grid](...)` would specialise on every integer's value, so that new sizes compile new
kernels, and it spends about 15 µs a call working that out. Here a `Launch` fixes the signature.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from inspect import ismodule
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from opreg.core.chain import link_kernel
from opreg.core.device import TRITON_LOCK, Launcher
from opreg.core.faults import can_fault
from opreg.core.kernel_names import kernel_name
from opreg.core.plan import Launch, Pointers, Scalars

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


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map_leaves(function, item) for item in value)
    return function(value)


def split_constants(launch: Launch) -> tuple[dict[str, Any], dict[str, Any]]:
    """The launch's constexprs, with Triton's dtypes for PyTorch's, and its launch options."""
    # Triton drops `device_assert` unless `debug` is set, and then adds overflow checks of its own.
    # Triton 3.9 warns unless fusion is stated.
    defaults = {"sanitize_overflow": False, "enable_fp_fusion": True}
    options = defaults | {"debug": can_fault(launch)} | launch.constants
    names = launch.kernel.arg_names[len(launch.pointers) + len(launch.scalars) :]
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
    integer = "i64" if launch.wide else "i32"
    pointers = map(_pointer_types, launch.pointers, launch.dtypes)
    types = [*pointers, *map_leaves(lambda _: integer, launch.scalars)]
    signature = dict(zip(launch.kernel.arg_names, types))
    if flagged:
        del constexprs["faults"]
        signature["faults"], options["debug"] = "*i32", False
    return signature, constexprs, options


def compile_launch(launch: Launch, target: GPUTarget, flagged: bool = False) -> Any:
    """Compile the launch's variant. No device is needed.

    Two options are not Triton's: `signals`, from `chained`, and `shared_bytes`, for `onchip`.
    """
    kernel, (signature, constexprs, options) = launch.kernel, signature_of(launch, flagged)
    if not _IS_3_2:
        signature = {name: signature.get(name, "constexpr") for name in kernel.arg_names}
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
        compiled = triton.compile(ASTSource(kernel, signature, constexprs), target, options)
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


def _pointer_types(positions: Any, dtype: torch.dtype) -> Any:
    name = TRITON_TYPES[dtype].name.replace("uint", "u").replace("int", "i")
    return map_leaves(lambda _: f"*{name}", positions)


def build_launcher(compiled: Any) -> None:
    """Put in Triton's cache the C module that loading the kernel builds. It starts no device."""
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def standard_launcher(
    launch: Launch, compiled: Any, stream_of: Callable[[int], int], index: int
) -> Launcher:
    """Launch through the compiled kernel's own entry point, on any GPU."""
    constexprs = tuple(split_constants(launch)[0].values())
    compiled[1, 1, 1]  # loads the binary, so that a kernel which does not fit fails now

    def run(programs: int, pointers: Pointers, scalars: Scalars, addresses: list[int]) -> None:
        arguments = (*map_leaves(addresses.__getitem__, pointers), *scalars, *constexprs)
        if "signals" in launch.constants:
            arguments = (arguments, launch.kernel, launch.constants["signals"])
        compiled[programs, 1, 1](*arguments, stream=stream_of(index))

    return run


def load_through_driver(launch: Launch, flagged: bool) -> Callable[[int, Any, Any], None]:
    """Compile and load for the current device, on any vendor's Triton.

    The result launches so many programs, given the pointers and scalars, and the flag if any.
    """
    # A fork may raise on an option that it does not know, and its releases know different ones.
    known = {*known_options(), *launch.kernel.arg_names}
    launch = launch._replace(constants={n: v for n, v in launch.constants.items() if n in known})
    compiled = compile_launch(launch, current_target(), flagged)
    compiled[1, 1, 1]  # builds the launcher and loads the binary, so that either fails now
    constexprs = () if _IS_3_2 else tuple(signature_of(launch, flagged)[1].values())
    return lambda programs, values, flag: compiled[programs, 1, 1](*values, *constexprs, *flag)


class LoadedKernel(NamedTuple):
    function: int
    threads: int
    shared_bytes: int
    ptx: str


def load_plain_cuda(compiled: Any) -> LoadedKernel | None:
    """Load the binary, unless its launch needs clusters, scratch memory or a cooperative grid."""
    metadata = compiled.metadata
    special = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid")
    if metadata.num_ctas != 1 or any(getattr(metadata, name) for name in special):
        return None
    compiled[1, 1, 1]
    threads = metadata.num_warps * metadata.target.warp_size
    return LoadedKernel(compiled.function, threads, metadata.shared, compiled.asm["ptx"])


def build_extension(source: str, name: str) -> Any:
    """Build a C module as Triton builds its launchers: with its compiler, and into its cache."""
    from triton.runtime.build import compile_module_from_src  # the vendors' forks lack it

    return compile_module_from_src(source, name)
