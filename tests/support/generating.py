"""Compare `generate` on an accelerated model with the stock model's."""

import copy
from collections import Counter

import torch
from rig import CARD
from tiny_models import build, tokens

import opreg

DEVICE = CARD.device if CARD else "cpu"
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def scope(**options):
    """The interpreter is slow, so here the ops run their references unless a test names them."""
    if CARD:
        return opreg.use(**options)
    return opreg.use(**{"simulate": True, "include": ["take_rows"]} | options)


def pair(family="llama", change=None, **options):
    """A stock model and an accelerated copy, each after `change`."""
    stock = build(family, **options).to(DEVICE).eval()
    model = copy.deepcopy(stock)
    opreg.accelerate(model)
    return [change(each) or each for each in (stock, model)] if change else (stock, model)


def prompts(batch=2, length=8, padding=(3,), seed=0):
    """The first rows have that much padding on the left."""
    ids = tokens(batch, length, seed).to(DEVICE)
    mask = torch.ones_like(ids)
    for row, count in enumerate(padding):
        ids[row, :count] = mask[row, :count] = 0
    return {"input_ids": ids, "attention_mask": mask}


def generated(model, **options):
    """The output, with the generator's state after it."""
    torch.manual_seed(1)
    output = model.generate(**{"max_new_tokens": 5} | prompts() | EVERYTHING | options)
    return output, torch.get_device_module(
        DEVICE
    ).get_rng_state() if CARD else torch.get_rng_state()


def steps_in(log):
    """How many there were for each reason, such as "replayed"."""
    steps = Counter()
    for row in log.rows:
        steps[row.reason] += row.count * (row.op == "generate")
    return +steps


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def assert_alike(found, expected):
    if isinstance(expected, torch.Tensor):
        assert found.tolist() == expected.tolist()
        return
    assert type(found) is type(expected)
    assert found.keys() == expected.keys()
    assert found.sequences.tolist() == expected.sequences.tolist()
    _assert_close((found.scores, found.logits), (expected.scores, expected.logits))
    assert_caches_alike(cache_of(found), cache_of(expected))


def assert_caches_alike(found, expected):
    assert type(found) is type(expected)
    for ours, theirs in zip(found.layers, expected.layers, strict=True):
        assert type(ours) is type(theirs)
        assert getattr(ours, "get_seq_length", int)() == getattr(theirs, "get_seq_length", int)()
        _assert_close(_tensors_of(ours), _tensors_of(theirs))


def _tensors_of(layer):
    names = "keys", "values", "conv_states", "recurrent_states"
    return [getattr(layer, name, None) for name in names]


def _assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def compare(stock, model, fresh=dict, **options):
    """The accelerated model's steps, once it has generated what stock does.

    `fresh` makes the options that a call uses up.
    """
    expected, state = generated(stock, **options, **fresh())
    with scope(), opreg.record() as log:
        found, its_state = generated(model, **options, **fresh())
    assert_alike(found, expected)
    assert torch.equal(its_state, state)
    return steps_in(log)


def assert_captured(steps):
    assert steps.keys() - {"captured"} == {"replayed"}, steps


def assert_ordinary(steps, reason):
    assert len(steps) == 1, steps
    assert reason in next(iter(steps))
