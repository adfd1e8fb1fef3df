"""Accelerated models on the kernels, beside the stock ones."""

import copy
from contextlib import ExitStack

import pytest
import torch
from rig import CARD
from tiny_models import FAMILIES, build, gradients, tokens
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import opreg

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A patch at the level of operators cannot fuse them."
# The error in the gradient of a norm over 16 features is too much a matter of luck.
WIDER = {family: {"head_dim": 64} for family in ("qwen3", "qwen3_moe", "gemma3_text")}


def on_kernels(rig, call):
    """The result, and the ops that it took. Each of them must have run a kernel."""
    aten = [name for name in opreg.ops() if not hasattr(torch.ops.opreg, name)]
    with rig.use(exclude=aten), opreg.record() as log:
        result = call()
    assert [row for row in log.rows if row.path != "triton"] == []
    return result, {row.op for row in log.rows}


def measures(model, ids, autocast=False):
    with torch.autocast(ids.device.type, torch.bfloat16, autocast):
        with torch.no_grad():
            logits = model(ids).logits
        loss = model(ids, labels=ids).loss
    loss.backward()
    found = {"logits": logits, "loss": loss.detach(), **gradients(model)}
    return {name: value.double() for name, value in found.items()}


@torch.no_grad()
def clearly_routed_tokens(model):
    """At a near tie rounding picks the expert, and the side that loses the toss is far off."""
    candidates = tokens(batch=64).to(model.device)
    doubts = torch.zeros(64, device=model.device)

    def count_doubts(router, args, output):
        for _ in range(16):
            other = router.forward(args[0] + 0.05 * torch.randn_like(args[0]))
            doubts.add_((other[2].sort().values != output[2].sort().values).view(64, -1).sum(1))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith("mlp.gate"):
                hooks.enter_context(module.register_forward_hook(count_doubts))
        model(candidates)
    return candidates[doubts.argsort(stable=True)[:2]]


def losses(logits, ids):
    return functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none")


@pytest.mark.parametrize(
    ("family", "autocast"),
    [*((family, False) for family in FAMILIES), ("llama", True), ("qwen3_moe", True)],
)
def test_as_close_to_fp64_as_the_stock_model_within_a_factor_of_two(one_rig, family, autocast):
    stock = build(family, **WIDER.get(family, {})).to(one_rig.device)
    for parameter in stock.parameters():  # the rotary table stays in fp32, as when it is loaded
        parameter.data = parameter.data.bfloat16().to(torch.float32 if autocast else torch.bfloat16)
    exact, model = copy.deepcopy(stock).double(), copy.deepcopy(stock)
    exact.config._experts_implementation = "eager"  # the others have no fp64
    if autocast:
        stock.config._experts_implementation = "eager"  # nor do they follow autocast
    opreg.accelerate(model)
    ids = clearly_routed_tokens(exact)

    truth, expected = measures(exact, ids), measures(stock, ids, autocast)
    found, ran = on_kernels(one_rig, lambda: measures(model, ids, autocast))
    assert ran >= {"fused_rms_norm", "add_rms_norm", "rotary", "rotary_backward"}
    assert any("cross_entropy" in op for op in ran)
    assert any("moe" in op for op in ran) == any("experts" in name for name in truth)
    assert found.keys() == truth.keys()

    allowed = {name: (expected[name] - truth[name]).norm() for name in truth}
    # The tokens' errors can cancel in the stock loss by luck. One number is one draw, so allow
    # three times their usual sum.
    each = losses(expected["logits"], ids) - losses(truth["logits"], ids)
    allowed["loss"] = max(allowed["loss"], 1.5 * each.norm() / each.numel())
    ratios = {name: ((found[name] - truth[name]).norm() / allowed[name]).item() for name in truth}
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= 2} == {}


def curve(model, optimizer, batches):
    found = []
    for ids in batches:
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found).cpu()


def test_fine_tuning_a_pretrained_model_follows_the_stock_loss(one_rig):
    try:
        tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
        stock = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{PRETRAINED} cannot be fetched: {error}")
    if not CARD:  # the interpreter takes a second for each layer
        del stock.model.layers[3:]
    stock = stock.to(one_rig.device).train()
    model = copy.deepcopy(stock)
    assert not opreg.accelerate(model).left
    ids = tokenizer(TEXT, return_tensors="pt").input_ids[:, : None if CARD else 4]

    def tune(each):
        return curve(
            each,
            torch.optim.SGD(each.parameters(), 1e-3 if CARD else 3e-3),
            [ids.to(one_rig.device)] * 3,
        )

    expected, (found, ran) = tune(stock), on_kernels(one_rig, lambda: tune(model))
    assert ran >= {"add_rms_norm", "rotary_backward", "swiglu_backward"}
    assert expected[-1] < 0.8 * expected[0]
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_200_steps_from_seeded_weights_follow_the_stock_loss(card, family, dtype):
    sizes = {"hidden_size": 256, "intermediate_size": 704, "head_dim": 64, "vocab_size": 1000}
    stock = build(family, **sizes, initializer_range=0.02).to(card.device, dtype)
    model = copy.deepcopy(stock)
    opreg.accelerate(model)
    # Each token exceeds the last by 1 to 4, so there is something to learn, but not all.
    torch.manual_seed(0)
    walks = torch.randint(1000, (200, 8, 1)) + torch.randint(1, 5, (200, 8, 128)).cumsum(-1)

    def train(each):
        return curve(each, torch.optim.AdamW(each.parameters(), 1e-3), walks.to(card.device) % 1000)

    expected, (found, ran) = train(stock), on_kernels(card, lambda: train(model))
    print(f"loss {expected[0]} to {expected[-1]}, at most {(found / expected - 1).abs().max()} off")
    assert ran >= {"add_rms_norm", "rotary_backward"}
    assert expected[-1] < 0.3 * expected[0]
    # Once a near tie between experts falls the other way, two runs differ as if in bf16.
    is_exact = family == "llama" and dtype == torch.float32
    torch.testing.assert_close(found, expected, rtol=1e-4 if is_exact else 2e-2, atol=0)
