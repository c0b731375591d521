"""The sections of a config, each with the checks that need no other."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from grounding_datasets.errors import suggestion

Count = Annotated[int, Field(gt=0)]
Rate = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
TeacherKind = Literal["pixels", "probe", "contrastive", "head", "text"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggestion(str(key), cls.model_fields)}")
        return {} if values is None else values  # a heading with nothing under it


class Source(Section):
    path: str
    """Shards (file, folder, glob, brace pattern or URL), anything that `pack` takes, or `world`."""
    weight: Rate | None = None
    """This source's share of each batch, relative to the others. With no weights, all samples count alike."""
    caption_field: str | None = None
    """The JSON field of a shard's samples that holds the caption."""
    images: str | None = None
    """This and the keys below are `pack`'s options."""
    only: str | None = None
    split: str | None = None
    size: Count | None = None
    image_column: str | None = None
    caption_column: str | None = None
    label_column: str | None = None
    templates: list[str] = []


class TextCorpus(Section):
    path: str
    """If `data.text` is given: a UTF-8 text file that every arm replays alike, against forgetting."""
    passages: Count = 4
    """Passages added to each step."""
    length: Annotated[int, Field(ge=2)] = 64
    """Tokens in a passage."""


class Data(Section):
    train: Annotated[list[Source], Field(min_length=1)]
    """One source or a list. A source is a path, or a mapping with the keys below."""
    validation: list[Source] = []
    """Held-out pairs for the curves during training."""
    test: list[Source] = []
    """Held-out pairs for retrieval and for the check that the image is used."""
    text: TextCorpus | None = None
    max_caption_tokens: Annotated[int, Field(ge=3)] = 64
    """Longer captions are cut. The start and end tokens count."""
    max_bad_share: Share = 0.05
    """The share of unusable samples beyond which a run is refused."""
    drop_stating: bool = False
    """Remove from all arms the captions and corpus lines that state a probe item's answer."""

    @field_validator("train", "validation", "test", mode="before")
    @classmethod
    def _as_sources(cls, value: Any) -> Any:
        values = value if isinstance(value, list) else [] if value is None else [value]
        return [{"path": str(source)} if isinstance(source, str | Path) else source for source in values]

    @field_validator("text", mode="before")
    @classmethod
    def _as_corpus(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _weights_for_all_or_none(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("give every source of train a weight, or none")
        return self


class PlantedWorld(Section):
    seed: int = 0
    """Draws the nouns, their properties and the scenes."""
    nouns: Annotated[int, Field(ge=24, le=1392, multiple_of=24)] = 240
    """A multiple of 24, so that each half gets every value equally often."""
    images_per_noun: Count = 25


class LanguageModel(Section):
    name: str | None = None
    """A pretrained causal or masked LM: a hub id or a folder."""
    config: dict[str, Any] | None = None
    """In place of `name`, a new LM: a transformers config with `model_type`."""

    @model_validator(mode="after")
    def _pretrained_or_new(self) -> Self:
        if (self.name is None) == (self.config is None):
            raise ValueError("give either name (a pretrained LM) or config (a new one), and set the other to null")
        if self.config and "vocab_size" in self.config:
            raise ValueError("the tokenizer decides config.vocab_size; set model.text.vocab_size instead")
        return self


class TextTower(LanguageModel):
    tokenizer: str | None = None
    """For a new LM, the model whose tokenizer it takes. By default one is trained on the captions."""
    vocab_size: Annotated[int, Field(ge=258)] = 8192
    """The most tokens that a trained tokenizer may have."""
    narrow_first_block: bool = False
    """In every arm, a new LM's first block sees only the current and the previous token."""
    mask_share: Annotated[float, Field(gt=0, le=1)] = 0.15
    """For a masked LM, the chance that a token is hidden in training. Each text has at least one."""

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.name and self.tokenizer:
            raise ValueError("a pretrained LM keeps its own tokenizer; remove tokenizer")
        if self.name and self.narrow_first_block:
            raise ValueError("a narrow first block is for a new LM; remove narrow_first_block")
        return self


class TeacherLM(LanguageModel):
    temperature: Rate = 1.0
    """Divides the logits of both the teacher and the text tower."""


class VisionTower(Section):
    library: Literal["transformers", "timm", "open_clip"] = "transformers"
    name: str | None = None
    """The model's name in that library. A new transformers tower needs only `options.model_type`."""
    mode: Literal["frozen", "finetune", "new"] = "frozen"
    """A frozen tower's features are computed once and cached. A new tower starts from random weights."""
    image_size: Count | None = None
    """By default, the tower's own."""
    test_image_size: Count | None = None
    """For `data.test` and for using the trained model, if a frozen tower should see larger images there."""
    grid: Count | None = None
    """Average the patches down to this many a side, which shrinks the cache."""
    options: dict[str, Any] = {}
    """Passed to the library when it builds a new tower."""

    @model_validator(mode="after")
    def _named_if_pretrained(self) -> Self:
        if self.name is None and self.mode != "new":
            raise ValueError("a frozen or fine-tuned tower needs a name")
        if self.test_image_size and not (self.mode == "frozen" and self.grid):
            raise ValueError("test_image_size is for a frozen tower with a grid, so that its tokens stay alike")
        if self.options and self.mode != "new" and self.library == "transformers":
            raise ValueError("options are for a new tower; set options to {} or mode to new")
        return self


class Head(Section):
    layers: Count = 2
    width: Count = 256
    """The width of the cross-attention, a multiple of `heads`."""
    heads: Count = 4

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        return self


class Projection(Section):
    patches: bool = False
    """Whether the image's embedding reads the mean patch beside the tower's pooled token."""
    hidden: Annotated[int, Field(ge=0)] = 0
    """If above 0, the width of an MLP beside the linear map."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0


class WordProjection(Section):
    hidden: Annotated[int, Field(ge=0)] = 0
    """If above 0, a caption's embedding comes from its words' input embeddings alone, through an MLP this wide."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0


class Model(Section):
    text: TextTower = TextTower(name="distilbert/distilgpt2")
    vision: VisionTower = VisionTower(name="facebook/dinov2-small")
    teacher: TeacherLM | None = None
    """The text-only LM that the `distill` loss imitates. A new one is first trained as a `text` arm, for each run."""
    head: Head = Head()
    image_projection: Projection = Projection()
    word_projection: WordProjection = WordProjection()
    embed_dim: Count = 256
    """The width of the space that images and captions share."""
    hub_correction: Share = 0.0
    """After training, how much an embedding is marked down for being near many training items of the other kind."""


class Train(Section):
    steps: Count = 1000
    batch_size: Count = 64
    """Images in a step, over all its parts and processes."""
    captions_per_image: Count = 1
    """Each image brings up to this many of its captions, which share one pass of the vision tower."""
    read_every: Count | None = None
    """With a word projection: the text tower reads only one caption, of one image in this many. All are contrasted."""
    accumulate: Count = 1
    """Parts into which each process splits its share of a step, to save memory. The gradients stay the same."""
    lr: Rate | None = None
    """For the text tower. By default 5e-5 if it is pretrained and `new_lr` if not."""
    embedding_lr: Rate | None = None
    """For the text tower's token embeddings, where facts about nouns are kept. By default `lr`."""
    vision_lr: Rate | None = None
    """For the vision tower. By default 5e-5 if it is pretrained and `new_lr` if not."""
    new_lr: Rate = 1e-3
    """For the head, the projections and new towers."""
    frozen_text_layers: Annotated[int, Field(ge=0)] = 0
    """Leave this many of the text tower's first layers as they are, with its embeddings."""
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
    """For the text tower's blocks. At 0 they are frozen, which is faster."""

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


class Eval(Section):
    tasks: Annotated[list[str], Field(min_length=1)] = ["piqa"]
    """Task names, groups or files."""
    limit: Count | None = None
    """Use only the first items of each task."""
    shots: Annotated[int, Field(ge=0)] = 0
    """Worked examples before each question."""
    readouts: list[Literal["similarity", "imagination"]] = []
    """More ways to answer the probes, for the arms that can. `imagination` needs `losses.imagine`."""

    @field_validator("tasks", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class Verdict(Section):
    primary: str | None = None
    """The task that is not corrected for multiple tests. By default, the first."""
    subset: Literal["all", "stated", "unstated", "pictured", "unpictured", "pictured_unstated"] = "all"
    """The part of the primary task that the report's answer is about."""
    margin: Share = 0.02
    """A difference in accuracy smaller than this counts as no effect."""
    target_effect: Annotated[float, Field(gt=0, le=1)] = 0.05
    """The report says how many seeds would detect a difference of this size."""
