"""`opreg check` on a bare chip, which counts the OpInfo ops that are right there."""

import io
import random
from contextlib import redirect_stdout
from unittest import mock

import torch
from toy_chip import TOY, on_chip

from opreg.runtime.bare.rules import RULES
from opreg.tools.cli import main, opinfo

TARGET = 300


def counted(infos):
    report = io.StringIO()
    return opinfo.count(infos, TOY, report), report.getvalue()


@on_chip
def test_a_sample_of_the_ops_is_on_target_and_none_is_wrong():
    everything = opinfo.matching("")
    sample = random.Random(0).sample(everything, 70)
    with mock.patch.object(opinfo, "SAMPLES", 3):
        summary, report = counted(sample)
    assert int(summary.split()[0]) / len(sample) >= TARGET / len(everything), report
    assert " differ" not in report


@on_chip
def test_a_wrong_op_is_not_counted():
    infos = [info for info in opinfo.matching("") if info.full_name in ("flip", "roll")]
    with mock.patch.dict(RULES, flip=lambda input, dims: torch.zeros_like(input)):
        summary, report = counted(infos)
    assert summary.startswith("1 of 2 OpInfo ops are right"), report
    assert summary.endswith("The rest: flip.")
    assert " differ" in report


@on_chip
def test_the_command_checks_kernels_and_prints_the_count(tmp_path):
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["check", "--match", "OpInfo linalg.s", "-o", str(tmp_path / "a.md")]) == 0
        assert main(["check", "--match", "NaN and inf", "-o", str(tmp_path / "b.md")]) == 0
    assert "OpInfo ops are right on toy" in printed.getvalue()
    assert " passed, 0 went native, 0 failed" in printed.getvalue(), printed.getvalue()
    assert (
        "| linalg.svd | `NotImplementedError: aten::_linalg_svd" in (tmp_path / "a.md").read_text()
    )
