"""Puts a study's headline into sentences."""

from collections.abc import Iterator

from grounding.analysis.headline import Headline
from grounding.analysis.records import LOGPROB, Analysis, Score
from grounding.config.schema import Config
from grounding.reporting.wording import interval, level

_OPENINGS = {
    "helps": "{cause} helped on {task}.",
    "hurts": "{cause} hurt on {task}.",
    "no effect": "{cause} made no difference larger than {margin:g} points on {task}.",
    "inconclusive": "this study cannot tell whether {cause} helps on {task}.",
}
_REASONS = {
    "unmatched": "The arms were not matched, so no contrast has a verdict.",
    "one seed": "One seed cannot tell an effect from the noise of training.",
    "collapsed": "The {arm} arm's contrastive loss collapsed, so it did not get what the images could teach.",
    "not above untouched": (
        "The {arm} arm beat its trained controls but not the untouched model, so training may only have damaged them."
    ),
}


def word_answer(headline: Headline, analysis: Analysis, config: Config) -> str:
    if headline.score is None:
        return f"There is no answer, because {headline.task} has no {headline.lacking}."
    task = headline.task if headline.subset == "all" else f"the {headline.subset} items of {headline.task}"
    if headline.score["metric"] not in ("acc", LOGPROB):
        task += f", by {headline.score['metric']}"
    cause = "seeing images" if config.arms[headline.arm].images == "matched" else f"the {headline.arm} arm's training"
    opening = _OPENINGS[headline.verdict].format(cause=cause, task=task, margin=100 * analysis["margin"])
    sentences = [opening[0].upper() + opening[1:]]
    if headline.withheld:
        sentences.append(_REASONS[headline.withheld].format(arm=headline.arm))
    sentences += _figures(headline, headline.score, analysis["seeds"], config)
    sentences += _extent(headline, analysis, config.eval.limit)
    return " ".join(sentences)


def _figures(headline: Headline, score: Score, seeds: int, config: Config) -> Iterator[str]:
    metric = score["metric"]
    unit, difference_unit = (" nats per byte", "nats per byte") if metric == LOGPROB else ("%", "points")
    against = " and ".join(f"{interval(row, metric)} against {row['control']}" for row in headline.contrasts)
    basis = f"{difference_unit}, 95% intervals, {seeds} {'seed' if seeds == 1 else 'seeds'}"
    yield f"The {headline.arm} arm scored {level(score['mean'], metric)}{unit}: {against} ({basis})."
    best = headline.against_best
    if best and len(headline.contrasts) > 1 and not all(arm.trained for arm in config.arms.values()):
        yield f"Against the best of these, {best['control']}, it is {interval(best, metric)}."
    if "over_constant" in score:
        over = {"delta": score["over_constant"], "low": score["over_constant_low"], "high": score["over_constant_high"]}
        yield f"Against the best constant answer, it is {interval(over, metric)}."
    if headline.verdict == "helps" and headline.at_chance:
        yield "That score is still no better than guessing or a constant answer."


def _extent(headline: Headline, analysis: Analysis, limit: int | None) -> Iterator[str]:
    """Says so if the answer rests on a part of its task."""
    asked = max(score["items"] for score in analysis["scores"] if score["task"] == headline.task)
    is_limited = limit is not None and asked >= limit
    if headline.portion:
        cause = f" (eval.limit is {limit:,})" if is_limited else ""
        yield f"Only {asked:,} of the task's {headline.portion['whole_items']:,} items were asked{cause}."
    elif is_limited:
        yield f"Only {asked:,} items were asked, which may not be the whole task (eval.limit is {limit:,})."
