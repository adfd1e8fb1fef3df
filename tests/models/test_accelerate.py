"""What `opreg.accelerate` swaps, what it leaves, and what it leaves as it was."""

import copy
import functools
import gc
import inspect
import pickle
import sys
import weakref

import pytest
import torch
import transformers
from tiny_models import FAMILIES, assert_close, assert_same, build, logits, ops_in, pair, tokens
from torch import nn
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama as llama

import opreg
from opreg.models.attention import Attention
from opreg.models.swap import swap_of

LAYER = "model.layers.0"
DENSE = ("fused_rms_norm", "add_rms_norm", "rotary", "swiglu")


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return wrapper


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_of_a_family_is_swapped_and_restored(family):
    stock, model = build(family), build(family)
    summary = opreg.accelerate(model)
    roles = ("RMSNorm", "MLP", "Attention", "DecoderLayer", "ForCausalLM", "Experts", "TopKRouter")
    expected = {name for name, m in stock.named_modules() if type(m).__name__.endswith(roles)}
    left = {"deepseek_v3": {"model.layers.1.mlp.gate"}, "gemma3_text": {"model.rotary_emb"}}
    assert set(summary.left) == left.get(family, set())
    assert set(summary.swapped) == (expected | {"model", "model.rotary_emb"}) - set(summary.left)
    assert repr(model) == repr(stock)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert_same(stock, model, "fused_rms_norm", "add_rms_norm", "rotary")
    # Their attention is known whole, which saves launches and host time.
    assert isinstance(swap_of(type(model.get_submodule(f"{LAYER}.self_attn"))), Attention)

    assert opreg.accelerate(model) == summary
    opreg.restore(model)
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))
    assert torch.equal(logits(model), logits(stock))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"hidden_act": "gelu", "attention": "eager"}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        ("gemma2", {"attention": "eager", "final_logit_softcapping": None}),
        ("gemma2", {"attention": "eager"}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("deepseek_v3", {"rope_interleave": False, "q_lora_rank": None}),
    ],
)
def test_other_configurations(family, options):
    mask = torch.ones(2, 8, dtype=torch.long)
    mask[0, -3:] = 0
    assert_same(*pair(family, **options), "add_rms_norm", "rotary", attention_mask=mask)


@pytest.mark.parametrize("family", FAMILIES)
def test_attention_functions_get_the_same_arguments(family):
    seen = []

    def attend(module, q, k, v, mask, **options):
        seen.append({name: value for name, value in options.items() if name != "position_ids"})
        return q.transpose(1, 2)[..., : v.shape[-1]], None

    transformers.AttentionInterface.register("watched", attend)
    for model in pair(family, attention="watched", attention_dropout=0.25):
        model(tokens(), own_keyword=1)
    assert seen[:2] == seen[2:]
    assert seen[0]["dropout"] == 0.25


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma2", "deepseek_v3"])
@pytest.mark.parametrize("cache", [None, "static"])
def test_generate(family, cache):
    mask = torch.ones(2, 8, dtype=torch.long)
    mask[0, :3] = 0
    options = {"attention_mask": mask, "max_new_tokens": 4, "cache_implementation": cache}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    stock, model = pair(family)
    expected = stock.eval().generate(tokens(), **options)
    found, called = ops_in(lambda: model.eval().generate(tokens(), **options))
    assert_close(found.logits, expected.logits)
    assert called >= {"add_rms_norm", "rotary"}


def test_a_static_cache_of_latents_under_autocast():
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    with torch.autocast("cpu", torch.bfloat16):
        expected, found = (
            model.eval().generate(tokens(), cache_implementation="static", **options).logits
            for model in pair("deepseek_v3", num_hidden_layers=1)
        )
    torch.testing.assert_close(found, expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("rope_type", ["default", "linear", "yarn", "dynamic"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_rotary_table_has_the_same_bits(rope_type, dtype):
    scaling = {} if rope_type == "default" else {"factor": 4.0}
    stock, model = pair(rope_parameters={"rope_type": rope_type, "rope_theta": 1e4, **scaling})
    assert "model.rotary_emb" not in opreg.accelerate(model).left
    x, positions = torch.ones(1, dtype=dtype), torch.randint(100_000, (3, 16))
    for each in (positions, positions.T, positions.double() / 2):
        found, expected = (m.to(dtype).model.rotary_emb(x, each) for m in (model, stock))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "mixtral"])
@pytest.mark.parametrize("grad", [False, True])
def test_outputs_that_hooks_capture(family, grad):
    options = {"output_hidden_states": True, "output_attentions": True, "use_cache": False}
    if family != "llama":
        options["output_router_logits"] = True
    stock, model = pair(family, fused_loss=False, attention="eager")
    with torch.set_grad_enabled(grad):
        expected, found = (each(tokens(), labels=tokens(), **options) for each in (stock, model))
    assert len(found.hidden_states) == 3
    assert_close(dict(found), dict(expected))


def test_the_auxiliary_loss_trains_the_router():
    assert_same(*pair("qwen3_moe", router_aux_loss_coef=1.0), output_router_logits=True)


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "gemma2", "deepseek_v3"])
@pytest.mark.parametrize("everywhere", [False, True])
def test_hooks_see_every_call(family, everywhere):
    def calls(model):
        names, seen = {module: name for name, module in model.named_modules()}, {}

        def hook(module, args, output):
            if isinstance(output, torch.Tensor) and ".experts." not in names[module]:
                seen[names[module]] = output

        register = [module.register_forward_hook for module in names]
        everyone = nn.modules.module.register_module_forward_hook
        handles = [each(hook) for each in ([everyone] if everywhere else register)]
        try:
            logits(model)
        finally:
            for handle in handles:
                handle.remove()
        return seen

    stock, model = pair(family)
    assert_close(calls(model), calls(stock))


PARTS = ["input_layernorm", "post_attention_layernorm", "mlp", "mlp.act_fn", "mlp.down_proj"]
PARTS += ["self_attn", "self_attn.q_proj", "self_attn.k_norm"]


@pytest.mark.parametrize("path", [*(f"{LAYER}.{part}" for part in PARTS), LAYER, "lm_head"])
@pytest.mark.parametrize("change", ["hook", "backward hook", "forward", "subclass"])
def test_a_change_to_one_module_counts_before_and_after(path, change):
    def apply(model):
        module = model.get_submodule(path)
        if change == "hook":
            module.register_forward_hook(doubled(lambda module, args, output: output))
        elif change == "backward hook":
            module.register_full_backward_pre_hook(doubled(lambda module, grads: grads))
        elif change == "forward":
            module.forward = doubled(module.forward)
        else:
            kind = type(module)
            module.__class__ = type("Mine", (kind,), {"forward": doubled(kind.forward)})

    (stock, after), before = pair("qwen3"), build("qwen3")
    for model in (stock, before, after):
        apply(model)
    summary = opreg.accelerate(before)
    if change in ("forward", "subclass"):
        assert path not in summary.swapped
        reason = summary.left[path.removesuffix(".act_fn")]
        assert any(cause in reason for cause in ("replaced", "Mine", "activation"))
    assert_same(stock, before, "rotary")
    assert_same(stock, after, "rotary")


@pytest.mark.parametrize(
    ("owner", "name", "left"),
    [
        (llama.LlamaRMSNorm, "forward", "model.norm"),
        (llama.LlamaMLP, "forward", f"{LAYER}.mlp"),
        (llama.LlamaAttention, "forward", f"{LAYER}.self_attn"),
        (llama.LlamaDecoderLayer, "forward", LAYER),
        (llama, "apply_rotary_pos_emb", f"{LAYER}.self_attn"),
        (llama, "rotate_half", f"{LAYER}.self_attn"),
        (loss_utils, "fixed_cross_entropy", ""),
        (transformers.activations.SiLUActivation, "forward", f"{LAYER}.mlp"),
        (nn.Linear, "forward", "lm_head"),
    ],
)
def test_patched_code_counts_before_and_after(monkeypatch, owner, name, left):
    (stock, after), before = pair(initializer_range=0.02), build(initializer_range=0.02)
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    summary = opreg.accelerate(before)
    assert left in summary.left or "rotary embedding stays stock" in summary.swapped[left]
    assert_same(stock, before)
    assert_same(stock, after)


def test_a_helper_method_that_is_replaced_counts_before_and_after():
    stock, model = pair("gemma")
    for module in (*stock.modules(), *model.modules()):
        if hasattr(module, "_norm"):
            module._norm = torch.tanh
    assert_same(stock, model, "rotary")
    assert "_norm" in opreg.accelerate(model).left["model.norm"]


def test_a_decorator_of_pytorchs_is_a_patch_too(monkeypatch):
    monkeypatch.setattr(llama.LlamaMLP, "forward", torch.no_grad()(llama.LlamaMLP.forward))
    assert f"{LAYER}.mlp" in opreg.accelerate(build()).left


def test_a_rotary_kernel_from_the_hub_is_left():
    model = build()
    functions = vars(model.get_submodule(f"{LAYER}.self_attn")).get("_kernel_funcs")
    if not functions:
        pytest.skip("needs the kernels package")
    for function in functions.values():
        function.forward = doubled(function.forward)  # as `kernelize` replaces it
    assert "hub" in opreg.accelerate(model).left[f"{LAYER}.self_attn"]


def test_code_of_another_version_is_left(monkeypatch):
    # Gemma's norm is transformers' own code, but not what Llama's was.
    other = transformers.models.gemma.modeling_gemma.GemmaRMSNorm.forward
    monkeypatch.setattr(llama.LlamaRMSNorm, "forward", other)
    summary = opreg.accelerate(build())
    assert "model.norm" in summary.left
    assert f"{LAYER}.mlp" in summary.swapped


def test_an_unknown_activation_is_left():
    stock, model = pair(hidden_act="relu")
    assert "ReLU" in opreg.accelerate(model).left[f"{LAYER}.mlp"]
    assert "swiglu" not in assert_same(stock, model, "add_rms_norm")


def test_an_experts_implementation_that_the_user_chose_stays(monkeypatch):
    interface = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
    monkeypatch.setitem(interface._global_mapping, "mine", lambda module, x, ids, weights: x)
    stock, model = pair("mixtral")
    stock.config._experts_implementation = model.config._experts_implementation = "mine"
    assert_close(logits(model), logits(stock))
    assert "'mine'" in opreg.accelerate(model).left[f"{LAYER}.mlp.experts"]


def test_a_model_that_shares_the_config_is_untouched():
    model = build("qwen3_moe")
    other, config = type(model)(model.config), copy.deepcopy(vars(model.config))
    opreg.accelerate(model)
    assert vars(model.config) == config
    for each in (other, type(model)(model.config), build("qwen3_moe")):
        output, called = ops_in(lambda: each(tokens(), labels=tokens()))  # noqa: B023
        assert not called
        assert output.logits.shape[:2] == (2, 8)


def test_what_is_saved_is_what_the_stock_model_saves(tmp_path):
    for name, model in zip("ab", pair("qwen3_moe", tie_word_embeddings=True)):
        model.save_pretrained(tmp_path / name)
    a, b = ({p.name: p.read_bytes() for p in (tmp_path / name).iterdir()} for name in "ab")
    assert {"config.json", "model.safetensors"} <= set(a)
    assert a == b


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("fused_loss", [False, True])
def test_a_copy_is_accelerated_and_on_its_own(clone, fused_loss):
    stock, model = pair(fused_loss=fused_loss)
    copied = clone(model)
    assert list(map(type, copied.modules())) == list(map(type, model.modules()))
    opreg.restore(model)
    nn.init.zeros_(model.model.norm.weight)
    assert_same(stock, copied, *DENSE)


def test_a_model_is_freed_without_the_garbage_collector():
    model = build()
    opreg.accelerate(model)
    model(tokens(), labels=tokens()).loss.backward()
    weights = [weakref.ref(each) for each in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_layers_take_their_arguments_by_position_and_by_name():
    def results(model):
        layer, x = model.model.layers[0], model.model.embed_tokens(tokens())
        tables = model.model.rotary_emb(x, torch.arange(8)[None])
        return (
            layer(hidden_states=x, position_embeddings=tables),
            layer(x, None, None, None, False, tables),
            layer.self_attn(x, tables, None, None)[0],
            layer.self_attn(x, tuple(table[:, :1] for table in tables), None)[0],
            layer.mlp(x=x),
            layer.input_layernorm(hidden_states=x),
        )

    stock, model = pair("mistral")
    assert_close(results(model), results(stock))


@torch.no_grad()
def test_the_callers_embeddings_are_not_overwritten():
    stock, model = pair()
    x = torch.randn(8, 2, 64).transpose(0, 1)
    kept = x.clone()
    assert_close(model(inputs_embeds=x).logits, stock(inputs_embeds=kept).logits)
    assert torch.equal(x, kept)


@pytest.mark.parametrize("head", ["AutoModel", "AutoModelForSequenceClassification"])
def test_other_heads(head):
    stock = getattr(transformers, head).from_config(build().config)
    model = copy.deepcopy(stock)
    assert not opreg.accelerate(model).left
    found, called = ops_in(lambda: model(tokens())[0])
    assert_close(found, stock(tokens())[0])
    assert called == set(DENSE)


def test_gemma_3_with_images_has_its_language_model_and_loss_swapped():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=build("gemma3_text").config,
        vision_config=vision,
        mm_tokens_per_image=4,
        image_token_index=0,
    )
    stock = transformers.Gemma3ForConditionalGeneration(config)
    model = copy.deepcopy(stock)
    assert "with lm_head" in opreg.accelerate(model).swapped[""]
    assert_same(stock, model, "add_rms_norm", "geglu", token_type_ids=torch.zeros_like(tokens()))


def test_the_summary_has_a_row_for_each_kind_of_layer():
    text = str(opreg.accelerate(build("deepseek_v3")))
    assert text.startswith("opreg swapped 19 modules and left 1 alone\nswapped:\n  the model  ")
    assert text.count("self_attn ") == text.count("2 × model.layers.*.self_attn ") == 1
    assert "left alone:\n  model.layers.1.mlp.gate " in text


def test_the_summary_says_when_no_kernel_will_run(one_rig):
    model = build()
    assert "no kernels for the model's device, cpu." in str(opreg.accelerate(model))
    with one_rig.use(include=["swiglu"]):
        assert opreg.accelerate(model.to(one_rig.device)).note == ""


def test_the_off_switch_leaves_a_model_as_it_is(monkeypatch):
    monkeypatch.setenv("OPREG_DISABLE", "1")
    model = build()
    assert "OPREG_DISABLE" in str(opreg.accelerate(model))
    assert type(model) is llama.LlamaForCausalLM


def test_an_unknown_model_is_told_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    summary = opreg.accelerate(nn.Sequential(nn.Linear(2, 2)))
    assert not summary.swapped
    assert "Sequential has no layer that opreg has a fused form of" in str(summary)


@pytest.mark.parametrize("function", ["accelerate", "restore"])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match=f"opreg.{function} takes a torch.nn.Module, not str"):
        getattr(opreg, function)("HuggingFaceTB/SmolLM2-135M-Instruct")
