"""Everything that the runs of a study share, made and checked once, before any training starts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from grounding.config.schema import Config
from grounding.data.checks import check_batch_sizes, check_objectives, check_text_towers, require_trackers
from grounding.data.image_cache import ImageCache, fill_features, fill_pixels
from grounding.data.plain_text import sampled_corpus
from grounding.data.provenance import describe_inputs
from grounding.data.sources import Split, open_instructions, open_splits, planted_world
from grounding.data.vocabulary import (
    PIXEL_TEACHER_SIZE,
    CaptionTokens,
    Vocabulary,
    build_vocabulary,
    caption_tokens,
    pictured_nouns,
    refuse_task_prompts,
)
from grounding.model import building
from grounding_datasets.common.cache import ensure_cached
from grounding_datasets.common.errors import GroundingError, UsageError, suggestion
from grounding_datasets.common.files import cache_dir, digest, expand_variables, file_sha256
from grounding_datasets.common.logs import log
from grounding_datasets.common.progress import bar
from grounding_datasets.corpus import Corpus, corpus_lines, tokenize_corpus
from grounding_datasets.instructions import Instruction
from grounding_datasets.shards import Shards
from grounding_encoders.hardware import choose_device, forked_generators
from grounding_encoders.hub import weights_digest
from grounding_encoders.text import MASKED, context_window, family_of, family_of_new
from grounding_encoders.tokenization import encode_captions, encode_plain, load_tokenizer, train_tokenizer
from grounding_eval.leaks import LeakAudit
from grounding_eval.questions import Task
from grounding_eval.tasks import load_tasks


@dataclass
class Prepared:
    """Small enough to send to worker processes: the bulk is in memory-mapped files."""

    train: Split
    validation: Shards
    test: Shards
    corpus: Corpus | None
    instructions: list[Instruction]
    tokenizer: str  # a folder or a hub id
    images: ImageCache
    test_images: ImageCache
    image_width: int
    words: CaptionTokens
    vocabulary: Vocabulary | None
    small_images: ImageCache  # for the teacher that looks at pixels
    tasks: list[Task]
    record: dict[str, Any]  # what the report needs to know about the inputs


def study_tasks(config: Config) -> list[Task]:
    tasks = load_tasks(
        config.eval.tasks, config.eval.limit, config.eval.shots, 0, planted_world(config), config.rules == 1
    )
    names = [task.name for task in tasks]
    primary = config.verdict.primary or names[0]
    if primary not in names:
        raise UsageError(f"verdict.primary is '{primary}', which eval.tasks lacks. {suggestion(primary, names)}")
    task = tasks[names.index(primary)]
    if task.kind in ("similarity", "generation"):
        raise UsageError(f"{primary} has no score for each item, so it cannot be primary. Set verdict.primary.")
    if config.verdict.subset != "all" and not task.questions[0].objects:
        raise UsageError(
            f"{primary} is not a probe, so it has no {config.verdict.subset} items. Set verdict.subset=all."
        )
    first, is_choice = task.questions[0], task.kind in ("choice", "pairs")
    has = {"acc_norm": is_choice, "acc_prior": bool(first.neutral), "acc_paired": is_choice and bool(first.partner)}
    if not has.get(config.verdict.metric, True):
        raise UsageError(f"{primary} has no {config.verdict.metric}. Set verdict.metric=acc.")
    return tasks


def prepare(config: Config, device_name: str | None = None) -> Prepared:
    """Open, check and cache a study's data, tasks and towers."""
    device = choose_device(device_name or config.device)
    with forked_generators(device):  # Building a tower seeds them.
        return _prepare(config, device)


def _prepare(config: Config, device: torch.device) -> Prepared:
    require_trackers(config)
    tasks = study_tasks(config)
    train, validation, test = open_splits(config)
    audit = LeakAudit(tasks)
    text = _TrainingText(config, train, audit)
    check_batch_sizes(config, train)

    tokenizer_name = _tokenizer_name(config, text)
    tokenizer = load_tokenizer(tokenizer_name)
    digests = {"training data": digest([s.digest for s in train.sources]), "text corpus": text.corpus_key}
    digests |= {"validation data": validation.pooled.digest, "test data": test.pooled.digest}
    digests |= {"tasks": digest([task.digest for task in tasks]), "tokenizer": digest(tokenizer.get_vocab())}
    digests |= check_objectives(config) | check_text_towers(config, tokenizer, tasks)
    digests |= {"instructions": digest(text.instructions)} if config.instruct else {}

    has_probes = any(task.questions[0].objects for task in tasks)
    pictured = pictured_nouns(train.pooled, config.say) if config.say or has_probes else []
    vocabulary, small_images = None, ImageCache(0)
    if config.say:
        refuse_task_prompts(config.say, tasks)
        vocabulary = build_vocabulary(config.say, train.pooled, pictured, tokenizer)
        digests["nouns"] = digest(vocabulary.nouns)
        if "pixels" in config.say.teachers:
            small_images = fill_pixels(train.pooled.shards, PIXEL_TEACHER_SIZE)

    images = test_images = ImageCache(0)
    image_width, vision = 0, None
    if any(arm.images != "none" for arm in config.arms.values()):
        images, test_images, image_width, vision = _cache_images(config, [train, validation], test, device)
        digests["vision tower"] = vision["weights"]

    corpus, moves_words = None, "embeddings" in config.tuned_parts
    if text.path:
        key = text.corpus_key, digests["tokenizer"]
        corpus = tokenize_corpus(
            text.corpus(), lambda lines: encode_plain(tokenizer, lines), config.plain_text.length, key
        )
    elif moves_words or any("anchor" in config.loss_weights(arm) for arm in config.arms.values() if arm.trained):
        corpus = _sampled_text(config, tokenizer, device)
    words = CaptionTokens([], [])
    if moves_words or config.model.word_projection.direct:
        tokenize = partial(encode_captions, tokenizer, max_tokens=config.data.max_caption_tokens)
        in_text = corpus.token_counts(len(tokenizer)) if corpus else np.zeros(len(tokenizer))
        words = caption_tokens(train.pooled, tokenize, in_text, vocabulary.spellings(tokenizer) if vocabulary else [])
    audit.read(bar("Auditing the training text", text.everything(), unit=" texts"))
    record = {"digests": digests, "dropped_captions": text.dropped, "vision": vision}
    record |= describe_inputs({"train": train, "validation": validation, "test": test}, audit)
    tasks = audit.tasks_with_subsets(pictured)
    return Prepared(
        train,
        validation.pooled,
        test.pooled,
        corpus,
        text.instructions,
        tokenizer_name,
        images,
        test_images,
        image_width,
        words,
        vocabulary,
        small_images,
        tasks,
        record,
    )


def _sampled_text(config: Config, tokenizer: Any, device: torch.device) -> Corpus | None:
    """Passages by the untouched LM. A masked one cannot write, and is anchored on the captions alone."""
    lm, text = building.text_tower(config.model, tokenizer, 0), config.plain_text
    if family_of(lm.config) == MASKED:
        return None
    return sampled_corpus(lm, tokenizer, min(text.length, context_window(lm) - 1), device)


def _cache_images(
    config: Config, splits: list[Split], test: Split, device: torch.device
) -> tuple[ImageCache, ImageCache, int, dict[str, Any]]:
    """The caches for training and for testing, the width of the tower's tokens, and what to record about it."""
    tower, settings = building.vision_tower(config, 0), config.model.vision
    weights = None if settings.mode == "new" else weights_digest(tower)
    record = {"text_supervised": tower.text_supervised, "weights": weights}
    building.set_up_vision(tower, config)  # So that a tower that cannot do it is refused before any run.
    same_size = splits if settings.test_image_size else [*splits, test]
    shards = [shard for split in same_size for shard in split.pooled.shards]
    identity = weights, settings.model_dump(exclude={"test_image_size"})
    frozen = settings.mode == "frozen"
    images = fill_features(shards, tower, identity, device) if frozen else fill_pixels(shards, tower.image_size)
    if not settings.test_image_size:
        return images, images, tower.width, record
    tower = building.vision_tower(config, 0, for_test=True)
    record["test_weights"] = weights_digest(tower)  # Some libraries resize the position embeddings.
    return images, fill_features(test.pooled.shards, tower, identity, device), tower.width, record


class _TrainingText:
    """Captions, corpus and instructions, less what `data.drop_stating` removes. Filters `train` in place."""

    def __init__(self, config: Config, train: Split, audit: LeakAudit) -> None:
        self.train, self.dropped = train, 0
        gives_away = audit.states_an_answer if config.rules == 1 else audit.gives_an_item_away
        self.unwanted = gives_away if config.data.drop_stating else None
        self.path = Path(expand_variables(config.plain_text.path)) if config.plain_text.path else None
        tasks = [task.digest for task in audit.tasks]
        rule = "" if not self.unwanted else digest(tasks) if config.rules == 1 else digest(tasks, config.rules)
        if self.path and not self.path.is_file():
            raise GroundingError(f"The corpus {self.path} does not exist. Check data.text.path.")
        self.corpus_key = digest(file_sha256(self.path), rule) if self.path else None
        self.instructions = open_instructions(config, self.unwanted)
        if self.unwanted:
            before = train.pooled.caption_count
            train.sources = [source.without_captions(self.unwanted, rule) for source in train.sources]
            self.dropped = before - train.pooled.caption_count

    def corpus(self) -> Iterator[str]:
        lines = corpus_lines(self.path) if self.path else iter(())
        return (line for line in lines if not (self.unwanted and self.unwanted(line)))

    def everything(self) -> Iterator[str]:
        return chain(self.train.pooled.all_captions(), self.corpus(), map(" ".join, self.instructions))


def _tokenizer_name(config: Config, text: _TrainingText) -> str:
    settings = config.model.text
    if name := settings.name or settings.tokenizer:
        return expand_variables(name)
    masked = family_of_new(settings.config or {}) == MASKED
    key = digest(text.train.pooled.digest, text.corpus_key, text.instructions, settings.vocab_size, masked)

    def train(folder: Path) -> None:
        log.info("Training a tokenizer on the captions")
        train_tokenizer(text.everything(), settings.vocab_size, folder, masked)

    return str(ensure_cached(cache_dir("tokenizers") / key, train))
