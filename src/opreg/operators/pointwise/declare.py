"""Make an op of a function that gives the `Formula` for a call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

from opreg.core.op import FLAG, WARPS, Matches, Op, Target, powers_of_two
from opreg.core.plan import Plan, TensorSpec
from opreg.operators.pointwise import cores, planner
from opreg.operators.pointwise.formula import Formula, Input
from opreg.operators.pointwise.problem import (
    CLASSES,
    classify,
    problem_of,
    result_of,
    transposed_dim,
)

SETTINGS = {
    "BLOCK": powers_of_two(32, 2**16),
    "backwards": FLAG,
    "TILE_BYTES": powers_of_two(2**10, 2**19),
    "TILE_ROWS": powers_of_two(8, 1024),
    "num_warps": WARPS,
}

RARE_DTYPES = "complex, and fp8 unless only copied"

Describe = Callable[..., Formula]


def pointwise(
    name: str,
    overloads: str = "",
    *,
    matches: Matches = "rounding",
    aliases: tuple[str, ...] = (),
    falls_back_on: str = "",
) -> Callable[[Describe], Op]:
    """Declare an op by a function that takes its arguments, with an `Input` for each tensor.

    `overloads` are separated by spaces, and default to the plain, in-place and `out=` ones.
    """

    def declare(describe: Describe) -> Op:
        def plan(
            target: Target,
            *args: Any,
            out: TensorSpec | None = None,
            inplace: bool = False,
            **keywords: Any,
        ) -> Plan:
            formula = describe(*_with_inputs(args), **keywords)
            return _plan(name, target, formula, args[0] if inplace else out, inplace)

        return Op(
            name,
            plan,
            CLASSES,
            SETTINGS,
            tuple((overloads or f"{name} {name}_ {name}.out").split()),
            aliases,
            matches,
            family="pointwise",
            valid=None,
            falls_back_on="; ".join(filter(None, (falls_back_on, RARE_DTYPES))),
        )

    return declare


def _with_inputs(args: tuple[Any, ...]) -> Iterator[Any]:
    positions = count()
    for each in args:
        yield Input(next(positions), each.dtype, each) if isinstance(each, TensorSpec) else each


def _plan(
    name: str, target: Target, formula: Formula, out: TensorSpec | None, inplace: bool
) -> Plan:
    result = result_of(formula, out, inplace, partial(target.device.new_result, name))
    if 0 in result.shape:
        return Plan(result)
    problem = problem_of(formula, result)
    row = transposed_dim(problem)
    # A selection in place is `masked_fill_`, which leaves most of its tensor alone.
    is_masked = inplace and formula.selects and row is None and len(problem.tensors) == 3
    shape_class = "masked" if is_masked else classify(problem, row)
    config = target.config(shape_class)
    if target.device.limits.has_few_cores:
        launch = cores.launch(target, problem, row, config)
    elif row is not None:
        launch = planner.tiles(problem, row, config)
    else:
        launch = (planner.masked if is_masked else planner.flat)(problem, config)
    size = sum([tensor.numel * tensor.dtype.itemsize for tensor in problem.tensors])
    return Plan(result, (launch,), shape_class, size, elementwise=True)
