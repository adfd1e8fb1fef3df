"""The benchmark's results as tables, with every peer side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean

from opreg.core.text import table
from opreg.runtime.registry import portable_ops
from opreg.runtime.samples import Pace
from opreg.tools.bench.goals import MIN_FLOOR, Results, fallback_verdict, mean_verdict, verdict
from opreg.tools.bench.jobs import Job, Result, case_of
from opreg.tools.bench.peers import RIVALS, takes_part

Cases = list[tuple[float, Results]]  # with their floors


def floors_of(results: dict[Job, Results], rate: float) -> dict[Job, float]:
    return {
        job: max((result.get("bytes", 0) for result in each.values()), default=0) / rate
        for job, each in results.items()
        if job.kind == "device"
    }


def large_cases(results: dict[Job, Results], rate: float) -> dict[str, Cases]:
    """By their workloads' name, and then all together."""
    groups: dict[str, Cases] = {}
    for job, floor in floors_of(results, rate).items():
        if floor >= MIN_FLOOR and not isinstance(case_of(job).goal, Pace):
            groups.setdefault(job.workloads, []).append((floor, results[job]))
    if len(groups) > 1:
        groups["all"] = [case for cases in groups.values() for case in cases]
    return groups


def multiples(cases: Cases, peer: str) -> list[float]:
    """Of the floor, in the cases that the peer has a time for."""
    return [each[peer]["time"] / floor for floor, each in cases if "time" in each.get(peer, {})]


def report(results: dict[Job, Results], peers: Sequence[str], rate: float) -> Iterator[str]:
    if floors := floors_of(results, rate):
        yield "Device time in µs, and as a multiple of the floor.\n\n" + table(
            ("op", "case", "floor", *peers, "extra bytes", "goal"),
            [_device_row(job, floor, results[job], peers) for job, floor in floors.items()],
        )
    if groups := large_cases(results, rate):
        yield (
            f"Geometric mean of those multiples, for floors of {MIN_FLOOR} µs or more.\n\n"
            + table(
                ("workloads", "cases", *peers, "goal"),
                [_mean_row(name, cases, peers) for name, cases in groups.items()],
            )
        )
    if rows := [row for peer in peers if peer in RIVALS and (row := _rival_row(peer, groups))]:
        yield (
            "opreg's speed-up over each rival, on those of these cases that both ran.\n\n"
            + table(("rival", "cases", "geometric mean", "least"), rows)
        )
    if small := [_wall_row(job, each, peers) for job, each in results.items() if job not in floors]:
        yield "Wall time of small calls in µs, and over eager in the same process.\n\n" + table(
            ("op", "case", *peers, "goal, if handed back"), small
        )
    failures = {
        (peer, result["error"])
        for each in results.values()
        for peer, result in each.items()
        if "error" in result
    }
    if failures:
        yield "Failures.\n\n" + table(("peer", "error"), sorted(failures))


def _cells(
    job: Job, results: Results, peers: Sequence[str], aside: Callable[[Result], str]
) -> Iterator[str]:
    for peer in peers:
        if peer not in results:
            yield "not run" if takes_part(peer, case_of(job)) else ""
        elif "time" in (result := results[peer]):
            yield f"{result['time']:.1f} ({aside(result)})"
        else:
            yield "failed"


def _device_row(job: Job, floor: float, results: Results, peers: Sequence[str]) -> list[object]:
    case = case_of(job)
    times = _cells(job, results, peers, lambda result: f"{result['time'] / floor:.2f}")
    extra = results.get("opreg", results.get("opreg unforced", {})).get("extra_bytes", "")
    return [case.op, case.name, f"{floor:.1f}", *times, extra, verdict(case, floor, results)]


def _mean_row(name: str, cases: Cases, peers: Sequence[str]) -> list[object]:
    cells = []
    for peer in peers:
        if worked := multiples(cases, peer):
            some = f" (of {len(worked)})" * (len(worked) < len(cases))
            cells.append(f"{geometric_mean(worked):.2f}{some}")
        else:
            cells.append("failed" * any(peer in each for _, each in cases))
    return [name, len(cases), *cells, mean_verdict(cases)]


def _rival_row(peer: str, groups: dict[str, Cases]) -> list[object]:
    times = [
        (each.get(peer, {}).get("time"), each.get("opreg unforced", {}).get("time"))
        for _, each in groups.get("all", ())
    ]
    ratios = [theirs / ours for theirs, ours in times if theirs and ours]
    return (
        [peer, len(ratios), f"{geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"] if ratios else []
    )


def _wall_row(job: Job, results: Results, peers: Sequence[str]) -> list[object]:
    case = case_of(job)
    times = _cells(job, results, peers, lambda result: f"{result['over_eager']:+.2f}")
    goal = fallback_verdict(results) if portable_ops()[case.op].overloads else ""
    return [case.op, case.name, *times, goal]
