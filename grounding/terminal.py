"""How each command's result looks in a terminal. Slow imports wait until a view needs them."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grounding.reporting.wording import Table

Result = dict[str, Any]
_SHOWN_PROBLEMS = 20
_INTERVAL = "95% interval"
_SHARES = ["acc", "acc_paired", "acc_norm", "acc_prior", "acc_single", "acc_similarity", "acc_imagination"]
_SHARES += ["prompt_spread", "chance", "constant"]


def _percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}"


def _show(table: "Table") -> None:
    _draw(table.title, table.header, table.rows, table.text_columns)


def _draw(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    import rich.box
    import rich.console
    import rich.table

    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for number, name in enumerate(header):
        drawn.add_column(name, justify="left" if number < text_columns else "right", overflow="fold")
    for row in rows:
        drawn.add_row(*row)
    print(f"\n{title}")
    # Markup is off because cells hold users' text.
    width = None if sys.stdout.isatty() else 200
    rich.console.Console(markup=False, emoji=False, highlight=False, width=width).print(drawn)


def study(report: Result) -> None:
    from grounding.reporting import wording

    if "pending" in report:
        print(f"Done. The report comes when these runs have finished too: {', '.join(report['pending'])}")
        return
    if "points" in report:
        _show(wording.sweep_table(report))
        print("", *report["notes"], "", report["answer"], f"Report: {report['report']}", sep="\n")
        return
    _show(wording.scores_table(report))
    if report["held_out"]:
        _show(wording.held_out_table(report))
    print()
    for finding in report["audits"]:
        if finding["status"] in ("warning", "fail") and finding["detail"] not in report["notes"]:
            print(f"{finding['status'].capitalize()}: {finding['detail']}")
    print(
        *report["notes"],
        "",
        f"Verdict: {report['verdict']}. {report['answer']}",
        f"Report: {report['report']}",
        sep="\n",
    )


def compared(result: Result) -> None:
    from grounding.reporting import wording

    _show(wording.scores_table(result))
    _show(wording.contrasts_table(result))
    print("", *result["notes"], sep="\n")
    if answer := result.get("answer"):
        print(f"\n{answer}")


def tabled(result: Result) -> None:
    from grounding.reporting import wording

    _show(wording.models_table(result))
    print("", *result["notes"], f"Table: {result['table']}", sep="\n")


def prepared(result: Result) -> None:
    for name, split in result["data"].items():
        print(f"data.{name}: {split['samples']:,} samples, {split['skipped']:,} skipped.")
    print(f"Tasks: {', '.join(result['tasks'])}", f"Ready in {result['cache']}.", sep="\n")


def ablated(result: Result) -> None:
    from grounding.reporting import wording

    _show(wording.ablation_table(result))
    print("", *result["notes"], f"Figure: {result['figure']}", sep="\n")


def evaluated(result: Result) -> None:
    tasks = result["tasks"]
    columns = [name for name in _SHARES if any(task.get(name) is not None for task in tasks.values())]
    if any("low" in task for task in tasks.values()):
        columns.insert(1, _INTERVAL)
    rows = []
    for name, task in tasks.items():
        measures = [*task.get("measures", ()), "spearman", "perplexity", "word_perplexity", "bits_per_byte"]
        shown = [key for key in dict.fromkeys(measures) if key in task and key not in _SHARES]
        others = ", ".join(
            _measure(task, key) for key in shown + [key for key in ("shots", "truncated") if task.get(key)]
        )
        figures = {key: f"{100 * task[key]:.2f}" for key in _SHARES if task.get(key) is not None}
        if "low" in task:
            figures[_INTERVAL] = f"[{_percent(task['low'])}, {_percent(task['high'])}]"
        whole = f" of {task['whole_items']:,}" if task.get("whole_items") else ""
        rows.append([name, f"{task['items']:,}{whole}", *(figures.get(key, "") for key in columns), others])
        for group, value in task.get("groups", {}).items():
            cells = [f"{100 * value:.2f}" if key == "acc" and key in task else "" for key in columns]
            rows.append([f"  {group}", "", *cells, "" if "acc" in task else f"spearman {value:.4g}"])
    _draw("Scores (%)", ["task", "items", *columns, ""], rows)


def _measure(task: Result, name: str) -> str:
    bounds = task.get("intervals", {}).get(name)
    return f"{name} {task[name]:.4g}" + (" [{:.4g}, {:.4g}]".format(*bounds) if bounds else "")


def trained(result: Result) -> None:
    from grounding.reporting import wording

    evaluated(result)
    if "caption_loss" in result:
        _show(wording.held_out_table({"held_out": {"this run": result}}))
    print(f"\nRun: {result['run']}")


def plan(result: Result) -> None:
    rows = [[run["arm"], str(run["runs"]), f"{run['seconds_each'] / 60:.1f}"] for run in result["arms"]]
    _draw("Runs", ["arm", "runs", "minutes each"], rows)
    rows = [
        [task["task"], f"{task['items']:,}", f"{task['clusters']:,}", _percent(task["detectable"])]
        for task in result["tasks"]
    ]
    _draw("Power", ["task", "items", "clusters", "smallest detectable (points)"], rows)
    print(f"\n{len(result['runs'])} runs on {result['device']}, about {result['samples']:,} training samples.")
    print(f"Estimated time: {result['seconds'] / 60:.0f} minutes, less any download.")
    study_size, cache_size = (result[f"{place}_bytes"] / 1e9 for place in ("study", "cache"))
    print(f"Estimated disk: {study_size:.2f} GB in the study, {cache_size:.2f} GB in the cache.")
    print(result["assumptions"])


def packed(result: Result) -> None:
    print(*result["plan"], sep="\n")
    print(f"Packed {result['samples']:,} images with {result['captions']:,} captions into {result['out']}.")
    for reason, count in {"not selected": result["not_selected"], **result["reasons"]}.items():
        if count:
            print(f"Left out, {reason}: {count:,}")
    if result["rejected"] or result["not_selected"]:
        print(f"Each is listed in {result['rejected_list']}.")


def checked(result: Result) -> None:
    print(*result["plan"], sep="\n")
    print(f"Shards: {result['shards']:,}. Usable samples: {result['samples']:,}. Captions: {result['captions']:,}.")
    if lengths := result["caption_lengths"]:
        least = "at least " if lengths["unit"] == "words" else ""
        print(f"Caption length in {lengths['unit']}: median {lengths['median']}, longest {lengths['longest']}.")
        print(f"Captions that would be cut at {lengths['max_tokens']} tokens: {least}{lengths['truncated']:,}.")
        print(f"Repeated images: {result['repeated_images']:,}. Repeated captions: {result['repeated_captions']:,}.")
        print(f"Contact sheet: {result['contact_sheet']}")
    problems = result["problems"]
    print(f"Problems: {len(problems):,}", *(problem["message"] for problem in problems[:_SHOWN_PROBLEMS]), sep="\n  ")
    if len(problems) > _SHOWN_PROBLEMS:
        print("--json lists them all.")


def recall(result: Result) -> None:
    rows = []
    for way, intervals in result["intervals"].items():
        recalls = [_share(result[way][rank], bounds) for rank, bounds in intervals.items()]
        rows.append([way.replace("_", " "), *recalls, f"{result[way]['median_rank']:g}"])
    title = f"Recall (%, 95% interval) among {result['images']:,} images and {result['captions']:,} captions"
    _draw(title, ["", "@1", "@5", "@10", "median rank"], rows)
    print(f"\n{result['ties']} Computed in {result['precision']}.")


def _share(value: float, bounds: list[float]) -> str:
    return f"{_percent(value)} [{', '.join(map(_percent, bounds))}]"


def _place(row: Result) -> str:
    """A file's name may hold a line break or a terminal's escape codes."""
    place = row["path"] if row["key"] is None else f"{row['path']}#{row['key']}"
    return place if place.isprintable() else repr(place)


def _skipped(result: Result) -> None:
    for row in result["skipped"]:
        print(f"Skipped {_place(row)}: {row['reason']}", file=sys.stderr)


def indexed(result: Result) -> None:
    _skipped(result)
    counts = ", ".join(f"{result[name]:,} {name}" for name in ("added", "kept", "removed"))
    print(f"{result['index']} holds {result['images']:,} images: {counts}, {len(result['skipped']):,} skipped.")


def searched(result: Result) -> None:
    for row in result["results"]:
        print(f"{row['score']:.4f}\t{_place(row)}")
    if "html" in result:
        print(f"Gallery: {result['html']}", file=sys.stderr)


def classified(result: Result) -> None:
    for row in result["images"]:
        print(f"{_place(row)}\t{row['class']}\t{row['probabilities'][row['class']]:.3f}")
    _skipped(result)
    if "accuracy" in result:
        print(*result["plan"], sep="\n", file=sys.stderr)
        print(
            f"\nAccuracy (%) on {len(result['images']):,} images of {len(result['classes']):,} classes: "
            f"{_share(result['accuracy'], result['interval'])}; top 5 {_percent(result['top5'])}; mean per class "
            f"{_percent(result['mean_per_class'])}; best constant answer {_percent(result['constant'])}. "
            f"Skipped: {len(result['skipped']):,}."
        )


def captioned(result: Result) -> None:
    for row in result["captions"]:
        print(f"{_place(row)}\t{' '.join(row['caption'].split())}")
    _skipped(result)


def exported(result: Result) -> None:
    print(f"Exported to {result['out']}. Load it with transformers' AutoModelForCausalLM or AutoModelForMaskedLM.")


def answers(result: Result) -> None:
    columns = result["probabilities"]
    rows = [
        [choice, *(_percent(column[n]) for column in columns.values())] for n, choice in enumerate(result["choices"])
    ]
    _draw(f"{result['question']} ... (% among the choices)", ["choice", *columns], rows)


def task_list(result: Result) -> None:
    rows = [
        [
            task["name"],
            ", ".join(task["groups"]),
            task["source"],
            task["license"],
            task["citation"],
            f"{task['items']:,}",
        ]
        for task in result["tasks"]
    ]
    _draw("Tasks", ["name", "groups", "source", "license", "citation", "items"], rows, 5)


def config(result: Result) -> None:
    if "yaml" in result:
        print(result["yaml"], end="")
    else:
        _draw("Shipped configs", ["name", "study"], [list(entry) for entry in result["configs"].items()], 2)
