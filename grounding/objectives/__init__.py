"""The training objectives, one to a file. `base.py` says what an objective is."""

import pkgutil
import runpy
from collections.abc import Iterable

import torch
from inflection import camelize

from grounding.config.objectives import OBJECTIVES
from grounding.objectives.base import BatchLoss, Objective, Setup, StepLoss
from grounding_datasets.common.errors import UsageError, reason
from grounding_datasets.common.files import expand_variables
from grounding_datasets.sampling import stream_seed
from grounding_encoders.hardware import seed_generators


def objective_class(name: str) -> type[Objective]:
    """Find an objective by its name in `losses`. Only training calls this, as it runs a user's code."""
    if name in OBJECTIVES:
        return pkgutil.resolve_name(f"{__name__}.{name}:{camelize(name)}")
    place, _, class_name = expand_variables(name).rpartition(":")
    try:
        found = runpy.run_path(place)[class_name] if place.endswith(".py") else pkgutil.resolve_name(name)
    except Exception as error:  # It is the user's own code.
        raise UsageError(
            f"Cannot import the objective {name} ({type(error).__name__}: {reason(error)}). Write module:Class for a "
            "module on Python's path, or file.py:Class."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Objective) and isinstance(found, BatchLoss | StepLoss)):
        raise UsageError(
            f"{name} must be a subclass of grounding.Objective with `losses`, or `features` and `compare`."
        )
    if found.needs not in ("captions", "images", "corpus"):
        raise UsageError(f"{name} needs {found.needs!r}. Set its `needs` to 'captions', 'images' or 'corpus'.")
    return found


def attach_objectives(names: Iterable[str], setup: Setup) -> dict[str, Objective]:
    """Build the named objectives into the model. A user's is left out of an arm that lacks its input."""
    config, model = setup.config, setup.model
    objectives: dict[str, Objective] = {}
    for name in dict.fromkeys(names):
        kind = objective_class(name)
        if name in OBJECTIVES or kind.needs in config.inputs_of(config.arm):
            key = name if name in OBJECTIVES else f"{kind.__name__}_{len(objectives)}"  # A key cannot hold a dot.
            seed_generators(stream_seed(config.seed, "objective weights", kind.__name__), torch.device("cpu"))
            objectives[name] = model.objectives[key] = kind(setup).to(model.text.device)
    return objectives
