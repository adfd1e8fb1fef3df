"""TRL's trainers, and the fused head that they give a model, against their stock runs."""

import copy
from functools import cache, wraps
from math import log
from types import MethodType

import pytest
import torch
import transformers
import trl
from tiny_models import assert_close, build, gradients, is_unread, ops_in, pair, tokens
from tiny_trainers import trained, trainer
from trl.trainer import add_fused_lm_head

import opreg
from opreg.models.padding import stack

pytestmark = pytest.mark.filterwarnings("ignore:opreg found no accelerator", "ignore:.*pin_memory")

FUSED = {"score_logits", "score_logits_backward", "rotary"}
ALL_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """A trainer that loads its own models."""
    folder = str(tmp_path_factory.mktemp("model"))
    build().save_pretrained(folder)

    def make(method, lora=False, **options):
        transformers.set_seed(0)  # for the adapters
        return trainer(method, folder, folder, lora, **options)

    return make


@pytest.fixture(scope="module")
def stock_run(make):
    return cache(lambda *args, **options: trained(make(*args, **options)))


@pytest.fixture
def own_kernel(monkeypatch):
    """The calls that TRL's own scoring gets."""
    calls, kernel = [], trl.kernels.ChunkedLogProbFunction
    apply = kernel.apply
    monkeypatch.setattr(kernel, "apply", lambda *args: calls.append(args) or apply(*args))
    return calls


@pytest.mark.parametrize("how", ["enable", "accelerate"])
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO"])
def test_a_trainer_follows_its_stock_run(make, stock_run, own_kernel, method, lora, how):
    with opreg.use(accelerate=how == "enable"):
        made = make(method, lora)
        if how == "accelerate":
            assert "TRL's log-probabilities" in repr(opreg.accelerate(made))
        with opreg.record() as calls:
            found = trained(made)
    assert {row.op for row in calls.rows} >= FUSED
    batches = {row.shapes[0][0] for row in calls.rows if row.op == "rotary_backward"}
    assert batches == {1}  # of tokens without their padding
    assert not own_kernel
    assert all(each["grad_norm"] > 1e-3 for each in found[0])
    torch.testing.assert_close(found, stock_run(method, lora), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("SFT", {"loss_type": "dft", "gradient_accumulation_steps": 2}),
        ("SFT", {"packing": True, "max_length": 24}),
        ("DPO", {"use_weighting": True}),
    ],
    ids=["dft", "packing", "weighting"],
)
def test_other_options(make, stock_run, method, options):
    with opreg.use(accelerate=True):
        found, called = ops_in(lambda: trained(make(method, **options)))
    assert "score_logits" in called
    torch.testing.assert_close(found, stock_run(method, **options), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_dpo_starts_at_log_2_in_mixed_precision(make, own_kernel, lora):
    """By then the reference model's head is inside accelerate's wrappers for autocast."""
    made = make("DPO", lora, bf16=True, max_steps=1)
    swapped = opreg.accelerate(made).swapped
    assert lora or "ref_model" in swapped
    (first,), _ = trained(made)
    assert first["rewards/margins"] == 0
    assert first["loss"] == pytest.approx(log(2), abs=1e-4)
    assert not own_kernel
    opreg.restore(made)
    for model in filter(None, (made.model, made.ref_model)):
        ids = tokens().to(model.device)
        assert not ops_in(lambda: model(ids, labels=ids, fused_lm_head=True))[1]  # noqa: B023


def test_the_layers_are_not_examined_again_in_each_step(make, monkeypatch):
    """DPO turns checkpointing off and on around its reference, which changes their attributes."""
    steps, survey = [], stack.survey
    with opreg.use(accelerate=True):
        made = make("DPO", True, max_steps=4)
        noting = lambda *args: steps.append(made.state.global_step) or survey(*args)  # noqa: E731
        monkeypatch.setattr(stack, "survey", noting)
        trained(made)
    assert 0 in steps
    assert max(steps) < 2


def scored(model, **options):
    ids = tokens().to(model.device)
    mask = torch.ones_like(ids)
    mask[0, :2] = mask[1, 6:] = 0  # the first row's first label is predicted from padding
    labels = ids.masked_fill(mask == 0, -100)
    output = model(input_ids=ids, attention_mask=mask, labels=labels, fused_lm_head=True, **options)
    (output.loss + output.entropy.mean()).backward()
    return dict(output), gradients(model)


def with_heads(models, **options):
    for model in models:
        add_fused_lm_head(model, temperature=0.7, outputs=ALL_OUTPUTS, **options)
    return models


@pytest.mark.only("token_logprobs")
@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma2", {}), ("granite", {}), ("qwen3_moe", {"output_router_logits": True})],
)
def test_the_heads_outputs_on_kernels(one_rig, family, options):
    stock, model = (each.to(one_rig.device) for each in with_heads(pair(family)))
    with one_rig.use(), opreg.record() as log:
        found = scored(model, **options)
    assert {row.path for row in log.rows if row.op.startswith("score_logits")} == {"triton"}
    assert_close(found, scored(stock, **options))


def test_the_best_token_is_the_first_of_equals():
    found = []
    for model in with_heads(pair()):
        model.lm_head.weight.data[40:] = model.lm_head.weight.data[:56].clone()
        best = model(tokens()).logits.argmax(-1)
        labels = torch.stack([best[0], best[1] + 40]) % 96
        found.append(model(tokens(), shift_labels=labels, fused_lm_head=True).is_top1)
    assert found[1].equal(found[0])
    assert found[1][0].all()


def test_trl_keeps_the_calls_that_need_more(own_kernel):
    support = torch.stack([tokens(), tokens(seed=1)], -1)
    assert_close(*(scored(model, support_ids=support) for model in with_heads(pair())))
    assert len(own_kernel) == 2


def test_another_release_scores_for_itself(monkeypatch, own_kernel):
    kernel = trl.kernels.ChunkedLogProbFunction
    forward = kernel.forward
    monkeypatch.setattr(kernel, "forward", staticmethod(lambda *other: forward(*other)))
    stock, model = with_heads([build(), build()])
    assert "TRL" not in opreg.accelerate(model).swapped[""]
    assert_close(scored(model), scored(stock))
    assert len(own_kernel) == 2


def test_a_wrapper_with_a_variable_that_was_never_assigned():
    (model,) = with_heads([build()])
    inner = model.forward.__func__

    @wraps(inner)
    def wrapper(*args, **kwargs):
        return inner(*args, **kwargs) if args else absent

    if inner is None:
        absent = None
    model.forward = MethodType(wrapper, model)
    assert "TRL" in opreg.accelerate(model).swapped[""]
    assert "score_logits" in ops_in(lambda: scored(model))[1]


@pytest.mark.parametrize("is_compact", [False, True])
def test_a_batch_with_no_label(monkeypatch, is_compact):
    """On a card, TRL passes on only the rows that have a label."""
    monkeypatch.setattr(trl.trainer.utils, "_use_triton", lambda _: is_compact)
    ids = tokens()
    for model in with_heads(pair()):
        loss = model(ids, labels=torch.full_like(ids, -100), fused_lm_head=True).loss
        loss.backward()
        assert not any(each.any() for each in (loss, *gradients(model).values()))


def test_other_calls_are_fused_too_and_restore_gives_the_head_back():
    (model,) = with_heads([build()])
    theirs = model.forward
    for _ in range(2):
        opreg.accelerate(model)
        assert is_unread(model(tokens(), labels=tokens()).logits)
    assert "score_logits" in ops_in(lambda: scored(copy.deepcopy(model)))[1]
    opreg.restore(model)
    assert model.forward == theirs


def test_a_forward_that_was_replaced_under_the_head_is_left():
    model = build()
    model.forward = lambda *args, **kwargs: None
    theirs = with_heads([model])[0].forward
    assert "replaced" in opreg.accelerate(model).left[""]
    assert model.forward == theirs
