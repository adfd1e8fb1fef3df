"""A layer's steps as autograd nodes, wherever autograd has more to do than one plain pass."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
from tiny_models import SIZES, assert_close, assert_same, gradients, pair, step, tokens
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from transformers import AutoConfig, AutoModelForCausalLM

import opreg
from opreg.models.swap import swap_of


def nodes_of(output):
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return Counter(node.name() for node in seen)


def hidden_of(model):
    return model.model(tokens(), use_cache=False).last_hidden_state


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral"])
def test_a_layer_is_one_node_on_each_side_of_its_attention(family):
    nodes = nodes_of(hidden_of(pair(family, attention="sdpa")[1]))
    assert nodes["_NodeBackward"] == 2 * SIZES["num_hidden_layers"]
    assert not nodes.keys() & {"MmBackward0", "AddBackward0"}


def other_pair(family):
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES)).train()
    model = copy.deepcopy(stock)
    assert "model.layers.0" in opreg.accelerate(model).swapped
    return stock, model


@pytest.mark.parametrize("family", ["phi3", "olmo2", "glm4"])
def test_other_wirings(family):
    assert_same(*other_pair(family), "swiglu_backward")


@pytest.mark.parametrize("name", ["mlp", "mlp.gate_proj"])
def test_a_hook_that_writes_to_the_residual(name):
    """OLMo 2's MLP takes the residual itself."""
    models = other_pair("olmo2")
    for each in models:
        hooked = each.model.layers[0].get_submodule(name)
        hooked.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    assert_same(*models)


@pytest.mark.parametrize("trained", ["embed", "q_norm", "k_proj", "1.post_attention", "0.mlp.down"])
def test_frozen_parameters(trained):
    stock, model = pair("qwen3", attention_bias=True)
    for each in (stock, model):
        for name, parameter in each.named_parameters():
            parameter.requires_grad_(trained in name)
    assert_close(step(model), step(stock))


def test_a_graph_that_is_kept_gives_the_same_again():
    model = pair("qwen3")[1]
    loss, found = hidden_of(model).sin().sum(), []
    for _ in range(2):
        loss.backward(retain_graph=True)
        found.append(gradients(model))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_weight_that_changes_before_the_backward_is_an_error():
    model = pair()[1]
    loss = hidden_of(model).sum()
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_batched_gradients():
    def rows(model):
        hidden, weights = hidden_of(model), [*model.model.layers[0].parameters()]
        grads = torch.randn(3, *hidden.shape, generator=torch.Generator().manual_seed(0))
        return torch.autograd.grad(hidden, weights, grads / 10, is_grads_batched=True)

    stock, model = pair(attention="eager")
    assert_close(rows(model), rows(stock))


def test_second_derivatives_of_a_layer_that_runs_twice():
    def curvature(model):
        layers = model.model.layers
        layers[1], weights = layers[0], [*layers[0].parameters()]
        grads = torch.autograd.grad(hidden_of(model).sin().mean(), weights, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), weights)

    stock, model = pair("qwen3", attention="eager")
    assert_close(curvature(model), curvature(stock))


def test_a_backward_under_autocast_keeps_the_dtypes_of_its_forward():
    stock, model = pair(attention="sdpa")
    hidden_of(stock).sin().mean().backward()
    loss = hidden_of(model).sin().mean()
    with torch.autocast("cpu", torch.bfloat16):
        loss.backward()
    assert_close(gradients(model), gradients(stock))


def test_gradients_reach_the_keys_in_a_cache():
    def continued(model):
        cache = model.model(tokens(), use_cache=True).past_key_values
        model.model(tokens(seed=1), past_key_values=cache).last_hidden_state.sin().mean().backward()
        return gradients(model)

    stock, model = pair("qwen3")
    assert_close(continued(model), continued(stock))


@pytest.mark.parametrize("stops_early", [True, False])
@pytest.mark.parametrize("is_whole", [False, True])
def test_a_checkpoint_recomputes_no_more_matmuls_than_with_the_stock_model(stops_early, is_whole):
    def counted(model):
        if not is_whole:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        run = partial(checkpoint, hidden_of, use_reentrant=False) if is_whole else hidden_of
        with set_checkpoint_early_stop(stops_early):
            loss = run(model).sin().mean()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loss.backward()
        names = Counter(event.name for event in profile.events())
        return names["aten::mm"] + names["aten::addmm"], gradients(model)

    stock, model = pair(attention="sdpa")
    (found, grads), (expected, stock_grads) = counted(model), counted(stock)
    assert_close(grads, stock_grads)
    # The profiler also counts a stock matmul that is stopped as it saves its factors. And the
    # gradients of q, k and v take two matmuls, not six.
    layers = SIZES["num_hidden_layers"]
    assert found == expected - 4 * layers - stops_early * (0 if is_whole else layers)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("grad", [False, True])
def test_a_layers_output_may_be_overwritten(family, grad):
    model, shift = pair(family, num_hidden_layers=1)[1], torch.ones(64, requires_grad=True)
    seen = []
    model.model.layers[0].register_forward_hook(lambda module, args, output: seen.append(output))
    with torch.set_grad_enabled(grad):
        hidden_of(model)
    seen[0].add_(shift).sum().backward()
    assert shift.grad.eq(2 * 8).all()


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_without_padding_the_whole_layer_is_one_node(one_rig, family):
    stock, model = (each.to(one_rig.device) for each in pair(family, num_hidden_layers=1))
    ids = tokens().to(one_rig.device)
    mask = torch.arange(8, device=ids.device) < ids.new_tensor([[8], [5]])
    given = {"attention_mask": mask.long(), "labels": ids.where(mask, -100), "use_cache": False}
    with one_rig.use(include=["attention"]):
        loss = model(ids, **given).loss
        nodes = nodes_of(loss)
        loss.backward()
    assert nodes["_NodeBackward"] == 1
    assert_close({"loss": loss, **gradients(model)}, step(stock, **given))


@pytest.mark.filterwarnings("ignore")
def test_beneath_a_frame_that_the_compiler_gives_up_on():
    torch.compiler.reset()
    stock, model = pair(num_hidden_layers=1)
    layer = model.model.layers[0]
    fused = partial(swap_of(type(layer)).forward, layer)
    skipped = torch.compiler.disable(lambda x, **kwargs: fused(x, **kwargs), recursive=False)
    layer.forward = torch.compile(skipped, backend="eager")
    assert_close(step(model, use_cache=False), step(stock))
