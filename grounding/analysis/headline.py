"""Picks the facts that a study's answer states: its last arm that has controls, on the primary task."""

from dataclasses import dataclass, field

from grounding.analysis.records import Analysis, Contrast, Portion, Score, Withheld
from grounding.config.schema import Config


@dataclass
class Headline:
    task: str
    subset: str
    arm: str
    verdict: str = "inconclusive"
    lacking: str | None = None  # the items or the measure that the task does not have; if so, the rest is empty
    withheld: Withheld | None = None
    score: Score | None = None
    contrasts: list[Contrast] = field(default_factory=list)  # against each control and the untouched model
    against_best: Contrast | None = None  # the one of those whose other arm scored highest
    portion: Portion | None = None
    at_chance: bool = False  # whether it scored no more than guessing or a constant answer


def find_headline(analysis: Analysis, config: Config) -> Headline:
    assert analysis["primary"]
    where = analysis["primary"], analysis["subset"], config.main_arm
    scores = [row for row in analysis["scores"] if (row["task"], row["subset"], row["arm"]) == where]
    if not scores:
        return Headline(*where, lacking=f"{analysis['subset']} items")
    (score,) = scores
    if analysis["metric"] not in ("acc", score["metric"]):
        return Headline(*where, lacking=analysis["metric"])
    (verdict,) = (row for row in analysis["verdicts"] if (row["task"], row["subset"], row["arm"]) == where)
    contrasts = [row for row in analysis["contrasts"] if (row["task"], row["subset"], row["arm"]) == where]
    return Headline(
        *where,
        verdict=verdict["verdict"],
        withheld=verdict["withheld"],
        score=score,
        contrasts=contrasts,
        against_best=min(contrasts, key=lambda row: row["delta"]),
        portion=analysis["partial"].get(score["task"]),
        at_chance=score["chance"] is not None and score["mean"] <= max(score["chance"], score["constant"] or 0),
    )
