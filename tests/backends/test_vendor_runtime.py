"""Detection, patching, fallback and first-use checks on devices that are not here."""

import textwrap
from pathlib import Path

import pytest
import torch
from ranks import script
from rig import CARD

from opreg.runtime.detect import known_backends

pytestmark = pytest.mark.skipif(CARD is not None, reason="a real accelerator would be detected")

PRELUDE = """
import warnings, torch, opreg, stand_in
stand_in.install({device!r})
x, index = torch.randn(6, 16), torch.randint(16, (6, 16))
dx, dindex = x.to({device!r}), index.to({device!r})
warnings.simplefilter("always")
FIRST_OPS = ["cat", "gather", "moe_sum"]
"""


def on_stand_in(device, source):
    if torch.__version__ < "2.13":
        pytest.skip("the stand-in needs torch 2.13")
    return script(PRELUDE.format(device=device) + textwrap.dedent(source))


@pytest.mark.parametrize(
    ("device", "vendor", "cores"), [("npu", "ascend", 40), ("mlu", "cambricon", 12)]
)
def test_detects_patches_falls_back_and_restores(device, vendor, cores):
    result = on_stand_in(
        device,
        f"""
        dump = lambda: [torch._C._dispatch_dump(f"aten::{{n}}") for n in ("cat", "gather.out")]
        before = dump()
        opreg.enable()
        opreg.enable(force=True, include=FIRST_OPS)
        out = torch.zeros(6, 32).to(dx.device)
        with opreg.record() as log:
            for _ in range(3):
                assert torch.equal(torch.vstack([dx, dx]).cpu(), x.repeat(2, 1))
                torch.gather(dx, 1, dindex, out=out[:, 16:])
            total = opreg.moe_sum(torch.ones(99, 2, 256).to(dx.device))
        assert torch.equal(out.cpu(), torch.hstack([x * 0, torch.gather(x, 1, index)]))
        assert total.cpu().eq(2).all()
        assert [(row.backend, row.path) for row in log.rows] == [({vendor!r}, "triton")] * 3
        assert stand_in.native_calls == {{"cat": 1, "gather": 1, "sum": 1}}, "one check each"
        assert stand_in.launches[-1].programs == {cores}

        with opreg.record() as log:
            assert torch.cat([x.double().to(dx.device)]).dtype == torch.float64
            try:
                torch.gather(dx, 2, dindex)
            except IndexError:
                print("native error")
        assert [row.path for row in log.rows] == ["native"] * 2
        opreg.disable()
        assert dump() == before
        with opreg.record() as log:
            torch.cat([dx, dx])
        assert log.rows == []
        """,
    )
    assert "native error" in result.stdout
    assert result.stderr.count("Run `opreg tune`") == 1


def test_the_gate_stands_on_a_vendors_device():
    on_stand_in(
        "npu",
        """
        with opreg.use(force=True), opreg.record() as log:
            total = dx.clone().mul_(2.5).cpu()
        assert torch.equal(total, x * 2.5)
        found = [(row.op, row.reason) for row in log.rows]
        assert found[:2] == [("copy_", "supported"), ("mul", "supported")], log
        assert found[2:] == [("copy_", "the tensors are on different devices")], log
        """,
    )


def test_a_private_layout_goes_to_the_vendors_kernel():
    on_stand_in(
        "npu",
        """
        with opreg.use(force=True, include=FIRST_OPS), opreg.record() as log:
            torch.cat([dx, dx])
            stand_in.private_layouts.add(dx.data_ptr())
            assert torch.equal(torch.cat([dx, dx]).cpu(), x.repeat(2, 1))
        assert [row.path for row in log.rows] == ["triton", "native"]
        assert "FRACTAL_NZ" in log.rows[1].reason
        """,
    )


def test_a_kernel_that_differs_at_first_use_is_disabled_before_it_does_harm():
    result = on_stand_in(
        "mlu",
        """
        from opreg.core.jit_device import JitDevice
        load = JitDevice.load
        JitDevice.load = lambda device, launch: load(
            device, launch._replace(constants=launch.constants | {"TOP2": True})
        )
        with opreg.use(force=True, include=FIRST_OPS), opreg.record() as log:
            for tokens, topk in [(5, 3), (6, 3), (5, 2)]:
                out = torch.zeros(tokens, 8).to(dx.device)
                opreg.moe_sum(torch.ones(tokens, topk, 8).to(dx.device), out)
                assert out.cpu().eq(topk).all()
        assert [row.path for row in log.rows] == ["native", "native", "triton"]
        assert "disabled" in log.rows[0].reason
        """,
    )
    assert result.stderr.count("will not be used") == 1


def test_zeros_prove_nothing_and_a_failed_launch_retires_a_kernel():
    on_stand_in(
        "mlu",
        """
        from opreg.core.jit_device import JitDevice
        load = JitDevice.load

        def broken(device, launch):
            if launch.kernel.__name__ == "cat_runs":
                return lambda *_: 1 / 0
            return load(device, launch._replace(constants=launch.constants | {"TOP2": True}))

        JitDevice.load = broken
        with opreg.use(force=True, include=FIRST_OPS), opreg.record() as log:
            for value in (0.0, 1.0):
                total = opreg.moe_sum(torch.full((5, 3, 8), value).to(dx.device))
                assert total.cpu().eq(3 * value).all()
            assert torch.equal(torch.cat([dx, dx]).cpu(), x.repeat(2, 1))
        assert [row.path for row in log.rows] == ["triton", "native", "native"]
        """,
    )


def test_without_assertions_an_index_out_of_range_raises_in_its_own_call():
    on_stand_in(
        "npu",
        """
        import pytest
        from opreg.core.faults import can_fault
        stand_in.take_as_proven()
        aten, to = torch.ops.aten, lambda t: t.to("npu")
        rows, each = torch.tensor([0, 5, 2]), torch.tensor([[0, 5] * 8] * 3)
        source, logits = torch.randn(3, 16), torch.randn(3, 6)
        calls = [
            (lambda x, i, _: torch.gather(x, 0, i.as_strided((3, 16), (1, 0))), rows, x),
            (lambda x, i, _: torch.gather(x, 0, i), each, x),
            (lambda x, i, _: torch.gather(x, 1, i), each, logits),
            (lambda x, i, _: x.index_select(0, i), rows, x),
            (lambda x, i, _: aten.index(x, [i]), rows, x),
            (lambda x, i, s: x.index_copy(0, i, s), rows, x),
            (lambda x, i, s: x.index_add(0, i, s), rows, x),
            (lambda x, i, s: x.scatter_add(0, i, s), each, x),
            (lambda x, i, s: aten._index_put_impl_(x, [i], s, True), rows, x),
            (lambda x, i, _: opreg.fused.cross_entropy(x, i), rows, logits),
        ]
        for call, good, table in calls:
            expected = call(table.clone(), good, source)
            with opreg.use(force=True, exclude=["pointwise"]):
                for bad in (6, -7, 2**32 + 1):
                    wrong = good.clone()
                    wrong.view(-1)[-1] = bad
                    with pytest.raises(IndexError, match="out of bounds, in opreg_"):
                        call(to(table), to(wrong), to(source))
                    # The fault is not held against a later call.
                    found = call(to(table), to(good), to(source))
                    torch.testing.assert_close(found.cpu(), expected)
        checking = {each.kernel.__name__ for each in stand_in.launches if can_fault(each)}
        assert checking == {
            *("gather_rows", "gather_elements", "gather_lines"),
            *("move_tiles", "sum_chunks", "cross_entropy_kernel"),
        }, checking
        """,
    )


def test_a_graph_gets_the_vendors_kernel_where_a_flag_could_not_be_read():
    on_stand_in(
        "npu",
        """
        with opreg.use(force=True, include=FIRST_OPS), opreg.record() as log:
            for capturing in (False, True, False):
                torch.npu.is_current_stream_capturing = lambda: capturing
                assert torch.equal(torch.gather(dx, 1, dindex).cpu(), torch.gather(x, 1, index))
        assert {row.path: row.count for row in log.rows} == {"triton": 2, "native": 1}, log
        """,
    )


@pytest.mark.parametrize(("device", "is_contiguous"), [("npu", True), ("mlu", False)])
def test_new_results_are_laid_out_as_the_vendors_are(device, is_contiguous):
    on_stand_in(
        device,
        f"""
        stand_in.take_as_proven()
        image = torch.randn(2, 16, 3, 5).to(memory_format=torch.channels_last)
        rows = torch.tensor([1, 0, 1])
        for call in [
            lambda x, _: x * x,
            lambda x, _: x > 0,
            lambda x, _: torch.exp(x, out=torch.empty(0, device=x.device)),
            lambda x, _: torch.cat([x, x], 1),
            lambda x, i: torch.ops.aten.index(x, [i]),
        ]:
            expected, there = call(image, rows), (image.to(dx.device), rows.to(dx.device))
            assert not expected.is_contiguous()
            with opreg.use(force=True), opreg.record() as log:
                found = call(*there)
            assert [row.path for row in log.rows] == ["triton"]
            laid_out = expected.contiguous() if {is_contiguous} else expected
            assert found.stride() == laid_out.stride()
            torch.testing.assert_close(found.cpu(), expected)

        layouts = there[0], dx
        with opreg.use(force=True, include=["gelu"]), opreg.record() as log:
            for each in layouts:
                torch.nn.functional.gelu(each)
        first = "native" if {is_contiguous} else "triton"
        assert [row.path for row in log.rows] == [first, "triton"]
        """,
    )


def test_the_math_library_is_found_where_later_releases_for_ascend_have_it(tmp_path):
    (tmp_path / "cann").mkdir()
    (tmp_path / "cann" / "libdevice.py").write_text("")
    script(
        f"""
        import importlib, triton.language.extra, opreg.blocks.libdevice
        triton.language.extra.__path__.append({str(tmp_path)!r})
        found = importlib.reload(opreg.blocks.libdevice).libdevice
        assert found.__name__ == "triton.language.extra.cann.libdevice"
        """
    )


def test_an_installed_package_is_not_a_device(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open')")
    (tmp_path / "torch_mlu.py").write_text(
        "import torch, types\ntorch.mlu = types.SimpleNamespace(is_available=lambda: False)"
    )
    printed = script("from opreg.tools.cli import main; main(['info'])", path=[tmp_path]).stdout
    assert "Vendor: none found" in printed
    assert "torch_npu is installed, but fails with ImportError: libhccl.so" in printed
    assert "torch_mlu is loaded, but finds no device" in printed


@pytest.mark.parametrize(
    ("cuda", "hip", "vendor"), [("13.0", None, "nvidia"), (None, "7.1", "amd")]
)
def test_amd_is_not_mistaken_for_nvidia(monkeypatch, cuda, hip, vendor):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert [name for name, each in known_backends().items() if each.probe().available] == [vendor]


@pytest.mark.parametrize("examples", ["examples", "tests/released/examples"])
def test_a_vendor_in_another_package(tmp_path, examples):
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info" / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info" / "entry_points.txt").write_text(
        "[opreg.backends]\nacme = opreg_acme:BACKEND\nbroken = no_such_module:BACKEND\n"
    )
    result = script(
        """
        import torch, opreg
        from opreg.tools.cli import main
        main(["info"])
        names = ["cat", "moe_sum"]
        with opreg.use(backend="acme", simulate=True, include=names), opreg.record() as log:
            pairs = torch.randn(3, 2, 200)
            assert opreg.moe_sum(pairs).equal(pairs.sum(1))
            assert opreg.moe_sum(torch.ones(3, 9, 8)).eq(9).all()
            torch.cat([torch.ones(8)] * 2)
            assert [opreg.ops()[op].backend for op in names] == ["portable", "acme"]
        assert [row.path for row in log.rows] == ["triton", "native", "triton"]
        assert log.rows[0].config["BLOCK"] == 64
        """,
        path=[tmp_path, Path(__file__).parents[2] / examples / "plugin"],
    )
    assert "torch_acme is not installed" in result.stdout
    assert "the plug-in failed to load: ModuleNotFoundError" in result.stdout


def test_a_device_that_fails_to_open_is_one_warning_and_its_calls_go_native():
    result = on_stand_in(
        "mlu",
        """
        from opreg.core import compiler

        def no_driver(index):
            raise RuntimeError("0 active drivers")

        compiler.driver_properties = no_driver
        for force in (False, True):
            with opreg.use(force=force, include=FIRST_OPS), opreg.record() as log:
                assert torch.equal(torch.cat([dx] * 9).cpu(), x.repeat(9, 1))
                assert torch.equal(torch.gather(dx, 1, dindex).cpu(), x.gather(1, index))
                assert opreg.moe_sum(torch.ones(3, 2, 8).to(dx.device)).cpu().eq(2).all()
            assert ["cannot open mlu:0" in row.reason for row in log.rows] == [True] * 3, log
        """,
    )
    assert result.stderr.count("RuntimeError: 0 active drivers") == 1
