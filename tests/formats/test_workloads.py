"""Recording calls, bounding them, and the workload file."""

import re
import threading
import tracemalloc
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

import opreg
from opreg.formats.workload import file
from opreg.formats.workload.calls import RecordedCall, RecordedTensor, Workload, row_major
from opreg.formats.workload.fold import fold, weight
from opreg.runtime import recorder, report
from opreg.runtime.decision import Decision
from opreg.tools.cli import main

BF16 = torch.bfloat16
EXAMPLE = re.search(
    r"```yaml\n(version: 1\n(?:(?!```).)*calls:.*?)```",
    (Path(__file__).parents[2] / "docs" / "workloads.md").read_text(),
    re.DOTALL,
)[1]


def tensor(*shape, dtype=BF16):
    return RecordedTensor(shape, row_major(shape), dtype)


def read(tmp_path, text):
    path = tmp_path / "typed.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return file.load(path)


def identities(calls):
    return sorted((call.identity(), call.count, call.similar) for call in calls)


def totals(calls):
    counts = Counter()
    for call in calls:
        counts[call.op, call.path] += call.count
    return counts


def test_a_call_is_recorded_with_all_that_a_planner_sees(one_rig):
    x, cube = one_rig.random(4, 9)[:, 1:], one_rig.random(2, 3, 8)
    with one_rig.use(include=["mul", "sum", "moe_sum"]), opreg.record() as log:
        for _ in range(3):
            x.mul_(2.5)
        torch.sum(x, [0], dtype=torch.float64, out=x.new_empty(8, dtype=torch.float64))
        opreg.moe_sum(cube)
        opreg.cat([x, x])
    mul, total, direct, left_out = log.calls
    view = RecordedTensor((4, 8), (9, 1), torch.float32, misalignment=4)
    assert (mul.overload, mul.args, mul.count, mul.path) == (
        "mul_.Tensor",
        [view, 2.5],
        3,
        "triton",
    )
    assert total.kwargs == {"dtype": torch.float64, "out": tensor(8, dtype=torch.float64)}
    assert (direct.op, direct.overload, direct.path) == ("moe_sum", "", "triton")
    assert (left_out.args, left_out.reason) == ([[view, view], 0], "left out by include or exclude")


def test_calls_that_differ_in_a_numbers_type_or_a_flag_are_told_apart():
    with opreg.record() as log:
        for number in (1, 1.0, True, 0.0, -0.0, float("nan"), float("nan")):
            report.note("mul", "", Decision(""), [torch.ones(2), number], {})
        torch.set_default_dtype(torch.float64)
        report.note("mul", "", Decision(""), [torch.ones(2).float(), 1], {})
        torch.set_default_dtype(torch.float32)
        report.note("mul", "", Decision(""), [torch.ones(2).to_sparse()], {})
    assert [call.count for call in log.calls] == [1, 1, 1, 1, 1, 2, 1, 1]
    assert log.calls[6].default_dtype == torch.float64


def test_every_kind_of_argument_survives_the_file(tmp_path):
    odd = RecordedTensor((3, 0), (7, 0), torch.float8_e4m3fn, 3, on_host=True)
    numbers = [1, 1.0, True, -0.0, 1e-6, float("inf"), float("nan"), 2**63, 1j, None]
    keywords = {"mode": "floor", "none": "none", "dtype": BF16, "format": torch.channels_last}
    calls = [
        RecordedCall("a", "add.Tensor", [[odd, None], tensor(), []], {}, 7, 2, "native", "é: no"),
        RecordedCall("b", "", numbers, keywords, deterministic=True, default_dtype=BF16),
    ]
    file.save(Workload(calls, "nvidia", "H100"), tmp_path / "w.yaml")
    loaded = file.load(tmp_path / "w.yaml")
    assert (loaded.backend, loaded.device) == ("nvidia", "H100")
    assert identities(loaded.calls) == identities(calls)
    assert [path.name for path in tmp_path.iterdir()] == ["w.yaml"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("bfloat16", "torch.bfloat16", 1).replace(": bfloat16", ": BF16"),
        lambda text: re.sub(r"(?<=[ \[])(\d[\d.e-]*)(?=[,\]}\n])", r'"\1"', text),
        lambda text: re.sub(r"\b(op|overload|path|dtype): [\w.]+", lambda m: m[0].upper(), text),
    ],
)
def test_the_documented_example_reads_the_same_however_it_is_saved(tmp_path, saved):
    expected = read(tmp_path, EXAMPLE)
    assert len(expected.calls) == EXAMPLE.count("- op:")
    assert saved(EXAMPLE) != EXAMPLE
    assert identities(read(tmp_path, saved(EXAMPLE)).calls) == identities(expected.calls)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "'version' is missing"),
        ("{version: 2, future: 1}", "reads version 1, not 2"),
        ("{version: 1, ops: {}}", "this is a config file"),
        ("{version: 1, calls: [{op: a}]}", "at calls.0: the key 'args' is missing"),
        ("{version: 1, calls: [{op: a, args: [], cuont: 1}]}", "did you mean 'count'"),
        ("{version: 1, calls: [{op: a, args: [], count: -1}]}", "at calls.0.count: expected"),
        ("{version: 1, calls: [{op: a, op: b}]}", "appears twice"),
        ("{version: 1, calls: [{op: a, args: [{shape: [1]}]}]}", "'dtype' is missing"),
        ("{version: 1, calls: [{op: a, args: [{dtype: f17, shape: []}]}]}", "unknown dtype"),
        ("{version: 1, calls: [{op: a, args: [{dtype: int8, shape: [], strides: [1]}]}]}", "fit"),
        ("{version: 1, calls: !!python/object/apply:os.getpid []}", "python/object"),
        ("#" * (file.MAX_BYTES + 1), "over the limit"),
    ],
    ids=lambda text: text[:60],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(opreg.ConfigError, match=f"typed.yaml: .*{message}"):
        read(tmp_path, text)


def test_the_files_of_ranks_merge(tmp_path, capsys):
    shared = RecordedCall("silu", "silu", [tensor(8)], count=5)
    for rank in range(3):
        own = replace(shared, args=[tensor(rank + 1)], count=1)
        path = file.rank_path(tmp_path / "w[1].yaml", rank)
        file.save(Workload([shared, own], "nvidia", f"card {rank % 2}"), path)
    merged = file.load(tmp_path / "w[1].yaml")
    assert sorted(call.count for call in merged.calls) == [1, 1, 1, 15]
    assert merged.device == "card 0, card 1"
    assert file.load(tmp_path, path) == merged  # a file that is named twice counts once

    assert main(["merge", *map(str, tmp_path.iterdir()), "-o", str(tmp_path / "all.yaml")]) == 0
    assert identities(file.load(tmp_path / "all.yaml").calls) == identities(merged.calls)
    (tmp_path / "notes.yaml").write_text("mine")
    assert main(["merge", str(path), "-o", str(tmp_path / "notes.yaml")]) == 1
    assert "is no workload" in capsys.readouterr().err
    assert (tmp_path / "notes.yaml").read_text() == "mine"


def test_folding_keeps_counts_steady_calls_and_the_range_of_sizes():
    steady = [RecordedCall("silu", "silu", [tensor(64, 100 + n)], count=1 + n) for n in range(9)]
    grown = [[tensor(8, n, 64), tensor(8, 1, 64)] for n in range(1, 1500)]
    cache = [RecordedCall("cat", "cat", [pair, 1], count=32) for pair in grown]
    rates = [RecordedCall("mul", "mul_.Tensor", [tensor(9), 1 / n]) for n in range(3, 500)]
    calls = [*cache, *rates, *steady]
    folded = fold(calls, 8000)
    assert sum(map(weight, folded)) <= 8000
    assert totals(folded) == totals(calls)
    assert all(call in folded for call in steady)
    assert [(c.count, c.similar) for c in folded if c.op == "mul"] == [(497, 496)]
    lengths = {(c.args[0][0].shape[1] - 1).bit_length() for c in folded if c.op == "cat"}
    assert lengths == set(range(12))
    moved = [sum(call.count * call.bytes for call in each) for each in (folded, calls)]
    assert moved[0] == pytest.approx(moved[1], rel=0.02)
    assert totals(fold(calls, 0)) == totals(calls)


def test_a_full_file_is_within_the_limits_of_reading_one(tmp_path):
    wide = RecordedTensor((2**40,) * 6, (2**50,) * 6, torch.float8_e4m3fnuz, 15, True)
    for args in ([wide] * 3, [torch.channels_last_3d] * 9, []):
        call = RecordedCall("o" * 30, "o" * 40, args, {}, 2**60, 1, "native", "r" * 120, "c" * 9)
        calls = [replace(call, op=f"{call.op}{n}") for n in range(20)]
        file.save(Workload(calls), tmp_path / "w.yaml")
        size, times = (tmp_path / "w.yaml").stat().st_size, file.ROOM / sum(map(weight, calls))
        values = len(list(yaml.parse((tmp_path / "w.yaml").read_text())))
        assert size * times < file.MAX_BYTES
        assert values * times < file.MAX_VALUES


@pytest.fixture
def small_recorder(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "at_exit", lambda function: None)
    monkeypatch.setattr(recorder.Recorder, "_keep_saving", lambda self: None)
    with report.attached(recorder.Recorder(tmp_path / "w.yaml", room=3000)) as log:
        yield log


def test_a_long_job_takes_bounded_memory_and_loses_no_count(tmp_path, small_recorder):
    memory, step = torch.empty(2**13, device="meta"), Decision("small")

    def steps(first):
        for n in range(first, first + 500):
            report.note("cat", "", step, [[memory[:n], memory[:1]], 0], {}, "cat")
            report.note("mul", "", step, [memory, 1 / n], {}, "mul_.Tensor")
            report.note("neg", "", step, [memory], {}, "neg")

    threads = [threading.Thread(target=steps, args=(first,)) for first in (1, 501)]
    [thread.start() for thread in threads]
    small_recorder.save()
    [thread.join() for thread in threads]
    tracemalloc.start()
    steps(1001)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 400_000  # without a bound, 1.5 MB
    small_recorder.save()
    calls = file.load(tmp_path / "w.yaml").calls
    assert sum(map(weight, calls)) <= 3000
    assert totals(calls) == {(op, "native"): 1500 for op in ("cat", "mul", "neg")}
    assert [call.similar for call in calls if call.op == "neg"] == [0]


def test_saving_adds_to_the_file_and_outlasts_a_failure(tmp_path, small_recorder, capsys):
    path, x = tmp_path / "w.yaml", torch.ones(3)
    opreg.cat([x] * 2)
    small_recorder.save()
    saved = path.read_text()
    path.write_text("[")
    opreg.cat([x] * 2)
    small_recorder.save()
    assert "could not be saved" in capsys.readouterr().err
    path.write_text(saved)
    small_recorder.save()
    small_recorder.save()
    assert [call.count for call in file.load(path).calls] == [2]


def test_a_very_long_list_is_cut_in_a_workload_but_not_in_a_row():
    with opreg.record() as log:
        opreg.cat([torch.ones(1)] * 600)
    ((call,), (row,)) = log.calls, log.rows
    assert (len(call.tensors), call.count, call.similar, len(row.shapes)) == (512, 1, 1, 600)
