"""Whether measurements meet what is asked of them. `docs/performance.md` gives the goals."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from statistics import geometric_mean

from opreg.runtime.samples import Case, Pace
from opreg.tools.bench.jobs import Result
from opreg.tools.bench.peers import RIVALS

Results = dict[str, Result]  # by peer

MIN_FLOOR = 20  # µs; below it the events' own cost drowns the comparison
EVENT_COST = 3  # µs allowed on top of a multiple of the floor
PEER_MARGIN = 1.03
MEAN_FLOORS = 1.15
HAND_BACK_COST = 0.3  # µs


def verdict(case: Case, floor: float, results: Results) -> str:
    """Whether opreg meets the case's goal, and stays level with the best peer that worked."""
    goal, ours = case.goal, _our_time(results)
    if isinstance(goal, Pace):
        return _pace_verdict(goal, results)
    if goal is None or ours is None or (floor < MIN_FLOOR and not (goal.over_eager or goal.ahead)):
        return ""
    times = {peer: results[peer]["time"] for peer in RIVALS if "time" in results.get(peer, {})}
    best = min(times.values(), default=None)
    misses = []
    if ours == inf or ours > goal.floors * floor + EVENT_COST:
        if goal.over_eager:
            if ours * goal.over_eager > times.get("eager", 0):
                misses.append(f"{goal.over_eager} × eager")
        elif goal.speedup:
            if ours * goal.speedup > (best or 0):
                misses.append(f"{goal.speedup} × best peer")
        else:
            misses.append(f"{goal.floors} × floor" if ours < inf else "a result")
    if best is not None and goal.ahead and ours >= best:
        misses.append("ahead of best peer")
    elif best is not None and floor >= MIN_FLOOR and ours > best * PEER_MARGIN:
        misses.append("level with best peer")
    return f"MISSED {', '.join(misses)}" if misses else "met"


def _pace_verdict(goal: Pace, results: Results) -> str:
    ours = results.get("opreg" if goal.forced else "opreg unforced")
    if ours is None or "time" not in results.get(goal.of, {}):
        return ""
    ratio = results[goal.of]["time"] / ours.get("time", inf)
    outcome = "met" if ratio >= goal.ratio else f"MISSED {goal.ratio}"
    return f"{outcome} ({ratio:.2f} × {goal.of})"


def mean_verdict(cases: Sequence[tuple[float, Results]]) -> str:
    """Of cases with their floors. One that opreg failed is infinitely far from its floor."""
    multiples = [
        max(ours - EVENT_COST, EVENT_COST) / floor
        for floor, results in cases
        if (ours := _our_time(results)) is not None
    ]
    if not multiples:
        return ""
    mean = geometric_mean(multiples)
    outcome = "met" if mean <= MEAN_FLOORS else f"MISSED {MEAN_FLOORS} × floor"
    return f"{outcome} ({mean:.2f} without the events' {EVENT_COST} µs)"


def fallback_verdict(results: Results) -> str:
    result = results.get("opreg unforced", {})
    if not result.get("handed_back"):
        return ""
    return "met" if result["over_eager"] <= HAND_BACK_COST else f"MISSED {HAND_BACK_COST} µs"


def _our_time(results: Results) -> float | None:
    """That of a plain `enable()`, which is what users get, if it was measured."""
    result = results.get("opreg unforced", results.get("opreg"))
    return None if result is None else result.get("time", inf)
