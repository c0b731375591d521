"""Checks before training: refuses data, towers and objectives that cannot do what the config asks."""

import importlib.util
import inspect
from pathlib import Path
from typing import Any

from grounding.config.objectives import OBJECTIVES
from grounding.config.schema import Config
from grounding.data.sources import Split
from grounding.model import building
from grounding.model.targets import targets_for
from grounding.model.teacher import require_like_student
from grounding.objectives import objective_class
from grounding_datasets.common.errors import GroundingError, UsageError
from grounding_datasets.common.files import digest, expand_variables
from grounding_datasets.common.logs import log
from grounding_datasets.common.secrets import without_secrets
from grounding_encoders.hub import weights_digest
from grounding_encoders.text import ENCODER_DECODER, MASKED, context_window, family_of, routers_of
from grounding_encoders.tokenization import load_tokenizer
from grounding_eval import readouts
from grounding_eval.questions import Task
from grounding_eval.scoring import scorer_for

_MOST_REPEATS, _SMALL_BATCH = 4, 1024


def require_trackers(config: Config) -> None:
    for name in config.train.trackers:
        if not importlib.util.find_spec(name):
            raise UsageError(f"train.trackers names {name}, which is not installed. Run `pip install {name}`.")


def check_batch_sizes(config: Config, train: Split) -> None:
    """Refuse a batch that would hold the data many times over: it would fill the memory before its first step."""
    if any(len(source) < 2 for source in train.sources):
        left = " that data.drop_stating leaves" if config.data.drop_stating else ""
        raise GroundingError(f"A source of data.train has fewer than two usable samples{left}. Add data.")
    sizes = {"train.batch_size": config.train.batch_size}
    sizes |= {"data.text.passages": config.data.text.passages} if config.data.text else {}
    sizes |= {"say.batch_size": config.say.batch_size} if config.say else {}
    sizes |= {"instruct.batch_size": config.instruct.batch_size} if config.instruct else {}
    most = max(_SMALL_BATCH, _MOST_REPEATS * len(train.pooled))
    for key, size in sizes.items():
        if size > most:
            raise UsageError(
                f"{key} is {size:,}, far more than the {len(train.pooled):,} training samples. Use at most {most:,}."
            )


def check_objectives(config: Config) -> dict[str, str | None]:
    """Import the user's objectives. Returns digests of their code, so that runs of two versions are not pooled."""
    names = {name for arm in config.arms.values() if arm.trained for name in config.loss_weights(arm)}
    digests: dict[str, str | None] = {}
    for name in sorted(names - OBJECTIVES.keys()):
        functions = [member for member in vars(objective_class(name)).values() if inspect.isfunction(member)]
        sources = [inspect.getsource(each) for each in functions if Path(each.__code__.co_filename).is_file()]
        digests[f"objective {without_secrets(name)}"] = digest(sources)
    return digests


def check_text_towers(config: Config, tokenizer: Any, tasks: list[Task]) -> dict[str, str | None]:
    """Check the text tower and any teacher. Returns the digests of those that are pretrained."""
    tower = building.text_tower(config.model, tokenizer, 0)
    family = family_of(tower.config)
    if family == ENCODER_DECODER:
        raise UsageError("An encoder-decoder model cannot be a text tower. Score it with `grounding eval`.")
    if family == MASKED and (config.say or "imagination" in config.eval.readouts):
        raise UsageError("The say stage and the imagination readout need a causal text tower. Leave them out.")
    targets_for(tower, tokenizer)
    scorer_for(tower, tokenizer).require_possible(tasks)
    readouts.require_possible(tasks, tower)
    _require_room(config, tower, "text tower")
    _check_balance(config, tower)
    digests = {"text tower": weights_digest(tower) if config.model.text.name else None}
    building.set_up_text(tower, config, [])
    if settings := config.model.teacher:
        teacher, name = building.teacher_lm(config.model, tokenizer), settings.name
        teacher_tokenizer = load_tokenizer(expand_variables(name)) if name else tokenizer
        require_like_student(name or "", teacher, teacher_tokenizer, tower, tokenizer)
        _require_room(config, teacher, "teacher")
        digests["teacher"] = weights_digest(teacher) if name else None
    return digests


def _require_room(config: Config, lm: Any, role: str) -> None:
    lengths = {"data.max_caption_tokens": config.data.max_caption_tokens}
    lengths |= {"data.text.length": config.data.text.length} if config.data.text else {}
    lengths |= {"instruct.max_tokens": config.instruct.max_tokens} if config.instruct else {}
    for key, length in lengths.items():
        if length > context_window(lm):
            raise UsageError(f"{key} is {length}, but the {role} reads {context_window(lm)} tokens. Lower it.")


def _check_balance(config: Config, tower: Any) -> None:
    balanced = ["balance" in config.loss_weights(arm) for arm in config.arms.values() if arm.trained]
    if any(balanced) and not routers_of(tower):
        raise UsageError("The balance loss needs a mixture of experts, such as olmoe. Set losses.balance to 0.")
    if routers_of(tower) and not all(balanced):
        log.warning("Nothing keeps this tower's experts evenly used. Switch Transformers set losses.balance to 0.01.")
