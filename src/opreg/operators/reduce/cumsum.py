"""cumsum, along any dim."""

from __future__ import annotations

import torch

from opreg.blocks.rows.layout import (
    CLASSES,
    FLOATS,
    INTEGERS,
    dims_of,
    require,
    summed_type,
)
from opreg.blocks.rows.rowwise import SETTINGS, plan_along
from opreg.core.geometry import wrap_dim
from opreg.core.op import Target, op
from opreg.core.plan import Plan, TensorSpec


@op(
    "cumsum",
    overloads=("cumsum", "cumsum.out"),
    classes=(*CLASSES, "single"),
    settings=SETTINGS,
    falls_back_on="empty inputs; rows along more than three dims that do not merge",
)
def plan_cumsum(
    target: Target,
    input: TensorSpec,
    dim: int,
    *,
    dtype: torch.dtype | None = None,
    out: TensorSpec | None = None,
) -> Plan:
    require(input, FLOATS + INTEGERS)
    term = summed_type(input, dtype)
    # PyTorch has a far better kernel for one row than for several.
    single = input.numel == dims_of(input)[wrap_dim(dim, input)][0]
    return plan_along(target, "cumsum", [input], dim, term, out, term, "single" * single)
