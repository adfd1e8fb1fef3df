"""Plan calls for an NVIDIA card, and compile their kernels with none present."""

import re

from sampled import profile_of, target_of
from triton.backends.compiler import GPUTarget

from opreg.core.compiler import compile_launch
from opreg.core.cuda import argument_bits, scratch_pointers
from opreg.core.describe import specs_of

SM_90 = GPUTarget("cuda", 90, 32)

SHARED_MEMORY = 227 * 1024


def plan_for(name, *args, **kwargs):
    op = profile_of("nvidia").ops[name]
    return op.plan(target_of("nvidia", op), *specs_of(args, []), **kwargs)


def ptx_of(launch, may_divide=False):
    compiled = compile_launch(launch, SM_90)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY
    ptx = compiled.asm["ptx"]
    assert may_divide or not re.search(r"\b(div|rem)\.[su]\d\d", ptx), "an integer division"
    assert scratch_pointers(ptx, argument_bits(launch)) == 2
    return ptx
