"""cumsum, along any dim."""

from __future__ import annotations

from collections.abc import Callable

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
from opreg.runtime.edges import (
    edges_of_rows,
)
from opreg.runtime.samples import (
    BF16,
    FP32,
    NEAR_THE_FLOOR,
    SHORT_NAMES,
    THRICE_EAGER_AND_AHEAD,
    Case,
    Goal,
    Workloads,
    random,
)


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


def running(
    shape: tuple[int, ...], dim: int = -1, dtype: torch.dtype = FP32, goal: Goal = NEAR_THE_FLOOR
) -> Case:
    return Case(
        "cumsum",
        f"{'x'.join(map(str, shape))} {SHORT_NAMES[dtype]}, dim {dim}",
        torch.cumsum,
        lambda: (random(*shape, dtype=dtype).softmax(dim), dim),
        lambda input, _: input.nbytes,
        goal,
    )


def _sample(rest: tuple[int, ...], dim: int = -1) -> Callable[[int], Case]:
    return lambda size: running((max(1, size // (4 * torch.Size(rest).numel())), *rest), dim)


# Top-p sampling over a vocabulary, and running sums along other dims.
WORKLOADS = Workloads(
    benchmarks=[
        running((1, 151936)),
        running((4, 32000), goal=THRICE_EAGER_AND_AHEAD),
        running((32, 128256), goal=THRICE_EAGER_AND_AHEAD),
        running((64, 151936), dtype=BF16, goal=THRICE_EAGER_AND_AHEAD),
        running((512, 50257), goal=THRICE_EAGER_AND_AHEAD),
        running((131072, 256)),
        running((8192, 4096), dtype=BF16),
        running((8192, 4096), 0),
        running((64, 256, 2048), 1),
        running((2**25,)),
    ],
    samples=[
        _sample((96,)),
        _sample((3072,)),
        _sample((100352,)),
        _sample((10, 1536), 1),
        _sample((600, 640), 1),
        _sample((12, 6), 1),
        _sample(()),
    ],
    small=[running((1, 300)), running((4, 128))],
    growing=lambda n: running((2, n)),
    edges=edges_of_rows("cumsum", lambda x: x.cumsum(1)),
)
