"""Padding is skipped, and nobody can tell: the results are stock's, wherever they are read."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import thread
from unittest import mock

import pytest
import torch
from padded_batches import MASKS, batch, both, rows_in, with_spans
from tiny_models import FAMILIES, assert_close, build, gradients, is_unread, pair, step
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM

import opreg
from opreg.models.padding import packing, readers, stack, weights
from opreg.models.padding.request import dropping

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """These tests read the logits of every step, for which a program would keep its padding."""
    monkeypatch.setattr(readers, "_PATIENCE", 99)


def trained(model, given, **options):
    """The output, unread, and the gradients of its loss."""
    torch.manual_seed(0)
    output = model(**given, **options)
    output.loss.backward()
    return output, {"loss": output.loss.detach(), **gradients(model)}


def assert_trains_alike(stock, model, given, rows, **options):
    expected, grads = trained(stock, given, **options)
    after = torch.get_rng_state()
    with rows_in(model) as seen:
        output, found = trained(model, given, **options)
    assert set(seen) == {rows}
    assert_close(found, grads)
    assert_close(output.logits, expected.logits)
    assert torch.equal(torch.get_rng_state(), after)
    return output, expected


def with_adapters(dropout):
    from peft import LoraConfig, get_peft_model

    options = {"lora_dropout": dropout, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    stock, model = pair()
    for each in (stock, model):
        torch.manual_seed(1)
        yield get_peft_model(each, LoraConfig(r=2, target_modules="all-linear", **options))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(family):
    stock, model = pair(family)
    assert opreg.accelerate(model).padding.startswith("skipped in training")
    with with_spans() as ran:
        assert_trains_alike(stock, model, batch("right"), 17)
    assert ran[0] == "cu_seqlens"


# The rows that are computed. A masked position counts if the label after it does.
@pytest.mark.parametrize(
    ("name", "rows"), [("left", 19), ("both", 16), ("holes", 20), ("empty row", 13), ("none", 24)]
)
@pytest.mark.parametrize("kernels", [False, True])
def test_a_shape_of_padding(name, rows, kernels):
    with with_spans(kernels):
        assert_trains_alike(*both("qwen2"), batch(name), rows)


@pytest.mark.parametrize("kernels", [False, True])
def test_filler_rounds_the_tokens_up_and_leaves_no_mark(monkeypatch, kernels):
    monkeypatch.setattr(packing, "ROUND", 7)
    stock, model = pair("qwen3_moe", router_aux_loss_coef=1.0, output_router_logits=True)
    with with_spans(kernels):
        assert_trains_alike(stock, model, batch("left"), 21)
        results = []
        for each in (stock, model):
            each(**batch("right")).logits.square().mean().backward()
            results.append(gradients(each))
        assert_close(*results)
        with dropping():
            assert not model(**batch("right")).logits[MASKS["right"] == 0].any()


def test_holes_count_towards_a_window():
    given = batch("holes", skips_firsts=True)
    with with_spans() as ran:
        assert_trains_alike(*both("qwen2"), given, 18)
    assert ran == ["cu_seqlens"]  # for the layer that has none


def test_labels_that_count_at_the_padding():
    given = batch("right")
    given["labels"][0, 7] = 5
    with with_spans():
        assert_trains_alike(*both(), given, 18)


def test_eager_attention_gives_a_query_without_keys_the_padding():
    stock, model = pair(attention="eager")
    with with_spans() as ran:
        assert_trains_alike(stock, model, batch("left"), 24)
        assert_trains_alike(stock, model, batch("left", skips_firsts=True), 17)
    assert not ran


def test_a_choice_of_kernel_stands():
    with with_spans() as ran, sdpa_kernel(SDPBackend.MATH):
        assert_trains_alike(*both(), batch("right"), 17)
    assert not ran


def test_other_ways_to_give_a_batch():
    stock, model = both()
    given = batch("left", skips_firsts=True)
    shifted = torch.full_like(given["labels"], -100)
    shifted[:, -2:], shifted[0, 0] = 3, 4
    assert_trains_alike(stock, model, given, 18, shift_labels=shifted, num_items_in_batch=9)
    for positions in (torch.randint(50, (3, 8)), torch.randint(50, (1, 8))):
        assert_trains_alike(stock, model, given, 17, position_ids=positions)
    square = given["attention_mask"].bool()[:, None, None] & (torch.rand(3, 1, 8, 8) < 2)
    assert_trains_alike(stock, model, given | {"attention_mask": square}, 17)
    assert_trains_alike(
        stock, model, given | {"labels": given["labels"].clamp(min=-1)}, 17, ignore_index=-1
    )
    found, expected = (each(**given, return_dict=False) for each in (model, stock))
    assert is_unread(found[1])
    assert_close(found[:2], expected[:2])


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
@pytest.mark.parametrize("zeros", [False, True])
def test_rotary_embeddings_that_follow_the_length(kind, zeros):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
        rope["original_max_position_embeddings"] = 7
    stock, model = pair(rope_parameters=rope, max_position_embeddings=7)
    opreg.accelerate(model, drop_padding=zeros)
    given = batch("both")  # whose last column is all padding
    with rows_in(model) as seen:
        output, found = trained(model, given)
    assert set(seen) == {17}
    assert_close(found, trained(stock, given)[1])
    assert output.logits[:, -1].any() != zeros


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_through_the_padding_of_the_logits(reentrant):
    results = []
    for model in pair("gemma3_text"):
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        given = batch("right")
        embeddings = model.get_input_embeddings()(given.pop("input_ids"))
        output = model(inputs_embeds=embeddings, **given)
        of_logits = (output.logits / 2).square().mean()
        (direct,) = torch.autograd.grad(of_logits, output.logits, retain_graph=True)
        output.logits.register_hook(lambda grad: grad * 3)
        for each in (output.logits, embeddings):
            each.retain_grad()
        (output.loss + of_logits).backward(retain_graph=True)
        output.loss.backward()
        results.append((direct, embeddings.grad, output.logits.grad, gradients(model)))
    assert type(output.logits) is not torch.Tensor
    assert_close(*results)


def test_a_hook_on_a_gradient_keeps_the_padding_of_a_reentrant_checkpoint():
    stock, model = pair()
    for each in (stock, model):
        each.gradient_checkpointing_enable({"use_reentrant": True})
    assert_trains_alike(stock, model, batch("right"), 17)
    model.model.layers[0].mlp.up_proj.weight.register_hook(torch.clone)
    assert_trains_alike(stock, model, batch("right"), 24)


def test_the_auxiliary_loss_and_the_router_logits():
    stock, model = pair("qwen3_moe", router_aux_loss_coef=1.0, output_router_logits=True)
    for _ in range(2):  # the second time, transformers' hooks are there
        found, expected = assert_trains_alike(stock, model, batch("left"), 19)
        assert_close(found.aux_loss, expected.aux_loss)
        assert_close(found.router_logits, expected.router_logits)


def test_outputs_that_are_asked_for_keep_the_padding():
    stock, model = both()
    found, expected = assert_trains_alike(
        stock, model, batch("right"), 24, output_hidden_states=True
    )
    assert_close(found.hidden_states, expected.hidden_states)
    assert_trains_alike(stock, model, batch("right"), 24, use_cache=True)


@pytest.mark.parametrize("read", [lambda cache: cache, copy.copy])
def test_the_cache_that_comes_by_default(read):
    found, expected = assert_trains_alike(*both("qwen2"), batch("right"), 17)
    cache = read(found.past_key_values)
    for layer, stock in zip(cache.layers, expected.past_key_values.layers, strict=True):
        assert_close((layer.keys, layer.values), (stock.keys, stock.values))
    assert type(cache) is type(expected.past_key_values)


@pytest.mark.parametrize("reentrant", [False, True])
def test_adapters_draw_their_dropout_as_with_padding(reentrant):
    stock, model = with_adapters(0.3)
    for each in (stock, model):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with with_spans():
        assert_trains_alike(stock, model, batch("right"), 24 if reentrant else 17)
    assert opreg.accelerate(model).padding.startswith("kept" if reentrant else "skipped")


def test_adapters_that_draw_without_gradients_keep_the_padding():
    results = []
    for model in with_adapters(0.3):
        torch.manual_seed(0)
        with torch.no_grad(), dropping():
            results.append(model(**batch("right")).logits)
    assert_close(*results)


def test_attention_draws_its_dropout_as_with_padding():
    with with_spans() as ran:
        assert_trains_alike(*pair(attention_dropout=0.3), batch("right"), 17)
    assert not ran


def test_under_autocast():
    results = []
    for model in both():
        with torch.autocast("cpu"):
            output = model(**batch("right"))
        results.append((output.logits.dtype, (logits := output.logits.float())))
    assert is_unread(logits)
    assert results[0][0] is results[1][0]
    assert (results[0][1] - logits).norm() < 0.03 * logits.norm()


def test_a_read_after_the_adapters_have_changed():
    results = []
    for model in with_adapters(0):
        given = batch("right")
        output = model(**given)
        output.loss.backward()
        torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1, fused=True).step()
        given["input_ids"].zero_()
        model.eval()
        results.append((output.logits.clone(), model(**batch("left")).logits))
    torch.testing.assert_close(results[1][0], results[0][0], rtol=1e-4, atol=2e-5)
    torch.testing.assert_close(results[1][1], results[0][1], rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
        lambda model: model.model.layers[0].mlp.up_proj.weight.detach().add_(1),
        lambda model: setattr(model.model.norm, "bias", torch.nn.Parameter(torch.ones(64))),
        lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    ],
)
def test_a_read_that_comes_too_late_is_refused(change):
    model = pair()[1]
    output = model(**batch("right"))
    output.loss.backward()
    change(model)
    with pytest.raises(RuntimeError, match="has changed"):
        output.logits.sum()
    assert "<no logits" in repr(output)
    assert "<no cache" in repr(output)


def test_a_read_after_a_frozen_weight_has_changed_is_refused():
    model = [*with_adapters(0)][1]
    outputs = [model(**batch("right")) for _ in range(2)]
    model.merge_adapter()
    with pytest.raises(RuntimeError, match="has changed"):
        outputs[0].logits.sum()
    model.unmerge_adapter()
    model.get_input_embeddings().weight.add_(1)
    with pytest.raises(RuntimeError, match="has changed"):
        outputs[1].logits.sum()


def test_reads_across_a_switch_of_adapters():
    results = []
    for model in with_adapters(0):
        policy = model(**batch("right"))
        with model.disable_adapter():
            reference, scores = model(**batch("right")), policy.logits.log_softmax(-1)
        (scores - reference.logits.log_softmax(-1)).square().mean().backward()
        results.append((scores, reference.logits, gradients(model)))
    assert type(reference.logits) is not torch.Tensor
    assert_close(*results)


def test_a_read_leaves_the_model_as_it_is_for_other_threads():
    model, seen = [*with_adapters(0)][1], []
    output = model(**batch("right"))
    adapter = next(each for each in model.parameters() if each.requires_grad)
    adapter.detach().zero_()
    norm = model.eval().base_model.model.model.norm
    norm.register_forward_hook(lambda *_: seen.append((norm.training, bool(adapter.any()))))
    output.logits.sum()
    assert seen == [(False, False)]


@pytest.mark.parametrize("trains", [False, True])
def test_a_functional_call(trains):
    results = []
    for model in pair():
        given = {name: it * 1.1 for name, it in model.requires_grad_(trains).named_parameters()}
        results.append(torch.func.functional_call(model, given, (), batch("right")).logits)
    assert_close(*results)


def test_arithmetic_on_the_logits_is_a_read():
    results = []
    for model in pair():
        results.append(model(**batch("right")).logits * 0.5)
        model.lm_head.weight.detach().zero_()
    assert_close(*results)


def test_a_program_that_keeps_reading_keeps_its_padding_until_it_stops(monkeypatch):
    monkeypatch.undo()
    model, given = pair(num_hidden_layers=1)[1], batch("right")
    with rows_in(model) as seen:
        for index in range(24):
            output = model(**given)
            if index < 8:
                output.logits.sum()
    assert seen == [17] * 3 + [24] * 16 + [17] * 5


def test_arguments_that_are_new_in_each_call_are_not_surveyed_for_ever(monkeypatch):
    monkeypatch.setattr(stack, "_MOST_FORMS", 2)
    model = pair(num_hidden_layers=1)[1]
    with mock.patch.object(stack, "survey", wraps=stack.survey) as survey, rows_in(model) as seen:
        for name in "abc":
            model(**batch("right"), texts=[name] * 3)
        for name in "abc":
            model(**batch("right"), source=name)
    assert (survey.call_count, seen) == (2, [17] * 4 + [24] * 2)


def test_a_thread_that_outlives_the_main_one(monkeypatch):
    stock, model = pair(num_hidden_layers=1)
    monkeypatch.setattr(thread, "_shutdown", True)
    assert_trains_alike(stock, model, batch("right"), 17)


def test_weights_that_were_made_in_inference_mode(monkeypatch):
    monkeypatch.setattr(weights, "_SMALL", 0)
    with torch.inference_mode():
        opreg.accelerate(model := build(), drop_padding=True)
        output = model(**batch("right"))
        assert not output.logits[0, -1].any()
        assert output.past_key_values.get_seq_length() == 8


def test_nothing_waits_for_the_garbage_collector():
    model = pair()[1]
    gc.collect()
    gc.disable()
    try:
        output = model(**batch("right"))
        held = [weakref.ref(each) for each in (output.logits, model.model, model.model.layers[0])]
        del output, model
        assert [each() for each in held] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["model.layers.1", "model.layers.0.mlp.up_proj", "lm_head"])
def test_a_hook_sees_stocks_shapes(name):
    (stock, model), shapes = pair(), []
    assert_trains_alike(stock, model, batch("right"), 17)
    with model.get_submodule(name).register_forward_hook(
        lambda _, x, y: shapes.append(y.shape[:2])
    ):
        assert opreg.accelerate(model).padding.startswith("kept")
        assert_trains_alike(stock, model, batch("right"), 24)
    assert shapes == [(3, 8)]
    assert_trains_alike(stock, model, batch("right"), 17)


def test_a_hook_on_the_base_model_gets_what_the_loss_is_made_of():
    results = []
    for model in pair():
        model.model.register_forward_hook(lambda _, x, y: results.append(y.last_hidden_state))
        loss = model(**batch("right")).loss
        results.append(torch.autograd.grad(loss, results[-1]))
    assert_close(results[2:], results[:2])
    assert "base model has hooks" in opreg.accelerate(model).padding


def test_logits_that_are_not_deferred_keep_the_padding():
    stock, model = pair(fused_loss=False)
    assert "drop_padding=True would" in opreg.accelerate(model, fused_loss=False).padding
    assert_trains_alike(stock, model, batch("right"), 24)
    assert_trains_alike(*(each.eval() for each in pair()), batch("right"), 24)


def test_a_frozen_head_over_weights_too_many_to_copy(monkeypatch):
    monkeypatch.setattr(weights, "_SMALL", 0)
    stock, model = pair()
    for each in (stock, model):
        each.lm_head.requires_grad_(False)
    assert_trains_alike(stock, model, batch("right"), 17)
    output = model.bfloat16()(**batch("right"))
    output.loss.backward()
    torch.optim.AdamW(model.parameters(), 1e-4, fused=True).step()  # too little to move a norm
    with pytest.raises(RuntimeError, match="has changed"):
        output.logits.sum()


def test_compiled_code_keeps_the_padding_and_reads_it():
    stock, model = pair(num_hidden_layers=1)
    given = batch("right")
    expected, grads = trained(stock, given)
    total = torch.compile(lambda logits: logits.square().sum(), backend="eager")
    assert_close(total(model(**given).logits), expected.logits.square().sum())
    model.model.layers[0].compile(backend="eager")
    with with_spans():
        assert_close(trained(model, given)[1], grads)
    model = pair(num_hidden_layers=1)[1]
    model.compile(backend="eager")
    assert_close(trained(model, given)[1], grads)


@pytest.mark.parametrize("revive", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_drop_padding_gives_zeros(revive):
    stock, model = pair("qwen3_moe")
    assert "zeros" in opreg.accelerate(model, drop_padding=True).padding
    model, given = revive(model), batch("left")
    output, found = trained(model, given)
    assert_close(found, trained(stock, given)[1])
    assert not output.logits[0, :2].any()
    del given["labels"]
    real = given["attention_mask"][..., None]
    asked = {"output_hidden_states": True, "output_router_logits": True}
    with torch.no_grad(), rows_in(model) as seen:
        found, expected = (each.model(**given, **asked) for each in (model, stock))
        assert_close(model(**given).logits, stock(**given).logits * real)
    assert set(seen) == {17}
    assert_close(found.hidden_states, tuple(each * real for each in expected.hidden_states))
    assert_close(found.router_logits[1], expected.router_logits[1] * real.flatten(0, 1))
    assert_close(found.past_key_values.layers[1].keys, expected.past_key_values.layers[1].keys)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert_close(model.generate(**given, **options), stock.generate(**given, **options))


def test_a_trainer_can_ask_for_zeros_and_name_its_targets():
    (stock, model), given = both(), batch("left")
    targets = given.pop("labels").roll(-1, 1)
    with dropping(targets):
        found = model.model(**given).last_hidden_state
    kept = (targets != -100) | given["attention_mask"].bool()
    assert_close(found, stock.model(**given).last_hidden_state * kept[..., None])
    assert model.model(**given).last_hidden_state.all()


def test_drop_padding_for_models_that_load(tmp_path, monkeypatch):
    build().save_pretrained(tmp_path)
    monkeypatch.setenv("OPREG_ACCELERATE", "drop_padding")
    with opreg.use():
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not model(**batch("right")).logits[0, -1].any()
    with pytest.raises(ValueError, match="accelerate must be"):
        opreg.enable(accelerate="drop")


@pytest.mark.parametrize(("name", "rows"), [("right", 17), ("left", 21)])
def test_on_the_kernels(one_rig, monkeypatch, name, rows):
    """On the left, there are tokens after the last sequence: two that see no key, and filler."""
    monkeypatch.setattr(packing, "ROUND", rows)
    stock, model = (each.to(one_rig.device) for each in pair("mistral", num_hidden_layers=1))
    given = {key: each.to(one_rig.device) for key, each in batch(name).items()}
    with one_rig.use(include=["attention"]), opreg.record() as log, rows_in(model) as seen:
        found = step(model, given.pop("input_ids"), **given)
    assert set(seen) == {rows}
    assert {row.op for row in log.rows if row.path == "triton"} >= {"attention_backward"}
    assert_close(found, step(stock, batch(name)["input_ids"], **given))
