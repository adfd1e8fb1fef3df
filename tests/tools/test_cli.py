"""The commands, and the arithmetic behind the benchmark's verdicts."""

import json
import re
from pathlib import Path

import pytest
import torch
from opinfos import ONLY_ON_A_CARD
from rig import CARD, assert_kernels_ran

import opreg
from opreg.operators.move.gather import samples as gather
from opreg.runtime.registry import portable_ops
from opreg.runtime.samples import (
    NEAR_THE_FLOOR,
    THRICE_EAGER,
    THRICE_EAGER_AND_AHEAD,
    all_workloads,
    sector_bytes,
)
from opreg.runtime.variants import Variants
from opreg.tools.bench.goals import fallback_verdict, mean_verdict, verdict
from opreg.tools.bench.jobs import Job
from opreg.tools.bench.peers import PEERS
from opreg.tools.bench.tables import report
from opreg.tools.cli import main
from opreg.tools.cli.bench import _start
from opreg.tools.cli.check import checks


def test_demo(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("| triton |") == printed.count("equals native") == 4


@pytest.mark.parametrize("command", ["demo", "check"])
def test_a_proof_is_refused_while_opreg_is_off(capsys, monkeypatch, tmp_path, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPREG_DISABLE", "1")
    assert main([command]) == 1
    assert "OPREG_DISABLE switches opreg off" in capsys.readouterr().err


def test_demo_and_check_take_the_environments_back_end(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("OPREG_BACKEND", "ascend")
    assert main(["demo"]) == 0
    assert "Back end ascend" in capsys.readouterr().out
    report = tmp_path / "report.md"
    assert main(["check", "--match", "negative int32", "-o", str(report)]) == 0
    assert "Ops of back end ascend" in report.read_text()


def test_info(capsys, config_file):
    assert main(["info", "--backend", "nvidia", "--configs", str(config_file({}))]) == 0
    printed = capsys.readouterr().out
    for expected in (
        "Vendor: ",
        "CUDA",
        torch.__version__,
        "aten::cat.out",
        "h100-move.yaml",
        "tuned.yaml",
    ):
        assert expected in printed
    rows = printed.partition("Ops of back end")[2].split("\n\n")[1].splitlines()[2:]
    assert max(map(len, rows)) <= 120
    assert [name for row in rows if (name := row.split("|")[1].strip())] == sorted(portable_ops())


def test_the_table_of_ops_is_current(capsys):
    assert main(["ops"]) == 0
    page = Path(__file__).parents[2] / "docs" / "ops.md"
    assert capsys.readouterr().out == page.read_text("utf-8"), "run: opreg ops > docs/ops.md"


def test_an_error_is_one_line(capsys, config_file):
    assert main(["demo", "--configs", str(config_file({"gahter": {}}))]) == 1
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.skipif(CARD is not None, reason="there is an accelerator")
@pytest.mark.parametrize("command", ["tune", "bench"])
def test_measuring_needs_a_card(capsys, command):
    assert main([command]) == 1
    error = capsys.readouterr().err
    assert "no accelerator" in error
    assert ("--simulate" in error) == (command == "tune")


@pytest.mark.gpu
def test_bench(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "--peers", "opreg", "eager", "--match", "top-2 4"]) == 0
    printed = capsys.readouterr().out
    assert "top-2 4096x4096" in printed
    assert "failed" not in printed
    assert (tmp_path / "opreg-bench" / "chart.svg").exists()


@pytest.mark.parametrize("name", all_workloads())
def test_the_benchmarked_function_is_ours(one_rig, name):
    for case in all_workloads()[name].small:
        args = case.arguments(one_rig.device)
        judge, fresh = case.judge(args, portable_ops()[case.op].exact), case.fresh(args)
        with (
            one_rig.use(include=[case.op]),
            PEERS["opreg"](case) as function,
            opreg.record() as log,
        ):
            result = function(*fresh)
        assert judge(result) is None, case.name
        assert case.floor_bytes(args, result) > 0
        if not (one_rig.simulate and case.op in ONLY_ON_A_CARD):
            assert_kernels_ran(log)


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


@pytest.mark.parametrize(
    ("goal", "floor", "ours", "compiled", "expected"),
    [
        (NEAR_THE_FLOOR, 30, 90, 90, "met"),
        (NEAR_THE_FLOOR, 30, 93, 90, "MISSED level with best peer"),
        (NEAR_THE_FLOOR, 19, 93, 90, ""),
        (NEAR_THE_FLOOR, 30, None, 90, "MISSED a result, level with best peer"),
        (THRICE_EAGER, 5, 40, 20, "met"),
        (THRICE_EAGER, 5, 41, 20, "MISSED 3 × eager"),
        (THRICE_EAGER, 50, 60, 90, "met"),
        (THRICE_EAGER_AND_AHEAD, 5, 20, 20, "MISSED ahead of best peer"),
    ],
)
def test_verdicts_on_a_plain_enable(goal, floor, ours, compiled, expected):
    results = {"opreg": {"time": 1}, "eager": {"time": 120}, "compile": {"time": compiled}}
    results["opreg unforced"] = {"time": ours} if ours else {"error": "failed"}
    assert verdict(gather.at_random((8, 8), 0)._replace(goal=goal), floor, results) == expected


def test_the_mean_and_the_hand_back_are_judged():
    def mean_of(*results):
        return mean_verdict([(100, {"opreg": result}) for result in results])

    assert mean_of({"time": 103}, {"time": 135}).startswith("met (1.15")
    assert mean_of({"time": 103}, {"time": 136}).startswith("MISSED")
    assert mean_of({"time": 103}, {"error": "failed"}).startswith("MISSED")
    for handed_back, cost, expected in [(1, 0.3, "met"), (1, 0.31, "MISSED 0.3 µs"), (0, 2, "")]:
        result = {"handed_back": handed_back, "over_eager": cost}
        assert fallback_verdict({"opreg unforced": result}) == expected


def test_the_report_shows_a_failure_and_leaves_it_out_of_the_mean():
    worked, failed = {"time": 200, "bytes": 100}, {"error": "no such kernel"}
    results = {
        Job("device", "cat", 0): {"eager": worked, "compile": worked},
        Job("device", "cat", 1): {"eager": worked | {"time": 800}, "compile": failed},
    }
    times, means, failures = report(results, ["eager", "compile"], rate=1)
    assert "800.0 (8.00) | failed" in times
    assert "| 4.00  | 2.00 (of 1) |" in means
    assert "| compile | no such kernel |" in failures


@pytest.mark.parametrize(
    ("backend", "match"),
    [("nvidia", "an index out of range"), ("ascend", "negative int32"), ("cambricon", "topk")],
)
def test_check_passes_and_writes_its_report(tmp_path, capsys, backend, match):
    report = tmp_path / "report.md"
    assert main(["check", "--backend", backend, "--match", match, "-o", str(report)]) == 0
    text = report.read_text()
    assert torch.__version__ in text
    assert re.search(rf"{match}.* \| passed \|", text)
    assert ", 0 failed" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("op", sorted({each.op for each in checks("cpu")}))
def test_check_passes_on_the_card(tmp_path, op):
    assert main(["check", "--match", f"{op} ", "-o", str(tmp_path / "report.md")]) == 0


def test_check_reports_a_wrong_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(
        Variants, "launchers", lambda _, launches: [lambda *_: None] * len(launches)
    )
    report = tmp_path / "report.md"
    configs = tmp_path / "fresh.yaml"
    configs.write_text("{version: 1, ops: {}}")
    options = ["--backend", "portable", "--configs", str(configs), "--match", "strided hidden"]
    assert main(["check", *options, "-o", str(report)]) == 1
    assert "| strided hidden dim | FAILED | `differs" in report.read_text()


def test_drawing_the_first_releases_results_loses_none(tmp_path):
    old = {"machine": "a", "rate": 1, "startup": {}, "models": [{"side": "eager"}], "cases": {}}
    (file := tmp_path / "results.json").write_text(json.dumps(old))
    assert main(["bench", "--draw", "-o", str(tmp_path)]) == 0
    assert old.items() < json.loads(file.read_text()).items()


def test_a_new_benchmark_run_keeps_every_earlier_one(tmp_path):
    for machine in "abc":
        _start(tmp_path, machine, resume=False).write()
    kept = ["earlier-results.json.1.orig", "earlier-results.json", "results.json"]
    assert [json.loads((tmp_path / name).read_text())["machine"] for name in kept] == list("abc")
