"""`mm`, `addmm`, `bmm` and the other products that `linear` and `matmul` come down to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opreg.core.geometry import dense_like
from opreg.core.op import Bound, Op, Target, op
from opreg.core.plan import Decline, Launch, Plan, TensorSpec, destination
from opreg.operators.matmul import operands, thin, waves
from opreg.operators.matmul.operands import Matrices, need_floats
from opreg.operators.matmul.tiled import Product, tiled_launch

CLASSES = (*thin.CLASSES, *waves.TILES, "unaligned", "fp32")
SETTINGS = thin.SETTINGS | operands.SETTINGS
LARGEST_SCALE = torch.finfo(torch.float32).max


def _launches(target: Target, product: Product) -> tuple[tuple[Launch, ...], str]:
    """With their shape class."""
    a, b = product.a, product.b
    if a.tensor.dtype == torch.float32:
        parts = [("fp32", product)]
    elif not (a.is_aligned and b.is_aligned and product.depth):
        parts = [("unaligned", product)]
    elif (shape_class := thin.class_of(target, product)) is None:
        parts = waves.pieces(target, product)
    elif target.device.limits.has_few_cores:
        parts = [(shape_class, product)]
    else:
        return (thin.thin_launch(target, shape_class, product),), shape_class
    launches = [tiled_launch(target, target.config(name), part) for name, part in parts]
    return tuple(launches), parts[0][0]


def _plan(
    target: Target,
    ranks: tuple[int, int],
    a: TensorSpec,
    b: TensorSpec,
    out_dtype: torch.dtype | None,
    out: TensorSpec | None,
    bias: TensorSpec | None = None,
    beta: Any = 0,
    alpha: Any = 1,
) -> Plan:
    need_floats(a, b)
    dtype = out_dtype or a.dtype
    if dtype not in (a.dtype, torch.float32) or any(
        [it and it.dtype != dtype for it in (bias, out)]
    ):
        raise Decline("the tensors differ in dtype")
    if (len(a.shape), len(b.shape)) != ranks:
        raise Decline("a factor has the wrong number of dims")
    shape = a.shape[:-1] + b.shape[-1:] * (ranks[1] > 1)
    # A vector goes first, as a row: `a @ b` is then `b @ a.T`, which is a linear layer.
    left, right = Matrices.of(a), Matrices.of(b)
    if ranks[1] == 1:
        left, right = right, left.transposed
    (batches, height, depth), width = left.shape, right.shape[2]
    if right.shape[:2] != (batches, depth):
        raise Decline("the factors' shapes do not match")
    result = destination(dense_like(a, shape)._replace(dtype=dtype), out)
    term = bias and _broadcast(bias, shape)
    alpha, beta = _scale(alpha), _scale(beta)
    if 0 in shape:
        return Plan(result)
    if depth == 0 or alpha == 0:  # as in BLAS, NaN in a factor then does not show
        depth, alpha = 0, 0.0
    product = Product(
        *(batches, height, width, depth, left.stored(), right.stored()),
        *(term if beta != 0 else None, Matrices.of(result).stored(False), alpha, beta),
    )
    # `out` may then be the bias itself, as it cannot be a factor.
    is_unlike = all([(it.dtype, it.shape) != (dtype, shape) for it in (a, b)])
    size = (a.numel + b.numel) * a.dtype.itemsize
    return Plan(result, *_launches(target, product), size, elementwise=bool(out and is_unlike))


def _broadcast(bias: TensorSpec, shape: tuple[int, ...]) -> operands.Stored:
    if len(bias.shape) > len(shape):
        raise Decline("the bias has more dims than the result")
    own, whole = Matrices.of(bias), (1,) * (3 - len(shape)) + shape
    if any([size != 1 and size != due for size, due in zip(own.shape, whole)]):
        raise Decline("the bias does not broadcast to the result")
    strides = tuple([0 if size == 1 else stride for size, stride in zip(own.shape, own.strides)])
    stored = Matrices(bias, whole, strides).stored(False)
    return stored._replace(pitch=strides[1])


def _scale(value: Any) -> float:
    if isinstance(value, complex) or not -LARGEST_SCALE <= value <= LARGEST_SCALE:
        raise Decline("alpha or beta is not a finite fp32")
    return value if isinstance(value, float) else float(value)


def _declare(name: str, ranks: tuple[int, int], plan: Callable[..., Plan], *more: str) -> Op:
    widening = (f"{name}.dtype", f"{name}.dtype_out") if ranks[1] > 1 else ()
    return op(
        name,
        overloads=(name, f"{name}.out", *more, *widening),
        family="matmul",
        reads_flags=True,
        invariant=True,
        classes=CLASSES,
        settings=SETTINGS,
        bound=Bound.REDUCE,
        falls_back_on="fp64, integers and complex numbers",
    )(plan)


def _product(name: str, ranks: tuple[int, int]) -> Op:
    def plan(
        target: Target,
        input: TensorSpec,
        other: TensorSpec,
        out_dtype: torch.dtype | None = None,
        *,
        out: TensorSpec | None = None,
    ) -> Plan:
        return _plan(target, ranks, input, other, out_dtype, out)

    return _declare(name, ranks, plan)


def _added_product(name: str, ranks: tuple[int, int]) -> Op:
    def plan(
        target: Target,
        input: TensorSpec,
        a: TensorSpec,
        b: TensorSpec,
        out_dtype: torch.dtype | None = None,
        *,
        beta: Any = 1,
        alpha: Any = 1,
        out: TensorSpec | None = None,
        inplace: bool = False,
    ) -> Plan:
        return _plan(target, ranks, a, b, out_dtype, input if inplace else out, input, beta, alpha)

    return _declare(name, ranks, plan, f"{name}_")


dot = _product("dot", (1, 1))
mv = _product("mv", (2, 1))
mm = _product("mm", (2, 2))
bmm = _product("bmm", (3, 3))
addmv = _added_product("addmv", (2, 1))
addmm = _added_product("addmm", (2, 2))
baddbmm = _added_product("baddbmm", (3, 3))
