"""Plain `opreg tune`: choose each class's config and thresholds on opreg's own samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import inf, log
from pathlib import Path

from tqdm import tqdm

from opreg.core.op import Entry
from opreg.core.plan import Config, Launch
from opreg.formats.config.writer import save
from opreg.runtime.profile import Profile
from opreg.runtime.variants import variants_of
from opreg.tools.bench.clock import Timer
from opreg.tools.tune.output import check_output
from opreg.tools.tune.race import LADDER, Race, crossovers, racing
from opreg.tools.tune.search import Problem, Sample, Search, launches_of

# Of a result: well past L2 with its inputs, yet short enough to show tails.
TUNING_SIZE = 48 * 2**20


class Family:
    """The ops that share configs, or one that has its own."""

    def __init__(self, name: str, search: Search) -> None:
        self.name = name
        self.search = search
        self.samples: list[Sample] = []
        self.chosen: dict[str, Entry] = {}
        self.hopeless: list[str] = []  # classes in which no candidate works
        self._candidates: dict[str, list[Config]] = {}

    def candidate_launches(self, size: int) -> Iterator[Launch]:
        for problem in self._problems([size]):
            yield from launches_of(problem.planned, self._configs_for(problem))

    def chosen_launches(self, sizes: Sequence[int]) -> Iterator[Launch]:
        return (launch for each in self._problems(sizes) for launch in each.planned.plan.launches)

    def choose_configs(self, size: int) -> None:
        """Keep each class's best config by geometric mean."""
        scores: dict[str, list[float]] = {}
        for problem in self._problems([size]):
            op, shape_class = problem.planned.op, problem.planned.plan.shape_class
            configs = self._configs_for(problem)
            times = self.search.times(problem, configs)
            totals = scores.get(shape_class, [0.0] * len(times))
            scores[shape_class] = [total + log(t) for total, t in zip(totals, times, strict=True)]
            best = f"{min(times):.1f} µs with {configs[times.index(min(times))]}"
            self.search.say(f"{shape_class}: {op.name} {problem.call.name}: {best}")
        for shape_class, totals in scores.items():
            if min(totals) == inf:
                self.hopeless.append(f"{self.name} {shape_class}")
            else:
                config = self._candidates[shape_class][totals.index(min(totals))]
                self.chosen[shape_class] = Entry(config)

    def with_crossovers(self, ladder: Sequence[int]) -> dict[str, dict[str, Entry]]:
        """The chosen entries with their `native_below` and `native_above`, under the family's name.

        Native's kernels differ between the ops of a family, so each that was raced has its own too.
        """
        ops = self.search.profile.ops.values()
        patched = any(op.overloads for op in ops if op.config_name == self.name)
        races: dict[tuple[str, str], list[Race]] = defaultdict(list)
        with racing(self.search, self.name, self.chosen) as race:
            for problem in self._problems(ladder):
                if (plan := problem.planned.plan).shape_class in self.chosen:
                    result = race(problem).as_race(plan.size, patched)
                    for name in dict.fromkeys([self.name, problem.planned.op.name]):
                        races[name, plan.shape_class].append(result)
        tables = {self.name: dict(self.chosen)}
        for (name, shape_class), each in races.items():
            entry = crossovers(each)._replace(config=self.chosen[shape_class].config)
            if patched:  # nothing says that it wins on calls smaller than any that was raced
                least = min(result.size for result in each) // 2
                entry = entry._replace(native_below=max(entry.native_below, least))
            tables.setdefault(name, {})[shape_class] = entry
        return tables

    def _problems(self, sizes: Sequence[int]) -> Iterator[Problem]:
        return self.search.problems(self.samples, sizes, self.chosen)

    def _configs_for(self, problem: Problem) -> list[Config]:
        """The same for all of a family's ops, so that their times can be added up."""
        planned = problem.planned
        return self._candidates.setdefault(planned.plan.shape_class, planned.entry.configs_to_try())


def tune(
    profile: Profile,
    samples: Sequence[Sample],
    clock: Timer,
    output: Path,
    say: Callable[[str], None],
    size: int = TUNING_SIZE,
    ladder: tuple[int, ...] = LADDER,
) -> None:
    """The file is rewritten after each op or family, and keeps what it held for others."""
    search, card = Search(profile, clock, say), profile.card_of(clock.device)
    check_output(profile, output, card, say)
    by_name: dict[str, Family] = {}
    for sample in samples:
        name = profile.ops[sample(size).op].config_name
        by_name.setdefault(name, Family(name, search)).samples.append(sample)
    families, prepare = by_name.values(), variants_of(search.device).compile_all

    prepare(x for each in tqdm(families, "compiling") for x in each.candidate_launches(size))
    for family in tqdm(families, "timing candidates"):
        family.choose_configs(size)
    prepare(x for each in tqdm(families, "compiling") for x in each.chosen_launches(ladder))
    for family in tqdm(families, "racing native"):
        for owner, entries in family.with_crossovers(ladder).items():
            save(output, profile.backend.name, card, owner, entries)
    if hopeless := [name for family in families for name in family.hopeless]:
        raise RuntimeError(f"no candidate works for {', '.join(hopeless)}; {output} has the rest")
