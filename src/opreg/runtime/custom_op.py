"""Declare an op that PyTorch lacks. `operators/table/take_rows.py` is a short example."""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from typing import Annotated, Any, Protocol, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from opreg.core.op import Op
from opreg.core.plan import Plan
from opreg.runtime.direct.dispatch import run
from opreg.runtime.direct.library import define

Function = Callable[..., Any]

# An integer that `torch.compile` takes for a constant. A plain `int` may be symbolic.
StaticInt = Annotated[int, "static"]
# An argument that the op writes to. Checks and tuning repeat a call, so that must change nothing.
Written = Annotated[Tensor, "written"]

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Written: "Tensor!",
    int: "SymInt",
    StaticInt: "int",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}


class CustomOp(Protocol):
    """Takes every argument of the reference, by position. The first is a tensor."""

    op: Op
    reference: Function
    fake: Function

    def __call__(self, *args: Any) -> Any: ...


def custom_op(
    reference: Function,
    fake: Function | None = None,
    *,
    save: Function | None = None,
    gradient: Function | None = None,
    shards: str | Callable[..., str] = "",
    **fields: Any,
) -> Callable[[Callable[..., Plan]], CustomOp]:
    """Turn the decorated planner into the function that calls its op, which has its name.

    The op is also `torch.ops.opreg.<name>`. Further keywords are those of `core.op.op`.

    Args:
        reference: the op in plain PyTorch, which also says what is wrong with bad arguments. It
            takes the calls that the planner declines. Its annotations give the schema, which
            leaves out `*args` and keyword-only parameters, such as the `out` of `run_plainly`.
        fake: checks the arguments and gives empty results. By default the reference does.
        save: `setup_context` of a `torch.autograd.Function`.
        gradient: its `backward`. Without one, a call that needs a gradient takes the reference.
        shards: how `DTensor`s may be cut, as `direct/shards.py` spells it, or a function of the
            arguments that says so. By default they are replicated.
    """

    def declare(plan: Callable[..., Plan]) -> CustomOp:
        name, shapes = plan.__name__, fake or reference
        function: Any = define(
            schema_from(name, reference), reference, shapes, save, gradient, shards
        )
        function.op = Op(name, plan, function=function, reference=reference, **fields)
        function.reference, function.fake = reference, shapes
        return function

    return declare


def for_backward(function: CustomOp) -> Function:
    """An op that has no gradient of its own, or its reference where a second one is wanted."""
    return function.reference if torch.is_grad_enabled() else function


def run_plainly(function: CustomOp, *args: Any, **kwargs: Any) -> Any:
    """Call an op on plain tensors, recording no gradient. This way it can be given an `out`."""
    return run(function.op.name, function.reference, args[0], *args, **kwargs)


def schema_from(name: str, function: Function) -> str:
    """`torch.library.infer_schema` takes no optional results."""
    hints = get_type_hints(function, include_extras=True)
    parameters = signature(function).parameters.values()
    named = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    try:
        returns = _spelled(hints["return"])
        arguments = ", ".join(f"{_spelled(hints[each])} {each}" for each in named)
    except KeyError as error:
        raise TypeError(f"{name}: the reference's annotations give no schema: {error}") from None
    return f"{name}({arguments}) -> {returns}"


def _spelled(hint: Any) -> str:
    parts = get_args(hint)
    if get_origin(hint) is tuple:
        return f"({', '.join(map(_spelled, parts))})"
    if get_origin(hint) is list:
        return f"{_spelled(parts[0])}[]"
    if parts[1:] == (type(None),):
        return f"{_spelled(parts[0])}?"
    return _SCHEMA_TYPES[hint]
