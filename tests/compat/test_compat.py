"""`from opreg.compat import flag_gems`."""

import inspect
import warnings

import pytest
import torch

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


def test_ops_that_opreg_lacks_do_not_break_a_list():
    lacking = ["mm", "tan", "logit", "flash_attention_forward", "scaled_softmax_backward"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        flag_gems.enable(unused=[*lacking, "add"])
    assert patched() == everything() - {"add"}
    with pytest.warns(UserWarning, match="leaves these to PyTorch: mm, tan"):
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
    with pytest.raises(AttributeError, match=r"no 'mm'.*call PyTorch's function"):
        _ = flag_gems.mm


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
