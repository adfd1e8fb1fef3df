"""`attention_step` against the separate ops that it stands for."""

import random
from math import nan

import pytest
import torch
from attended import assert_close, expected

from opreg import fused
from opreg.operators.attention import planner
from opreg.operators.attention.step import attention_step
from opreg.operators.attention.step.reference import Step

pytestmark = pytest.mark.only("attention", "rotary", "fused_rms_norm")

BF16, FP32 = torch.bfloat16, torch.float32


def step_of(rig, lengths, starts, heads=(4, 2), sizes=(16, 16), rot=16, dtype=FP32, **options):
    """q, k and v are views of one projection. Slots that no query sees hold NaN."""
    (queries, keys), (size, v_size), batches = heads, sizes, len(lengths)
    parts = rig.random(batches, (queries + keys) * size + keys * v_size, dtype=dtype)
    parts = parts.split([queries * size, keys * size, keys * v_size], 1)
    q, k, v = (each.unflatten(1, (n, -1)) for each, n in zip(parts, (queries, keys, keys)))
    caches = [rig.random(batches, keys, max(lengths) + 9, each, dtype=dtype) for each in sizes]
    for cache in caches:
        for row, start, length in zip(cache, starts, lengths):
            row[:, : max(start, 0)], row[:, length - 1 :] = nan, nan
    if rot:
        options["cos"], options["sin"] = rig.random(2, batches, rot, dtype=dtype)
    if options.pop("normed", False):
        options["q_weight"], options["k_weight"] = rig.random(2, size, dtype=dtype)
    if options.pop("sinks", False):
        options["sinks"] = rig.random(queries)
    options.setdefault("arrivals", q.new_zeros(batches * queries, dtype=torch.int32))
    bounds = [q.new_tensor(each, dtype=torch.int32) for each in (lengths, starts)]
    return Step(q, k, v, *caches, *bounds, **options)


def separately(a):
    """The rotated queries, and the caches with the new token."""
    q, k, weights = a.q[:, :, None], a.k[:, :, None], {}
    if a.q_weight is not None and (a.offset is not None or a.cos is None):
        q = fused.rms_norm(q, a.q_weight, a.eps, offset=a.offset or 0)
        k = fused.rms_norm(k, a.k_weight, a.eps, offset=a.offset or 0)
    else:
        weights = {"q_weight": a.q_weight, "k_weight": a.k_weight, "eps": a.eps}
    if a.cos is not None:
        tables = a.cos[:, None], a.sin[:, None]
        q, k = fused.rotary(q, k, *tables, interleaved=a.interleaved, **weights)
    caches = a.key_cache.clone(), a.value_cache.clone()
    for row, length in enumerate(a.lengths.tolist()):
        caches[0][row, :, length - 1], caches[1][row, :, length - 1] = k[row, :, 0], a.v[row]
    return q, *caches


def options_of(a):
    names = {"key_starts": "starts", "key_lengths": "lengths"}
    names |= {name: name for name in ("sinks", "window", "scale", "softcap")}
    return {name: getattr(a, field) for name, field in names.items()}


def check(rig, a):
    q, *caches = separately(a)
    wanted = expected(q, *[each.nan_to_num() for each in caches], **options_of(a))[:, :, 0]
    copy = a._replace(key_cache=a.key_cache.clone(), value_cache=a.value_cache.clone())
    for call, out in (
        (a, rig.run(lambda: attention_step(*a))),
        (copy, attention_step.reference(*copy)),
    ):
        written = [each.nan_to_num(3) for each in (*call[3:5], *caches)]
        assert_close([out, *written[:2]], [wanted, *written[2:]])
        assert out.is_contiguous()
    assert a.arrivals is None or not a.arrivals.any()


def test_rows_of_any_length_and_padding(rig):
    check(rig, step_of(rig, [300, 1, 140], [21, 0, 130], dtype=BF16, normed=True))


@pytest.mark.parametrize(
    "options",
    [
        {"window": 150, "softcap": 2.0, "scale": 0.5, "sinks": True},
        {"normed": True, "offset": 1.0, "eps": 0.1, "dtype": torch.float16},
        {"sizes": (24, 40), "rot": 8, "normed": True, "interleaved": True, "heads": (3, 1)},
        {"sizes": (10, 10), "rot": 0, "normed": True, "heads": (1, 1)},
        {"heads": (71, 1)},
        {"arrivals": None, "sinks": True, "window": 150},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(one_rig, options):
    check(one_rig, step_of(one_rig, [280, 70], [3, 0], **options))


def test_a_slot_outside_the_cache_takes_nothing(one_rig):
    a = step_of(one_rig, [20, 20], [0, 0])
    before = [each.nan_to_num_().clone() for each in a[3:5]]
    a = a._replace(lengths=a.lengths.new_tensor([0, 30]))
    out = one_rig.run(lambda: attention_step(*a))
    assert_close([out], [attention_step.reference(*a)])
    assert not out[0].any()
    assert all(map(torch.equal, a[3:5], before))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a: {"k": a.k[:, :1]}, "k must have shape"),
        (lambda a: {"sin": None}, "sin must be a tensor"),
        (lambda a: {"cos": a.cos[:, :3], "sin": a.sin[:, :3]}, "must be even"),
        (lambda a: {"arrivals": a.arrivals[:1]}, "arrivals has 1 counts"),
    ],
)
def test_bad_arguments(one_rig, change, words):
    a = step_of(one_rig, [5], [0])
    with one_rig.use(), pytest.raises((TypeError, ValueError), match=words):
        attention_step(*a._replace(**change(a)))


@pytest.mark.parametrize("seed", range(4))
def test_invariant_steps_give_the_bits_of_a_prefill(one_rig, planners, seed):
    pick, tokens, size, dtype = random.Random(seed).choice, 1400, (64, 128)[seed % 2], BF16
    if one_rig.simulate or seed == 3:  # rounding to bf16 would hide most of what it can show
        dtype = FP32
    if one_rig.simulate:
        planners.set(planner, FIXED_SPLIT=128)
        tokens, size = 300, 16
    options = [{}, {"normed": True}, {"sinks": True, "window": tokens // 2}, {"softcap": 3.0}][seed]
    lengths, starts = [tokens, pick(range(70, tokens))], [pick(range(70)), pick([-50, 0])]
    a = step_of(one_rig, lengths, starts, (2, 1), (size, size), size, dtype, **options)

    def prefill():
        q, *caches = separately(a)
        earlier = one_rig.random(2, 2, 20, size, dtype=dtype)
        queries = torch.cat([earlier, q], 2)
        return fused.attention(queries, *caches, causal=True, **options_of(a))[:, :, -1], *caches

    wanted, *caches = one_rig.run(prefill, invariant=True)
    # So many rows that the keys are not split.
    copies = 1 if one_rig.simulate else 300
    many = Step(*[each if n in (9, 10, 11) else repeated(each, copies) for n, each in enumerate(a)])
    for call in a, many:
        assert one_rig.run(lambda: attention_step(*call), invariant=True)[:2].equal(wanted)  # noqa: B023
        assert all(x[:2].nan_to_num().equal(y.nan_to_num()) for x, y in zip(call[3:5], caches))


def repeated(each, copies):
    return torch.cat([each] * copies) if isinstance(each, torch.Tensor) else each


@pytest.mark.gpu
def test_a_graph_of_steps_follows_the_lengths(card):
    a = step_of(card, [5000, 5000], [0, 0], (32, 8), (128, 128), 128, BF16)
    for cache in a[3:5]:
        cache.nan_to_num_()
    card.run(lambda: attention_step(*a))
    with card.use(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = [attention_step(*a) for _ in range(20)]
    for length in 1, 64, 129, 300, 2049, 5000:
        a.lengths.copy_(torch.tensor([length, 5001 - length]))
        a.k.normal_(), a.v.normal_()
        graph.replay()
        assert all(each.equal(outs[0]) for each in outs)
        assert_close(outs[:1], [attention_step.reference(*a)])
