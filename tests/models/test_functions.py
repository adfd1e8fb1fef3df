"""Encoders and nanoGPT, whose norms, attention and loss are PyTorch's own functions."""

import copy

import pytest
import torch
import transformers
from tiny_models import assert_close
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import opreg
from opreg.models import functions

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 1, "attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0}


class LayerNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(16)), None

    def forward(self, input):
        return functional.layer_norm(input, self.weight.shape, self.weight, self.bias, 1e-5)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.c_attn(x)[:, None].split(16, dim=-1)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]


class NanoGpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.ln_1, self.attn = nn.Embedding(32, 16), LayerNorm(), Attention()
        self.ln_f, self.lm_head = nn.RMSNorm(16, 1e-6), nn.Linear(16, 32)

    def forward(self, input_ids, targets):
        x = self.wte(input_ids)
        logits = self.lm_head(self.ln_f(x + self.attn(self.ln_1(x))))
        return [functional.cross_entropy(logits.view(-1, 32), targets.view(-1), ignore_index=-1)]


def subject(name, device):
    torch.manual_seed(0)
    ids = torch.randint(32, (2, 6))
    if name == "bert":
        model = transformers.BertModel(transformers.BertConfig(vocab_size=32, **SMALL))
        inputs = {"input_ids": ids, "attention_mask": (torch.arange(6) < ids[:, :1] % 3 + 3).long()}
    elif name == "vit":
        model = transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **SMALL))
        inputs = {"pixel_values": torch.randn(2, 3, 8, 8)}
    else:
        model, inputs = NanoGpt(), {"input_ids": ids, "targets": ids.roll(1) % 8 - 1}
    return model.to(device), {name: each.to(device) for name, each in inputs.items()}


def outcomes(model, inputs):
    output = model(**inputs)[0]
    weights = torch.arange(output.numel(), device=output.device).cos().view(output.shape)
    gradients = torch.autograd.grad(
        (output * weights).sum(), [*model.parameters()], allow_unused=True
    )
    return output, torch.cat([each.flatten() for each in gradients if each is not None])


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(functions, "LARGE", 0)


NORMS = {"layer_norm", "layer_norm_backward"}
ALONE = {"bert": NORMS, "vit": NORMS, "nanogpt": NORMS | {"fused_rms_norm", "cross_entropy"}}


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("name", ALONE)
def test_accelerate_alone_reaches_the_norms_and_the_loss(name):
    stock, inputs = subject(name, "cpu")
    model = copy.deepcopy(stock)
    summary = opreg.accelerate(model)
    with opreg.record() as log:
        found = outcomes(model, inputs)
    assert_close(found, outcomes(stock, inputs))
    assert {row.op for row in log.rows} >= ALONE[name]
    assert any("attention" in text for text in (summary.swapped | summary.left).values())


@pytest.mark.usefixtures("any_size")
@pytest.mark.only("norm", "norm_backward", "sdpa", "sdpa_backward", "cross_entropy")
@pytest.mark.parametrize("name", ALONE)
def test_with_enable_their_norms_and_attention_run_on_kernels(one_rig, name):
    stock, inputs = subject(name, one_rig.device)
    model = copy.deepcopy(stock)
    opreg.accelerate(model)
    with one_rig.use(), opreg.record() as log:
        found = outcomes(model, inputs)
    assert_close(found, outcomes(stock, inputs))
    on_kernels = {row.op for row in log.rows if row.config}
    assert on_kernels >= ALONE[name] - {"fused_rms_norm"}
    assert len([op for op in on_kernels if "attention" in op]) >= 2  # forward and backward


@pytest.mark.usefixtures("any_size")
@pytest.mark.only("norm", "norm_backward")
@pytest.mark.parametrize("affine", [False, True])
def test_a_direct_layer_norm_runs_on_kernels(one_rig, monkeypatch, affine):
    monkeypatch.setattr(functions, "_has_patched_norms", lambda _: False)
    stock = nn.LayerNorm((3, 8), elementwise_affine=affine).to(one_rig.device)
    model, x = copy.deepcopy(stock), torch.randn(4, 3, 8, device=one_rig.device).requires_grad_()
    opreg.accelerate(model)
    with one_rig.use(), opreg.record() as log:
        out = model(x)
        found = torch.autograd.grad(out, [x, *model.parameters()], x.cos().detach())
    assert "_LayerNorm" in out.grad_fn.name()
    assert {row.op for row in log.rows if row.config} == NORMS
    assert_close(found, torch.autograd.grad(stock(x), [x, *stock.parameters()], x.cos().detach()))


@pytest.mark.usefixtures("any_size")
def test_second_derivatives_checkpoints_and_transforms():
    def uses(norm):
        (first,) = torch.autograd.grad(norm(x).sin().sum(), x, create_graph=True)
        again = checkpoint(norm, x, use_reentrant=False).sin().sum()
        grads = [
            torch.autograd.grad(each, [x, norm.weight]) for each in (first.square().sum(), again)
        ]
        return grads, torch.func.vmap(norm)(x), torch.func.jvp(norm, (x,), (x.cos(),))

    stock, x = nn.LayerNorm(8), torch.randn(3, 8, requires_grad=True)
    model = copy.deepcopy(stock)
    opreg.accelerate(model)
    assert_close(uses(model), uses(stock))


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none"}, {"label_smoothing": 0.1, "weight": torch.rand(8).bfloat16()}],
)
@pytest.mark.parametrize("target", [torch.tensor([1, -100, 7]), torch.rand(3, 8).bfloat16()])
def test_a_loss_keeps_its_dtype_and_options(options, target, autocast):
    stock, x = nn.CrossEntropyLoss(**options), torch.randn(3, 8).bfloat16()
    model = copy.deepcopy(stock)
    opreg.accelerate(model)
    with torch.autocast("cpu", enabled=autocast):
        torch.testing.assert_close(model(x, target), stock(x, target), rtol=0.02, atol=0)


def test_small_inputs_and_a_patched_function_stay_with_pytorch(monkeypatch):
    model, x = nn.LayerNorm(8), torch.randn(3, 8)
    opreg.accelerate(model)
    assert "Native" in model(x).grad_fn.name()
    monkeypatch.setattr(functions, "LARGE", 0)
    monkeypatch.setattr(functional, "layer_norm", lambda x, *_: -x)
    assert model(x).equal(-x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer_norm, self.default = nn.LayerNorm(16), nn.RMSNorm(16)

    def forward(self, x):
        return functional.relu(self.default(self.layer_norm(x)))


def test_the_summary_claims_only_what_can_reach_a_kernel():
    summary = opreg.accelerate(Block())
    assert [*summary.swapped] == ["layer_norm"]
    assert [*summary.left] == ["default"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("convert", [torch.jit.script, torch.fx.symbolic_trace])
@pytest.mark.parametrize("kind", [LayerNorm, Block])
def test_script_and_fx_take_a_swapped_model(kind, convert):
    model, x = kind(), torch.randn(3, 16)
    expected = model(x)
    assert opreg.accelerate(model).swapped
    assert_close(convert(model)(x), expected)


def test_a_parametrization_can_still_be_removed():
    model = parametrize.register_parametrization(nn.LayerNorm(8), "weight", nn.Softplus())
    opreg.accelerate(model)
    assert type(parametrize.remove_parametrizations(model, "weight")) is nn.LayerNorm


@pytest.mark.usefixtures("any_size")
def test_a_deprecated_reduction_stays_with_pytorch():
    model, x = nn.CrossEntropyLoss(reduction="elementwise_mean"), torch.randn(3, 8)
    opreg.accelerate(model)
    with pytest.warns(UserWarning, match="elementwise_mean"):
        assert model(x, x.argmax(1)).equal(functional.cross_entropy(x, x.argmax(1)))
