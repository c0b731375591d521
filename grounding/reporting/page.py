"""The report as one HTML file that needs no network."""

import base64
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from grounding.reporting.contents import Appendix
from grounding.reporting.wording import Report, all_tables, by_part, level, models_table, sweep_table

MOST_ITEMS = 8000  # keeps the page under 10 MB; tables/items.csv has them all


def study_html(report: Report, appendix: Appendix, figures: dict[str, bytes]) -> str:
    parts = by_part(appendix.items).values()
    items = [
        [row[key] for key in ("task", "subset", "arm", "change", "text", "answer")]
        + [level(row[key]) for key in ("accuracy", "nearest_control")]
        for rows in parts
        for row in islice(rows, MOST_ITEMS // len(parts))
    ]
    return _render("study.html", figures, report=report, tables=all_tables(report), appendix=appendix, items=items)


def sweep_html(report: Report, figures: dict[str, bytes]) -> str:
    return _render("sweep.html", figures, report=report, tables={"sweep": sweep_table(report)})


def models_html(result: Report) -> str:
    return _render("models.html", {}, report=result, tables={"models": models_table(result)})


def _render(template: str, figures: dict[str, bytes], **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    encoded = {name: base64.b64encode(svg).decode() for name, svg in figures.items()}
    return templates.get_template(template).render(figures=encoded, **values)
