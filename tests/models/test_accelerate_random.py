"""An accelerated model draws no random number that the stock one does not."""

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from tiny_models import assert_close, pair, step, tokens
from torch._dynamo.backends.common import aot_autograd


@pytest.fixture(autouse=True)
def _compile_checkpoints():
    """The `kernels` package sets a global in attention, which would leave each layer eager."""
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        yield


def checkpointed(device="cpu", **options):
    torch.compiler.reset()
    models = [each.to(device) for each in pair("qwen3_moe", num_hidden_layers=1, **options)]
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return models


def values(model, **options):
    return list(step(model, use_cache=False, **options).values())


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_compiled_layer_has_a_random_op_only_with_dropout(dropout):
    """On a card, PyTorch draws a seed for each such op that a graph recomputes."""
    graphs = []

    def note(graph, inputs):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    stock, model = checkpointed(attention_dropout=dropout)
    backend = aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition)
    torch.manual_seed(0)
    # Symbolic sizes take five times as long, and with dropout attention is PyTorch's own.
    found = values(torch.compile(model, backend=backend, dynamic=not dropout, fullgraph=True))
    torch.manual_seed(0)
    assert_close(found, values(stock))
    assert ["rng_state" in graph for graph in graphs] == [bool(dropout)] * 2
    assert ["opreg_unseeded" in graph for graph in graphs] == [not dropout] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("kind", ["fp32", "padded", "autocast"])
def test_a_compiled_step_on_a_card_moves_no_generator(card, backend, kind):
    stock, model = checkpointed(card.device)
    mask = (tokens() > 20).to(card.device).index_fill(1, torch.tensor(0, device=card.device), True)
    options = {"attention_mask": mask} if kind == "padded" else {}
    generators = torch, torch.get_device_module(card.device)
    before = [each.get_rng_state() for each in generators]
    compiled = torch.compile(model, backend=backend, dynamic=True)
    cast = torch.autocast(card.device, torch.bfloat16, enabled=kind == "autocast")
    compiled.forward, stock.forward = cast(compiled.forward), cast(stock.forward)
    found = values(compiled, **options)
    assert_close([each.get_rng_state() for each in generators], before)
    for ours, theirs in zip(found, values(stock, **options), strict=True):
        assert (ours - theirs).norm() <= (0.3 if kind == "autocast" else 1e-3) * theirs.norm()
