"""One launch for the products. A norm of several rows comes before it, and LoRA's `up`s after."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from opreg.blocks import thin
from opreg.blocks.activations import activation_named
from opreg.blocks.ordered import fixed_columns
from opreg.blocks.row_tiles import KERNEL_FLOATS
from opreg.core.floats import float_bits
from opreg.core.geometry import cdiv, dense_like, is_aligned, next_power_of_two
from opreg.core.launching import launch
from opreg.core.op import Target
from opreg.core.plan import INT32_LIMIT, Config, Decline, Launch, Plan, TensorSpec
from opreg.core.values import scaled
from opreg.operators.matmul.thin_linear import reference
from opreg.operators.matmul.thin_linear.kernels import (
    thin_linear_kernel,
    thin_lora_kernel,
    thin_norm_kernel,
)
from opreg.operators.matmul.thin_linear.reference import Layers
from opreg.operators.matmul.thin_linear.tiling import CLASSES, MOST_ROWS, tiling
from opreg.runtime.custom_op import custom_op

MOST_WEIGHTS, MOST_RANK = 3, 128


def _scaled(factors: list[Any], arguments: Any) -> None:
    for each in factors:
        if each is not None:
            scaled(each, arguments)


# fmt: off
@custom_op(
    reference.thin_linear,
    reference.fake,
    classes=CLASSES,
    settings=thin.FETCHING | dict.fromkeys(("LOW_COLUMNS", "UP_COLUMNS"), thin.SETTINGS["COLUMNS"]),
    rounds_midway=True,
    invariant=True,
    valid=dict.fromkeys(("weights", "downs", "ups"), _scaled),
    falls_back_on=f"over {MOST_ROWS} rows; products in fp32; unaligned rows; chips with few cores",
)
def thin_linear(
    target: Target, x: TensorSpec, weights: list[TensorSpec], biases: list[TensorSpec | None],
    downs: list[TensorSpec | None], ups: list[TensorSpec | None], scale: float,
    norm: TensorSpec | None, eps: float, offset: float, norms_result: bool, activation: str | None,
    residual: TensorSpec | None, autocast: torch.dtype | None,
) -> Plan:
    a = Layers(
        x, weights, biases, downs, ups, scale, norm, eps, offset, norms_result, activation,
        residual, autocast,
    )
    _need_layers(target, a)
    _need_adapters(a)
    height, launches = x.shape[0], []
    out = _matrix(x, (height, sum(a.widths)), a.result_dtype)
    normed = _matrix(x, x.shape, a.dtype) if a.norms_x else None
    joined = unnormed = None
    rest = a._replace(norm=norm if a.norms_x else None)
    width = sum([each.shape[0] for each in weights])
    shape_class, config = tiling(target, height, width, x.shape[1], weights[0].dtype.itemsize)
    rows = CLASSES[shape_class]
    if normed is not None and rows > 1:
        launches.append(_norm(target, config, a, x, None, normed))
        rest = rest._replace(x=normed, norm=None)
    if norm is not None and norms_result:
        unnormed, rest = _matrix(x, out.shape, a.dtype), rest._replace(residual=None)
    if adapters := _present(downs):
        joined = _matrix(x, (height, width + len(adapters) * adapters[0].shape[0]), a.dtype)
        plain = rest._replace(activation=None, residual=None)
        launches.append(_product(target, config, rows, plain, normed, joined))
        launches.append(_lora(target, config, rows, rest, joined, unnormed or out))
    else:
        launches.append(_product(target, config, rows, rest, normed, unnormed or out))
    if unnormed is not None:
        launches.append(_norm(target, config, a, unnormed, residual, out))
    size = sum([each.numel * each.dtype.itemsize for each in weights])
    return Plan(out, tuple(launches), shape_class, size, None, (normed, joined, unnormed), 1)
# fmt: on


def _product(
    target: Target, config: Config, rows: int, a: Layers, normed: TensorSpec | None, out: TensorSpec
) -> Launch:
    """By the weights, and then by any `down`s."""
    (height, depth), folds, downs = a.x.shape, a.norm is not None, _present(a.downs)
    columns = config["COLUMNS"] // 2 if a.activation else config["COLUMNS"]
    ranks = [each.shape[0] for each in downs]
    # Half as many at most, so that `down`s in fp32 need no more shared memory than the weights.
    low_columns = min(config["LOW_COLUMNS"], config["COLUMNS"] // 2)
    low_bands = sum([cdiv(each, low_columns) for each in ranks])
    return launch(
        thin_linear_kernel,
        low_bands + sum([cdiv(each, columns) for each in a.widths]),
        *(a.x, a.norm, normed if folds else None, a.residual, out),
        *(*_three(a.weights), *_three(a.widths), *_three(a.biases), *_three(downs), *_three(ranks)),
        *((low_bands, sum(a.widths)) if downs else (None, None)),
        *((float_bits(a.eps), float(a.offset)) if folds else (None, None)),
        *(height, depth, a.x.strides[0], out.shape[1]),
        DTYPE=a.dtype,
        ACTIVATION=_activation(a),
        LENGTH=next_power_of_two(depth) if folds else None,
        LOW_COLUMNS=low_columns if downs else None,
        FIXED=target.invariant,
        **thin.fetching(target, config, rows, depth, not target.invariant),
    )


def _lora(
    target: Target, config: Config, rows: int, a: Layers, joined: TensorSpec, out: TensorSpec
) -> Launch:
    some, width = _present(a.ups)[0], sum([each.shape[0] for each in a.weights])
    rank = some.shape[1]
    starts = [width + len(_present(a.ups[:n])) * rank if up else -1 for n, up in enumerate(a.ups)]
    return launch(
        thin_lora_kernel,
        sum([cdiv(each, config["UP_COLUMNS"]) for each in a.widths]),
        *(joined, a.residual, out, *_three([each or some for each in a.ups]), *_three(a.widths)),
        *(*_three(starts), rank, float(a.scale), *joined.shape, out.shape[1]),
        ACTIVATION=_activation(a),
        RANK=max(thin.LEAST_DEPTH, next_power_of_two(rank)),
        ROWS=rows,
        COLUMNS=config["UP_COLUMNS"],
        FIXED=target.invariant,
        num_warps=4,
        **_early(target, config),
    )


def _norm(
    target: Target,
    config: Config,
    a: Layers,
    x: TensorSpec,
    residual: TensorSpec | None,
    out: TensorSpec,
) -> Launch:
    return launch(
        thin_norm_kernel,
        x.shape[0],
        *(x, a.norm, residual, out, float_bits(a.eps), float(a.offset), x.shape[1], x.strides[0]),
        DTYPE=a.dtype,
        LENGTH=next_power_of_two(x.shape[1]),
        FIXED=target.invariant,
        LAST=a.norms_result,
        num_warps=8,
        **_early(target, config),
    )


def _early(target: Target, config: Config) -> dict[str, bool]:
    is_early = thin.starts_early(target, config)
    return {"EARLY": True, "launch_pdl": True} if is_early else {"EARLY": False}


def _activation(a: Layers) -> Any:
    return a.activation and activation_named(a.activation)[0]


def _need_layers(target: Target, a: Layers) -> None:
    if not 0 < len(a.weights) == len(a.biases) == len(a.downs) == len(a.ups) <= MOST_WEIGHTS:
        raise Decline(f"the lists differ in length, or do not have 1 to {MOST_WEIGHTS} entries")
    if len(a.x.shape) != 2 or any([len(each.shape) != 2 for each in a.weights]):
        raise Decline("x or a weight is not a matrix")
    (height, depth), width = a.x.shape, sum(a.widths)
    thin.need_rows(target, a.x, a.dtype)
    if not 0 < height <= MOST_ROWS or not 0 < min(a.widths) <= height * width < INT32_LIMIT:
        raise Decline(f"the result is empty or too large, or has over {MOST_ROWS} rows")
    if a.x.dtype != a.dtype and not (a.norms_x and a.x.dtype in KERNEL_FLOATS):
        raise Decline("x is of another dtype than the product")
    _need_dense(a.weights, [(each.shape[0], depth) for each in a.weights])
    if _present(a.biases):
        _need_dense(a.biases, [each.shape[:1] for each in a.weights])
    if a.activation is not None and [each.shape for each in a.weights] != [(width, depth)] * 2:
        raise Decline("the activation has no two weights of one shape")
    if a.residual is not None:
        _need_dense([a.residual], [(height, width)])
    if a.norm is not None:
        length = width if a.norms_result else depth
        _need_dense([a.norm], [(length,)])
        if length > fixed_columns(target, length) or not is_aligned(a.norm, thin.RUN.value, length):
            raise Decline("the norm's rows are too long, or unaligned")


def _need_adapters(a: Layers) -> None:
    if [each is None for each in a.downs] != [each is None for each in a.ups]:
        raise Decline("an adapter lacks a factor")
    if downs := _present(a.downs):
        rank = downs[0].shape[0] if downs[0].shape else 0
        if not 0 < rank <= MOST_RANK:
            raise Decline(f"the adapters' rank is not from 1 to {MOST_RANK}")
        _need_dense(downs, [(rank, a.x.shape[1])] * len(downs))
        shapes = [(weight.shape[0], rank) for weight, up in zip(a.weights, a.ups) if up]
        _need_dense(_present(a.ups), shapes)


def _need_dense(tensors: list[Any], shapes: Sequence[tuple[int, ...]]) -> None:
    """A kernel picks among the tensors of a list, so they must be alike."""
    for tensor, shape in zip(tensors, shapes):
        if tensor is None or tensor.shape != shape:
            raise Decline("the shapes do not match, or only some layers have a bias")
        if not tensor.contiguous or tensor.misalignment:
            raise Decline("a tensor is strided or unaligned")
        if tensor.dtype not in KERNEL_FLOATS or tensor.dtype != tensors[0].dtype:
            raise Decline("the layers differ in dtype, or the kernel does not take theirs")


def _matrix(like: TensorSpec, shape: tuple[int, ...], dtype: torch.dtype) -> TensorSpec:
    return dense_like(like._replace(dtype=dtype), shape)


def _present(tensors: list[Any]) -> list[TensorSpec]:
    return [each for each in tensors if each is not None]


def _three(values: list[Any]) -> list[Any]:
    return values + [None] * (MOST_WEIGHTS - len(values))
