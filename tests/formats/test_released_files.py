"""The config and workload files of opreg 0.1.0 open whole, and keep their meaning."""

import re
from pathlib import Path

import pytest
import torch
import yaml
from cards import A100, H100, entries_on, running

from opreg.core.op import Entry
from opreg.formats.config.files import load_file
from opreg.formats.config.writer import save
from opreg.formats.workload.file import load
from opreg.operators.move.cat.problem import PLAIN_DISCOUNT
from opreg.runtime.detect import known_backends
from opreg.runtime.profile import profile_for
from opreg.runtime.registry import shipped_ops
from opreg.tools.rebuild.plans import plan_all

RELEASED = Path(__file__).parents[1] / "released"
CPU = torch.device("cpu")
MEASURED = {"measured": {"triton": "3.6.0"}}


def released_configs():
    _, *parts = re.split(r"^--- # (.*)\n", (RELEASED / "configs.yaml").read_text(), flags=re.M)
    whole = [RELEASED / f"{backend}.yaml" for backend in ("nvidia", "ascend", "cambricon")]
    return [*zip(parts[::2], parts[1::2]), *[(path.name, path.read_text()) for path in whole]]


def test_every_config_opens_with_all_its_settings_and_thresholds(tmp_path):
    for name, text in released_configs():
        (path := tmp_path / name.replace("/", "-")).write_text(text)
        document = yaml.safe_load(text)
        named = document.get("backend", "portable")
        ops = shipped_ops(known_backends().get(named, known_backends()["portable"]))
        file = load_file(path, named, (named,), tuple(ops.values()))
        assert file.entries.keys() == document["ops"].keys(), name
        for op, classes in document["ops"].items():
            for shape_class, fields in classes.items():
                read = file.entries[op][shape_class]
                assert read.keys() == fields.keys(), (name, op, shape_class)
                assert all(read[key] == fields[key] for key in fields.keys() - {"candidates"})


@pytest.mark.parametrize(
    ("shape_class", "fields", "keys", "runs"),
    [
        ("converted", {"native_below": 2**40}, {}, False),
        ("converted", {"native_below": 2**62}, MEASURED, False),
        ("converted", {"measure_first": True, "native_below": 0}, {}, False),
        ("converted", {"measure_first": True}, MEASURED, True),
        ("many", {"config": {"BLOCK": 256}}, {}, False),
        ("many", {"config": {"BLOCK": 256}}, MEASURED, True),
        ("many", {"measure_first": False}, {}, True),
        ("many", {"native_below": 4096}, {}, True),
    ],
)
def test_version_1_says_native_in_its_own_ways(config_file, shape_class, fields, keys, runs):
    configs = config_file({"cat": {shape_class: fields}}, **keys)
    assert (shape_class in running(entries_on(A100, "cat", configs))) == runs


def test_settings_alone_do_not_open_a_class_that_was_measured_to_lose(config_file):
    configs = config_file({"silu": {"dense": {"config": {"BLOCK": 256}}}}, **MEASURED)
    assert "dense" not in running(entries_on(H100, "silu", configs))


@pytest.mark.parametrize("keys", [{}, MEASURED])
def test_tuning_into_an_old_file_rewords_the_rest_and_changes_none_of_it(config_file, keys):
    ops = {
        "Cat": {
            "aligned": {"Native_Below": "4096"},
            "many": {"config": {"BLOCK": 256}},
            "converted": {"native_below": 2**62},
            "unaligned": {"measure_first": "yes"},
        },
        "pointwise": {"strided": {"native_below": 2**40}},
        "add": {"strided": {"config": {"BLOCK": 512}}},
    }
    path = config_file(ops, **keys)
    cat, add = (entries_on(A100, op, path) for op in ("cat", "add"))
    tuned = cat["transposed"]._replace(native_below=96 * 2**20, measured=True)
    save(path, "nvidia", A100[0], "cat", {"transposed": Entry(tuned.config, tuned.native_below)})
    assert "version: 2" in path.read_text()
    assert "native_below: 96 MiB" in path.read_text()
    assert entries_on(A100, "cat", path) == cat | {"transposed": tuned}
    assert entries_on(A100, "add", path) == add


def test_every_call_of_a_workload_is_planned():
    path = RELEASED / "workload.yaml"
    calls, written = load(path).calls, yaml.safe_load(path.read_text())["calls"]
    assert sum(call.count for call in calls) == sum(call.get("count", 1) for call in written)
    plans = plan_all(calls, profile_for(known_backends()["nvidia"], True, False, None), CPU)
    assert not plans.unusable
    assert {call.op for call, _ in plans.calls} >= {c.op for c in calls if c.path == "triton"}


def test_version_1_thresholds_keep_their_meaning(config_file):
    sizes = {"native_below": 2**20, "native_above": 2**26}
    ops = {
        "cat": {"many": sizes, "many_strided": sizes},
        "pointwise": {"dense": {"native_below": 0}},
    }
    configs = config_file(ops)
    cat = entries_on(H100, "cat", configs)
    assert cat["many"][1:3] == (2**20 // PLAIN_DISCOUNT, 2**26 // PLAIN_DISCOUNT)
    assert cat["many_strided"][1:3] == (2**20, 2**26)
    assert entries_on(H100, "add")["dense"].why_native(2**30)
    assert entries_on(H100, "add", configs)["dense"].why_native(2**30) is None
