"""Check a call, and reduce it to merged dims and a shape class. All vendors share this."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch

from opreg.core.device import follows_cpu
from opreg.core.geometry import VECTOR_BYTES, WORDS, Dim, dense_strides, gcd, merge_dims
from opreg.core.language import tl
from opreg.core.plan import INT32_LIMIT, Decline, TensorSpec, destination
from opreg.operators.pointwise import layout
from opreg.operators.pointwise.formula import (
    HALVES,
    Formula,
    Input,
    bits_of,
    can_cast,
    check_fits,
    rounded,
    widened,
)

CLASSES = (
    *("dense", "converted", "strided", "masked", "unaligned"),
    *("transposed", "transposed_unaligned"),
)

# A broadcast tensor stays in cache between its uses only if no more than this much is read of it.
CACHED_BYTES = 2**21
# Memory is read at full speed in runs of this length.
RUN_BYTES = 2**12
# With fewer columns than this, neighbouring lanes share sectors without the help of a tile.
MIN_COLUMNS = 8


class Problem(NamedTuple):
    formula: Formula
    result: TensorSpec
    arguments: list[Input | int]  # of the function: a tensor, or a number's bits
    tensors: list[TensorSpec]  # those among the arguments, and then the result
    dims: list[Dim]  # innermost first, with a stride for each of `tensors`
    working: torch.dtype  # what the function takes

    @property
    def widest(self) -> int:
        return max([tensor.dtype.itemsize for tensor in self.tensors])

    @property
    def is_wide(self) -> bool:
        """Whether an offset or a number needs 64 bits."""
        numbers = [each for each in self.arguments if not isinstance(each, Input)]
        reach = max([tensor.span for tensor in self.tensors])
        return reach >= INT32_LIMIT or not all([-(2**31) <= each < 2**31 for each in numbers])

    def constants(self) -> dict[str, Any]:
        """The constexprs and options that say what to compute."""
        formula = self.formula
        return {
            "FUNCTION": formula.function,
            "COMMON": kernel_type(formula.dtype),
            "WORKING": kernel_type(self.working),
            "RESULT": kernel_type(formula.result or formula.dtype),
            "OUT": kernel_type(self.result.dtype),
            # Fusing would skip a rounding that a function of 16-bit floats means to make.
            "enable_fp_fusion": self.working not in HALVES,
            "enable_reflect_ftz": False,  # or the math library flushes denormals
        }


def kernel_type(dtype: torch.dtype) -> Any:
    """For a constexpr. A pointer to bools is one to bytes, so only this tells the two apart."""
    return tl.int1 if dtype == torch.bool else dtype


def result_of(
    formula: Formula,
    out: TensorSpec | None,
    inplace: bool,
    on_device: Callable[[TensorSpec], TensorSpec],
) -> TensorSpec:
    """The tensor to write. `on_device` gives a new one the device's layout."""
    inputs = [operand.spec for operand in formula.operands if isinstance(operand, Input)]
    dtype = formula.result or formula.dtype
    if not inputs and not inplace:
        raise Decline("every operand is a number")
    if out is None:
        return on_device(_new_result(formula, inputs, layout.broadcast_shape(inputs), dtype))
    if out.dtype != dtype and not (formula.casts and can_cast(dtype, out.dtype)):
        raise Decline(f"a result of {dtype} is not written to {out.dtype}")
    shape = layout.broadcast_shape([*inputs, out] if inplace else inputs)
    if shape == out.shape:
        return destination(out, out)
    if inplace or 0 in shape:
        raise Decline("out has another shape than the result")
    return destination(on_device(_new_result(formula, inputs, shape, dtype)), out)


def _new_result(
    formula: Formula, inputs: list[TensorSpec], shape: layout.Shape, dtype: torch.dtype
) -> TensorSpec:
    device = inputs[0].device
    if formula.clones_first:
        return TensorSpec(shape, dense_strides(shape), dtype, device, 0, True)
    if formula.converts_first or follows_cpu(device):  # where no kernel converts as it loads
        for n in range(formula.selects, len(inputs)):
            if inputs[n].dtype != formula.dtype:
                inputs[n] = layout.copy_of(inputs[n])
    strides = layout.result_strides(inputs, shape, len(inputs) < len(formula.operands))
    return TensorSpec(shape, strides, dtype, device)


def problem_of(formula: Formula, result: TensorSpec) -> Problem:
    dtype = formula.dtype
    working = widened(dtype) if formula.widens and not formula.moves else dtype
    held_as = dtype if formula.rounds_numbers or not dtype.is_floating_point else working
    arguments: list[Input | int] = []
    tensors = []
    for operand in formula.operands:
        if isinstance(operand, Input):
            arguments.append(operand)
            tensors.append(operand.spec)
        else:
            arguments.append(bits_of(rounded(operand, held_as), working))
    for parameter in formula.parameters:
        check_fits(parameter, dtype if dtype.is_floating_point else working)
        arguments.append(bits_of(parameter, working))
    tensors.append(result)
    problem = Problem(formula, result, arguments, tensors, _dims(tensors), working)
    return _as_words(problem) if formula.moves and not _converts(problem) else problem


def _as_words(problem: Problem) -> Problem:
    """Move integers of the same width: any dtype works, and dtypes share compiled kernels."""
    formula = problem.formula
    word = WORDS[formula.dtype.itemsize]
    arguments = problem.arguments.copy()
    for n, each in enumerate(arguments):
        if isinstance(each, Input) and n >= formula.selects:
            arguments[n] = Input(each.position, word, each.spec)
    result = problem.result._replace(dtype=word)
    return Problem(formula._replace(dtype=word), result, arguments, *problem[3:5], word)


def _dims(tensors: list[TensorSpec]) -> list[Dim]:
    """The result's dims in the order of its memory, merged."""
    shape = tensors[-1].shape
    strides = zip(*[layout.broadcast_strides(tensor, shape) for tensor in tensors])
    dims = sorted([dim for dim in zip(shape, strides) if dim[0] > 1], key=lambda dim: dim[1][-1])
    if prod(shape) * 8 > 2 * CACHED_BYTES:
        _visit_repeats_early(dims, tensors)
    return merge_dims(dims) or [(1, (1,) * len(tensors))]


def _visit_repeats_early(dims: list[Dim], tensors: list[TensorSpec]) -> None:
    """Move inwards each dim over which a tensor repeats that would otherwise leave the cache."""
    run, inner = tensors[-1].dtype.itemsize, 0
    while run < RUN_BYTES and inner < len(dims):
        run *= dims[inner][0]
        inner += 1
    for n, tensor in enumerate(tensors[:-1]):
        read = tensor.dtype.itemsize
        for d, (size, strides) in enumerate(dims):
            if strides[n]:
                read *= size
            elif read > CACHED_BYTES and d > inner:
                dims.insert(inner, dims.pop(d))


def transposed_dim(problem: Problem) -> int | None:
    """A dim along which some input is adjacent in memory, where the result is along dim 0."""
    columns, steps = problem.dims[0]
    if steps[-1] == 1 and columns >= MIN_COLUMNS and max(steps) > 1:
        for d, (_, strides) in enumerate(problem.dims):
            if any(stride == 1 < step for stride, step in zip(strides, steps)):
                return d
    return None


def alignment(problem: Problem, d: int, units: int) -> int:
    """`units` if every tensor that is adjacent along dim `d` lies in such units, or else 1."""
    size, steps = problem.dims[d]
    others = [strides for _, strides in problem.dims[:d] + problem.dims[d + 1 :]]
    for n, tensor in enumerate(problem.tensors):
        if steps[n] == 1:
            offset = tensor.misalignment // tensor.dtype.itemsize
            size = gcd(size, offset, *[strides[n] for strides in others])
    return 1 if size % units else units


def classify(problem: Problem, row: int | None) -> str:
    """`row` is the `transposed_dim`."""
    units = VECTOR_BYTES // problem.widest
    steps = problem.dims[0][1]
    if row is not None:
        is_aligned = alignment(problem, 0, units) == alignment(problem, row, units) == units
        return "transposed" if is_aligned else "transposed_unaligned"
    if len(problem.dims) == 1 and steps.count(1) == len(steps):
        if not any([tensor.misalignment for tensor in problem.tensors]):
            return "converted" if problem.formula.clones_first or _converts(problem) else "dense"
    return "strided" if max(steps) == 1 and alignment(problem, 0, units) > 1 else "unaligned"


def _converts(problem: Problem) -> bool:
    formula = problem.formula
    inputs = [each for each in problem.arguments[formula.selects :] if isinstance(each, Input)]
    is_cast = problem.result.dtype != (formula.result or formula.dtype)
    return is_cast or any([each.dtype != formula.dtype for each in inputs])
