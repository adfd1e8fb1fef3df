"""Under `fixed_order`, a query gets the same bits however its call is batched or cut up.

The interpreter shows a wrong order of tiles and splits. Only a card shows a wrong tile shape.
"""

import pytest
import torch
from attended import tiled
from torch.nn.functional import pad, scaled_dot_product_attention

from opreg.fused import attention
from opreg.operators.attention import planner

pytestmark = [pytest.mark.only("attention"), pytest.mark.backends("nvidia", "ascend")]

TOKENS, PADDING = 300, 37


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def setting(request, rig, config_file, planners):
    """One sequence's inputs, a function that runs a call, and the result of a plain one."""
    if rig.simulate and request.param != torch.float32:
        pytest.skip("rounding to bf16 would hide most faults")
    planners.set(planner, FIXED_SPLIT=128)
    configs = tiled(config_file, fixed_order=True)
    q, k, v = (rig.random(1, count, TOKENS, 64, dtype=request.param) for count in (2, 1, 1))

    def run(function, *args, **kwargs):
        return rig.run(lambda: function(*args, **kwargs), configs=configs)

    return (q, k, v), run, run(attention, q, k, v, causal=True)


def numbers(like, *values):
    return torch.tensor(values, device=like.device)


def test_in_chunks_and_in_decoding(setting):
    (q, k, v), run, whole = setting
    for begin, end in (290, 291), (128, 129), (201, 206), (77, 230):
        chunk = q[:, :, begin:end]
        assert run(attention, chunk, k[:, :, :end], v[:, :, :end], causal=True).equal(
            whole[:, :, begin:end]
        )
    step = run(attention, q[:, :, 290:291], k, v, key_lengths=numbers(q, 291))
    assert step.equal(whole[:, :, 290:291])


def test_padded_and_packed(setting):
    tensors, run, whole = setting
    padded = [pad(each, (0, 0, PADDING, 0), value=1) for each in tensors]
    key = torch.arange(PADDING + TOKENS, device=whole.device)
    is_packed = ((key >= PADDING) == (key[:, None] >= PADDING)) & (key <= key[:, None])
    for options in (
        {"causal": True, "key_starts": numbers(whole, PADDING)},
        {"causal": True, "cu_seqlens": numbers(whole, 0, PADDING, PADDING + TOKENS)},
        {"mask": is_packed},
    ):
        assert run(attention, *padded, **options)[:, :, PADDING:].equal(whole), options
    q, k, v = padded
    assert run(attention, q[:, :, -1:], k, v, key >= PADDING).equal(whole[:, :, -1:])
    k, v = (each.repeat(1, 2, 1, 1) for each in (k, v))
    assert run(scaled_dot_product_attention, q, k, v, is_packed)[:, :, PADDING:].equal(whole)


def test_with_sinks_and_a_window_whose_cache_drops_keys(setting):
    (q, k, v), run, _ = setting
    options = {"causal": True, "window": 150, "sinks": numbers(q, 0.5, 3.0)}
    whole = run(attention, q, k, v, **options)
    kept = k[:, :, -150:], v[:, :, -150:]
    step = run(attention, q[:, :, -1:], *kept, key_starts=numbers(q, 150 - TOKENS), **options)
    assert step.equal(whole[:, :, -1:])


def test_the_usual_order_differs_in_decoding(rig):
    q, k, v = (rig.random(1, 1, TOKENS, 64) for _ in range(3))
    options = {"causal": True, "window": 150}
    whole = rig.run(lambda: attention(q, k, v, **options))
    assert not rig.run(lambda: attention(q[:, :, -1:], k, v, **options)).equal(whole[:, :, -1:])
