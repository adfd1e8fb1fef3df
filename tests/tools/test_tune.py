"""The search's decisions, on a scripted clock. Speed itself is for benchmarks to show."""

from functools import cache, partial

import pytest
import torch
from recorded import label_candidates

import opreg
from opreg.core.op import Entry
from opreg.formats.config.document import read_document
from opreg.operators.moe.sum.samples import experts
from opreg.runtime.detect import known_backends
from opreg.runtime.profile import profile_for
from opreg.runtime.registry import portable_ops
from opreg.runtime.samples import Case
from opreg.runtime.variants import variants_of
from opreg.tools.cli import main
from opreg.tools.tune.race import Race, crossovers
from opreg.tools.tune.tune import tune

SIMULATED = "Triton interpreter (simulated)"
CANDIDATES = {"moe_sum": {"top2": {"candidates": [{"BLOCK": [1024, 2048, 8192]}]}}}


class ScriptedClock:
    """Blocks of 2048 are fastest. Native wins up to 8 tokens."""

    device = torch.device("cpu")

    def device_time(self, call, repeats):
        with opreg.record() as log:
            call()
        (row,) = log.rows or [call.row]
        if row.path == "native":
            return 5 if row.shapes[0][0] <= 8 else 50
        return 10 if row.config["BLOCK"] == 2048 else 20

    def wall_time(self, calls):
        return 1


@pytest.fixture
def run_tune(config_file, monkeypatch):
    label_candidates(monkeypatch)
    configs = config_file(CANDIDATES, "candidates.yaml")
    profile = profile_for(known_backends()["portable"], True, True, configs)
    samples = [lambda size: experts(size // 64, 2, 32)]
    return partial(tune, profile, samples, ScriptedClock(), size=4096, ladder=(128, 512, 2048))


def tuned_rows(configs):
    scope = opreg.use(
        backend="portable", simulate=True, force=False, configs=configs, include=["moe_sum", "cat"]
    )
    with scope, opreg.record() as log:
        for tokens in (8, 32):
            opreg.moe_sum(torch.ones(tokens, 2, 32, dtype=torch.bfloat16))
        torch.cat([torch.ones(8)] * 2)
    return log.rows


def test_writes_the_best_config_and_the_crossover_and_keeps_other_ops(run_tune, config_file):
    by_hand = {"cat": {"aligned": {"config": {"BLOCK": 256}, "native_below": 0}}}
    output = config_file(by_hand, device=SIMULATED)
    original = output.read_text()
    run_tune(output, print)
    assert output.with_name("tuned.yaml.1.orig").read_text() == original
    small, large, cat = tuned_rows(output)
    assert (small.path, large.config["BLOCK"], cat.config["BLOCK"]) == ("native", 2048, 256)
    assert "triton:" in output.read_text()

    run_tune(output, print)
    assert not output.with_name("tuned.yaml.2.orig").exists()
    output.write_text(commented := output.read_text() + "# keep BLOCK: the server needs it\n")
    run_tune(output, print)
    assert output.with_name("tuned.yaml.2.orig").read_text() == commented


@pytest.mark.parametrize("writes", [True, False])
def test_skips_a_candidate_whose_result_is_wrong(run_tune, tmp_path, monkeypatch, writes):
    device, said = run_tune.args[0].device(torch.device("cpu")), []
    load = device.load

    def load_broken(launch):
        if launch.constants["BLOCK"] != 2048:
            return load(launch)
        wrong = load(launch._replace(constants=launch.constants | {"TOPK": 1}))
        return wrong if writes else lambda *_: None

    # As a caching allocator may: the memory still holds the last candidate's result.
    monkeypatch.setattr(device, "empty", cache(device.empty))
    monkeypatch.setattr(variants_of(device), "loaded", {})
    monkeypatch.setattr(device, "load", load_broken)
    run_tune(tmp_path / "new" / "out.yaml", said.append)
    assert tuned_rows(tmp_path / "new")[1].config["BLOCK"] != 2048
    assert sum("skipping" in line for line in said) == 1


class Indifferent(ScriptedClock):
    def device_time(self, call, repeats):
        call()
        return 10


def test_a_family_is_saved_under_its_name_and_goes_native_where_it_never_wins(tmp_path):
    def in_place(size):
        def build():
            return torch.randn(size // 4), torch.randn(size // 4)

        return Case("add", "in place", torch.Tensor.add_, build, None, inplace=True)

    said, output = [], tmp_path / "tuned.yaml"
    profile = profile_for(known_backends()["portable"], True, True, None)
    tune(profile, [in_place], Indifferent(), output, said.append, size=256, ladder=(128, 512))
    assert not any("skipping" in line for line in said)
    tables = read_document(output)["ops"]
    assert list(tables) == ["pointwise", "add"]
    assert [table["dense"]["use"] for table in tables.values()] == ["native"] * 2


def test_does_not_overwrite_what_is_not_its_own(run_tune, config_file, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    for_others = config_file({}, device="A100"), config_file({}, "any-card.yaml")
    aliased = config_file({"VStack": {}}, "aliased.yaml", device=SIMULATED)
    for output in (tmp_path / "thesis.txt", *for_others, aliased):
        before = output.read_text()
        with pytest.raises(opreg.ConfigError, match=output.name):
            run_tune(output, print)
        assert output.read_text() == before


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ((9, 9, 9), (0, None)),
        ((10, 10, 10), (0, None)),
        ((11, 15, 11), None),
        ((15, 9, 9), (200, None)),
        ((9, 9, 15), (0, 800)),
        ((5, 5, 10.3), (0, None)),
    ],
)
def test_crossovers(ours, expected):
    entry = crossovers([Race(size, t, 10) for size, t in zip((100, 400, 1600), ours)])
    assert entry == (Entry({}, *expected) if expected else Entry({}, use="native"))


@pytest.mark.gpu
def test_a_familys_samples_are_checked_and_raced_on_the_card(config_file, tmp_path, capsys):
    classes = portable_ops()["index_select"].classes
    configs = config_file({"indexing": {name: {"candidates": []} for name in classes}})
    output = tmp_path / "out.yaml"
    assert main(["tune", "--ops", "indexing", "--configs", str(configs), "-o", str(output)]) == 0
    assert "skipping" not in capsys.readouterr().out
    assert {"indexing", "index_add", "scatter"} <= read_document(output)["ops"].keys()
