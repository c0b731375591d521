"""The stage in which the text tower learns a teacher's soft labels, through sentence frames, beside replayed text."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.sparse import csc_array, eye_array
from scipy.sparse.linalg import splu
from torch import Tensor

from grounding.config.schema import Config
from grounding.config.sections.training import Say
from grounding.data.loader import Loader, share
from grounding.data.vocabulary import Vocabulary, sentence
from grounding.distributed import full_tensor, shaped_like
from grounding.model.batch import Batch, Step
from grounding.model.joint import JointModel
from grounding.model.targets import target_count, without_targets
from grounding.objectives import say
from grounding.run_folder import LESSON
from grounding.training.optimizer import adamw
from grounding.training.stages.base import Run, Stage
from grounding.training.stages.say.teachers import Teacher
from grounding_datasets.common.files import digest, read_versioned, write_json
from grounding_datasets.sampling import shuffled_range, stream_seed
from grounding_encoders.layers import blocks_of
from grounding_encoders.tokenization import added_start, encode_plain
from grounding_encoders.tuning import embedding_change, embedding_parameter

LESSON_FORMAT = 1
_RIDGE = 0.1


def losses(config: Config) -> dict[str, float]:
    return config.say_weights(config.arm)


def build(run: Run, first_step: int, steps_done: int) -> Stage:
    """Label the nouns and nudge their embeddings, unless a checkpoint is past that."""
    config, model, vocabulary = run.config, run.model, run.prepared.vocabulary
    assert vocabulary and config.say
    if config.arm.says and steps_done == first_step:
        with run.evaluating():
            labels = {name: Teacher(name, run, vocabulary).soft_labels() for name in config.say.properties}
        nudge(model, vocabulary, labels, run.tokenizer)
        if run.ranks.is_main:
            write_lesson(run.folder, vocabulary, labels)
        run.ranks.barrier()  # All read what the main rank wrote.
    return Stage(
        range(first_step, first_step + config.say.steps),
        SentenceLoader(run.loader, vocabulary, run.folder).step,
        losses(config),
        _optimizer(run, config.say),
        only_nouns_learn(model, vocabulary, run.tokenizer),
    )


def _optimizer(run: Run, settings: Say) -> torch.optim.Optimizer:
    """Freezes all that it does not train. Nothing is decayed, as most embeddings get no gradient."""
    text = run.model.requires_grad_(False).text
    groups = [{"params": [embedding_parameter(text).requires_grad_()], "peak_lr": settings.embedding_lr}]
    if settings.lr:
        in_blocks = {parameter for block in blocks_of(text) for parameter in block.parameters()}
        tuned = [parameter.requires_grad_() for parameter in run.text_parameters if parameter in in_blocks]
        groups.append({"params": tuned, "peak_lr": settings.lr})
    return adamw(groups)


def write_lesson(folder: Path, vocabulary: Vocabulary, labels: dict[str, Tensor]) -> None:
    """Store the labels: the teacher changes as the stage goes on, and people want to read what was taught."""
    properties = {
        name: {"words": settings.words, "labels": dict(zip(vocabulary.nouns, labels[name].tolist(), strict=True))}
        for name, settings in vocabulary.settings.properties.items()
    }
    write_json(folder / LESSON, {"format": LESSON_FORMAT, "properties": properties})


@torch.no_grad()
def nudge(model: JointModel, vocabulary: Vocabulary, labels: dict[str, Tensor], tokenizer: Any) -> None:
    """Move each noun's input embedding towards the words of its label.

    All nouns then hold their labels in one code, which the tower learns to read in far fewer steps than it would need
    to memorize each. Nouns share tokens, so the tokens' changes are fitted to add up to each spelling's.
    """
    table = full_tensor(model.text.get_input_embeddings().weight)
    wanted = torch.zeros(len(vocabulary.nouns), table.shape[1])
    for name, probs in labels.items():
        firsts, values = map(torch.tensor, vocabulary.first_tokens(name, tokenizer))
        words = torch.stack([table[firsts[values == value]].mean(0) for value in range(probs.shape[1])]).cpu()
        wanted += probs @ (words - words.mean(0))
    spellings = vocabulary.spellings(tokenizer)
    tokens, columns = np.unique(np.concatenate(spellings), return_inverse=True)
    rows = np.repeat(np.arange(len(spellings)), list(map(len, spellings)))
    uses = csc_array((np.ones(len(rows)), (rows, columns)))
    normal_equations = splu((uses.T @ uses + _RIDGE * eye_array(len(tokens))).tocsc())
    changes = normal_equations.solve(uses.T @ wanted.numpy().repeat(2, 0))  # A plural is like its singular.
    moved = torch.zeros_like(table)
    moved[tokens] = vocabulary.settings.nudge * torch.from_numpy(changes).to(table)
    parameter, change = embedding_parameter(model.text), embedding_change(model.text)
    parameter.add_(shaped_like(parameter, moved[change.tokens] if change else moved))


class SentenceLoader:
    """Each pass holds every noun once for each property, in the next of that property's frames."""

    def __init__(self, loader: Loader, vocabulary: Vocabulary, folder: Path) -> None:
        self.loader, self.vocabulary = loader, vocabulary
        self.frames = [settings.frames for settings in vocabulary.settings.properties.values()]
        self.start = added_start(loader.collator.tokenizer)
        if loader.config.arm.says:
            lesson = read_versioned(folder / LESSON, LESSON_FORMAT)["properties"]
            tokens, values = zip(
                *(vocabulary.first_tokens(name, loader.collator.tokenizer) for name in lesson), strict=True
            )
            labels = [np.array(list(entry["labels"].values()), np.float32) for entry in lesson.values()]
            # Every spelling of a value is as likely as the value, so that it matters not which one a task uses.
            self.labels = np.hstack([probs[:, columns] for probs, columns in zip(labels, values, strict=True)])
            self.words = np.concatenate(tokens)
            self.allowed = np.eye(len(tokens), dtype=bool).repeat(list(map(len, tokens)), axis=1)

    def step(self, number: int) -> Step:
        """An arm that says nothing still reads the passages, so that replay favors no arm."""
        loader, size = self.loader, self.vocabulary.settings.batch_size
        passages = loader.passages(number)
        nouns, properties, texts = self._sentences(number - loader.config.train.steps)
        step = Step(
            pairs=size,
            tokens=target_count(passages),
            digest=digest([passage.inputs for passage in passages]) if passages else "",
            sentences=digest(texts),
        )
        collator = loader.collator
        for microbatch, count in loader.local_microbatches():
            rows = share(size, microbatch, count)
            batch = Batch(collator.batch(list(map(without_targets, texts[rows] or [[0]]))), torch.empty(0), None)
            if texts:
                allowed = self.allowed[properties[rows]]
                probs = self.labels[nouns[rows]] * allowed
                arrays = self.words, allowed, probs / probs.sum(1, keepdims=True) / size
                batch.inputs[say.Say] = say.Answers(*map(collator.to_device, arrays))
            step.microbatches.append(loader.completed(batch, number, passages, microbatch, count))
        return step

    def _sentences(self, number: int) -> tuple[np.ndarray, np.ndarray, list[list[int]]]:
        size, count = self.vocabulary.settings.batch_size, len(self.vocabulary.nouns) * len(self.frames)
        drawn = shuffled_range(number * size, (number + 1) * size, count, stream_seed(self.loader.config.seed, "nouns"))
        nouns, properties = np.divmod(drawn, len(self.frames))
        if not self.loader.config.arm.says:
            return nouns, properties, []
        texts = []
        for position, (noun, which) in enumerate(zip(nouns, properties, strict=True), number * size):
            frame = self.frames[which][(noun + position // count) % len(self.frames[which])]
            texts.append(sentence(frame, self.vocabulary.nouns[noun]))
        return (
            nouns,
            properties,
            [self.start + tokens for tokens in encode_plain(self.loader.collator.tokenizer, texts)],
        )


@contextmanager
def only_nouns_learn(model: JointModel, vocabulary: Vocabulary, tokenizer: Any) -> Iterator[None]:
    """At the embeddings' high rate, the frames' own words and the passages' would be ruined."""
    table = model.text.get_input_embeddings()
    is_noun = torch.zeros(table.num_embeddings, 1, dtype=torch.bool, device=model.text.device)
    is_noun[[token for tokens in vocabulary.spellings(tokenizer) for token in tokens]] = True

    def hold_the_others(_: torch.nn.Module, inputs: tuple[Tensor, ...], vectors: Tensor) -> Tensor:
        return torch.where(is_noun[inputs[0]], vectors, vectors.detach())

    with table.register_forward_hook(hold_the_others):
        yield
