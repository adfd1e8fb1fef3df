"""Small ops on one-dimensional tensors, that between them take every path through the gate."""

import torch
import triton
import triton.language as tl

from opreg import plugin
from opreg.core.plan import OUT, Decline, Launch, Plan, TensorSpec, destination, extra
from opreg.plugin import as_float, float_bits

BLOCK = 256
planned = []  # the arguments that planners were given


@triton.jit
def axpy_kernel(x, y, out, count, scale, shift, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + at, at < count) + as_float(scale) * tl.load(y + at, at < count)
    tl.store(out + at, total + as_float(shift), at < count)


@triton.jit
def extremes_kernel(x, low, high, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + tl.minimum(at, count - 1))
    tl.store(low, tl.min(values))
    tl.store(high, tl.max(values))


def require_vectors(*tensors):
    for each in tensors:
        if each.strides != (1,) or each.shape != tensors[0].shape or each.dtype != torch.float32:
            raise Decline("not fp32 vectors")


def axpy(count, pointers, scale, shift=0.0):
    scalars = (count, float_bits(scale), float_bits(shift))
    dtypes = (torch.float32,) * 3
    return Launch(
        axpy_kernel, -(-count // BLOCK), pointers, dtypes, scalars, {"BLOCK": BLOCK}, False
    )


def add(target, x, y, *, alpha=1, out=None, inplace=False, **ambient):
    planned.append((x, y, alpha))
    if not isinstance(x, TensorSpec):
        raise Decline("the first is a number")
    if isinstance(y, TensorSpec):
        require_vectors(x, y)
        launch = axpy(x.numel, (0, 1, OUT), alpha)
    else:
        require_vectors(x)
        launch = axpy(x.numel, (0, 0, OUT), 0, alpha * y)
    result = destination(x._replace(misalignment=0), x if inplace else out)
    return Plan(result, (launch,), "any", 4 * x.numel, elementwise=True)


def aminmax(target, x, *, dim=None, keepdim=False):
    """By way of a copy in scratch memory."""
    require_vectors(x)
    if x.numel > BLOCK or keepdim:
        raise Decline("too long")
    one, scratch = TensorSpec((), (), x.dtype, x.device), x._replace(misalignment=0)
    pointers, dtypes = (extra(1), OUT, extra(0)), (torch.float32,) * 3
    reduce = Launch(extremes_kernel, 1, pointers, dtypes, (x.numel,), {"BLOCK": BLOCK}, False)
    launches = (axpy(x.numel, (0, 0, extra(1)), 0), reduce)
    return Plan(one, launches, "any", 4 * x.numel, extras=(one, scratch), returned=1)


def spy(target, *args, **kwargs):
    planned.append((args, kwargs))
    raise Decline("only looking")


ADD = ("add.Tensor", "add_.Tensor", "add.out")


def register(plan, overloads=None, **declaration):
    """Under the planner's name."""
    return plugin.op(plan.__name__, overloads=overloads or plan.__name__, **declaration)(plan)
