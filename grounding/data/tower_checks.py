"""Refuses, before any training, a text tower or a teacher that cannot do what its config asks."""

from typing import Any

from grounding.config.schema import Config
from grounding.model import building
from grounding.model.targets import targets_for
from grounding.model.teacher import require_like_student
from grounding_datasets.common.errors import UsageError
from grounding_datasets.common.files import expand_variables
from grounding_datasets.common.logs import log
from grounding_encoders.hub import weights_digest
from grounding_encoders.text import ENCODER_DECODER, MASKED, context_window, family_of, routers_of
from grounding_encoders.tokenization import load_tokenizer
from grounding_eval.questions import Task
from grounding_eval.scoring import scorer_for


def check_text_towers(config: Config, tokenizer: Any, tasks: list[Task]) -> dict[str, str | None]:
    """Returns the digests of those that are pretrained."""
    tower = building.text_tower(config.model, tokenizer, 0)
    family = family_of(tower.config)
    if family == ENCODER_DECODER:
        raise UsageError("An encoder-decoder model cannot be a text tower. Score it with `grounding eval`.")
    if family == MASKED and (config.say or "imagination" in config.eval.readouts):
        raise UsageError("The say stage and the imagination readout need a causal text tower. Leave them out.")
    targets_for(tower, tokenizer)
    building.set_up_text(tower, config)
    scorer_for(tower, tokenizer).require_possible(tasks)
    _require_room(config, tower, "text tower")
    _check_balance(config, tower)
    digests = {"text tower": weights_digest(tower) if config.model.text.name else None}
    if settings := config.model.teacher:
        teacher, name = building.teacher_lm(config.model, tokenizer).lm, settings.name
        own_tokenizer = load_tokenizer(expand_variables(name)) if name else tokenizer
        require_like_student(name or "", teacher, own_tokenizer, tower, tokenizer)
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
