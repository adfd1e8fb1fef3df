"""Plans for cross-entropy. Offsets are always 64-bit, as a task finds only one of them."""

from __future__ import annotations

from collections.abc import Iterable
from math import log
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opreg.blocks.division import magic
from opreg.blocks.references import (
    INDICES,
)
from opreg.blocks.row_tiles import KERNEL_FLOATS, LANE_BYTES
from opreg.core.floats import float_bits
from opreg.core.geometry import VECTOR_BYTES, Dim, cdiv, dense_like, is_integer, merge_dims
from opreg.core.op import FLAG, WARPS, Target, powers_of_two
from opreg.core.plan import INT32_LIMIT, OUT, Decline, Launch, Plan, TensorSpec, destination, extra
from opreg.core.tasks import task_launch
from opreg.core.values import below, own
from opreg.operators.loss.cross_entropy import reference
from opreg.operators.loss.cross_entropy.kernels import (
    cross_entropy_backward_kernel,
    cross_entropy_finish_kernel,
    cross_entropy_kernel,
)
from opreg.runtime.custom_op import custom_op, for_backward

FP32 = torch.float32
SHORT_ROW = 2048
MOST_PIECES = 16  # of a row: one program joins them all
FINISH = {"ROWS": 1024, "num_warps": 16}

DECLARATION: dict[str, Any] = {
    "family": "cross_entropy",
    "aliases": ("linear_cross_entropy", "token_logprobs"),
    "classes": ("short", "aligned", "skewed", "shifted"),
    "settings": {
        "BLOCK": powers_of_two(64, 2**17),
        "num_warps": WARPS,
        "evict_first": FLAG,
        "TASKS_PER_CORE": powers_of_two(1, 128),  # that the forward cuts few rows into
    },
    "invariant": True,
    "falls_back_on": "fp64; leading dims that do not merge into two",
}


class Rows(NamedTuple):
    """Where the rows of a call lie, and how they are read."""

    target: Target
    shape_class: str
    number: int
    classes: int
    inner: Dim
    outer: Dim
    vec: int = 1
    skew: int = 0  # of the first row, in elements
    is_skewed: bool = False
    is_shifted: bool = False  # the logits' rows are skewed otherwise than the result's

    def setting(self, name: str) -> int:
        return self.target.config(self.shape_class)[name]

    @property
    def blocks(self) -> int:
        return cdiv(self.classes, self.setting("BLOCK"))

    def launch(
        self,
        kernel: Any,
        pointers: Iterable[tuple[int, torch.dtype]],
        pieces: int,
        ignore_index: int,
        softcap: float | None,
        *more: int,
        **constants: Any,
    ) -> Launch:
        tasks, block = self.number * pieces, self.setting("BLOCK")
        if max(tasks, self.classes) >= INT32_LIMIT:
            raise Decline("there are too many rows or classes")
        strides = [stride for pair in zip(self.inner[1], self.outer[1]) for stride in pair]
        scalars = (
            tasks,
            self.number,
            self.classes,
            *magic(pieces),
            *magic(self.inner[0]),
            *strides,
        )
        scalars += (self.skew, ignore_index, float_bits(softcap or 1), *more)
        constants |= {"CAPPED": softcap is not None, "SKEWED": self.is_skewed, "VEC": self.vec}
        constants |= {"BLOCK": block, "num_warps": self.setting("num_warps")}
        constants |= {"EVICT": "evict_first" if self.setting("evict_first") else ""}
        positions, dtypes = zip(*pointers)
        return task_launch(
            self.target,
            kernel,
            tasks,
            positions,
            dtypes,
            scalars,
            constants,
            True,
            block * LANE_BYTES,
        )


def rows_of(target: Target, logits: TensorSpec, *others: TensorSpec, out: bool = False) -> Rows:
    """With `out`, the last of the others is a result, whose vectors come before the logits'."""
    *leading, classes = logits.shape
    strides = [each.strides or (0,) * len(leading) for each in (logits, *others)]
    dims = merge_dims(reversed(list(zip(leading, zip(*strides)))))
    if len(dims) > 2:
        raise Decline("the leading dims do not merge into two")
    inner, outer = (dims + [(1, (0,) * len(strides))] * 2)[:2]
    itemsize = logits.dtype.itemsize
    vec = VECTOR_BYTES // itemsize

    def skews(tensor: TensorSpec, position: int) -> list[int]:
        offsets = (tensor.misalignment // itemsize, inner[1][position], outer[1][position])
        return [offset % vec for offset in offsets]

    read = skews(logits, 0)
    ruling = skews(others[-1], -1) if out else read
    is_skewed, is_shifted = any(ruling) or classes % vec != 0, read != ruling
    shape_class = "shifted" if is_shifted else "skewed" if is_skewed else "aligned"
    is_fixed = target.invariant and not out  # where a row lies must not order its sums
    if is_fixed:
        shape_class = "shifted"
    if classes <= SHORT_ROW:
        shape_class = "short"
    rows = Rows(target, shape_class, inner[0] * outer[0], classes, inner, outer)
    if is_fixed or target.device.limits.has_few_cores:  # these move a row from any address
        return rows
    return rows._replace(vec=vec, skew=ruling[0], is_skewed=is_skewed, is_shifted=is_shifted)


def need_rows(
    logits: TensorSpec, labels: TensorSpec, ignore_index: int, softcap: float | None
) -> None:
    if logits.dtype not in KERNEL_FLOATS or labels.dtype not in INDICES:
        raise Decline("the logits or the targets are of a dtype that the kernel does not take")
    if not logits.shape or logits.numel == 0 or logits.shape[:-1] != labels.shape:
        raise Decline("the logits are empty, or do not match the targets")
    if logits.shape[-1] > 1 and logits.strides[-1] != 1:
        raise Decline("a row's elements are not adjacent")
    if not is_integer(ignore_index) or not -(2**63) <= ignore_index < 2**63:
        raise Decline("ignore_index is not an int64")
    if softcap is not None:
        need_divisor("softcap", softcap)


def need_divisor(name: str, value: float) -> None:
    if not ((is_integer(value) or isinstance(value, float)) and 1e-30 < value < 1e30):
        raise Decline(f"{name} is not a positive number that fp32 can divide by")


def gradient_of(logits: TensorSpec, out: TensorSpec | None) -> TensorSpec:
    result = destination(dense_like(logits, logits.shape), out)
    if result.dtype != logits.dtype or (result.shape[-1] > 1 and result.strides[-1] != 1):
        raise Decline("out has another dtype, or rows that are not dense")
    return result


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, target, *ctx.options = inputs
    ctx.save_for_backward(logits, target, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    logits, target, statistics, count = ctx.saved_tensors
    ignore_index, reduction, softcap = ctx.options
    if grad is None:
        return (None,) * 5
    scale = grad / count.clamp(min=1) if reduction == "mean" else grad
    if torch.is_grad_enabled():  # for a second derivative, which also runs through the statistics
        statistics = reference.forward(logits, target, *ctx.options)[1]
    function = for_backward(cross_entropy_backward)
    return function(logits, target, statistics, scale, ignore_index, softcap), *(None,) * 4


@custom_op(
    reference.forward,
    reference.fake,
    save=_save,
    gradient=_gradient,
    valid={"labels": below(lambda a: a.logits.shape[-1])},
    **DECLARATION,
)
def cross_entropy(
    target: Target,
    logits: TensorSpec,
    labels: TensorSpec,
    ignore_index: int,
    reduction: str,
    softcap: float | None,
) -> Plan:
    """The loss, each row's statistics, and the count of the rows that are not ignored."""
    need_rows(logits, labels, ignore_index, softcap)
    if reduction not in ("none", "mean", "sum"):
        raise Decline("the reduction is unknown")
    rows = rows_of(target, logits, labels)
    wanted = cdiv(rows.setting("TASKS_PER_CORE") * target.device.limits.cores, rows.number)
    steps = cdiv(rows.blocks, 1 if target.invariant else min(wanted, MOST_PIECES))
    pieces = cdiv(rows.blocks, steps)

    fp32 = logits._replace(dtype=FP32)
    shapes = ((2, *labels.shape), (), (2, rows.number), (pieces, 2, rows.number))
    statistics, count, picks, summaries = map(extra, range(len(shapes)))
    pointers = [(0, logits.dtype), (1, labels.dtype), (picks, FP32), (summaries, FP32)]
    launches = (
        rows.launch(cross_entropy_kernel, pointers, pieces, ignore_index, softcap, steps),
        task_launch(
            target,
            cross_entropy_finish_kernel,
            1,
            (picks, summaries, OUT, statistics, count),
            (FP32,) * 5,
            (rows.number, pieces, int(reduction == "mean")),
            {"REDUCES": reduction != "none", **FINISH},
            wide=True,
        ),
    )
    loss = dense_like(fp32, labels.shape if reduction == "none" else ())
    extras = tuple(dense_like(fp32, shape) for shape in shapes)
    size = logits.numel * logits.dtype.itemsize
    return Plan(loss, launches, rows.shape_class, size, extras=extras, returned=2)


@custom_op(
    reference.backward,
    reference.fake_backward,
    valid={
        "labels": below(lambda a: a.logits.shape[-1]),
        "statistics": lambda both, a: own(both).fill_(log(a.logits.shape[-1]) / 2),  # sums near 1
    },
    **DECLARATION,
)
def cross_entropy_backward(
    target: Target,
    logits: TensorSpec,
    labels: TensorSpec,
    statistics: TensorSpec,
    scale: TensorSpec,
    ignore_index: int,
    softcap: float | None,
    out: TensorSpec | None = None,
) -> Plan:
    """The gradient of the losses times `scale`, which is one number or one for each row."""
    need_rows(logits, labels, ignore_index, softcap)
    if statistics.shape != (2, *labels.shape) or not statistics.contiguous:
        raise Decline("the statistics do not match the targets")
    if scale.shape not in ((), labels.shape) or {statistics.dtype, scale.dtype} != {FP32}:
        raise Decline("the scale does not match the targets, or is not fp32")
    result = gradient_of(logits, out)
    rows = rows_of(target, logits, labels, scale, result, out=True)
    launch = rows.launch(
        cross_entropy_backward_kernel,
        [(0, logits.dtype), (1, labels.dtype), (2, FP32), (3, FP32), (OUT, logits.dtype)],
        rows.blocks,
        ignore_index,
        softcap,
        READ_VEC=1 if rows.is_shifted else rows.vec,
    )
    size = logits.numel * logits.dtype.itemsize
    return Plan(result, (launch,), rows.shape_class, size, elementwise=True)
