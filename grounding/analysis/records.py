"""The rows that the analysis gives, as `report.json` stores them."""

from typing import Literal, NotRequired, TypedDict

LOGPROB = "logprob"  # the metric of a task that has no right answers

# Why a verdict is `inconclusive`, whatever its intervals say.
Withheld = Literal["unmatched", "one seed", "collapsed", "not above untouched"]
Status = Literal["pass", "note", "not checked", "warning", "fail"]


class Difference(TypedDict):
    delta: float
    low: float | None  # None with a single cluster
    high: float | None


class Contrast(Difference):
    """An arm less another, on one subset of a task."""

    task: str
    subset: str
    arm: str
    control: str
    is_control: bool  # If not, it is the untouched model.
    metric: str
    verdict: str
    p: float
    p_adjusted: float
    detectable: float | None
    seeds_needed: int | None
    clusters: int
    logprob: Difference | None


class Score(TypedDict):
    task: str
    subset: str
    arm: str
    metric: str
    items: int
    mean: float
    by_seed: list[float]
    chance: float | None
    constant: float | None
    # Only for a probe about single objects:
    over_constant: NotRequired[float]
    over_constant_low: NotRequired[float | None]
    over_constant_high: NotRequired[float | None]


class ArmVerdict(TypedDict):
    """An arm against all its controls, on one subset of a task."""

    task: str
    subset: str
    arm: str
    verdict: str
    withheld: Withheld | None


class Portion(TypedDict):
    items: int
    whole_items: int


class Analysis(TypedDict):
    seeds: int
    primary: str | None
    subset: str
    metric: str
    margin: float
    target_effect: float
    partial: dict[str, Portion]  # the tasks of which only a part was asked
    notes: list[str]
    verdicts: list[ArmVerdict]
    contrasts: list[Contrast]
    scores: list[Score]


class Finding(TypedDict):
    check: str
    status: Status
    detail: str
