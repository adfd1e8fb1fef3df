"""Whole models on a chip with no kernels of its own."""

import copy
import io
from functools import partial

import pytest
import torch
import transformers
from toy_chip import TOY, assert_as_on_cpu, moved, on_chip

import opreg
from opreg.plugin import Limits

LAYER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.1,
}
DECODER = LAYER | {"vocab_size": 48, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
MODELS = {
    "llama": ("CausalLM", DECODER),
    "qwen3_moe": ("CausalLM", DECODER | EXPERTS),
    "bert": ("MaskedLM", LAYER | NO_DROPOUT | {"vocab_size": 48, "max_position_embeddings": 8}),
    "t5": ("Seq2SeqLM", T5 | {"vocab_size": 48, "decoder_start_token_id": 0}),
    "vit": ("ImageClassification", LAYER | NO_DROPOUT | {"image_size": 8, "patch_size": 4}),
}


def pair(family):
    task, sizes = MODELS[family]
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    return model, copy.deepcopy(model).to(TOY)


def batch(family):
    if family == "vit":
        return {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}
    ids, mask = torch.randint(3, 48, (2, 6)), torch.ones(2, 6, dtype=torch.long)
    mask[1, :2] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def train(model, inputs, steps=2):
    """The loss before each step, and after the last."""
    inputs = {name: each.to(model.device) for name, each in inputs.items()}
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    for _ in range(steps):
        loss = model.train()(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    with torch.no_grad():
        return [*losses, model(**inputs).loss.item()]


@pytest.mark.parametrize("family", MODELS)
@on_chip
def test_training_follows_the_cpus_loss(family):
    (on_cpu, model), inputs = pair(family), batch(family)
    with opreg.record() as log:
        losses = train(model, inputs)
    assert losses == pytest.approx(train(on_cpu, inputs), rel=1e-3)
    assert losses[-1] < 0.97 * losses[0]
    assert any("attention" in row.op and row.path == "triton" for row in log.rows)


@partial(on_chip, limits=Limits(cores=2, buffer_bytes=192 * 1024, lacks={torch.float64}))
def test_a_chip_with_few_cores_trains_too():
    (on_cpu, model), inputs = pair("qwen3_moe"), batch("qwen3_moe")
    assert train(model, inputs, 1) == pytest.approx(train(on_cpu, inputs, 1), rel=1e-3)
    many_dims = torch.randn(2, 1, 2, 1, 2, 1, 2), torch.randn(2, 1, 2, 1, 2, 1)
    assert_as_on_cpu(torch.add, *many_dims)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@on_chip
def test_generation_gives_the_cpus_tokens(family):
    (on_cpu, model), inputs = pair(family), batch(family)

    def generate(model, **options):
        prompt = {name: inputs[name].to(model.device) for name in ("input_ids", "attention_mask")}
        return model.eval().generate(**prompt, max_new_tokens=3, **options).cpu()

    greedy = generate(on_cpu)
    assert torch.equal(generate(model), greedy)
    assert torch.equal(generate(model, do_sample=True, top_p=1e-3), greedy)
    opreg.accelerate(model)
    assert torch.equal(generate(model), greedy)


@on_chip
def test_the_invariant_mode_takes_a_mask():
    (on_cpu, model), inputs = pair("llama"), batch("llama")
    with opreg.use(invariant=True):
        loss = model(**moved(inputs)).loss
        assert moved(inputs["attention_mask"]).sum().item() == 10
    assert loss.item() == pytest.approx(on_cpu(**inputs).loss.item(), rel=1e-3)


@on_chip
def test_a_model_can_be_copied_saved_and_loaded():
    on_cpu, file = torch.nn.Linear(3, 2), io.BytesIO()
    model = copy.deepcopy(on_cpu).to(TOY)
    twin = copy.deepcopy(model)
    torch.save(model.state_dict(), file)
    torch.nn.init.zeros_(model.weight)
    for weight in twin.weight, torch.load(io.BytesIO(file.getvalue()))["weight"]:
        assert weight.device.type == TOY
        assert torch.equal(weight.cpu(), on_cpu.weight)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@on_chip
def test_recurrent_layers_train(kind):
    on_cpu, x = getattr(torch.nn, kind)(4, 3), torch.randn(2, 2, 4)

    def gradients(layer, x):
        loss = layer(x)[0].square().sum()
        return [each.cpu() for each in torch.autograd.grad(loss, layer.parameters())]

    found = gradients(copy.deepcopy(on_cpu).to(TOY), moved(x))
    torch.testing.assert_close(found, gradients(on_cpu, x))


@on_chip
@torch.no_grad()
def test_an_encoder_layer_evaluates():
    on_cpu = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    x = torch.randn(2, 3, 16)
    torch.testing.assert_close(copy.deepcopy(on_cpu).to(TOY)(moved(x)).cpu(), on_cpu(x))
