"""The tables and charts of whole models, and whether they meet what is asked of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import dist, hypot, nan
from statistics import mean, median
from typing import Any

from opreg.core.text import table
from opreg.tools.bench.chart import BLUE, GREEN, GREY, ORANGE, PINK, SKY, Chart, figure_of
from opreg.tools.bench.decoding import Decoding
from opreg.tools.bench.goals import Results
from opreg.tools.bench.model_run import JOBS, LATE
from opreg.tools.bench.sides import (
    COMPILE,
    EAGER,
    ENABLE,
    FIRST_CALL,
    GENERATE_BATCH,
    INVARIANT,
    LIGER,
    OPREG,
)

# Rounding alone flips near ties in a router, which moves a few tokens a lot.
MAX_LOSS_ERROR, MAX_GRADIENT_ERROR, MAX_SHORTFALL = 0.005, 0.25, 0.05
OVER_COMPILED = 1.3
SAMPLING_COST, INVARIANT_COST = 1.1, 1.15
FIRST_CALL_SECONDS = 1


@dataclass(frozen=True)
class Row:
    """A job with its results. A figure is NaN unless its side ran and was right."""

    job: Any
    results: Results

    def trouble(self, side: str) -> str:
        result, eager = self.results.get(side), self.results.get(EAGER, {})
        if result is None:
            return "not run"
        if "error" in result:
            return "out of time" if result == LATE else "failed"
        is_right = result.get("shortfall", 0) <= MAX_SHORTFALL
        if "gradient" in result and "gradient" in eager:
            is_right = abs(result["loss"] / eager["loss"] - 1) <= MAX_LOSS_ERROR
            is_right &= self.gradient_error(side) <= MAX_GRADIENT_ERROR
        return "" if is_right else "wrong"

    def gradient_error(self, side: str) -> float:
        found, expected = (self.results.get(each, {}).get("gradient") for each in (side, EAGER))
        return dist(found, expected) / hypot(*expected) if found and expected else nan

    def get(self, side: str, key: str) -> Any:
        return nan if self.trouble(side) else self.results[side].get(key, nan)

    def ms(self, side: str) -> float:
        seconds = self.get(side, "seconds")
        return 1e3 * (mean(seconds) if isinstance(seconds, list) else seconds)

    def speedup(self, side: str, over: str = EAGER) -> float:
        """In training, the median over turns or steps, each of which has the same batches."""
        own, other = self.get(side, "seconds"), self.get(over, "seconds")
        if isinstance(own, list) and isinstance(other, list):
            return median(theirs / ours for ours, theirs in zip(own, other))
        return self.ms(over) / self.ms(side)

    def cell(self, side: str, aside: float = nan) -> str:
        if side not in self.job.sides:
            return ""
        return self.trouble(side) or figure_of(self.ms(side)) + f" ({aside:.2f})" * (aside == aside)

    def verdict(self, side: str, shares: Mapping[str, float]) -> str:
        """Each goal comes with the share of its allowance that was used."""
        if trouble := self.trouble(side):
            return "MISSED a right result" if trouble in ("failed", "wrong") else ""
        missed = [goal for goal, share in shares.items() if share > 1]
        unknown = [goal for goal, share in shares.items() if share != share]
        parts = [f"MISSED {', '.join(missed)}" if missed else "met" * (len(unknown) < len(shares))]
        return "; ".join(filter(None, [*parts, *(f"not judged: {goal}" for goal in unknown)]))


def _rows(results: Mapping[str, Results]) -> tuple[list[Row], list[Row]]:
    """Of training, and of decoding. A kind that has a result is shown whole."""
    rows = [Row(job, results.get(str(job), {})) for job in JOBS]
    training = [row for row in rows if not isinstance(row.job, Decoding)]
    decoding = [row for row in rows if isinstance(row.job, Decoding)]
    models = list(dict.fromkeys(row.job.architecture for row in decoding))
    decoding.sort(key=lambda r: (models.index(r.job.architecture), r.job.context, r.job.batch))
    return training * any(r.results for r in training), decoding * any(r.results for r in decoding)


def report(results: Mapping[str, Results], rate: float) -> Iterator[str]:
    training, decoding = _rows(results)
    if decoding:
        yield _decoding_table(decoding, rate)
    if training:
        yield _training_table(training)
    if rows := [row for row in decoding + training if INVARIANT in row.results]:
        yield _invariant_table(rows)
    failures = [
        (name, side, result[key])
        for name, sides in results.items()
        for side, result in sides.items()
        for key in ("error", "note")
        if key in result and result != LATE
    ]
    if failures:
        yield "Failures and notes.\n\n" + table(("job", "side", "what happened"), failures)


def _figures(figure: Callable[[str], float], sides: Sequence[str], form: str) -> str:
    values = [figure(side) for side in sides]
    shown = [format(value, form) if value == value else "none" for value in values]
    return ", ".join(shown) if set(shown) != {"none"} else ""


def _training_table(rows: list[Row]) -> str:
    def cells(row: Row) -> Iterator[str]:
        yield from (str(row.job), row.cell(EAGER))
        yield from (row.cell(side, row.speedup(side)) for side in (OPREG, LIGER, ENABLE))
        compared = EAGER, OPREG, LIGER
        yield _figures(lambda side: row.get(side, "peak_bytes") / 2**30, compared, ".1f")
        yield _figures(lambda side: row.results.get(side, {}).get("loss", nan), compared, ".3f")
        yield _figures(row.gradient_error, compared[1:], ".3f")
        goals = {}
        if goal := row.job.goal:
            goals[f"{goal} × eager"] = goal / row.speedup(OPREG)
            goals["Liger's memory"] = row.get(OPREG, "peak_bytes") / row.get(LIGER, "peak_bytes")
        yield row.verdict(OPREG, goals)

    header = "job", "eager", "opreg", "Liger", "`enable` alone", "peak GiB", "loss", "gradient"
    return (
        "Fine-tuning: ms a step, and the speed-up over eager. Peak memory and the first batch's "
        "loss are eager's, opreg's and Liger's. The gradient's distance from eager's is opreg's "
        "and Liger's, as a share of its norm.\n\n"
        + table((*header, "goal"), [[*cells(row)] for row in rows])
    )


def _floor(row: Row, rate: float) -> float:
    return row.get(EAGER, "bytes") / rate / 1e3


def _decoding_table(rows: list[Row], rate: float) -> str:
    by_name = {str(row.job): row for row in rows}

    def cells(row: Row) -> Iterator[str]:
        floor, ours, goals = _floor(row, rate), row.ms(OPREG), {}
        yield from (str(row.job), figure_of(floor) if floor == floor else "")
        for side in (OPREG, EAGER, COMPILE, GENERATE_BATCH):
            yield row.cell(side, row.ms(side) / floor)
        if goal := row.job.goal:
            goals[f"{goal} × floor"] = ours / floor / goal
        if COMPILE in row.job.sides:
            goals[f"{OVER_COMPILED} × compiled"] = OVER_COMPILED / row.speedup(OPREG, COMPILE)
        if row.job.is_sampled:
            greedy = by_name[str(row.job).removesuffix(", sampled")].ms(OPREG)
            goals[f"{SAMPLING_COST} × greedy"] = ours / greedy / SAMPLING_COST
        first = row.get(FIRST_CALL, "seconds")
        if FIRST_CALL in row.job.sides:
            goals[f"first call within {FIRST_CALL_SECONDS} s"] = first / FIRST_CALL_SECONDS
        yield (row.trouble(FIRST_CALL) or f"{first:.2f}") * (FIRST_CALL in row.job.sides)
        yield row.verdict(OPREG, goals)

    header = "job", "floor", "opreg", "eager", "compiled", "`generate_batch`", "first call", "goal"
    return (
        "Decoding: ms a token, and as a multiple of the floor. The compiled path has a static "
        "cache. A process's first call with opreg takes so many seconds more than later ones.\n\n"
        + table(header, [[*cells(row)] for row in rows])
    )


def _invariant_table(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        cost = row.speedup(OPREG, INVARIANT)
        goals = {f"{INVARIANT_COST} × default": cost / INVARIANT_COST}
        goals["ahead of eager"] = 1 / row.speedup(INVARIANT)
        times = row.cell(EAGER), row.cell(OPREG), row.cell(INVARIANT, cost)
        return [str(row.job), *times, row.verdict(INVARIANT, goals)]

    return (
        "The invariant mode: ms a token or a step, and as a multiple of the default mode's.\n\n"
        + table(("job", "eager", "default", "invariant", "goal"), map(cells, rows))
    )


def charts(results: Mapping[str, Results], card: str) -> Iterator[Chart]:
    training, decoding = _rows(results)

    def bars(
        rows: list[Row], sides: dict[str, tuple[str, str]], value: Callable[..., float]
    ) -> Any:
        figures = {
            "\n".join(str(row.job).split(", ", 1)): {
                label: figure
                for side, (label, _) in sides.items()
                if (figure := value(row, side)) == figure
            }
            for row in rows
        }
        return dict(sides.values()), {name: each for name, each in figures.items() if each}

    sides = {OPREG: ("opreg", BLUE), COMPILE: ("static cache, compiled", ORANGE)}
    sides |= {GENERATE_BATCH: ("generate_batch", PINK), EAGER: ("eager", GREY)}
    headlines = [row for row in decoding if row.job.is_headline]
    rates = bars(headlines, sides, lambda row, side: 1e3 / row.ms(side))
    yield Chart(f"generate on {card}", "tokens a second; longer is better", *rates)
    sides = {OPREG: ("opreg", BLUE), ENABLE: ("enable alone", SKY), LIGER: ("Liger", GREEN)}
    axis = "speed-up over eager PyTorch; longer is better"
    series, speedups = bars(training, sides, Row.speedup)
    yield Chart(f"Fine-tuning on {card}", axis, series, speedups, baseline=1)
