"""Charts as SVG, for the benchmark and for the report. Their text stays text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from io import StringIO
from typing import Any, NamedTuple

# Told apart with any colour vision, on white and on black. The first of each is opreg's.
COLOURS = ("#1f7fd6", "#8c9096", "#e69f00", "#cc79a7", "#009e73", "#8cc8f5", "#d55e00")
MARKERS = "osD^vPX"
INK, RULE = "#24292f", "#8c909655"
BAR_INCHES, GAP_INCHES, DOT_INCHES, FRAME_INCHES = 0.14, 0.11, 0.22, 1.0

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
    series: Sequence[str]  # in the order of `COLOURS`
    rows: Mapping[str, Mapping[str, float]]  # by label, and then by series; a row may lack some
    baseline: float | None = None  # where a line is drawn
    dots: bool = False  # on a logarithmic axis, in place of bars

    @property
    def shown(self) -> list[str]:
        return [name for name in self.series if any(name in row for row in self.rows.values())]

    @property
    def inches(self) -> float:
        row = DOT_INCHES if self.dots else BAR_INCHES * len(self.shown) + GAP_INCHES
        return FRAME_INCHES + row * len(self.rows)


def svg(charts: Sequence[Chart], width: float, standalone: bool) -> str:
    """One above another. Unless `standalone`, it is an element for a page, which gives its
    background and the colour of its text.
    """
    from matplotlib import rc_context  # half a second, which most commands need not pay
    from matplotlib.figure import Figure

    heights = [chart.inches for chart in charts]
    with rc_context(_STYLE):
        figure = Figure((width, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(charts), height_ratios=heights, squeeze=False)
        for (part,), chart in zip(parts, charts):
            part.set_facecolor("none")
            _draw(part, chart, standalone)
        text, no_metadata = StringIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
        background = "white" if standalone else "none"
        figure.savefig(text, format="svg", facecolor=background, metadata=no_metadata)
    return text.getvalue()[0 if standalone else text.getvalue().index("<svg") :]


def _draw(figure: Any, chart: Chart, titled: bool) -> None:
    axes = figure.add_subplot(facecolor="none")
    (_dots if chart.dots else _bars)(axes, chart)
    labels = list(chart.rows)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel=chart.axis, ylim=(len(labels) - 0.5, -0.5), axisbelow=True)
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_visible(False)
    axes.grid(axis="both" if chart.dots else "x", color=RULE, linewidth=0.6)
    if chart.baseline is not None:
        axes.axvline(chart.baseline, color=COLOURS[1], linewidth=1.2, zorder=1)
    if titled:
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


def _points(chart: Chart, name: str) -> tuple[list[int], list[float]]:
    found = {place: row[name] for place, row in enumerate(chart.rows.values()) if name in row}
    return list(found), list(found.values())


def _bars(axes: Any, chart: Chart) -> None:
    count = len(chart.shown)
    thickness = BAR_INCHES / (BAR_INCHES * count + GAP_INCHES)
    for number, name in enumerate(chart.shown):
        places, values = _points(chart, name)
        shifted = [place + (number - (count - 1) / 2) * thickness for place in places]
        colour = COLOURS[chart.series.index(name) % len(COLOURS)]
        bars = axes.barh(shifted, values, 0.9 * thickness, color=colour, label=name)
        axes.bar_label(bars, list(map(figure_of, values)), padding=2, fontsize=8)
    axes.margins(x=0.16)
    axes.locator_params("x", nbins=4, steps=[1, 2, 5, 10])


def _dots(axes: Any, chart: Chart) -> None:
    for name in chart.shown:
        number, (places, values) = chart.series.index(name), _points(chart, name)
        style = {"color": COLOURS[number], "marker": MARKERS[number], "zorder": 9 - number}
        axes.scatter(values, places, s=26 if number else 44, label=name, linewidths=0, **style)
    axes.set_xscale("log")
    axes.locator_params("x", subs=(1, 2, 5), numticks=99)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.minorticks_off()


def figure_of(value: float) -> str:
    """About three digits, and never an exponent."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
