"""Attention inside a model, where the batch keeps its shape: padded, packed and after a cache."""

import every_family
import pytest
import torch
from padded_batches import MASKS, batch, with_spans
from tiny_models import assert_close, pair, step, tokens
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import DataCollatorWithFlattening
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import opreg
from opreg.models import attending
from opreg.models.padding import spanning

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture
def ran(monkeypatch):
    """In fp32 too, where results can be told apart."""
    for module in (attending, spanning):
        monkeypatch.setattr(module, "gains_from_kernel", lambda *_: True)
    monkeypatch.setattr(spanning, "LARGE_MASK", 0)
    with with_spans() as forms:
        yield forms


def inputs(name):
    return {"input_ids": tokens(3), "attention_mask": MASKS[name]}


FORMS = {"left": "key_starts", "right": "mask", "holes": "mask", "none": "whole"}


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
@torch.no_grad()
def test_a_padded_call_builds_no_mask(ran, family):
    if family == "gpt_oss":
        stock, model = (every_family.build(family, "GptOssForCausalLM") for _ in range(2))
        stock.config.sliding_window = model.config.sliding_window = 3
        opreg.accelerate(model)
    else:
        stock, model = pair(family)
    for name, form in FORMS.items():
        ran.clear()
        torch.testing.assert_close(
            *(each(**inputs(name)).logits for each in (model, stock)), rtol=1e-3, atol=1e-4
        )
        assert set(ran) == {form}


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "deepseek_v3"])
@torch.no_grad()
def test_prefill_in_chunks_and_decoding(ran, family):
    results, given = [], inputs("left")
    for model in pair(family):
        cache, logits = None, []
        for begin, end in ((0, 5), (5, 7), (7, 8)):
            ids, mask = given["input_ids"][:, begin:end], given["attention_mask"][:, :end]
            output = model.eval()(ids, mask, None, cache, use_cache=True)
            cache, logits = output[1], [*logits, output.logits]
        results.append(logits)
    assert_close(*results)
    assert len(ran) == 6


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_sequences_packed_by_their_positions(ran, family, checkpoints):
    stock, model = pair(family)
    if checkpoints:
        model.gradient_checkpointing_enable()
    positions = torch.tensor([[0, 1, 0, 1, 2, 3, 4, 5], [3, 4, 5, 6, 7, 8, 9, 0]])
    options = {"position_ids": positions, "use_cache": False}
    assert_close(step(model, **options), step(stock, **options))
    assert set(ran) == {"cu_seqlens"}


@pytest.mark.parametrize("kernels", [False, True])
def test_sequences_packed_by_a_collator_never_see_each_other(kernels):
    stock, model = pair("qwen2")  # one of whose layers has a window, and so a mask
    rows = [tokens(1, length, length) for length in (3, 6, 2)]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    with with_spans(kernels) as ran:
        found = model(**collate([{"input_ids": row[0].tolist()} for row in rows])).logits
    assert_close(found, torch.cat([stock(row).logits for row in rows], 1))
    assert ran == ["cu_seqlens"] * 2 * kernels


@torch.no_grad()
def test_a_small_mask_is_built_in_inference(ran, monkeypatch):
    monkeypatch.setattr(spanning, "LARGE_MASK", 3 * 8 * 8 + 1)
    assert_close(*(each(**inputs("left")).logits for each in pair()))
    assert set(ran) == {"mask"}


def test_what_the_caller_chose_stands(ran):
    stock, model = pair()
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(*(each(**inputs("left")).logits for each in (model, stock)))
    for family in ("llama", "gemma2"):
        stock, model = pair(family, attention="eager")
        found = (each(**inputs("left"), output_attentions=True) for each in (model, stock))
        assert_close(*(each.attentions for each in found))
    assert not ran


class ByKeywords(torch.nn.Module):
    """Calls its attention function as Parakeet does, and looks it up as remote code may."""

    def forward(self, x, attention_mask):
        if "sdpa" in ALL_ATTENTION_FUNCTIONS and ALL_ATTENTION_FUNCTIONS.get("sdpa"):
            function = ALL_ATTENTION_FUNCTIONS["sdpa"]
        return function(self, query=x, key=x, value=x, attention_mask=attention_mask)[0]


def test_a_layer_may_use_all_of_the_interface(ran):
    layer, given = ByKeywords(), (torch.randn(3, 2, 8, 16), MASKS["right"].bool()[:, None, None])
    expected = layer(*given)
    opreg.accelerate(layer)
    assert_close(layer(*given), expected)
    assert ran == ["mask"]


def test_a_hook_gets_stocks_mask_and_the_heads_are_still_not_repeated(ran):
    (stock, model), masks = pair(), []
    for each in (stock, model):
        each.model.layers[0].register_forward_pre_hook(
            lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
        )
    assert_close(*(each(**inputs("left")).logits for each in (model, stock)))
    assert torch.equal(*masks)
    assert ran == ["mask"] * 2


@pytest.mark.parametrize("name", ["left", "none"])
@pytest.mark.parametrize("trains", [False, True])
def test_the_mask_is_read_once(ran, name, trains):
    model, reads = pair("qwen2")[1].train(trains), []

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("cpu", "item", "tolist", "__bool__", "nonzero"):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    given = batch(name)
    with Reads():
        model(**given)
    assert reads == ["cpu"]


def test_a_mode_of_the_callers_sees_only_the_call():
    model, counts = pair()[1], []
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            model(**batch("right"))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3"])
@torch.no_grad()
def test_decoding_on_a_card_calls_none_of_pytorchs_attention(card, family):
    ids, mask = (each.to(card.device) for each in inputs("left").values())

    def decode(model):
        cache = model(ids[:, :7], mask[:, :7], use_cache=True)[1]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            logits = model(ids[:, 7:], mask, None, cache).logits
        return logits, any("scaled_dot_product" in event.name for event in profile.events())

    stock, model = (each.to(card.device, torch.bfloat16).eval() for each in pair(family))
    (found, used_pytorchs), expected = decode(model), decode(stock)[0]
    assert not used_pytorchs
    assert (found - expected).norm() < 0.1 * expected.norm()
