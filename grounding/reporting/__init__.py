"""`report` and `table`: words, tables and figures for what the analysis found. Needs no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from grounding.analysis.models import line_up
from grounding.config.files import sweep_points
from grounding.config.schema import Config
from grounding.config.sections.evaluation import Metric
from grounding.reporting import page, text_formats
from grounding.reporting.contents import gather
from grounding.reporting.sweep import gather_sweep
from grounding.reporting.wording import Report, all_tables, contrasts_table, models_table, scores_table, sweep_table
from grounding.run_folder import point_path, read_run_config
from grounding_datasets.common.errors import UsageError, suggestion
from grounding_datasets.common.files import StrPath, as_strings, atomic, require_unused, write_json, write_text
from grounding_datasets.common.secrets import without_secrets_in

TABLE_FORMAT = 1


def report(study: StrPath, photos: bool = True) -> dict[str, Any]:
    """Write `report.json`, `.html` and `.md`, `tables/` and `figures/` into the study's folder; return the first.

    Without `photos`, the page shows none of the training pairs.
    """
    folder = Path(study)
    config = read_run_config(folder)
    contents = _report_sweep(folder, config, photos) if config.sweep else _report_study(folder, photos)
    write_json(folder / "report.json", contents)
    for name in ("scores", "contrasts"):
        write_text(folder / "tables" / f"{name}.csv", text_formats.csv_text(contents[name]))
    return contents | {"report": str(folder / "report.html")}


def table(dirs: Sequence[StrPath] | StrPath, *, out: StrPath, metric: str = "acc") -> dict[str, Any]:
    """Put many models side by side: folders that `eval` wrote, runs, and studies, which give each of their arms.

    Writes `table.json`, `.html`, `.csv` and `.tex` into the new folder `out`, and returns the first.
    """
    folders = list(map(Path, as_strings(dirs)))
    if not folders:
        raise UsageError("Give at least one folder of scores, run or study.")
    if metric not in get_args(Metric):
        raise UsageError(f"There is no metric '{metric}'. {suggestion(metric, get_args(Metric))}")
    require_unused(Path(out))
    scores, notes = line_up(folders, metric)
    result = without_secrets_in({"format": TABLE_FORMAT, "scores": scores, "notes": notes})
    with atomic(Path(out).resolve()) as scratch:
        write_json(scratch / "table.json", result)
        write_text(scratch / "table.csv", text_formats.csv_text(result["scores"]))
        write_text(scratch / "table.tex", text_formats.latex([models_table(result)]))
        write_text(scratch / "table.html", page.models_html(result))
    return result | {"table": str(Path(out) / "table.html")}


def _report_study(folder: Path, photos: bool) -> Report:
    from grounding.reporting import figures  # matplotlib is slow to import.

    contents, appendix = gather(folder, photos)
    write_text(folder / "report.md", text_formats.markdown(contents, "contrasts", all_tables(contents).values()))
    latex = text_formats.latex([scores_table(contents), contrasts_table(contents, brief=True)])
    write_text(folder / "tables" / "results.tex", latex)
    write_text(folder / "tables" / "items.csv", text_formats.csv_text(appendix.items))
    drawn = figures.draw_all(contents, appendix.curves, folder / "figures")
    write_text(folder / "report.html", page.study_html(contents, appendix, drawn))
    return contents


def _report_sweep(folder: Path, config: Config, photos: bool) -> Report:
    from grounding.reporting import figures

    contents = gather_sweep(config, [report(point_path(folder, n), photos) for n in range(len(sweep_points(config)))])
    write_text(folder / "report.md", text_formats.markdown(contents, "sweep", [sweep_table(contents)]))
    write_text(folder / "tables" / "results.tex", text_formats.latex([sweep_table(contents)]))
    write_text(folder / "report.html", page.sweep_html(contents, figures.draw_sweep(contents, folder / "figures")))
    return contents
