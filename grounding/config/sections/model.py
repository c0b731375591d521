"""The `model` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from grounding.config.sections.base import Count, Rate, Section, Share


class LanguageModelConfig(Section):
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


class TextConfig(LanguageModelConfig):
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


class TeacherConfig(LanguageModelConfig):
    temperature: Rate = 1.0
    """Divides the logits of both the teacher and the text tower."""


class VisionConfig(Section):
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
    colors: bool = False
    """Add a histogram of the pixels' colors to the tower's tokens. Many towers are taught to ignore color."""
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


class WordProjectionConfig(Section):
    hidden: Annotated[int, Field(ge=0)] = 0
    """If above 0, a caption's embedding comes from its words' input embeddings alone, through an MLP this wide."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    direct: bool = False
    """In place of that MLP, take the mean of its uncommon words' embeddings as it is. `embed_dim` is then the LM's."""

    @property
    def is_used(self) -> bool:
        return self.direct or self.hidden > 0


class ModelConfig(Section):
    text: TextConfig = TextConfig(name="distilbert/distilgpt2")
    vision: VisionConfig = VisionConfig(name="facebook/dinov2-small")
    teacher: TeacherConfig | None = None
    """The text-only LM that the `distill` loss imitates. A new one is first trained as a `text` arm, for each run."""
    head: Head = Head()
    image_projection: Projection = Projection()
    word_projection: WordProjectionConfig = WordProjectionConfig()
    embed_dim: Count = 256
    """The width of the space that images and captions share."""
    logit_scale: Annotated[float, Field(ge=1, le=100)] | None = None
    """Fix the contrastive loss's scale, which by default is learned. A low one teaches how alike things look."""
    hub_correction: Share = 0.0
    """After training, how much an embedding is marked down for being near many training items of the other kind."""
