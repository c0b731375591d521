"""Was the comparison fair? Each check reads what the runs recorded, not what the config asked for."""

from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any, Literal

from grounding.config.schema import Config

Status = Literal["pass", "note", "warning", "fail"]
Finding = tuple[str, Status, str]
Records = dict[str, list[dict[str, Any]]]  # each arm's training records, in seed order

_SHARED = {
    "initial_weights": "the text tower's initial weights",
    "tokens_digest": "the same tokens in the same order",
    "tokens": "the token count",
    "step": "the number of steps",
    "digests": "data, tasks and pretrained towers",
}
_IMAGE_IS_USED = 0.01  # nats per token
_COLLAPSED_SCALE = 1.5


def audit(config: Config, inputs: dict[str, Any], records: Records, analysis: dict[str, Any]) -> list[dict[str, str]]:
    trained = {arm: runs for arm, runs in records.items() if config.arms[arm].trained}
    findings = [
        *_pairing(config, trained),
        *_differences(config, trained),
        *_controls(config, analysis),
        *_vision(inputs),
        *_image_use(config, trained),
        *_at_chance(analysis),
        *_data(inputs),
    ]
    return [{"check": check, "status": status, "detail": detail} for check, status, detail in findings]


def _pairing(config: Config, trained: Records) -> Iterator[Finding]:
    def differ(key: str, arms: Iterable[str]) -> bool:
        seeds = zip(*(trained[arm] for arm in arms), strict=True)
        return any(run[key] != runs[0][key] for runs in seeds for run in runs)

    seeds = list(zip(*trained.values(), strict=True))
    saying = [arm for arm in trained if config.arms[arm].says]
    # With no text to replay, an arm that says nothing has no second stage.
    staged = [arm for arm in trained if config.say_weights(config.arms[arm])] or trained
    unshared = [what for key, what in _SHARED.items() if differ(key, staged if key == "step" else trained)]
    unshared += ["the sentences of the say stage"] * differ("sentences_digest", saying)
    if unshared:
        yield "Matched arms", "fail", f"The arms of a seed do not share {'; '.join(unshared)}."
    else:
        yield "Matched arms", "pass", f"In each seed, the arms share {'; '.join(_SHARED.values())}."
    for key in ("device", "precision", "torch"):
        if len(used := {run[key] for runs in seeds for run in runs}) > 1:
            yield "Matched hardware", "warning", f"The runs differ in {key}: {', '.join(sorted(used))}."


def _differences(config: Config, trained: Records) -> Iterator[Finding]:
    described = [
        f"{arm}: images {config.arms[arm].images}, {runs[0]['parameters']:,} trained parameters, losses "
        + " + ".join(f"{weight:g} {name}" for name, weight in config.loss_weights(config.arms[arm]).items())
        + ", then its teacher's labels" * config.arms[arm].says
        + ", then instructions" * bool(config.instruct)
        for arm, runs in trained.items()
    ]
    yield "What differs", "note", ". ".join(described) + "."


def _controls(config: Config, analysis: dict[str, Any]) -> Iterator[Finding]:
    for name, arm in config.arms.items():
        alike = [config.arms[control] for control in arm.controls if config.arms[control].says == arm.says]
        kinds = {control.images for control in alike if control.trained}
        for kind, rival in (("none", "reading the captions"), ("shuffled", "the extra losses and parameters")):
            if arm.controls and kind not in kinds:
                wanted = f"images: {kind}" + " and says: true" * arm.says
                yield "Controls", "warning", f"{name} has no control with {wanted}, so a gain may come from {rival}."
    for note in analysis["notes"]:
        yield "Seeds", "warning", note


def _vision(inputs: dict[str, Any]) -> Iterator[Finding]:
    if not inputs["vision"]:
        return
    if inputs["vision"]["text_supervised"]:
        yield "Vision tower", "warning", "It was pretrained with captions, so it can pass on knowledge from text."
    elif inputs["vision"]["weights"]:
        yield "Vision tower", "note", "It is pretrained. Its name and architecture show no text supervision."
    else:
        yield "Vision tower", "pass", "It started from random weights, with no text supervision."


def _image_use(config: Config, trained: Records) -> Iterator[Finding]:
    for arm, runs in trained.items():
        weights = config.loss_weights(config.arms[arm])
        if config.arms[arm].images != "matched":
            continue
        if "caption_loss" not in runs[0] or "caption" not in weights:
            yield "Image use", "warning", f"Unmeasured for {arm}: it needs data.test and the caption loss."
        else:
            losses = [run["caption_loss"] for run in runs]
            right, wrong, none = (fmean(loss[f"{key}_image"] for loss in losses) for key in ("right", "wrong", "no"))
            used = all(loss["wrong_image"] - loss["right_image"] > _IMAGE_IS_USED for loss in losses)
            detail = f"{arm}: held-out caption loss is {right:.3f} with the right image, {wrong:.3f} with a wrong one"
            detail += f" and {none:.3f} with none." + " In some seed the image makes no difference." * (not used)
            yield "Image use", "pass" if used else "warning", detail
        if any(row.get("logit_scale", 100) < _COLLAPSED_SCALE for run in runs for row in run["metrics"][-1:]):
            yield "Contrastive loss", "warning", f"{arm}: the logit scale fell to about 1, so it matches nothing."


def _at_chance(analysis: dict[str, Any]) -> Iterator[Finding]:
    stuck: dict[str, list[str]] = {}
    scores = [score for score in analysis["scores"] if score["subset"] == "all" and score["chance"] is not None]
    for score in scores:
        # Within two binomial standard errors of the better baseline, or below it.
        baseline = max(score["chance"], score["constant"])
        if score["mean"] <= baseline + 2 * (baseline * (1 - baseline) / score["items"]) ** 0.5:
            stuck.setdefault(score["arm"], []).append(score["task"])
    for arm, tasks in stuck.items():
        yield "At chance", "warning", f"{arm} is not clearly above chance or a constant answer on {', '.join(tasks)}."
    if scores and not stuck:
        yield "At chance", "pass", "Every arm is above chance and the best constant answer on every task."


def _data(inputs: dict[str, Any]) -> Iterator[Finding]:
    for name, split in inputs["data"].items():
        if split["skipped"]:
            detail = f"{split['skipped']:,} unusable samples or rows of data.{name} were skipped in every arm."
            yield "Skipped samples", "warning", detail
        if name != "train":
            detail = (
                f"{split['also_in_train']:,} of the {split['samples']:,} {name} images are files of data.train too."
            )
            yield "Shared images", "warning" if split["also_in_train"] else "pass", detail
    for leak in inputs["leaks"]:
        if leak.get("overlapping"):
            detail = f"{len(leak['overlapping']):,} of {leak['items']:,} items of {leak['task']} share a run of 8 words"
            yield "Text overlap", "warning", f"{detail} with the training text."
    if inputs["dropped_captions"]:
        yield (
            "Filter",
            "note",
            f"{inputs['dropped_captions']:,} captions that state an answer were removed from all arms.",
        )
