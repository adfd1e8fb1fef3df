"""`opreg tune --workload`: refine the classes that a program uses, the most valuable first."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from opreg.core.op import Entry
from opreg.core.plan import Launch
from opreg.formats.config.writer import notes_in, save, versions
from opreg.formats.workload.calls import RecordedCall
from opreg.runtime.planned import Planned
from opreg.runtime.variants import variants_of
from opreg.tools.bench.budget import Budget, BudgetedClock, OutOfTime
from opreg.tools.rebuild.calls import UNUSABLE, cause
from opreg.tools.tune.race import LADDER
from opreg.tools.tune.refine import Group, Outcome, Refinement
from opreg.tools.tune.search import Search, launches_of

GROUPS = 8  # of a class, that are measured
BATCH = 16  # classes that are compiled together

Calls = Sequence[tuple[RecordedCall, Planned]]


class Task(NamedTuple):
    """The calls of one op in one shape class."""

    op: str
    shape_class: str
    calls: Calls

    def __str__(self) -> str:
        return f"{self.op} {self.shape_class}"

    def fingerprint(self) -> str:
        """Of all that a result rests on, so that a rerun knows which ones stand."""
        identities = sorted(call.identity() for call, _ in self.calls)
        basis = (identities, self.calls[0][1].entry.candidates, versions())
        return hashlib.sha256(repr(basis).encode()).hexdigest()[:8]

    def groups(self) -> list[Group]:
        def kind(planned: Planned) -> object:
            plan = planned.plan
            return plan.size.bit_length(), *[launch.variant for launch in plan.launches]

        alike = defaultdict(list)
        for each in self.calls:
            alike[kind(each[1])].append(each)
        groups = []
        for calls in sorted(alike.values(), key=_value, reverse=True)[:GROUPS]:
            call, planned = max(calls, key=lambda each: _value([each]))
            sizes = [each.plan.size for _, each in calls]
            weight = _value(calls) / _bytes(planned)
            groups.append(Group(call, planned, weight, min(sizes), max(sizes)))
        return groups


@dataclass
class Progress:
    tuned: list[tuple[Task, Outcome, str]] = field(default_factory=list)  # with what changed
    earlier: list[Task] = field(default_factory=list)  # done by another run
    failed: list[tuple[Task, str]] = field(default_factory=list)
    waiting: list[Task] = field(default_factory=list)


def tune_workload(
    search: Search, calls: Calls, output: Path, budget: Budget, ladder: Sequence[int] = LADDER
) -> Progress:
    """Each class is saved as it is finished, and those that the file has already are skipped."""
    progress, notes = Progress(), notes_in(output)
    for task in _tasks(calls):
        is_done = notes.get(str(task)) == task.fingerprint()
        (progress.earlier if is_done else progress.waiting).append(task)
    search = replace(search, clock=BudgetedClock(search.clock, budget))
    backend, card = search.profile.backend.name, search.profile.card_of(search.clock.device)

    bar = tqdm(list(progress.waiting), "tuning", unit="class", disable=not progress.waiting)
    for number, task in enumerate(budget.within(bar)):
        if number % BATCH == 0:
            bar.set_postfix_str("compiling")
            # Those that half the time does not reach compile when they are needed.
            variants_of(search.device).compile_all(
                budget.share(0.5).within(_launches(progress.waiting[:BATCH]))
            )
        bar.set_postfix_str(str(task))
        try:
            refinement = Refinement(search, task.groups(), ladder)
            outcome = refinement.run()
        except OutOfTime:
            break
        except UNUSABLE as error:
            progress.failed.append((task, cause(error)))
        else:
            entries, note = {task.shape_class: outcome.entry}, {str(task): task.fingerprint()}
            save(output, backend, card, task.op, entries, note)
            progress.tuned.append((task, outcome, _changes(refinement.old, outcome.entry)))
        del progress.waiting[0]
    bar.close()
    return progress


def _tasks(calls: Calls) -> list[Task]:
    classes = defaultdict(list)
    for call, planned in calls:
        if call.count:
            classes[planned.op.name, planned.plan.shape_class].append((call, planned))
    tasks = [Task(op, shape_class, each) for (op, shape_class), each in classes.items()]
    return sorted(tasks, key=lambda task: _value(task.calls), reverse=True)


def _bytes(planned: Planned) -> int:
    """A plan's size may be that of one input among many."""
    result = planned.plan.result
    return max(1, planned.plan.size, result.numel * result.dtype.itemsize)


def _value(calls: Calls) -> int:
    return sum(call.count * _bytes(planned) for call, planned in calls)


def _launches(tasks: Iterable[Task]) -> Iterator[Launch]:
    for task in tasks:
        for group in task.groups():
            yield from launches_of(group.planned, group.planned.entry.configs_to_try())


def _changes(old: Entry, new: Entry) -> str:
    changes = [f"{key}={value}" for key, value in new.config.items() if old.config[key] != value]
    if (new.use, new.native_below) != (old.use, old.native_below):
        changes.append(f"native below {new.native_below:,} bytes")
    if new.native_above != old.native_above:
        changes.append(f"native above {new.native_above:,} bytes")
    return ", ".join(changes) or "none"
