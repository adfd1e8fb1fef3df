"""A summary as one HTML page, which needs no network and no script."""

from __future__ import annotations

from jinja2 import Environment, PackageLoader, StrictUndefined

from opreg.tools.bench.chart import svg
from opreg.tools.report.summary import FIRST_ROWS, Summary

CHART_INCHES = 4.3  # about a phone's width, where the text then keeps its size


def page(summary: Summary, title: str, footer: str) -> str:
    pages = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    charts = {chart.title: svg([chart], CHART_INCHES, standalone=False) for chart in summary.charts}
    template = pages.get_template("page.html")
    return template.render(
        summary=summary, charts=charts, title=title, footer=footer, first_rows=FIRST_ROWS
    )
