"""Which configs a card gets: by its name, its architecture, its vendor or none of them."""

from dataclasses import replace

import pytest
import torch
from cards import A100, H20, H100, H200, backend_with, entries_on, running

from opreg.formats.config.layers import entries_for
from opreg.plugin import Limits, simulated_device
from opreg.runtime import profile as profiles
from opreg.runtime.detect import known_backends
from opreg.runtime.registry import portable_ops
from opreg.tools.cli import main


@pytest.mark.parametrize("name", ["NVIDIA H800", "NVIDIA H100 PCIe", "NVIDIA GH200 480GB"])
def test_hopper_has_the_h100s_settings_and_runs_no_call_that_it_does_not(name):
    for op in portable_ops():
        measured = entries_on(H100, op)
        for shape_class, entry in entries_on((name, "sm_90"), op).items():
            assert entry.config == measured[shape_class].config, (op, shape_class)
            assert entry.threshold() >= measured[shape_class].threshold(), (op, shape_class)
            assert not entry.measured


@pytest.mark.parametrize(
    ("op", "shape_class", "cards"),
    [
        ("gather", "expanded", [H100, H20, A100]),
        ("scatter", "put_lines", [H100, H20]),
        ("gather", "inner_2k", [H100]),
        ("silu", "dense", []),
    ],
)
def test_a_card_that_nobody_measured_takes_only_clear_wins(op, shape_class, cards):
    assert [c for c in (H100, H20, A100) if shape_class in running(entries_on(c, op))] == cards


def test_the_h200_has_the_h100s_routes_but_where_they_lose():
    differing = [op for op in portable_ops() if entries_on(H200, op) != entries_on(H100, op)]
    others = [name for name in differing if portable_ops()[name].family != "matmul"]
    assert others == ["log_softmax_backward"]
    assert running(entries_on(H200, "mm")) == running(entries_on(H100, "mm"))
    assert "long" not in running(entries_on(H200, "log_softmax_backward"))


def test_the_closest_file_wins_whatever_its_name(config_file, tmp_path):
    def write(name, block, **keys):
        config_file({"cat": {"aligned": {"config": {"BLOCK": block}}}}, name, version=2, **keys)

    write("a.yaml", 8192, device="H20", architecture="sm_90")
    write("b.yaml", 4096, device="H800", architecture="sm_90")
    write("c.yaml", 2048, architecture=["SM80", "sm_90"])
    write("d.yaml", 256)
    cards = H20, ("NVIDIA H800", "sm_90"), H100, A100, ("NVIDIA L4", "sm_89")
    blocks = [entries_on(card, "cat", tmp_path)["aligned"].config["BLOCK"] for card in cards]
    assert blocks == [8192, 4096, 4096, 2048, 256]


def test_another_cards_file_can_close_a_class_but_not_open_one(config_file):
    classes = {
        "aligned": {"use": "kernel"},
        "converted": {"use": "native"},
        "unaligned": {"native_below": 0},
        "transposed": {"native_below": "1 GiB", "native_above": "2 GiB"},
    }
    configs = config_file({"cat": classes}, version=2, device="H800", architecture="sm_90")
    before, after = entries_on(H20, "cat"), entries_on(H20, "cat", configs)
    assert running(after) == running(before) - {"converted"}
    assert after["unaligned"].native_below == before["unaligned"].native_below > 0
    assert (after["transposed"].native_below, after["transposed"].native_above) == (2**30, 2**31)


def test_info_says_how_each_file_matched(monkeypatch, capsys):
    monkeypatch.setitem(known_backends(), "nvidia", backend_with(H20))
    assert main(["info", "--backend", "nvidia"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for where, what in [
        ("on NVIDIA H20", "sm_90"),
        ("hopper.yaml", "yes, by architecture"),
        ("h100-move.yaml", "by architecture: its settings"),
    ]:
        assert any(where in line and what in line for line in lines), where


@pytest.mark.parametrize("limits", [Limits(1), Limits(8, 192 * 1024)], ids=["cpu", "few cores"])
def test_an_op_that_only_the_defaults_list_has_their_config_everywhere(
    limits, config_file, monkeypatch
):
    new = replace(portable_ops()["take_rows"], name="new", family="", aliases=())
    monkeypatch.setitem(portable_ops(), "new", new)
    default = config_file({"new": {"*": {"config": {"BLOCK": 512}}}}, version=2)
    files = profiles._load_all(default, "portable", {"new": new})
    monkeypatch.setattr(profiles, "_default_files", lambda: files)
    backend = replace(known_backends()["portable"], simulate=lambda: simulated_device("A", limits))
    layers = profiles.profile_for(backend, True, False, None).files(new, torch.device("cpu"))
    assert len(layers) > 1
    entries = entries_for(new, layers, "A")
    assert running(entries) == set(new.classes)
    assert all(entry.config == {"BLOCK": 512} for entry in entries.values())
