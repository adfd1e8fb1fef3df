"""A short script that repeats a call, on random values in the ranges of its tensors."""

from __future__ import annotations

import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opreg.core.describe import specs_of
from opreg.core.op import Op
from opreg.core.torch_private import schema_of
from opreg.runtime.checks.aside import Call

LARGEST = 6e4  # fits fp16. Values beyond it are masks, most often.
LONGEST_LITERAL = 512
_INDICES = (torch.int32, torch.int64)


def reproducing(op: Op, overload: str, call: Call, options: dict[str, Any]) -> str:
    tensors: dict[int, tuple[str, Tensor]] = {}

    def text(value: Any) -> str:
        if isinstance(value, Tensor):
            return tensors.setdefault(id(value), (f"x{len(tensors)}", value))[0]
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float({str(value)!r})"
        return repr(str(value) if isinstance(value, torch.device | Path) else value)

    module, function, keywords = _callee(op, overload, call)
    arguments = list(map(text, call.args))
    arguments += [f"{name}={text(value)}" for name, value in zip(keywords, call.kwargs.values())]
    kept = {name: options[name] for name in ("backend", "simulate", "configs") if name in options}
    scope = kept | {"include": [op.name], "force": True, "verify": "strict"}
    return "\n".join(
        [
            "import torch",
            f"import {module}",
            *_declaration_of(op),
            "",
            *_global_state(),
            *_assignments(dict(tensors.values()), may_agree=not op.overloads),
            f"with opreg.use({', '.join(f'{key}={text(each)}' for key, each in scope.items())}):",
            f"    {function}({', '.join(arguments)})\n",
        ]
    )


def _callee(op: Op, overload: str, call: Call) -> tuple[str, str, list[str]]:
    """The module to import, the function to call, and its names for the call's keywords."""
    if overload:
        parameters = schema_of(overload).arguments
        keywords = [each.name for each in parameters if each.kwarg_only]
        if "out" in call.kwargs:
            output = next(each.name for each in parameters if each.is_out)
            keywords = [output if name == "out" else name for name in call.kwargs]
        # Python can pass a number for a tensor only by way of the overload for scalars.
        has_number = any(
            isinstance(value, int | float) and "Tensor" in str(parameter.type)
            for parameter, value in zip(parameters, call.args)
        )
        name, _, variant = overload.partition(".")
        function = name if has_number else f"{name}.{variant or 'default'}"
        return "opreg", f"torch.ops.aten.{function}", keywords
    if op.name == "moe_sum":
        return "opreg", "opreg.moe_sum", [n.replace("out", "output") for n in call.kwargs]
    if op.overloads:
        return "opreg", f"opreg.{op.name}", list(call.kwargs)
    is_fused = getattr(call.native, "__module__", "").startswith("opreg.fused")
    module = "opreg.fused" if is_fused else "opreg.distributed"
    return module, f"torch.ops.opreg.{op.name}", []  # which has no `out`


def _declaration_of(op: Op) -> list[str]:
    if op.default is None:
        return []
    if op.plan.__module__ == "__main__":
        return [f"# Declare your op {op.name!r} here, as your script does."]
    beside_program = f"import sys; sys.path.append({str(Path(sys.path[0]).absolute())!r})"
    return [beside_program, f"import {op.plan.__module__}  # declares the op"]


def _global_state() -> list[str]:
    lines = ["torch.manual_seed(0)"]
    if torch.are_deterministic_algorithms_enabled():
        lines.append("torch.use_deterministic_algorithms(True)")
    if torch.get_default_dtype() != torch.float32:
        lines.append(f"torch.set_default_dtype({torch.get_default_dtype()})")
    return lines


def _assignments(tensors: dict[str, Tensor], may_agree: bool) -> list[str]:
    """Indices that must agree, as a permutation and its inverse do, cannot be drawn at random."""
    lines = {name: f"{name} = {_random_like(tensor)}" for name, tensor in tensors.items()}
    indices = {name: each for name, each in tensors.items() if each.dtype in _INDICES}
    if may_agree and len(indices) > 1:
        for name, each in indices.items():
            if each.is_contiguous() and 0 < each.numel() <= LONGEST_LITERAL:
                lines[name] = f"{name} = torch.tensor({each.tolist()}){_moved_as(each)}"
            else:
                lines[name] += "  # random: if it must agree with other indices, load your own"
    return list(lines.values())


def _moved_as(tensor: Tensor) -> str:
    return f".to({tensor.device.type!r}, {tensor.dtype})"


def _random_like(tensor: Tensor) -> str:
    (spec,) = specs_of([tensor], [])
    offset = spec.misalignment // tensor.itemsize
    values = _random_values(tensor.cpu(), offset + spec.span, spec.contiguous and not offset)
    layout = f"{list(spec.shape)}, {list(spec.strides)}, {offset}"
    return f"{values}{_moved_as(tensor)}.as_strided({layout})"


def _random_values(tensor: Tensor, count: int, is_dense: bool) -> str:
    """Indices stay within range, and those that were distinct or in order are so again."""
    if tensor.is_complex() or not tensor.numel():
        return f"torch.randn({count})"
    if tensor.is_floating_point():
        finite = tensor.float().nan_to_num(0, LARGEST, -LARGEST).clamp(-LARGEST, LARGEST)
        low, high = finite.min().item(), finite.max().item()
        return f"torch.empty({count}).uniform_({low:.6g}, {high:.6g})"
    flat = tensor.flatten().long()
    low, end = int(flat.min()), min(int(flat.max()) + 1, 2**63 - 1)
    values = f"torch.randint({min(low, end - 1)}, {end}, [{count}])"
    if is_dense and 1 < count <= end - low < 2**24 and len(flat.unique()) == count:
        values = f"(torch.randperm({end - low})[:{count}] + {low})"
    is_ordered = is_dense and count > 2 and bool((flat.diff() >= 0).all())
    return f"{values}.sort().values" if is_ordered else values
