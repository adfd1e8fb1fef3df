"""An accelerated model's loss, and the tools that people train with."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers
from tiny_models import (
    assert_close,
    assert_same,
    build,
    is_unread,
    logits,
    ops_in,
    pair,
    step,
    tokens,
)
from torch import nn

import opreg


def has_logits(model, **options):
    return not is_unread(model(tokens(), **{"labels": tokens()} | options).logits)


def test_logits_wait_only_in_training_with_labels():
    stock, model = pair()
    assert not has_logits(model)
    assert has_logits(model, labels=None)
    with torch.no_grad():
        assert has_logits(model)
    assert has_logits(model.eval())
    assert_close(model(tokens(), labels=tokens())[:2], stock(tokens(), labels=tokens())[:2])
    opreg.accelerate(model.train(), fused_loss=False)
    assert has_logits(model)
    assert_same(stock, model, "cross_entropy")


@pytest.mark.parametrize("fused_loss", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 5},
        {"num_items_in_batch": torch.tensor(40), "shift_labels": tokens(seed=1)},
        {"labels": tokens().masked_fill(tokens() < 40, -100)},
        {"labels": tokens().clamp(min=40), "ignore_index": 40},
        {"labels": tokens()[:, -3:], "logits_to_keep": 3},
    ],
)
def test_the_arguments_of_the_loss(fused_loss, options):
    assert_same(*pair(fused_loss=fused_loss), **options)


def test_labels_by_position_and_a_tuple_of_outputs():
    given = tokens(), None, None, None, None, tokens()
    expected, found = (model(*given, return_dict=False) for model in pair())
    assert len(found) == len(expected)
    assert is_unread(found[1])
    assert_close(found[:2], expected[:2])


def test_a_loss_function_of_the_users_stays():
    stock, model = pair()
    stock.loss_function = model.loss_function = lambda logits, **rest: logits.square().mean()
    assert_same(stock, model)
    assert "loss function of its own" in opreg.accelerate(model).left[""]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant):
    stock, model = pair(family)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    runs = []
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *args: runs.append(1))
    found, called = ops_in(lambda: step(model))
    assert_close(found, step(stock))
    assert len(runs) == 2
    assert "rotary_backward" in called


def test_the_mlp_does_not_keep_its_product():
    def kept(model):
        shapes, x = [], torch.randn(2, 8, 64, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.numel()), id):
            model.model.layers[0].mlp(x)
        return shapes.count(2 * 8 * model.config.intermediate_size)

    assert [kept(model) for model in pair()] == [4, 2]


def test_second_derivatives():
    def curvature(model):
        weights = list(model.model.layers[0].parameters())
        grads = torch.autograd.grad(model(tokens()).logits.sin().mean(), weights, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), weights)

    stock, model = pair(attention="eager")
    assert_close(curvature(model), curvature(stock))


def test_gradients_for_each_sample_by_torch_func():
    def each_gradient(model):
        def loss(weights, ids):
            inputs = {"input_ids": ids[None], "labels": ids[None]}
            return torch.func.functional_call(model, weights, (), inputs).loss

        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        return torch.vmap(torch.func.grad(loss), (None, 0))(weights, tokens())

    stock, model = pair(attention="eager")
    assert_close(each_gradient(model), each_gradient(stock))


ADAPTERS = {
    "attention": ("qwen3", {"target_modules": ["q_proj", "v_proj"]}),
    "all": ("llama", {"target_modules": "all-linear", "modules_to_save": ["input_layernorm"]}),
    "head": ("llama", {"target_modules": ["lm_head", "down_proj"]}),
    "experts": (
        "qwen3_moe",
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "mlp.gate.weight"]},
    ),
}


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("first", ["lora", "accelerate"])
def test_lora(adapter, first):
    family, targets = ADAPTERS[adapter]

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, **targets)
        return peft.get_peft_model(model, config)

    stock, model = map(adapted, (build(family),) + pair(family)[first == "accelerate" :][:1])
    if first == "lora":
        left = opreg.accelerate(model).left
        assert ("base_model.model.lm_head" in left) == (adapter == "head")
    assert_same(stock, model, "add_rms_norm", "rotary")
    assert has_logits(model) == (adapter == "head")
    assert_close(logits(model.merge_and_unload()), logits(stock))


def trained(model, folder, loss=None, **options):
    labels = [row.masked_fill(torch.arange(8) < n, -100) for n, row in enumerate(tokens(6))]
    data = [{"input_ids": x, "labels": y, "unused": "text"} for x, y in zip(tokens(6), labels)]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=3,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        save_strategy="no",
        **options,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        compute_loss_func=loss,
        compute_metrics=lambda found: {"mean": found.predictions.mean()},
    )
    try:
        training_loss, scores = trainer.train().training_loss, trainer.evaluate(data)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    return [training_loss, scores["eval_loss"], scores["eval_mean"], *model.parameters()]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_smoothing_factor": 0.1},
        {"loss": lambda outputs, labels, num_items_in_batch: outputs.logits.square().mean()},
    ],
    ids=["plain", "smoothing", "own loss"],
)
def test_trainer_with_gradient_accumulation(tmp_path, options):
    stock, model = pair()
    found, called = ops_in(lambda: trained(model, tmp_path, **options))
    assert_close(found, trained(stock, tmp_path, **options))
    assert "add_rms_norm" in called


def test_trainers_mixed_precision_wrapper_follows_later_calls(tmp_path):
    stock, model = pair()
    unread = []
    model.register_forward_hook(lambda module, args, output: unread.append(output.logits))
    found, expected = (trained(each, tmp_path, bf16=True) for each in (model, stock))
    assert sum(map(is_unread, unread)) == 6
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)
    assert "forward" in vars(model)
    assert not has_logits(model.train())
    assert "" in opreg.accelerate(model, fused_loss=False).swapped
    assert has_logits(model)
    opreg.restore(model)
    assert not ops_in(lambda: step(model))[1]


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2"])
def test_compile_as_one_graph(family):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    options = {"num_hidden_layers": 1} | ({"layer_types": None} if family == "gemma2" else {})
    stock, model = build(family, **options), build(family, **options)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert "_orig_mod" in opreg.accelerate(compiled).swapped
    found = step(compiled, use_cache=False)
    assert_close(list(found.values()), list(step(stock).values()))
    assert "opreg.linear_cross_entropy" in graphs[0]
    assert "rotary.default" not in graphs[0]


@pytest.mark.filterwarnings("ignore:.*jit.trace")
def test_a_trace_has_the_stock_code():
    stock, model = (torch.jit.trace(m.model.layers[0].mlp, torch.ones(2, 64)) for m in pair())
    assert model.code == stock.code


@pytest.mark.parametrize("first", ["offload", "accelerate"])
def test_offloading(tmp_path, first):
    stock, model = pair("qwen3_moe")
    if first == "offload":
        opreg.restore(model)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cpu")
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "disk")
    accelerate.dispatch_model(model, places, offload_dir=tmp_path)
    if first == "offload":
        assert "device_map" in opreg.accelerate(model).left["model.norm"]
    assert model.lm_head.weight.is_meta
    assert_close(logits(model), logits(stock))
    assert_close(*(each(tokens(), labels=tokens()).loss for each in (model, stock)))


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
def test_quantized_layers_are_called_as_they_are():
    stock, model = (torch.ao.quantization.quantize_dynamic(m.eval(), {nn.Linear}) for m in pair())
    for _ in ("quantized after the call", "and before it"):
        found, called = ops_in(lambda: logits(model))
        torch.testing.assert_close(found, logits(stock), rtol=0, atol=0.05)
        assert "swiglu" in called
        assert "quantized" in opreg.accelerate(model).left["model.layers.0.mlp.down_proj"]


def test_a_replica_for_data_parallel_uses_its_own_weights():
    """As `torch.nn.parallel.replicate` makes one, which needs several cards."""

    def replica(module):
        made = module._replicate_for_data_parallel()
        for name, child in module.named_children():
            setattr(made, name, replica(child))
        for name, weight in module._parameters.items():
            setattr(made, name, None if weight is None else weight / 2)
        return made

    expected, found = (replica(copy.deepcopy(m))(tokens(), labels=tokens()) for m in pair())
    assert_close(found[:2], expected[:2])
