"""Does seeing images make a language model better at text-only physical commonsense?

This module is the whole public API. Its names are imported on first use, so `import grounding` is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grounding.ablating import ablate
    from grounding.checking import check
    from grounding.config import Config
    from grounding.config_files import load_config, shipped_config
    from grounding.evaluation import ask, evaluate
    from grounding.exporting import export
    from grounding.planning import plan
    from grounding.reporting import report
    from grounding.study import run_study, train
    from grounding.using.captioning import caption
    from grounding.using.classifying import classify
    from grounding.using.loading import Model, load
    from grounding.using.retrieving import retrieval
    from grounding.using.searching import index, search
    from grounding.verdict import compare
    from grounding_datasets.errors import GroundingError, UsageError
    from grounding_datasets.packing import pack
    from grounding_eval.tasks import list_tasks

_HOMES = {
    "Config": "grounding.config",
    "GroundingError": "grounding_datasets.errors",
    "Model": "grounding.using.loading",
    "UsageError": "grounding_datasets.errors",
    "ablate": "grounding.ablating",
    "ask": "grounding.evaluation",
    "caption": "grounding.using.captioning",
    "check": "grounding.checking",
    "classify": "grounding.using.classifying",
    "compare": "grounding.verdict",
    "evaluate": "grounding.evaluation",
    "export": "grounding.exporting",
    "index": "grounding.using.searching",
    "list_tasks": "grounding_eval.tasks",
    "load": "grounding.using.loading",
    "load_config": "grounding.config_files",
    "pack": "grounding_datasets.packing",
    "plan": "grounding.planning",
    "report": "grounding.reporting",
    "retrieval": "grounding.using.retrieving",
    "run_study": "grounding.study",
    "search": "grounding.using.searching",
    "shipped_config": "grounding.config_files",
    "train": "grounding.study",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'grounding' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
