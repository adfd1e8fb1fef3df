"""A replay skips Python, yet `generate` sees whatever has changed since the last call."""

import contextlib
import copy
import pickle
import threading

import numpy as np
import peft
import pytest
import torch
from generating import (
    DEVICE,
    assert_alike,
    assert_captured,
    assert_ordinary,
    compare,
    generated,
    pair,
    scope,
    steps_in,
)
from torch import nn
from transformers import AttentionInterface, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

import opreg
from opreg.core.generators import throwaway_numbers
from opreg.models.generation import captured, sizes

SHORT = {"max_new_tokens": 3}
REUSED, RECAPTURED = {"replayed": 2}, {"captured": 1, "replayed": 2}


def after(change, **options):
    """The steps of a call, when both models have changed since a captured one."""
    models = pair(num_hidden_layers=1, **options)
    with scope():
        generated(models[1], **SHORT)
    for model in models:
        torch.manual_seed(2)
        change(model)
    return compare(*models, **SHORT)


def mlp_of(model):
    return model.model.layers[0].mlp


def in_place(model):
    mlp_of(model).up_proj.weight.data.normal_(std=0.1)


def other_memory(model):
    weight = mlp_of(model).up_proj.weight
    weight.data = weight.data.flip(0)


def other_parameter(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.flip(0))


def other_buffer(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq / 2


def other_module(model):
    mlp_of(model).act_fn = nn.Tanh()


def other_setting(model):
    model.model.layers[0].self_attn.scaling = 1.0


def own_loss(model):
    model.loss_function = lambda *_, **__: None
    if hasattr(model, "_opreg_swap"):
        assert "" in opreg.accelerate(model).left


def test_weights_that_change_in_place_need_no_new_graph():
    assert after(in_place) == REUSED


@pytest.mark.parametrize(
    "change",
    [other_memory, other_parameter, other_buffer, other_module, other_setting, own_loss],
)
def test_other_changes_are_captured_anew(change):
    assert after(change) == RECAPTURED


def test_a_sweep_over_numpys_numbers():
    """Each takes the address of an earlier one."""
    models = pair(num_hidden_layers=1)
    for scaling in np.linspace(0.1, 2, 5):
        for model in models:
            model.model.layers[0].self_attn.scaling = scaling
        assert compare(*models, **SHORT) == RECAPTURED


def test_a_changed_config():
    def change(model):
        model.config.num_hidden_layers = 1

    models = pair()
    compare(*models, **SHORT)
    [change(each) for each in models]
    assert compare(*models, **SHORT) == RECAPTURED


@pytest.mark.parametrize("where", ["", "model.layers.0.mlp.up_proj"])
def test_a_hook_is_called_for_each_token_until_it_is_removed(where):
    (stock, model), calls = pair(num_hidden_layers=1), []
    compare(stock, model, **SHORT)
    with model.get_submodule(where).register_forward_hook(lambda *_: calls.append(1)):
        assert_ordinary(compare(stock, model, **SHORT), f"{where or 'the model'} has a hook")
    assert len(calls) == 3
    assert compare(stock, model, **SHORT) == REUSED


def test_a_graph_captured_after_a_change_within_a_call_serves_only_the_changed_model(monkeypatch):
    monkeypatch.setattr(sizes, "capacity_for", lambda length, *_: length + 1)
    stock, model = pair(num_hidden_layers=1)

    def changes(ids, scores):
        if ids.shape[1] == 9:
            other_setting(model)
        return scores

    with scope():
        generated(model, **SHORT, logits_processor=[changes])
    model.model.layers[0].self_attn.scaling = stock.model.layers[0].self_attn.scaling
    assert compare(stock, model, **SHORT) == RECAPTURED


def test_a_global_hook():
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: None):
        assert_ordinary(after(lambda _: None), "every module has a hook")


def test_the_hooks_that_transformers_leaves_do_no_harm():
    def change(model):
        model.enable_input_require_grads()
        generated(model, max_new_tokens=1, output_hidden_states=True)

    assert after(change) == RECAPTURED


def test_a_replaced_forward():
    def change(model):
        mlp_of(model).forward = lambda x: x

    assert_ordinary(after(change), "mlp: its forward has been compiled or replaced")


def test_a_patched_function(monkeypatch):
    turns, stock = [], modeling_llama.rotate_half

    def counted(x):
        turns.append(1)
        return stock(x)

    steps = after(lambda _: monkeypatch.setattr(modeling_llama, "rotate_half", counted))
    assert_ordinary(steps, "uses turns")
    assert len(turns) == 2 * 2 * 3


def test_a_users_attention(monkeypatch):
    def halved(*args, **options):
        return sdpa_attention_forward(*args, **options)[0] / 2, None

    steps = after(lambda _: monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", halved))
    assert_ordinary(steps, "not transformers' own")


def test_a_function_that_a_module_holds():
    def change(model):
        calls = []
        del mlp_of(model).act_fn
        mlp_of(model).act_fn = lambda x: calls.append(1) or x * len(calls)

    assert_ordinary(after(change), "uses calls")


def _weighted_by_length(module, q, k, v, mask, **_):
    return v.repeat_interleave(2, 1)[:, :, : q.shape[2]].transpose(1, 2) * k.shape[2], None


def test_a_users_eager_attention(monkeypatch):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", _weighted_by_length)
    assert_ordinary(after(lambda _: None, attention="eager"), "may read the length from a shape")


class Scaled(nn.Module):
    scale = 2.0

    def forward(self, x):
        return x * self.scale


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x / self.calls


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones((), device=DEVICE))

    def forward(self, x):
        return x * self.level.mul_(0.5)


class Fading(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = torch.ones(1, device=DEVICE)  # which is no buffer

    forward = Averaging.forward


class Collecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(None)
        return x / len(self.seen)


class Tally:
    count = 0

    def next(self):
        self.count += 1
        return self.count


class Tallying(nn.Module):
    def __init__(self):
        super().__init__()
        self.tally = Tally()

    def forward(self, x):
        return x / self.tally.next()


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Selecting(nn.Module):
    def forward(self, x):
        return x + x[x > 0].mean()


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


SETTINGS = {"level": 2.0}
PROBE = nn.Identity()


class Configured(nn.Module):
    @property
    def level(self):
        return SETTINGS["level"]

    def forward(self, x):
        return x * self.level


class Sharing(nn.Module):
    shared = SETTINGS

    def forward(self, x):
        return x * self.shared["level"]


class Probing(nn.Module):
    def forward(self, x):
        return PROBE(x)


def _activated_by(kind):
    return lambda model: setattr(mlp_of(model), "act_fn", kind())


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Counting, "sets calls"),
        (Averaging, "changes a weight or a buffer"),
        (Fading, "changes a weight or a buffer"),
        (Collecting, "may change seen"),
        (Tallying, "is a Tally"),
        (Configured, "uses SETTINGS"),
        (Sharing, "its class has a shared"),
        (Probing, "uses PROBE"),
        (Branching, "reads the device"),
        (Selecting, "reads the device"),
        (Noisy, "draws random numbers"),
    ],
)
def test_a_users_layer_that_no_graph_can_repeat(kind, reason):
    assert_ordinary(after(_activated_by(kind)), reason)


def test_a_users_plain_layer_is_captured_and_watched(monkeypatch):
    models = pair(change=_activated_by(Scaled), num_hidden_layers=1)
    assert compare(*models, **SHORT) == RECAPTURED
    monkeypatch.setattr(Scaled, "scale", 3.0)
    assert compare(*models, **SHORT) == RECAPTURED


STRENGTH = 1.0


def test_the_values_around_a_users_function_are_watched(monkeypatch):
    weights, shift = np.ones(2), 0.0

    class Weighted(nn.Module):
        def forward(self, x):
            return self.inner(x) * float(self.weights[0])

    def change(model):
        mlp_of(model).act_fn = layer = Weighted()
        layer.weights, layer.inner = weights, lambda x: x * STRENGTH + shift

    models = pair(change=change, num_hidden_layers=1)
    assert compare(*models, **SHORT) == RECAPTURED
    assert compare(*models, **SHORT) == REUSED
    shift = 1.0
    assert compare(*models, **SHORT) == RECAPTURED
    monkeypatch.setitem(globals(), "STRENGTH", 3.0)
    assert compare(*models, **SHORT) == RECAPTURED
    weights[0] = 2
    assert compare(*models, **SHORT) == RECAPTURED


def test_an_activation_that_is_a_plain_function():
    def change(model):
        del mlp_of(model).act_fn
        mlp_of(model).act_fn = torch.tanh

    assert after(change) == RECAPTURED


class LengthScaled(modeling_llama.LlamaAttention):
    def forward(self, hidden_states, position_embeddings, attention_mask, **kwargs):
        out, _ = super().forward(hidden_states, position_embeddings, attention_mask, **kwargs)
        return out * attention_mask.shape[-1], None


def test_a_users_layer_that_reads_the_length_from_a_shape():
    def change(model):
        model.model.layers[0].self_attn.__class__ = LengthScaled

    assert_ordinary(after(change), "may read the length from a shape")


class OwnPositions(modeling_llama.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, position_ids=None, **kwargs):
        counted = (torch.cumsum(attention_mask, -1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
        return super().forward(input_ids, attention_mask, counted, **kwargs)


def test_a_users_model_that_reads_its_mask():
    stock = pair(num_hidden_layers=1)[0]
    stock.__class__ = OwnPositions
    opreg.accelerate(model := copy.deepcopy(stock))
    assert_ordinary(compare(stock, model), "your own code may take the length")


def test_attention_dropout_in_training():
    assert_ordinary(after(nn.Module.train, attention_dropout=0.5), "random numbers")


def _with_adapters(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", copy.deepcopy(config))
    return model.eval()


def test_adapters():
    models = pair(change=_with_adapters, num_hidden_layers=1)
    assert compare(*models, **SHORT) == RECAPTURED
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert compare(*models, **SHORT) == RECAPTURED
    assert compare(*models, **SHORT) == REUSED
    for change in (lambda it: it.set_adapter("other"), lambda it: it.merge_adapter()):
        [change(each) for each in models]
        assert compare(*models, **SHORT) == RECAPTURED
    mixed = {"adapter_names": ["default", "other"]}
    [each.unmerge_adapter() for each in models]
    assert_ordinary(compare(*models, **SHORT, **mixed), "has a hook")


class Meddling:
    """A streamer that does something once it has had three tokens."""

    def __init__(self, change):
        self.change, self.calls = change, 0

    def put(self, _):
        self.calls += 1
        if self.calls == 4:  # the first brings the prompt
            self.change()

    def end(self):
        pass


def _scale_values(_, cache):
    cache.layers[0].values = cache.layers[0].values * 3


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: model.set_adapter("other"),
        lambda model, _: model.lm_head.register_forward_hook(lambda *args: -args[2]),
        _scale_values,
    ],
    ids=["adapter", "hook", "cache"],
)
def test_a_change_in_mid_call_is_seen(change):
    models = pair(change=_with_adapters, num_hidden_layers=1)
    turns = iter(models)

    def fresh():
        model = next(turns)
        cache = DynamicCache(config=model.config)
        return {"streamer": Meddling(lambda: change(model, cache)), "past_key_values": cache}

    steps = compare(*models, fresh, min_new_tokens=5)
    assert steps["replayed"] == steps["the model or its cache was changed during the call"] == 2


def test_a_streamer_that_changes_a_weight_in_place():
    class Flipping:
        def __init__(self, model):
            self.weight = model.lm_head.weight

        def put(self, _):
            self.weight.data.neg_()

        def end(self):
            pass

    stock, model = pair(num_hidden_layers=1)
    expected, _ = generated(stock, streamer=Flipping(stock))
    with scope(), opreg.record() as log:
        found, _ = generated(model, streamer=Flipping(model))
    assert_alike(found, expected)
    assert_captured(steps_in(log))


def test_dropout_in_adapters_draws_as_the_ordinary_loop_does():
    model = pair(change=lambda it: _with_adapters(it, lora_dropout=0.5), num_hidden_layers=1)[1]
    options = {"do_sample": True, "eos_token_id": list(range(1, 40)), "max_new_tokens": 12}
    options["min_new_tokens"] = 2
    with scope(), opreg.record() as log:
        with opreg.use(graphs=False):
            expected, state = generated(model.train(), **options)
        found, its_state = generated(model, **options)
    assert 0 < steps_in(log)["replayed"] < 11, steps_in(log)
    assert_alike(found, expected)
    assert torch.equal(its_state, state)


def test_throwaway_numbers_lose_no_seed():
    device, inside = torch.empty(0, device=DEVICE).device, threading.Event()
    seed_of = (torch.get_device_module(device) if device.type != "cpu" else torch).initial_seed

    def outlast():
        with throwaway_numbers(device, 2):
            inside.set()
            left.wait()

    torch.manual_seed(7)
    left = threading.Event()
    with throwaway_numbers(device, 1):
        (thread := threading.Thread(target=outlast)).start()
        inside.wait(0.2)
    left.set()
    thread.join()
    assert seed_of() == 7
    with throwaway_numbers(device, 1):
        torch.manual_seed(8)
    assert seed_of() == 8


def test_other_threads_draws_do_not_repeat_over_the_trials_of_a_step_with_dropout(monkeypatch):
    model = pair(change=lambda it: _with_adapters(it, lora_dropout=0.5), num_hidden_layers=1)[1]
    forward, drawn = captured.CapturedStep._forward, []

    def draw():
        drawn.append(torch.rand(2, device=DEVICE).tolist())

    def beside_a_draw(step, model):
        if len(drawn) < 2:  # the run under watch, and the one that loads the kernels
            (thread := threading.Thread(target=draw)).start()
            thread.join()
        return forward(step, model)

    monkeypatch.setattr(captured.CapturedStep, "_forward", beside_a_draw)
    with scope(), opreg.record() as log:
        generated(model.train(), max_new_tokens=2)
    assert_captured(steps_in(log))
    assert drawn[0] != drawn[1]


@pytest.mark.parametrize(
    "setting",
    [
        torch.inference_mode,
        lambda: torch.autocast(DEVICE, torch.bfloat16),
        lambda: opreg.use(exclude=["take_rows"]),
    ],
    ids=["inference mode", "autocast", "another scope"],
)
def test_each_setting_has_its_own_graph(setting):
    model = pair(num_hidden_layers=1)[1]

    def steps(around):
        with scope(), around(), opreg.record() as log:
            generated(model, **SHORT)
        return steps_in(log)

    settings = (contextlib.nullcontext, setting) * 2
    assert [*map(steps, settings)] == [RECAPTURED, RECAPTURED, REUSED, REUSED]


def test_under_autocast_a_graph_reads_the_weights_and_no_copies():
    model = pair(num_hidden_layers=1)[1]
    for _ in range(2):
        in_place(model)
        with scope(), torch.autocast(DEVICE, torch.bfloat16):
            with opreg.use(graphs=False):
                expected = generated(model, **SHORT)[0].logits
            found = generated(model, **SHORT)[0].logits
        torch.testing.assert_close(found, expected, rtol=0, atol=0.05)


def test_under_autocast_the_head_is_not_cast_for_each_token():
    model = pair(num_hidden_layers=1)[1]
    with scope(include=["thin_linear"]), torch.autocast(DEVICE, torch.bfloat16):
        with opreg.use(graphs=False):
            expected = generated(model, max_new_tokens=2)[0].logits
        with opreg.record() as log:
            found = generated(model, max_new_tokens=2)[0].logits
    torch.testing.assert_close(found, expected, rtol=0, atol=0.05)
    heads = [row for row in log.rows if row.shapes[:2] == ((2, 64), model.lm_head.weight.shape)]
    assert ("thin_linear", "triton", 2) in {(row.op, row.path, len(row.shapes)) for row in heads}


def test_tools_that_see_each_call_get_the_ordinary_loop():
    model = pair(num_hidden_layers=1)[1]
    watchers = {"verify": opreg.use(verify=True), "mode": torch.overrides.BaseTorchFunctionMode()}
    watchers["turned off"] = opreg.use(graphs=False)
    for reason, watcher in watchers.items():
        with scope(), watcher, opreg.record() as log:
            generated(model, max_new_tokens=2)
        assert_ordinary(steps_in(log), reason)


def test_copies_capture_and_a_restored_model_does_not():
    stock, model = pair(num_hidden_layers=1)
    compare(stock, model, **SHORT)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_captured(compare(stock, twin, **SHORT))
    opreg.restore(model)
    assert not compare(stock, model, **SHORT)
