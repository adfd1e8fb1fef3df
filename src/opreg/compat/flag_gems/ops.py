"""`flag_gems.ops`: a function for each form of the aten ops that opreg has, such as `sum_dim_out`.

Each is PyTorch's own, called with that op patched, so gradients work and opreg routes it as usual.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg.compat.flag_gems.names import OneOp, function_of, ops_called
from opreg.runtime import scopes

aten = torch.ops.aten

# FlagGems' functions that are not PyTorch's of the same name.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "softmax": lambda x, dim, half_to_float=False, **out: aten._softmax(
        x, dim, half_to_float, **out
    ),
    "log_softmax": lambda x, dim, half_to_float=False, **out: aten._log_softmax(
        x, dim, half_to_float, **out
    ),
    "softmax_backward": aten._softmax_backward_data,
    "log_softmax_backward": aten._log_softmax_backward_data,
    "layer_norm": lambda x, normalized_shape, weight=None, bias=None, eps=1e-5: (
        torch.native_layer_norm(x, normalized_shape, weight, bias, eps)
    ),
    "layer_norm_backward": aten.native_layer_norm_backward,
    "rms_norm": lambda x, normalized_shape, weight, eps=1e-5: functional.rms_norm(
        x, normalized_shape, weight, eps
    ),
    "cumsum": lambda x, dim=1, **options: torch.cumsum(x, dim, **options),
    "dropout": lambda x, p, train=True: torch.native_dropout(x, p, train),
    "gather": lambda x, dim, index, out=None, sparse_grad=False: torch.gather(
        x, dim, index, out=out, sparse_grad=sparse_grad
    ),
    "nll_loss_forward": lambda x, target, weight=None, reduction=1, ignore_index=-100: (
        aten.nll_loss_forward(x, target, weight, reduction, ignore_index)
    ),
    "scaled_dot_product_attention": functional.scaled_dot_product_attention,
    "sum": lambda x, dim=None, keepdim=False, **options: torch.sum(x, dim, keepdim, **options),
    "fill": aten.fill,
    "index": aten.index,
    "to_copy": aten._to_copy,
}
# Its names for keywords, where they are not PyTorch's.
_KEYWORDS = {"mini": "min", "maxi": "max", "max_value": "max", "gen": "generator"}
# What it also takes by position, after so many arguments.
_POSITIONAL = {
    "addcdiv": (3, "value"),
    "baddbmm": (3, "beta alpha"),
    "div": (2, "rounding_mode"),
    "index_add": (4, "alpha"),
    "round": (1, "decimals"),
    "rsub": (2, "alpha"),
    "scatter": (4, "reduce"),
    "where": (3, "out"),
    **dict.fromkeys(("bmm", "true_divide"), (2, "out")),
    **dict.fromkeys(("exp", "expm1", "hardsigmoid", "hardswish", "log10", "log1p"), (1, "out")),
}


def __getattr__(name: str) -> Callable[..., Any]:
    ops = set() if name.startswith("__") else ops_called(name)
    if not ops or (function := _pytorchs(function_of(name))) is None:
        raise AttributeError(
            f"opreg's stand-in for flag_gems has no {name!r}, as opreg has no such op; "
            "call PyTorch's function"
        )
    return partial(_call, name, ops, function)


def _pytorchs(name: str) -> Callable[..., Any] | None:
    """The public ones come first, as they take numbers and single dims in more places."""
    return _FUNCTIONS.get(name) or next(
        (getattr(home, name) for home in (torch, Tensor, aten) if hasattr(home, name)), None
    )


def _call(
    name: str, ops: set[str], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    kwargs = {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    count, keywords = _POSITIONAL.get(function_of(name).strip("_"), (len(args), ""))
    kwargs |= zip(keywords.split(), args[count:], strict=len(args) > count + len(keywords.split()))
    for optional in ("out", "reduce"):  # for which PyTorch has other overloads
        if kwargs.get(optional) is None:
            kwargs.pop(optional, None)
    with _patched(ops):
        return function(*args[:count], **kwargs)


def _patched(ops: set[str]) -> Any:
    live = scopes.active()
    selected = live.selected if live else frozenset()
    return nullcontext() if ops <= selected else scopes.use(include=map(OneOp, ops | selected))
