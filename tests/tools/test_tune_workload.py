"""`opreg tune --workload` and `opreg warmup`. Decisions are tested on a scripted clock."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
import torch
from recorded import ScriptedClock, label_candidates, moe_sum, saved, tensor
from rig import CARD, python

import opreg
from opreg.core.op import Entry
from opreg.formats.config.document import read_document
from opreg.formats.config.value import Value
from opreg.formats.config.writer import save
from opreg.formats.workload.calls import RecordedCall
from opreg.operators.moe.sum.samples import experts
from opreg.runtime import profile as profiles
from opreg.runtime.detect import known_backends
from opreg.runtime.variants import variants_of
from opreg.tools.bench import budget
from opreg.tools.cli import main
from opreg.tools.rebuild.plans import plan_all
from opreg.tools.tune import refine
from opreg.tools.tune.warmup import warm_up

CLI = sys.modules["opreg.tools.cli.tune"]
CPU = torch.device("cpu")
# Calls of 8 tokens and more take the kernel. The samples have 64 and 256.
ENTRY = {"config": {"BLOCK": 1024}, "native_below": 512, "candidates": [{"BLOCK": [2048]}]}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    label_candidates(monkeypatch)
    profiles._profile.cache_clear()
    yield tmp_path / "cache" / "opreg"
    profiles._profile.cache_clear()


@pytest.fixture
def tune(monkeypatch, config_file):
    """Run the command with a clock that follows `script(tokens, block)`; native has no block."""
    monkeypatch.setattr(refine, "samples_of", lambda *_: [lambda size: experts(size // 64, 2, 32)])

    def run(script, *calls, entry=ENTRY, options=("-o", "out.yaml"), status=0):
        def time(row):
            return script(row.shapes[0][0], row.config and row.config["BLOCK"])

        run.clock = ScriptedClock(time)
        monkeypatch.setattr(CLI, "InterpreterClock", lambda: run.clock)
        configs = config_file({"moe_sum": {"top2": entry, "top4": entry}}, "base.yaml")
        workload = saved(Path("work.yaml"), *calls)
        given = ["--workload", str(workload), "--configs", str(configs), *options]
        assert main(["tune", "--simulate", "--backend", "portable", *given]) == status
        found = read_document(Path("out.yaml"))["ops"] if os.path.exists("out.yaml") else {}
        return found.get("moe_sum", {})

    return run


def chosen(entries):
    entry = entries["top2"]
    if entry["use"] == "native":
        return entry["config"]["BLOCK"], "native"
    sizes = [Value(entry[key], Path()) for key in ("native_below", "native_above")]
    return entry["config"]["BLOCK"], *[None if each.is_null() else each.size() for each in sizes]


def wide_blocks_win(tokens, block):
    return {None: 90, 1024: 50, 2048: 40}[block]


def row_of(tokens=16, **options):
    profiles._profile.cache_clear()  # as in a new process
    scope = opreg.use(backend="portable", simulate=True, include=["moe_sum"], **options)
    with scope, opreg.record() as log:
        opreg.moe_sum(torch.ones(tokens, 2, 32, dtype=torch.bfloat16))
    return log.rows[0]


def test_a_plain_scope_uses_the_result_and_a_users_file_goes_over_it(tune, cache, config_file):
    assert row_of().config["BLOCK"] != 2048
    never = ENTRY | {"native_below": 2**50}
    tune(lambda _, b: {None: 90, 2048: 40}.get(b, 50), moe_sum(16), entry=never, options=())
    assert row_of().config["BLOCK"] == 2048
    assert "use: native" not in next(cache.rglob("[!.]*.yaml")).read_text()
    own = config_file({"moe_sum": {"top2": {"config": {"BLOCK": 512}}}})
    assert row_of(configs=own).config["BLOCK"] == 512
    (file,) = cache.rglob("[!.]*.yaml")
    file.write_text("{")
    with pytest.warns(UserWarning, match=file.name):
        assert row_of().config["BLOCK"] != 2048


def test_the_output_may_be_a_folder_but_not_the_workload(tune, capsys):
    tune(wide_blocks_win, moe_sum(16), options=("-o", "tuned/"))
    assert Path("tuned").is_dir()
    assert row_of(configs="tuned").config["BLOCK"] == 2048
    tune(None, moe_sum(16), options=("-o", "work.yaml"), status=1)
    assert "this is a workload" in capsys.readouterr().err


def test_simulated_times_never_reach_a_card(tune, config_file, capsys):
    tune(wide_blocks_win, moe_sum(16))
    (file,) = profiles.user_files(known_backends()["portable"], Path("out.yaml"))
    card = known_backends()["portable"].simulate().name
    assert not file.match(card)
    assert row_of(configs="out.yaml").config["BLOCK"] == 2048
    assert "simulated ms" in capsys.readouterr().out
    before = config_file({}, "out.yaml", device=card).read_text()
    tune(wide_blocks_win, moe_sum(16), status=1)
    assert Path("out.yaml").read_text() == before


def lucky_once():
    calls = count()
    return lambda _, block: 90 if block is None else 40 if next(calls) == 1 else 50


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (wide_blocks_win, (2048, 512, None)),
        (lambda _, block: {None: 90, 1024: 50, 2048: 49}[block], (1024, 512, None)),
        (lucky_once(), (1024, 512, None)),
        (
            lambda n, block: {None: 90, 1024: 50, 2048: 40 if n < 256 else 60}[block],
            (1024, 512, None),
        ),
        (lambda n, block: 50 if block else 49, (1024, 512, None)),
        (
            lambda n, block: {None: 20 if n == 16 else 90, 1024: 50, 2048: 40}[block],
            (1024, 1025, None),
        ),
    ],
    ids=["wins", "within noise", "lucky", "slows other shapes", "ties with native", "native wins"],
)
def test_only_a_proven_change_is_made(tune, script, expected):
    assert chosen(tune(script, moe_sum(16))) == expected


def test_a_large_call_that_loses_leaves_smaller_ones_on_the_kernel(tune):
    def script(tokens, block):
        return 50 if block else 20 if tokens == 300 else 90

    assert chosen(tune(script, moe_sum(300))) == (1024, 512, 300 * 64 - 1)


@pytest.mark.parametrize("off", [{"native_below": 2**62}, {"measure_first": True}])
@pytest.mark.parametrize(
    ("calls", "unseen", "expected"),
    [(1000, 50, (1024, 6400)), (1000, 200, (1024, 1024)), (2, 50, (1024, 6400))],
    ids=["between those seen", "not where a sample loses", "however few its calls"],
)
def test_a_native_class_is_opened_no_further_than_it_won(tune, off, calls, unseen, expected):
    def script(tokens, block):
        return 90 if block is None else {16: 40, 100: 50}.get(tokens, unseen)

    workload = moe_sum(16, calls), moe_sum(100, calls)
    assert chosen(tune(script, *workload, entry=ENTRY | off))[1:] == expected


@pytest.mark.parametrize("fault", ["does not compile", "is wrong", "writes nothing"])
def test_a_faulty_candidate_is_never_timed(tune, monkeypatch, capsys, fault):
    device = profiles.profile_for(known_backends()["portable"], True, False, None).device(CPU)
    load = device.load

    def load_broken(launch):
        if launch.constants["BLOCK"] != 2048:
            return load(launch)
        if fault == "does not compile":
            raise ValueError("out of registers")
        wrong = load(launch._replace(constants=launch.constants | {"TOPK": 1}))
        return wrong if fault == "is wrong" else lambda *_: None

    monkeypatch.setattr(variants_of(device), "loaded", {})
    monkeypatch.setattr(device, "load", load_broken)
    assert chosen(tune(lambda _, block: {None: 90, 1024: 50}[block], moe_sum(16)))[0] == 1024
    assert "skipping" in capsys.readouterr().out


@pytest.mark.parametrize("stop", ["budget", "interrupt"])
def test_the_most_valuable_class_comes_first_and_a_rerun_carries_on(tune, monkeypatch, stop):
    now = [0]
    monkeypatch.setattr(budget, "monotonic", lambda: now[0])

    def until_the_second_class(tokens, block):
        if tokens == 20 and stop == "interrupt":
            raise KeyboardInterrupt
        now[0] += 1000 * (tokens == 20)
        return 50

    calls = moe_sum(20, count=100), moe_sum(10, count=300, top_k=4)
    status = 130 if stop == "interrupt" else 0
    assert list(tune(until_the_second_class, *calls, status=status)) == ["top4"]
    assert list(tune(lambda tokens, _: {20: 50}[tokens], *calls)) == ["top4", "top2"]
    tune(None, *calls)
    assert tune.clock.measurements == 0
    tune(lambda tokens, _: {24: 50}[tokens], moe_sum(24), calls[1])
    assert tune.clock.measurements > 0


def test_tunes_at_once_take_turns_and_lose_nothing(tune, config_file, monkeypatch):
    """Locks on files hold between threads as they do between processes."""
    monkeypatch.setattr(CLI, "InterpreterClock", lambda: ScriptedClock(lambda row: 50))
    entries = {name: {"candidates": []} for name in ("top2", "top4", "top8", "any_k")}
    configs = config_file({"moe_sum": entries})
    files = [saved(Path(f"{k}.yaml"), moe_sum(4, top_k=k)) for k in (2, 4, 8, 20)] * 2
    options = ["tune", "--simulate", "--backend", "portable", "--configs", str(configs)]
    with ThreadPoolExecutor(8) as pool:
        commands = [[*options, "-o", "out.yaml", "--workload", str(file)] for file in files]
        assert list(pool.map(main, commands)) == [0] * 8
    assert read_document(Path("out.yaml"))["ops"]["moe_sum"].keys() == entries.keys()


def test_a_writer_that_dies_leaves_the_file_whole(monkeypatch):
    def keep(shape_class):
        save(Path("out.yaml"), "amd", "MI300X", "cat", {shape_class: Entry({})})

    keep("aligned")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: sys.exit())
        with pytest.raises(SystemExit):
            keep("many")
    keep("converted")
    assert list(read_document(Path("out.yaml"))["ops"]["cat"]) == ["aligned", "converted"]


def test_calls_that_cannot_be_used_are_named_and_the_rest_tuned(tune, capsys):
    odd = [
        RecordedCall("moe_summ", "", [tensor(4)]),
        RecordedCall("moe_sum", "", []),
        moe_sum(2**20),
    ]
    assert tune(wide_blocks_win, moe_sum(16), *odd)
    said = capsys.readouterr().out
    for expected in ("did you mean 'moe_sum'", "missing 1 required", "too large to simulate"):
        assert expected in said


def test_a_patched_op_on_the_interpreters_own_clock():
    layout = {"strides": (1, 16), "misalignment": 2}
    call = RecordedCall("mul", "mul_.Tensor", [tensor(16, 8, **layout), 2.5], count=9)
    workload = str(saved(Path("work.yaml"), call))
    assert main(["tune", "--simulate", "--workload", workload, "-o", "out.yaml"]) == 0
    assert list(read_document(Path("out.yaml"))["ops"]) == ["mul"]


@pytest.mark.parametrize("force", [False, True])
def test_after_a_warmup_the_calls_load_nothing(monkeypatch, force):
    x, index = torch.randn(8, 64), torch.tensor([1, 5])

    def program():
        opreg.moe_sum(x.view(4, 2, 64))
        torch.cat([x.t() * 2, x.index_select(0, index).t()], 1)

    scope = opreg.use(backend="portable", simulate=True, force=force)
    with scope, opreg.record() as log:
        program()
    profiles._profile.cache_clear()
    profile = profiles.profile_for(known_backends()["portable"], True, force, None)
    device, prepared = profile.device(CPU), []
    monkeypatch.setattr(variants_of(device), "loaded", {})
    monkeypatch.setattr(variants_of(device), "compile_all", prepared.extend)
    warmth = warm_up(device, plan_all(log.calls, profile, CPU).calls, force)
    assert warmth == (sum(call.path == "triton" for call in log.calls), [])
    assert len(prepared) == warmth.kernels > 0
    monkeypatch.setattr(device, "load", None)
    with scope, opreg.record() as again:
        program()
    assert again.calls == log.calls


@pytest.mark.gpu
def test_on_a_card_every_candidate_passes_and_the_result_is_read(config_file, capsys):
    """From a poor start, so that there is something to change."""
    poor = {"config": {"BLOCK": 128, "num_warps": 16}, "native_below": 2**62}
    options = ["--configs", str(config_file({"moe_sum": {"top2": poor}})), "-o", "out.yaml"]
    call = RecordedCall("moe_sum", "", [tensor(4096, 2, 4096)], count=1000)
    assert main(["tune", "--workload", str(saved(Path("work.yaml"), call)), *options]) == 0
    assert "skipping" not in capsys.readouterr().out
    x = torch.ones(8, 2, 64, device=CARD.device)
    with opreg.use(force=True, configs="out.yaml"), opreg.record() as log:
        opreg.moe_sum(x)
    (row,) = log.rows
    assert row.config == read_document(Path("out.yaml"))["ops"]["moe_sum"]["top2"]["config"]


PROGRAM = """
import sys, torch, opreg
x = torch.randn(4096, 4096, device="cuda")
with opreg.use(force=True), opreg.record() as log:
    opreg.moe_sum(torch.cat([x.t() * 2, x.softmax(1)]).view(4096, 2, 4096)).cpu()
assert sum(row.path == "triton" for row in log.rows) == 4
"""


@pytest.mark.gpu
def test_after_a_warmup_a_new_process_compiles_nothing(tmp_path):
    recording = "from opreg.formats.workload import calls, file; import pathlib\n"
    recording += "file.save(calls.Workload(log.calls), pathlib.Path('work.yaml'))"
    cold = {"TRITON_CACHE_DIR": str(tmp_path / "triton")}
    warmup = "from opreg.tools.cli import main; exit(main(['warmup', 'work.yaml', '--force']))"
    assert python(PROGRAM + recording).returncode == 0
    assert python(warmup, environment=cold).returncode == 0
    compiled = set((tmp_path / "triton").rglob("*"))
    assert python(PROGRAM, environment=cold).returncode == 0
    assert set((tmp_path / "triton").rglob("*")) == compiled != set()
