"""gather by rows or by elements, in blocks that fit NRAM."""

from __future__ import annotations

from opreg.backends.cambricon.options import SETTINGS, block_within_nram, options_of
from opreg.core.op import Target, override
from opreg.core.plan import Plan, TensorSpec
from opreg.operators.move.gather import planner as shared
from opreg.operators.move.gather.cores import element_bytes, moves_rows, plan_elements, plan_rows
from opreg.operators.move.gather.problem import check


@override(shared.plan, classes=("rows", "elements"), settings=SETTINGS)
def plan(
    target: Target,
    input: TensorSpec,
    dim: int,
    index: TensorSpec,
    *,
    sparse_grad: bool = False,
    out: TensorSpec | None = None,
    negative_indices: bool = False,
) -> Plan:
    gather = check(input, dim, index, out)
    if index.numel == 0:
        return Plan(gather.result)
    dims = gather.merged_dims()
    if moves_rows(dims):
        config, planner, each = target.config("rows"), plan_rows, 2 * input.dtype.itemsize
    else:
        config, planner, each = target.config("elements"), plan_elements, element_bytes(dims)
    constants = {"WRAP": negative_indices, "UMULHI": True, **options_of(config)}
    return planner(target, gather, dims, block_within_nram(target, config, each), constants)
