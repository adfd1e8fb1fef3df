"""What the mode refuses, what it lets through, and how it is switched."""

from argparse import ArgumentParser

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import opreg
from opreg import fused
from opreg.runtime import invariance, patch
from opreg.tools.cli.run import add_run_arguments, variables

pytestmark = pytest.mark.only()


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.fixture
def x(one_rig):
    """In the mode."""
    tensor = one_rig.random(4, 32)
    with one_rig.use(invariant=True, force=False):
        yield tensor


BREAKING = {
    "aten::var": lambda x: x.var(1),
    "aten::linalg_vector_norm": lambda x: functional.normalize(x),
    "aten::prod": lambda x: x.prod(1),
    "aten::cumsum": lambda x: x.cumsum(1),
    "aten::scatter_reduce": lambda x: x.scatter_reduce(1, x.long() * 0, x, "sum"),
    "conv": lambda x: functional.conv1d(x[None], x[None, :, :3]),
    "aten::mm.*float64": lambda x: x.double() @ x.double().T,
    "aten::_softmax.*sdpa": lambda x: x[None, None].softmax(-1),
    "aten::_softmax.*attention": lambda x: x[None, None, None].softmax(-1),
    "opreg::swiglu": lambda x: fused.swiglu(x.double()),
}


@pytest.mark.parametrize("name", BREAKING)
def test_a_forward_may_not_break_the_promise_but_other_code_may(x, name):
    for call in (Calls(BREAKING[name]), Calls(BREAKING[name]).forward):
        with pytest.raises(RuntimeError, match=f"invariant=True.*{name}"):
            call(x)
    with opreg.record() as log:
        found = BREAKING[name](x)
    assert any(row.breaks_invariance for row in log.rows)
    assert "not invariant: " in str(log)
    with opreg.use(invariant=False):
        torch.testing.assert_close(Calls(BREAKING[name])(x), found)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x > 0).long().cumsum(1).prod(0),
        lambda x: x.cumsum(1, dtype=torch.int32),
        lambda x: x[:0].sum(1),
        lambda x: x.logsumexp(1),
        lambda x: x.sort(1).values.flip(0).roll(1).tril().amax(0),
        lambda x: x.clone().index_put_((x > 0,), x.new_zeros(())),
        lambda x: functional.cross_entropy(x, x.argmax(1)),
    ],
)
def test_what_has_one_result_in_any_order_is_let_through(x, function):
    with opreg.record() as log:
        found = Calls(function)(x)
    assert not any(row.breaks_invariance for row in log.rows)
    with opreg.use(invariant=False):
        torch.testing.assert_close(found, function(x))


def test_another_librarys_op_is_refused(one_rig):
    # For good: on torch 2.11, an op whose `Library` is freed breaks a later `torch.compile`.
    torch.library.define("elsewhere::twice", "(Tensor x) -> Tensor")
    torch.library.impl("elsewhere::twice", "default", lambda x: x + x)
    module, x = Calls(torch.ops.elsewhere.twice), one_rig.random(3)
    with one_rig.use(invariant=True), pytest.raises(RuntimeError, match="elsewhere::twice"):
        module(x)
    assert torch.equal(module(x), x + x)


def test_a_call_that_only_overlap_declines_is_refused(x):
    square = x[:, :4].contiguous()
    with pytest.raises(RuntimeError, match=r"invariant=True.*aten::mm"):
        Calls(lambda: torch.mm(square, square, out=square))()


def test_a_product_may_be_added_to_its_out(x):
    total = x[:, :4].contiguous()
    expected = total + x @ x.T
    assert torch.equal(Calls(lambda: torch.addmm(total, x, x.T, out=total))(), expected)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x @ x.new_ones(32, 32)

    @staticmethod
    def backward(ctx, grad):
        return grad @ grad.new_ones(32, 32)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradients_keep_native_matmuls_but_a_recomputed_forward_does_not(x, use_reentrant):
    def without_gradient(x):
        with torch.no_grad():
            return x @ x.new_ones(32, 32)

    def block(x):
        return (Doubled.apply(x @ x.new_ones(32, 32)) * Calls(without_gradient)(x)).sin()

    result = checkpoint(block, x.requires_grad_(), use_reentrant=use_reentrant)
    with opreg.record() as log:
        result.backward(x.detach())
    paths = [row.path for row in log.rows if row.op == "mm" for _ in range(row.count)]
    assert sorted(paths) == ["native"] * 2 + ["triton"] * 3
    assert not any(row.breaks_invariance for row in log.rows)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_sdpa_takes_our_kernel_whatever_pytorch_would_choose(one_rig, context):
    with context():
        q, k = one_rig.random(1, 4, 3, 16), one_rig.random(1, 2, 5, 16)
        options = {"is_causal": True, "enable_gqa": True}
        expected = functional.scaled_dot_product_attention(q, k, k, **options)
        with one_rig.use(invariant=True), opreg.record() as log:
            found = functional.scaled_dot_product_attention(q, k, k, **options)
    assert [(row.op, row.path) for row in log.rows] == [("attention", "triton")]
    torch.testing.assert_close(found, expected)


def test_sdpa_with_no_heads_takes_our_kernel_and_other_ranks_are_refused(x):
    attend, q = Calls(functional.scaled_dot_product_attention), x.view(2, 4, 16)
    mask = q[..., :4] > q[..., :4].amin(2, True)
    with opreg.record() as log:
        found = attend(q, q, q, mask)
    assert {row.op for row in log.rows if row.path == "triton"} == {"attention"}
    with opreg.use(invariant=False):
        torch.testing.assert_close(found, attend(q, q, q, mask))
    with pytest.raises(RuntimeError, match=r"aten::scaled_dot_product_attention.*four dims"):
        attend(*[q[None, None]] * 3)


@pytest.mark.parametrize("shared", [(2, 1), (1, 2), (2, 2)], ids=str)
def test_sdpa_broadcasts_and_lays_its_result_out_as_its_queries(x, shared):
    attend, q = Calls(functional.scaled_dot_product_attention), x.view(2, 2, 2, 16)
    k = q[: shared[0], : shared[1]]
    with opreg.record() as log:
        found = attend(q, k, k)
    assert {row.path for row in log.rows if row.op == "attention"} == {"triton"}
    assert found.is_contiguous()
    with opreg.use(invariant=False):
        torch.testing.assert_close(found, attend(q, k, k))


def test_an_encoder_layer_has_the_same_bits_in_evaluation(one_rig):
    layer = nn.TransformerEncoderLayer(32, 2, 32, 0, batch_first=True, device=one_rig.device)
    x = one_rig.random(2, 3, 32)
    with one_rig.use(invariant=True):
        trained = layer(x)
        with torch.no_grad(), opreg.record() as log:
            assert torch.equal(layer.eval()(x[:1]), trained[:1])
    assert {row.path for row in log.rows if row.op == "attention"} == {"triton"}
    assert torch.backends.mha.get_fastpath_enabled()


def test_leaving_undoes_it_all(one_rig):
    with one_rig.use(invariant=True):
        with opreg.use(force=False):
            assert invariance.is_on
        with opreg.use(invariant=False):
            assert not invariance.is_on
        assert invariance.is_on
    assert not invariance.is_on
    assert not patch._installed


def test_it_is_refused_where_it_cannot_hold(one_rig, monkeypatch, request):
    with (
        pytest.raises(ValueError, match="cannot go with verify"),
        one_rig.use(invariant=True, verify=True),
    ):
        pass
    request.getfixturevalue("no_gate")
    with (
        pytest.raises(RuntimeError, match=r"needs opreg.s C\+\+ gate"),
        one_rig.use(invariant=True),
    ):
        pass
    monkeypatch.setattr("opreg.runtime.scopes.choose_backend", lambda *_: None)
    with pytest.raises(RuntimeError, match="needs an accelerator"):
        opreg.enable(invariant=True)


def test_the_command_line_switches_it_on_through_the_environment(one_rig, monkeypatch):
    parser = ArgumentParser()
    add_run_arguments(parser)
    asked = parser.parse_args(["--invariant", "program.py"]).invariant
    assert variables({"invariant": asked}) == {"OPREG_INVARIANT": "1"}
    monkeypatch.setenv("OPREG_INVARIANT", "1")
    with one_rig.use():
        assert invariance.is_on
