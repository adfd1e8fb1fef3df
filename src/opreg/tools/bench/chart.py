"""What a chart holds, and the benchmark's charts as SVG. The report's page draws its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from io import StringIO
from itertools import accumulate
from typing import Any, NamedTuple

# Told apart with any colour vision, on white and on black.
BLUE, SKY, GREY = "#1f7fd6", "#8cc8f5", "#8c9096"
ORANGE, PINK, GREEN = "#e69f00", "#cc79a7", "#009e73"
MARKERS = "osD^v"
INK, RULE = "#24292f", "#8c909655"
BAR_INCHES, GAP_INCHES, DOT_INCHES, FRAME_INCHES = 0.14, 0.11, 0.22, 1.0
LAST_DOT = 20  # larger values are written at the edge, or they would squeeze the rest

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "opreg",  # so that equal data gives an equal file
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": INK,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
}


class Chart(NamedTuple):
    title: str
    axis: str
    series: Mapping[str, str]  # with their colours
    rows: Mapping[str, Mapping[str, float]]  # by label, and then by series; a row may lack some
    baseline: float | None = None  # where a line is drawn
    dots: bool = False  # on a logarithmic axis, in place of bars

    @property
    def shown(self) -> list[str]:
        return [name for name in self.series if any(name in row for row in self.rows.values())]

    @property
    def greatest(self) -> float:
        return max((value for row in self.rows.values() for value in row.values()), default=0)

    @property
    def row_inches(self) -> list[float]:
        return [
            DOT_INCHES if self.dots else BAR_INCHES * max(2, len(row)) + GAP_INCHES
            for row in self.rows.values()
        ]

    @property
    def places(self) -> list[float]:
        """Of the rows' middles, in inches from the top."""
        heights = self.row_inches
        return [end - height / 2 for end, height in zip(accumulate(heights), heights)]


def svg(charts: Sequence[Chart], width: float) -> str:
    """One above another. It needs matplotlib, which the `bench` extra brings."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    heights = [FRAME_INCHES + sum(chart.row_inches) for chart in charts]
    with rc_context(_STYLE):
        figure = Figure((width, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(charts), height_ratios=heights, squeeze=False)
        for (part,), chart in zip(parts, charts):
            part.set_facecolor("none")
            _draw(part, chart)
        text, no_metadata = StringIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text, format="svg", facecolor="white", metadata=no_metadata)
    return text.getvalue()


def _draw(figure: Any, chart: Chart) -> None:
    axes = figure.add_subplot(facecolor="none")
    (_dots if chart.dots else _bars)(axes, chart)
    axes.set_yticks(chart.places, list(chart.rows))
    axes.set(xlabel=chart.axis, ylim=(sum(chart.row_inches), 0), axisbelow=True)
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_visible(False)
    axes.grid(axis="both" if chart.dots else "x", color=RULE, linewidth=0.6)
    if chart.baseline is not None:
        axes.axvline(chart.baseline, color=GREY, linewidth=1.2, zorder=0.9)
    figure.suptitle(chart.title, x=0.01, ha="left", fontweight="bold", fontsize=11)
    if len(chart.shown) > 1:
        axes.legend(
            loc="lower right",
            bbox_to_anchor=(1, 1),
            borderaxespad=0,
            ncols=len(chart.shown),
            frameon=False,
            columnspacing=1,
            handlelength=1,
            handletextpad=0.4,
        )


def _points(chart: Chart, name: str) -> list[tuple[float, Mapping[str, float]]]:
    return [(place, row) for place, row in zip(chart.places, chart.rows.values()) if name in row]


def _bars(axes: Any, chart: Chart) -> None:
    for name in chart.shown:
        places, values = [], []
        for middle, row in _points(chart, name):
            number = [each for each in chart.series if each in row].index(name)
            places.append(middle + (number - (len(row) - 1) / 2) * BAR_INCHES)
            values.append(row[name])
        bars = axes.barh(places, values, 0.9 * BAR_INCHES, color=chart.series[name], label=name)
        axes.bar_label(bars, list(map(figure_of, values)), padding=2, fontsize=8)
    axes.margins(x=0.16)
    axes.locator_params("x", nbins=4, steps=[1, 2, 5, 10])


def _dots(axes: Any, chart: Chart) -> None:
    for number, (name, colour) in enumerate(chart.series.items()):
        if points := [(min(row[name], LAST_DOT), y) for y, row in _points(chart, name)]:
            style = {"color": colour, "marker": MARKERS[number], "zorder": 2 + number}
            axes.scatter(*zip(*points), s=26 if number else 64, label=name, linewidths=0, **style)
    for place, row in zip(chart.places, chart.rows.values()):
        if beyond := [f"{value:.0f}×" for value in row.values() if value > LAST_DOT]:
            axes.text(1.06 * LAST_DOT, place, ", ".join(beyond), va="center", fontsize=8)
    axes.set_xscale("log")
    ticks = [tick for tick in (1, 1.5, 2, 3, 5, 10, LAST_DOT) if tick <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()


def figure_of(value: float) -> str:
    """About three digits, and never an exponent."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
