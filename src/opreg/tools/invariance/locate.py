"""Name the first layer and step at which two runs of a model give a token other bits.

Hooks would switch fusions off, so this watches what Python functions return. It looks for each row
of one run among all the rows of the other, which padding, packing and chunks do not upset.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from opreg.core.tensors import tensors_in
from opreg.tools.invariance.ops import bits

Step = tuple[str, str, int, int]  # a layer, a function, and the place and width of a result


def first_difference(
    model: nn.Module, alone: Callable[[], Any], among_others: Callable[[], Any]
) -> str:
    """The second run must have all the tokens of the first, and replay no graph. Steps that only
    one of them takes are skipped.
    """
    expected, found = _rows_by_step(model, alone), _rows_by_step(model, among_others)
    for step, rows in expected.items():
        if step in found and (missing := len(rows - found[step])):
            layer, function, *_ = step
            return f"first in {layer or 'the model'}, at {function} ({missing} of {len(rows)} rows)"
    return "in no step that both runs take"


def _rows_by_step(model: nn.Module, run: Callable[[], Any]) -> dict[Step, set[int]]:
    names = {id(module): name for name, module in model.named_modules()}
    rows: dict[Step, set[int]] = defaultdict(set)

    def watch(frame: FrameType, event: str, result: Any) -> None:
        if event != "return" or not isinstance(result, Tensor | tuple):
            return
        for place, each in enumerate(tensors_in([result])):
            if _is_activation(each) and (layer := _layer_of(frame, names)) is not None:
                rows[layer, _name_of(frame), place, each.shape[-1]].update(_hashes(each))

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        run()
    finally:
        sys.setprofile(before)
    return rows


def _is_activation(x: Tensor) -> bool:
    return type(x) is Tensor and x.is_floating_point() and x.dim() > 1


def _layer_of(frame: FrameType | None, names: dict[int, str]) -> str | None:
    while frame is not None:
        for variable in ("module", "self"):
            if (name := names.get(id(frame.f_locals.get(variable)))) is not None:
                return name
        frame = frame.f_back
    return None


def _name_of(frame: FrameType) -> str:
    """All of opreg's own ops share their code, and have their name in a variable."""
    module, variables = frame.f_globals.get("__name__", ""), frame.f_locals
    if module.startswith("opreg.runtime") and (op := variables.get("op") or variables.get("name")):
        return str(op)
    code = frame.f_code
    return f"{module}.{getattr(code, 'co_qualname', code.co_name)}"  # from Python 3.11


def _hashes(x: Tensor) -> list[int]:
    factors = torch.arange(1, x.shape[-1] + 1, device=x.device) ** 3 * 0x2545F4914F6CDD1D | 1
    return (bits(x.detach().float()) * factors).sum(-1).flatten().tolist()
