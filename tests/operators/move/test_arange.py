"""arange, whose only tensor is the one that it resizes and fills."""

import pytest
import torch
from planted import first_use

import opreg
from opreg.runtime.decide import Decider

pytestmark = pytest.mark.only("arange")


@pytest.mark.parametrize(
    "bounds", [(2100,), (2**40, 2**40 - 99, -7), (5, 5), (False, 3, True)], ids=str
)
def test_integers(rig, bounds):
    expected = torch.arange(*bounds, device=rig.device)
    with rig.use(), opreg.record() as log:
        assert torch.equal(torch.arange(*bounds, device=rig.device), expected)
    assert [row.path for row in log.rows] == ["triton"]


def test_values_near_zero_keep_their_digits(one_rig):
    ours = one_rig.run(lambda: torch.arange(-100, 1, 0.1, device=one_rig.device))
    exact = torch.arange(-100, 1, 0.1, dtype=torch.float64)
    torch.testing.assert_close(ours.cpu().double(), exact, rtol=2e-7, atol=1e-12)


def test_the_first_use_is_checked(one_rig):
    with first_use(one_rig) as failures, opreg.record() as log:
        found = torch.arange(3, 9, device=one_rig.device)
    assert (found.tolist(), failures, log.rows[0].path) == ([*range(3, 9)], [], "triton")


def test_a_new_length_is_not_planned(one_rig, monkeypatch):
    plans, decide = [], Decider.decide
    monkeypatch.setattr(Decider, "decide", lambda *args: plans.append(1) or decide(*args))
    for end in range(20, 24):
        found = one_rig.run(lambda: torch.arange(end - 9, 2 * end, device=one_rig.device))  # noqa: B023
        assert found.tolist() == [*range(end - 9, 2 * end)]
    assert len(plans) <= 1
