"""`prepare`: all that comes before training, so that no GPU waits for it."""

from typing import Any

from grounding.config.files import ConfigLike, Overrides, load_config, sweep_points
from grounding.data import preparation
from grounding_datasets.common.files import cache_dir


def prepare(config: ConfigLike = None, *, overrides: Overrides = ()) -> dict[str, Any]:
    """Download, pack, index, check and cache what a study needs. A sweep's `data` and `tasks` are its last point's."""
    study = load_config(config, overrides)
    for point in sweep_points(study) if study.sweep else [study]:
        prepared = preparation.prepare(point)
    tasks = [task.name for task in prepared.tasks]
    return {"data": prepared.record["data"], "tasks": tasks, "cache": str(cache_dir("images").parent)}
