"""How a planner hands matrices to the kernels, and launches those. See `tiles.py` for the terms."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from opreg.blocks.row_tiles import KERNEL_FLOATS
from opreg.core.flags import flags
from opreg.core.geometry import VECTOR_BYTES, is_aligned
from opreg.core.launching import launch
from opreg.core.limits import STRIDED_ELEMENT_BYTES
from opreg.core.op import FLAG, WARPS, Target, powers_of_two
from opreg.core.plan import INT32_LIMIT, Config, Decline, Launch, TensorSpec
from opreg.operators.matmul.tiles import DESCRIBED, RAGGED

LEAST_SIDE = 16  # of a tile
LANE_BYTES = 12  # of a core's buffer, for each element of the result's tile

SETTINGS = {
    "ROWS": powers_of_two(16, 256),
    "COLUMNS": powers_of_two(8, 256),
    "DEPTH": powers_of_two(16, 2048),
    "PARTS": (1, 2, 4),
    "STACK": powers_of_two(1, 32),
    "per_core": range(9),
    "descriptors": ("none", "inputs", "all"),
    "flatten": FLAG,
    "num_warps": WARPS,
    "num_stages": range(1, 13),
}


class Matrices(NamedTuple):
    """A tensor seen as `[batches, height, width]`."""

    tensor: TensorSpec
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: TensorSpec) -> Matrices:
        lacking = 3 - len(tensor.shape)
        return cls(tensor, (1,) * lacking + tensor.shape, (0,) * lacking + tensor.strides)

    @property
    def transposed(self) -> Matrices:
        (batches, height, width), (stride, pitch, step) = self.shape, self.strides
        return Matrices(self.tensor, (batches, width, height), (stride, step, pitch))

    def stored(self, may_flip: bool = True) -> Stored:
        (batches, height, width), (stride, pitch, step) = self.shape, self.strides
        flipped = may_flip and (step != 1 or width == 1) and pitch == 1 and height > 1
        if flipped:
            height, width, pitch, step = width, height, step, pitch
        # The strides of a dim of one element may be anything.
        pitch = width if height == 1 else pitch
        stride = pitch if batches == 1 else stride
        run = VECTOR_BYTES // self.tensor.dtype.itemsize
        if pitch == 0 or not is_aligned(self.tensor, run, width, pitch, stride):
            run = 1
        return Stored(self.tensor, stride, pitch, step, run * (step == 1 or width == 1), flipped)


class Stored(NamedTuple):
    tensor: TensorSpec
    stride: int
    pitch: int
    step: int
    run: int
    flipped: bool

    @property
    def is_aligned(self) -> bool:
        return self.run > 1

    def described(self, wanted: bool, ragged: bool = False) -> Stored:
        """Through a descriptor, if that is wanted and can be."""
        if wanted and self.is_aligned and all([size < INT32_LIMIT for size in self.tensor.shape]):
            return self._replace(run=(RAGGED if ragged else DESCRIBED).value)
        return self

    def named(self, name: str) -> dict[str, Any]:
        """As the arguments that kernels have for a matrix."""
        numbers = {f"{name}_{each}": getattr(self, each) for each in ("stride", "pitch", "step")}
        constants = {f"{name.upper()}_RUN": self.run, f"{name.upper()}_FLIPPED": self.flipped}
        return {name: self.tensor} | numbers | constants


def need_floats(first: TensorSpec, *others: TensorSpec | None) -> None:
    if first.dtype not in KERNEL_FLOATS:
        raise Decline(f"there is no kernel for {first.dtype}")
    if any([each is not None and each.dtype != first.dtype for each in others]):
        raise Decline("the tensors differ in dtype")


def takes_tf32(target: Target, dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and target.device.runs_ptx and flags().matmul_tf32


class Tiling(NamedTuple):
    """A config, fitted to the chip."""

    target: Target
    config: Config
    rows: int
    columns: int
    depth: int

    @classmethod
    def of(cls, target: Target, config: Config, *operands: Stored, gathers: bool = False) -> Tiling:
        sides = [max(LEAST_SIDE, config[name]) for name in ("ROWS", "COLUMNS", "DEPTH")]
        limits = target.device.limits
        if limits.has_few_cores:
            is_strided = any([each.run == 0 for each in operands])
            lane = LANE_BYTES * (4 if gathers else 1) + is_strided * 4 * STRIDED_ELEMENT_BYTES
            while max(sides) ** 2 * lane > limits.buffer_bytes and max(sides) > LEAST_SIDE:
                sides = [min(side, max(sides) // 2) for side in sides]
            if gathers:  # its factors pass through the buffer too
                sides[0] = max(LEAST_SIDE, sides[0] // 2)
        return cls(target, config, *sides)

    def describes(self, what: str) -> bool:
        """Whether the `inputs`, or `all` the matrices, go through descriptors where they can."""
        fits = self.depth <= 256 and not self.target.device.limits.has_few_cores
        return fits and self.config["descriptors"] in (what, "all")

    def with_a_stage_less(self) -> Tiling:
        """Leaves on-chip memory for an ending that needs more of it than the config allows for."""
        stages = max(1, self.config["num_stages"] - 1)
        return self._replace(config={**self.config, "num_stages": stages})

    def launch(self, kernel: Any, tasks: int, arguments: dict[str, Any]) -> Launch:
        """Of a kernel that loops over tasks. It is given those of `arguments` that it takes."""
        config, limits = self.config, self.target.device.limits
        if tasks >= INT32_LIMIT:
            raise Decline("there are too many tiles")
        per_core = 1 if limits.has_few_cores else config["per_core"]
        programs = per_core * limits.matrix_cores if per_core else limits.max_programs
        # So that a part takes the on-chip memory that the config allows for.
        widening = arguments["out"].dtype.itemsize // arguments["a"].dtype.itemsize
        arguments = arguments | {
            "tasks": tasks,
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": self.depth,
            "PARTS": min(config["PARTS"] * widening, self.columns // LEAST_SIDE),
            "STACK": config["STACK"],
            "FLATTEN": config["flatten"],
            "TF32": takes_tf32(self.target, arguments["a"].dtype),
        }
        taken = {name: arguments[name] for name in kernel.arg_names}
        options = {name: config[name] for name in ("num_warps", "num_stages")}
        return launch(kernel, min(tasks, programs), **taken, **options)
