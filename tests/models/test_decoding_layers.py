"""A layer's decoding step against the stock layer, given that layer's input and cache."""

import copy
from collections import Counter
from contextlib import nullcontext
from inspect import signature

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from tiny_models import FAMILIES, SIZES, build, tokens
from transformers import DynamicCache

import opreg
from opreg.models.generation.cache import Slots
from opreg.models.generation.layers import step

BF16, PAST = torch.bfloat16, 4  # a window holds one more
FOLDING = ("thin_linear", "routed_experts")
FOUR = {"thin_linear": 4}
SPARSE = {"thin_linear": 3, "routed_experts": 1}
WIDE_ENOUGH = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}


def tiny(family, device, dtype=BF16, **options):
    options = {n: v for n, v in WIDE_ENOUGH.items() if n in SIZES | FAMILIES[family]} | options
    return build(family, **options).to(device, dtype).eval()


@torch.no_grad()
def stepped(rig, stock, batch=1, change=lambda layer: None, context=nullcontext, own=False):
    """The ops of a step of the first layer, whose result and cache must be the stock layer's."""
    model = copy.deepcopy(stock)
    opreg.accelerate(model)
    ours, theirs = model.model.layers[0], stock.model.layers[0]
    change(ours), change(theirs)
    ids, cache, seen = tokens(batch, PAST + 1).to(rig.device), DynamicCache(), []
    name = "cache" if "cache" in signature(theirs.forward).parameters else "past_key_values"
    with context():
        stock(ids[:, :PAST], **{name: cache})
        before = copy.deepcopy(cache)
        theirs.register_forward_hook(lambda _, *call: seen.extend(call), with_kwargs=True)
        stock(ids[:, PAST:], **{name: cache})
    (x,), kwargs, expected = seen
    due = [each.to(BF16) for each in (cache.layers[0].keys, cache.layers[0].values)]
    buffers = [torch.nn.functional.pad(each[:, :, :PAST], (0, 0, 0, 64 - PAST)) for each in due]
    starts = torch.zeros(batch, dtype=torch.int64, device=rig.device)
    slots = Slots(
        *buffers, starts, starts + PAST + 1, getattr(stock.config, "sliding_window", None)
    )

    def attend(normed):
        return ours.self_attn(hidden_states=normed, **kwargs | {name: before})[0]

    with rig.use(include=FOLDING), opreg.record() as log, context():
        found = step(ours, x, kwargs["position_embeddings"], slots, attend if own else None)
    if found is None:
        assert not log.rows
        return None
    assert found.dtype == expected.dtype
    pairs = [(found - x, expected - x)]
    pairs += [] if own else [(a[:, :, PAST], b[:, :, PAST]) for a, b in zip(buffers, due)]
    for mine, wanted in pairs:
        assert (mine - wanted).float().norm() < 0.03 * wanted.float().norm()
    rows = [row for row in log.rows if row.op != "attention_step"]
    assert all(row.path == "triton" for row in rows if row.op in FOLDING)
    return sum((Counter({row.op: row.count}) for row in rows), Counter())


@pytest.mark.parametrize(
    ("family", "batch", "ops"),
    [
        ("llama", 1, FOUR),
        ("mistral", 3, FOUR),
        ("qwen2", 1, FOUR),
        ("qwen3", 2, FOUR),
        ("gemma", 1, FOUR),
        ("gemma2", 1, FOUR),
        ("gemma3_text", 2, FOUR),
        ("qwen3_moe", 1, SPARSE),
        ("mixtral", 2, SPARSE),
    ],
)
def test_a_known_layer_takes_only_the_folded_ops(one_rig, family, batch, ops):
    attention = {"attention": "eager"} if family == "gemma2" else {}  # sdpa drops its cap
    assert stepped(one_rig, tiny(family, one_rig.device, **attention), batch) == ops


def test_a_batch_too_large_to_fold_leaves_its_input_as_it_was(one_rig):
    assert not stepped(one_rig, tiny("llama", one_rig.device), batch=65)["thin_linear"]


def adapted(stock, targets, **options):
    config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    inject_adapter_in_model(config, stock)
    for name, parameter in stock.named_parameters():
        if "lora_" in name:
            parameter.data = parameter.data.float()
    return stock.eval()


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], r".*_proj"])
def test_lora_adds_no_op(one_rig, targets):
    assert stepped(one_rig, adapted(tiny("llama", one_rig.device), targets)) == FOUR


def test_adapters_of_unlike_scales_run_apart(one_rig):
    stock = adapted(
        tiny("llama", one_rig.device), ["q_proj", "v_proj"], alpha_pattern={"v_proj": 2}
    )
    assert stepped(one_rig, stock)["thin_linear"] == 3


def test_autocast_reads_fp32_weights_as_they_are(one_rig):
    stock = tiny("qwen2", one_rig.device, torch.float32)
    assert stepped(one_rig, stock, context=lambda: torch.autocast(one_rig.device, BF16)) == FOUR


def test_a_packed_mlp_behind_an_attention_of_its_own(one_rig, monkeypatch):
    monkeypatch.setitem(FAMILIES, "phi3", {})
    stock = adapted(tiny("phi3", one_rig.device), ["gate_up_proj"])
    assert stepped(one_rig, stock, own=True)["thin_linear"] == 2


def test_an_attention_without_a_step_leaves_the_layer_alone(one_rig):
    def hook(layer):
        layer.self_attn.register_forward_hook(lambda *_: None)

    assert stepped(one_rig, tiny("llama", one_rig.device), change=hook) is None


@pytest.mark.parametrize(
    ("family", "part", "folded"),
    [
        ("llama", "input_layernorm", 4),
        ("llama", "self_attn.k_proj", 3),
        ("llama", "mlp.down_proj", 3),
        ("llama", "mlp", 2),
        ("gemma3_text", "post_feedforward_layernorm", 4),
        ("qwen3_moe", "mlp", 2),
        ("qwen3_moe", "mlp.experts", 2),
    ],
)
def test_a_hooked_part_is_called(one_rig, family, part, folded):
    def double(layer):
        layer.get_submodule(part).register_forward_hook(lambda _, __, out: out * 2)

    ops = stepped(one_rig, tiny(family, one_rig.device), change=double)
    assert (ops["thin_linear"], ops["routed_experts"]) == (folded, 0)


def test_a_block_that_does_more_than_route_is_called(one_rig):
    def halve(layer):
        class Halved(type(layer.mlp)):
            def forward(self, x):
                _, shares, ids = self.gate(rows := x.view(-1, x.shape[-1]))
                return self.experts(rows, ids, shares / 2).reshape(x.shape)

        layer.mlp.__class__ = Halved

    assert not stepped(one_rig, tiny("qwen3_moe", one_rig.device), change=halve)["routed_experts"]
