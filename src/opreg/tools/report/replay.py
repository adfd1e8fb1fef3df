"""Time a workload's calls on this card, natively and as a plain `enable()` runs them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from opreg.core.plan import Decline
from opreg.formats.workload.calls import RecordedCall
from opreg.runtime.profile import Profile
from opreg.runtime.variants import wait_for_kernels
from opreg.tools.bench.budget import Budget
from opreg.tools.bench.clock import Clock
from opreg.tools.rebuild.calls import UNUSABLE, cause, op_of, rebuild, scope_of, settings_of
from opreg.tools.rebuild.plans import plan_all
from opreg.tools.tune.warmup import warm_up

REPEATS, ROUNDS = 7, 3
HOST_CALLS_US = 1000  # of device time, that one round on the host may queue
LAUNCH_BYTES = 2**23  # what a card moves in the time of one launch
BY_SIZE = ("at this size", "(class ")  # in the reasons that thresholds give
OUT_OF_TIME = "the time budget ran out"


class Cost(NamedTuple):
    """In µs."""

    device: float
    host: float


class Timed(NamedTuple):
    call: RecordedCall
    native: Cost  # of all its `count` calls
    ours: Cost
    takes_a_kernel: bool

    @property
    def on_kernels(self) -> int:
        return self.call.count * self.takes_a_kernel

    def share_of(self, part: RecordedCall) -> Timed:
        share = part.count / self.call.count
        native, ours = (Cost(c.device * share, c.host * share) for c in (self.native, self.ours))
        return Timed(part, native, ours, self.takes_a_kernel)


class Replay(NamedTuple):
    card: str
    timed: list[Timed]
    left_out: Counter[str]  # calls, by cause


def replay(
    calls: Sequence[RecordedCall],
    profile: Profile,
    configs: Path | None,
    clock: Clock,
    seconds: float,
) -> Replay:
    """The calls that are likely to cost most come first. Compiling is not counted in `seconds`.

    `profile` is that of an unforced scope with these `configs`.
    """
    parts = defaultdict(list)  # a call is recorded once for each way that it went
    for call in filter(attrgetter("count"), calls):
        alike = replace(call, path="native", reason="", shape_class="").identity()
        parts[alike, _could_take_a_kernel(call)].append(call)
    wholes = [(_whole(each), each) for each in parts.values()]
    wholes.sort(key=lambda each: -each[0].count * (each[0].bytes + LAUNCH_BYTES))
    calls = [whole for whole, _ in wholes]
    plans = plan_all(filter(_could_take_a_kernel, calls), profile, clock.device).calls
    plans = [(call, planned) for call, planned in plans if planned.takes_a_kernel]
    warm_up(profile.device(clock.device), plans, force=False)
    planned_for_kernels = {id(call) for call, _ in plans}

    timer, budget = _Timer(profile, configs, clock), Budget(seconds)
    result = Replay(profile.card_of(clock.device), [], Counter())
    for call, its_parts in tqdm(wholes, "replaying", unit="call"):
        try:
            if budget.left <= 0:
                raise Decline(OUT_OF_TIME)
            with settings_of(call):
                timed = timer.time(call, id(call) in planned_for_kernels)
            result.timed.extend(map(timed.share_of, its_parts))
        except UNUSABLE as error:
            result.left_out[cause(error)] += call.count
    return result


def _whole(parts: Sequence[RecordedCall]) -> RecordedCall:
    count, similar = sum(each.count for each in parts), sum(each.similar for each in parts)
    return replace(parts[0], count=count, similar=similar)


def _could_take_a_kernel(call: RecordedCall) -> bool:
    """Tuning moves thresholds. Any other reason for going native is taken to stand."""
    return call.path == "triton" or any(part in call.reason for part in BY_SIZE)


class _Timer:
    def __init__(self, profile: Profile, configs: Path | None, clock: Clock) -> None:
        self.clock = clock
        self.profile = profile
        self.scope = partial(scope_of, profile, configs=configs)
        self.events = clock.device_time(lambda: None, 31)

    def time(self, recorded: RecordedCall, takes_a_kernel: bool) -> Timed:
        op = op_of(recorded, self.profile.ops)
        if any(tensor.on_host and tensor.shape for tensor in recorded.tensors):
            raise Decline("a tensor is on the CPU")
        call = rebuild(recorded, op, self.clock.device).run
        natively, patched = partial(self.scope, None), partial(self.scope, op.name)
        with natively():
            native_device = self._on_device(call)

        our_device = native_device
        if takes_a_kernel:
            with patched():
                call()  # which may go native while the cached kernel is found
                wait_for_kernels()
                our_device = self._on_device(call)

        loop, hosts = [call] * max(2, min(20, int(HOST_CALLS_US / native_device))), [inf, inf]
        if not _could_take_a_kernel(recorded) and self._is_supported(recorded):
            # The reason, such as overlap or `exclude`, is not in the rebuilt call.
            patched = natively
        for _ in range(ROUNDS):  # by turns, as the host's speed drifts
            for side, scope in enumerate((natively, patched)):
                with scope():
                    hosts[side] = min(hosts[side], self.clock.host_time(loop))

        count = recorded.count
        native = Cost(count * native_device, count * hosts[0])
        ours = Cost(count * our_device, count * hosts[1])
        return Timed(recorded, native, ours, takes_a_kernel)

    def _is_supported(self, call: RecordedCall) -> bool:
        return bool(plan_all([call], self.profile, self.clock.device).calls)

    def _on_device(self, call: Callable[[], object]) -> float:
        return max(1, self.clock.device_time(call, REPEATS) - self.events)
