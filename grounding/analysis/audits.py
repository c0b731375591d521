"""Was the comparison fair? Each check reads what the runs recorded, and passes only where it could have failed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from grounding.analysis.records import LOGPROB, Analysis, Finding, Status
from grounding.analysis.verdicts import Evidence
from grounding.config.schema import Arm, Config
from grounding.records import Inputs, TrainedRun
from grounding_eval.statistics import ALPHA, holm

Check = tuple[str, Status, str]
Records = dict[str, list[TrainedRun]]  # each arm's, in seed order
Curve = list[dict[str, float]]  # a run's logged steps
Curves = dict[str, list[Curve]]

_SHARED = {
    "initial_weights": "the text tower's initial weights",
    "tokens_digest": "the same tokens in the same order",
    "tokens": "the token count",
    "step": "the number of steps",
    "digests": "data, tasks and pretrained towers",
}
_MATCHING_LOSSES = ("contrastive", "siglip", "token_contrastive")
_IMAGE_IS_USED = 0.01  # nats per token
_NEAR_CHANCE = 0.98  # of a matching loss's value when it tells nothing apart
_COLLAPSED_SCALE = 1.5
_MOST_PERPLEXITY_RISE = 0.02


def audit(
    config: Config,
    inputs: Inputs,
    trained: Records,
    curves: Curves,
    other_versions: list[str],
    evidence: Evidence,
    analysis: Analysis,
) -> list[Finding]:
    checks = [
        *_matched_arms(config, trained),
        *_matched_software(trained, other_versions),
        _differences(config, trained),
        *_controls(config),
        *_seeds(analysis),
        *_harm(config, inputs, evidence),
        *_vision(inputs),
        *_image_use(config, trained),
        *_collapse(config, curves),
        *_at_chance(config, analysis),
        *_images(inputs),
        *_text(inputs),
    ]
    return [Finding(check=check, status=status, detail=detail) for check, status, detail in checks]


def unshared(config: Config, arms: Sequence[tuple[Arm, Sequence[Mapping[str, Any]]]]) -> list[str]:
    """What the runs of some seed should share across trained arms, and do not."""

    def differ(key: str, by_arm: list[Sequence[Mapping[str, Any]]]) -> bool:
        return any(not _same(run.get(key), runs[0].get(key)) for runs in zip(*by_arm, strict=True) for run in runs)

    everyone = [runs for _, runs in arms]
    # With no text to replay, an arm that says nothing has no second stage.
    staged = [runs for arm, runs in arms if config.say_weights(arm)] or everyone
    among = {"step": [staged]}
    seeing, blind = ([runs for arm, runs in arms if (arm.images == "none") is lacks] for lacks in (False, True))
    found = []
    if config.train.read_every and seeing and blind:
        # Only arms with images contrast the captions that the tower skips, so only they can control for those.
        among |= {"tokens_digest": [seeing, blind], "tokens": [seeing, blind]}
        if len(seeing) < 2 or differ("lm_digest", everyone) or not _all_have_a_seeing_control(config):
            found.append("the captions, of which train.read_every leaves most to the arms with images")
    found += [what for key, what in _SHARED.items() if any(differ(key, group) for group in among.get(key, [everyone]))]
    if differ("sentences_digest", [runs for arm, runs in arms if arm.says]):
        found.append("the sentences of the say stage")
    return found


def _all_have_a_seeing_control(config: Config) -> bool:
    judged = (arm for arm in config.arms.values() if arm.controls and arm.images != "none")
    return all(any(config.arms[name].images != "none" for name in arm.controls) for arm in judged)


def _same(first: Any, second: Any) -> bool:
    """Whether two records agree. A hash that only one of them has is no difference."""
    if isinstance(first, dict):
        return all(first[name] == second[name] for name in first.keys() & second.keys())
    return bool(first == second)


def _matched_arms(config: Config, trained: Records) -> Iterator[Check]:
    if len(trained) < 2:
        yield "Matched arms", "not checked", "No second arm is trained."
    elif missing := unshared(config, [(config.arms[arm], runs) for arm, runs in trained.items()]):
        yield "Matched arms", "fail", f"The arms of a seed do not share {'; '.join(missing)}."
    elif config.train.read_every and len({config.arms[arm].images == "none" for arm in trained}) > 1:
        blind = ", ".join(arm for arm in trained if config.arms[arm].images == "none")
        detail = f"The arms with images share all their inputs. {blind} reads the captions of only one image in "
        yield "Matched arms", "warning", f"{detail}{config.train.read_every}, so it controls only for the LM's losses."
    else:
        yield "Matched arms", "pass", f"In each seed, the arms share {'; '.join(_SHARED.values())}."


def _matched_software(trained: Mapping[str, Sequence[Mapping[str, Any]]], other_versions: list[str]) -> Iterator[Check]:
    for key in ("device", "precision", "torch"):
        if len(used := {run[key] for runs in trained.values() for run in runs}) > 1:
            yield "Matched hardware", "warning", f"The runs differ in {key}: {', '.join(sorted(used))}."
    if other_versions:
        yield "Matched versions", "warning", f"From some run to the study, {'; '.join(other_versions)}."


def _differences(config: Config, trained: Records) -> Check:
    described = []
    for name, runs in trained.items():
        arm = config.arms[name]
        weights = runs[0].get("losses") or config.loss_weights(arm)
        stages = [" + ".join(f"{weight:g} {loss}" for loss, weight in weights.items())]
        if arm.says:
            stages.append("its teacher's labels")
        if config.instruct:
            stages.append("instructions")
        parameters = f"{runs[0]['parameters']:,} trained parameters"
        described.append(f"{name}: images {arm.images}, {parameters}, losses {', then '.join(stages)}")
    return "What differs", "note", ". ".join(described) + "."


def _controls(config: Config) -> Iterator[Check]:
    for name, arm in config.arms.items():
        alike = [config.arms[control] for control in arm.controls if config.arms[control].says == arm.says]
        kinds = {control.images for control in alike if control.trained}
        for kind, rival in (("none", "reading the captions"), ("shuffled", "the extra losses and parameters")):
            if arm.controls and kind not in kinds:
                wanted = f"images: {kind} and says: true" if arm.says else f"images: {kind}"
                yield "Controls", "warning", f"{name} has no control with {wanted}, so a gain may come from {rival}."


def _seeds(analysis: Analysis) -> Iterator[Check]:
    for note in analysis["notes"]:
        yield "Seeds", "warning", note


def _harm(config: Config, inputs: Inputs, evidence: Evidence) -> Iterator[Check]:
    """Did training damage a pretrained LM? A damaged control flatters the arm."""
    if not config.model.text.name:
        return
    trained = [arm for arm in evidence.arms if arm not in evidence.fixed]
    if not evidence.fixed or not trained:
        yield "Harm", "not checked", "It needs an untrained arm, such as base."
        return
    base = next(iter(evidence.fixed))
    yield _perplexity_harm(evidence, trained, base)
    probes = {leak["task"] for leak in inputs["leaks"] if "stated" in leak}
    general = {part.task for part in evidence.parts if part.metric != LOGPROB} - probes
    yield _task_harm(evidence, trained, base, general)


def _perplexity_harm(evidence: Evidence, trained: list[str], base: str) -> Check:
    def perplexity(arm: str, task: str) -> float:
        return fmean(run.task_summary(task)["word_perplexity"] for run in evidence.arms[arm])

    untouched = evidence.arms[base][0]
    tasks = [task for task in untouched.tasks if "word_perplexity" in untouched.task_summary(task)]
    if not tasks:
        return "Harm to perplexity", "not checked", "It needs a task of plain text, such as wikitext2."
    rises = {(arm, task): perplexity(arm, task) / perplexity(base, task) - 1 for arm in trained for task in tasks}
    listed = "; ".join(f"{arm} {rise:+.1%} on {task}" for (arm, task), rise in rises.items())
    detail = f"Perplexity per word against {base}: {listed}."
    if harmed := list(dict.fromkeys(arm for (arm, _), rise in rises.items() if rise > _MOST_PERPLEXITY_RISE)):
        damage = f"Training damaged {', '.join(harmed)} by more than {_MOST_PERPLEXITY_RISE:.0%}."
        return "Harm to perplexity", "warning", f"{damage} {detail}"
    return "Harm to perplexity", "pass", detail


def _task_harm(evidence: Evidence, trained: list[str], base: str, general: set[str]) -> Check:
    check, changes, harmed = "Harm to general tasks", [], []
    for arm in trained:
        contrasts = evidence.contrasts(arm, base) if general else []
        rows = [row for row in contrasts if row["task"] in general and row["subset"] == "all"]
        for row, adjusted_p in zip(rows, holm([row["p"] for row in rows]), strict=True):
            if row["low"] is None or row["high"] is None:
                continue
            interval = f"{100 * row['delta']:+.1f} [{100 * row['low']:+.1f}, {100 * row['high']:+.1f}]"
            changes.append(f"{arm} {interval} on {row['task']}")
            if row["high"] < 0 and adjusted_p < ALPHA:
                harmed.append(changes[-1])
    if not changes:
        return check, "not checked", "It needs a task that is no probe, such as piqa."
    if harmed:
        return check, "warning", f"Clearly below {base}, in points: {'; '.join(harmed)}."
    return check, "pass", f"No arm is clearly below {base}. In points: {'; '.join(changes)}."


def _vision(inputs: Inputs) -> Iterator[Check]:
    if not (vision := inputs["vision"]):
        return
    if vision["text_supervised"]:
        yield "Vision tower", "warning", "It was pretrained with captions, so it can pass on knowledge from text."
    elif vision["weights"]:
        yield "Vision tower", "note", "It is pretrained. Its name and architecture show no text supervision."
    else:
        yield "Vision tower", "pass", "It started from random weights, with no text supervision."


def _image_use(config: Config, trained: Records) -> Iterator[Check]:
    for arm, runs in trained.items():
        if config.arms[arm].images != "matched":
            continue
        losses = [run.get("caption_loss", {}) for run in runs]
        if "caption" not in config.loss_weights(config.arms[arm]) or not all("wrong_image" in loss for loss in losses):
            yield "Image use", "not checked", f"For {arm}, it needs data.test and the caption loss."
            continue
        gains = [loss["wrong_image"] - loss["right_image"] for loss in losses]
        used = min(gains) > _IMAGE_IS_USED and all(loss.get("image_gain_low", math.inf) > 0 for loss in losses)
        detail = f"{arm}: the right image lowers held-out caption loss by {fmean(gains):.3f} nats a token"
        if all("image_gain_low" in loss for loss in losses):
            low, high = (fmean(loss[f"image_gain_{end}"] for loss in losses) for end in ("low", "high"))
            detail += f" [{low:.3f}, {high:.3f}]"
        detail += ", against a wrong one."
        if used:
            yield "Image use", "pass", detail
        else:
            yield "Image use", "warning", f"{detail} In some seed the image makes no clear difference."


def _final_losses(config: Config, arm: str, curves: Sequence[Curve]) -> Iterator[tuple[str, float, float | None]]:
    """For each seed and each loss that matches images to text: its name, its last value, and its value at chance."""
    if config.arms[arm].images != "matched":
        return
    for name in _MATCHING_LOSSES:
        for curve in curves:
            rows = [row for row in curve if name in row]
            if not (last := rows[-max(len(rows) // 10, 1) :]):
                continue
            loss, chance = fmean(row[name] for row in last), None
            if all(f"{name}/chance" in row for row in last):
                chance = fmean(row[f"{name}/chance"] for row in last)
            elif last[-1].get("logit_scale", math.inf) < _COLLAPSED_SCALE:
                chance = loss  # The logits are all but equal.
            elif name == "contrastive":
                chance = math.log(config.train.batch_size)
            yield name, loss, chance


def collapsed_losses(config: Config, arm: str, curves: Sequence[Curve]) -> list[str]:
    """A phrase for each of an arm's contrastive losses that, in some seed, ended up telling nothing apart."""
    collapsed = {
        name: f"the {name} loss collapsed: it ended at {loss:.3f}, and chance is {chance:.3f}"
        for name, loss, chance in _final_losses(config, arm, curves)
        if chance is not None and loss >= _NEAR_CHANCE * chance
    }
    return list(collapsed.values())


def _collapse(config: Config, curves: Curves) -> Iterator[Check]:
    for name, arm in config.arms.items():
        if (
            name not in curves
            or arm.images != "matched"
            or config.loss_weights(arm).keys().isdisjoint(_MATCHING_LOSSES)
        ):
            continue
        finals = list(_final_losses(config, name, curves[name]))
        if collapsed := collapsed_losses(config, name, curves[name]):
            remedy = "Check that the images differ, and the learning rates and the number of steps."
            yield "Contrastive loss", "warning", f"In {name}, {'; '.join(collapsed)}. {remedy}"
        elif len(finals) < len(curves[name]) or any(chance is None for _, _, chance in finals):
            yield "Contrastive loss", "not checked", f"Some run of {name} did not log it beside its value at chance."
        else:
            yield "Contrastive loss", "pass", f"In every seed of {name}, it ended below its value at chance."


def _at_chance(config: Config, analysis: Analysis) -> Iterator[Check]:
    stuck: dict[str, list[str]] = {}
    alarming, checked = set(), False
    for score in analysis["scores"]:
        is_headline = (score["task"], score["subset"]) == (analysis["primary"], analysis["subset"])
        if score["chance"] is None or not (is_headline or score["subset"] == "all"):
            continue
        checked, baseline = True, max(score["chance"], score["constant"] or 0)
        # Within two binomial standard errors of the better baseline, or below it.
        if score["mean"] <= baseline + 2 * (baseline * (1 - baseline) / score["items"]) ** 0.5:
            whole = score["subset"] == "all"
            where = score["task"] if whole else f"the {score['subset']} items of {score['task']}"
            stuck.setdefault(score["arm"], []).append(where)
            # A subset may be chosen just because a control cannot know it.
            if whole or config.arms[score["arm"]].controls:
                alarming.add(score["arm"])
    for arm, places in stuck.items():
        detail = f"{arm} is not clearly above chance or a constant answer on {', '.join(places)}."
        yield "At chance", "warning" if arm in alarming else "note", detail
    if not checked:
        yield "At chance", "not checked", "No task has a level of chance."
    elif not stuck:
        yield "At chance", "pass", "Every arm beats chance and a constant answer, in each task and the answer's subset."


def _images(inputs: Inputs) -> Iterator[Check]:
    splits: Mapping[str, Mapping[str, Any]] = inputs["data"]
    for name, split in splits.items():
        if split["skipped"]:
            detail = f"{split['skipped']:,} unusable samples or rows of data.{name} were skipped in every arm."
            yield "Skipped samples", "warning", detail
        if name == "train":
            continue
        detail = f"{split['also_in_train']:,} of the {split['samples']:,} {name} images are in data.train too."
        if split["also_in_train"]:
            yield "Shared images", "warning", detail
        elif "resized_copies" in split:
            yield "Shared images", "pass", detail
        else:
            yield (
                "Shared images",
                "not checked",
                f"No {name} file is in data.train, but resized copies were not sought.",
            )
    if len(splits) == 1:
        yield "Shared images", "not checked", "The study has no held-out images."


def _text(inputs: Inputs) -> Iterator[Check]:
    sought = [leak for leak in inputs["leaks"] if "overlapping" in leak]
    for leak in sought:
        items = f"of the {leak['items']:,} items of {leak['task']}"
        if leak["overlapping"]:
            detail = f"{len(leak['overlapping']):,} {items} are in the training text, whole or for a run of 8 words."
            yield "Text overlap", "warning", detail
        elif "unchecked" not in leak:
            yield "Text overlap", "not checked", f"Those {items} that have under 8 words were not sought."
        elif leak["unchecked"]:
            yield "Text overlap", "not checked", f"{leak['unchecked']:,} {items} have too little text to be sought."
    if clean := [leak["task"] for leak in sought if not leak["overlapping"] and leak.get("unchecked") == 0]:
        yield "Text overlap", "pass", f"No item of {', '.join(clean)} is in the training text."
    if dropped := inputs["dropped_captions"]:
        yield "Filter", "note", f"{dropped:,} captions that give an answer away were removed from all arms."
