"""Does seeing images make a language model better at text-only physical commonsense?

This module is the whole public API. Its names are imported on first use, so `import grounding` is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grounding.analysis.contrasts import compare
    from grounding.config.files import load_config, shipped_config
    from grounding.config.schema import Config
    from grounding.data.checking import check
    from grounding.data.dataset import dataset
    from grounding.inference.captioning import caption
    from grounding.inference.classifying import classify
    from grounding.inference.evaluation import ask, evaluate
    from grounding.inference.loading import Model, load
    from grounding.inference.retrieving import retrieval
    from grounding.inference.searching import index, search
    from grounding.objectives.base import Objective
    from grounding.reporting import report, table
    from grounding.study.ablation import ablate
    from grounding.study.exporting import export
    from grounding.study.launching import run_study, train
    from grounding.study.planning import plan
    from grounding.study.preparing import prepare
    from grounding_datasets.common.errors import GroundingError, UsageError
    from grounding_datasets.packing import pack
    from grounding_eval.tasks import list_tasks

_HOMES = {
    "Config": "grounding.config.schema",
    "GroundingError": "grounding_datasets.common.errors",
    "Model": "grounding.inference.loading",
    "Objective": "grounding.objectives.base",
    "UsageError": "grounding_datasets.common.errors",
    "ablate": "grounding.study.ablation",
    "ask": "grounding.inference.evaluation",
    "caption": "grounding.inference.captioning",
    "check": "grounding.data.checking",
    "classify": "grounding.inference.classifying",
    "compare": "grounding.analysis.contrasts",
    "dataset": "grounding.data.dataset",
    "evaluate": "grounding.inference.evaluation",
    "export": "grounding.study.exporting",
    "index": "grounding.inference.searching",
    "list_tasks": "grounding_eval.tasks",
    "load": "grounding.inference.loading",
    "load_config": "grounding.config.files",
    "pack": "grounding_datasets.packing",
    "plan": "grounding.study.planning",
    "prepare": "grounding.study.preparing",
    "report": "grounding.reporting",
    "retrieval": "grounding.inference.retrieving",
    "run_study": "grounding.study.launching",
    "search": "grounding.inference.searching",
    "shipped_config": "grounding.config.files",
    "table": "grounding.reporting",
    "train": "grounding.study.launching",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'grounding' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
