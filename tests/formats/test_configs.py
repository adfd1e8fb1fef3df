"""Config files: layering, what people really save, and what is refused."""

import pytest
import torch
from cards import A100, H100, entries_on, running
from rig import SIMULATED

import opreg
from opreg.runtime.detect import known_backends
from opreg.runtime.profile import profile_for

CLEAN = """\
version: 2
ops:
  cat:
    aligned:
      config: {BLOCK: 2048, evict_first: true}
"""


def row_with(configs, backend="portable", **options):
    scope = opreg.use(simulate=True, backend=backend, configs=configs, include=["cat"], **options)
    with scope, opreg.record() as log:
        torch.cat([torch.ones(8)] * 2)
    return log.rows[0]


def config_used(configs=None, backend="portable"):
    return row_with(configs, backend).config


@pytest.mark.parametrize("backend", [rig.backend for rig in SIMULATED])
def test_every_class_has_a_whole_config_on_any_card(backend, monkeypatch):
    profile = profile_for(known_backends()[backend], True, True, None)
    monkeypatch.setattr(profile.device(torch.device("cpu")), "name", "a card nobody tuned")
    monkeypatch.setattr(profile.device(torch.device("cpu")), "architecture", "")
    for op in profile.ops.values():
        for shape_class, entry in profile.target(op, torch.device("cpu")).entries.items():
            assert entry.config, (op.name, shape_class)
            assert entry.candidates, (op.name, shape_class)


def test_the_h100_files_say_what_they_were_measured_with():
    profile = profile_for(known_backends()["nvidia"], True, True, None)
    files = [file for file in profile.files() if "H100" in str(file.devices)]
    assert all(file.measured.keys() >= {"torch", "triton", "date"} for file in files)
    assert all(file.architectures == ("sm_90",) for file in files)
    tables = {name: classes for file in files for name, classes in file.entries.items()}
    assert config_used(backend="nvidia") == tables["cat"]["aligned"]["config"]


def test_later_layers_win_setting_by_setting(config_file, tmp_path):
    def block(size, **more):
        return {"cat": {"aligned": {"config": {"BLOCK": size, **more}}}}

    config_file(block(8192), "a-card.yaml", device="h100")
    config_file(block(16384, num_warps=16), "b-any.yml")
    config_file(block(32768), "c-other-card.yaml", device="A100")
    config_file(block(65536), "d-other-vendor.yaml", backend="portable")
    (tmp_path / "notes.txt").write_text("not: [yaml")
    shipped = config_used(backend="nvidia")
    assert config_used(tmp_path, "nvidia") == shipped | {"BLOCK": 8192, "num_warps": 16}


@pytest.mark.parametrize("keys", [{"device": "A100"}, {"backend": "portable"}])
def test_a_file_that_does_not_apply_is_pointed_out(config_file, keys):
    with pytest.warns(UserWarning, match="tuned.yaml"):
        config_used(config_file({}, **keys), "nvidia")


@pytest.mark.parametrize(
    "typed", [98304, "98_304", "96 KiB", "96KiB", "96\xa0kib", "0.09375 MiB", "98304 B"]
)
def test_sizes(config_file, typed):
    configs = config_file({"cat": {"aligned": {"native_below": typed}}}, version=2)
    assert entries_on(H100, "cat", configs)["aligned"].native_below == 98304


def test_a_class_goes_over_the_star_and_an_op_over_its_family(config_file):
    ops = {
        "mul": {"*": {"config": {"num_warps": 16}}, "masked": {"use": "kernel"}},
        "pointwise": {
            "strided": {"config": {"num_warps": 1, "BLOCK": 1024}},
            "*": {"use": "native", "config": {"num_warps": 2}},
        },
    }
    add, mul = (entries_on(H100, op, config_file(ops, version=2)) for op in ("add", "mul"))
    assert [add[each].config["num_warps"] for each in ("strided", "masked")] == [1, 2]
    assert (mul["strided"].config["num_warps"], mul["strided"].config["BLOCK"]) == (16, 1024)
    assert (running(add), running(mul)) == (set(), {"masked"})


def test_use_decides_the_route_whatever_the_thresholds(config_file):
    for use, path in ("native", "native"), ("kernel", "triton"):
        configs = config_file({"cat": {"*": {"use": use, "native_below": 0}}}, version=2)
        assert row_with(configs, force=False).path == path
        assert row_with(configs, force=True).path == "triton"


def test_measured_is_said_class_by_class(config_file):
    classes = {"aligned": {}, "many": {"measured": False}, "converted": {"measured": "config"}}
    configs = config_file({"cat": classes}, version=2, measured={"triton": "3.6.0"})
    entries = entries_on(A100, "cat", configs)
    assert [entries[each].measured for each in (*classes, "unaligned")] == [
        *(True, False, "config", False)
    ]
    assert "expected" in entries["converted"].why_native(1)


def test_an_edited_file_is_read_again(config_file):
    for size in (2048, 16384):
        configs = config_file({"vstack": {"aligned": {"config": {"BLOCK": size}}}})
        assert config_used(configs)["BLOCK"] == size


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.upper().encode(),
        CLEAN.replace("2048", '"2048"').replace("2\n", "'2'\n").replace("true", '"True"').encode(),
        CLEAN.replace("2048", "2048.0").encode(),
        f"---\n# café\n{CLEAN}\n\n".encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, saved):
    (tmp_path / "saved.yaml").write_bytes(saved)
    assert config_used(tmp_path / "saved.yaml") == config_used() | {
        "BLOCK": 2048,
        "evict_first": True,
    }


BOMB = "a: &a [1, 1]\n" + "".join(
    f"{chr(98 + n)}: &{chr(98 + n)} [*{chr(97 + n)}, *{chr(97 + n)}]\n" for n in range(24)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("cat:", "cta:"), "at ops: unknown op 'cta'; did you mean 'cat'"),
        (CLEAN.replace("aligned", "alined"), "at ops.cat: unknown shape class.*mean 'aligned'"),
        (CLEAN.replace("BLOCK", "BLOK"), "at ops.cat.aligned.config: .*'BLOK'.*mean 'BLOCK'"),
        (CLEAN.replace("config", "confg"), "unknown key 'confg'; did you mean 'config'"),
        (CLEAN.replace("2048", "2000"), "config.BLOCK: 2000 is not allowed.*nearest.* 2048"),
        (CLEAN.replace("2048", "-1"), "config.BLOCK: expected a whole number"),
        (CLEAN.replace("true", "maybe"), "config.evict_first: unknown value 'maybe'"),
        (CLEAN.replace("version: 2", "version: 3\nnew: 1"), "reads version 1 or 2, not 3"),
        (CLEAN.replace("version: 2", ""), "'version' is missing"),
        (CLEAN + "    Aligned: {}\n", "line 6: key 'Aligned' appears twice"),
        (CLEAN.replace("aligned", "*"), 'write "\\*" in quotes'),
        (CLEAN + "      native_below: 96 MB\n", "native_below: expected a size in B, KiB, MiB"),
        (CLEAN + "      native_below: 1,5 MiB\n", "native_below: .*a size such as 96 MiB"),
        (CLEAN + "      use: natve\n", "use: unknown value 'natve'; did you mean 'native'"),
        (CLEAN + "      measure_first: true\n", "has `use: native` in place of"),
        (CLEAN.replace("2\n", "1\n") + "      use: native\n", "'use' needs `version: 2`"),
        (CLEAN + "architecture: Hopper\n", "at architecture: .*such as sm_90"),
        (CLEAN + "  vstack: {}\n", "cat appears twice"),
        (CLEAN + "backend: nvida\n", "at backend: .*did you mean 'nvidia'"),
        (CLEAN.replace("}", ""), "line 6"),
        (CLEAN.replace("  cat", "\tcat"), "line 3.*a tab"),
        ("", "'version' is missing"),
        ("- 1\n", "expected keys and values"),
        ("version: !!python/object/apply:os.getcwd []", "line 1: the tag !!python.* is not read"),
        pytest.param("- " * 100_000, "levels deep", id="deep"),
        pytest.param(BOMB, "with aliases expanded", id="aliases"),
        pytest.param("#" * (2**20 + 1), "over the limit", id="large"),
    ],
)
def test_a_bad_file_is_named_with_its_key_and_patches_nothing(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(opreg.ConfigError, match=f"(?s)bad.yaml: .*{message}"):
        opreg.enable(simulate=True, configs=tmp_path)
    assert not any(op.patched for op in opreg.ops().values())
