"""Which rows reach the head's matmuls, and models that scale their logits."""

import pytest
import torch
from tiny_models import assert_close, assert_same, build, is_unread, pair, step, tokens
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutput

import opreg

IDS = tokens(3, 12)
LABELS = IDS.masked_fill(torch.arange(12) < torch.tensor([[9], [12], [4]]), -100)


def rows_scored(call):
    with opreg.record() as log:
        result = call()
    return result, [row.shapes[0][0] for row in log.rows if row.op == "cross_entropy"]


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"labels": LABELS}, 11),
        ({"labels": LABELS.clamp(min=0), "ignore_index": 0}, 11),
        ({"labels": torch.full_like(IDS, -100), "shift_labels": LABELS}, 11),
        ({"labels": torch.full_like(IDS, -100), "num_items_in_batch": 3}, 1),
        ({"labels": IDS, "shift_labels": LABELS}, 11),
        ({"labels": LABELS, "attention_mask": (torch.arange(12) > 1).expand(3, -1)}, 11),
        ({"labels": IDS}, 36),
    ],
)
def test_rows_with_no_label_are_skipped(options, rows):
    stock, model = pair()
    found, scored = rows_scored(lambda: step(model, IDS, **options))
    assert scored == [rows]
    assert_close(found, step(stock, IDS, **options))
    assert_close(*(each(IDS, **options).logits for each in (model, stock)))


class OwnTargets(LlamaForCausalLM):
    """Its loss has more targets than its labels have."""

    def forward(self, input_ids=None, labels=None, **kwargs):
        logits = self.lm_head(self.model(input_ids=input_ids, **kwargs).last_hidden_state)
        loss = self.loss_function(logits, labels, self.config.vocab_size, shift_labels=input_ids)
        return CausalLMOutput(loss=loss, logits=logits)


def test_a_model_that_makes_its_own_targets_loses_none():
    stock, model = build(), build()
    stock.__class__ = model.__class__ = OwnTargets
    assert "lm_head" in opreg.accelerate(model).swapped[""]
    assert_close(*(step(each, IDS, labels=LABELS) for each in (model, stock)))


def test_the_mean_of_no_labels_is_as_stocks():
    found, expected = (step(each, IDS, labels=torch.full_like(IDS, -100)) for each in pair())
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_a_compiled_step_serves_any_labels():
    stock, model = pair("granite", num_hidden_layers=0)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for labels, stance in ((LABELS, "default"), (IDS, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            found = step(compiled, IDS, labels=labels.clone(), use_cache=False)
        assert_close(list(found.values()), list(step(stock, IDS, labels=labels).values()))


@pytest.mark.gpu
def test_a_captured_step_serves_any_labels(card):
    stock, model = (each.to(card.device) for each in pair(num_hidden_layers=0))
    ids, labels = IDS.to(card.device), LABELS.to(card.device)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for each in (ids, labels):
            model(ids, labels=each, use_cache=False)
    with torch.cuda.graph(graph, stream=stream):
        loss = model(ids, labels=labels, use_cache=False).loss
    labels.copy_(ids)
    graph.replay()
    assert_close(loss, stock(ids, labels=ids).loss)


@pytest.mark.parametrize("family", ["granite", "cohere"])
def test_scaled_logits_wait_too(family):
    models = stock, model = pair(family)
    for each in models:
        each.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, 96))
    assert "rescale" in assert_same(stock, model)
    outputs = [each(IDS, labels=LABELS) for each in models]
    assert is_unread(outputs[1].logits)
    for output in outputs:
        output.logits.square().mean().backward()
    assert_close(
        *([output.logits, each.lm_head.weight.grad] for output, each in zip(outputs, models))
    )
    for each in models:
        each.logit_scale = each.config.logits_scaling = 0.7
    assert_same(stock, model)
