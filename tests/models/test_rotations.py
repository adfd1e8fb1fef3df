"""The rotary embeddings whose layout is not the kernel's own, and norms with no weight."""

import pytest
import torch
from tiny_models import assert_close

import opreg
from opreg.models.rotary import rotation_of


def file_of(family):
    return pytest.importorskip(f"transformers.models.{family}.modeling_{family}")


def heads(width):
    """No two angles are equal, though a model's would repeat."""
    return [torch.randn(2, 4, 3, 8), torch.randn(2, 2, 3, 8)], torch.randn(2, 2, 3, width), {}


CALLS = {
    "cohere": lambda: heads(8),
    "ernie4_5": lambda: heads(8),
    "glm4": lambda: heads(4),
    "glm4v": lambda: heads(4),
    "gemma4": lambda: ([torch.randn(2, 3, 4, 8)], torch.randn(2, 1, 3, 8), {"unsqueeze_dim": 2}),
    "llama4": lambda: (torch.randn(2, 2, 3, 4, 8), [torch.randn(2, 3, 4, dtype=torch.cfloat)], {}),
}


@pytest.mark.only("rotation")
@pytest.mark.parametrize("family", CALLS)
def test_a_rotation_runs_on_the_kernel(one_rig, family):
    def outcomes(function):
        out = function(*inputs, *(each.to(one_rig.device) for each in tables), **options)
        out = out if isinstance(out, tuple) else (out,)
        return out, torch.autograd.grad(out, inputs, [each.detach().cos() for each in inputs])

    inputs, tables, options = CALLS[family]()
    inputs = [each.to(one_rig.device).clone().requires_grad_() for each in inputs]
    file, name = file_of(family), "apply_rotary_" + ("emb" if family == "llama4" else "pos_emb")
    stock, rotation = getattr(file, name), rotation_of(file, name)
    with one_rig.use(), opreg.record() as log:
        found = outcomes(lambda *args, **kwargs: rotation.apply(stock, *args, **kwargs))
    assert [row.op for row in log.rows if row.config] == ["rotary", "rotary_backward"]
    assert_close(found, outcomes(stock))


@pytest.mark.only("fused_norm")
def test_a_norm_without_a_weight_runs_on_the_kernel(one_rig):
    norm = file_of("gemma4").Gemma4RMSNorm(8, eps=0.1, with_scale=False)
    x = torch.randn(3, 8, device=one_rig.device)
    expected = norm(x)
    opreg.accelerate(norm)
    with one_rig.use(), opreg.record() as log:
        assert_close(norm(x), expected)
    assert [row.op for row in log.rows if row.config] == ["fused_rms_norm"]
    norm.with_scale, norm.weight = True, torch.nn.Parameter(torch.full_like(x[0], 2))
    assert_close(norm(x), 2 * expected)
