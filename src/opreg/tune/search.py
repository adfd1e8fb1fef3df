"""Measure the candidate configs of an op, or of a family, and choose one for each class."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import product
from math import inf, log
from typing import Any, NamedTuple

import torch

from opreg.bench.case import Case
from opreg.bench.clock import Clock
from opreg.core.device import CompileError, Device
from opreg.core.op import Entry, Op, Target
from opreg.core.plan import Config, Decline, Launch, Plan
from opreg.runtime.planner import Planner
from opreg.runtime.profile import Profile
from opreg.runtime.router import Router

# Of a result: well past L2 with its inputs, yet short enough to show tails.
TUNING_SIZE = 48 * 2**20

Sample = Callable[[int], Case]


class Problem(NamedTuple):
    """A sample at one size, with its arguments on the device."""

    case: Case
    args: Sequence[Any]
    op: Op
    target: Target
    plan: Plan

    def plan_with(self, config: Config) -> Plan:
        return self.case.plan(self.op, self._target_with(config), self.args)

    def call(self, config: Config, device: Device) -> Callable[[], Any]:
        target = self._target_with(config)._replace(device=device)
        planner = Planner(self.op, "tuning", True, lambda _: target)
        router = Router(planner, _refuse, self.case.inplace)
        return partial(router.route, *self.case.fresh(self.args), **self.case.keywords)

    def _target_with(self, config: Config) -> Target:
        return self.target.with_entry(self.plan.shape_class, Entry(config))


class Search:
    def __init__(
        self, name: str, profile: Profile, clock: Clock, say: Callable[[str], None]
    ) -> None:
        self.name = name
        self.profile = profile
        self.clock = clock
        self.say = say
        self.samples: list[Sample] = []
        self.chosen: dict[str, Entry] = {}
        self.hopeless: list[str] = []  # classes in which no candidate works
        self._candidates: dict[str, list[Config]] = {}

    def problems(self, sizes: Sequence[int]) -> Iterator[Problem]:
        """Those that have something to launch, planned with the configs chosen so far."""
        for sample, size in product(self.samples, sizes):
            case = sample(size)
            op, args = self.profile.ops[case.op], case.arguments(self.clock.device)
            target = self.profile.target(op, self.clock.device)
            target.entries.update(self.chosen)
            try:
                plan = case.plan(op, target, args)
            except Decline:
                continue
            if plan.launches:
                yield Problem(case, args, op, target, plan)

    def candidate_launches(self, size: int) -> Iterator[Launch]:
        """What `choose_configs` will launch, so that it can be compiled ahead and in parallel."""
        for problem in self.problems([size]):
            for config in self._configs_for(problem):
                with suppress(Decline):
                    yield from problem.plan_with(config).launches

    def chosen_launches(self, sizes: Sequence[int]) -> Iterator[Launch]:
        return (launch for problem in self.problems(sizes) for launch in problem.plan.launches)

    def choose_configs(self, size: int) -> None:
        """Keep each class's best config by geometric mean."""
        scores: dict[str, list[float]] = {}
        for problem in self.problems([size]):
            case, shape_class = problem.case, problem.plan.shape_class
            judge = case.judge(problem.args, problem.op.exact)
            configs = self._configs_for(problem)
            times = [self._try(problem, config, judge) for config in configs]
            totals = scores.get(shape_class, [0.0] * len(times))
            scores[shape_class] = [total + log(t) for total, t in zip(totals, times, strict=True)]
            best = configs[times.index(min(times))]
            self.say(f"{shape_class}: {case.op} {case.name}: {min(times):.1f} µs with {best}")
        for shape_class, totals in scores.items():
            if min(totals) == inf:
                self.hopeless.append(f"{self.name} {shape_class}")
            else:
                config = self._candidates[shape_class][totals.index(min(totals))]
                self.chosen[shape_class] = Entry(config)

    def _configs_for(self, problem: Problem) -> list[Config]:
        """The same for all of a family's ops, so that their times can be added up."""
        shape_class = problem.plan.shape_class
        configs = problem.target.entries[shape_class].configs_to_try()
        return self._candidates.setdefault(shape_class, configs)

    def _try(self, problem: Problem, config: Config, judge: Callable[[Any], str | None]) -> float:
        device = problem.target.device
        try:
            device.admit(problem.plan_with(config))
            if wrong := judge(problem.call(config, _poisoning(device))()):
                raise Decline(wrong)
        except (CompileError, Decline) as error:
            reason = str(error).splitlines()[0]
            self.say(f"{problem.plan.shape_class}: skipping {config}: {reason}")
            return inf
        return self.clock.device_time(problem.call(config, device), repeats=15)


def _refuse(*_args: Any, **_kwargs: Any) -> None:
    raise Decline("the call went native")


def _poisoning(device: Device) -> Device:
    """Allocates NaNs and -1s. Otherwise a result may be found where the last candidate left it."""

    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        tensor = device.empty(shape, strides, dtype)
        tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(0xFF)
        return tensor

    poisoning = copy(device)
    poisoning.empty = empty  # type: ignore[method-assign]
    return poisoning
