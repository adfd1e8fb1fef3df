"""Decoding keeps clear of cuDNN's attention, and changes none of PyTorch's flags."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from tiny_models import assert_close, pair, tokens
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from opreg.core import torch_private
from opreg.models import decoding

OPTIONS = {"dropout": 0.0, "scaling": 0.3, "sliding_window": 4, "output_attentions": False}
FOUR = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
FOUR += [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@pytest.fixture
def kernels(monkeypatch):
    """Stand-ins for a card's kernels, beneath PyTorch's own bindings. Lists those that ran."""
    ran, attend = [], functional.scaled_dot_product_attention

    def flash(q, k, v, *options, scale):
        ran.append("flash")
        out = attend(q, k, v, scale=scale, enable_gqa=True)
        return out, q, q, q, 1, 1, q, q, q

    def efficient(q, k, v, bias, *options, scale):
        ran.append("efficient")
        assert q.shape[1] == k.shape[1]
        if bias is not None:
            assert (bias.shape, bias.dtype) == ((*q.shape[:3], k.shape[2]), q.dtype)
            assert [stride % 8 for stride in bias.stride()] == [0, 0, 0, 1]
        return attend(q, k, v, bias, scale=scale), q, q, q

    def can_use_flash(call):
        return call.key.shape == call.value.shape

    monkeypatch.setattr(torch_private, "_CUDNN", mock.ANY)
    monkeypatch.setattr(decoding, "can_use_flash_attention", can_use_flash)
    monkeypatch.setattr(decoding, "can_use_efficient_attention", lambda call: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_flash_attention", flash, "CPU")
        library.impl("_scaled_dot_product_efficient_attention", efficient, "CPU")
        yield ran


def operands(masked=None, width=16, device="cpu", dtype=torch.float32):
    q, k, v = torch.randn(2, 6, 1, 16), torch.randn(2, 2, 11, 16), torch.randn(2, 2, 11, width)
    mask = {None: None, "bool": torch.rand(2, 1, 1, 11) > 0.3, "float": torch.randn(1, 1, 1, 11)}
    found = [each if each is None else each.to(device) for each in (q, k, v, mask[masked])]
    return [x.to(dtype) if x is not None and x.is_floating_point() else x for x in found]


def stock_result(given):
    module = SimpleNamespace(num_key_value_groups=3)
    return sdpa_attention_forward(module, *given, **OPTIONS)[0].flatten(1)


CALLS = [(None, 16, "flash"), (None, 8, "efficient")]
CALLS += [("bool", 16, "efficient"), ("float", 16, "efficient")]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("masked", "width", "kernel"), CALLS)
def test_the_next_kernel_is_called_directly(kernels, masked, width, kernel, autocast):
    given = operands(masked, width)
    with torch.autocast("cpu", enabled=autocast):
        found = decoding.without_cudnn(sdpa_attention_forward, *given, OPTIONS)
        torch.testing.assert_close(found.flatten(1), stock_result(given))
    assert kernels == [kernel]


def test_a_choice_of_the_callers_stands(kernels):
    def is_left(attend=sdpa_attention_forward, mask=None, **options):
        return decoding.without_cudnn(attend, *operands()[:3], mask, OPTIONS | options) is None

    for chosen in (FOUR, FOUR[1:], SDPBackend.MATH):
        with sdpa_kernel(chosen):
            assert is_left()
    with mock.patch.object(functional, "scaled_dot_product_attention"):
        assert is_left()
    with mock.patch.object(torch_private, "_CUDNN", int(SDPBackend.CUDNN_ATTENTION)):
        assert is_left()
    assert is_left(lambda *args, **kwargs: None)
    assert is_left(dropout=0.1)
    assert is_left(output_attentions=True)
    assert is_left(mask=torch.zeros(2, 6, 1, 11))
    assert not kernels
    assert not is_left()


def test_no_flag_changes_during_decoding(one_rig):
    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert not torch_private.is_any_attention_ruled_out()
            return function(*args, **kwargs or {})

    stock, model = (each.to(one_rig.device).eval() for each in pair(num_hidden_layers=1))
    ids = tokens().to(one_rig.device)
    with Watch():
        found = model.generate(ids, max_new_tokens=3)
    assert_close(found, stock.generate(ids, max_new_tokens=3))


@pytest.mark.gpu
@pytest.mark.parametrize(("masked", "width", "kernel"), CALLS)
def test_the_kernels_of_a_card(card, monkeypatch, masked, width, kernel):
    if card.device != "cuda":
        pytest.skip("needs PyTorch's CUDA kernels")
    monkeypatch.setattr(torch_private, "_CUDNN", mock.ANY)
    given = operands(masked, width, "cuda", torch.bfloat16)
    found = decoding.without_cudnn(sdpa_attention_forward, *given, OPTIONS)
    torch.testing.assert_close(found.flatten(1), stock_result(given), rtol=0.02, atol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3"])
@pytest.mark.parametrize("padded", [False, True])
def test_decoding_on_a_card_calls_cudnn_only_if_told_to(card, family, padded):
    if card.device != "cuda":
        pytest.skip("needs PyTorch's CUDA kernels")
    ids, mask = tokens().cuda(), torch.ones(2, 9, dtype=torch.long, device="cuda")
    mask[0, :3] = not padded

    @torch.no_grad()
    def decode(model, context=nullcontext):
        cache = model(ids, mask[:, :8], use_cache=True)[1]
        cpu = [torch.profiler.ProfilerActivity.CPU]
        with context(), torch.profiler.profile(activities=cpu) as profile:
            logits = model(ids[:, :1], mask, None, cache).logits
        return logits, any("cudnn_attention" in event.name for event in profile.events())

    stock, model = (each.to("cuda", torch.bfloat16).eval() for each in pair(family))
    found, used_cudnn = decode(model)
    assert not used_cudnn
    assert (found - (expected := decode(stock)[0])).norm() < 0.1 * expected.norm()

    def chosen():
        return sdpa_kernel(FOUR, set_priority=True)

    assert decode(model, chosen)[1] == decode(stock, chosen)[1]
