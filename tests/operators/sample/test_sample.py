"""`fused.sample` against transformers' processors, and PyTorch's softmax and multinomial."""

import random
from math import inf, nan

import numpy as np
import pytest
import torch
from rig import CARD
from sampled import meta, target_of
from transformers import generation

import opreg
from opreg.core.describe import specs_of
from opreg.fused import sample
from opreg.operators.sample import ops
from opreg.runtime.planned import plan_call

pytestmark = pytest.mark.only("sample")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def _ties_as_on_a_card(monkeypatch):
    """The CPU's sort leaves equal scores in no particular order, as a card's does in short rows."""

    def sort(scores, descending):
        return scores.sort(descending=descending, stable=not CARD or scores.shape[1] <= 32)

    monkeypatch.setattr(torch, "sort", sort)


def stock(logits, input_ids=None, banned=None, min_tokens_to_keep=1, do_sample=True, **settings):
    """The tokens and scores, as `generate` makes them."""
    keeping = {"min_tokens_to_keep": min_tokens_to_keep}
    makers = {
        "repetition_penalty": generation.RepetitionPenaltyLogitsProcessor,
        "banned": lambda ids: generation.MinLengthLogitsProcessor(10**9, ids),
        "temperature": generation.TemperatureLogitsWarper,
        "top_k": lambda k: generation.TopKLogitsWarper(k, **keeping),
        "top_p": lambda p: generation.TopPLogitsWarper(p, **keeping),
        "min_p": lambda p: generation.MinPLogitsWarper(p, **keeping),
    }
    scores, settings = logits.to(FP32, copy=True), settings | {"banned": banned}
    for name, make in makers.items():
        if settings.get(name) is not None:
            scores = make(settings[name])(logits if input_ids is None else input_ids, scores)
    tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if do_sample else scores.argmax(-1)
    return tokens, scores


def seeded(function, logits, **settings):
    """The results, and the generator's next numbers."""
    torch.manual_seed(1)
    return *function(logits, **settings), torch.rand(4, device=logits.device)


def check(rig, logits, disputed=0.0, **settings):
    """Tokens with this share of the probability may fall on the other side of a floor."""
    tokens, scores, later = seeded(stock, logits, **settings)
    found = rig.run(lambda: seeded(sample, logits, return_scores=True, **settings))
    for ours in found, seeded(by_the_reference, logits, **settings):
        differs = (ours[1] == -inf) != (scores == -inf)
        weights = torch.maximum(ours[1], scores).softmax(1)
        assert (weights * differs).sum(1).max() <= disputed, settings
        assert disputed or not differs.any(), settings
        torch.testing.assert_close(ours[1][~differs], scores[~differs], rtol=3e-7, atol=0)
        assert ours[0].equal(tokens), settings
        assert ours[2].equal(later)
    return found[1], scores


def by_the_reference(logits, **settings):
    with opreg.use(include=["rotary"], simulate=not CARD):
        return sample(logits, return_scores=True, **settings)


def test_every_setting_at_once(rig):
    logits, ids = 2 * rig.random(2, 3, 2100, dtype=BF16)[:, 1], rig.indices(2100, 2, 1200)[:, ::2]
    banned = logits[0].topk(3).indices
    settings = {"repetition_penalty": 1.3, "input_ids": ids, "banned": banned}
    check(rig, logits, do_sample=False, **settings)
    searched = {} if rig.has_own_kernels else {"top_k": 50, "top_p": 0.9}
    check(rig, logits, temperature=0.7, min_p=0.05, **searched, **settings)


@pytest.mark.parametrize("seed", range(24))
def test_any_settings(one_rig, seed):
    pick = random.Random(seed).choice
    logits = one_rig.random(pick([1, 2]), pick([1, 7, 300, 2500]), dtype=pick([BF16, FP32]))
    logits = logits * pick([0.02, 1, 4, 60]) + pick([0, 0, -20])
    logits[:, 1 :: pick([2, 50])] = pick([-inf, torch.finfo(FP16).min, 0.0, -0.0])
    settings = {
        "temperature": pick([None, 0.3, 1.7]),
        "top_k": pick([None, None, 1, 5, 200, 5000]),
        "top_p": pick([None, 0.0, 0.137, 0.831, 0.9977]),
        "min_p": pick([None, None, 0.02, 1.0]),
    }
    check(one_rig, logits, **settings)


@pytest.mark.parametrize("filter", [{"top_p": 0.01}, {"min_p": 0.9}, {"top_k": 2, "top_p": 0.1}])
@pytest.mark.parametrize("least", [4, 400])
def test_the_least_number_of_tokens_is_kept(one_rig, filter, least):
    scores, _ = check(one_rig, 3 * one_rig.random(1, 300), min_tokens_to_keep=least, **filter)
    assert scores.isfinite().sum() == min(least, 300)


def test_top_k_keeps_all_that_tie_and_top_p_the_last_of_them(one_rig):
    logits = one_rig.indices(3, 1, 7000).to(BF16)  # so the list is longer than its lanes
    assert check(one_rig, logits, top_k=5)[0].isfinite().equal(logits == 2)
    for top_k in 5, None:
        kept = check(one_rig, logits, top_k=top_k, top_p=0.4321)[0].isfinite()
        assert 0 < kept.sum() < (logits == 2).sum()


def test_greedy_takes_the_first_of_the_highest(one_rig):
    logits = one_rig.random(5, 4200, dtype=FP16).clamp(max=-1)
    logits[0, [2050, 2051, 4199]], logits[1] = 3, -inf
    logits[2, [9, 4100]] = torch.tensor([-0.0, 0.0]).to(logits)
    logits[3, [5, 3000, 4000]] = torch.tensor([inf, nan, nan]).to(logits)
    for each in logits, logits.t().contiguous().t():
        assert one_rig.run(lambda: sample(each, do_sample=False)).equal(each.argmax(1))  # noqa: B023


def test_ids_outside_the_vocabulary_mean_nothing(one_rig):
    logits, ids = one_rig.random(2, 90), torch.tensor([-1, 90, 2**32 + 3], device=one_rig.device)
    for given in ids, ids[:0]:
        settings = {"repetition_penalty": 2.0, "input_ids": given.expand(2, -1), "banned": given}
        assert by_the_reference(logits, **settings)[1].equal(logits)
        found = one_rig.run(lambda: sample(logits, return_scores=True, **settings))  # noqa: B023
        assert found[1].equal(logits)


def test_a_generator_of_the_callers(one_rig):
    logits, generator = one_rig.random(3, 90), torch.Generator(one_rig.device)
    wanted = torch.multinomial(logits.softmax(1), 1, generator=generator.manual_seed(5))[:, 0]
    assert one_rig.run(lambda: sample(logits, generator=generator.manual_seed(5))).equal(wanted)


def test_settings_and_lengths_compile_nothing():
    op = ops.sample.op

    def variants(rows, tokens, *settings):
        logits, seen = meta(rows, 32000), meta(rows, tokens, dtype=torch.int64)
        arguments = specs_of([logits, logits.float(), seen, None, *settings, False], [])
        return set(plan_call(op, target_of("nvidia", op), arguments, {}).plan.variants)

    first = variants(1, 16, 1.1, 0.7, 50, 1.0, 0.0, 1)
    assert variants(3, 1, 2.0, 1.0, 0, 0.9, 0.1, 2) == first
    assert variants(16, 77, 1.0, 1.0, 1, 0.5, 0.0, 1) == first
    assert variants(128, 5, 1.0, 2.0, 0, 1.0, 0.0, 1) < first


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"top_p": 1.5}, ValueError, "top_p must be from 0 to 1"),
        ({"min_p": nan}, ValueError, "min_p must be from 0 to 1"),
        ({"top_k": -1}, ValueError, "top_k must be 0 or more"),
        ({"top_k": 2.5}, TypeError, "top_k must be an integer"),
        ({"min_tokens_to_keep": 0}, ValueError, "min_tokens_to_keep must be 1 or more"),
        ({"repetition_penalty": 1.2}, ValueError, "needs input_ids"),
        ({"banned": [3]}, TypeError, "banned must be a tensor"),
    ],
)
def test_bad_settings(one_rig, settings, error, words):
    with one_rig.use(), pytest.raises(error, match=words):
        sample(one_rig.random(1, 9), **settings)


def test_numpys_numbers_serve_as_settings():
    logits = torch.randn(3, 9)
    assert torch.equal(sample(logits, top_k=np.int64(1), top_p=np.float32(0.5)), logits.argmax(1))


@pytest.mark.skipif(CARD is not None, reason="an assertion on a card ends the process's use of it")
@pytest.mark.parametrize("value", [nan, inf, -inf])
def test_a_row_that_is_no_distribution(one_rig, value):
    logits = torch.full((1, 9), -inf).index_fill(1, torch.tensor(4), value)
    with one_rig.use(), pytest.raises(RuntimeError, match="a row of scores has a NaN"):
        sample(logits, top_k=3, top_p=0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [32000, 50257, 262144 + 16])
def test_whole_vocabularies_alone_and_in_a_batch(card, vocabulary):
    spreads = torch.logspace(-1, 1, 24, device=card.device)[:, None]
    logits = (card.random(24, vocabulary) * spreads).to(BF16)
    for settings in {"top_k": 50, "top_p": 0.913}, {"top_p": 0.913}, {"top_k": 20000}:
        settings |= {"temperature": 0.7}
        ours, theirs = check(card, logits, 2e-5 * ("top_p" in settings), **settings)
        assert ours[ours.isfinite() & theirs.isfinite()].equal(
            theirs[ours.isfinite() & theirs.isfinite()]
        )
        for row in 0, 11, 23:
            alone = card.run(lambda: sample(logits[row, None], return_scores=True, **settings))  # noqa: B023
            assert alone[1].equal(ours[row, None])
