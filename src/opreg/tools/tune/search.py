"""Check and time a call's candidate configs. Every kind of tuning by command is built on this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from itertools import product
from math import inf
from typing import Any, NamedTuple

import torch

from opreg.core.describe import describe
from opreg.core.device import CompileError, Device
from opreg.core.op import Entry
from opreg.core.plan import Config, Decline, Launch
from opreg.runtime.checks.compare import mismatch
from opreg.runtime.checks.rounding import rerunning
from opreg.runtime.planned import Planned, plan_call
from opreg.runtime.prepared import Prepared
from opreg.runtime.profile import Profile
from opreg.runtime.samples import Case, all_workloads
from opreg.tools.bench.clock import Timer
from opreg.tools.bench.peers import entry_point
from opreg.tools.rebuild.calls import Runnable, cause, scope_of

REPEATS = 15

Sample = Callable[[int], Case]
Judge = Callable[[Any], str | None]


class Problem(NamedTuple):
    """A call with its arguments on the device, and its plan."""

    call: Runnable
    planned: Planned

    def runner(self, config: Config, device: Device | None = None) -> Callable[[], Any]:
        """The call on this config's kernel, whatever its size. Raises if there is none."""
        call, target = self.call.fresh(), self.planned.target_with(config)
        target = target._replace(device=device or target.device)
        planned = self.planned
        planned = plan_call(planned.op, target, planned.args, planned.kwargs)
        prepared = Prepared(planned.plan, target.device, planned.written_with, planned.resizes)
        addresses: list[int] = []
        describe((*call.args, *call.kwargs.values()), addresses)
        addresses += addresses[: call.inplace]

        def run() -> Any:  # which keeps all the copies alive
            written = call.args[0] if call.inplace else call.kwargs.get("out")
            return prepared.run(addresses.copy(), written)

        return run


@dataclass(frozen=True)
class Search:
    profile: Profile
    clock: Timer
    say: Callable[[str], None]

    @property
    def device(self) -> Device:
        return self.profile.device(self.clock.device)

    def problems(
        self, samples: Iterable[Sample], sizes: Sequence[int], chosen: Mapping[str, Entry]
    ) -> Iterator[Problem]:
        """Those that have something to launch, planned with the configs chosen so far."""
        for sample, size in product(samples, sizes):
            case = sample(size)
            call = _runnable(case, args := case.arguments(self.clock.device))
            target = self.profile.target(op := self.profile.ops[case.op], self.clock.device)
            target.entries.update(chosen)
            try:
                planned = case.planned(op, target, args)
            except Decline:
                continue
            yield Problem(call, planned)

    def times(self, problem: Problem, configs: Sequence[Config]) -> list[float]:
        """Of each config; infinite for one that does not compile, or whose result is wrong."""
        judge = self._judge(problem)
        return [
            self.time(problem, config) if self._works(problem, config, judge) else inf
            for config in configs
        ]

    def time(self, problem: Problem, config: Config) -> float:
        """Of a config that is known to work."""
        return self.clock.device_time(problem.runner(config), REPEATS)

    def _works(self, problem: Problem, config: Config, judge: Judge) -> bool:
        try:
            run = problem.runner(config, _poisoning(problem.planned.target.device))
            if wrong := judge(run()):
                raise Decline(wrong)
        except (CompileError, Decline) as error:
            name = f"{problem.planned.op.name} {problem.planned.plan.shape_class}"
            self.say(f"{name}: skipping {config}: {cause(error)}")
            return False
        return True

    def _judge(self, problem: Problem) -> Judge:
        call, profile = problem.call, self.profile

        def natively(*args: Any, **kwargs: Any) -> Any:
            if call.native is not None:
                return call.native(*args, **kwargs)
            with scope_of(profile, None):
                return call.function(*args, **kwargs)

        fresh, op = call.fresh(), problem.planned.op
        native = natively(*fresh.args, **fresh.kwargs)
        rerun = rerunning(natively, call.args, call.kwargs)
        return lambda ours: mismatch(
            call.compared(ours), native, call.args, rerun, op.exact, op.ambiguous, op
        )


def samples_of(profile: Profile, names: Iterable[str]) -> list[Sample]:
    """Those of these ops and of their families, whose members share their configs."""
    wanted = {profile.ops[name].config_name for name in names}
    return [
        sample
        for workloads in all_workloads().values()
        for sample in workloads.samples
        if profile.ops[sample(2**20).op].config_name in wanted
    ]


def launches_of(planned: Planned, configs: Iterable[Config]) -> Iterator[Launch]:
    """What `Search.times` will launch, so that it can be compiled ahead and in parallel."""
    for config in configs:
        with suppress(Decline):
            yield from planned.plan_with(config).launches


def _runnable(case: Case, args: Sequence[Any]) -> Runnable:
    def positional(function: Callable[..., Any]) -> Callable[..., Any]:
        return (lambda *args, **_: function(*args)) if case.keywords else function

    ours, native = positional(entry_point(case)), positional(case.function)
    args, kwargs = case.for_planner(args)
    return Runnable(case.name, ours, args, kwargs, case.inplace, native, case.compared)


def _poisoning(device: Device) -> Device:
    """Allocates NaNs and -1s. Otherwise a result may be found where the last candidate left it."""

    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        tensor = device.empty(shape, strides, dtype)
        tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(0xFF)
        return tensor

    poisoning = copy(device)
    poisoning.empty = empty  # type: ignore[method-assign]
    return poisoning
