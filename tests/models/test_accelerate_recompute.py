"""Under checkpointing, hooks and patches may come and go between a forward and its backward."""

import gc
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from tiny_models import assert_close, gradients, ops_in, pair, step, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import opreg
from opreg.core import torch_private
from opreg.models import recompute


def checkpointed(family, reentrant=False):
    """As wide as its MLP, so that PyTorch cannot tell saved tensors apart by their shapes."""
    options = {"num_hidden_layers": 1, "intermediate_size": 64, "attention": "eager"}
    options |= {"layer_types": None} if family == "gemma3_text" else {}
    options |= {"first_k_dense_replace": 0} if family == "deepseek_v3" else {}
    stock, model = pair(family, **options)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return stock, model


def watched(owner, name):
    function = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: function(*args, **kwargs))


@contextmanager
def wrapped(parent, name):
    child = getattr(parent, name)
    setattr(parent, name, nn.Sequential(child))
    yield
    setattr(parent, name, child)


def disturbances(layer):
    """Contexts that change nothing of what the layer computes."""
    found = {"global": partial(nn.modules.module.register_module_forward_hook, lambda *_: None)}
    for name, module in layer.named_modules():
        found[f"hook {name}"] = partial(module.register_forward_hook, lambda *_: None)
        found[f"forward {name}"] = partial(watched, module, "forward")
        kind = type(module).__base__ if hasattr(module, "_opreg_swap") else type(module)
        found[f"class {kind.__name__}"] = partial(watched, kind, "forward")
        for method in {"_norm", "_apply_gate"} & set(dir(module)):
            found[f"{method} {name}"] = partial(watched, module, method)
        for child in {"down_proj", "input_layernorm", "q_norm"} & set(module._modules):
            found[f"wrapped {name}.{child}"] = partial(wrapped, module, child)
    found["rotate_half"] = partial(watched, sys.modules[type(layer).__module__], "rotate_half")
    return found


def loss_of(model, seed=0):
    return model(tokens(seed=seed), labels=tokens(seed=seed), use_cache=False).loss


@pytest.mark.parametrize(
    ("family", "reentrant"),
    [(family, False) for family in ("qwen3", "mixtral", "gemma3_text", "deepseek_v3")]
    + [("qwen3", True)],
)
def test_what_comes_or_goes_before_the_backward(family, reentrant):
    """Of two forwards, one is disturbed. So either backward finds one of them changed."""
    stock, model = checkpointed(family, reentrant)
    (loss_of(stock) + loss_of(stock, 1)).backward()
    expected = gradients(stock)
    for name, disturb in disturbances(model.model.layers[0]).items():
        for during_backward in (disturb, nullcontext):
            with disturb():
                loss = loss_of(model)
            loss = loss + loss_of(model, 1)
            with during_backward():
                loss.backward()
            assert_close({name: gradients(model)}, {name: expected})


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_accelerating_or_restoring_before_the_backward(family):
    stock, model = checkpointed(family)
    expected = step(stock)
    for change in (opreg.restore, opreg.accelerate):
        loss = loss_of(model)
        change(model)
        kinds = [*map(type, model.modules())]
        loss.backward()
        assert_close({"loss": loss, **gradients(model)}, expected)
        assert [*map(type, model.modules())] == kinds


def test_a_checkpoint_around_others_and_two_backwards():
    stock, model = checkpointed("llama")
    hook = partial(nn.modules.module.register_module_forward_hook, lambda *_: None)
    for first, second in ((hook, nullcontext), (nullcontext, hook)):
        with first():
            loss = checkpoint(loss_of, model, use_reentrant=False)
        for during_backward in (second, first):
            with during_backward():
                loss.backward(retain_graph=True)
            assert_close({"loss": loss, **gradients(model)}, step(stock))


def test_a_checkpointed_step_stays_fused_and_leaves_nothing_behind():
    model = checkpointed("qwen3")[1]
    gc.collect()
    before = len(recompute._forwards), len(recompute._runs)
    assert ops_in(lambda: step(model))[1] >= {"add_rms_norm", "swiglu_backward", "rotary_backward"}
    gc.collect()
    assert (len(recompute._forwards), len(recompute._runs)) == before


def test_other_hooks_that_save_tensors():
    class Pack:
        __hash__ = None
        __slots__ = ()

        def __call__(self, tensor):
            return tensor.detach()

    stock, model = pair()
    with torch.autograd.graph.saved_tensors_hooks(Pack(), lambda tensor: tensor):
        assert_close(step(model), step(stock))


def test_a_pytorch_that_cannot_name_the_checkpoint_gets_the_stock_layers(monkeypatch):
    monkeypatch.setattr(torch_private, "_top_hooks", None)
    stock, model = checkpointed("llama")
    with model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: None):
        loss = loss_of(model)
    loss.backward()
    assert_close({"loss": loss, **gradients(model)}, step(stock))
    model.gradient_checkpointing_disable()
    assert "swiglu" in ops_in(lambda: step(model))[1]
