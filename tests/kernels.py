"""Small kernels that put the shared helpers to work."""

import torch
import triton
import triton.language as tl

from opreg.core.geometry import divider
from opreg.core.lanes import divide
from opreg.core.plan import Launch
from opreg.runtime import scopes


@triton.jit
def _divide_all(values, out, by, COUNT: tl.constexpr):
    lane = tl.arange(0, COUNT)
    tl.store(out + lane, divide(tl.load(values + lane), by))


def divide_all(rig, values, divisor):
    wide, out = values.dtype == torch.int64, torch.empty_like(values)
    scalars, constants = (divider(divisor, wide),), {"COUNT": len(values)}
    launch = Launch(_divide_all, 1, (0, 1), (values.dtype,) * 2, scalars, constants, wide)
    with rig.use():
        launcher = scopes.active().profile.device(values.device).launcher(launch)
    launcher(1, (0, 1), scalars, [values.data_ptr(), out.data_ptr()])
    return out
