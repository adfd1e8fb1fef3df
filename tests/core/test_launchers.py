"""What reaches CUDA and HIP when a loaded kernel is launched."""

from ctypes import c_int32, c_int64

import pytest
import torch
from every_op import arguments_of, every_plan, flat, made_up_addresses, words_with
from gpu_library import Arrival, Card
from ranks import run
from rig import CARD
from sampled import meta

from opreg.core import compiler
from opreg.core.arguments import grid_of
from opreg.core.describe import specs_of
from opreg.core.faults import can_fault
from opreg.core.kernel_names import kernel_name
from opreg.runtime.profile import profile_for

pytestmark = pytest.mark.skipif(CARD is not None, reason="the real library would be loaded")

CUDA = torch.device("cuda", 0)
# Between them: tuples of pointers and of scalars, an assertion, chains, and shared memory.
PLANS = [("cat", "aligned"), ("gather", "sparse"), ("embedding_dense_backward", "sum_table")]
HUGE = meta(2**16 + 8, 2**16)


def launches_for(card):
    profile = profile_for(card.backend, False, True, None)
    plans, _ = every_plan(profile, CUDA)
    launches = [launch for key in PLANS for launch in plans[key].launches]
    lines = meta(999, 2**14, dtype=torch.float32)
    for name, args in [("add", (HUGE, HUGE)), ("scatter_add", (lines, 1, lines.long(), lines))]:
        op = profile.ops[name]
        launches += op.plan(profile.target(op, CUDA), *specs_of(args, [])).launches
    return profile.device(CUDA), launches


def types_of(launch):
    integer = c_int64 if launch.wide else c_int32
    return [c_int64] * len(flat(launch.pointers)) + [integer] * len(flat(launch.scalars))


def check_launches(vendor, folder):
    card, addresses = Card(vendor, folder), made_up_addresses()
    device, launches = launches_for(card)
    for launch in launches:
        launcher, card.types = device.load(launch), types_of(launch)
        compiled = compiler.compile_launch(launch, compiler.current_target())
        assert compiled.metadata.shared >= launch.constants.get("shared_bytes", 0)
        assert ("tt.assert" in compiled.asm["ttir"]) == can_fault(launch)
        for card.stream in (0x57AEA, 0x7F00_0000_0010):
            launcher(grid_of(launch), words_with(launch, addresses))
            expected = Arrival(
                kernel_name(launch),
                [launch.programs, 1, 1],
                [launch.constants["num_warps"] * (32 if vendor == "nvidia" else 64), 1, 1],
                compiled.metadata.shared,
                card.stream,
                launch.constants.get("launch_pdl", False),
                arguments_of(launch, addresses),
            )
            assert card.arrivals == [expected], (card.arrivals, expected)
            card.arrivals.clear()
    assert {launch.wide for launch in launches} == {False, True}
    if vendor == "nvidia":
        assert any(launch.constants.get("launch_pdl") for launch in launches)
        assert any(launch.constants.get("shared_bytes") for launch in launches)

    # As a plug-in with a recent fork of Triton and no assertions does it.
    launch = next(filter(can_fault, launches))
    card.types = [*types_of(launch), c_int64]
    start = compiler.load_through_driver(launch, True, int)
    start((7, 1, 1), words_with(launch, addresses), faults=2**41)
    assert card.arrivals[0].arguments == [*arguments_of(launch, addresses), 2**41]


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_the_library_gets_what_the_plan_says(vendor, tmp_path):
    run(0, check_launches, vendor, tmp_path)
