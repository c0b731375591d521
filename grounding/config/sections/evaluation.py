"""The `eval` and `verdict` sections."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from grounding.config.sections.base import Count, Section, Share

Subset = Literal["all", "stated", "unstated", "pictured", "unpictured", "pictured_unstated"]
Metric = Literal["acc", "acc_norm", "acc_prior", "acc_paired"]


class Eval(Section):
    tasks: Annotated[list[str], Field(min_length=1)] = ["piqa"]
    """Task names, groups or files."""
    limit: Count | None = None
    """Use at most this many items, drawn from the whole of each task."""
    shots: Annotated[int, Field(ge=0)] = 0
    """Worked examples before each question."""
    readouts: list[Literal["similarity", "imagination"]] = []
    """More ways to answer the probes, for the arms that can. `imagination` needs `losses.imagine`."""

    @field_validator("tasks", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class Verdict(Section):
    primary: str | None = None
    """The task that the report's answer is about. By default, the first."""
    subset: Subset = "all"
    """The part of the primary task that the answer is about. It alone is not corrected for multiple tests."""
    metric: Metric = "acc"
    """The measure that decides, in each task that has it. The other tasks use `acc`."""
    margin: Share = 0.02
    """A difference in accuracy smaller than this counts as no effect."""
    target_effect: Annotated[float, Field(gt=0, le=1)] = 0.05
    """The report says how many seeds would detect a difference of this size."""
