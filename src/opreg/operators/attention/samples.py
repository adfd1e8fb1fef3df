"""Batches as models send them: padded, packed, causal, and decoding against a cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from inspect import signature
from math import inf, isqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from opreg.core.device import CompileError
from opreg.core.memory import is_out_of_memory
from opreg.core.tensors import tensors_in
from opreg.core.torch_private import aten_overload
from opreg.operators.attention import direct, reference
from opreg.operators.attention.aten import backward_arguments
from opreg.operators.attention.reference import Arguments
from opreg.runtime.registry import portable_ops
from opreg.runtime.samples import BF16, FP32, SHORT_NAMES, Case, Goal, Pace, Workloads, random

FILLED = (1.0, 0.45, 0.7, 0.52)  # shares of a padded batch's rows, so that a third is padding
DOCUMENTS = (0.31, 0.39, 0.62, 0.75, 0.9)  # where those of a packed row end


class Batch(NamedTuple):
    kind: str
    tokens: int
    size: int = 64
    batches: int = 1
    heads: int = 4
    key_heads: int = 0  # by default, as many
    dtype: torch.dtype = BF16

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.key_heads or self.heads} heads of {self.size}"
        return f"{self.kind}, {self.batches}x{self.tokens}, {heads} {SHORT_NAMES[self.dtype]}"

    def arguments(self) -> Arguments:
        def heads(tokens: int, count: int) -> Tensor:
            return random(self.batches, tokens, count, self.size, dtype=self.dtype).transpose(1, 2)

        k, v = (heads(self.tokens, self.key_heads or self.heads) for _ in range(2))
        if self.kind == "decoding":
            return Arguments(heads(1, self.heads), k.contiguous(), v.contiguous())
        mask, causal = self._mask(), self.kind == "causal"
        return Arguments(heads(self.tokens, self.heads), k, v, mask, causal=causal)

    def _mask(self) -> Tensor | None:
        if self.kind == "biased":
            return random(1, self.heads, self.tokens, self.tokens, dtype=self.dtype)
        key = torch.arange(self.tokens)
        shares = torch.tensor([FILLED[n % len(FILLED)] for n in range(self.batches)])
        lengths = (shares * self.tokens).ceil().view(-1, 1, 1, 1)
        document = (key[:, None] >= torch.tensor(DOCUMENTS) * self.tokens).sum(1)
        seen = {
            "padded": lambda: key < lengths,
            "left-padded": lambda: key >= self.tokens - lengths,
            "packed": lambda: (document[:, None] == document).expand(self.batches, 1, -1, -1),
        }.get(self.kind)
        return None if seen is None else seen() & (key <= key[:, None])


def _bytes_read(*args: Any) -> int:
    return sum(each.nbytes for each in tensors_in(args))


def _sdpa(*args: Any) -> Tensor:
    a = Arguments(*args)
    is_grouped = a.k.shape[1] != a.q.shape[1]
    return scaled_dot_product_attention(*a[:4], is_causal=a.causal, enable_gqa=is_grouped)


def _trained(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    inputs = [each.detach().requires_grad_() for each in args[:3]]
    with torch.enable_grad():
        out = _sdpa(*inputs, *args[3:])
    return out.detach(), *torch.autograd.grad(out, inputs, grad)


def _on_flash(function: Callable[..., Any], *args: Any) -> Any:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return function(*args)


def _training_arguments(batch: Batch) -> tuple[Any, ...]:
    a = batch.arguments()
    grad = torch.randn_like(a.q)
    if batch.kind == "left-padded" and a.mask is not None:  # no loss reaches the padding
        grad *= a.mask.any(3, keepdim=True)
    return grad, *a


def _as_called(batch: Batch, goal: Goal | Pace | None = None) -> Case:
    """Through `scaled_dot_product_attention`. All but decoding has its backward pass too."""
    op, name, function = "cudnn_attention_backward", f"{batch}, both passes", _trained
    build: Callable[[], tuple[Any, ...]] = partial(_training_arguments, batch)
    if batch.kind == "decoding":
        op, name, function, build = "cudnn_attention", str(batch), _sdpa, batch.arguments  # type: ignore[assignment]
    flash = partial(_on_flash, function) if batch.kind in ("causal", "decoding") else None
    return Case(op, name, function, build, _bytes_read, goal, function, flash=flash)


def _additive(batch: Batch) -> Arguments:
    a = batch.arguments()
    if a.mask is None or a.mask.dtype != torch.bool:
        return a
    return a._replace(mask=torch.where(a.mask, 0, -inf).to(batch.dtype))


def _saved(batch: Batch) -> tuple[Any, ...]:
    a = _additive(batch)
    return torch.randn_like(a.q), *reference.forward(a), False, *a


def _for_overload(op: str, batch: Batch) -> tuple[Any, ...]:
    """The arguments of an aten op. For a backward one, with what its forward pass would save."""
    a, (backend, _, direction) = _additive(batch), op.partition("_attention")
    bias = a.mask if a.mask is None else a.mask.expand(*a.q.shape[:3], -1)
    own = {"cudnn": (bias, True), "efficient": (bias, True), "overrideable": (bias,)}
    given = *a[:3], *own.get(backend, ()), 0.0, a.causal
    if not direction:
        return given
    out, lse = reference.forward(a)
    lse = lse if bias is None else lse + bias.amax(3)
    saved = out, lse[..., None] if backend == "cudnn" else lse, torch.zeros((), dtype=torch.int64)
    return backward_arguments(op, given, torch.randn_like(a.q), *saved)


def _overload(op: str, *args: Any) -> Any:
    """Where PyTorch lacks the op for the device or the dtype, the reference stands in."""
    declared = portable_ops()[op]
    try:
        return _leading(op, aten_overload(declared.overloads[0])(*args))
    except RuntimeError as error:
        if isinstance(error, CompileError) or is_out_of_memory(error):
            raise
    given = signature(declared.plan).bind(None, *args).arguments
    q, k, v = (given[name] for name in ("query", "key", "value"))
    a = Arguments(q, k, v, given.get("attn_bias"), causal=given["is_causal"])
    if "backward" in op:
        return _leading(op, reference.backward(a, args[0], given["result"], False))
    return _leading(op, reference.forward(a))


def _leading(op: str, results: Any) -> Any:
    """Those that all the overloads have."""
    return tuple(results[: 3 if "backward" in op else 1])


def _case(op: str, batch: Batch) -> Case:
    if op not in ("attention", "attention_backward"):
        function, build = partial(_overload, op), partial(_for_overload, op, batch)
        return Case(op, str(batch), function, build, _bytes_read, compared=partial(_leading, op))
    ours = getattr(direct, op)
    build = partial(_additive if op == "attention" else _saved, batch)
    return Case(op, str(batch), ours.reference, build, _bytes_read, ours=ours)


def _sample(op: str, kind: str, head_size: int, dtype: torch.dtype, size: int) -> Case:
    """Here the size is that of the scores, or in decoding of the cache."""
    if kind == "decoding":
        return _case(op, Batch(kind, max(8, size // (16 * head_size)), head_size, 2, 8, 2))
    tokens = min(1024, 32 * max(1, isqrt(size // 4) // 32))  # as efficient attention pads it
    return _case(op, Batch(kind, tokens, head_size, max(1, size // (4 * tokens**2)), 2, 2, dtype))


def _samples(op: str, *calls: tuple[str, int, torch.dtype]) -> list[Callable[[int], Case]]:
    return [partial(_sample, op, *call) for call in calls]


_PLAIN = ("causal", 64, BF16), ("causal", 128, BF16)
_MASKED = ("padded", 64, BF16), ("packed", 128, BF16), ("biased", 64, BF16)
_WIDE = ("causal", 16, FP32), ("padded", 16, FP32)
_DECODING = ("decoding", 128, BF16)
_TWICE, _THRICE = Pace(2), Pace(3)

DIRECT = Workloads(
    benchmarks=[],
    samples=_samples("attention", *_PLAIN, *_MASKED, *_WIDE, _DECODING),
    small=[_case("attention", Batch("decoding", 100))],
    growing=lambda n: _case("attention", Batch("decoding", n)),
)
DIRECT_BACKWARD = Workloads(
    benchmarks=[],
    samples=_samples("attention_backward", *_PLAIN, *_MASKED, *_WIDE),
    small=[_case("attention_backward", Batch("causal", 20, heads=1))],
    growing=lambda n: _case("attention_backward", Batch("causal", n, heads=1)),
)
PATCHED = Workloads(
    benchmarks=[
        _as_called(Batch("decoding", *each), Goal(1.25))
        for each in [(8200, 128, 1, 32, 8), (32768, 128, 1, 32, 8), (3000, 128, 16, 32, 8)]
        + [(1100, 64, 128, 32, 8), (5000, 128, 4, 32, 4)]
    ],
    samples=[
        *_samples("cudnn_attention", *_PLAIN, *_MASKED, _DECODING),
        *_samples("flash_attention", _PLAIN[0]),
        *_samples("efficient_attention", *_WIDE),
        *_samples("cpu_attention", _PLAIN[0]),
        *_samples("overrideable_attention", _PLAIN[0]),
    ],
    small=[_as_called(Batch("decoding", 300, 128, 1, 32, 8))],
    growing=lambda n: _as_called(Batch("decoding", n, 128, 1, 32, 8)),
)
PATCHED_BACKWARD = Workloads(
    benchmarks=[
        _as_called(Batch("padded", 1900, 64, 4, 32), _TWICE),
        _as_called(Batch("padded", 1531, 128, 4, 32), _TWICE),
        _as_called(Batch("left-padded", 1203, 128, 4, 32), _TWICE),
        _as_called(Batch("packed", 4096, 64, 1, 32), _THRICE),
        _as_called(Batch("packed", 3000, 128, 1, 32), _THRICE),
        _as_called(Batch("causal", 1280, 64, 4, 32, 8), Pace(0.65, forced=True)),
        _as_called(Batch("causal", 4096, 128, 1, 32, 8), Pace(0.65, forced=True)),
    ],
    samples=[
        *_samples("cudnn_attention_backward", *_PLAIN, *_MASKED),
        *_samples("flash_attention_backward", _PLAIN[0]),
        *_samples("efficient_attention_backward", *_WIDE),
        *_samples("cpu_attention_backward", _PLAIN[0]),
        *_samples("overrideable_attention_backward", _PLAIN[0]),
    ],
    small=[_as_called(Batch("padded", 60, batches=2))],
    growing=lambda n: _as_called(Batch("padded", n, batches=2)),
)
