"""`autotune=True`, on simulated devices with a scripted clock."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

import opreg
from opreg.core.op import Entry
from opreg.formats.config.document import read_document
from opreg.runtime import autotune, profile, scopes
from opreg.runtime.checks.trial import Trial


@pytest.fixture
def timed(tmp_path, monkeypatch):
    """What was timed. The second thing is always the fastest, and native is the last."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    calls = []
    monkeypatch.setattr(
        autotune, "_time", lambda _, call: calls.append(call) or (1 if len(calls) == 2 else 9)
    )
    profile._profile.cache_clear()
    return calls


def gather_row(rows=4, out=None, **options):
    x, index = torch.randn(4, 8), torch.randint(4, (rows, 8))
    scope = opreg.use(**{"backend": "ascend", "simulate": True, "force": False} | options)
    with scope, opreg.record() as log:
        result = torch.gather(x, 0, index, out=out)
    assert torch.equal(result, torch.gather(x, 0, index))
    return log.rows[0]


def test_tunes_a_class_once_and_saves_it_for_the_next_run(timed, tmp_path):
    assert gather_row().path == "native"
    assert not (tmp_path / "cache").exists()
    assert gather_row(autotune=True).config["BLOCK_SIZE"] == 128
    count = len(timed)
    assert gather_row(rows=5, autotune=True).config["BLOCK_SIZE"] == 128
    profile._profile.cache_clear()  # as in a new process
    assert gather_row(autotune=True).config["BLOCK_SIZE"] == 128
    assert len(timed) == count == 4


def test_candidates_write_to_scratch(timed):
    out = torch.empty(4, 17)[:, 1::2]
    assert gather_row(out=out, autotune=True).path == "triton"
    scratch = timed[0]()
    assert scratch.untyped_storage().data_ptr() != out.untyped_storage().data_ptr()
    assert (scratch.stride(), scratch.data_ptr() % 16) == (out.stride(), out.data_ptr() % 16)


def test_never_tunes_during_graph_capture(timed, monkeypatch):
    with opreg.use(backend="ascend", simulate=True):
        device = scopes.active().profile.device(torch.device("cpu"))
    with monkeypatch.context() as patch:
        patch.setattr(device, "is_capturing", lambda: True)
        assert "graph capture" in gather_row(autotune=True).reason
    assert timed == []
    assert gather_row(autotune=True).path == "triton"


def test_a_measured_class_is_left_alone(timed):
    assert gather_row(backend="nvidia", autotune=True, force=True).path == "triton"
    assert timed == []


def test_only_a_large_call_rules_out_a_slow_class(timed, monkeypatch, tmp_path):
    monkeypatch.setattr(autotune, "TELLING_BYTES", 10_000)
    monkeypatch.setattr(
        autotune, "_time", lambda _, c: timed.append(c) or (9, 1)[c.__name__ == "natively"]
    )
    assert all("waits" in gather_row(rows, autotune=True).reason for rows in (4, 5))
    assert (len(timed), list(tmp_path.rglob("*.yaml"))) == (4, [])
    assert all("native is faster" in gather_row(rows, autotune=True).reason for rows in (400, 9000))
    assert len(timed) == 8


def test_a_candidate_that_writes_nothing_is_not_chosen_or_saved(timed, monkeypatch, tmp_path):
    monkeypatch.setattr(Trial, "_bind", lambda trial, *_: lambda: trial.scratch)
    assert gather_row(out=torch.empty(4, 8), autotune=True).path == "native"
    assert (timed, list(tmp_path.rglob("*.yaml"))) == ([], [])


def test_a_damaged_cache_only_warns(timed, tmp_path):
    gather_row(autotune=True)
    (saved,) = tmp_path.rglob("*.yaml")
    saved.write_text("{")
    profile._profile.cache_clear()
    with pytest.warns(UserWarning, match=saved.name):
        assert gather_row(autotune=True).path == "triton"


def test_a_cache_that_cannot_be_written_only_warns(timed, tmp_path):
    (tmp_path / "cache").write_text("a file, where a folder is needed")
    with pytest.warns(UserWarning, match="could not save"):
        assert gather_row(autotune=True).path == "triton"


def test_writers_do_not_lose_each_others_results(tmp_path):
    def keep(number):
        autotune.keep(tmp_path, "amd", "MI300X", "cat", f"class{number}", Entry({"BLOCK": number}))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(keep, range(24)))
    assert len(read_document(autotune.card_file(tmp_path, "amd", "MI300X"))["ops"]["cat"]) == 24


@pytest.mark.parametrize("package", [torch, triton], ids=["torch", "triton"])
def test_results_hold_only_for_the_versions_that_they_were_measured_on(timed, tmp_path, package):
    def times_in_a_new_process():
        profile._profile.cache_clear()
        timed.clear()
        gather_row(autotune=True)
        return len(timed)

    assert times_in_a_new_process() == 4
    (first,) = tmp_path.rglob("*.yaml")
    first = first.rename(first.with_name("ascend.yaml"))  # what it holds decides, not its name
    text = first.read_text()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(package, "__version__", type(package.__version__)("9.9.0"))
        assert [times_in_a_new_process(), times_in_a_new_process()] == [4, 0]
    assert (times_in_a_new_process(), first.read_text()) == (0, text)
