"""The `train` section, and those of the later stages."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from grounding.config.sections.base import Count, Rate, Section, Share, Weight

TunedPart = Literal["everything", "adapters", "embeddings", "nothing"]
TeacherKind = Literal["pixels", "probe", "contrastive", "head", "text"]


class Train(Section):
    steps: Count = 1000
    batch_size: Count = 64
    """Images in a step, over all its parts and processes."""
    balanced: bool = False
    """Draw every kind of object equally often. Images of a source with the same first caption are of one kind."""
    captions_per_image: Count = 1
    """Each image brings up to this many of its captions, which share one pass of the vision tower."""
    read_every: Count | None = None
    """With a word projection: the text tower reads only one caption, of one image in this many. All are contrasted."""
    accumulate: Count = 1
    """Parts into which each process splits its share of a step, to save memory. The gradients stay the same."""
    tune: list[TunedPart] | None = None
    """[What trains](method.md#what-trains-in-a-pretrained-lm) in a pretrained LM: `everything`, `nothing`, or one or
    both of `embeddings` and `adapters`. By default `embeddings`, with `adapters` if a later stage needs them; or
    `everything` if `lr`, `embedding_lr` or `frozen_text_layers` is set."""
    change_lr: Rate = 10.0
    """With `embeddings`: the rate of plain SGD on their change."""
    max_change: Rate = 0.15
    """With `embeddings`: how far the joint stage may move one, as a share of its length."""
    adapter_rank: Count = 8
    lr: Rate | None = None
    """For the text tower. By default 5e-5 if it is pretrained, 2e-4 for adapters, and `new_lr` if it is new."""
    embedding_lr: Rate | None = None
    """With `everything`: for the token embeddings, where facts about nouns are kept. By default `lr`."""
    vision_lr: Rate | None = None
    """For the vision tower. By default 5e-5 if it is pretrained and `new_lr` if not."""
    new_lr: Rate = 1e-3
    """For the head, the projections and new towers."""
    frozen_text_layers: Annotated[int, Field(ge=0)] = 0
    """Leave this many of the text tower's first layers as they are, with its embeddings, and tune the rest."""
    frozen_vision_layers: Annotated[int, Field(ge=0)] = 0
    """The same for a fine-tuned vision tower."""
    patch_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of patches that a trained ViT skips in each training image."""
    weight_decay: Weight = 0.1
    warmup: Share = 0.1
    """The share of steps over which the rates rise. They then fall along a cosine."""
    clip_norm: Rate = 1.0
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 where the hardware has it (on a CPU, for text towers at least 256 wide). Scoring is in fp32."""
    compile: bool = False
    """Run the towers' blocks through `torch.compile`. On a CPU it needs a C++ compiler."""
    activation_checkpointing: bool = False
    """Compute each block again in the backward pass, to save memory."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """Under torchrun, whether each process holds the whole model or a shard of it."""
    trackers: list[Literal["tensorboard", "wandb"]] = []
    """Where else the metrics go. Each needs the extra of its name."""
    log_every: Count = 10
    validate_every: Count = 200
    """Steps between measurements on 200 images of `data.validation`."""
    checkpoint_every: Count = 200
    threads: Count | None = None
    """CPU threads for one run; a study makes as many runs at once as its cores allow. By default, at least 8."""

    @field_validator("tune", mode="before")
    @classmethod
    def _as_parts(cls, parts: Any) -> Any:
        if isinstance(parts, list) and len(parts) != 1 and sorted(map(str, parts)) != ["adapters", "embeddings"]:
            raise ValueError("give one of everything, adapters, embeddings and nothing, or [embeddings, adapters]")
        return [parts] if isinstance(parts, str) else parts


class Property(Section):
    words: Annotated[list[str], Field(min_length=2)]
    """The property's values, one word each. `gray|grey` is one value with two spellings."""
    frames: Annotated[list[str], Field(min_length=1)]
    """Starts of sentences that a word would go on. Each holds `{noun}` or `{nouns}` after a space."""
    teachers: Annotated[dict[TeacherKind, Rate], Field(min_length=1)] = {"probe": 1.0, "text": 0.2}
    """Weights of `pixels`, `probe`, `contrastive`, `head` and `text`. An arm without images has only `text`."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        spellings = "|".join(self.words).lower().split("|")
        if len(set(spellings)) < len(spellings) or not all(re.fullmatch(r"[^\W\d_]+", word) for word in spellings):
            raise ValueError("each of words must be one word, or several joined by |, and none may be there twice")
        for frame in self.frames:
            if not re.fullmatch(r"[^{}]*\S \{nouns?\}[^{}]*[^{}\s]", frame):
                raise ValueError(f"write the frame '{frame}' like 'The {{noun}} looks' or 'All {{nouns}} look'")
        return self


class Say(Section):
    properties: Annotated[dict[str, Property], Field(min_length=1)]
    """If `say` is given: a mapping from each property's name to the keys below."""
    temperature: Rate = 0.25
    min_images: Rate = 1.0
    """A noun needs this many images, each counted by the share of its captions' nouns that this one is."""
    max_nouns: Count = 5000
    """Those with the most images are kept."""
    max_noun_tokens: Count = 4
    """Longer nouns are left out: their pieces belong to other words too."""
    nudge: Weight = 1.0
    """Before the first step, each noun's embedding moves this far towards the words of its label."""
    steps: Count = 16
    batch_size: Count = 96
    """Sentences in a step."""
    embedding_lr: Rate = 3e-3
    """For the input embeddings of the nouns' tokens."""
    lr: Weight = 2e-4
    """For the text tower's blocks, or their adapters. At 0 they are frozen, which is faster."""

    @property
    def teachers(self) -> set[str]:
        return {kind for own in self.properties.values() for kind in own.teachers}


class Instruct(Section):
    data: str
    """A table with the columns `instruction` and `answer`, or `world`."""
    templates: Annotated[list[str], Field(min_length=1)] = [
        "{instruction}\n",
        "Instruction: {instruction}\nResponse:",
        "Please answer this. {instruction}\nThe answer:",
    ]
    """Each holds `{instruction}`. The answer follows after one space, or at once after a line break."""
    steps: Count = 200
    batch_size: Count = 32
    max_tokens: Annotated[int, Field(ge=8)] = 128
    """A longer pair loses the start of its prompt, and then the end of its answer."""
    lr: Rate | None = None
    """By default `train.lr`."""

    @field_validator("templates")
    @classmethod
    def _hold_the_instruction(cls, templates: list[str]) -> list[str]:
        if any("{instruction}" not in template or "{answer}" in template for template in templates):
            raise ValueError("write each template like 'Q: {instruction} A:'; the answer is put after it")
        return templates
