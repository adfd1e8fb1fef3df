"""Describe a launch as one would make it in Triton: `kernel[grid](*args, **kwargs)`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from inspect import signature
from typing import Any

from opreg.core.plan import INT32_LIMIT, Launch, TensorSpec

ALIGNMENT = 16
_signature = lru_cache(maxsize=1024)(signature)  # which takes as long as the rest of a plan


def launch(
    kernel: Any,
    grid: int | Sequence[int] | Callable[[dict[str, Any]], Sequence[int]],
    /,
    *args: Any,
    **kwargs: Any,
) -> Launch:
    """A `TensorSpec` stands for its tensor: an argument of the call, or the plan's result or one of
    its extras. Further keywords are launch options, such as `num_warps`.

    As Triton does, this compiles apart for an integer that is 1 or a multiple of 16, and for an
    aligned tensor, unless the kernel's `do_not_specialize` names it.
    """
    need_plain(kernel)
    options = {name: kwargs.pop(name) for name in [*kwargs] if name not in kernel.arg_names}
    try:
        bound = _signature(kernel.fn).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{kernel.fn.__name__}: {error}") from None
    bound.apply_defaults()
    tensors: dict[str, TensorSpec] = {}
    scalars, constants, multiples = {}, {}, []
    for parameter, (name, value) in zip(kernel.params, bound.arguments.items()):
        specialises = not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or isinstance(value, bool):
            constants[name] = value
        elif isinstance(value, TensorSpec):
            tensors[name] = value
            multiples += [name] * (specialises and not value.misalignment)
        elif isinstance(value, int) and specialises and value == 1:
            constants[name] = 1
        elif isinstance(value, int | float):
            scalars[name] = value
            multiples += [name] * (specialises and isinstance(value, int) and not value % ALIGNMENT)
        else:
            kind = type(value).__name__
            raise TypeError(f"{kernel.fn.__name__}: {name} is a {kind}, not a tensor or a number")
    grid = grid(bound.arguments) if callable(grid) else grid
    programs = grid if isinstance(grid, int) else tuple(grid)
    if isinstance(programs, tuple) and not 1 <= len(programs) <= 3:
        raise TypeError(f"{kernel.fn.__name__}: a grid has 1 to 3 dims, not {len(programs)}")
    reaches = [tensor.span for tensor in tensors.values()]
    reaches += [abs(value) for value in scalars.values() if isinstance(value, int)]
    wide = options.pop("wide", None)
    return Launch(
        kernel,
        programs,
        tuple(tensors.values()),  # type: ignore[arg-type]  # until `Plan.located`
        tuple([tensor.dtype for tensor in tensors.values()]),
        tuple(scalars.values()),
        constants | {name: value for name, value in options.items() if name != "buffer_bytes"},
        any([reach >= INT32_LIMIT for reach in reaches]) if wide is None else wide,
        options.get("buffer_bytes", 0),
        (*tensors, *scalars),
        tuple(multiples),
    )


def need_plain(kernel: Any) -> None:
    if hasattr(kernel, "params"):
        return
    decorator = {"Autotuner": "autotune", "Heuristics": "heuristics"}.get(type(kernel).__name__)
    if decorator is None:
        raise TypeError(f"a launch needs a @triton.jit function, not {kernel!r}")
    raise TypeError(
        f"opreg does not take kernels under @triton.{decorator}, which chooses their settings "
        "inside each call. Launch the plain kernel, `kernel.fn`, with settings from the planner: "
        "list their values in the op's `settings=`. `autotune=True` times those that a config "
        "file names as `candidates`."
    )
