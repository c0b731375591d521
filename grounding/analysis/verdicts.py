"""Decides every verdict. Tables, figures and the report's answer only repeat what `Evidence` gives."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from grounding.analysis.parts import Arms, Part, portions, split_into_parts
from grounding.analysis.records import LOGPROB, Analysis, ArmVerdict, Contrast, Difference, Score, Withheld
from grounding.config.sections.evaluation import Verdict
from grounding_datasets.common.errors import GroundingError
from grounding_eval.statistics import Estimate, holm, judge, paired_estimate

_ONE_SEED = "With one seed, training noise is unmeasured, so there is no verdict: the intervals cover only the items."
_TWO_SEEDS = "Two seeds measure training noise poorly: the 95% intervals can cover as little as 91%. Use three or more."


@dataclass
class Evidence:
    """The arms' scores, and what is known about how far they can be trusted."""

    arms: Arms  # An arm with one run is paired with every seed.
    settings: Verdict
    fixed: Collection[str] = ()  # arms that are one given model, and so have no training noise
    matched: bool = True  # whether the arms differ only as they should
    collapsed: Collection[str] = ()  # arms that failed to learn from their images

    @cached_property
    def parts(self) -> list[Part]:
        parts = list(split_into_parts(self.arms, self.settings.metric, self.settings.subset))
        if not parts:
            folder = next(iter(self.arms.values()))[0].folder
            raise GroundingError(f"{folder} has no task with a score for each item, so nothing can be compared.")
        return parts

    def analyze(self, controls: Mapping[str, Sequence[str]], untouched: Sequence[str] = ()) -> Analysis:
        """Judge each arm of `controls` against all that it lists. To help, it must beat the `untouched` arms too."""
        contrasts, verdicts = list[Contrast](), list[ArmVerdict]()
        for arm, its_controls in controls.items():
            rivals = dict.fromkeys([*its_controls, *untouched])
            by_rival = [self.contrasts(arm, name, name in its_controls) for name in rivals]
            for against_each in zip(*by_rival, strict=True):
                contrasts += against_each
                verdicts.append(self._against_all(against_each, untouched))
        seeds = max(map(len, self.arms.values()))
        return Analysis(
            seeds=seeds,
            primary=self.settings.primary,
            subset=self.settings.subset,
            metric=self.settings.metric,
            margin=self.settings.margin,
            target_effect=self.settings.target_effect,
            partial=portions([runs[0] for runs in self.arms.values()]),
            notes=[_ONE_SEED] if any(map(self._has_one_seed, self.arms)) else [_TWO_SEEDS] if seeds == 2 else [],
            verdicts=verdicts,
            contrasts=contrasts,
            scores=[score for part in self.parts for score in _scores(part)],
        )

    def contrasts(self, arm: str, control: str, is_control: bool = False) -> list[Contrast]:
        """One for each part. All but the primary task's chosen subset form one Holm family."""
        estimates = [
            paired_estimate(part.values[arm] - part.values[control], part.clustering, part.metric != LOGPROB)
            for part in self.parts
        ]
        headline = self.settings.primary, self.settings.subset
        family = [number for number, part in enumerate(self.parts) if (part.task, part.subset) != headline]
        adjusted = dict(zip(family, holm([estimates[number].p for number in family]), strict=True))
        return [
            self._contrast(part, arm, control, is_control, estimate, adjusted.get(number, estimate.p))
            for number, (part, estimate) in enumerate(zip(self.parts, estimates, strict=True))
        ]

    def _contrast(
        self, part: Part, arm: str, control: str, is_control: bool, estimate: Estimate, adjusted_p: float
    ) -> Contrast:
        # The margin and the target effect are in accuracy, so a log-probability has neither.
        is_accuracy, noise, logprob = part.metric != LOGPROB, estimate.noise, None
        verdict = judge(estimate, adjusted_p, self.settings.margin if is_accuracy else 0)
        if self._withheld(arm, [control], verdict):
            verdict = "inconclusive"
        if part.logprobs:
            logprob = _difference(paired_estimate(part.logprobs[arm] - part.logprobs[control], part.clustering, False))
        return {
            "task": part.task,
            "subset": part.subset,
            "arm": arm,
            "control": control,
            "is_control": is_control,
            "metric": part.metric,
            **_difference(estimate, 1.0 if is_accuracy else np.inf),
            "verdict": verdict,
            "p": estimate.p,
            "p_adjusted": adjusted_p,
            "detectable": noise.detectable if noise else None,
            "seeds_needed": noise.seeds_to_detect(self.settings.target_effect) if noise and is_accuracy else None,
            "clusters": part.clustering.count,
            "logprob": logprob,
        }

    def _has_one_seed(self, arm: str) -> bool:
        return len(self.arms[arm]) == 1 and arm not in self.fixed

    def _withheld(self, arm: str, controls: Sequence[str], verdict: str) -> Withheld | None:
        """Why a verdict may not be given, if anything forbids it."""
        if not self.matched:
            return "unmatched"
        if any(map(self._has_one_seed, (arm, *controls))):
            return "one seed"
        # A gain is real even so. The lack of one says nothing about images.
        return "collapsed" if arm in self.collapsed and verdict != "helps" else None

    def _against_all(self, contrasts: Sequence[Contrast], untouched: Sequence[str]) -> ArmVerdict:
        first, controls = contrasts[0], [row for row in contrasts if row["is_control"]]
        words = {row["verdict"] for row in controls}
        verdict = words.pop() if len(words) == 1 else "inconclusive"
        withheld = self._withheld(first["arm"], [row["control"] for row in controls], verdict)
        # Training may have damaged the controls, and beating a damaged control is no gain.
        beats_trained = {row["verdict"] for row in controls if row["control"] not in untouched} == {"helps"}
        if beats_trained and any(row["verdict"] != "helps" for row in contrasts):
            verdict, withheld = "inconclusive", "not above untouched"
        return ArmVerdict(
            task=first["task"], subset=first["subset"], arm=first["arm"], verdict=verdict, withheld=withheld
        )


def _difference(estimate: Estimate, bound: float = np.inf) -> Difference:
    if estimate.interval is None:
        return Difference(delta=estimate.delta, low=None, high=None)
    low, high = estimate.interval
    return Difference(delta=estimate.delta, low=max(low, -bound), high=min(high, bound))


def _scores(part: Part) -> Iterator[Score]:
    for arm, values in part.values.items():
        score = Score(
            task=part.task,
            subset=part.subset,
            arm=arm,
            metric=part.metric,
            items=part.items,
            mean=float(values.mean()),
            by_seed=values.mean(1).tolist(),
            chance=part.baselines.get("chance"),
            constant=part.baselines.get("constant"),
        )
        if part.constant is not None:
            over = _difference(paired_estimate(values - part.constant, part.clustering), 1.0)
            score |= {
                "over_constant": over["delta"],
                "over_constant_low": over["low"],
                "over_constant_high": over["high"],
            }
        yield score
