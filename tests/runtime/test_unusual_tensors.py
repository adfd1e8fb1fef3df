"""With every op patched, tensors that no kernel is written for behave as they do natively."""

from functools import cache

import pytest
import torch
from opinfos import OPS, Call, error_difference, infos_of, sample_inputs
from torch.testing._internal.two_tensor import TwoTensor

import opreg
from opreg.core.tensors import tensors_in

pytestmark = pytest.mark.filterwarnings("ignore")


class Tagged(torch.Tensor):
    pass


@cache
def ordinary_calls(device, dtype):
    """For each OpInfo of a patched op, its first sample of some size."""
    names = [name for name, op in OPS.items() if op.matches != "distribution"]
    infos = {i.full_name: i for name in names if "backward" not in name for i in infos_of(name)}
    found = []
    for info in infos.values():
        if dtype in info.supported_dtypes(device):
            calls = (Call.of(info, sample) for sample in sample_inputs(info, device, dtype))
            sized = (
                call
                for call in calls
                if call.tensors
                and call.tensors[0].shape[1:].numel() > 1
                and len(call.tensors[0]) > 1
            )
            found += [(info, call) for call in [next(sized, None)] if call]
    return found


def each_float(change, dtype=torch.float32):
    def calls(device):
        for info, call in ordinary_calls(device, dtype):
            for function in filter(None, (info.op, info.inplace_variant)):
                copy = call.copied()._replace(function=function)
                yield copy.mapped(lambda t: change(t) if t.dtype == dtype else t)

    return calls


def overlapping(device):
    """The written tensor overlaps itself, or lies one element further on than an input."""
    for info, call in ordinary_calls(device, torch.float32):
        first, *rest = call.copied().args
        if not isinstance(first, torch.Tensor):
            continue

        def shifted(count, first=first):
            memory = torch.cat([first.flatten()] * 2)
            return [memory[n : n + first.numel()].view(first.shape) for n in range(count)]

        if info.inplace_variant:
            inplace = call._replace(function=info.inplace_variant)
            yield inplace._replace(args=(first[:1].clone().expand_as(first), *rest))
            early, late = shifted(2)
            alike = [
                torch.is_tensor(v) and (v.shape, v.dtype) == (late.shape, late.dtype) for v in rest
            ]
            if any(alike):
                others = [early if is_alike else value for value, is_alike in zip(rest, alike)]
                yield inplace._replace(args=(late, *others))
        result = call.copied().outcome()
        if info.supports_out and torch.is_tensor(result) and result.dim():
            yield call._replace(kwargs=call.kwargs | {"out": result[:1].expand_as(result)})
            if result.shape == first.shape and result.dtype == first.dtype:
                early, late = shifted(2)
                yield call._replace(args=(early, *rest), kwargs=call.kwargs | {"out": late})


KINDS = {
    "negative views": each_float(lambda t: torch._neg_view(-t)),
    "conjugate views": each_float(torch.conj, torch.complex64),
    "complex": each_float(lambda t: t, torch.complex64),
    "zero tensors": each_float(lambda t: torch._efficientzerotensor(t.shape, device=t.device)),
    "sparse": each_float(torch.Tensor.to_sparse),
    "quantized": each_float(lambda t: torch.quantize_per_tensor(t, 0.1, 128, torch.quint8)),
    "subclasses": each_float(lambda t: t.as_subclass(Tagged)),
    "wrapper subclasses": each_float(lambda t: TwoTensor(t, t.clone())),
    "overlapping": overlapping,
}


def plain(tensor):
    if type(tensor) is not torch.Tensor:
        return plain(tensor.a) if type(tensor) is TwoTensor else tensor.as_subclass(torch.Tensor)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense().clone()


def traits(tensor):
    return (
        type(tensor),
        tensor.layout,
        tensor.dtype,
        tensor.shape,
        tensor.is_conj(),
        tensor.is_neg(),
    )


@pytest.mark.parametrize("kind", KINDS)
def test_behaves_as_natively(one_rig, kind):
    native = [call.outcome() for call in KINDS[kind](one_rig.device)]
    calls = list(KINDS[kind](one_rig.device))
    with one_rig.use():
        ours = [call.outcome() for call in calls]
    assert any(tensors_in(outcome) for outcome in native) or kind == "overlapping"
    assert calls
    wrong = []
    for call, found, expected in zip(calls, ours, native, strict=True):
        if error := error_difference(found, expected):
            wrong.append((call.label, error))
        # A result that overlaps an input is not defined, where PyTorch lets it pass.
        elif kind != "overlapping" or one_rig.simulate:
            pairs = list(zip(tensors_in(found), tensors_in(expected), strict=True))
            # Among zeros, every position is tied, and a card's own sort is not stable.
            any_order = (kind, call.label) == ("zero tensors", "argsort") and not one_rig.simulate
            for mine, theirs in pairs[:1] if kind == "zero tensors" else pairs:
                close = torch.allclose(plain(mine), plain(theirs), 1e-4, 1e-4, equal_nan=True)
                if traits(mine) != traits(theirs) or not (close or any_order):
                    wrong.append((call.label, "another result"))
    assert wrong == []


def copies(source, target):
    return [
        target.clone().copy_(source),
        source.to(target),
        source.t().to(target.device, torch.half, non_blocking=False),
        source.clone(),
        source.t().contiguous(),
    ]


def test_a_copy_keeps_the_lazy_bits_of_either_side(one_rig):
    x, z = one_rig.random(8, 16), one_rig.random(8, 16, dtype=torch.complex64)
    pairs = [(z.conj(), z), (z.conj().imag, x), (torch._neg_view(x), x.half())]

    def run():
        into_lazy = torch._neg_view(x.clone()).copy_(x), z.clone().conj().copy_(z)
        return [*(copy for pair in pairs for copy in copies(*pair)), *into_lazy]

    with one_rig.use():
        found = run()
    torch.testing.assert_close(found, run(), rtol=0, atol=0, check_stride=True)


@pytest.mark.gpu
def test_across_devices(card):
    on_card, on_cpu = card.random(64, 48), torch.randn(64, 48)
    scalar, rows = torch.tensor(2.5), torch.tensor([3, 1, 3])

    def run():
        return [
            *copies(on_card, on_cpu),
            *copies(on_cpu, on_card),
            *copies(on_cpu.pin_memory(), on_card.half()),
            on_card.clone().copy_(scalar),
            on_card * scalar,
            on_card.masked_fill(on_card > 0, scalar),
            torch.where(on_card > 0, on_card, scalar),
            on_card[rows],
        ]

    with card.use(), opreg.record() as log:
        found = run()
    assert any(row.config for row in log.rows)
    torch.testing.assert_close(found, run(), rtol=0, atol=0, check_stride=True)
    card.check_error(lambda: on_card + on_cpu)
    card.check_error(lambda: on_card.index_select(0, rows))
