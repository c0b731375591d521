"""`report`: everything that a study found, rebuilt from its stored scores. Needs no torch."""

from pathlib import Path
from typing import Any

from grounding.config.files import sweep_points
from grounding.config.schema import Config
from grounding.reporting import page, text_formats
from grounding.reporting.contents import gather
from grounding.reporting.sweep import gather_sweep
from grounding.reporting.wording import Report, all_tables, contrasts_table, scores_table, sweep_table
from grounding.run_folder import point_path, read_run_config
from grounding_datasets.common.files import StrPath, write_json, write_text


def report(study: StrPath) -> dict[str, Any]:
    """Write `report.json`, `.html` and `.md`, `tables/` and `figures/` into the study's folder; return the first."""
    folder = Path(study)
    config = read_run_config(folder)
    contents = _report_sweep(folder, config) if config.sweep else _report_study(folder)
    write_json(folder / "report.json", contents)
    for name in ("scores", "contrasts"):
        write_text(folder / "tables" / f"{name}.csv", text_formats.csv_text(contents[name]))
    return contents | {"report": str(folder / "report.html")}


def _report_study(folder: Path) -> Report:
    from grounding.reporting import figures  # matplotlib is slow to import.

    contents, appendix = gather(folder)
    write_text(folder / "report.md", text_formats.markdown(contents, "contrasts", all_tables(contents).values()))
    latex = text_formats.latex([scores_table(contents), contrasts_table(contents, brief=True)])
    write_text(folder / "tables" / "results.tex", latex)
    write_text(folder / "tables" / "items.csv", text_formats.csv_text(appendix.items))
    drawn = figures.draw_all(contents, appendix.curves, folder / "figures")
    write_text(folder / "report.html", page.study_html(contents, appendix, drawn))
    return contents


def _report_sweep(folder: Path, config: Config) -> Report:
    from grounding.reporting import figures

    contents = gather_sweep(config, [report(point_path(folder, n)) for n in range(len(sweep_points(config)))])
    write_text(folder / "report.md", text_formats.markdown(contents, "sweep", [sweep_table(contents)]))
    write_text(folder / "tables" / "results.tex", text_formats.latex([sweep_table(contents)]))
    write_text(folder / "report.html", page.sweep_html(contents, figures.draw_sweep(contents, folder / "figures")))
    return contents
