"""The stages of a run, in order. Each is a module with `losses` and `build`, as `base.StageModule` says."""

from grounding.config.schema import Config
from grounding.training.stages import instruct, joint
from grounding.training.stages.base import StageModule
from grounding.training.stages.say import stage as say

STAGES: list[StageModule] = [joint, say, instruct]


def all_losses(config: Config) -> list[str]:
    """The names of the objectives of all a run's stages."""
    return [name for stage in STAGES for name in stage.losses(config)] if config.arm.trained else []
