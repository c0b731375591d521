"""Draws the README's figure from a finished things study: `python docs/write_figure.py out/things`."""

import json
import sys
from pathlib import Path

from grounding.reporting.figures import _colors, _forest, _style

ROWS = {
    ("things_size:test:tuned", "pictured"): "size, after a short tuning (primary)",
    ("things_size:test:probe", "pictured"): "size, by probe",
    ("forbes:test:probe", "pictured"): "Forbes's properties, by probe",
    ("newton:test:probe", "pictured"): "NEWTON, by probe",
    ("coda+memory_colors:test:probe", "pictured"): "color, by probe",
    ("things_size:test:1000", "pictured"): "size, zero-shot",
    ("things_size:test:tuned", "unpictured"): "size of objects with no photo, tuned",
    ("piqa", "all"): "PIQA",
}

report = json.loads((Path(sys.argv[1]) / "report.json").read_text(encoding="utf-8"))
report["contrasts"] = [
    row | {"task": name, "subset": "all"}
    for part, name in ROWS.items()
    for row in report["contrasts"]
    if (row["task"], row["subset"]) == part
]
with _style():
    _forest(report, _colors(report["arms"])).savefig(Path(__file__).parent / "things.png", dpi=130, bbox_inches="tight")
