"""Measure an op's candidate configs, and the sizes at which native is faster."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from math import inf, log
from typing import Any, NamedTuple

import torch

from opreg.bench.case import Case
from opreg.bench.clock import Clock
from opreg.core.describe import specs_of
from opreg.core.device import CompileError
from opreg.core.op import Entry, Op, Target
from opreg.core.plan import Config, Decline, Launch, Plan
from opreg.runtime.autotune import NOISE
from opreg.runtime.planner import Planner
from opreg.runtime.router import Router
from opreg.runtime.trial import agrees

# Of a result: well past L2 with its inputs, yet short enough to show tails.
TUNING_SIZE = 48 * 2**20
LADDER = tuple(4**n for n in range(6, 15))  # 4 KiB to 256 MiB

Sample = Callable[[int], Case]


class Race(NamedTuple):
    size: int
    ours: float
    native: float


class Search:
    def __init__(self, op: Op, target: Target, clock: Clock, say: Callable[[str], None]) -> None:
        self.op = op
        self.device = target.device
        self.entries = dict(target.entries)
        self.target = Target(self.device, self.entries)
        self.clock = clock
        self.say = say

    def launches(self, samples: Iterable[Sample], size: int) -> Iterator[Launch]:
        """What `choose_configs` will launch, so that it can be compiled ahead and in parallel."""
        for sample in samples:
            args = sample(size).arguments(self.device.device)
            shape_class = self._plan(args, self.target).shape_class
            for config in self._candidates(shape_class):
                candidate = self.target.with_entry(shape_class, Entry(config))
                yield from self._plan(args, candidate).launches

    def choose_configs(self, samples: Iterable[Sample], size: int) -> list[str]:
        """Keep each class's best config by geometric mean. Returns the classes measured."""
        scores: dict[str, list[float]] = {}
        for case in (sample(size) for sample in samples):
            args = case.arguments(self.device.device)
            expected = case.function(*args)
            shape_class = self._plan(args, self.target).shape_class
            candidates = self._candidates(shape_class)
            times = [self._try(case, args, expected, shape_class, each) for each in candidates]
            totals = scores.get(shape_class, [0.0] * len(times))
            scores[shape_class] = [total + log(t) for total, t in zip(totals, times, strict=True)]
            best = candidates[times.index(min(times))]
            self.say(f"{shape_class}: {case.name}: {min(times):.1f} µs with {best}")
        for shape_class, totals in scores.items():
            if min(totals) == inf:
                raise RuntimeError(f"no candidate for {self.op.name} {shape_class} works")
            best = self._candidates(shape_class)[totals.index(min(totals))]
            self.entries[shape_class] = self.entries[shape_class]._replace(config=best)
        return list(scores)

    def find_crossovers(self, samples: Iterable[Sample], ladder: Sequence[int]) -> None:
        races: dict[str, list[Race]] = defaultdict(list)
        for sample, size in product(samples, ladder):
            case = sample(size)
            args = case.arguments(self.device.device)
            plan = self._plan(args, self.target)
            handed_back = Entry(self.entries[plan.shape_class].config, native_below=2**62)
            ours = self._router(case, self.target, force=True)
            native = self._router(
                case, self.target.with_entry(plan.shape_class, handed_back), force=False
            )
            costs = [self._cost(partial(router.route, *args)) for router in (ours, native)]
            races[plan.shape_class].append(Race(plan.size, *costs))
        for shape_class, each in races.items():
            below, above = crossovers(each)
            entry = self.entries[shape_class]
            self.entries[shape_class] = entry._replace(native_below=below, native_above=above)

    def _candidates(self, shape_class: str) -> list[Config]:
        return self.entries[shape_class].configs_to_try()

    def _plan(self, args: Sequence[Any], target: Target) -> Plan:
        return self.op.plan(target, *specs_of(args, []))

    def _router(self, case: Case, target: Target, force: bool) -> Router:
        return Router(Planner(self.op, "tuning", force, lambda _: target), case.function)

    def _try(
        self, case: Case, args: Sequence[Any], expected: Any, shape_class: str, config: Config
    ) -> float:
        candidate = self.target.with_entry(shape_class, Entry(config))
        router = self._router(case, candidate, force=True)
        try:
            self.device.admit(self._plan(args, candidate))
            result = router.route(*args)
            # Comparing on the device first saves most of the search's time.
            if not (torch.equal(result, expected) or agrees(result, expected, self.op.exact)):
                raise Decline("its result differs from native")
        except (CompileError, Decline) as error:
            self.say(f"{shape_class}: skipping {config}: {str(error).splitlines()[0]}")
            return inf
        return self.clock.device_time(partial(router.route, *args), repeats=31)

    def _cost(self, call: Callable[[], object]) -> float:
        """What a call adds to a program: the host's time or the device's, whichever is longer."""
        device_time = self.clock.device_time(call, repeats=5)
        return max(device_time, min(self.clock.wall_time([call] * 20) for _ in range(3)))


def crossovers(races: Sequence[Race]) -> tuple[int, int | None]:
    """The `native_below` and `native_above` that lose least over these races."""
    sizes = sorted({race.size for race in races})

    def loss(bounds: tuple[int, int | None]) -> float:
        entry = Entry({}, *bounds)
        return sum(
            log(race.native * NOISE if entry.why_native(race.size) else race.ours) for race in races
        )

    # On a tie the first wins: the one that hands back least.
    belows = [0, *[2 * size for size in sizes]]
    aboves = [None, *[size // 2 for size in reversed(sizes)]]
    return min(product(belows, aboves), key=loss)
