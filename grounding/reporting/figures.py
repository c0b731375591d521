"""The report's figures, as SVG and PDF."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy

from grounding.analysis.audits import Curves
from grounding.analysis.records import LOGPROB
from grounding.reporting.wording import Report, by_part, part_name
from grounding_datasets.common.files import atomic

# Okabe and Ito's palette, which survives color blindness.
_COLORS = {"base": "#8c8c8c", "text": "#e69f00", "shuffled": "#cc79a7", "grounded": "#0072b2"}
_SPARE_COLORS = ("#009e73", "#d55e00", "#56b4e9", "#000000")
_STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # Task names are users' text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "grounding",
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
}
# What metrics.jsonl holds besides loss terms and validation figures.
_NOT_DRAWN = ("step", "loss", "gradient_norm", "logit_scale")
_NOT_DRAWN_ENDINGS = ("_per_second", "_seconds", "/chance", "_low", "_high")
_WIDTH = 7.5  # inches
_LONGEST_LABEL = 44


def draw_all(report: Report, curves: Curves, folder: Path) -> dict[str, bytes]:
    """Writes each figure in both formats, and returns the SVGs."""
    colors = _colors(report["arms"])
    with _style():
        figures = {
            "contrasts": _forest(report, colors),
            "seeds": _seeds(report, colors),
            "curves": _curves(curves, colors),
        }
        return {name: _save(figure, folder, name) for name, figure in figures.items() if figure}


def draw_sweep(report: Report, folder: Path) -> dict[str, bytes]:
    points = report["points"]
    x = [point["values"][report["key"]] for point in points]
    numeric = all(type(value) in (int, float) for value in x)
    x = np.array(x if numeric else range(len(x)), float)  # type: ignore[assignment]
    rows = [(place, row) for place, point in zip(x, points, strict=True) for row in point["contrasts"]]
    in_points = rows[0][1]["metric"] != LOGPROB
    unit = "points" if in_points else "nats per byte"
    with _style():
        figure = Figure((_WIDTH, 3.6), layout="constrained")
        axes = figure.add_subplot(
            xlabel=_label(report["key"]), ylabel=f"{_label(report['part'])}\n{unit}, 95% interval"
        )
        if numeric and min(x) > 0 and max(x) >= 8 * min(x):
            axes.set_xscale("log")
        axes.set_xticks(x, [_label(point["label"]) for point in points])
        axes.minorticks_off()
        axes.axhline(0, color="black", linewidth=0.8)
        for number, (control, color) in enumerate(_colors([row["control"] for _, row in rows]).items()):
            placed = sorted(
                ((place, row) for place, row in rows if row["control"] == control), key=lambda pair: pair[0]
            )
            places, series = zip(*placed, strict=True)
            delta, low, high = _bounds(series, 100 if in_points else 1)
            aside = offset_copy(axes.transData, figure, 4 * number, 0, "points")
            axes.update_datalim([*zip(places, low, strict=True), *zip(places, high, strict=True)])
            axes.update_datalim(list(zip(places, delta, strict=True)))
            style: Any = {"color": color, "transform": aside, "fmt": "o-" if numeric else "o"}
            axes.errorbar(places, delta, (delta - low, high - delta), label=f"{report['arm']} - {control}", **style)
        axes.autoscale_view()
        _legend(axes)
        return {"sweep": _save(figure, folder, "sweep")}


def draw_ablation(result: Report, folder: Path) -> None:
    rows = [row for row in result["ablations"] if row["subset"] == result["subset"]]
    with _style():
        label = f"{_label(part_name(result))}: gain over {result['control']} (points)"
        figure, axes = _rows([row["ablation"] for row in rows], 1, label)
        y, (delta, low, high) = np.arange(len(rows)), _bounds([row["gain"] for row in rows])
        axes.barh(y, delta, 0.6, color="#9ecae1", label="mean")
        axes.hlines(y, low, high, color="black", linewidth=1, label="95% interval")
        seeds = [(100 * gain, place + 0.2) for place, row in enumerate(rows) for gain in row["gain_by_seed"]]
        axes.scatter(*zip(*seeds, strict=True), 8, color=_COLORS["grounded"], label="a seed", zorder=3)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.axvline(delta[0], color="#999999", linewidth=0.8, linestyle="dotted")
        _legend(axes)
        _save(figure, folder, "ablation")


def _colors(arms: Iterable[str]) -> dict[str, str]:
    spare = cycle(_SPARE_COLORS)
    return {arm: _COLORS.get(arm) or next(spare) for arm in dict.fromkeys(arms)}


@contextmanager
def _style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _save(figure: Figure, folder: Path, name: str) -> bytes:
    for suffix, date in (("svg", "Date"), ("pdf", "CreationDate")):
        with atomic(folder / f"{name}.{suffix}") as scratch:
            figure.savefig(scratch, format=suffix, metadata={date: None})
    return (folder / f"{name}.svg").read_bytes()


def _label(text: str) -> str:
    text = "".join(filter(str.isprintable, text))
    return text if len(text) <= _LONGEST_LABEL else f"{text[:20]}...{text[-21:]}"


def _bounds(contrasts: Sequence[dict[str, Any]], scale: float = 100) -> np.ndarray:
    """[3, contrasts]: each difference and the ends of its interval."""
    return scale * np.array([[row[key] for row in contrasts] for key in ("delta", "low", "high")], float)


def _rows(labels: list[str], marks_per_row: int, x_label: str) -> tuple[Figure, Any]:
    """Axes with a labeled band for each row. Margins are fixed: automatic layout would draw everything twice."""
    labels = list(map(_label, labels))
    height = 1.1 + len(labels) * max(0.24, 0.11 * marks_per_row)
    figure = Figure((_WIDTH, height))
    left = (0.2 + 0.072 * max(map(len, labels))) / _WIDTH
    axes = figure.add_axes((left, 0.5 / height, 0.97 - left, 1 - 1.1 / height))
    axes.set(ylim=(len(labels) - 0.5, -0.5), yticks=[], xlabel=x_label)
    axes.spines["left"].set_visible(False)
    across = axes.get_yaxis_transform()
    for row, label in enumerate(labels):
        axes.text(-0.01, row, label, transform=across, ha="right", va="center")
        if row % 2 == 0:
            axes.axhspan(row - 0.5, row + 0.5, color="#f3f4f6", linewidth=0, zorder=0)
    return figure, axes


def _offset(number: int, count: int) -> float:
    return 0.8 * (number + 0.5) / count - 0.4


def _legend(axes: Any) -> None:
    axes.legend(
        loc="lower right", bbox_to_anchor=(1, 1), ncols=3, columnspacing=1, handletextpad=0.4, borderaxespad=0.2
    )


def _forest(report: Report, colors: dict[str, str]) -> Figure | None:
    parts = list(by_part([row for row in report["contrasts"] if row["metric"] != LOGPROB]).values())
    if not parts:
        return None
    label = "difference in accuracy (points), 95% interval; filled: helps or hurts"
    figure, axes = _rows([part_name(part[0]) for part in parts], len(parts[0]), label)
    axes.axvspan(
        -100 * report["margin"], 100 * report["margin"], color="#009e73", alpha=0.12, linewidth=0, label="margin"
    )
    axes.axvline(0, color="black", linewidth=0.8)
    for number, series in enumerate(zip(*parts, strict=True)):
        y, color = np.arange(len(series)) + _offset(number, len(parts[0])), colors[series[0]["control"]]
        delta, low, high = _bounds(series)
        axes.hlines(y, low, high, color=color, label=f"{series[0]['arm']} - {series[0]['control']}")
        faces = [color if row["verdict"] in ("helps", "hurts") else "white" for row in series]
        axes.scatter(delta, y, 18, facecolors=faces, edgecolors=color, zorder=3)
    _legend(axes)
    return figure


def _seeds(report: Report, colors: dict[str, str]) -> Figure | None:
    parts = list(by_part([row for row in report["scores"] if row["metric"] != LOGPROB]).values())
    if not parts:
        return None
    figure, axes = _rows([part_name(part[0]) for part in parts], len(parts[0]) - 1, "accuracy (%); a point is a seed")
    for number, series in enumerate(zip(*parts, strict=True)):
        offset, arm = _offset(number, len(parts[0])), series[0]["arm"]
        x, y = zip(
            *((100 * mean, row + offset) for row, score in enumerate(series) for mean in score["by_seed"]), strict=True
        )
        axes.scatter(x, y, 12, color=colors[arm], alpha=0.75, linewidths=0, label=arm, zorder=3)
    y = np.arange(len(parts))
    for name, color, style in (("constant", "#999999", "solid"), ("chance", "black", "dotted")):
        levels = 100 * np.array([part[0][name] for part in parts], float)
        axes.vlines(levels, y - 0.5, y + 0.5, color=color, linestyle=style, linewidth=1, label=name)
    _legend(axes)
    return figure


def _curves(curves: Curves, colors: dict[str, str]) -> Figure | None:
    logged = dict.fromkeys(key for runs in curves.values() for rows in runs for row in rows for key in row)
    names = [name for name in logged if name not in _NOT_DRAWN and not name.endswith(_NOT_DRAWN_ENDINGS)]
    names.sort(key=lambda name: name.startswith("validation"))
    if not names:
        return None
    rows = -(-len(names) // 3)
    figure = Figure((_WIDTH, 2.2 * rows + 0.4))
    figure.subplots_adjust(0.07, 0.24 / rows, 0.98, 1 - 0.22 / rows, wspace=0.3, hspace=0.55)
    handles = {}
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 3, number, xlabel="step")
        axes.set_title(_label(name.replace("_", " ")), fontsize=9, y=1)
        axes.locator_params(nbins=4)
        for arm, runs in curves.items():
            for points in filter(None, ([(row["step"], row[name]) for row in run if name in row] for run in runs)):
                marker = "." if len(points) < 4 else None
                (handles[arm],) = axes.plot(*zip(*points, strict=True), color=colors[arm], linewidth=0.9, marker=marker)
    figure.legend(list(handles.values()), list(handles), loc="upper right", ncols=len(handles))
    return figure
