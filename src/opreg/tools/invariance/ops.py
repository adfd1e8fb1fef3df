"""For each op that sums: a token's result has the same bits in a batch of any size and layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import compress
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import opreg
from opreg import fused
from opreg.core.geometry import WORDS
from opreg.operators.attention.step import attention_step
from opreg.operators.attention.step.reference import Step

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Scale(NamedTuple):
    """The sizes of a check. A card's cross each boundary between shape classes."""

    tokens: int
    batches: Sequence[int]
    hidden: int
    long: int  # a row of several tiles
    slots: int  # values that are added to one place


ON_CARD = Scale(4200, (*range(1, 600), *range(600, 4200, 17)), 2048, 50_001, 75)
SIMULATED = Scale(10, (1, 7), 96, 8200, 3)


class Maker(NamedTuple):
    scale: Scale
    dtype: torch.dtype
    device: str

    def tokens(self, *shape: int) -> Tensor:
        return self.shared(self.scale.tokens, *shape)

    def shared(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device).to(self.dtype)

    def weights(self, *shape: int) -> Tensor:
        return self.shared(*shape) * shape[-1] ** -0.5


Call = tuple[Callable[..., Any], Sequence[Tensor]]  # of tensors that have a row for each token


class Property(NamedTuple):
    op: str
    name: str
    make: Callable[[Maker], Call]
    any_layout: bool = True

    def __str__(self) -> str:
        return f"{self.op}, {self.name}"


def _linear(width: int, has_bias: bool, new: Maker) -> Call:
    hidden = new.scale.hidden
    width = max(3, width * hidden // ON_CARD.hidden)
    weight, bias = new.weights(width, hidden), new.shared(width) if has_bias else None

    def linear(x: Tensor) -> Tensor:
        # With a bias, PyTorch calls `addmm` for some layouts, and `mm` and `add` for others.
        return functional.linear(x[:, None], weight, bias)

    return linear, [new.tokens(hidden)]


def _added(new: Maker) -> Call:
    weight = new.weights(new.scale.hidden, new.scale.hidden)
    terms = [new.tokens(new.scale.hidden) for _ in range(2)]
    return lambda x, residual: torch.addmm(residual, x, weight, alpha=0.3), terms


def _batched(new: Maker) -> Call:
    return torch.bmm, [new.tokens(2, 80), new.tokens(80, 24)]


def _vector(new: Maker) -> Call:
    return partial(torch.mv, vec=new.shared(new.scale.hidden)), [new.tokens(new.scale.hidden)]


def _rowwise(function: Callable[[Tensor], Any], is_long: bool, new: Maker) -> Call:
    return function, [new.tokens(new.scale.long if is_long else new.scale.hidden - 8)]


def _slots(function: Callable[[Tensor], Any], new: Maker) -> Call:
    return function, [new.tokens(6, new.scale.hidden)]


def _norm(function: Callable[..., Any], terms: int, is_long: bool, new: Maker) -> Call:
    width = new.scale.long // 4 if is_long else new.scale.hidden
    weight = new.shared(width)
    return lambda *xs: function(*xs, weight), [new.tokens(width) for _ in range(terms)]


def _layer_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, weight)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight)


def _rotary(new: Maker) -> Call:
    norms = {"q_weight": new.shared(128), "k_weight": new.shared(128)}

    def rotary(q: Tensor, k: Tensor, tables: Tensor) -> tuple[Tensor, Tensor]:
        return fused.rotary(q[:, :, None], k[:, :, None], *tables.split(1, 1), **norms)  # type: ignore[arg-type]

    return rotary, [new.tokens(4, 128), new.tokens(2, 128), new.tokens(2, 128)]


def _tied(function: Callable[[Tensor], Any], width: int, new: Maker) -> Call:
    return function, [(new.tokens(width) * 2).round() / 3]


def _experts(new: Maker) -> Call:
    hidden, inner = new.scale.hidden, new.scale.hidden // 3 // 16 * 16
    matrices = new.weights(8, 2 * inner, hidden), new.weights(8, hidden, inner)
    weights, ids = new.tokens(8).softmax(-1).topk(3)

    def experts(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return fused.moe_experts(x, ids, weights, *matrices)

    return experts, [new.tokens(hidden), ids, weights]


def _index_add(new: Maker) -> Call:
    def add_slots(x: Tensor) -> Tensor:
        tokens = torch.arange(len(x), device=x.device).repeat(x.shape[1])
        return torch.zeros_like(x[:, 0]).index_add_(0, tokens, x.transpose(0, 1).flatten(0, 1))

    return add_slots, [new.tokens(new.scale.slots, 64)]


def _scatter_add(new: Maker) -> Call:
    def add(x: Tensor, places: Tensor) -> Tensor:
        return x.new_zeros(len(x), 3).scatter_add_(1, places, x)

    return add, [new.tokens(new.scale.slots), new.tokens(new.scale.slots, 3).argmax(-1)]


def _attention(new: Maker) -> Call:
    """Each "token" is a sequence, which gets more padding on its left in a larger batch."""

    def attend(x: Tensor) -> Tensor:
        padding, q = len(x) % 7 * 5, x[:, :, -2:]
        k = functional.pad(x, (0, 0, padding, 0), value=1.0)
        mask = torch.arange(k.shape[2], device=x.device) >= padding
        return functional.scaled_dot_product_attention(q, k, k, mask.expand(1, 1, 2, -1))

    return attend, [new.tokens(1, new.scale.slots, 64)]


def _step(new: Maker) -> Call:
    """Each "token" has a cache of its own, whose keys a small batch splits among programs."""
    capacity, weights = 8 * new.scale.slots, new.shared(2, 64)

    def step(qkv: Tensor, cache: Tensor, tables: Tensor, lengths: Tensor) -> Tensor:
        heads, caches = qkv.split([2, 1, 1], 1), (cache.clone(), cache.clone())
        arrivals = qkv.new_zeros(2 * len(qkv), dtype=torch.int32)
        given: Any = *heads, *caches, lengths, None, *tables.unbind(1), *weights, None, arrivals
        return attention_step(*Step(*given))

    lengths = capacity - new.tokens(capacity // 4).argmax(1)
    return step, [new.tokens(4, 64), new.tokens(1, capacity, 64), new.tokens(2, 64), lengths]


def _filtered(new: Maker) -> Call:
    def scores(x: Tensor) -> Tensor:
        generator = torch.Generator(x.device)
        return fused.sample(x, top_p=0.9, generator=generator, return_scores=True)[1]

    return scores, [new.tokens(3 * new.scale.hidden)]


def _losses(loss: Callable[..., Tensor], new: Maker) -> Call:
    logits = new.tokens(new.scale.long)
    return partial(loss, reduction="none"), [logits, logits[:, :50].argmax(1)]


def _log_probabilities(new: Maker) -> Call:
    """In odd batches by way of the logits, as in generation, and in even ones as in training."""
    weight = new.weights(4 * new.scale.hidden + 8, new.scale.hidden)

    def score(x: Tensor, tokens: Tensor) -> Tensor:
        if len(x) % 2:
            return (
                functional.linear(x, weight).float().log_softmax(1).gather(1, tokens[:, None])[:, 0]
            )
        return fused.token_logprobs(x, weight, tokens)[0]

    return score, [new.tokens(new.scale.hidden), new.tokens(50).argmax(1)]


def _pointwise(x: Tensor) -> Tensor:
    y = functional.gelu(x, approximate="tanh") * functional.silu(x) + (x / 3).tanh()
    return torch.addcmul(y.cos(), x.sigmoid(), (x * x + 1).rsqrt()).add(x.exp().pow(2), alpha=0.3)


def _properties() -> Iterator[Property]:
    yield Property("mm", "a linear layer", partial(_linear, 2048, False))
    yield Property("mm", "a head", partial(_linear, 8200, False), any_layout=False)
    yield Property("mm", "a router", partial(_linear, 16, False), any_layout=False)
    yield Property("addmm", "with a bias", partial(_linear, 1024, True))
    yield Property("addmm", "onto a residual", _added, any_layout=False)
    yield Property("bmm", "a matrix for each token", _batched)
    yield Property("mv", "a gate", _vector, any_layout=False)
    for is_long, name in ((False, "rows of one tile"), (True, "long rows")):
        for op in ("sum", "mean", "softmax", "log_softmax"):
            yield Property(
                op, name, partial(_rowwise, partial(getattr(torch, op), dim=-1), is_long)
            )
        yield Property("layer_norm", name, partial(_norm, _layer_norm, 1, is_long))
        yield Property("fused_rms_norm", name, partial(_norm, fused.rms_norm, 1, is_long))
    yield Property("add_rms_norm", "with a residual", partial(_norm, fused.add_rms_norm, 2, False))
    yield Property("rms_norm", "PyTorch's", partial(_norm, _rms_norm, 1, False))
    yield Property("sum", "over slots", partial(_slots, lambda x: x.sum(1)))
    yield Property("mean", "over two dims", partial(_slots, lambda x: x.mean((1, 2))))
    yield Property("moe_sum", "over slots", partial(_slots, opreg.moe_sum))
    yield Property("rotary", "with norms", _rotary)
    yield Property("swiglu", "of two halves", partial(_rowwise, fused.swiglu, False))
    yield Property("geglu", "of two halves", partial(_rowwise, fused.geglu, False))
    for width in (60, 2000):
        yield Property("topk", f"ties among {width}", partial(_tied, lambda x: x.topk(6), width))
    for normalize in (False, True):
        route = partial(fused.moe_route, top_k=6, normalize=normalize, dtype=torch.float32)
        yield Property("moe_route", f"{normalize=}", partial(_tied, route, 60), any_layout=False)
    yield Property("moe_unpermute", "after the experts", _experts)
    yield Property("index_add", "over slots", _index_add)
    yield Property("scatter_add", "within rows", _scatter_add)
    yield Property("attention", "padded on the left", _attention, any_layout=False)
    yield Property("attention_step", "with norms", _step, any_layout=False)
    yield Property("sample", "the scores after top-p", _filtered)
    yield Property("nll_loss", "of each token", partial(_losses, functional.cross_entropy))
    yield Property("cross_entropy", "of each token", partial(_losses, fused.cross_entropy))
    yield Property("score_logits", "as log_softmax", _log_probabilities, any_layout=False)
    yield Property("pointwise", "a chain", partial(_rowwise, _pointwise, False))


PROPERTIES = tuple(_properties())


def _misaligned(x: Tensor) -> Tensor:
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def _transposed(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[::-1]).permute(*reversed(range(x.dim()))).copy_(x)


def _apart(x: Tensor) -> Tensor:
    return torch.stack((x, x), 1)[:, 0]


LAYOUTS = {"misaligned": _misaligned, "transposed": _transposed, "spaced": _apart}


def bits(x: Tensor) -> Tensor:
    return x.contiguous().view(WORDS[x.itemsize])


@torch.no_grad()
def difference(of: Property, dtype: torch.dtype, device: str, scale: Scale) -> str | None:
    """The first batch in which some token has other bits than among all of them."""
    with torch.random.fork_rng([] if device == "cpu" else [0], device_type=device):
        torch.manual_seed(0)
        function, tensors = of.make(Maker(scale, dtype, device))

    def results(*rows: Tensor) -> list[Tensor]:
        result = function(*rows)
        return [*map(bits, [result] if isinstance(result, Tensor) else result)]

    whole, random = results(*tensors), Random(0)
    if (whole[0] == whole[0][:1]).all():
        return "every token has one result, such as NaN, so its bits would prove nothing"
    trials = [(size, "dense") for size in scale.batches]
    trials += [(scale.batches[-1] // 2 | 1, name) for name in LAYOUTS if of.any_layout]
    verdicts = []  # on the device, which is waited for only once
    for size, layout in trials:
        start = random.randrange(scale.tokens - size + 1)
        rows = [LAYOUTS.get(layout, Tensor.clone)(each[start : start + size]) for each in tensors]
        pairs = zip(results(*rows), whole)
        differs = [(found != due[start : start + size]).any() for found, due in pairs]
        verdicts.append(reduce(torch.logical_or, differs))
    wrong = list(compress(trials, torch.stack(verdicts).tolist()))
    if not wrong:
        return None
    size, layout = wrong[0]
    return (
        f"bits differ in {len(wrong)} of {len(trials)} batches, first in a {layout} one of {size}"
    )
