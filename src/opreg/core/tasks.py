"""Launch a kernel that loops over tasks, which suits a GPU and a chip with few cores alike.

Such a kernel begins `for task in range(tl.program_id(0), tasks, tl.num_programs(0))`. A vendor
needs no code for it if it also keeps to what the forks of Triton 3.2 accept: no tuples, no choosing
between pointers, and no `and` or `or` of constexprs.
"""

from __future__ import annotations

from typing import Any

import torch

from opreg.core.language import jit, tl
from opreg.core.op import Target
from opreg.core.plan import Launch, Pointers, Scalars


def task_launch(
    target: Target,
    kernel: Any,
    tasks: int,
    pointers: Pointers,
    dtypes: tuple[torch.dtype, ...],
    scalars: Scalars,
    constants: dict[str, Any],
    wide: bool,
    buffer_bytes: int = 0,
) -> Launch:
    """One program for each task, or for each core where cores are few. `scalars` go as given."""
    limits = target.device.limits
    programs = min(tasks, limits.cores if limits.has_few_cores else limits.max_programs)
    return Launch(kernel, programs, pointers, dtypes, scalars, constants, wide, buffer_bytes)


@jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int32).to(tl.float32, bitcast=True)
