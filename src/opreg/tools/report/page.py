"""A summary as one HTML page, which needs no network and no script."""

from __future__ import annotations

from jinja2 import Environment, PackageLoader, StrictUndefined

from opreg.tools.bench.chart import figure_of
from opreg.tools.report.summary import FIRST_ROWS, Summary


def page(summary: Summary, title: str, footer: str) -> str:
    pages = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["figure"] = figure_of
    template = pages.get_template("page.html")
    return template.render(summary=summary, title=title, footer=footer, first_rows=FIRST_ROWS)
