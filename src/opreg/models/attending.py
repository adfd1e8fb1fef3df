"""Attention inside a model, by `fused.attention`: grouped heads as they are, and often no mask."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from opreg import fused
from opreg.blocks.references import matmul_dtype
from opreg.core import torch_private
from opreg.core.tensors import PLAIN
from opreg.models.eager import formula_of
from opreg.models.recompute import as_in_forward
from opreg.models.stock import is_own
from opreg.operators.attention.direct import MAX_SOFTCAP
from opreg.runtime.direct.dispatch import device_with_kernel

INTERFACE = "ALL_ATTENTION_FUNCTIONS"
LARGEST_HEAD = 256  # that the kernels take
Attend = Callable[..., tuple[Tensor, Tensor | None]]  # a function of that interface


class Mask:
    """Stands where a layer takes `attention_mask`, and does the attending.

    Wrappers that cast or move a layer's arguments pass it on as it is, so it must be no dataclass.
    """

    def attend(
        self, stock: Attend, module: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError


class Spans(Mask):
    """Which keys each query sees, in the terms of `fused.attention`.

    Its maker has made sure that `fused.attention` can stand in for the layer's attention function.
    Only `window` limits the distance: like `sdpa`, this ignores a layer's `sliding_window`.
    """

    def __init__(
        self,
        *,
        cu_seqlens: Tensor | None = None,  # counts on from one row of the batch to the next
        key_starts: Tensor | None = None,
        key_lengths: Tensor | None = None,
        mask: Tensor | None = None,  # `[batch, 1, 1, keys]`, for padding of any other shape
        causal: bool = True,
        window: int | None = None,
    ) -> None:
        self.cu_seqlens, self.key_starts, self.key_lengths = cu_seqlens, key_starts, key_lengths
        self.mask, self.causal, self.window = mask, causal, window

    def attend(
        self, stock: Attend, module: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, None]:
        arguments, batch = vars(self) | terms_of(stock, module, options), q.shape[0]
        if self.cu_seqlens is None or batch == 1:
            return _fused(q, k, v, **arguments)
        in_one_row = (
            each.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for each in (q, k, v)
        )
        return _fused(*in_one_row, **arguments)[0][0].unflatten(0, (batch, -1)), None


def attend(
    stock: Attend,
    /,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """What `stock` gives for the rest: `[batch, tokens, heads, size]`, and perhaps the weights."""
    q, k, v, mask = query, key, value, attention_mask  # which a layer may give by those names
    if isinstance(mask, Mask):
        return mask.attend(stock, module, q, k, v, options)
    if (
        type(q) is type(k) is type(v) is Tensor
        and (mask is None or type(mask) is Tensor)
        and _is_faster(stock, module, q, v, mask)
        and can_stand_in(stock, module, options)
        and not torch_private.is_transforming()
    ):
        return _fused(q, k, v, mask=mask, **terms_of(stock, module, options))
    return stock(module, q, k, v, mask, **options)


def terms_of(stock: Attend, module: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The `scale`, and the `softcap` or `sinks`, with which `fused.attention` does as `stock`."""
    formula = None if is_sdpa(stock) else formula_of(stock)
    return {"scale": options.get("scaling"), **(formula.terms(module, options) if formula else {})}


def can_stand_in(stock: Attend, module: Any, options: dict[str, Any]) -> bool:
    """Eager attention that `sdpa` could have done was somebody's choice, which stands."""
    if options.get("dropout") or options.get("output_attentions"):
        return False
    if is_sdpa(stock):
        others = (options[name] for name in _other_options(stock).intersection(options))
        return all(each is None or each is False for each in others)
    terms = terms_of(stock, module, options)
    has_term = type(terms.get("sinks")) in PLAIN or 0 < (terms.get("softcap") or 0) <= MAX_SOFTCAP
    return has_term and terms["scale"] is not None


def is_sdpa(function: Any) -> bool:
    return is_own(function, "transformers.integrations.sdpa_attention")


@as_in_forward
def kernel_device(module: Any) -> str | None:
    """The type of device where our kernels attend, unless somebody has chosen other ones."""
    if torch_private.is_attention_chosen() or torch_private.is_attention_patched():
        return None
    return device_with_kernel("attention")


def gains_from_kernel(dtype: torch.dtype, size: int, queries: int) -> bool:
    """Over `sdpa` with a mask. For one query, cuDNN would also plan each new length."""
    return dtype.itemsize == 2 and size <= (LARGEST_HEAD if queries == 1 else 128)


@dataclass(frozen=True)
class Interface:
    """transformers' attention interface, for a layer's own code to find `attend` in."""

    file: Any

    def get_interface(self, *args: Any, **kwargs: Any) -> Attend:
        return partial(attend, getattr(self.file, INTERFACE).get_interface(*args, **kwargs))

    def __getitem__(self, name: str) -> Attend:
        return partial(attend, getattr(self.file, INTERFACE)[name])

    def __contains__(self, name: str) -> bool:
        return name in getattr(self.file, INTERFACE)

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(self.file, INTERFACE), name)


def _fused(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> tuple[Tensor, None]:
    return fused.attention(q, k, v, **arguments).transpose(1, 2).contiguous(), None


def _is_faster(stock: Attend, module: Any, q: Tensor, v: Tensor, mask: Any) -> bool:
    """Whether `fused.attention` gains on a call that came with transformers' own mask."""
    if not is_sdpa(stock):
        takes = formula_of(stock) is not None and (mask is None or mask.is_floating_point())
        return takes and _hides_weights(module)
    queries = q.shape[2]
    if mask is None:
        takes = queries == 1
    else:
        takes = mask.dtype is torch.bool and mask.dim() == 4 and mask.shape[1] == 1
    return (
        takes
        and gains_from_kernel(matmul_dtype(q), max(q.shape[3], v.shape[3]), queries)
        and kernel_device(module) == q.device.type
    )


@as_in_forward
def _hides_weights(module: Any) -> bool:
    """transformers collects the attention's weights with hooks."""
    return torch_private.is_bare(module)


@cache
def _other_options(sdpa: Any) -> frozenset[str]:
    """Every name by which it could read an option, such as `softcap`, that changes the result."""
    code = sdpa.__code__
    names = {name for name in code.co_varnames + code.co_consts if isinstance(name, str)}
    return frozenset(names - {"dropout", "scaling", "is_causal"})
