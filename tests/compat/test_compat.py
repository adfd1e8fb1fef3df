"""`from opreg.compat import flag_gems`."""

import inspect
import warnings
from functools import partial

import pytest
import torch
from torch.nn import functional

import opreg
from opreg.compat import flag_gems


@pytest.fixture(autouse=True)
def ones(one_rig):
    """The stand-in inherits the back end, and whether to simulate, from the scope around it."""
    x = torch.ones(8, device=one_rig.device)
    with one_rig.use(include=[]):
        yield x
        opreg.disable()
        flag_gems._lasting_log.close()


def patched():
    return set(flag_gems.all_registered_ops())


def everything():
    with flag_gems.use_gems():
        return patched()


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (flag_gems.enable, "lib unused registrar record once path"),
        (flag_gems.only_enable, "lib include registrar record once path"),
        (flag_gems.use_gems, "exclude include record once path"),
    ],
)
def test_signatures_are_those_of_flaggems(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters.split()


MEANINGS = {
    "add_": "add",
    "true_divide_out": "div",
    "div_mode_": "div",
    "to_copy": "copy_",
    "fill_scalar_": "fill_",
    "sum_dim_out": "sum",
    "softmax": "softmax",
    "log_softmax_backward_out": "log_softmax_backward",
    "where_self_out": "where",
    "pow_tensor_scalar_": "pow",
    "not_equal_scalar_": "ne",
    "_index_put_impl_": "index_put",
    "native_layer_norm": "layer_norm",
    "embedding": "index_select",
    "hstack": "cat",
    "aten::mul.Tensor": "mul",
}


def test_flaggems_names_select_our_ops():
    for name, op in MEANINGS.items():
        for include in ([name], name):
            flag_gems.only_enable(include=include)
            assert patched() == {op}, name
    assert "mul_.Tensor" in flag_gems.all_registered_keys()
    flag_gems.enable(unused=["log_softmax"])
    assert patched() == everything() - {"log_softmax"}
    flag_gems.enable(unused=set(MEANINGS))
    assert patched() == everything() - set(MEANINGS.values())


def test_a_name_selects_every_op_beneath_it():
    flag_gems.enable(unused=["scaled_dot_product_attention"])
    assert {op for op in everything() if "attention" in op} == everything() - patched() != set()


def test_ops_that_opreg_lacks_do_not_break_a_list():
    lacking = ["svd", "tan", "logit", "flash_attention_forward", "scaled_softmax_backward"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        flag_gems.enable(unused=[*lacking, "add"])
    assert patched() == everything() - {"add"}
    with pytest.warns(UserWarning, match="leaves these to PyTorch: svd, tan"):
        flag_gems.only_enable(include=[*lacking, "add"])
    assert patched() == {"add"}
    with pytest.warns(UserWarning, match="'sofmax'; did you mean 'softmax'"):
        flag_gems.enable(unused=["sofmax"])


def test_defaults_and_empty_lists():
    for default in (None, "default"):
        flag_gems.only_enable(include=default)
        assert patched() == everything() >= {"add", "softmax", "cat"}
    with pytest.warns(UserWarning, match="patches nothing"):
        flag_gems.only_enable(include=[])
    assert not patched()


def test_a_block_prefers_include_and_is_undone():
    with flag_gems.use_gems(exclude=["add"], include=("add", "mul")):
        assert patched() == {"add", "mul"}
    with pytest.raises(KeyError), flag_gems.use_gems(["add"], include=[]):
        raise KeyError
    assert not patched()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_lists(tmp_path, encoding):
    path = tmp_path / "ops.yaml"
    path.write_bytes("owner: me\r\nInclude:\r\n- ADD\r\n-\r\nexclude: [mul_]\r\n".encode(encoding))
    flag_gems.only_enable(include=str(path))
    assert patched() == {"add"}
    flag_gems.enable(unused=path)
    assert patched() == everything() - {"mul"}
    path.write_text("- neg")
    with flag_gems.use_gems(include=str(path)):
        assert patched() == {"neg"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("exlude: [add]", "did you mean 'exclude'"),
        ("exclude: add, mul", "at exclude: expected an op's name, found 'add, mul'"),
        ("exclude: [add]\nexclude: [mul]", "appears twice"),
    ],
)
def test_a_blacklist_that_cannot_be_read_patches_nothing(tmp_path, text, message):
    if text:
        (tmp_path / "ops.yaml").write_text(text)
    with pytest.raises(opreg.ConfigError, match=message):
        flag_gems.enable(unused=str(tmp_path / "ops.yaml"))
    assert not patched()


def test_mistaken_calls_say_what_to_do():
    with pytest.raises(opreg.ConfigError, match="No such file"):
        flag_gems.enable(unused="absent.yaml")
    with pytest.raises(TypeError, match="pass ops as unused="):
        flag_gems.enable(["add"])
    with pytest.raises(TypeError, match="by name"):
        flag_gems.enable(unused=[torch.add])
    with pytest.raises(AttributeError, match=r"no 'svd'.*call PyTorch's function"):
        _ = flag_gems.svd


@pytest.mark.parametrize("once", [False, True])
def test_the_log_is_written_as_calls_happen(ones, tmp_path, once):
    log = tmp_path / "ops.log"
    log.write_text("an earlier run\n")
    flag_gems.only_enable(include=["add"], record=True, once=once, path=str(log))
    ones + ones, ones + 2, ones * 2, ones.cfloat() + 1
    *kernels, native = log.read_text().splitlines()
    assert kernels == ["[DEBUG] opreg.add: triton"] * (1 if once else 2)
    assert native.startswith("[DEBUG] opreg.add: native (")


def test_a_blocks_log_ends_with_it_and_has_a_default_place(ones, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    flag_gems.only_enable(include=["neg"])
    with flag_gems.use_gems(include=["neg"], record=True):
        _ = -ones
    _ = -ones
    assert (tmp_path / ".flaggems/oplist.log").read_text() == "[DEBUG] opreg.neg: triton\n"


def test_moe_sum_fills_its_output_whatever_the_lists_say(one_rig):
    x = torch.randn(3, 4, 16, device=flag_gems.device)
    output = x.new_empty(3, 16)
    with flag_gems.use_gems(include=["neg"]), opreg.record() as log:
        flag_gems.moe_sum(input=x, output=output)
    assert [(row.op, row.path) for row in log.rows] == [("moe_sum", "triton")]
    assert flag_gems.vendor_name == one_rig.backend
    torch.testing.assert_close(output, x.sum(1))


def kernels_in(call):
    with opreg.record() as log:
        result = call()
    return result, {row.op for row in log.rows if row.path == "triton"}


def test_direct_functions_take_flaggems_arguments_and_run_a_kernel(one_rig):
    x, y = one_rig.random(4, 8), one_rig.random(4, 8)
    index = one_rig.indices(4, 4)
    for name, op, args, kwargs, expected in [
        ("add", "add", (x, y), {"alpha": 2}, x + 2 * y),
        ("true_divide_out", "div", (x, y, torch.empty_like(x)), {}, x / y),
        ("div_mode", "div", (x, y, "floor"), {}, x // y),
        ("pow_tensor_scalar_", "pow", (x.clone(), 2), {}, x * x),
        ("clamp", "clamp", (x,), {"maxi": 0.5}, x.clamp(max=0.5)),
        ("xor", "bitwise_xor", (index, index + 1), {}, index ^ (index + 1)),
        ("sum_dim", "sum", (x, 1, True), {}, x.sum(1, True)),
        ("cumsum", "cumsum", (x,), {}, x.cumsum(1)),
        ("softmax", "softmax", (x, 1, False), {}, x.softmax(1)),
        ("gelu", "gelu", (x,), {}, functional.gelu(x)),
        ("silu_", "silu", (x.clone(),), {}, functional.silu(x)),
        ("tanh_backward", "tanh_backward", (x, y), {}, x * (1 - y * y)),
        ("index_add", "index_add", (x, 0, index, y, 2), {}, x.index_add(0, index, y, alpha=2)),
        ("fill_scalar_", "fill_", (x.clone(), 3), {}, torch.full_like(x, 3)),
        ("where_self", "where", (x > 0, x, y), {}, x.where(x > 0, y)),
    ]:
        found, ran = kernels_in(partial(getattr(flag_gems, name), *args, **kwargs))
        assert ran == {op}, name
        torch.testing.assert_close(found, expected)
        assert not patched()
    assert len(flag_gems.ops.layer_norm(x, [8])) == 3  # with the mean and the deviation


def test_fused_functions_take_flaggems_arguments(one_rig):
    x, y, weight = one_rig.random(4, 8), one_rig.random(4, 8), one_rig.random(8)
    target, normalized = one_rig.indices(8, 4), functional.rms_norm(x + y, [8], weight, 1e-5)
    gate, up = x.chunk(2, 1)
    into = x.clone(), y.clone()
    for name, args, expected in [
        ("silu_and_mul", (x, y[0]), functional.silu(x) * y[0]),
        ("gelu_and_mul", (x, y), functional.gelu(x) * y),
        ("swiglu", (x,), functional.silu(gate) * up),
        ("geglu", (x,), functional.gelu(gate, approximate="tanh") * up),
        ("add_rms_norm", (x, y, [8], weight), normalized),
        ("fused_add_rms_norm", (*into, [8], weight), (normalized, x + y)),
        ("cross_entropy_loss", (x, target), functional.cross_entropy(x, target)),
    ]:
        with flag_gems.use_gems(include=["neg"]):
            found, ran = kernels_in(partial(getattr(flag_gems, name), *args))
        assert ran, name
        torch.testing.assert_close(found, expected)
    torch.testing.assert_close(into, (normalized, x + y))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_keeps_flaggems_layout(one_rig, interleaved):
    q, k, angles = one_rig.random(2, 3, 4, 8), one_rig.random(2, 3, 2, 8), one_rig.random(9, 4)
    positions = one_rig.indices(9, 2, 3) if interleaved else None
    turns = torch.polar(torch.ones_like(angles), angles)[positions if interleaved else slice(3)]

    def rotated(x):
        pairs = x.unflatten(-1, (4, 2)) if interleaved else x.unflatten(-1, (2, 4)).mT
        pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * turns.unsqueeze(-2))
        return (pairs if interleaved else pairs.mT).flatten(-2)

    call = partial(flag_gems.apply_rotary_pos_emb, q, k, angles.cos(), angles.sin(), positions)
    with flag_gems.use_gems(include=["neg"]):
        found, ran = kernels_in(partial(call, interleaved))
    assert ran == {"rotary"}
    torch.testing.assert_close(found, (rotated(q), rotated(k)))


def test_what_flaggems_test_helpers_import(ones):
    from opreg.compat.flag_gems.runtime import device, torch_device_fn
    from opreg.compat.flag_gems.testing import RESOLUTION, assert_close, assert_equal

    assert (device.name, torch_device_fn) == (
        ones.device.type,
        torch.get_device_module(ones.device),
    )
    assert device.support_bf16 and device.support_int64 and device.device_count > 0  # noqa: PT018
    assert RESOLUTION[torch.bfloat16] == 0.016
    assert_close(ones, ones.double() + 3e-4, torch.float32, reduce_dim=4)
    for wrong in (
        partial(assert_close, ones, ones + 3e-4, torch.float32),
        partial(assert_close, ones, ones, torch.float16),
        partial(assert_equal, ones, ones + 1e-6),
    ):
        with pytest.raises(AssertionError):
            wrong()
