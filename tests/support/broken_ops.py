"""Kernels that are wrong on purpose."""

import triton
import triton.language as tl
from toy_ops import ADD

from opreg import plugin
from opreg.core.plan import OUT, Decline, Launch, Plan, TensorSpec, destination


@triton.jit
def add_kernel(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)


@plugin.op("careless_add", overloads=ADD)
def careless_add(target, x, y, *, alpha=1, out=None, inplace=False):
    """Right, unless `y` has gaps."""
    if not isinstance(y, TensorSpec) or not x.strides == (1,) or y.shape != x.shape or alpha != 1:
        raise Decline("not two vectors")
    result = destination(x._replace(misalignment=0), x if inplace else out)
    dtypes, programs = (x.dtype,) * 3, triton.cdiv(x.numel, 64)
    launch = Launch(add_kernel, programs, (0, 1, OUT), dtypes, (x.numel,), {"BLOCK": 64}, False)
    return Plan(result, (launch,), elementwise=True)
