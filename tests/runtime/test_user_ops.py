"""`opreg.plugin.op`."""

import runpy
from pathlib import Path

import pytest
import torch
from toy_ops import ADD, add, register, spy
from triton.backends.compiler import GPUTarget

import opreg
from opreg import plugin
from opreg.core.compiler import compile_launch
from opreg.core.describe import specs_of
from opreg.runtime import registry, scopes
from opreg.runtime.planned import plan_call

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_kernel.py"
RELEASED_EXAMPLE = Path(__file__).parents[1] / "released" / "examples" / "own_kernel.py"


def rows_of(call):
    with opreg.record() as log:
        call()
    return [(row.op, row.path) for row in log.rows]


@pytest.mark.parametrize("example", [EXAMPLE, RELEASED_EXAMPLE], ids=["today's", "released"])
def test_the_example_runs_its_kernel(capsys, example):
    runpy.run_path(str(example), run_name="__main__")
    assert "| triton |" in capsys.readouterr().out


def test_the_example_compiles_for_a_gpu():
    op = runpy.run_path(str(EXAMPLE))["softshrink"]
    with opreg.use(backend="nvidia", simulate=True, include=["softshrink"]):
        target = scopes.active().profile.target(op, torch.device("cpu"))
    specs = specs_of([torch.ones(9, dtype=torch.bfloat16)], [])
    (launch,) = plan_call(op, target, specs, {}).plan.launches
    assert "st.global" in compile_launch(launch, GPUTarget("cuda", 90, 32)).asm["ptx"]


def test_an_op_joins_live_scopes_and_takes_over_the_overload(one_rig):
    x = one_rig.random(8)
    before = torch._C._dispatch_dump("aten::add.Tensor")
    opreg.enable(simulate=one_rig.simulate, force=True)
    with opreg.use(include=["gather"]):
        plugin.op("mine", overloads=["aten::add.Tensor", "aten::cat.default"])(spy)
        assert rows_of(lambda: x + x) == []
    assert rows_of(lambda: (x + x, torch.cat([x]))) == [("mine", "native")] * 2
    assert (opreg.ops()["mine"].backend, opreg.ops()["mine"].patched) == ("user", True)
    plugin.op("mine", overloads="add.Tensor")(add)
    assert rows_of(lambda: (x + x, torch.cat([x]))) == [("mine", "triton"), ("cat", "triton")]
    opreg.disable()
    assert torch._C._dispatch_dump("aten::add.Tensor") == before


def test_an_op_for_one_vendor_wins_there_and_is_absent_elsewhere():
    x = torch.ones(8)
    plugin.op("mine", overloads=ADD, backend="Ascend")(add)
    with opreg.use(simulate=True, backend="amd"):
        assert "mine" not in opreg.ops()
    plugin.op("mine", overloads=ADD)(spy)
    for backend, path in [("ascend", "triton"), ("amd", "native")]:
        with opreg.use(simulate=True, backend=backend, include=["mine"]):
            assert rows_of(lambda: x + x) == [("mine", path)]


def test_replacing_a_shipped_op_leaves_its_configs_and_direct_calls_working(config_file):
    @plugin.op("gather")
    def gather(target, input, dim, index, *, sparse_grad=False):
        return add(target, input, 0)

    x, index = torch.ones(8), torch.zeros(8, dtype=torch.int64)
    configs = config_file({"gather": {"expanded": {"native_below": 1}}})
    with opreg.use(simulate=True, backend="nvidia", include=["cat", "gather"], configs=configs):
        rows = rows_of(lambda: torch.cat([x]).gather(0, index))
        assert opreg.gather(x, 0, index - 1, negative_indices=True).tolist() == [1] * 8
    assert rows == [("cat", "triton"), ("gather", "triton")]


def test_the_overload_that_a_refusal_names_is_reached(one_rig):
    plugin.op("mine", overloads="arange.start_out")(spy)
    with one_rig.use(include=["mine"]):
        assert rows_of(lambda: torch.arange(4, device=one_rig.device)) == [("mine", "native")]


def test_yaml_is_optional_and_goes_over_the_declaration(one_rig, config_file):
    register(add, ADD, settings={"BLOCK": (256, 64)}, native_below=1024)
    small, large = one_rig.random(8), one_rig.random(256)
    configs = config_file({"add": {"any": {"config": {"BLOCK": 64}, "native_below": 0}}})
    for options, blocks in [({}, [None, 256]), ({"configs": configs}, [64, 64])]:
        with one_rig.use(force=False, include=["add"], **options), opreg.record() as log:
            small + small, large + large
        assert [row.config and row.config["BLOCK"] for row in log.rows] == blocks


@pytest.mark.parametrize(
    ("name", "keywords", "error", "message"),
    [
        ("vstack", {}, ValueError, "composite op.*lose gradients"),
        ("linear", {}, ValueError, "composite op.*such as mm"),
        ("linear", {"backend": "cambricon"}, ValueError, "composite op"),
        ("mine", {"overloads": ["neg", "matmul"]}, ValueError, "matmul is a composite op"),
        ("softmax.int", {}, ValueError, "composite op.*such as _softmax"),
        ("arange", {}, ValueError, "takes no tensor.*patch .*arange.start_out"),
        ("empty.memory_format", {}, ValueError, "takes no tensor"),
        ("_coalesce", {}, ValueError, "no \\w+ kernel for aten::_coalesce"),
        ("mine", {"overloads": []}, ValueError, "names no overload"),
        ("no_such_op", {}, ValueError, "PyTorch has no op aten::no_such_op"),
        ("add", {}, ValueError, "no overload 'add'; it has add.Tensor"),
        ("t", {}, ValueError, "returns a view"),
        ("equal", {}, ValueError, "returns something other than tensors"),
        ("topk.values", {}, ValueError, "writes to other arguments"),
        ("neg", {"backend": "nvida"}, ValueError, "did you mean 'nvidia'"),
        ("neg", {"clases": ["a"]}, TypeError, "clases"),
        ("add_.Tensor", {}, TypeError, r"must take \(target, self, other, \*, alpha, inplace\)"),
    ],
)
def test_a_mistake_is_named_and_registers_nothing(name, keywords, error, message):
    with pytest.raises(error, match=message):
        plugin.op(name, **keywords)(lambda target, input: None)
    assert registry.registered_ops == {}
