"""A model keeps its padding unless its structure shows that tokens meet only in attention."""

import math
import types

import every_family
import pytest
import torch
from padded_batches import batch
from tiny_models import assert_close, build, gradients
from torch import nn
from torch.nn import functional

import opreg

CALLS = []

# Each takes and gives `[batch, tokens, 64]`.
MIXING = {
    "convolution": lambda x: functional.conv1d(x.mT, x.new_ones(64, 64, 3), padding=1).mT,
    "running sum": lambda x: x.cumsum(1),
    "shift": lambda x: functional.pad(x, (0, 0, 1, -1)),
    "shift by cat": lambda x: torch.cat((x[:, :1], x[:, :-1]), 1),
    "roll of all": lambda x: x.roll(64),
    "flip of the batch": lambda x: x.flip(0),
    "softmax over tokens": lambda x: x.softmax(-2),
    "statistic of the batch": lambda x: x / x.abs().amax(),
    "batch norm": lambda x: functional.batch_norm(x.mT, None, None, training=True).mT,
    "linear attention": lambda x: x @ (x.mT @ x),
    "attention of its own": lambda x: (x @ x.mT).softmax(-1) @ x,
    "view for a transpose": lambda x: x.reshape(x.shape[0], 64, -1).mT,
    "tokens for rows": lambda x: x.transpose(0, 1).reshape(x.shape),
    "squeeze": lambda x: x.squeeze(0),
    "branch on the length": lambda x: x * 2 if x.shape[1] > 4096 else x,
    "branch on the batch": lambda x: x * 2 if len(x) == 1 else x,
    "scale by the length": lambda x: x * math.log(x.size(1)),
    "places": lambda x: x + torch.arange(x.shape[1], device=x.device)[:, None],
    "values": lambda x: x * 2 if x.max() > 100 else x,
    "dropout": lambda x: functional.dropout(x, 0.1),
    "a log": lambda x: CALLS.append(x) or x,
}
APART = {
    "pointwise": lambda x: x.tanh().clamp(max=0.5) * x.sigmoid(),
    "heads": lambda x: (
        x.view(*x.shape[:2], 4, -1).transpose(1, 2).cumsum(1).transpose(1, 2).flatten(2)
    ),
    "rows": lambda x: functional.layer_norm(x.flatten(0, 1).roll(1, -1), (64,)).view_as(x),
    "routing": lambda x: torch.zeros_like(x).scatter(-1, *reversed(x.topk(3))),
}


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Keeping(nn.Module):
    def forward(self, x):
        self.last = x
        return x


class Quantized(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weight = type("Packed", (nn.Parameter,), {})(self.weight, requires_grad=False)

    def forward(self, x):
        return x @ self.weight


def with_step(step):
    model = build(num_hidden_layers=1)
    model.model.layers[0].mlp = step
    return model


@pytest.mark.parametrize("name", [*MIXING, "keeping"])
def test_what_may_mix_positions_keeps_the_padding(name):
    model = with_step(Keeping() if name == "keeping" else Step(MIXING[name]))
    said = opreg.accelerate(model, drop_padding=True).padding
    assert said.startswith(
        "kept, as it has dropout" if name == "dropout" else "kept, as layers.0.mlp"
    )
    assert not CALLS
    assert model(**batch("right")).logits.all()
    CALLS.clear()


@pytest.mark.parametrize("name", APART)
def test_what_keeps_them_apart_loses_it(name):
    stock, model = (with_step(Step(APART[name])) for _ in range(2))
    assert opreg.accelerate(model).padding.startswith("skipped")
    outputs = [each(**batch("left")) for each in (model, stock)]
    assert type(outputs[0].logits).__name__ == "Padded"
    for each in outputs:
        each.loss.backward()
    assert_close(gradients(model), gradients(stock))


@pytest.mark.parametrize(("name", "says"), [("Linear4bit", "skipped"), ("Linear8bitLt", "kept")])
def test_the_layers_of_bitsandbytes(name, says):
    """They are known by their names. Here they hold a weight that opreg cannot follow."""
    home = types.ModuleType("bitsandbytes.nn.modules")
    forward = types.FunctionType(Quantized.forward.__code__, vars(home))
    forward.__qualname__ = f"{name}.forward"
    layer = type(name, (Quantized,), {"forward": forward, "__module__": home.__name__})
    assert opreg.accelerate(with_step(layer(64, 64))).padding.startswith(says)


def test_each_call_looks_again(monkeypatch):
    model = with_step(Step(APART["pointwise"]))
    opreg.accelerate(model, drop_padding=True)

    def drops():
        return not model(**batch("right")).logits.all()

    assert drops()
    with monkeypatch.context() as patch:
        patch.setattr(model.model.layers[0].mlp, "function", MIXING["running sum"])
        assert not drops()
    with monkeypatch.context() as patch:
        patch.setattr(Step, "forward", lambda self, x: x.cumsum(1))
        assert not drops()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not drops()
    assert drops()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "why"),
    [("lfm2", "mix positions"), ("gpt_neox_japanese", "attention may mix"), ("gpt2", "dropout")],
)
def test_the_summary_says_why(family, why):
    said = opreg.accelerate(every_family.build(family, every_family.CAUSAL[family])).padding
    assert said.startswith("kept")
    assert why in said
