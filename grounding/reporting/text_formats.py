"""The report as Markdown, LaTeX and CSV. In each, users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

from grounding.reporting.wording import Report, Table

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {mark: f"\\{mark}" for mark in "&%$#_{}"}


def _markdown_text(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;")
    # An underscore inside a word, and brackets with no address after them, are plain already.
    return re.sub(r"[\\`*|$~]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])", lambda match: f"\\{match[0]}", text)


def markdown_table(table: Table) -> str:
    rule = ["---" if number < table.text_columns else "--:" for number in range(len(table.header))]
    header, *rows = ([_markdown_text(cell) for cell in row] for row in (table.header, *table.rows))
    return f"## {table.title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def markdown(report: Report, figure: str, tables: Iterable[Table]) -> str:
    opening = [f"{_markdown_text(text)}\n" for text in (report["answer"], *report["notes"])]
    image = f"![Paired differences](figures/{figure}.svg)\n"
    return "\n".join(["# Did seeing images help?\n", *opening, image, *map(markdown_table, tables)])


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))


def _latex_table(table: Table) -> str:
    header, *rows = (" & ".join(map(_latex_text, row)) + r" \\" for row in (table.header, *table.rows))
    columns = ("l" * table.text_columns).ljust(len(table.header), "r")
    start = [r"\begin{table}", r"\centering\small", rf"\caption{{{_latex_text(table.title)}}}"]
    body = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*start, *body, r"\end{tabular}", r"\end{table}", ""])


def latex(tables: Iterable[Table]) -> str:
    return "\n".join(["% Needs the booktabs package.", *map(_latex_table, tables)])


def csv_text(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, list):
            return cell(" ".join(map(str, value)))
        # A spreadsheet would run it as a formula.
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    def flat(row: dict[str, Any]) -> dict[str, Any]:
        groups = {name: group or {} for name, group in row.items() if isinstance(group, dict) or name == "logprob"}
        nested = {f"{name}_{key}": value for name, group in groups.items() for key, value in group.items()}
        return {key: cell(value) for key, value in (row | nested).items() if key not in groups}

    cells, text = [flat(row) for row in rows], io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in cells for key in row)))
    writer.writeheader()
    writer.writerows(cells)
    return text.getvalue()
