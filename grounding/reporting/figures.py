"""The report's figures, as SVG and PDF."""

import warnings
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from grounding.reporting.wording import Report, by_part, part_name
from grounding_datasets.files import atomic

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
_CURVES = {
    "blind": "blind loss",
    "caption": "caption loss",
    "contrastive": "contrastive loss",
    "siglip": "SigLIP loss",
    "token_contrastive": "token-level contrastive loss",
    "say": "loss on the teacher's labels",
    "validation_no_image": "validation loss, no image",
    "validation_text_to_image_r1": "validation R@1, text to image",
    "validation_image_to_text_r1": "validation R@1, image to text",
}
_WIDTH = 7.5  # inches
_LONGEST_LABEL = 44

Curves = dict[str, list[list[dict[str, float]]]]


def draw_all(report: Report, curves: Curves, folder: Path) -> dict[str, bytes]:
    """Writes each figure in both formats, and returns the SVGs."""
    spare = iter(_SPARE_COLORS * len(report["arms"]))
    colors = {arm: _COLORS.get(arm) or next(spare) for arm in report["arms"]}
    drawn = {}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figures = {
            "contrasts": _forest(report, colors),
            "seeds": _seeds(report, colors),
            "curves": _curves(curves, colors),
        }
        for name, figure in figures.items():
            if figure is None:
                continue
            for suffix, date in (("svg", "Date"), ("pdf", "CreationDate")):
                with atomic(folder / f"{name}.{suffix}") as scratch:
                    figure.savefig(scratch, format=suffix, metadata={date: None})
            drawn[name] = (folder / f"{name}.svg").read_bytes()
    return drawn


def _rows(labels: list[str], marks_per_row: int, x_label: str) -> tuple[Figure, Any]:
    """Axes with a labeled band for each row. Margins are fixed: automatic layout would draw everything twice."""
    labels = ["".join(filter(str.isprintable, label)) for label in labels]
    labels = [label if len(label) <= _LONGEST_LABEL else f"{label[:20]}...{label[-21:]}" for label in labels]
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
    parts = list(by_part([row for row in report["contrasts"] if row["metric"] == "acc"]).values())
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
        delta, low, high = (100 * np.array([row[key] for row in series], float) for key in ("delta", "low", "high"))
        axes.hlines(y, low, high, color=color, label=f"{series[0]['arm']} - {series[0]['control']}")
        faces = [color if row["verdict"] in ("helps", "hurts") else "white" for row in series]
        axes.scatter(delta, y, 18, facecolors=faces, edgecolors=color, zorder=3)
    _legend(axes)
    return figure


def _seeds(report: Report, colors: dict[str, str]) -> Figure | None:
    parts = list(by_part([row for row in report["scores"] if row["metric"] == "acc"]).values())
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
    logged = {key for runs in curves.values() for rows in runs for row in rows for key in row}
    names = [name for name in _CURVES if name in logged]
    if not names:
        return None
    rows = -(-len(names) // 3)
    figure = Figure((_WIDTH, 2.2 * rows + 0.4))
    figure.subplots_adjust(0.07, 0.24 / rows, 0.98, 1 - 0.22 / rows, wspace=0.3, hspace=0.55)
    handles = {}
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, 3, number, xlabel="step")
        axes.set_title(_CURVES[name], fontsize=9, y=1)
        axes.locator_params(nbins=4)
        for arm, runs in curves.items():
            for points in filter(None, ([(row["step"], row[name]) for row in run if name in row] for run in runs)):
                marker = "." if len(points) < 4 else None
                (handles[arm],) = axes.plot(*zip(*points, strict=True), color=colors[arm], linewidth=0.9, marker=marker)
    figure.legend(list(handles.values()), list(handles), loc="upper right", ncols=len(handles))
    return figure
