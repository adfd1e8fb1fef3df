"""`opreg report`, and the folder and the chart of `opreg bench`."""

import re
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from in_process import team_in_process
from recorded import ScriptedClock, moe_sum, saved, tensor
from rig import CARD

from opreg.formats.workload.calls import RecordedCall, Workload
from opreg.runtime import profile as profiles
from opreg.runtime.detect import known_backends
from opreg.tools.bench import finetuning
from opreg.tools.bench.budget import Budget
from opreg.tools.bench.jobs import Job, measure
from opreg.tools.bench.run import measure_ops, tasks_lacking
from opreg.tools.bench.saved import Saved, case_names
from opreg.tools.cli import main
from opreg.tools.cli.bench import _keep
from opreg.tools.report.page import page
from opreg.tools.report.replay import replay
from opreg.tools.report.summary import counted, measured

ODD = "<img src=x>&amp; $x^$ {{7*7}}\x1b[2J"
EVENTS = 2


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text.append(data)


def replayed(calls, configs=None, seconds=100):
    """A kernel takes 10 µs, and native 40."""
    profiles._profile.cache_clear()
    profile = profiles.profile_for(known_backends()["portable"], True, False, configs)
    times = iter([EVENTS])
    clock = ScriptedClock(
        lambda row: next(times, None) or EVENTS + (10 if row and row.path == "triton" else 40)
    )
    return replay(calls, profile, configs, clock, seconds)


def test_the_gain_is_each_calls_times_its_count():
    excluded = moe_sum(9, 100, path="native", reason="left out by include or exclude")
    broken = RecordedCall("gather", "gather", [tensor(4), 0, tensor(4, 4, dtype=torch.int64)])
    on_host = RecordedCall("copy_", "copy_", [tensor(4), tensor(4, on_host=True)], count=7)
    too_small = moe_sum(8, 400, path="native", reason="native is faster at this size")
    calls = [moe_sum(8, 600), too_small, excluded, broken, on_host]
    summary = measured(Workload(calls), replayed(calls))
    on_kernels, device, host = summary.headlines
    assert device[1:] == ("30.0 ms less", "44.0 ms with references, 14.0 with opreg")
    assert (host.value, on_kernels.value) == ("0.00 ms less", "91%")
    text = str(summary)
    assert re.search(r"moe_sum \| left out by include or exclude \| 100 +\| 4.00", text)
    assert re.search(r"a tensor is on the CPU +\| 7 ", text)
    assert "400 calls that fell back when recorded take a kernel" in text
    assert "8 of the 1,108 calls are left out" in text
    on_device, _ = page(summary, "work.yaml", "").split("<figure>")[1:]
    bars = re.findall(r'title="(\w+)"><i style="--share: ([\d.]+);.*</i>([\d.]+)<', on_device)
    assert bars == [("PyTorch", "1.000", "44.0"), ("opreg", "0.318", "14.0")]


def test_a_call_gains_by_its_size_however_seldom_it_comes(config_file):
    configs = config_file({"cat": {"aligned": {"native_below": 256}}})
    calls = [
        RecordedCall("cat", "cat", [[tensor(size)] * 2, 0], count=count)
        for size, count in ((32, 2000), (256, 1000), (512, 5))
    ]
    result = replayed(calls, configs)
    small, often, seldom = result.timed
    assert (small.on_kernels, small.ours) == (0, small.native)
    for each, count in ((often, 1000), (seldom, 5)):
        assert (each.on_kernels, each.native.device - each.ours.device) == (count, 30 * count)
    assert "2,000 calls that took a kernel when recorded" in str(measured(Workload(calls), result))


def test_what_the_budget_does_not_reach_is_said():
    calls = [moe_sum(8)]
    assert "1,000 of the 1,000 calls are left out" in str(
        measured(Workload(calls), replayed(calls, seconds=0))
    )


def test_text_from_the_file_stays_text():
    call = RecordedCall(ODD[:28], "", [tensor(4)], path="native", reason=ODD)
    summary = counted(Workload([call], device=ODD))
    html = page(summary, ODD[:28], "")
    parsed = Parsed(html)
    assert not {"img", "script", "link"} & set(parsed.tags)
    assert parsed.text.count(ODD[:28]) == 3  # in the chart and in two tables
    assert "\x1b" not in html + str(summary)
    assert not re.search(r'href="[^#]|url\([^#]', html)


@pytest.mark.skipif(CARD is not None, reason="there is an accelerator")
def test_without_a_card_it_counts_and_says_so(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    native = moe_sum(8, 1000, path="native", reason="too odd")
    workload = str(saved(tmp_path / "work.yaml", moe_sum(8, 3000), native))
    assert main(["report", workload, "-o", str(tmp_path / "new" / "page.html")]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "new" / "page.html").read_text("utf-8")):
        assert all(part in text for part in ("nothing was timed", "75%", "too odd"))
    assert main(["report", workload, "-o", workload]) == 1
    assert main(["report", workload, "--configs", str(tmp_path / "missing.yaml")]) == 1


@pytest.mark.gpu
def test_on_a_card_it_times(tmp_path, capsys):
    workload = str(saved(tmp_path / "work.yaml", moe_sum(2**16)))
    assert main(["report", workload, "-o", str(tmp_path / "page.html")]) == 0
    assert re.search(r"Device time of own functions\*: [\d.]+ ms", capsys.readouterr().out)


def test_a_benchmark_keeps_what_it_has_resumes_and_is_drawn_from_its_folder(
    tmp_path, monkeypatch, capsys
):
    jobs, peers = [Job("device", "cat", n) for n in range(3)], ["opreg unforced", "eager", "liger"]
    steps, interruptions = [], [jobs[2]]

    def perform(_, device, step, peer, job):
        """Eager takes twice the floor, and opreg the floor."""
        steps.append(step)
        if step is measure and job in interruptions:
            interruptions.clear()
            raise KeyboardInterrupt
        yield {"bytes": 100, "time": 200 if peer == "eager" else 100}

    def bench(saved, seconds=100):
        steps.clear()
        tasks = tasks_lacking(jobs, peers, saved.results)
        _keep(saved, saved.results, measure_ops(team, tasks, Budget(seconds)))
        return len(tasks_lacking(jobs, peers, saved.results))

    team = team_in_process(monkeypatch, perform)
    with pytest.raises(KeyboardInterrupt):
        bench(Saved(tmp_path, "A card; versions", rate=1))
    assert bench(Saved.read(tmp_path), seconds=0) == 2
    saved = Saved.read(tmp_path)
    assert bench(saved) == 0
    assert len(steps) == 2 * 2

    times = {"eager": {"seconds": [1.37]}, "opreg": {"seconds": [1]}, "liger": {"error": "none"}}
    saved.jobs = {str(finetuning.JOBS[0]): times}
    saved.write()
    assert main(["bench", "--draw", "-o", str(tmp_path)]) == 0
    assert re.search(r"cat +\| 3 +\| 1.00 +\| 2.00 ", (tmp_path / "results.md").read_text("utf-8"))
    texts = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"Operators on A card", "cat (3)", "opreg", "eager PyTorch", "1.37"} <= texts
    assert "Liger" not in texts

    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["bench", "--draw", "-o", str(tmp_path)]) == 0
    assert "opreg[bench]" in capsys.readouterr().out


def test_no_two_cases_are_saved_under_one_name():
    assert len(set(case_names().values())) == len(case_names())


def test_a_folder_of_something_else_is_refused(tmp_path, capsys):
    (tmp_path / "results.json").write_text("[1]")
    assert main(["bench", "--draw", "-o", str(tmp_path)]) == 1
    assert "is not what `opreg bench` wrote" in capsys.readouterr().err
