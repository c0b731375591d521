"""The report's sentences and tables as plain text. Each output format only escapes and lays them out."""

from dataclasses import dataclass
from typing import Any

from grounding.config.schema import Config

Report = dict[str, Any]
MISSING = "-"


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # the rest are numbers, aligned right


def level(value: float | None, metric: str = "acc") -> str:
    return MISSING if value is None else f"{100 * value:.1f}" if metric == "acc" else f"{value:.3f}"


def change(value: float, metric: str = "acc") -> str:
    return f"{100 * value:+.1f}" if metric == "acc" else f"{value:+.3f}"


def interval(contrast: dict[str, Any], metric: str) -> str:
    if contrast["low"] is None:
        return f"{change(contrast['delta'], metric)} [no interval]"
    delta, low, high = (change(contrast[key], metric) for key in ("delta", "low", "high"))
    return f"{delta} [{low}, {high}]"


def part_name(row: dict[str, Any]) -> str:
    name = row["task"] if row["subset"] == "all" else f"{row['task']}, {row['subset']}"
    return name if row.get("metric", "acc") == "acc" else f"{name} (nats/byte)"


def answer(analysis: Report, config: Config) -> dict[str, str]:
    """The study's answer: the last arm that has controls, on the primary task."""
    arm = config.main_arm
    where = analysis["primary"], config.verdict.subset, arm

    def matching(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [row for row in rows if (row["task"], row["subset"], row["arm"]) == where]

    contrasts = [row for row in matching(analysis["contrasts"]) if row["is_control"]]
    task = where[0] if where[1] == "all" else f"the {where[1]} items of {where[0]}"
    if not contrasts:
        return {"verdict": "inconclusive", "answer": f"There is no answer, because {where[0]} has no {where[1]} items."}
    verdict, score = matching(analysis["verdicts"])[0]["verdict"], matching(analysis["scores"])[0]
    opening = {
        "helps": f"Seeing images helped on {task}.",
        "hurts": f"Seeing images hurt on {task}.",
        "no effect": f"Seeing images made no difference larger than {100 * analysis['margin']:g} points on {task}.",
        "inconclusive": f"This study cannot tell whether seeing images helps on {task}.",
    }[verdict]
    if config.arms[arm].images != "matched":
        opening = opening.replace("seeing images", f"the {arm} arm's training")
        opening = opening.replace("Seeing images", f"The {arm} arm's training")
    metric = score["metric"]
    unit, difference_unit = ("%", "points") if metric == "acc" else (" nats per byte", "nats per byte")
    against = " and ".join(f"{interval(row, metric)} against {row['control']}" for row in contrasts)
    seeds = f"{analysis['seeds']} seed" + "s" * (analysis["seeds"] > 1)
    detail = f"The {arm} arm scored {level(score['mean'], metric)}{unit}: {against} "
    detail += f"({difference_unit}, 95% intervals, {seeds})."
    if "over_constant" in score:
        over = {key: score[f"over_constant{end}"] for key, end in (("delta", ""), ("low", "_low"), ("high", "_high"))}
        detail += f" Against the best constant answer, it is {interval(over, metric)}."
    if verdict == "helps" and score["chance"] is not None and score["mean"] <= max(score["chance"], score["constant"]):
        detail += " That score is still no better than guessing or a constant answer."
    return {"verdict": verdict, "answer": f"{opening} {detail}"}


def by_part(rows: list[dict[str, Any]]) -> dict[tuple[str, str], list[dict[str, Any]]]:
    parts: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in rows:
        parts.setdefault((row["task"], row["subset"]), []).append(row)
    return parts


def scores_table(report: Report) -> Table:
    parts, verdicts = by_part(report["scores"]), by_part(report["verdicts"])
    arms, judged = ([row["arm"] for row in next(iter(rows.values()))] for rows in (parts, verdicts))
    rows = [
        [part_name(scores[0]), f"{scores[0]['items']:,}", level(scores[0]["chance"]), level(scores[0]["constant"])]
        + [level(score["mean"], score["metric"]) for score in scores]
        + [row["verdict"] for row in verdicts[key]]
        for key, scores in parts.items()
    ]
    ending = ["verdict"] if len(judged) == 1 else [f"verdict on {arm}" for arm in judged]
    return Table("Accuracy (%)", ["task", "items", "chance", "constant", *arms, *ending], rows)


def contrasts_table(report: Report, brief: bool = False) -> Table:
    rows = []
    for row in report["contrasts"]:
        pair = f"{row['arm']} - {row['control']}" + " (reference)" * (not row["is_control"])
        cells = [part_name(row), pair, interval(row, row["metric"]), row["verdict"]]
        logprob = row["logprob"]
        more = [interval(logprob, "logprob"), logprob["verdict"]] if logprob else [MISSING, MISSING]
        p = "<0.001" if row["p_adjusted"] < 0.001 else f"{row['p_adjusted']:.3f}"
        rows.append(cells if brief else [*cells, p, *more])
    header = ["task", "contrast", "points [95% interval]", "verdict", "adjusted p", "log-probability", "its verdict"]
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
        if row["is_control"] and row["metric"] == "acc"
    ]
    target = f"seeds to detect {100 * report['target_effect']:g} points"
    return Table("Power", ["task", "contrast", "clusters", "smallest detectable (points)", target], rows, 2)


def held_out_table(report: Report) -> Table:
    rows = []
    for arm, measured in report["held_out"].items():
        losses = [level(measured["caption_loss"].get(f"{kind}_image"), "loss") for kind in ("right", "wrong", "no")]
        recalls = [
            " / ".join(map(level, measured["retrieval"][way].values())) if "retrieval" in measured else MISSING
            for way in ("text_to_image", "image_to_text")
        ]
        rows.append([arm, *losses, *recalls])
    sizes = {f", {round(m['retrieval']['images']):,} images" for m in report["held_out"].values() if "retrieval" in m}
    header = ["arm", "right image", "wrong image", "no image", "text to image", "image to text"]
    return Table(f"Held-out caption loss and Recall@1 / 5 / 10 (%{''.join(sizes)})", header, rows)


def measures_table(report: Report) -> Table:
    def cell(row: dict[str, Any], value: float | None) -> str:
        if value is None:
            return MISSING
        correlation = row["measure"] == "spearman" or row["task"] not in scored
        percent = row["measure"].startswith(("acc", "prompt")) or row["measure"].endswith(" items")
        return (
            level(value)
            if percent and not correlation
            else f"{value:.0f}"
            if row["measure"] == "truncated"
            else f"{value:.3f}"
        )

    scored = {score["task"] for score in report["scores"]}
    rows = [
        [row["task"], row["measure"], *(cell(row, mean) for mean in row["means"].values())]
        for row in report["measures"]
    ]
    return Table("Other measures, with no verdict", ["task", "measure", *report["arms"]], rows, 2)


def leaks_table(report: Report) -> Table:
    rows = [
        [
            leak["task"],
            *(f"{leak[key]:,}" if key in leak else MISSING for key in ("items", "mentioned", "stated")),
            f"{len(leak['overlapping']):,}" if "overlapping" in leak else MISSING,
        ]
        for leak in report["leaks"]
    ]
    header = ["task", "items", "object mentioned", "answer stated", "8 words shared"]
    return Table("What the training text gives away", header, rows)


def audits_table(report: Report) -> Table:
    rows = [[finding["check"], finding["status"], finding["detail"]] for finding in report["audits"]]
    return Table("Fairness audit", ["check", "result", "detail"], rows, 3)


def provenance_table(report: Report) -> Table:
    rows = [[name, version] for name, version in report["versions"].items()]
    rows += [[f"hash of the {name}", value] for name, value in report["digests"].items() if value]
    rows += [[f"scoring: {name.replace('_', ' ')}", str(value)] for name, value in report["scoring"].items()]
    rows += [
        [f"data.{name}", f"{split['samples']:,} images, {split['captions']:,} captions, {split['skipped']:,} skipped"]
        for name, split in report["data"].items()
    ]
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


def all_tables(report: Report) -> dict[str, Table]:
    makers = (scores_table, contrasts_table, held_out_table, audits_table, leaks_table, power_table, measures_table)
    tables = {make.__name__.removesuffix("_table"): make(report) for make in (*makers, provenance_table)}
    return {name: table for name, table in tables.items() if table.rows}
