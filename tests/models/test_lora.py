"""Fused LoRA, against PEFT's own code."""

import copy
from contextlib import nullcontext
from functools import partial
from unittest import mock

import peft
import pytest
import torch
from tiny_models import assert_close, build, gradients, logits, step, tokens
from torch import nn
from torch.utils import checkpoint
from transformers.pytorch_utils import Conv1D

import opreg
from opreg.models import linear
from opreg.models.steps.projections import Adapter

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def config(**options):
    defaults = {"r": 4, "lora_alpha": 6, "init_lora_weights": False, "target_modules": "all-linear"}
    return peft.LoraConfig(**defaults | options)


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**options))


def adapted_pair(make=build, is_late=False, **options):
    stock, model = adapted(make(), **options), make()
    if is_late:
        opreg.accelerate(model)
    model = adapted(model, **options)
    if not is_late:
        opreg.accelerate(model)
    return stock, model


def fused_in(call):
    """The result, and how many adapters were fused on the way."""
    with mock.patch.object(Adapter, "forward", autospec=True, side_effect=Adapter.forward) as spy:
        result = call()
    return result, spy.call_count


def seeded(call, *args):
    torch.manual_seed(2)
    return {"result": call(*args), "generator": torch.get_rng_state()}


def own_model(dtype=FP32):
    """Nothing here is known to opreg, and the activation overwrites its input."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 24), nn.ReLU(inplace=True), Conv1D(8, 24)).to(dtype)


OWN = {"target_modules": ["0", "2"]}


def own_step(model, context=nullcontext, is_strided=False):
    x = torch.randn(3, 5, 16, generator=torch.Generator().manual_seed(3)).to(BF16)
    x = x.to(next(model.parameters()).dtype).requires_grad_()
    with context():
        out = model(x.transpose(0, 1) if is_strided else x)
    out.double().sin().sum().backward()
    return {"out": out.detach(), "x": x.grad, **gradients(model)}


pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.mark.parametrize(
    ("family", "options", "count"),
    [
        ("llama", {}, 14),
        ("qwen2", {"bias": "all", "use_rslora": True}, 14),
        ("qwen3", {"lora_dropout": 0.3}, 14),
        ("gemma3_text", {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 1}}, 14),
        ("llama", {"target_modules": ["v_proj", "gate_proj"]}, 4),
        ("llama", {"layers_to_transform": [1], "target_modules": ["down_proj"]}, 1),
        ("deepseek_v3", {"target_modules": ["q_a_proj", "kv_b_proj", "o_proj"]}, 6),
    ],
)
def test_a_step_has_the_gradients_and_random_stream_of_peft(family, options, count):
    stock, model = adapted_pair(partial(build, family), **options)
    found, fused = fused_in(lambda: seeded(step, model))
    assert_close(found, seeded(step, stock))
    assert fused == count
    assert_close(logits(model.eval()), logits(stock.eval()))


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("is_strided", [False, True])
def test_any_model_before_or_after_accelerate(is_late, is_strided):
    stock, model = adapted_pair(own_model, is_late, lora_dropout=0.3, **OWN)
    found, fused = fused_in(lambda: seeded(own_step, model, nullcontext, is_strided))
    assert_close(found, seeded(own_step, stock, nullcontext, is_strided))
    assert fused == 2 - is_strided
    assert fused_in(lambda: own_step(copy.deepcopy(model)))[1] == 2
    opreg.restore(model)
    assert [*map(type, model.modules())] == [*map(type, stock.modules())]


def test_adapters_on_a_model_that_is_not_accelerated_stay_pefts():
    restored, other = own_model(), own_model()
    for model in (restored, other):
        opreg.accelerate(model)
    opreg.restore(restored)
    for model in (restored, own_model()):
        assert type(adapted(model, **OWN).base_model.model[0]) is peft.tuners.lora.Linear


@pytest.mark.parametrize(
    ("base", "autocast", "count"),
    [(BF16, None, 2), (BF16, BF16, 2), (FP32, BF16, 2), (FP16, FP16, 2), (FP16, None, 0)],
)
def test_fp32_adapters_are_about_as_accurate_as_pefts(base, autocast, count):
    stock, model = adapted_pair(partial(own_model, base), **OWN)
    context = partial(torch.autocast, "cpu", autocast, enabled=autocast is not None)
    exact, expected = own_step(copy.deepcopy(stock).double()), own_step(stock, context)
    found, fused = fused_in(lambda: own_step(model, context))
    assert fused == count
    for name, value in exact.items():
        assert found[name].dtype is expected[name].dtype
        errors = [(each[name] - value).norm() for each in (found, expected)]
        assert errors[0] <= max(2 * errors[1], 2**-7 * value.norm()), name


def second_adapter(model, *active):
    torch.manual_seed(4)
    model.add_adapter("second", config(target_modules=["q_proj", "down_proj"]))
    model.base_model.set_adapter([*active])


def hook(model):
    of_b = model.get_submodule("base_model.model.model.layers.0.mlp.up_proj.lora_B.default")
    of_b.register_forward_hook(lambda module, args, output: 2 * output)


CHANGES = {
    "disabled": (lambda model: model.base_model.disable_adapter_layers(), 0),
    "merged": (lambda model: model.merge_adapter(), 0),
    "both": (lambda model: (model.merge_adapter(), model.base_model.disable_adapter_layers()), 0),
    "switched": (lambda model: second_adapter(model, "second"), 4),
    "several": (lambda model: second_adapter(model, "default", "second"), 10),
    "hooked": (hook, 13),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_adapters_counts(name):
    (change, count), (stock, model) = CHANGES[name], adapted_pair()
    logits(model)
    change(stock)
    change(model)
    found, fused = fused_in(lambda: logits(model))
    assert_close(found, logits(stock))
    assert fused == count


def test_adapters_that_are_mixed_in_a_batch():
    stock, model = (each.eval() for each in adapted_pair())
    names = {"adapter_names": ["__base__", "default"]}
    assert_close(logits(model, **names), logits(stock, **names))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_other_kinds_run_as_peft_has_them(options):
    make = partial(build, attention_bias=True, mlp_bias=True, num_hidden_layers=1)
    stock, model = adapted_pair(make, **options | {"init_lora_weights": True})
    found, fused = fused_in(lambda: step(model))
    assert_close(found, step(stock))
    assert not fused
    assert "base_model.model.model.layers.0.mlp.up_proj" in opreg.accelerate(model).left


def test_a_release_of_peft_with_an_unknown_feature_is_left(monkeypatch):
    def forward(self, x):
        return self.base_layer(x) * self.new_feature if self.lora_variant else x

    monkeypatch.setattr(linear, "is_own", lambda *_: True)
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", forward)
    summary = opreg.accelerate(adapted(own_model(), **OWN))
    assert not summary.swapped
    assert "PEFT" in summary.left["base_model.model.0"]


def test_a_new_adapter_leaves_the_bits_of_the_logits():
    """With gradients and without, which is why DPO starts at log 2."""
    model = adapted_pair(lambda: build().to(BF16), init_lora_weights=True)[1]
    with model.disable_adapter():
        expected = logits(model)
    assert torch.equal(model(tokens()).logits, expected)


def test_the_compiler_gets_one_graph():
    torch.compiler.reset()
    stock, model = adapted_pair(own_model, **OWN)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close([*own_step(compiled).values()], [*own_step(stock).values()])


def selectively():
    return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}]
    + [{"use_reentrant": False, "context_fn": selectively}],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpoints_recompute_the_same_dropout(options):
    stock, model = adapted_pair(lora_dropout=0.3)
    model.gradient_checkpointing_enable(options)
    model.enable_input_require_grads()
    assert_close(seeded(step, model), seeded(step, stock))


def test_second_derivatives_see_the_same_dropout():
    def curvature(model):
        weights = [each for each in model.parameters() if each.requires_grad]
        grads = torch.autograd.grad(model(tokens()).logits.sin().mean(), weights, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), weights)

    stock, model = adapted_pair(partial(build, attention="eager"), lora_dropout=0.3)
    assert_close(seeded(curvature, model), seeded(curvature, stock))
