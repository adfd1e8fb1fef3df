"""Small kernels that put the shared helpers to work."""

import torch
import triton
import triton.language as tl
from every_op import run_launch

from opreg.blocks import division
from opreg.blocks.lanes import divide
from opreg.core.geometry import divider
from opreg.core.plan import Launch
from opreg.runtime import scopes


@triton.jit
def _divide_all(values, out, by, COUNT: tl.constexpr):
    lane = tl.arange(0, COUNT)
    tl.store(out + lane, divide(tl.load(values + lane), by))


@triton.jit
def _divide_unsigned(
    values, out, size, multiplier, code, COUNT: tl.constexpr, UMULHI: tl.constexpr
):
    lane = tl.arange(0, COUNT)
    quotient = division.divide(tl.load(values + lane), size, multiplier, code, False, UMULHI)
    tl.store(out + lane, quotient)


def divide_unsigned(rig, values, divisor, umulhi):
    """`values` and the result are int32 bits that stand for unsigned numbers."""
    _, *magic = division.magic(divisor)
    return _run(rig, _divide_unsigned, values, (0, *magic), {"UMULHI": umulhi})


def divide_all(rig, values, divisor):
    return _run(rig, _divide_all, values, (divider(divisor, values.dtype == torch.int64),), {})


def _run(rig, kernel, values, scalars, constants):
    wide, out = values.dtype == torch.int64, torch.empty_like(values)
    constants = {"COUNT": len(values), **constants}
    launch = Launch(kernel, 1, (0, 1), (values.dtype,) * 2, scalars, constants, wide)
    with rig.use():
        device = scopes.active().profile.device(values.device)
    run_launch(device, launch, [values.data_ptr(), out.data_ptr()])
    return out
