"""What a report says, as tables and sentences that the terminal and the page both show."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from opreg.core.text import printable, table
from opreg.formats.workload.calls import RecordedCall, Workload
from opreg.tools.bench.chart import BLUE, GREY, Chart, figure_of
from opreg.tools.rebuild.calls import layouts_of
from opreg.tools.report.replay import OUT_OF_TIME, Cost, Replay, Timed

CHART_ROWS, FIRST_ROWS, COSTLIEST = 12, 15, 12
LABEL_LENGTH = 32
OURS, NATIVE = "opreg", "PyTorch"
SERIES = {NATIVE: GREY, OURS: BLUE}

Item = TypeVar("Item")
Key = TypeVar("Key")


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # the first ones; the rest hold figures


class Headline(NamedTuple):
    name: str
    value: str
    detail: str


class Summary(NamedTuple):
    origin: str
    headlines: list[Headline]
    charts: list[Chart]
    tables: list[Table]
    notes: list[str]

    def __str__(self) -> str:
        headlines = "\n".join(f"{h.name}: {h.value} ({h.detail})" for h in self.headlines)
        parts = [self.origin, headlines]
        for each in self.tables:
            parts += [f"{each.title}.", table(each.header, each.rows[:FIRST_ROWS])]
            if len(each.rows) > FIRST_ROWS:
                parts[-1] += f"\nThe page has {len(each.rows) - FIRST_ROWS} more rows."
        return "\n\n".join([*parts, "\n".join(f"- {note}" for note in self.notes)])


def counted(workload: Workload) -> Summary:
    """What the file alone tells."""
    calls = workload.calls
    by_op = _grouped(calls, lambda call: printable(call.op), _bytes)
    unit, scale = ("MiB", 2**20) if _bytes(calls) >= 2**27 else ("KiB", 2**10)

    def size(some: Sequence[RecordedCall]) -> float:
        return _bytes(some) / scale

    rows = [
        [
            op,
            f"{_count(each):,}",
            _share(_count(_on_kernels(each)), _count(each)),
            figure_of(size(each)),
        ]
        for op, each in by_op.items()
    ]
    moved = {
        op[:LABEL_LENGTH]: {
            OURS: size(_on_kernels(each)),
            NATIVE: size(_native(each)),
        }
        for op, each in list(by_op.items())[:CHART_ROWS]
    }
    share = _share(_bytes(_on_kernels(calls)), _bytes(calls))
    return Summary(
        f"{_origin(workload)} There is no accelerator here, so nothing was timed.",
        [
            _calls_headline(calls, _count(_on_kernels(calls))),
            Headline("Bytes on kernels", share, f"of {figure_of(size(calls))} {unit} of arguments"),
        ],
        [Chart("Bytes by op, and who ran them", f"{unit} of arguments", SERIES, moved)],
        [
            Table("Calls by op", ("op", "calls", "on kernels", unit), rows),
            *_fallbacks(calls, unit, size),
        ],
        ["Run the report on a machine with a card for the times and the gain."],
    )


def measured(workload: Workload, replay: Replay) -> Summary:
    timed = replay.timed
    by_op = _grouped(timed, _marked, lambda each: _totals(each)[0].device)
    native_ms = {id(each.call): each.native.device / 1e3 for each in timed}
    left_out = [[printable(why), f"{count:,}"] for why, count in replay.left_out.most_common()]
    tables = [
        _by_op(by_op),
        *_fallbacks(workload.calls, "device ms", lambda e: sum(native_ms.get(id(c), 0) for c in e)),
        _costliest(timed),
        Table("Left out of the times", ("why", "calls"), left_out),
    ]
    return Summary(
        f"{_origin(workload)} Replayed on {replay.card}.",
        [
            *_changes([each for each in timed if each.call.overload], "patched ops", NATIVE),
            _calls_headline([each.call for each in timed], sum(e.on_kernels for e in timed)),
            *_changes([e for e in timed if not e.call.overload], "own functions*", "references"),
        ],
        [_chart(by_op, "device"), _chart(by_op, "host")] if timed else [],
        [each for each in tables if each.rows],
        list(_notes(workload, replay)),
    )


def _notes(workload: Workload, replay: Replay) -> Iterator[str]:
    total = _count(workload.calls)
    yield (
        "These are only the ops that opreg handles. Matmuls, attention, communication and your own "
        "Python are not in the file, so the whole program changes by a smaller share."
    )
    yield (
        "The device and the host work side by side. A program that keeps the card busy gains the "
        "device's milliseconds; one that waits for Python, as generation does, follows the host's."
    )
    yield (
        "Each distinct call was rebuilt with random values, timed alone with a cold L2, and "
        "multiplied by its count. Host time leaves out compiling, and an op's first plan."
    )
    if not all(each.call.overload for each in replay.timed):
        yield (
            "A * marks opreg's own functions. They are compared with their references in PyTorch, "
            "which compute in fp32, and may be much slower than the layers that they replaced."
        )
    if taken := sum(each.on_kernels for each in replay.timed if each.call.path == "native"):
        yield f"{taken:,} calls that fell back when recorded take a kernel with today's configs."
    if closed := sum(e.call.count - e.on_kernels for e in replay.timed if e.call.path == "triton"):
        yield f"{closed:,} calls that took a kernel when recorded fall back with today's configs."
    if similar := sum(call.similar for call in workload.calls):
        yield f"{_share(similar, total)} of the calls were recorded as others of a similar size."
    if missing := sum(replay.left_out.values()):
        hint = " A larger --budget reaches more." * (OUT_OF_TIME in replay.left_out)
        yield f"{missing:,} of the {total:,} calls are left out of the times.{hint}"


def _by_op(by_op: dict[str, list[Timed]]) -> Table:
    rows = []
    for op, timed in by_op.items():
        (native, ours), count = _totals(timed), sum(each.call.count for each in timed)
        device = [figure_of(side.device / 1e3) for side in (native, ours)]
        host = [figure_of(side.host / 1e3) for side in (native, ours)]
        share = _share(sum(each.on_kernels for each in timed), count)
        rows.append(
            [op, *device, f"{figure_of(native.device / ours.device)}×", *host, f"{count:,}", share]
        )
    sides = [f"{side} {kind}" for kind in ("device", "host") for side in (NATIVE, OURS)]
    header = ("op", *sides[:2], "gain", *sides[2:], "calls", "on kernels")
    return Table("Time by op, in ms", header, rows)


def _costliest(timed: Sequence[Timed]) -> Table:
    rows = [
        [
            _marked(each),
            layouts_of(each.call),
            f"{each.call.count:,}",
            *(figure_of(side.device / each.call.count) for side in (each.native, each.ours)),
        ]
        for each in sorted(timed, key=lambda each: -each.native.device)[:COSTLIEST]
    ]
    header = ("op", "tensors", "calls", NATIVE, OURS)
    return Table("The costliest calls, in µs each on the device", header, rows, text_columns=2)


def _fallbacks(
    calls: Sequence[RecordedCall], unit: str, weigh: Callable[[Sequence[RecordedCall]], float]
) -> Iterator[Table]:
    groups = _grouped(
        _native(calls), lambda call: (printable(call.op), printable(call.reason)), weigh
    )
    if rows := [[*key, f"{_count(e):,}", figure_of(weigh(e))] for key, e in groups.items()]:
        header = ("op", "why", "calls", unit)
        yield Table("What fell back to PyTorch, as recorded", header, rows, text_columns=2)


def _chart(by_op: dict[str, list[Timed]], kind: str) -> Chart:
    rows = {}
    for op, timed in by_op.items():
        native, ours = _totals(timed)
        rows[op] = {OURS: getattr(ours, kind) / 1e3, NATIVE: getattr(native, kind) / 1e3}
    ranked = sorted(rows.items(), key=lambda row: -max(row[1].values()))
    shown, rest = dict(ranked[:CHART_ROWS]), ranked[CHART_ROWS:]
    if rest:
        shown[f"{len(rest)} more"] = sum((Counter(row) for _, row in rest), Counter())
    return Chart(f"{kind.capitalize()} time by op", "ms; shorter is better", SERIES, shown)


def _changes(timed: Sequence[Timed], ops: str, other: str) -> Iterator[Headline]:
    for kind, native, ours in zip(Cost._fields, *_totals(timed)) if timed else ():
        change = f"{figure_of(abs(native - ours) / 1e3)} ms {'less' if ours <= native else 'more'}"
        detail = f"{figure_of(native / 1e3)} ms with {other}, {figure_of(ours / 1e3)} with opreg"
        yield Headline(f"{kind.capitalize()} time of {ops}", change, detail)


def _marked(timed: Timed) -> str:
    return printable(timed.call.op) + "*" * (not timed.call.overload)


def _calls_headline(calls: Sequence[RecordedCall], on_kernels: int) -> Headline:
    detail = f"of {_count(calls):,}; the rest ran in PyTorch"
    return Headline("Calls on kernels", _share(on_kernels, _count(calls)), detail)


def _origin(workload: Workload) -> str:
    place = f", recorded on {printable(workload.device)}" if workload.device else ""
    return f"{_count(workload.calls):,} calls, {len(workload.calls):,} distinct{place}."


def _grouped(
    items: Iterable[Item], key: Callable[[Item], Key], weigh: Callable[[list[Item]], float]
) -> dict[Key, list[Item]]:
    """The heaviest group first."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(sorted(groups.items(), key=lambda group: -weigh(group[1])))


def _totals(timed: Sequence[Timed]) -> tuple[Cost, Cost]:
    """Native's, and ours."""

    def total(costs: list[Cost]) -> Cost:
        return Cost(sum(cost.device for cost in costs), sum(cost.host for cost in costs))

    return total([each.native for each in timed]), total([each.ours for each in timed])


def _on_kernels(calls: Iterable[RecordedCall]) -> list[RecordedCall]:
    return [call for call in calls if call.path == "triton"]


def _native(calls: Iterable[RecordedCall]) -> list[RecordedCall]:
    return [call for call in calls if call.path == "native"]


def _count(calls: Iterable[RecordedCall]) -> int:
    return sum(call.count for call in calls)


def _bytes(calls: Iterable[RecordedCall]) -> int:
    return sum(call.count * call.bytes for call in calls)


def _share(part: float, whole: float) -> str:
    share = part / whole if whole else 0
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"
