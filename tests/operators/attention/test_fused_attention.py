"""`fused.attention`, on the kernels and on its reference, against the definition."""

import random
from math import inf, nan

import pytest
import torch
from attended import SMALL_TILES, assert_close, expected, heads, mask_of, tiled, with_gradients
from rig import CARD

import opreg
from opreg.core.language import tl
from opreg.fused import attention
from opreg.operators.attention import backward_keys, extents
from opreg.operators.attention.reference import Arguments

pytestmark = pytest.mark.only("attention")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def inputs(rig, batches, count, key_heads, queries, keys, size=16, v_size=0, dtype=BF16):
    return [
        heads(rig, batches, count, queries, size, dtype=dtype),
        heads(rig, batches, key_heads, keys, size, dtype=dtype),
        heads(rig, batches, key_heads, keys, v_size or size, dtype=dtype),
    ]


def check(rig, tensors, configs=None, **options):
    options = {
        name: torch.tensor(value, device=rig.device) if isinstance(value, list) else value
        for name, value in options.items()
    }
    wanted = with_gradients(expected, *tensors, **options)
    assert_close(
        with_gradients(attention, *map(_on_cpu, tensors), **_all_on_cpu(options)), _cpu(wanted)
    )
    found = rig.run(lambda: with_gradients(attention, *tensors, **options), configs=configs)
    assert_close(found, wanted)


def _on_cpu(value):
    is_tensor = isinstance(value, torch.Tensor)
    return value.detach().cpu().requires_grad_(value.requires_grad) if is_tensor else value


def _all_on_cpu(options):
    return {name: _on_cpu(value) for name, value in options.items()}


def _cpu(tensors):
    return [each.cpu() for each in tensors]


CALLS = {
    "grouped and causal": ((1, 2, 1, 70, 70), {"causal": True}),
    "one key head for many": ((1, 3, 1, 20, 20), {"causal": True}),
    "a chunk after a cache": ((1, 1, 1, 66, 150), {"causal": True}),
    "more queries than keys": ((1, 1, 1, 90, 20), {"causal": True}),
    "a window and a cap": ((1, 1, 1, 130, 130), {"causal": True, "window": 70, "softcap": 1.5}),
    "a window both ways": ((1, 1, 1, 70, 70), {"window": 9, "scale": -0.4}),
    "heads of 80 and 96": ((1, 1, 1, 65, 20, 80, 96, FP16), {}),
    "heads of 256": ((1, 1, 1, 65, 20, 256), {}),
    "odd heads in fp32": ((1, 1, 1, 65, 20, 5, 3, FP32), {}),
    "packed": ((1, 1, 1, 100, 100), {"causal": True, "cu_seqlens": [2, 5, 5, 80, 95]}),
    "packed keys": ((1, 1, 1, 20, 50), {"cu_seqlens": [0, 7, 20], "cu_seqlens_k": [0, 40, 50]}),
    "decoding": ((2, 2, 1, 1, 300), {"key_lengths": [290, 0], "key_starts": [3, 0]}),
    "a few tokens": ((1, 6, 2, 3, 70), {"causal": True, "window": 40, "key_lengths": [66]}),
}


@pytest.mark.parametrize("call", CALLS)
def test_calls(rig, call):
    if rig.has_own_kernels and call not in ("heads of 256", "packed", "a few tokens"):
        pytest.skip("a chip with few cores differs only in its tiles and its loop over tasks")
    shape, options = CALLS[call]
    check(rig, inputs(rig, *shape), **options)


@pytest.mark.parametrize(
    ("kind", "fill", "tokens"),
    [
        *[("left-padded", fill, 77) for fill in (None, -inf, -65504)],
        ("padded", -10000, 72),
        ("packed", -inf, 77),
        ("holed", None, 96),  # whose rows are aligned
        ("holed", -65504, 99),
    ],
)
def test_masks(one_rig, config_file, kind, fill, tokens):
    mask = mask_of(kind, tokens, one_rig.device)
    mask = mask if fill is None else torch.where(mask, 0, fill).to(BF16)
    tensors = inputs(one_rig, 2, 1, 1, tokens, tokens)
    check(one_rig, tensors, tiled(config_file, **SMALL_TILES), mask=mask)


def test_a_row_of_the_least_float_attends_evenly(one_rig):
    q, k, v = inputs(one_rig, 2, 1, 1, 70, 70)
    mask = torch.where(mask_of("left-padded", 70, one_rig.device), 0, torch.finfo(BF16).min)
    check(one_rig, (q, k, v), mask=mask.to(BF16))


@pytest.mark.parametrize("shape", [(2, 70, 40), (70, 1)])
def test_a_bias_and_sinks_get_gradients(rig, shape):
    bias, sinks = rig.random(*shape).requires_grad_(), rig.random(2).requires_grad_()
    check(rig, inputs(rig, 2, 2, 1, 70, 40), mask=bias, sinks=sinks, causal=True)


@pytest.mark.parametrize("seed", range(9))
def test_random_combinations(one_rig, config_file, seed):
    pick = random.Random(seed).choice
    queries, keys = pick([1, 5, 67, 97]), pick([1, 33, 64, 130])
    options = {"causal": pick([False, True]), "window": pick([None, 1, 20, 60])}
    options["key_starts"] = [pick([-5, 0, 17]), pick([0, keys])]
    options["key_lengths"] = [keys, pick(range(keys + 1))]
    options["mask"] = torch.rand(2, 1, pick([1, queries]), keys).to(one_rig.device) < pick([0.1, 1])
    configs = tiled(config_file, **SMALL_TILES, fixed_order=seed % 3 == 0)
    check(one_rig, inputs(one_rig, 2, 2, 1, queries, keys), configs, **options)


@pytest.mark.skipif(CARD is not None, reason="a compiled kernel keeps its constants")
def test_more_blocks_and_sequences_than_are_read_at_once(one_rig, config_file, monkeypatch):
    configs = tiled(config_file, **SMALL_TILES | {"ROWS": 16})
    monkeypatch.setattr(backward_keys, "AHEAD", tl.constexpr(2))
    monkeypatch.setattr(extents, "SEARCHED", tl.constexpr(4))
    check(one_rig, inputs(one_rig, 1, 1, 1, 80, 8), configs)
    tensors = inputs(one_rig, 1, 1, 1, 20, 20)
    check(one_rig, tensors, configs, cu_seqlens=[0] * 4 + [9, 20])


def test_queries_with_no_gradient_are_skipped(one_rig, config_file):
    q, k, v = inputs(one_rig, 1, 2, 1, 100, 100)

    def felt(function):
        return with_gradients(lambda *x: function(*x, causal=True)[:, :, 20:64], q, k, v)

    configs, wanted = tiled(config_file, **SMALL_TILES), felt(expected)
    out = one_rig.run(lambda: attention(q, k, v, causal=True), configs=configs)
    q.data[:, :, 64:], k.data[:, :, 64:] = nan, nan  # which only those queries would read
    found = one_rig.run(
        lambda: with_gradients(lambda *_: out[:, :, 20:64], q, k, v), configs=configs
    )
    assert_close(found, wanted)


def test_any_strides(rig):
    q = rig.random(1, 2, 16, 70, dtype=BF16).mT.requires_grad_()
    k = rig.random(1, 1, 30, 19, dtype=BF16)[..., 1:17].requires_grad_()
    v = rig.random(1, 1, 1, 16, dtype=BF16).expand(1, 1, 30, 16).requires_grad_()
    mask = (rig.random(30, 70) > 0).t()

    def summed(function):  # which has an expanded gradient
        return torch.autograd.grad(function(q, k, v, mask).sum(), (q, k, v))

    assert_close(rig.run(lambda: summed(attention)), summed(expected))


def test_excluded_tiles_are_not_read(one_rig, config_file):
    q, k, v = inputs(one_rig, 1, 1, 1, 70, 160)
    key = torch.arange(160, device=one_rig.device)
    is_seen = (key < 32) | ((key >= 96) & (key < 128))
    wanted = with_gradients(expected, q, k, v, is_seen)
    with torch.no_grad():
        k[:, :, ~is_seen], v[:, :, ~is_seen] = nan, nan
    configs = tiled(config_file, **SMALL_TILES)
    assert_close(
        one_rig.run(lambda: with_gradients(attention, q, k, v, is_seen), configs=configs), wanted
    )


@pytest.mark.backends("nvidia")
def test_a_cache_may_hold_anything_past_its_length(rig):
    q, k, v = inputs(rig, 1, 4, 1, 1, 400)
    options = {"key_lengths": torch.tensor([333], device=rig.device), "sinks": rig.random(4)}
    wanted = with_gradients(expected, q, k, v, **options)
    with torch.no_grad():
        k[:, :, 333:], v[:, :, 333:] = nan, inf
    assert_close(rig.run(lambda: with_gradients(attention, q, k, v, **options)), wanted)


@pytest.mark.gpu
def test_a_graph_follows_the_cache_s_length(card):
    q, k, v = (each.detach() for each in inputs(card, 1, 4, 1, 1, 2000))
    lengths, graph = torch.tensor([5], device=card.device), torch.cuda.CUDAGraph()
    with card.use():
        attention(q, k, v, key_lengths=lengths)
        with torch.cuda.graph(graph):
            out = attention(q, k, v, key_lengths=lengths)
    for length in 1, 700, 2000:
        lengths.fill_(length)
        graph.replay()
        assert_close([out], [expected(q, k, v, key_lengths=lengths)])


def test_a_nan_in_a_mask_reaches_its_row_alone(one_rig):
    mask = torch.zeros(70, 70, device=one_rig.device)
    mask[3, 69] = nan
    out = one_rig.run(lambda: attention(*inputs(one_rig, 1, 1, 1, 70, 70), mask))
    assert out[0, 0].isnan().all(1).nonzero().tolist() == [[3]]


def test_dropout_drops_its_share_and_the_reference_repeats_it(rig):
    q, k, _ = inputs(rig, 1, 2, 1, 70, 64)
    v = torch.eye(64, dtype=BF16, device=rig.device)[None, None].requires_grad_()

    def dropped(seed):
        torch.manual_seed(seed)
        return with_gradients(attention, q, k, v, dropout_p=0.25)

    found = rig.run(lambda: dropped(1))
    is_kept = found[0] != 0
    assert is_kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    weights = lambda q, k, v: (expected(q, k, v.detach()) * is_kept / 0.75) @ v.double()  # noqa: E731
    assert_close(found, with_gradients(weights, q, k, v))
    with rig.use(include=["gather"]):
        assert_close(dropped(1), found)
        assert (dropped(2)[0] != 0).eq(is_kept).float().mean() < 0.66


def test_without_dropout_no_number_is_drawn():
    state, x = torch.get_rng_state(), torch.ones(1, 1, 2, 4)
    attention(x, x, x)
    assert torch.equal(torch.get_rng_state(), state)


def test_it_compiles_whole(one_rig):
    tensors, sinks = inputs(one_rig, 1, 2, 1, 40, 40), one_rig.random(2).requires_grad_()
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True, dynamic=True)
    options = {"causal": True, "window": 9, "sinks": sinks}
    found = one_rig.run(lambda: with_gradients(compiled, *tensors, **options))
    assert_close(found, with_gradients(expected, *tensors, **options))


def test_the_op_is_declared_rightly(one_rig):
    arguments = Arguments(*inputs(one_rig, 2, 2, 1, 5, 7), one_rig.random(5, 7).requires_grad_())
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    with one_rig.use():
        torch.library.opcheck(torch.ops.opreg.attention, tuple(arguments), test_utils=checks)


def test_second_derivatives():
    tensors = [torch.randn(1, 1, 3, 2, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradgradcheck(lambda *x: attention(*x, causal=True, softcap=2), tensors)


def test_autocast_casts_the_heads(one_rig):
    q, k, v = inputs(one_rig, 1, 1, 1, 5, 7, dtype=FP32)
    with torch.autocast(one_rig.device, BF16):
        out = one_rig.run(lambda: attention(q, k, v.to(BF16)))
    assert out.dtype == BF16
    assert_close([out], [expected(q, k, v)])


@pytest.mark.parametrize("shape", [(0, 3, 3), (1, 0, 3), (1, 3, 0)])
def test_empty_inputs(one_rig, shape):
    tensors = inputs(one_rig, shape[0], 1, 1, *shape[1:])
    with one_rig.use():
        out, *grads = with_gradients(attention, *tensors, causal=True)
    assert out.shape == tensors[0].shape
    assert not any(each.any() for each in (out, *grads))


X, STARTS = torch.ones(1, 2, 4, 8), torch.tensor([0, 4])
ERRORS = {
    "query must be a tensor": (TypeError, {"query": 1.0}),
    r"key must have shape \[batch, heads, tokens, size\]": (ValueError, {"key": X[0]}),
    "one dtype": (TypeError, {"value": X.half()}),
    r"value must have shape \[1, 2, 4, 8\]": (ValueError, {"value": X[:, :, :3]}),
    "2 key heads do not divide 1": (ValueError, {"query": X[:, :1]}),
    "does not broadcast": (ValueError, {"mask": torch.ones(3, 4)}),
    "boolean or floating": (TypeError, {"mask": torch.ones(4, 4).long()}),
    "window must be at least 1": (ValueError, {"window": 0}),
    "window must be an integer": (TypeError, {"window": (3, 0)}),
    "softcap must be positive": (ValueError, {"softcap": 0}),
    "dropout_p must be from 0": (ValueError, {"dropout_p": 1}),
    r"sinks must have shape \[2\]": (ValueError, {"sinks": torch.ones(3)}),
    "key_lengths must be torch.int32 or": (TypeError, {"key_lengths": torch.ones(1)}),
    "cu_seqlens must be a tensor": (TypeError, {"cu_seqlens_k": STARTS}),
    "cannot go with": (ValueError, {"cu_seqlens": STARTS, "key_starts": STARTS[:1]}),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    kind, changes = ERRORS[message]
    scope = opreg.use(backend="portable", simulate=True, force=True, include=["attention"])
    with scope, pytest.raises(kind, match=message):
        attention(**{"query": X, "key": X, "value": X} | changes)
