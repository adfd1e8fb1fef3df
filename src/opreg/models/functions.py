"""Any layer that calls a norm or the loss of `torch.nn.functional`, as BERT's and nanoGPT's do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrize import is_parametrized

from opreg import fused
from opreg.blocks.references import FLOATS
from opreg.core.tensors import PLAIN
from opreg.models.contained import instructions_of
from opreg.models.recompute import as_in_forward
from opreg.models.stock import is_own, names_in, rebound, undecorated
from opreg.models.swap import Swap, autocast_dtype
from opreg.models.tracing import Reads
from opreg.runtime import invariance, scopes
from opreg.runtime.direct.dispatch import is_plain, run

LARGE = 2**22  # elements, below which a call from Python costs more than a kernel gains


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
        out, *statistics = run(
            "layer_norm", torch.native_layer_norm, x, x, shape, weight, bias, eps
        )
        ctx.shape = shape
        ctx.save_for_backward(x, *statistics, weight, bias)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *rest = ctx.saved_tensors
        needed = [ctx.needs_input_grad[place] for place in (0, 2, 3)]
        native, args = torch.ops.aten.native_layer_norm_backward, (x, ctx.shape, *rest, needed)
        if torch.is_grad_enabled() or not is_plain([grad], None):  # as for a second derivative
            of_x, of_weight, of_bias = native(grad, *args)
        else:
            of_x, of_weight, of_bias = run("layer_norm_backward", native.default, grad, grad, *args)
        return of_x, None, of_weight, of_bias, None


def _is_for_kernel(x: Tensor, *parameters: Any) -> bool:
    """Whether a norm is left with nothing to cast or broadcast."""
    given = [each for each in parameters if each is not None]
    return (
        all(type(each) in PLAIN and each.dtype is x.dtype for each in given)
        and all(each.device == x.device for each in given)
        and (x.dtype is torch.float32 or autocast_dtype(x) is None)
        and is_plain([x, *given], None)
    )


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if not isinstance(normalized_shape, tuple | list) or not _is_for_kernel(input, weight, bias):
        return None
    return _LayerNorm.apply(input, list(normalized_shape), weight, bias, eps)


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Tensor | None:
    # The default epsilon varies with the release and the device.
    if weight is None or eps is None or not _is_for_kernel(input, weight):
        return None
    is_last = normalized_shape in (input.shape[-1:], [*input.shape[-1:]])
    return fused.rms_norm(input, weight, eps) if is_last else None


def _cross_entropy(
    input: Tensor, target: Tensor, weight: Any = None, *deprecated: Any, **options: Any
) -> Tensor | None:
    has_classes = type(target) is Tensor and target.dtype is torch.int64 and target.dim() == 1
    is_usual = not deprecated and options.keys() <= {"ignore_index", "reduction", "label_smoothing"}
    is_usual &= options.get("reduction", "mean") in ("mean", "sum", "none")
    if not (has_classes and is_usual and input.dim() == 2 and len(input) == len(target)):
        return None
    loss = fused.cross_entropy(input, target, class_weight=weight, **options)
    return loss if autocast_dtype(input) else loss.to(input.dtype)


# Each returns `None` for a call that is to go to PyTorch.
_FUSED: dict[str, Callable[..., Tensor | None]] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "cross_entropy": _cross_entropy,
}


def _has_large_input(args: Sequence[Any]) -> bool:
    x = args[0] if args else None
    least = 0 if invariance.is_on else LARGE  # as the two round differently
    return type(x) is Tensor and x.numel() >= least and x.dtype in FLOATS and not x.is_nested


class _Functional:
    """`torch.nn.functional`, for one module's call."""

    def __init__(self, left: Sequence[str]) -> None:
        self._left = left

    def __getattr__(self, name: str) -> Any:
        stock = getattr(functional, name)
        if name not in _FUSED or name in self._left or not is_own(stock, functional.__name__):
            return stock

        def call(*args: Any, **kwargs: Any) -> Any:
            if _has_large_input(args) and (result := _FUSED[name](*args, **kwargs)) is not None:
                return result
            return stock(*args, **kwargs)

        return call


class Calling(Swap):
    """Its own code runs, and finds those functions fused."""

    @classmethod
    def guesses(cls, module: Any) -> Iterator[tuple[Any, ...]]:
        # `remove_parametrizations` needs the class that it made.
        if _calls_in(type(module).forward) and not is_parametrized(module):
            yield ()

    def confirm(self, module: Any, reads: Reads) -> None:
        self.watched, forward = self.watched[:1], self.stock.forward
        self.hands_input_on = is_own(forward, nn.LayerNorm.__module__)
        aliases, names = zip(*_calls_in(forward))
        self.names = [name for name in _FUSED if name in names]
        self.alone = rebound(forward, dict.fromkeys(aliases, _Functional(left=())))
        # `enable` reaches the norms' kernels from C++, which is sooner.
        norms = "layer_norm", "rms_norm"
        self.enabled = rebound(forward, dict.fromkeys(aliases, _Functional(left=norms)))
        if "cross_entropy" not in self.names:
            self.enabled = forward

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.hands_input_on and not _has_large_input(args):
            return self.stock.forward(module, *args, **kwargs)
        return (self.enabled if _has_patched_norms(module) else self.alone)(module, *args, **kwargs)

    def subclass(self, base: type, **methods: Callable[..., Any]) -> type:
        kind = super().subclass(base, **methods)
        vars(self.entry)["__wrapped__"] = self.stock.forward  # where `torch.fx` finds the arguments
        return kind

    def why_not(self, module: Any) -> str | None:
        if self.stock.forward is nn.RMSNorm.forward and (
            module.weight is None or module.eps is None
        ):
            return "it has no weight, or no eps of its own; opreg.enable() serves it"
        return None

    def says(self, module: Any) -> str:
        attends = "scaled_dot_product_attention" in names_in(self.stock.forward)
        rest = "; opreg.enable() serves its attention" * attends
        names = " and ".join(self.names).replace("rms_norm", "rms_norm with a weight and eps")
        return f"{names}, of a large input{rest}"


def _calls_in(forward: Any) -> list[tuple[str, str]]:
    """Such as `("F", "layer_norm")`. A child may be named `layer_norm` too."""
    if not _FUSED.keys() & names_in(forward):
        return []
    function = undecorated(forward)
    steps = [each for each in instructions_of(function.__code__) if each.opname != "EXTENDED_ARG"]
    return [
        (owner.argval, attribute.argval)
        for owner, attribute in pairwise(steps)
        if owner.opname == "LOAD_GLOBAL"
        and function.__globals__.get(owner.argval) is functional
        and attribute.argval in _FUSED
    ]


@as_in_forward
def _has_patched_norms(module: Any) -> bool:
    scope = scopes.active()
    return bool(scope and scope.profile and "layer_norm" in scope.selected)
