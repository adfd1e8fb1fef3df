"""What a layer does that its steps do not show, and summaries that must not claim too much."""

import copy
import random
from random import uniform
from types import SimpleNamespace
from typing import ClassVar

import every_family
import pytest
import torch
import transformers
from tiny_models import assert_close, assert_same, build, ops_in, tokens
from torch import nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb
from transformers.utils.output_capturing import capture_outputs

import opreg

SETTINGS, FLAGS, SEEN = {"ablate": False}, SimpleNamespace(ablate=False), []
MODE, CALLS = "plain", 0


class Finished(LlamaRMSNorm):
    def forward(self, x):
        return self.finish(_normalized(self, x))


def _normalized(self, x):
    wide = x.float()
    scale = (wide.pow(2).mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()
    return self.weight * (wide * scale).to(x.dtype)


def _count():
    global CALLS
    CALLS += 1


def _closed_over(state):
    return lambda self, x: x * 0 if state else x


OUTSIDE = {
    "a dict": lambda self, x: x * 0 if SETTINGS["ablate"] else x,
    "an object": lambda self, x: x * 0 if FLAGS.ablate else x,
    "a closure": _closed_over([]),
    "a counter": lambda self, x: _count() or x,
    "a log": lambda self, x: SEEN.append("called") or x,
    "a draw": lambda self, x: x * 0 if uniform(0, 1) < 1e-9 else x,
    "a print": lambda self, x: print("called") or x,
    "a seed": lambda self, x: (torch.manual_seed(1), x)[1],
    "other ranks": lambda self, x: x * 0 if torch.distributed.is_initialized() else x,
}


@pytest.mark.parametrize("change", [None, *OUTSIDE])
def test_code_that_reaches_outside_is_left_and_never_run(change, capsys):
    module = type("MyNorm", (Finished,), {"finish": OUTSIDE.get(change, lambda self, x: x)})(16)
    before = torch.get_rng_state().tolist(), random.getstate(), CALLS, len(SEEN), ""
    assert bool(opreg.accelerate(module).swapped) == (change is None)
    printed = capsys.readouterr().out
    assert (torch.get_rng_state().tolist(), random.getstate(), CALLS, len(SEEN), printed) == before


def test_a_global_string_counts_for_each_call(monkeypatch):
    finish = {"finish": lambda self, x: x if MODE == "plain" else x * 0}
    module = type("MyNorm", (Finished,), finish)(16)
    assert opreg.accelerate(module).swapped
    monkeypatch.setitem(globals(), "MODE", "ablate")
    assert not module(torch.randn(2, 16)).any()


def test_a_head_that_logs_is_not_run():
    class Logging(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            hidden = self.model(input_ids)[0]
            SEEN.append(hidden)
            return self.loss_function(self.lm_head(hidden), labels, 96)

    before = len(SEEN)
    assert "kept" in opreg.accelerate(Logging(build().config)).swapped[""]
    assert len(SEEN) == before


def test_a_soft_cap_stays_after_what_comes_before_it():
    class Tempered(transformers.Gemma2ForCausalLM):
        def forward(self, input_ids, labels=None, temperature=None):
            logits = self.lm_head(self.model(input_ids)[0])
            if temperature is not None:
                logits = logits / temperature
            if (cap := self.config.final_logit_softcapping) is not None:
                logits = (logits / cap).tanh() * cap
            loss = None if labels is None else self.loss_function(logits, labels, 96)
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    stock = Tempered(build("gemma2").config)
    model = copy.deepcopy(stock)
    opreg.accelerate(model)
    assert_same(stock, model, temperature=0.1)


def test_one_class_with_and_without_a_soft_cap():
    plain = every_family.build("paligemma", "PaliGemmaForConditionalGeneration")
    capped = copy.deepcopy(plain)
    capped.config.text_config.final_logit_softcapping = 3.0
    expected = plain(tokens(), labels=tokens(), token_type_ids=tokens() * 0).loss
    for model in (capped, plain):
        opreg.accelerate(model)
    assert_close(plain(tokens(), labels=tokens(), token_type_ids=tokens() * 0).loss, expected)


def test_a_head_that_collects_its_layers_outputs():
    class Collecting(transformers.LlamaForCausalLM):
        _can_record_outputs: ClassVar = {"hidden_states": nn.Tanh}

        @capture_outputs
        def forward(self, input_ids, labels=None, **kwargs):
            logits = self.lm_head(self.extra(self.model(input_ids)[0]))
            loss = self.loss_function(logits, labels, 96)
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    stock = Collecting(build().config)
    stock.extra = nn.Tanh()
    model = copy.deepcopy(stock)
    opreg.accelerate(model)
    found, expected = (
        each(tokens(), tokens(), output_hidden_states=True).hidden_states for each in (model, stock)
    )
    assert expected
    assert_close(found, expected)


def test_a_head_that_gets_no_labels_is_not_claimed():
    model = every_family.build("llama4", "Llama4ForConditionalGeneration")
    assert "computes the loss" in opreg.accelerate(model).left["language_model"]


def test_rotary_is_not_claimed_for_a_layer_that_applies_none():
    model = every_family.build("smollm3", "SmolLM3ForCausalLM")
    summary = opreg.accelerate(model)
    texts = [summary.swapped[f"model.layers.{index}.self_attn"] for index in range(4)]
    claimed = ["rotary embedding stays stock" not in text for text in texts]
    assert claimed == [bool(layer.self_attn.use_rope) for layer in model.model.layers]


class Viewing(nn.Module):
    def forward(self, q, k, cos, sin):
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return q.view(8, 3, 8) @ k.view(8, 3, 8).mT


class CountingAttention(nn.Module):
    def forward(self, q, k, cos, sin):
        global CALLS
        CALLS += 1
        return apply_rotary_pos_emb(q, k, cos, sin)


def _heads_and_tables():
    return *torch.randn(2, 2, 4, 3, 8), *torch.randn(2, 2, 3, 8)


def test_rotated_heads_can_be_viewed_as_before():
    module, inputs = Viewing(), _heads_and_tables()
    expected = module(*inputs)
    opreg.accelerate(module)
    found, called = ops_in(lambda: module(*inputs))
    assert_close(found, expected)
    assert "rotary" in called


def test_a_layer_that_rotates_still_sets_its_globals():
    module, before = CountingAttention(), CALLS
    opreg.accelerate(module)
    module(*_heads_and_tables())
    assert before + 1 == CALLS


def test_a_gate_that_broadcasts():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = nn.Linear(4, 1), nn.Linear(4, 8), nn.Linear(8, 4)

        def forward(self, x):
            return self.down(functional.silu(self.gate(x)) * self.up(x))

    module, x = Gated(), torch.randn(2, 4)
    opreg.accelerate(module)
    assert_close(module(x), Gated.forward(module, x))


@pytest.mark.parametrize("training", [False, True])
def test_experts_with_dropout_are_left(training):
    stock = build("mixtral").model.layers[0].mlp.experts
    loop = type(stock).forward.__wrapped__

    @transformers.integrations.use_experts_implementation
    class Experts(type(stock)):
        def forward(self, *args):
            return functional.dropout(loop(self, *args), 0.5, self.training)

    module, state = Experts(stock.config).train(training), torch.get_rng_state()
    assert not opreg.accelerate(module).swapped
    assert torch.equal(torch.get_rng_state(), state)


def test_a_router_that_branches_on_a_setting_that_its_fused_form_reads():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.hidden_dim, self.top_k = nn.Parameter(torch.randn(8, 4)), 4, 2

        def forward(self, hidden_states):
            logits = functional.linear(hidden_states.reshape(-1, self.hidden_dim), self.weight)
            weights, ids = logits.float().softmax(-1).topk(self.top_k, -1)
            if self.top_k > 1:
                weights /= weights.sum(-1, True)
            return logits, weights, ids

    module, x = Router(), torch.randn(3, 4)
    opreg.accelerate(module)
    module.top_k = 1
    assert_close(module(x), Router.forward(module, x))
