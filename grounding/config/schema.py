"""The typed config of a study or a training run: its arms, and the checks across its sections."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, field_validator, model_validator

from grounding.config.objectives import (
    DEFAULT_WEIGHTS,
    FOR_NEW_LM,
    FOR_PRETRAINED_LM,
    OBJECTIVES,
    Input,
    is_import_path,
)
from grounding.config.sections.base import Section, Weight
from grounding.config.sections.data import Data, PlantedWorld, TextCorpus
from grounding.config.sections.evaluation import Eval, Verdict
from grounding.config.sections.model import ModelConfig
from grounding.config.sections.training import Instruct, Say, Train
from grounding_datasets.common.errors import suggestion

WORLD = "world"
# Each readout, and the sets of losses that can train what it uses.
READOUTS = {"similarity": [{"contrastive"}, {"siglip"}], "imagination": [{"caption", "imagine"}]}


class Arm(Section):
    images: Literal["matched", "shuffled", "none"] = "matched"
    trained: bool = True
    """An untrained arm is the pretrained tower as it is."""
    says: bool = False
    """Whether it learns its teacher's labels in the `say` stage. If not, it only replays text there."""
    losses: dict[str, Weight] = {}
    """Weights that differ from the study's."""
    controls: list[str] = []
    """The arms that this one must beat."""


STANDARD_ARMS = {
    "base": Arm(images="none", trained=False),
    "text": Arm(images="none"),
    "shuffled": Arm(images="shuffled"),
    "grounded": Arm(controls=["text", "shuffled"]),
}


class Config(Section):
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] = [0, 1, 2, 3, 4]
    """Every arm is trained once under each. Use three or more."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:N` or `mps`."""
    data: Data
    world: PlantedWorld = PlantedWorld()
    model: ModelConfig = ModelConfig()
    losses: dict[str, Weight] = {}
    """Weights of `blind`, `contrastive` and `caption` (by default 1), `anchor` (3 for a pretrained LM), `replay` (1 for
    a new one) and the other objectives (0). [Your own](python.md#your-own-objective) is named
    `module:Class` or `file.py:Class`."""
    train: Train = Train()
    say: Say | None = None
    """A second stage: [look, then say](say.md)."""
    instruct: Instruct | None = None
    """A last stage for every trained arm: [instruction tuning](models.md#instruction-tuning)."""
    eval: Eval = Eval()
    verdict: Verdict = Verdict()
    arms: dict[str, Arm] = {}
    """Names from `base`, `text`, `shuffled` and `grounded`, or a mapping from names to the keys below. By default
    all four, without `base` for a new text tower."""
    sweep: dict[str, Annotated[list[Any], Field(min_length=2)]] | None = None
    """Keys, each with a list of values: the study is [repeated](models.md#sweeps) for each place in the lists."""
    rules: Literal[1, 2] = 2
    """Leave it as it is. A study that 0.2.0 began has 1, and goes on with
    [that release's rules](formats.md#earlier-studies)."""

    @field_validator("sweep")
    @classmethod
    def _lists_in_step(cls, sweep: dict[str, list[Any]] | None) -> Any:
        if sweep and len(set(map(len, sweep.values()))) > 1:
            raise ValueError("its keys change together, so give each as many values")
        if sweep and len(set(map(repr, values := next(iter(sweep.values()))))) < len(values):
            raise ValueError("the first key's values name the points, so none may be there twice")
        if any(key.partition(".")[0] in ("sweep", "verdict") for key in sweep or ()):
            raise ValueError("it cannot change the keys of sweep or verdict")
        return sweep or None

    @field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed is there twice, which would understate the noise")
        return seeds

    @field_validator("arms", mode="before")
    @classmethod
    def _complete_standard_arms(cls, arms: Any) -> Any:
        if isinstance(arms, list):
            for name in arms:
                if str(name) not in STANDARD_ARMS:
                    raise ValueError(f"unknown arm '{name}'. {suggestion(str(name), STANDARD_ARMS)}")
            arms = dict.fromkeys(arms)
        return _with_standard_settings(arms) if isinstance(arms, dict) else arms

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.arms:
            self.arms.update({name: arm for name, arm in STANDARD_ARMS.items() if arm.trained or self.model.text.name})
        for name, arm in self.arms.items():
            if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
                raise ValueError(f"the arm '{name}' names a folder, so use only a-z, 0-9, - and _")
            for loss in self.losses | arm.losses:
                if loss not in OBJECTIVES and not is_import_path(loss):
                    raise ValueError(f"unknown loss '{loss}'. {suggestion(loss, OBJECTIVES)}")
            for control in arm.controls:
                if control not in self.arms or control == name:
                    raise ValueError(f"the control '{control}' of {name} is not another arm of the study")
            if arm.trained and not self.loss_weights(arm).keys() - {"anchor"}:
                raise ValueError(f"the arm {name} has no loss to train on; raise losses.blind, or leave the arm out")
            if {"contrastive", "siglip"} <= self.loss_weights(arm).keys():
                raise ValueError("siglip takes the place of CLIP's loss; set losses.contrastive to 0")
            if "anchor" in self.loss_weights(arm) and not self.model.text.name:
                raise ValueError("the anchor holds an LM to its pretrained self, and this one is new; set it to 0")
            if self.distills(arm) and not self.model.teacher:
                raise ValueError(f"the arm {name} has the distill loss, so the config needs a model.teacher")
            if arm.says and not (self.say and arm.trained):
                raise ValueError(f"the arm {name} says, so it must be trained, and the config needs a say section")
            if arm.says and self.say and arm.images != "none":
                for kind, needed in {"contrastive": {"contrastive", "siglip"}, "head": {"caption"}}.items():
                    if kind in self.say.teachers and needed.isdisjoint(self.loss_weights(arm)):
                        raise ValueError(f"no loss of the arm {name} trains the teacher '{kind}'; use probe")
            if not arm.trained and not self.model.text.name:
                raise ValueError(f"the untrained arm {name} needs a pretrained text tower; leave it out")
        return self

    @model_validator(mode="after")
    def _stages_are_used(self) -> Self:
        if self.say and (self.train.frozen_text_layers or self.say.batch_size < self.train.accumulate):
            raise ValueError("the say stage needs no frozen text layers, and a batch that train.accumulate can split")
        if self.say and len(self.arms) > 1 and not any(arm.says for arm in self.arms.values()):
            raise ValueError("no arm uses the say section; give some arms `says: true`")
        if self.model.teacher and len(self.arms) > 1 and not any(map(self.distills, self.arms.values())):
            raise ValueError("no arm uses model.teacher; give one `losses: {distill: 1}`")
        return self

    @model_validator(mode="after")
    def _training_fits_the_towers(self) -> Self:
        train, vision = self.train, self.model.vision
        if train.accumulate > train.batch_size:
            raise ValueError("train.accumulate splits the batch, so it cannot exceed train.batch_size")
        by_token = any("token_contrastive" in self.loss_weights(arm) for arm in self.arms.values())
        if train.read_every and (by_token or not self.model.word_projection.is_used):
            raise ValueError("train.read_every needs model.word_projection, and no token_contrastive loss")
        if train.tune and self.tuned_parts != set(train.tune):
            raise ValueError("a new text tower trains whole; remove train.tune")
        if (train.frozen_text_layers or train.embedding_lr) and "everything" not in self.tuned_parts:
            raise ValueError("train.frozen_text_layers and train.embedding_lr are for train.tune=everything")
        if train.lr and self.tuned_parts.isdisjoint({"everything", "adapters"}):
            raise ValueError("train.lr is for everything or adapters; the embeddings' rate is train.change_lr")
        if missing := set() if "everything" in self.tuned_parts else self._parts_for_later_stages - self.tuned_parts:
            raise ValueError(f"the say or instruct stage needs {' and '.join(sorted(missing))} in train.tune")
        if train.patch_dropout and (vision.mode == "frozen" or vision.grid):
            raise ValueError("train.patch_dropout needs a vision tower that is trained, with no grid")
        if train.frozen_vision_layers and vision.mode != "finetune":
            raise ValueError("train.frozen_vision_layers needs model.vision.mode=finetune")
        return self

    @property
    def tuned_parts(self) -> set[str]:
        """What trains in the text tower."""
        train = self.train
        if not self.model.text.name or (
            not train.tune and (train.lr or train.embedding_lr or train.frozen_text_layers)
        ):
            return {"everything"}
        return set(train.tune or {"embeddings"} | self._parts_for_later_stages)

    @property
    def _parts_for_later_stages(self) -> set[str]:
        needed = {"embeddings": self.say, "adapters": self.instruct or (self.say and self.say.lr)}
        return {part for part, stage in needed.items() if stage}

    @property
    def plain_text(self) -> TextCorpus:
        """How many passages of plain text a step has, and how long. By default, as for a corpus."""
        return self.data.text or TextCorpus()

    def inputs_of(self, arm: Arm) -> set[Input]:
        """What an arm has for objectives to read in the joint stage."""
        present: dict[Input, bool] = {
            "captions": True,
            "images": arm.images != "none",
            "corpus": bool(self.plain_text.path),
        }
        return {name for name in present if present[name]}

    def loss_weights(self, arm: Arm) -> dict[str, float]:
        """The losses of an arm's joint stage: those with a weight, whose inputs it has.

        A user's objective is always listed, because what it needs is known only once training has imported it.
        """
        defaults = DEFAULT_WEIGHTS | (FOR_PRETRAINED_LM if self.model.text.name else FOR_NEW_LM)
        weights, inputs = defaults | self.losses | arm.losses, self.inputs_of(arm)
        return {
            name: weight for name, weight in weights.items() if weight and OBJECTIVES.get(name, "captions") in inputs
        }

    def say_weights(self, arm: Arm) -> dict[str, float]:
        """The losses of an arm's `say` stage. With none, it has no such stage."""
        return self._stage_weights(arm, "say" if arm.says else None, ["replay", "anchor"]) if self.say else {}

    def instruct_weights(self, arm: Arm) -> dict[str, float]:
        return self._stage_weights(arm, "instruct", ["replay", "anchor", "balance"]) if self.instruct else {}

    def _stage_weights(self, arm: Arm, stage_loss: str | None, continued: list[str]) -> dict[str, float]:
        weights = {stage_loss: (self.losses | arm.losses).get(stage_loss, 1.0)} if stage_loss else {}
        weights |= {name: self.loss_weights(arm).get(name, 0) for name in continued}
        return {name: weight for name, weight in weights.items() if weight}

    def distills(self, arm: Arm) -> bool:
        return arm.trained and "distill" in self.loss_weights(arm)

    def for_teacher(self) -> "Config | None":
        """The run that trains this run's teacher, if it needs a new one: the same captions, and no images."""
        if not (self.model.teacher and self.model.teacher.config and self.distills(self.arm)):
            return None
        tower: dict[str, Any] = {"name": None, "config": self.model.teacher.config, "narrow_first_block": False}
        tower |= {"tokenizer": self.model.text.name or self.model.text.tokenizer}
        model = self.model.model_copy(update={"text": self.model.text.model_copy(update=tower), "teacher": None})
        train = self.train.model_copy(update={"frozen_text_layers": 0, "tune": None, "read_every": None})
        plain: dict[str, Any] = {"losses": {}, "say": None, "instruct": None, "verdict": Verdict()}
        return self.model_copy(update={"model": model, "train": train, "arms": {"teacher": Arm(images="none")}} | plain)

    def readouts(self, wanted: Sequence[str]) -> list[str]:
        """The wanted readouts that this run was trained for."""
        losses = set(self.loss_weights(self.arm) if self.arm.trained else ())
        return [name for name in wanted if any(needed <= losses for needed in READOUTS[name])]

    def for_run(self, arm: str, seed: int) -> "Config":
        """The config of one run: one arm and one seed."""
        return self.model_copy(
            update={"seeds": [seed], "arms": {arm: self.arms[arm].model_copy(update={"controls": []})}}
        )

    @property
    def main_arm(self) -> str:
        """The one that a study's answer is about."""
        return [name for name, arm in self.arms.items() if arm.controls][-1]

    @property
    def arm(self) -> Arm:
        (arm,) = self.arms.values()
        return arm

    @property
    def seed(self) -> int:
        (seed,) = self.seeds
        return seed

    @property
    def run_name(self) -> str:
        return f"{next(iter(self.arms))}/{self.seed}"

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _with_standard_settings(arms: dict[str, Any]) -> dict[str, Any]:
    def complete(name: str, settings: Any) -> Any:
        standard = STANDARD_ARMS.get(name, Arm()).model_dump()
        standard["controls"] = [control for control in standard["controls"] if control in arms]
        return standard | (settings or {}) if isinstance(settings or {}, dict) else settings

    return {name: complete(name, settings) for name, settings in arms.items()}
