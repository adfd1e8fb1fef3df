"""An MLP's gated activation and its gradients, on two projections or on the halves of one."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor
from torch.nn import functional

from opreg.operators.layers.glu.ops import geglu, geglu_backward, swiglu, swiglu_backward
from opreg.runtime.custom_op import CustomOp
from opreg.runtime.samples import (
    AT_BANDWIDTH,
    Workloads,
    random,
    samples,
)


def _eager(gate: Tensor, up: Tensor | None, approximate: str | None = None) -> Tensor:
    if up is None:
        gate, up = gate.chunk(2, -1)
    if approximate:
        return functional.gelu(gate, approximate=approximate) * up
    return functional.silu(gate) * up


def _liger(op: str, *args: Any) -> Any:
    name, _, backward = op.partition("_")
    kernels = import_module(f"liger_kernel.ops.{name}")
    if backward:
        return getattr(kernels, op)(*args[1:3], args[0])
    return getattr(kernels, f"{op}_forward")(*args[:2])[2]


def _projections(tokens: int, width: int = 512, halves: bool = False) -> tuple[Any, ...]:
    if halves:
        return random(tokens, 2 * width), None
    return random(tokens, width), random(tokens, width)


def _samples(op: CustomOp, *options: Any, **declared: Any) -> Workloads:
    is_backward = op.op.name.endswith("backward")

    def make(tokens: int, width: int = 512, halves: bool = False) -> tuple[Any, ...]:
        grad = [random(tokens, width)] if is_backward else []
        return *grad, *_projections(tokens, width, halves), *options

    eager, liger = None if is_backward else _eager, partial(_liger, op.op.name)
    declared |= {"eager": eager, "liger": liger, "liger_lacks": ["halves"], "goal": AT_BANDWIDTH}
    return samples(op, **declared)(make)


MLPS = [(4096, 14336), (3001, 8960), (65536, 768, True)]
SWIGLU = _samples(swiglu, tune=[(11008,)], bench=MLPS, small=[(4, 8192)])
SWIGLU_BACKWARD = _samples(swiglu_backward, False, tune=[(1408, True)], bench=MLPS, small=[])
GEGLU = _samples(geglu, "tanh", tune=[], bench=[(2048, 16384)], small=[])
GEGLU_BACKWARD = _samples(geglu_backward, "tanh", False, tune=[], bench=[(2048, 16384)], small=[])
