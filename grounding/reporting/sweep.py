"""Collects a sweep's report from those of its studies."""

from pathlib import Path
from typing import Any

from grounding.config.files import sweep_points
from grounding.config.schema import Config
from grounding.reporting.contents import REPORT_FORMAT
from grounding.reporting.wording import Report, part_name
from grounding.run_folder import point_path
from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.secrets import without_secrets


def gather_sweep(config: Config, reports: list[Report]) -> Report:
    """Each point has only the rows that its study's answer is about."""
    assert config.sweep
    key, points = next(iter(config.sweep)), list[dict[str, Any]]()
    for number, (study, report) in enumerate(zip(sweep_points(config), reports, strict=True)):
        where = {"task": report["primary"], "subset": config.verdict.subset}
        wanted = (where | {"arm": study.main_arm, "is_control": True}).items()
        values = {name: _public(listed[number]) for name, listed in config.sweep.items()}
        point = {"label": str(values[key]), "values": values, "folder": point_path(Path(), number).as_posix()}
        point |= {"verdict": report["verdict"], "answer": report["answer"]}
        point |= {"scores": [row for row in report["scores"] if where.items() <= row.items()]}
        points.append(point | {"contrasts": [row for row in report["contrasts"] if wanted <= row.items()]})
        if report["against_best"] is None:
            raise GroundingError(f"At {key} = {values[key]}: {report['answer']} Change the verdict section.")
    verdicts = dict.fromkeys(point["verdict"] for point in points)
    said = (f"{verdict} at {', '.join(p['label'] for p in points if p['verdict'] == verdict)}" for verdict in verdicts)
    notes = ["Each point is a study of its own. The verdicts are not corrected for the number of points."]
    part = part_name(points[0]["scores"][0])
    return {
        "format": REPORT_FORMAT,
        "verdict": next(iter(verdicts)) if len(verdicts) == 1 else "inconclusive",
        "answer": f"The verdict on {part}, by {key}: {'; '.join(said)}.",
        "notes": notes + list(dict.fromkeys(note for report in reports for note in report["notes"])),
        "key": key,
        "arm": points[0]["contrasts"][0]["arm"],
        "part": part,
        "points": points,
        **{
            name: [
                {"point": p["label"]} | row for p, report in zip(points, reports, strict=True) for row in report[name]
            ]
            for name in ("scores", "contrasts")
        },
    }


def _public(value: Any) -> Any:
    return value if type(value) in (int, float) else without_secrets(str(value))
