"""Find the sizes at which handing a call back is faster, through the patches that users get."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import log
from pathlib import Path
from typing import NamedTuple

import opreg
from opreg.bench.clock import Clock
from opreg.bench.peers import entry_point
from opreg.core.op import Entry
from opreg.runtime.autotune import NOISE
from opreg.settings.writer import save
from opreg.tune.search import Search

LADDER = tuple(4**n for n in range(6, 15))  # 4 KiB to 256 MiB
ALWAYS = 2**62
HOST_BOUND = 500  # µs of device time, past which no host is slower
REPEATS = 5
# The gate hands back for next to nothing, while a kernel is planned for each new size, and a model
# calls it only a few dozen times at that size. So it must save this share of native's device time,
# and these µs besides.
PATCH_MARGIN, PATCH_HANDICAP = 0.99, 5.0


class Race(NamedTuple):
    size: int
    ours: float
    native: float


def with_crossovers(search: Search, ladder: Sequence[int]) -> dict[str, dict[str, Entry]]:
    """The chosen entries with their `native_below` and `native_above`, under the search's name.

    Native's kernels differ between the ops of a family, so each op that was raced has its own too.
    """
    profile = search.profile
    card = profile.device(search.clock.device).name
    patched = any(op.overloads for op in profile.ops.values() if op.config_name == search.name)
    races: dict[tuple[str, str], list[Race]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        configs = Path(folder, "hand-back.yaml")
        hand_back = {name: Entry(entry.config, ALWAYS) for name, entry in search.chosen.items()}
        save(configs, profile.backend.name, card, search.name, hand_back)
        scope = partial(
            opreg.use, backend=profile.backend.name, simulate=profile.simulate, configs=configs
        )
        for case, args, op, _, plan in search.problems(ladder):
            if plan.shape_class in search.chosen:
                call, clock = partial(entry_point(case), *args), search.clock
                with scope(include=[op.name], force=True):
                    ours = _cost(clock, call)
                with scope(include=[op.name], force=False):
                    if patched:
                        native = clock.device_time(call, REPEATS) * PATCH_MARGIN
                        ours += PATCH_HANDICAP
                    else:
                        native = _cost(clock, call) * NOISE
                for name in dict.fromkeys([search.name, op.name]):
                    races[name, plan.shape_class].append(Race(plan.size, ours, native))
    tables = {search.name: dict(search.chosen)}
    for (name, shape_class), each in races.items():
        config = search.chosen[shape_class].config
        below, above = crossovers(each)
        if patched:  # nothing says that it wins on calls smaller than any that was raced
            below = max(below, min(race.size for race in each) // 2)
        tables.setdefault(name, {})[shape_class] = Entry(config, below, above)
    return tables


def _cost(clock: Clock, call: Callable[[], object]) -> float:
    """What a call adds to a program: the host's time or the device's, whichever is longer."""
    device_time = clock.device_time(call, REPEATS)
    if device_time > HOST_BOUND:
        return device_time
    return max(device_time, min(clock.wall_time([call] * 20) for _ in range(3)))


def crossovers(races: Sequence[Race]) -> tuple[int, int | None]:
    """The `native_below` and `native_above` that lose least over these races."""
    sizes = sorted({race.size for race in races})

    def loss(bounds: tuple[int, int | None]) -> float:
        entry = Entry({}, *bounds)
        return sum(log(race.native if entry.why_native(race.size) else race.ours) for race in races)

    # On a tie the first wins. A kernel that never won is not expected to at a size beyond these.
    belows = [0, *[2 * size for size in sizes[:-1]]]
    aboves = [None, *[size // 2 for size in reversed(sizes[1:])]]
    ranges = [(low, high) for low, high in product(belows, aboves) if high is None or low <= high]
    return min([(0, None), (ALWAYS, None), *ranges], key=loss)
