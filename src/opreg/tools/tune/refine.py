"""Change one class's entry only as far as a workload's calls prove it better.

A config and its thresholds also govern shapes that the workload lacks. opreg's own samples of the
class stand for those, and a change that slows one of them is not made.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, product
from math import inf
from typing import NamedTuple

from opreg.core.op import Entry
from opreg.core.plan import Config, Decline
from opreg.formats.workload.calls import RecordedCall
from opreg.runtime.autotune import NOISE
from opreg.runtime.planned import Planned
from opreg.tools.rebuild.calls import rebuild, settings_of
from opreg.tools.tune.race import Costs, racing
from opreg.tools.tune.search import Problem, Search, samples_of

TICK = 0.5  # µs; events cannot tell times apart more finely
ROUNDS = 3  # a change must be better in each
CHALLENGERS = 3
SAMPLES_AT_A_SIZE = 4


class Group(NamedTuple):
    """Recorded calls of about one size, on the same kernels. One is measured for all."""

    call: RecordedCall
    planned: Planned
    weight: float  # how many of that call they amount to
    smallest: int
    largest: int


class Outcome(NamedTuple):
    entry: Entry
    before: float  # µs, over all the calls
    after: float


def is_slower(time: float, other: float) -> bool:
    return time > other * NOISE + TICK


class Refinement:
    def __init__(self, search: Search, groups: Sequence[Group], ladder: Sequence[int]) -> None:
        self.search, self.groups, self.ladder = search, groups, ladder
        first = groups[0].planned
        self.op, self.shape_class, self.old = first.op, first.plan.shape_class, first.entry

    def run(self) -> Outcome:
        """Raises `Decline` if no candidate works."""
        old, configs = self.old, self.old.configs_to_try()
        times = []
        for group in self.groups:
            with self._problem(group) as problem:
                times.append(self.search.times(problem, configs))
        scores = [self._total(column) for column in zip(*times)]
        if min(scores) == inf:
            raise Decline("no candidate works")

        config, is_broken = configs[scores.index(min(scores))], scores[0] == inf
        if not is_broken:
            ranked = sorted(range(len(configs)), key=scores.__getitem__)[:CHALLENGERS]
            faster = [configs[n] for n in ranked if self._beats(scores[n], scores[0])]
            config = next(filter(self._is_better, faster), old.config)
        entry, rounds = self._with_thresholds(old._replace(config=config))
        if not is_broken and all(entry.why_native(g.planned.plan.size) for g in self.groups):
            entry = entry._replace(config=old.config)  # it would matter only to other shapes

        before, after = [], []
        for group, each, (costs, *_) in zip(self.groups, times, rounds):
            size, ours = group.planned.plan.size, each[configs.index(config)]
            was = ours if is_broken else each[0]
            before.append(costs.native_on_device if old.why_native(size) else was)
            after.append(costs.native_on_device if entry.why_native(size) else ours)
        return Outcome(entry, self._total(before), self._total(after))

    def _total(self, times: Sequence[float]) -> float:
        return sum(group.weight * time for group, time in zip(self.groups, times))

    def _beats(self, total: float, other: float) -> bool:
        calls = sum(group.weight for group in self.groups)
        return is_slower(other / calls, total / calls)

    def _is_better(self, config: Config) -> bool:
        """The fastest of many was also the luckiest, so it is timed again, by turns."""
        pair, times = (config, self.old.config), []
        for group in self.groups:
            with self._problem(group) as problem:
                times.append([self.search.time(problem, each) for each in pair * ROUNDS])
        totals = [self._total(column) for column in zip(*times)]
        if not all(map(self._beats, totals[::2], totals[1::2])):
            return False
        samples = self._samples(lambda size: not self.old.why_native(size))
        return not any(is_slower(*self.search.times(problem, pair)) for problem in samples)

    def _with_thresholds(self, entry: Entry) -> tuple[Entry, list[list[Costs]]]:
        """The thresholds that save the workload most, then harm least, then move least."""
        with racing(self.search, self.op.config_name, {self.shape_class: entry}) as race:
            rounds = []
            for group in self.groups:
                with self._problem(group) as problem:
                    rounds.append([race(problem) for _ in range(ROUNDS)])
            savings = [
                (size := g.planned.plan.size, g.weight * self._saving(size, each))
                for g, each in zip(self.groups, rounds)
            ]
            if not any(saving for _, saving in savings):
                return entry, rounds
            options = self._options(entry)
            unseen = [(p.planned.plan.size, race(p)) for p in self._samples(lambda _: True, entry)]

        def moves(option: Entry, size: int) -> bool:
            return bool(option.why_native(size)) != bool(entry.why_native(size))

        def rank(option: Entry) -> tuple[bool, float, int, int]:
            moved = [(bool(entry.why_native(s)), costs) for s, costs in unseen if moves(option, s)]
            return (
                any(is_slower(c.ours, c.native) for was_native, c in moved if was_native),
                -sum(saving or -TICK for size, saving in savings if moves(option, size)),
                sum(is_slower(c.native, c.ours) for was_native, c in moved if not was_native),
                sum(moves(option, 2**power) for power in range(40)),
            )

        return min(options, key=rank), rounds

    def _saving(self, size: int, rounds: Sequence[Costs]) -> float:
        """µs that a call gains on the other path; 0 unless every round shows a clear gain."""
        if not self.old.why_native(size):
            gains = [c.ours - c.native * NOISE - TICK for c in rounds]
        else:
            races = [c.as_race(size, bool(self.op.overloads)) for c in rounds]
            gains = [r.native / NOISE - r.ours * NOISE - TICK for r in races]
        return max(0, min(gains))

    def _options(self, entry: Entry) -> list[Entry]:
        """The entry, and those with a threshold at the edge of a group."""
        edges = sorted({edge for g in self.groups for edge in (g.smallest, g.largest + 1)})
        belows = [entry.native_below, *edges] if entry.use == "kernel" else edges
        aboves = [entry.native_above, *[edge - 1 for edge in reversed(edges)]]
        return [entry] + [
            entry._replace(use="kernel", native_below=below, native_above=above)
            for below, above in product(belows, aboves)
        ]

    def _samples(
        self, is_wanted: Callable[[int], bool], entry: Entry | None = None
    ) -> Iterator[Problem]:
        """Of the class, at each size. The op's own come before its family's."""
        samples = samples_of(self.search.profile, [self.op.name])
        samples.sort(key=lambda sample: sample(2**20).op != self.op.name)
        chosen = {self.shape_class: entry or self.old}
        for size in self.ladder:
            problems = self.search.problems(samples, [size], chosen)
            of_class = (p for p in problems if p.planned.plan.shape_class == self.shape_class)
            for problem in islice(of_class, SAMPLES_AT_A_SIZE):
                if is_wanted(problem.planned.plan.size):
                    yield problem

    @contextmanager
    def _problem(self, group: Group) -> Iterator[Problem]:
        """Built anew each time, so that only one call's tensors are held at once."""
        call = rebuild(group.call, self.op, self.search.clock.device)
        with settings_of(group.call):
            yield Problem(call, group.planned)
