"""`experts_implementation="opreg"` serves every kind of experts that `transformers` has."""

import copy

import pytest
import torch
from rig import python

import opreg

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8}
SIZES |= {"num_local_experts": 4, "num_experts": 4, "n_routed_experts": 4}


def experts_of(family, name, **changes):
    modeling = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = transformers.AutoConfig.for_model(family).get_text_config()
    config.update(SIZES | changes)
    module = getattr(modeling, name)(config)
    module._is_expert_parallel = True  # or the stock code takes no unrouted slot
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module


def results(module, implementation, x, ids, weights):
    module = copy.deepcopy(module)
    module.config._experts_implementation = implementation
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    with torch.no_grad():
        inferred = module(x, ids, weights)
    result = module(x, ids, weights)
    return inferred, result, torch.autograd.grad(result, (x, weights, *module.parameters()), x)


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("tokens", [2, 17])
@pytest.mark.parametrize(
    ("family", "name", "changes", "is_fused"),
    [
        ("mixtral", "MixtralExperts", {}, True),
        ("lfm2_moe", "Lfm2MoeExperts", {}, True),  # whose activation is a function
        ("qwen3_moe", "Qwen3MoeExperts", {"hidden_act": "gelu_pytorch_tanh"}, True),
        ("qwen3_moe", "Qwen3MoeExperts", {"hidden_act": "gelu"}, True),
        ("qwen3_moe", "Qwen3MoeExperts", {"hidden_act": "prelu"}, False),  # which has a parameter
        ("gpt_oss", "GptOssExperts", {}, False),  # transposed, interleaved, and with biases
        ("nemotron_h", "NemotronHExperts", {}, False),  # with no gate
        ("deepseek_v4", "DeepseekV4Experts", {"swiglu_limit": 0.5}, False),
        ("ergo", "ErgoExperts", {}, False),  # with a norm for each expert
        ("muse_spark", "MuseSparkExperts", {"moe_hidden_size": 16}, False),  # with one for all
    ],
)
def test_agrees_with_the_stock_experts(one_rig, family, name, changes, is_fused, tokens):
    module = experts_of(family, name, **changes).to(one_rig.device)
    x, weights = one_rig.random(tokens, 16), one_rig.random(tokens, 2)
    ids = one_rig.random(tokens, 6).topk(2).indices
    ids[0, 0] = 4
    routed = ids < 4
    expected = results(module, "batched_mm", x, ids, weights * routed)
    expected[2][1].mul_(routed)
    with one_rig.use(include=["moe_decode", "moe_glu_backward"]), opreg.record() as log:
        found = results(module, "opreg", x, ids, weights)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    ran = {row.op for row in log.rows if row.path == "triton"}
    assert ("moe_glu_backward" in ran, "moe_decode" in ran) == (is_fused, is_fused and tokens == 2)


def test_experts_with_an_unknown_option_run_the_stock_code(monkeypatch):
    monkeypatch.setattr("opreg.models.experts.UNKNOWN_OPTIONS", {"has_novelty": False})
    module = experts_of("mixtral", "MixtralExperts")
    module.config._experts_implementation = "opreg"
    for has_novelty in (False, True):
        module.has_novelty = has_novelty
        with opreg.record() as log:
            module(torch.randn(3, 16), torch.randint(4, (3, 2)), torch.rand(3, 2))
        assert bool(log.rows) != module.has_novelty


def test_biased_experts_compile_under_autocast(one_rig):
    module = experts_of("gpt_oss", "GptOssExperts").to(one_rig.device)
    module.config._experts_implementation = "opreg"
    inputs = (one_rig.random(9, 16), one_rig.indices(5, 9, 2), one_rig.random(9, 2))
    found = []
    for each in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        with torch.autocast(one_rig.device, torch.bfloat16):
            result = each(*inputs)
        found.append((result, *torch.autograd.grad(result.sum(), [*module.parameters()])))
    assert {each.dtype for each in found[0]} == {torch.float32}
    torch.testing.assert_close(*found)


def test_importing_opreg_first_or_last_is_enough(tmp_path):
    done = python(
        f"""
        import importlib, sys, torch, opreg
        assert not {{"transformers", "triton"}} & set(sys.modules)
        from transformers import AutoConfig, AutoModelForCausalLM as Auto
        heads = dict(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
        stock = Auto.from_config(AutoConfig.for_model("mixtral", **heads, **{SIZES}))
        stock.save_pretrained({str(tmp_path)!r})
        ours = Auto.from_pretrained({str(tmp_path)!r}, experts_implementation="opreg")
        tokens = torch.arange(5)[None]
        with opreg.record() as log:
            torch.testing.assert_close(ours(tokens).logits, stock(tokens).logits)
        assert "moe_unpermute" in {{row.op for row in log.rows}}

        from transformers.integrations.moe import ExpertsInterface
        del ExpertsInterface._global_mapping["opreg"]
        importlib.reload(opreg)
        stock.set_experts_implementation("opreg")
        """
    )
    assert done.returncode == 0, done.stderr
