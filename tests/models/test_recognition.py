"""`opreg.accelerate` goes by what a layer computes."""

import copy
import random

import every_family
import pytest
import torch
import transformers
from packaging.version import Version
from tiny_models import assert_close, assert_same, build, is_unread, ops_in, tokens
from torch import nn
from torch.nn import functional

import opreg

KEPT = []


class Scale(nn.Module):
    """An RMSNorm, in other words than transformers'."""

    def __init__(self):
        super().__init__()
        self.weight, self.tiny, self.limit = nn.Parameter(torch.randn(16)), 1e-5, None

    def forward(self, x):
        wide = x.float()
        out = (wide * (self.tiny + (wide * wide).mean(dim=-1, keepdim=True)) ** -0.5).type_as(x)
        return self.finish(out * self.weight)

    def finish(self, x):
        return x if self.limit is None else x.clamp(max=self.limit)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.w2, self.w3, self.w1 = nn.Linear(32, 16), nn.Linear(16, 32), nn.Linear(16, 32)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(self.w2(self.finish(self.w3(x) * functional.silu(self.w1(x)))))

    def finish(self, x):
        return x


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.ln_1, self.ln_2 = nn.Embedding(96, 16), nn.LayerNorm(16), Scale()
        self.mlp, self.head = Gated(), nn.Linear(16, 96)

    def forward(self, ids):
        x = self.wte(ids)
        x = x + functional.scaled_dot_product_attention(*[self.ln_1(x)] * 3, is_causal=True)
        x = x + self.mlp(self.ln_2(x))
        return functional.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


def test_a_model_written_by_hand():
    def step(model):
        torch.manual_seed(0)
        loss = model(tokens())
        return loss, torch.autograd.grad(loss, [*model.parameters()])

    stock = Gpt()
    model = copy.deepcopy(stock)
    summary = opreg.accelerate(model)
    assert set(summary.swapped) == {"", "ln_1", "ln_2", "mlp"}
    assert "opreg.enable() serves its attention" in summary.swapped[""]
    found, called = ops_in(lambda: step(model))
    assert_close(found, step(stock))
    assert called >= {"fused_rms_norm", "swiglu"}


class _Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


def _forgiving(self, x):
    try:
        return x * 2 if x.shape[1] > 4096 else x
    except Exception:
        return x


LOOK_ALIKES = {
    "clamp": lambda self, x: x.clamp(-1e4, 1e4),
    "clamp in place": lambda self, x: (x[0].clamp_(max=1e4), x)[1],
    "length": lambda self, x: x * 2 if x.shape[1] > 100_000 else x,
    "length, forgiven": _forgiving,
    "values": lambda self, x: x * 0 if x.isnan().any() else x,
    "device": lambda self, x: x * 2 if x.is_cuda else x,
    "training": lambda self, x: x * 2 if self.training else x,
    "evaluation": lambda self, x: x if self.training else x * 2,
    "inference": lambda self, x: x if torch.is_grad_enabled() else x * 2,
    "dtype": lambda self, x: x.clamp(max=6e4) if x.dtype is torch.float16 else x,
    "rounding": lambda self, x: x.to(torch.float8_e4m3fn).to(x.dtype),
    "noise": lambda self, x: x + 1e-9 * torch.randn(16),
    "chance": lambda self, x: x * 2 if random.random() < 1e-9 else x,
    "type": lambda self, x: x * 2 if isinstance(x, torch.Tensor) and x.numel() > 1e9 else x,
    "autocast": lambda self, x: x * 2 if torch.is_autocast_enabled() else x,
    "history": lambda self, x: x * 2 if x.grad_fn is None else x,
    "detached": lambda self, x: x.detach(),
    "own gradient": lambda self, x: _Reversed.apply(x),
    "remembers": lambda self, x: setattr(self, "last", x) or x,
    "logs": lambda self, x: KEPT.append(x) or x,
}


@pytest.mark.parametrize("base", [Scale, Gated])
@pytest.mark.parametrize("change", [None, *LOOK_ALIKES])
def test_a_look_alike_is_left(base, change):
    module = type("MyNorm", (base,), {"finish": LOOK_ALIKES.get(change, lambda self, x: x)})()
    states = torch.get_rng_state(), random.getstate()
    summary = opreg.accelerate(module)
    assert ("" in summary.swapped, "" in summary.left) == (change is None, change is not None)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]


def test_the_probe_sees_a_dtype_that_the_steps_do_not():
    module = type("Wide", (Scale,), {"finish": lambda self, x: x.float()})()
    assert not opreg.accelerate(module).swapped


def test_a_setting_counts_for_each_module_and_each_call():
    model, x = nn.Sequential(Scale(), Scale()), torch.randn(4, 16)
    model[1].limit = 0.1
    assert set(opreg.accelerate(model).swapped) == {"0"}
    model[0].tiny = 3.0
    found, called = ops_in(lambda: model[0](x))
    assert_close(found, Scale.forward(model[0], x))
    assert called
    model[0].limit = 0.1
    assert model[0](x).max() <= 0.1


def test_on_the_meta_device():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.GptOssConfig())
        summary = opreg.accelerate(model)
    assert "sinks" in summary.swapped["model.layers.35.self_attn"]
    assert {"model.norm", "model.layers.0.mlp.experts", ""} <= set(summary.swapped)
    assert "model.layers.0.mlp.router" in summary.left


def test_experts_whose_loop_differs_from_what_they_declare_are_left():
    @transformers.integrations.use_experts_implementation
    class Experts(transformers.models.mixtral.modeling_mixtral.MixtralExperts):
        def forward(self, *args):
            return loop(self, *args) * 1.01

    stock = build("mixtral").model.layers[0].mlp.experts
    loop = type(stock).forward.__wrapped__
    assert "differ" in opreg.accelerate(Experts(stock.config)).left[""]


def test_logits_that_change_before_the_loss_in_a_way_that_no_trace_saw():
    class Tempered(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None, temperature=None):
            logits = self.lm_head(self.model(input_ids)[0])
            if temperature is not None:
                logits /= temperature
            loss = None if labels is None else self.loss_function(logits, labels, 96)
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    stock = Tempered(build().config)
    model = copy.deepcopy(stock)
    assert "with lm_head" in opreg.accelerate(model).swapped[""]
    assert is_unread(model(tokens(), tokens()).logits)
    assert_same(stock, model, temperature=0.1)


def test_attention_with_sinks_takes_a_kernel_unless_its_weights_are_wanted(one_rig):
    stock = every_family.build("gpt_oss", "GptOssForCausalLM").to(one_rig.device).eval()
    del stock.model.layers[1:]
    model, ids = copy.deepcopy(stock), tokens().to(one_rig.device)
    opreg.accelerate(model)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0  # so these queries see only the sink
    with torch.no_grad(), one_rig.use(include=["attention"]), opreg.record() as log:
        assert_close(model(ids, mask).logits, stock(ids, mask).logits)
    assert any(row.op.startswith("attention") and row.path == "triton" for row in log.rows)
    assert_close(*(each(ids, output_attentions=True).attentions for each in (model, stock)))


def test_a_family_that_was_never_compared_is_left():
    norm = transformers.models.chameleon.modeling_chameleon.ChameleonRMSNorm(16)
    assert "not been able to compare" in opreg.accelerate(norm).left[""]


# Each stands for a way of writing a layer. The rest are a seeded sample.
GETS = {
    "phi3": {"no padding", "norms", "rotary", "MLP", "no logits"},
    "gpt_oss": {"no padding", "norms", "rotary", "experts", "sinks", "no logits"},
    "olmoe": {"norms", "rotary", "router", "experts", "residuals"},
    "granite": {"no padding", "norms", "rotary", "MLP", "no logits"},
    "gemma3": {"no padding", "norms", "rotary", "MLP", "no logits", "image"},
    "gemma4": {"no padding", "norms", "rotary", "MLP", "no logits", "image"},
    "llava": {"no padding", "norms", "rotary", "MLP", "no logits", "image"},
    "qwen3_vl": {"no padding", "norms", "rotary", "MLP", "no logits", "image"},
    "llama4": {"norms", "rotary", "MLP", "loss", "image"},
    "idefics3": {"no padding"},  # which makes a cache that nobody asked for
    "dots1": {"no padding"},
    "glm4": {"norms", "rotary", "MLP", "residuals"},
    "qwen2_vl": {"no padding", "norms", "rotary", "MLP", "no logits", "image"},
    "lara_mini": {"norms", "rotary"},  # some layers get no tables
    "gpt_neox": {"no padding", "rotary", "no logits"},
}
if Version(transformers.__version__) < Version("5.27"):  # whose rotary tables come of a matmul
    for family in "qwen2_vl", "qwen3_vl":
        GETS[family].remove("no padding")
SAMPLE = random.Random(0).sample(sorted(every_family.CAUSAL.keys() - GETS.keys()), 12)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", [*GETS, *SAMPLE])
def test_a_family_matches_stock(family):
    name = (every_family.CAUSAL | every_family.WITH_IMAGES).get(family)
    if name is None:
        pytest.skip("needs a newer transformers")
    try:
        model, expected = every_family.stock_and_expected(family, name)
    except Exception as error:
        if family in GETS:
            raise
        pytest.skip(f"the stock model does not run tiny: {error}")
    result = every_family.compare(model, expected)
    assert result.error < 1e-3
    assert set(result.gets) >= GETS.get(family, set())
