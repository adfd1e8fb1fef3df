"""`enable`, `disable`, `use`, `record` and `ops`."""

import asyncio
import warnings

import pytest
import torch
from rig import CARD, assert_identical, python

import opreg
from opreg.runtime import patch

OVERLOADS = ["gather", "gather.out", "cat", "cat.out", "vstack"]


def dispatch_tables():
    return [torch._C._dispatch_dump(f"aten::{name}") for name in OVERLOADS]


def routed(device="cpu"):
    """The ops that run a kernel right now."""
    x = torch.ones(2, 2, 2, device=device)
    with opreg.record() as log:
        torch.gather(x, 0, x.long())
        torch.vstack([x, x])
        opreg.moe_sum(x)
    return {row.op for row in log.rows if row.path == "triton"} & ALL


ALL = {"gather", "cat", "moe_sum"}


def test_import_patches_nothing_writes_nothing_and_starts_no_device(tmp_path):
    source = """
        import sys, torch
        dump = lambda: [torch._C._dispatch_dump(name) for name in ("aten::cat", "aten::gather")]
        before = dump()
        import opreg
        assert dump() == before
        assert not torch.cuda.is_initialized()
        assert not {"triton", "torch._dynamo"} & set(sys.modules)
        opreg.enable()
        assert not torch.cuda.is_initialized()
    """
    result = python(source, cwd=tmp_path, environment={"HOME": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    assert list(tmp_path.iterdir()) == []


def test_disable_leaves_pytorch_exactly_as_it_was(one_rig):
    before = dispatch_tables()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            opreg.enable(simulate=one_rig.simulate, force=True)
    assert dispatch_tables() != before
    assert dispatch_tables()[-1] == before[-1], "vstack is a composite, and must stay one"
    assert routed(one_rig.device) == ALL
    for _ in range(2):
        opreg.disable()
    assert dispatch_tables() == before


def test_enable_again_replaces_its_options():
    opreg.enable(simulate=True, include=["gather"])
    assert routed() == {"gather"}
    opreg.enable(simulate=True, exclude=["gather"])
    assert routed() == {"cat", "moe_sum"}


@pytest.mark.parametrize("names", [["vstack"], "cat", {"VStack", "cat"}, iter(["cat"])])
def test_vstack_is_a_name_for_cat(names):
    with opreg.use(simulate=True, include=names):
        assert routed() == {"cat"}


def test_nested_scopes_inherit_what_they_do_not_name():
    with opreg.use(simulate=True, exclude=["moe_sum"]):
        with opreg.use(include=["cat", "moe_sum"]):
            assert routed() == {"cat"}
            with opreg.use(exclude=[]):
                assert routed() == {"cat", "moe_sum"}
            with opreg.use(include=[]):
                assert routed() == set()
        assert routed() == {"gather", "cat"}
    assert routed() == set()


def test_scopes_may_end_out_of_order():
    before = dispatch_tables()
    opreg.enable(simulate=True, include=["gather"])
    with opreg.use(include=["cat"]):
        opreg.disable()
        assert routed() == {"cat"}
        opreg.enable(simulate=True, include=["moe_sum"])
        assert routed() == {"moe_sum"}
    assert routed() == {"moe_sum"}
    opreg.disable()
    assert dispatch_tables() == before


def test_decorates_functions_generators_and_coroutines():
    scope = opreg.use(simulate=True)

    @scope
    def recursive(depth):
        """Its docstring."""
        if depth == 0:
            raise KeyError(routed())
        recursive(depth - 1)

    @scope
    def generator():
        yield routed()

    @scope
    async def coroutine():
        return routed()

    @scope
    async def stream():
        yield routed()

    async def drain():
        return [item async for item in stream()]

    assert asyncio.run(drain()) == [ALL]
    with pytest.raises(KeyError) as raised:
        recursive(2)
    assert [*raised.value.args, *generator(), asyncio.run(coroutine())] == [ALL] * 3
    assert recursive.__doc__ == "Its docstring."
    assert routed() == set()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"include": ["cat", "gahter"]}, ValueError, "include: unknown op 'gahter'.*mean 'gather'"),
        ({"exclude": "moesum"}, ValueError, "exclude: unknown op 'moesum'.*mean 'moe_sum'"),
        ({"backend": "nvida"}, ValueError, "unknown back end 'nvida'.*mean 'nvidia'"),
        ({"exlude": ["cat"]}, TypeError, "unknown option 'exlude'.*mean 'exclude'"),
        ({"configs": "no/such.yaml"}, opreg.ConfigError, "such.yaml: No such file"),
    ],
)
@pytest.mark.parametrize("simulate", [True, False])
def test_a_mistake_is_named_and_changes_nothing(options, error, message, simulate):
    opreg.enable(simulate=True, include=["gather"])
    with pytest.raises(error, match=message):
        opreg.enable(simulate=simulate, **options)
    assert routed() == {"gather"}


def test_a_failure_while_patching_is_rolled_back(monkeypatch):
    before, install = dispatch_tables(), patch._install

    def fail_on_gather(slot, planner):
        if slot.overload == "gather":
            raise RuntimeError("refused")
        install(slot, planner)

    monkeypatch.setattr(patch, "_install", fail_on_gather)
    with pytest.raises(RuntimeError, match="refused"):
        opreg.enable(simulate=True)
    assert dispatch_tables() == before


@pytest.mark.skipif(CARD is not None, reason="there is an accelerator")
def test_without_an_accelerator_nothing_is_patched_and_that_is_said_once():
    result = python("""
        import warnings, torch, opreg
        warnings.simplefilter("always")
        before = torch._C._dispatch_dump("aten::cat")
        opreg.enable()
        with opreg.use(force=True):
            assert torch._C._dispatch_dump("aten::cat") == before
    """)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("found no accelerator") == 1
    with pytest.raises(RuntimeError, match=r"'nvidia' has no device here.*simulate=True"):
        opreg.enable(backend="nvidia")


def test_without_triton_direct_calls_work_and_the_error_names_the_extra():
    result = python("""
        import sys
        sys.modules["triton"] = None
        import torch, opreg
        assert opreg.moe_sum(torch.ones(1, 3, 1)).item() == 3
        import opreg.distributed
        x = torch.ones(1, 4, requires_grad=True)
        opreg.fused.swiglu(opreg.fused.rms_norm(x, x[0])).sum().backward()
        opreg.accelerate(torch.nn.LayerNorm(4))
        opreg.enable(simulate=True)
    """)
    assert "opreg[triton]" in result.stderr.splitlines()[-1]


def test_direct_calls_use_plain_pytorch_where_there_is_no_kernel():
    x = torch.randn(2, 3, requires_grad=True)
    with opreg.record() as log:
        assert_identical(opreg.vstack((x, x[0])), torch.vstack((x, x[0])))
        last = opreg.gather(x, 1, torch.tensor([[-1], [-1]]), negative_indices=True)
    assert torch.equal(last, x[:, -1:])
    assert torch.autograd.grad(last.sum(), x)[0].tolist() == [[0, 0, 1]] * 2
    assert {(row.path, row.reason) for row in log.rows} == {("native", "no kernel for cpu tensors")}
    assert opreg.moe_sum(torch.empty(2, 3, 4, device="meta")).shape == (2, 4)


def test_record_counts_distinct_calls_and_says_why():
    x = torch.ones(2, 3)
    with opreg.use(simulate=True, include=["cat"]), opreg.record() as log:
        for _ in range(3):
            torch.vstack([x, x])
        with opreg.record() as inner:
            torch.cat([x, x.cfloat()])
    torch.cat([x, x])
    ours, native = log.rows
    assert (ours.op, ours.shapes, ours.count, ours.path) == ("cat", ((2, 3), (2, 3)), 3, "triton")
    assert ours.backend == (CARD.backend if CARD else "portable")
    assert ours.config["BLOCK"] > 0
    assert (native.path, native.config, native.count) == ("native", None, 1)
    assert "complex" in native.reason
    assert inner.rows == [native]
    assert native.reason in str(log)
    assert len(str(log).splitlines()) == 4


def test_ops_tells_what_is_registered_and_patched():
    assert set(opreg.ops()) >= ALL
    assert not any(op.patched for op in opreg.ops().values())
    with opreg.use(simulate=True, exclude=["gather"]):
        ops = opreg.ops()
    assert [name for name in sorted(ALL) if ops[name].patched] == ["cat"]
    assert ops["cat"].overloads == ("aten::cat", "aten::cat.out")
    assert ops["cat"].backend == "portable"
