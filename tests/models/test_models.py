"""Unmodified `transformers` models give the same results with every op patched."""

from functools import partial

import pytest
import torch
from rig import CARD

import opreg
from opreg.tools.bench.architectures import LLAMA_1B, QWEN_MOE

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


@torch.no_grad()
def prefill(model, tokens):
    return model.eval()(tokens, use_cache=True, logits_to_keep=1).logits


def training_step(model, tokens):
    """The embedding's gradient, which all the rest feeds."""
    model.zero_grad()
    model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    return model.get_input_embeddings().weight.grad


def generation(model, tokens, count=8 if CARD else 2):
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    mask = torch.ones_like(tokens)
    return model.eval().generate(tokens, attention_mask=mask, pad_token_id=0, **options)[:, -count:]


@pytest.mark.parametrize("run", [prefill, training_step, generation])
@pytest.mark.parametrize("architecture", [LLAMA_1B, QWEN_MOE], ids=str)
def test_the_benchmarked_models_with_random_weights(one_rig, architecture, run):
    # A card gets the true widths.
    changes = {"num_hidden_layers": 1, "num_experts": 16, "vocab_size": 32003} if CARD else SMALL
    model = architecture.changed(**changes).build(one_rig.device, torch.float32)
    call = partial(run, model, torch.randint(1000, (2, 9)).to(one_rig.device))
    ours, stock = patched(one_rig, call).float(), call().float()
    assert (ours - stock).norm() <= (0 if run is generation else 1e-4) * stock.norm()


@pytest.mark.skipif(CARD is not None, reason="a card runs random weights, which need no download")
def test_a_pretrained_model_gives_the_same_greedy_tokens(one_rig):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = tokenizer("The capital of France is", return_tensors="pt").input_ids
    call = partial(generation, model, tokens, count=2)
    expected = call()
    assert "Paris" in tokenizer.decode(expected[0])
    # The interpreter takes minutes over these weights' matmuls, and seconds over its attention.
    assert torch.equal(patched(one_rig, call, exclude=["matmul", "sdpa"]), expected)
