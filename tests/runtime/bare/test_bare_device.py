"""A chip with no kernels of its own: what serves a call, and what is said where nothing can."""

import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from toy_chip import TOY, assert_as_on_cpu, moved, on_chip

import opreg
from opreg import plugin
from opreg.runtime import registry, scopes
from opreg.runtime.bare import fallback, reference
from opreg.runtime.variants import variants_of


def paths(call):
    with opreg.record() as log:
        call()
    return [(row.op, row.path) for row in log.rows]


def test_a_card_loads_none_of_it():
    assert "tan" in registry.bare_ops()
    with opreg.use(simulate=True, backend="nvidia", include=[]):
        assert not registry.bare_ops().keys() & opreg.ops().keys()


@on_chip
def test_the_smallest_call_runs_a_kernel_without_force():
    x = moved(torch.ones(1))
    assert paths(lambda: x + x) == [("add", "triton")]
    assert paths(x.tan) == [("tan", "triton")]


@on_chip
def test_the_cpu_computes_only_to_check_a_first_use():
    x = moved(torch.randn(3, 5, dtype=torch.float64))

    def calls():
        x.cosh(), x.var(1), opreg.fused.swiglu(x, x)  # a kernel, a rule, and a plain form

    with mock.patch.object(reference, "_is_unchanged", wraps=reference._is_unchanged) as spy:
        calls()
        assert spy.called
        spy.reset_mock()
        assert {("cosh", "triton"), ("swiglu", "native"), ("mul", "triton")} <= set(paths(calls))
        assert not spy.called


@on_chip
def test_a_wrong_kernel_is_caught_at_its_first_use():
    device = scopes.active().profile.device(torch.device(TOY, 0))
    x = torch.randn(7, dtype=torch.float64)  # a variant that no other test loads
    nothing = mock.patch.object(device, "load", return_value=lambda grid, words: None)
    with nothing, mock.patch.dict(variants_of(device).loaded), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        refused = "aten::sinh cannot run on toy: .* failed its check"
        with pytest.raises(NotImplementedError, match=refused):
            moved(x).sinh()


@on_chip
def test_verify_checks_each_call_and_keeps_the_kernels_result():
    from opreg.runtime.checks.findings import tally

    with opreg.use(verify="strict"):
        assert_as_on_cpu(lambda x: x.softmax(1).mul_(2), torch.randn(3, 5))
    assert (tally.checked["softmax"], tally.checked["mul"], tally.differed.total()) == (1, 1, 0)


@on_chip
def test_an_excluded_op_is_decomposed_if_it_can_be():
    x = moved(torch.randn(4))
    with opreg.use(exclude=["silu", "exp"]):
        assert_as_on_cpu(torch.nn.functional.silu, x.cpu())
        with pytest.raises(NotImplementedError, match=r"aten::exp .* exp is not enabled"):
            x.exp()


@on_chip
def test_what_cannot_run_is_named_with_its_cause():
    x = moved(torch.eye(3))
    with pytest.raises(NotImplementedError, match=r"aten::_linalg_svd .* toy: opreg has no kernel"):
        torch.linalg.svd(x)
    with pytest.raises(NotImplementedError, match=r"aten::exp .* declines .* torch.complex64"):
        x.cfloat().exp()
    with pytest.raises(
        NotImplementedError, match=r"aten::special_erfcx, which aten::special_log_ndtr needs"
    ):
        torch.special.log_ndtr(x)


@on_chip
def test_bad_input_gets_an_error_about_the_input():
    x, index = moved(torch.ones(3, 4)), moved(torch.tensor([5]))
    for message, call in [
        ("broadcast|must match", lambda: x + x.t()),
        ("same device", lambda: x + torch.ones(3, 4)),
        ("broadcast shape", lambda: x[:1].add_(x)),
        ("can't be cast", lambda: index.mul_(0.5)),
        ("out of range", lambda: x.sum(2)),
        ("out of (range|bounds)", lambda: x.index_select(0, index)),
        ("shape of the mask", lambda: x[x[0] > 0]),
        ("zero.size", lambda: x[:0].amax(0)),
    ]:
        with pytest.raises((RuntimeError, IndexError), match=message) as caught:
            call()
        assert not isinstance(caught.value, NotImplementedError)


@on_chip
def test_calls_that_the_kernels_decline():
    x, index = torch.randn(4, 6), torch.tensor([2, 0])
    whole = torch.tensor([-3, -1, 0, 1, 2, 5])
    for function, *args in [
        (lambda x: x * torch.tensor(2.0), x),
        (lambda x: x[index], x),
        (lambda x: x[x > 0], x),
        (lambda x: x.index_put_((x > 0,), torch.tensor(9.0)), x),
        (lambda x: x[:, :3].mul_(x[:, 3:]), x),
        (lambda x: torch.add(x, x, out=x.new_empty(0)), x),
        (lambda x: torch.sum(x, 1, out=x.new_empty(4, dtype=torch.float64)), x),
        (lambda x: (x[:0].sum(0), x[:0].mean(0), x[:0].softmax(1), x[:0].prod()), x),
        (lambda x, i: x.index_add(0, i[:0], x[:0]), x, index),
        (lambda x: x.sum((0, 2, 4, 6)), torch.randn([2] * 8)),
        (lambda x: x.bfloat16().div(0.3, rounding_mode="floor"), x.round()),
        (lambda n: (n.floor(), n**5, n ** n.flip(0), 2**n, n << 3, n >> n.abs()), whole),
        (lambda x: (x.roll((1, 2, 3), (0, 1, 1)), x.cfloat().conj().resolve_conj()), x),
        (lambda x: x.topk(300), torch.randn(400)),
    ]:
        assert_as_on_cpu(function, *args)


@on_chip
def test_a_decomposed_result_has_memory_of_its_own():
    x = moved(torch.zeros(3, 1))
    for result in (x.flip(()), x.roll(0), x.prod(1), x.clone().fill_(2).flip(1)):
        result.add_(1)
    assert x.cpu().tolist() == [[0]] * 3


@on_chip
def test_resize_keeps_the_elements():
    x = moved(torch.arange(6.0))
    address = x.data_ptr()
    assert x.resize_(2, 2).cpu().tolist() == [[0, 1], [2, 3]]
    assert x.data_ptr() == address
    assert x[1:].resize_(3, 3).cpu().flatten()[:4].tolist() == [2, 3, 4, 5]
    grown = x.resize_(2, 3, 4, 5, memory_format=torch.channels_last)
    assert grown.is_contiguous(memory_format=torch.channels_last)


@on_chip
def test_older_views_share_a_tensor_that_has_grown():
    x = moved(torch.arange(4.0))
    view = x[1:3]
    x.resize_(4096).fill_(7)
    assert view.cpu().tolist() == [7, 7]


@on_chip
def test_moving_a_model_keeps_its_weights_tied():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    for device in (TOY, "cpu"):
        assert model.to(device)[0].weight is model[1].weight
        assert model[0].weight.device.type == device


@on_chip
def test_a_checkpoint_draws_the_same_dropout_again():
    x = moved(torch.ones(64)).requires_grad_()
    dropped = checkpoint(torch.nn.functional.dropout, x, use_reentrant=False)
    dropped.sum().backward()
    assert set(dropped.tolist()) == {0, 2}
    assert torch.equal(x.grad, dropped)


@on_chip
def test_a_vendors_kernel_is_used_unless_it_is_set_aside():
    backend, x = scopes.active().profile.backend, moved(torch.ones(2))
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl("digamma", lambda x: x + 1, "PrivateUse1")
        library.impl("_foreach_neg", lambda tensors: tensors, "PrivateUse1")  # over a composite
    fallback.install(replace(backend))
    assert (x.digamma().tolist(), torch._foreach_neg([x])[0].tolist()) == ([2, 2], [1, 1])
    fallback.install(replace(backend, set_aside={"digamma", "_foreach_neg"}))
    assert torch._foreach_neg([x])[0].tolist() == [-1, -1]
    with pytest.raises(NotImplementedError, match="digamma"):
        x.digamma()


@on_chip
def test_a_plug_in_need_not_declare_a_chip_that_has_no_kernel_at_all():
    fields = vars(scopes.active().profile.backend) | {"bare": False}
    with mock.patch.object(registry.torch_private, "has_own_kernel") as has_kernel:
        for has_kernel.return_value in (False, True):
            assert registry.is_bare(plugin.Backend(**fields)) is not has_kernel.return_value
