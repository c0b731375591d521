"""The report's tables as plain text. Each output format only escapes and lays them out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grounding.analysis.records import LOGPROB

Report = dict[str, Any]
MISSING = "-"


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # the rest are numbers, aligned right


def level(value: float | None, metric: str = "acc") -> str:
    return MISSING if value is None else f"{100 * value:.1f}" if metric.startswith("acc") else f"{value:.3f}"


def change(value: float, metric: str = "acc") -> str:
    return f"{100 * value:+.1f}" if metric.startswith("acc") else f"{value:+.3f}"


def interval(contrast: Mapping[str, Any], metric: str) -> str:
    if contrast["low"] is None:
        return f"{change(contrast['delta'], metric)} [no interval]"
    delta, low, high = (change(contrast[key], metric) for key in ("delta", "low", "high"))
    return f"{delta} [{low}, {high}]"


def with_metric(name: str, metric: str) -> str:
    return name if metric == "acc" else f"{name} ({'nats/byte' if metric == LOGPROB else metric})"


def part_name(row: dict[str, Any]) -> str:
    name = row["task"] if row["subset"] == "all" else f"{row['task']}, {row['subset']}"
    return with_metric(name, row.get("metric", "acc"))


def by_part(rows: list[dict[str, Any]]) -> dict[tuple[str, str], list[dict[str, Any]]]:
    parts: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in rows:
        parts.setdefault((row["task"], row["subset"]), []).append(row)
    return parts


def scores_table(report: Report) -> Table:
    def items(score: dict[str, Any]) -> str:
        portion = report["partial"].get(score["task"]) if score["subset"] == "all" else None
        return f"{score['items']:,} of {portion['whole_items']:,}" if portion else f"{score['items']:,}"

    parts, verdicts = by_part(report["scores"]), by_part(report["verdicts"])
    arms, judged = ([row["arm"] for row in next(iter(rows.values()))] for rows in (parts, verdicts))
    rows = [
        [part_name(scores[0]), items(scores[0]), level(scores[0]["chance"]), level(scores[0]["constant"])]
        + [level(score["mean"], score["metric"]) for score in scores]
        + [row["verdict"] for row in verdicts[key]]
        for key, scores in parts.items()
    ]
    ending = ["verdict"] if len(judged) == 1 else [f"verdict on {arm}" for arm in judged]
    return Table("Accuracy (%)", ["task", "items", "chance", "constant", *arms, *ending], rows)


def contrasts_table(report: Report, brief: bool = False) -> Table:
    rows = []
    for row in report["contrasts"]:
        pair = f"{row['arm']} - {row['control']}{'' if row['is_control'] else ' (untouched)'}"
        cells = [part_name(row), pair, interval(row, row["metric"]), row["verdict"]]
        logprob = interval(row["logprob"], LOGPROB) if row["logprob"] else MISSING
        p = "<0.001" if row["p_adjusted"] < 0.001 else f"{row['p_adjusted']:.3f}"
        rows.append(cells if brief else [*cells, p, logprob])
    header = ["task", "contrast", "points [95% interval]", "verdict", "adjusted p", "log-probability"]
    return Table("Paired differences", header[:4] if brief else header, rows, 2)


def power_table(report: Report) -> Table:
    def needed(row: dict[str, Any]) -> str:
        unknown = report["seeds"] == 1 or row["detectable"] is None
        return str(row["seeds_needed"] or ("unknown" if unknown else "too few items"))

    rows = [
        [
            part_name(row),
            f"{row['arm']} - {row['control']}",
            f"{row['clusters']:,}",
            level(row["detectable"]),
            needed(row),
        ]
        for row in report["contrasts"]
        if row["is_control"] and row["metric"] != LOGPROB
    ]
    target = f"seeds to detect {100 * report['target_effect']:g} points"
    return Table("Power", ["task", "contrast", "clusters", "smallest detectable (points)", target], rows, 2)


def _image_gain(loss: dict[str, float]) -> str:
    if "image_gain_low" in loss:
        ends = {"low": loss["image_gain_low"], "high": loss["image_gain_high"]}
        return interval({"delta": loss["image_gain"], **ends}, "loss")
    return change(loss["wrong_image"] - loss["right_image"], "loss") if "wrong_image" in loss else MISSING


def held_out_table(report: Report) -> Table:
    rows = []
    for arm, measured in report["held_out"].items():
        loss = measured["caption_loss"]
        right, wrong, blind = (level(loss.get(f"{kind}_image"), "loss") for kind in ("right", "wrong", "no"))
        losses = [blind, right, wrong, _image_gain(loss)]
        recalls = [
            " / ".join(map(level, measured["retrieval"][way].values())) if "retrieval" in measured else MISSING
            for way in ("text_to_image", "image_to_text")
        ]
        rows.append([arm, *losses, *recalls])
    sizes = {f", {round(m['retrieval']['images']):,} images" for m in report["held_out"].values() if "retrieval" in m}
    header = ["arm", "LM alone", "right image", "wrong image", "image's gain", "text to image", "image to text"]
    return Table(f"Held-out caption loss and Recall@1 / 5 / 10 (%{''.join(sizes)})", header, rows)


def measures_table(report: Report) -> Table:
    def cell(row: dict[str, Any], value: float | None) -> str:
        if value is None:
            return MISSING
        if row["measure"] == "truncated":
            return f"{value:.0f}"
        is_share = row["measure"].startswith(("acc", "prompt")) or row["measure"].endswith(" items")
        # A group's figure is a correlation in a task that has no right answers.
        return level(value) if is_share and row["task"] in scored else f"{value:.3f}"

    scored = {score["task"] for score in report["scores"]}
    rows = [
        [row["task"], row["measure"], *(cell(row, mean) for mean in row["means"].values())]
        for row in report["measures"]
    ]
    return Table("Other measures, with no verdict", ["task", "measure", *report["arms"]], rows, 2)


def leaks_table(report: Report) -> Table:
    def overlapping(leak: dict[str, Any]) -> str:
        if "overlapping" not in leak:
            return MISSING
        was_sought = leak["overlapping"] or leak.get("unchecked", leak["items"]) < leak["items"]
        return f"{len(leak['overlapping']):,}" if was_sought else "not checked"

    rows = [
        [
            leak["task"],
            *(f"{leak[key]:,}" if key in leak else MISSING for key in ("items", "mentioned", "stated")),
            overlapping(leak),
        ]
        for leak in report["leaks"]
    ]
    header = ["task", "items", "object mentioned", "answer stated", "question found"]
    return Table("What the training text gives away", header, rows)


def audits_table(report: Report) -> Table:
    rows = [[finding["check"], finding["status"], finding["detail"]] for finding in report["audits"]]
    return Table("Fairness audit", ["check", "result", "detail"], rows, 3)


def provenance_table(report: Report) -> Table:
    rows = [[name, version] for name, version in report["versions"].items()]
    rows += [[f"hash of the {name}", value] for name, value in report["digests"].items() if value]
    rows += [[f"scoring: {name.replace('_', ' ')}", str(value)] for name, value in report["scoring"].items()]
    for name, split in report["data"].items():
        counts = f"{split['samples']:,} images, {split['captions']:,} captions, {split['skipped']:,} skipped"
        rows.append([f"data.{name}", counts])
        rows += [[f"data.{name} was read so", plan] for plan in split.get("plans", [])]
    return Table("Versions and data", ["what", "value"], rows, 2)


def sweep_table(report: Report) -> Table:
    rows = []
    for point in report["points"]:
        score = next(row for row in point["scores"] if row["arm"] == report["arm"])
        against = [f"{interval(row, row['metric'])} {row['control']}" for row in point["contrasts"]]
        rows.append([point["label"], level(score["mean"], score["metric"]), "; ".join(against), point["verdict"]])
    header = [report["key"], report["arm"], "against each control [95% interval]", "verdict"]
    return Table(f"The effect on {report['part']}", header, rows)


def ablation_table(result: Report) -> Table:
    rows = [
        [row["ablation"], level(row["mean"]), interval(row["gain"], "acc"), interval(row["change"], "acc")]
        for row in result["ablations"]
        if row["subset"] == result["subset"]
    ]
    header = ["ablation", "accuracy", f"gain over {result['control']}", "change from the intact arm"]
    return Table(f"{result['arm']} on {part_name(result)} (%, 95% intervals)", header, rows)


def models_table(result: Report) -> Table:
    """A row for each model, and a column for each task."""

    def cell(score: dict[str, Any] | None) -> str:
        if score is None:
            return MISSING
        mean, low, high = (level(score[key], score["metric"]) for key in ("mean", "low", "high"))
        return mean if score["low"] is None else f"{mean} [{low}, {high}]"

    scores = {(score["model"], score["task"]): score for score in result["scores"]}
    tasks = {score["task"]: score for score in result["scores"]}
    rows = [[model, *(cell(scores.get((model, task))) for task in tasks)] for model in dict(scores.keys())]
    if any(score["chance"] is not None for score in tasks.values()):
        rows.append(["chance", *(level(score["chance"]) for score in tasks.values())])
    header = ["model", *(with_metric(task, score["metric"]) for task, score in tasks.items())]
    return Table("Scores (%, 95% intervals)", header, rows)


def all_tables(report: Report) -> dict[str, Table]:
    makers = (scores_table, contrasts_table, held_out_table, audits_table, leaks_table, power_table, measures_table)
    tables = {make.__name__.removesuffix("_table"): make(report) for make in (*makers, provenance_table)}
    return {name: table for name, table in tables.items() if table.rows}
