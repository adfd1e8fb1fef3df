"""A benchmark's folder: its results as JSON, and the tables and the chart that they give."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from opreg.core.saving import replace_text
from opreg.core.text import table
from opreg.runtime.samples import all_workloads
from opreg.tools.bench import model_report
from opreg.tools.bench.chart import BLUE, GREEN, GREY, ORANGE, PINK, Chart, svg
from opreg.tools.bench.goals import MIN_FLOOR, Results
from opreg.tools.bench.jobs import Job, case_of, jobs_of
from opreg.tools.bench.peers import PEERS
from opreg.tools.bench.survey import survey_table
from opreg.tools.bench.tables import large_cases, multiples, report

RESULTS, TABLES, CHART = "results.json", "results.md", "chart.svg"
LOG = "workers.log"
CHART_INCHES = 8.0
RIVALS = {
    "eager": ("eager PyTorch", GREY),
    "compile": ("torch.compile", ORANGE),
    "flaggems": ("FlagGems", PINK),
    "liger": ("Liger", GREEN),
}


@dataclass
class Saved:
    folder: Path
    machine: str
    rate: float = 0  # bytes a µs, of a copy
    results: dict[Job, Results] = field(default_factory=dict)
    startup: dict[str, list[float]] = field(default_factory=dict)
    jobs: dict[str, Results] = field(default_factory=dict)  # on whole models, by name
    survey: list[dict[str, Any]] = field(default_factory=list)
    runs: int = 1  # with those that resumed
    models: list[Any] = field(default_factory=list)  # of release 0.1.0: kept, but not shown

    @classmethod
    def read(cls, folder: Path) -> Saved:
        """Cases are found by their names. Those that no longer exist are dropped."""
        path = folder / RESULTS
        try:
            data = json.loads(path.read_bytes())
            cases = data.pop("cases")
            results = {job: cases[name] for job, name in case_names().items() if name in cases}
            return cls(folder, results=results, **data)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not what `opreg bench` wrote: {error!r}") from None

    def write(self) -> None:
        """The results, in one step, and their tables."""
        cases = {
            name: self.results[job] for job, name in case_names().items() if job in self.results
        }
        names = "machine", "runs", "rate", "startup", "jobs", "survey"
        kept = {name: getattr(self, name) for name in names}
        kept |= {"models": self.models} if self.models else {}
        self.folder.mkdir(parents=True, exist_ok=True)
        replace_text(self.folder / RESULTS, json.dumps(kept | {"cases": cases}, indent=1))
        (self.folder / TABLES).write_text(f"{self}\n", encoding="utf-8")

    def draw(self) -> None:
        every = (*model_report.charts(self.jobs, self._card()), self._ops_chart())
        charts = [chart for chart in every if chart.rows]
        if charts and can_draw():
            drawn = svg(charts, CHART_INCHES)
            (self.folder / CHART).write_text(drawn, encoding="utf-8")
        else:  # or an earlier run's would pass for this one's
            (self.folder / CHART).unlink(missing_ok=True)

    def __str__(self) -> str:
        return "\n\n".join(self._sections())

    def _sections(self) -> Iterator[str]:
        runs = f" These results are from {self.runs} runs." * (self.runs > 1)
        yield f"{self.machine}. Copy rate {self.rate / 1e6:.2f} TB/s.{runs}"
        yield from model_report.report(self.jobs, self.rate)
        if self.results:
            results = {job: self.results[job] for job in case_names() if job in self.results}
            yield from report(results, self._peers(), self.rate)
        if self.startup:
            rows = [
                (step, *(f"{each:.2f}" for each in both)) for step, both in self.startup.items()
            ]
            yield "Start-up in seconds.\n\n" + table(("step", "cold caches", "warm"), rows)
        if self.survey:
            yield survey_table(self.survey)

    def _peers(self) -> list[str]:
        return [peer for peer in PEERS if any(peer in each for each in self.results.values())]

    def _ops_chart(self) -> Chart:
        ours = "opreg unforced" if "opreg unforced" in self._peers() else "opreg"  # what users get
        peers = {ours: ("opreg", BLUE)} | RIVALS
        rows = {
            f"{name} ({len(cases)})": {
                label: geometric_mean(worked)
                for peer, (label, _) in peers.items()
                if 2 * len(worked := multiples(cases, peer)) >= len(cases)
            }
            for name, cases in large_cases(self.results, self.rate).items()
        }
        axis = (
            "device time over the memory floor; further left is better\n"
            f"(geometric mean of the cases with floors from {MIN_FLOOR} µs, if a peer ran half)"
        )
        title = f"Operators on {self._card()}"
        return Chart(title, axis, dict(peers.values()), rows, baseline=1, dots=True)

    def _card(self) -> str:
        return self.machine.partition(";")[0]


def can_draw() -> bool:
    return find_spec("matplotlib") is not None


def case_names() -> dict[Job, str]:
    jobs = (job for name in all_workloads() for job in jobs_of(name))
    return {job: f"{job.kind}: {case_of(job).op} {case_of(job).name}" for job in jobs}
