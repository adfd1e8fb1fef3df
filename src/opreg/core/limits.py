"""What a back end says of its chip. `docs/adding-a-vendor.md` describes each field."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from typing import Any

import torch

UNMANAGED = 2**62  # the `buffer_bytes` of a chip with caches
LEAST_BUFFER_BYTES = 16 * 1024
# A transfer moves whole 32-byte blocks, so each element with a stride of its own takes one.
STRIDED_ELEMENT_BYTES = 32

# Every kernel computes in these.
_NEEDED = frozenset({torch.float32, torch.int32})
# The shared planners choose these as for a GPU.
_GPU_OPTIONS = ("num_warps", "num_stages")


@dataclass(frozen=True)
class Limits:
    cores: int
    buffer_bytes: int = UNMANAGED  # of a core's own memory, where software manages it
    max_programs: int = 2**31 - 1
    lacks: Set[torch.dtype] = frozenset()
    launch_options: Mapping[str, Any] | tuple[tuple[str, Any], ...] = ()
    asserts: bool = True  # whether `tl.device_assert` ends in an error
    contiguous_results: bool = False  # whatever the inputs' layout, as the native kernels' are
    unsure_layout: Set[str] = frozenset()  # the ops for which that may not hold
    matrix_cores: int = 0  # where matmuls run on cores of their own; by default, `cores`

    def __post_init__(self) -> None:
        counts = {"cores": 1, "matrix_cores": 0, "max_programs": 1}
        for name, least in (counts | {"buffer_bytes": LEAST_BUFFER_BYTES}).items():
            if type(value := getattr(self, name)) is not int:
                raise TypeError(f"Limits.{name} must be an int, not {value!r}")
            if value < least:
                raise ValueError(f"Limits.{name} must be at least {least:,}, not {value:,}")
        for name in ("asserts", "contiguous_results"):
            if type(value := getattr(self, name)) is not bool:
                raise TypeError(f"Limits.{name} must be True or False, not {value!r}")
        settled = {
            "cores": min(self.cores, self.max_programs),  # any others would get no program
            "matrix_cores": min(self.matrix_cores or self.cores, self.max_programs),
            "lacks": _set_of(torch.dtype, "lacks", self.lacks),
            "unsure_layout": _set_of(str, "unsure_layout", self.unsure_layout),
            "launch_options": _pairs(self.launch_options),
        }
        vars(self).update(settled)
        if not _NEEDED.isdisjoint(self.lacks):
            raise ValueError("Limits.lacks cannot hold float32 or int32, which every kernel needs")

    @property
    def has_few_cores(self) -> bool:
        """Large ones that manage their own buffer, as an NPU's do and a GPU's do not."""
        return self.buffer_bytes < UNMANAGED

    def lanes_within(self, lanes: int, each: int) -> int:
        """`lanes`, or the power of two that fits the buffer if each takes so many bytes."""
        return min(lanes, 1 << max(1, self.buffer_bytes // each).bit_length() - 1)

    def with_options(self, constants: dict[str, Any]) -> dict[str, Any]:
        """A launch's constants, and the chip's options where a vendor's planner has set none."""
        options = dict(self.launch_options)
        return options | constants | {n: options[n] for n in _GPU_OPTIONS if n in options}


def _set_of(kind: type, name: str, given: Any) -> frozenset[Any]:
    is_collection = isinstance(given, Collection) and not isinstance(given, str)
    if not (is_collection and all(isinstance(each, kind) for each in given)):
        raise TypeError(f"Limits.{name} must be a set of {kind.__name__}, not {given!r}")
    return frozenset(given)


def _pairs(given: Any) -> tuple[tuple[str, Any], ...]:
    pairs = tuple(given.items()) if isinstance(given, Mapping) else given
    if not isinstance(pairs, tuple | list) or not all(
        isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)
        for pair in pairs
    ):
        raise TypeError(f"Limits.launch_options must map names to values, not {given!r}")
    return tuple((name, value) for name, value in pairs)
