"""sort, isin and histc, where OpInfo's samples are too small or too tame."""

import pytest
import torch
from rig import assert_identical

pytestmark = pytest.mark.only("sort", "isin", "histc")

SPECIAL = [torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 0.0, -0.0]


def check_sort(rig, x, **options):
    found = rig.run(lambda: x.sort(stable=True, **options))
    for ours, native in zip(found, x.cpu().sort(stable=True, **options)):
        assert_identical(ours.cpu(), native)


@pytest.mark.parametrize("descending", [False, True])
def test_sort_merges_runs_and_keeps_ties_in_order(one_rig, descending):
    x = torch.randn(700, 2).round(decimals=1).bfloat16()
    x[::90, 0] = torch.tensor(SPECIAL)
    check_sort(one_rig, x.to(one_rig.device), dim=0, descending=descending)


def test_sort_merges_many_times(one_rig, monkeypatch):
    monkeypatch.setattr("opreg.blocks.ranking.RUN", 32)
    monkeypatch.setattr("opreg.blocks.ranking.WAYS", 2)
    x = one_rig.random(201, dtype=torch.int64)
    x[:3] = torch.tensor([2**63 - 1, -(2**63), 2**63 - 1])
    check_sort(one_rig, x)


def test_sort_fits_each_chip(rig):
    check_sort(rig, rig.indices(9, 520, dtype=torch.int32), descending=True)


@pytest.mark.parametrize("invert", [False, True])
def test_isin_takes_any_layout_and_promotes(rig, invert):
    elements, tests = rig.indices(99, 3, 1100).t(), rig.indices(99, 2, 30)[:, :11].float()
    rig.check(lambda: torch.isin(elements, tests, invert=invert))
    rig.check(lambda: torch.isin(elements[0], tests[:0], invert=invert))


@pytest.mark.parametrize("bounds", [(0, 39), (3.5, 20), (0, 0)], ids=str)
def test_histc_counts_on_the_edges_as_pytorch_does(rig, bounds):
    x = rig.indices(40, 2, 400).float()[:, :300]
    rig.check(lambda: torch.histc(x, 40, *bounds))


def test_histc_widens_the_range_of_one_value_and_skips_nan(one_rig):
    x = torch.full((9,), 2.0, device=one_rig.device)
    one_rig.check(lambda: torch.histc(x, 5))
    x[4] = torch.nan
    one_rig.check(lambda: torch.histc(x, 5, 0, 4))
    if one_rig.simulate:
        one_rig.check_error(lambda: torch.histc(x, 5))
