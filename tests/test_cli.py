"""The commands, and the arithmetic behind the benchmark's verdicts."""

import pytest
import torch
from rig import CARD

from opreg.bench.case import all_workloads, sector_bytes
from opreg.bench.goals import verdict
from opreg.bench.peers import PEERS
from opreg.bench.workloads import gather
from opreg.cli import main
from opreg.runtime.step import Runner


def test_demo(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("| triton |") == printed.count("equals native") == 4


def test_info(capsys, config_file):
    assert main(["info", "--backend", "nvidia", "--configs", str(config_file({}))]) == 0
    printed = capsys.readouterr().out
    for expected in (
        "Vendor: ",
        "CUDA",
        torch.__version__,
        "aten::cat.out",
        "h100.yaml",
        "tuned.yaml",
    ):
        assert expected in printed


def test_an_error_is_one_line(capsys, config_file):
    assert main(["demo", "--configs", str(config_file({"gahter": {}}))]) == 1
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.skipif(CARD is not None, reason="there is an accelerator")
@pytest.mark.parametrize("command", ["tune", "bench"])
def test_measuring_needs_a_card(capsys, command):
    assert main([command]) == 1
    assert "no accelerator" in capsys.readouterr().err


@pytest.mark.gpu
def test_bench(capsys):
    assert main(["bench", "--peers", "opreg", "eager", "--match", "top-2 4"]) == 0
    printed = capsys.readouterr().out
    assert "top-2 4096x4096" in printed
    assert "failed" not in printed


@pytest.mark.parametrize("name", all_workloads())
def test_the_benchmarked_function_is_ours(one_rig, name):
    for case in all_workloads()[name].small:
        args = case.arguments(one_rig.device)
        expected = case.function(*args)
        with one_rig.use(), PEERS["opreg"](case) as function:
            torch.testing.assert_close(one_rig.run(lambda args=args: function(*args)), expected)


def test_the_floor_counts_each_touched_sector_once():
    x = torch.zeros(4, 64)
    assert sector_bytes(x[:, :9]) == 4 * 64
    assert sector_bytes(x[:1, :8].expand(100, 8)) == 32
    index = torch.tensor([[0, 7, 7, 63]] * 4)
    assert gather.at_random((4, 64), 1).bytes_read(x, 1, index) == index.nbytes + 4 * 64


@pytest.mark.parametrize(
    ("dim", "ours", "eager", "expected"),
    [
        (1, 117, 200, "met"),
        (1, 119, 200, "MISSED 1.15 × floor"),
        (1, 110, 100, "MISSED level with best peer"),
        (0, 250, 301, "met"),
        (0, 250, 299, "MISSED 1.2 × best peer"),
        (0, 115, 116, "met"),
    ],
)
def test_verdicts(dim, ours, eager, expected):
    results = {"opreg": {"time": ours}, "eager": {"time": eager}, "flaggems": {"error": "failed"}}
    assert verdict(gather.at_random((8, 8), dim), 100, results) == expected


@pytest.mark.parametrize("backend", ["nvidia", "ascend", "cambricon"])
def test_check_passes_and_writes_its_report(tmp_path, capsys, backend):
    report = tmp_path / "report.md"
    # On a card, everything. The interpreter gets the cases with "ind" in their name.
    match = "" if CARD and CARD.backend == backend else "ind"
    assert main(["check", "--backend", backend, "--match", match, "-o", str(report)]) == 0
    text = report.read_text()
    assert torch.__version__ in text
    assert "| gather | negative int32 indices | passed |" in text
    assert "| gather | an index out of range | passed |" in text
    assert ", 0 failed" in capsys.readouterr().out


def test_check_reports_a_wrong_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(Runner, "run", lambda self, *_: torch.full(self.layout[0], -1.0))
    report = tmp_path / "report.md"
    configs = tmp_path / "fresh.yaml"
    configs.write_text("{version: 1, ops: {}}")
    options = ["--backend", "portable", "--configs", str(configs), "--match", "strided hidden"]
    assert main(["check", *options, "-o", str(report)]) == 1
    assert "| strided hidden dim | FAILED | `differs" in report.read_text()
