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

from grounding.data.loader import Loader, share
from grounding.data.vocabulary import Vocabulary, sentence
from grounding.distributed import shaped_like, whole
from grounding.model.batch import Answers, Batch, Step, TextBatch
from grounding.model.joint import JointModel
from grounding.model.targets import target_count
from grounding.run_folder import LESSON
from grounding_datasets.common.files import digest, read_versioned, write_json
from grounding_datasets.sampling import shuffled_range, stream_seed
from grounding_encoders.tokenization import added_start, encode_plain

LESSON_FORMAT = 1
_RIDGE = 0.1


def write_lesson(folder: Path, vocabulary: Vocabulary, labels: dict[str, Tensor]) -> None:
    """Kept, because the teacher changes as the stage goes on, and so that people can read what was taught."""
    properties = {
        name: {"words": own.words, "labels": dict(zip(vocabulary.nouns, labels[name].tolist(), strict=True))}
        for name, own in vocabulary.settings.properties.items()
    }
    write_json(folder / LESSON, {"format": LESSON_FORMAT, "properties": properties})


@torch.no_grad()
def nudge(model: JointModel, vocabulary: Vocabulary, labels: dict[str, Tensor], tokenizer: Any) -> None:
    """Move each noun's input embedding towards the words of its label.

    All nouns then hold their labels in one code, which the tower learns to read in far fewer steps than it would need
    to memorize each. Nouns share tokens, so the tokens' changes are fitted to add up to each spelling's.
    """
    parameter = model.text.get_input_embeddings().weight
    table = whole(parameter)
    wanted = torch.zeros(len(vocabulary.nouns), table.shape[1])
    for name, chances in labels.items():
        firsts, values = map(torch.tensor, vocabulary.first_tokens(name, tokenizer))
        words = torch.stack([table[firsts[values == value]].mean(0) for value in range(chances.shape[1])]).cpu()
        wanted += chances @ (words - words.mean(0))
    spellings = vocabulary.spellings(tokenizer)
    tokens, columns = np.unique(np.concatenate(spellings), return_inverse=True)
    rows = np.repeat(np.arange(len(spellings)), list(map(len, spellings)))
    uses = csc_array((np.ones(len(rows)), (rows, columns)))
    normal_equations = splu((uses.T @ uses + _RIDGE * eye_array(len(tokens))).tocsc())
    changes = normal_equations.solve(uses.T @ wanted.numpy().repeat(2, 0))  # A plural is like its singular.
    moved = torch.zeros_like(table)
    moved[tokens] = vocabulary.settings.nudge * torch.from_numpy(changes).to(table)
    parameter += shaped_like(parameter, moved)


class SentenceLoader:
    """Each pass holds every noun once for each property, in the next of that property's frames."""

    def __init__(self, loader: Loader, vocabulary: Vocabulary, folder: Path) -> None:
        self.loader, self.vocabulary = loader, vocabulary
        self.frames = [own.frames for own in vocabulary.settings.properties.values()]
        self.start = added_start(loader.tokenizer)
        if loader.config.arm.says:
            lesson = read_versioned(folder / LESSON, LESSON_FORMAT)["properties"]
            tokens, values = zip(*(vocabulary.first_tokens(name, loader.tokenizer) for name in lesson), strict=True)
            labels = [np.array(list(own["labels"].values()), np.float32) for own in lesson.values()]
            # Every spelling of a value is as likely as the value, so that it matters not which one a task uses.
            self.labels = np.hstack([own[:, columns] for own, columns in zip(labels, values, strict=True)])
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
        for part, parts in loader.own_parts():
            own = share(size, part, parts)
            batch = Batch(
                TextBatch.to_read(texts[own] or [[0]], loader.packing, loader.to_device), torch.empty(0), None
            )
            if texts:
                allowed = self.allowed[properties[own]]
                chances = self.labels[nouns[own]] * allowed
                arrays = self.words, allowed, chances / chances.sum(1, keepdims=True) / size
                batch.answers = Answers(*map(loader.to_device, arrays))
            step.parts.append(loader.completed(batch, number, passages, part, parts))
        return step

    def _sentences(self, number: int) -> tuple[np.ndarray, np.ndarray, list[list[int]]]:
        size, count = self.vocabulary.settings.batch_size, len(self.vocabulary.nouns) * len(self.frames)
        drawn = shuffled_range(number * size, (number + 1) * size, count, stream_seed(self.loader.config.seed, "nouns"))
        nouns, properties = np.divmod(drawn, len(self.frames))
        if not self.loader.config.arm.says:
            return nouns, properties, []
        texts = []
        for position, (noun, own) in enumerate(zip(nouns, properties, strict=True), number * size):
            frame = self.frames[own][(noun + position // count) % len(self.frames[own])]
            texts.append(sentence(frame, self.vocabulary.nouns[noun]))
        return nouns, properties, [self.start + tokens for tokens in encode_plain(self.loader.tokenizer, texts)]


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
