"""The model around a stack: it tells the stack its labels, and takes the packed tokens' loss."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opreg.core.torch_private import children_of, is_bare
from opreg.models.padding import request
from opreg.models.padding.masks import cache_in
from opreg.models.padding.padded import is_packed
from opreg.models.padding.request import Labels, setting
from opreg.models.stock import Unknown, is_own, names_in, rebound
from opreg.models.swap import linear_terms

_BALANCE = "load_balancing_loss_func"


def projection_of(model: Any) -> Any:
    """The weight and bias of `lm_head`, if nothing else lies between the stack and the loss."""
    children = children_of(model)
    return linear_terms(children.get("lm_head")) if len(children) == 2 else None


def is_overheard(model: Any) -> bool:
    """Whether a model inside it has hooks. They would get hidden states that the loss bypasses."""
    inner = [it for it in children_of(model).values() if hasattr(type(it), "get_input_embeddings")]
    return any(not is_bare(each) or is_overheard(each) for each in inner)


def with_packed_balance(forward: Any, file: Any) -> Any:
    """A copy of `forward` whose auxiliary loss takes packed router logits, or else `None`."""
    if _BALANCE not in names_in(forward) or not _skips_masked(getattr(file, _BALANCE, None)):
        return None
    try:
        return rebound(forward, {_BALANCE: partial(_balance, file)})
    except Unknown:
        return None


@cache
def _skips_masked(balance: Any) -> bool:
    if not is_own(balance, home := getattr(balance, "__module__", "")):
        return False
    if not home.startswith("transformers.models.") or balance.__code__.co_argcount != 4:
        return False
    logits = torch.arange(24.0, device="cpu").mul(7).sin().view(6, 4)
    mask = torch.tensor([[1, 1, 0], [0, 1, 1]], device="cpu")
    real = logits[mask.flatten() == 1]
    try:
        padded, packed = balance((logits,), 4, 2, mask), balance((real,), 4, 2, mask.new_ones(1, 4))
    except Exception:
        return False
    return bool(torch.isclose(padded, packed))


def _balance(file: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and isinstance(args[0], tuple) and args[0] and all(map(is_packed, args[0])):
        packing, mask = args[0][0].rows.packing, args[3]
        if isinstance(mask, Tensor) and mask.shape == packing.shape:
            args = tuple(each.rows.hidden for each in args[0]), *args[1:3], packing.pack(mask)
    return getattr(file, _BALANCE)(*args, **kwargs)


def call_with_labels(
    forward: Any,
    balanced: Any,
    model: Any,
    stand_in: Any,
    given: Tensor,
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    """`forward(stand_in, *args, **kwargs)`, where the stand-in has the fused loss."""
    shifted, terms = kwargs.get("shift_labels"), projection_of(model)
    given, keeps = given if shifted is None else shifted, kwargs.get("logits_to_keep", 0)
    if type(given) is not Tensor:
        return forward(stand_in, *args, **kwargs)
    if type(keeps) is not int or keeps or "lm_head" not in vars(stand_in) or is_overheard(model):
        terms = None
    stand_in.loss_function = partial(_loss, stand_in.loss_function)
    labels = Labels(
        given,
        is_shifted=shifted is not None,
        ignored=kwargs.get("ignore_index", -100),
        head=[each for each in terms or () if each is not None],
        has_no_cache=len(args) < 3 and not kwargs.get("use_cache") and cache_in(kwargs) is None,
        balances=balanced is not None,
    )
    with setting(request.labels, labels):
        return (balanced or forward)(stand_in, *args, **kwargs)


def _loss(
    loss: Callable[..., Tensor], /, logits: Any, labels: Any, *args: Any, **kwargs: Any
) -> Tensor:
    told, shifted = request.labels.get(), kwargs.get("shift_labels")
    given = labels if shifted is None else shifted
    if told is None or given is not told.given or len(args) > 1 or not is_packed(logits):
        return loss(logits, labels, *args, **kwargs)
    if shifted is None:
        shifted = functional.pad(labels[:, 1:], (0, 1), value=told.ignored)
    packed = {"shift_labels": logits.rows.packing.pack(shifted), "packed_from": given}
    return loss(logits.rows.hidden, labels, *args, **kwargs | packed)
