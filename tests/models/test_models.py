"""Unmodified `transformers` models give the same results with every op patched."""

from functools import partial

import pytest
import torch
from rig import CARD

import opreg
from opreg.tools.bench import models
from opreg.tools.bench.model_report import MAX_DIFFERENCE
from opreg.tools.bench.model_run import difference

transformers = pytest.importorskip("transformers")

SMALL = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_experts": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 1000,
}
# What no transformer does without.
ALWAYS_RUN = {"mul", "add", "mean", "cat", "silu"}


def patched(rig, call, **options):
    with rig.use(**options), opreg.record() as log:
        result = call()
    assert {row.op for row in log.rows if row.config} >= ALWAYS_RUN
    return result


@pytest.mark.parametrize("run", [models.prefill, models.training_step, models.generation])
@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_the_benchmarked_jobs_with_random_weights(one_rig, name, run):
    architecture = models.ARCHITECTURES[name]
    # A card gets the true widths.
    changes = {"num_hidden_layers": 1, "num_experts": 16, "vocab_size": 32003} if CARD else SMALL
    small = architecture._replace(config=architecture.config | changes)
    model = models.build(small, one_rig.device, torch.float32)
    call = partial(run, model, models.prompt(model, 2, 9))
    if run is models.generation:
        call = partial(call, count=8 if CARD else 2)
        tokens = patched(one_rig, call)
        assert torch.equal(tokens, call())
        assert models.shortfall(*call.args, tokens) < 1e-4
        assert models.shortfall(*call.args, tokens // 2) > MAX_DIFFERENCE
    else:
        assert difference(patched(one_rig, call), call()) < 1e-4


@pytest.mark.skipif(CARD is not None, reason="a card runs random weights, which need no download")
def test_a_pretrained_model_gives_the_same_greedy_tokens(one_rig):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = tokenizer("The capital of France is", return_tensors="pt").input_ids
    call = partial(models.generation, model, tokens, count=2)
    expected = call()
    assert "Paris" in tokenizer.decode(expected[0])
    # The interpreter takes minutes over these weights' matmuls, and seconds over its attention.
    assert torch.equal(patched(one_rig, call, exclude=["matmul", "sdpa"]), expected)
