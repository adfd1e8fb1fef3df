"""Race a kernel against handing the call back, through the patches that users get."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from math import log
from pathlib import Path
from typing import NamedTuple

from opreg.core.op import Entry
from opreg.formats.config.writer import save
from opreg.runtime.autotune import NOISE
from opreg.tools.bench.clock import Timer
from opreg.tools.rebuild.calls import scope_of
from opreg.tools.tune.search import Problem, Search

LADDER = tuple(4**n for n in range(6, 15))  # 4 KiB to 256 MiB
HOST_BOUND = 500  # µs of device time, past which no host is slower
REPEATS = 5
# A program that keeps the card busy gains nothing from a faster host. So a patched op must take
# under this share of native's time on the device alone.
PATCH_MARGIN = 0.99


class Race(NamedTuple):
    size: int
    ours: float
    native: float


class Costs(NamedTuple):
    """What a call adds to a program, in µs: the host's time or the device's, if that is longer."""

    ours: float
    native: float
    native_on_device: float

    def as_race(self, size: int, patched: bool) -> Race:
        if patched:
            return Race(size, self.ours, self.native_on_device * PATCH_MARGIN)
        return Race(size, self.ours, self.native * NOISE)


@contextmanager
def racing(
    search: Search, name: str, entries: Mapping[str, Entry]
) -> Iterator[Callable[[Problem], Costs]]:
    """A function that races problems of the op or family `name`, on these entries' configs."""
    profile, clock = search.profile, search.clock
    with tempfile.TemporaryDirectory() as folder:
        configs = Path(folder, "hand-back.yaml")
        hand_back = {each: Entry(e.config, use="native") for each, e in entries.items()}
        save(configs, profile.backend.name, profile.card_of(clock.device), name, hand_back)

        def race(problem: Problem) -> Costs:
            op, call = problem.planned.op.name, problem.call.fresh().run
            with scope_of(profile, op, True, configs):
                ours, _ = _costs(clock, call)
            with scope_of(profile, op, False, configs):
                return Costs(ours, *_costs(clock, call))

        yield race


def _costs(clock: Timer, call: Callable[[], object]) -> tuple[float, float]:
    """To a program, and on the device alone."""
    device_time = clock.device_time(call, REPEATS)
    if device_time > HOST_BOUND:
        return device_time, device_time
    return max(device_time, min(clock.wall_time([call] * 20) for _ in range(3))), device_time


def crossovers(races: Sequence[Race]) -> Entry:
    """The `use` and the thresholds that lose least over these races."""
    sizes = sorted({race.size for race in races})

    def loss(entry: Entry) -> float:
        return sum(log(race.native if entry.why_native(race.size) else race.ours) for race in races)

    # On a tie the first wins. A kernel that never won is not expected to at a size beyond these.
    belows = [0, *[2 * size for size in sizes[:-1]]]
    # An upper bound also hands back every larger call, so a near tie among the largest sets none.
    lost = max((race.size for race in races if race.ours > race.native * NOISE**2), default=0)
    aboves = [None, *[size // 2 for size in reversed(sizes[1:]) if size <= lost]]
    pairs = [(low, high) for low, high in product(belows, aboves) if high is None or low <= high]
    return min(
        [Entry({}), Entry({}, use="native"), *[Entry({}, *each) for each in pairs]], key=loss
    )
