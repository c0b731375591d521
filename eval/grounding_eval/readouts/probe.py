"""A linear probe: ridge regression on a model's standardized states at the last token of an object's name."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from scipy.stats import rankdata

from grounding_datasets.common.errors import GroundingError
from grounding_datasets.common.progress import bar, chunks
from grounding_eval.questions import Question
from grounding_eval.selecting import object_key

ARTICLE = "the"  # before each name, because the state at a text's first position is unlike all others
LAYERS = 5  # evenly spaced, from the embeddings to the last block
PENALTY = 2.0  # of the ridge, for each feature
NAMES_AT_ONCE = 256


class Probe:
    def __init__(self, scorer: Any) -> None:
        self._scorer = scorer
        self._states: dict[str, np.ndarray] = {}

    def answer(self, train: list[Question], reported: list[Question]) -> list[np.ndarray]:
        names = {name for question in train + reported for name in question.objects}
        self._states |= noun_states(self._scorer.lm, self._scorer.tokenizer, sorted(names - self._states.keys()))
        return fit_and_answer(self._states, train, reported)


@torch.inference_mode()
def noun_states(lm: Any, tokenizer: Any, names: list[str]) -> dict[str, np.ndarray]:
    """Each name's mean embedding and its last token's states in later layers. Names of one length share a pass."""
    if not names:
        return {}
    body = lm.get_encoder() if lm.config.is_encoder_decoder else lm.base_model
    # In lower case, the only one that some text encoders have read.
    encoded = tokenizer([f"{ARTICLE} {name.lower()}" for name in names], return_special_tokens_mask=True)
    article = len(tokenizer(ARTICLE, add_special_tokens=False)["input_ids"])
    alike = defaultdict(list)
    for name, tokens, special in zip(names, encoded["input_ids"], encoded["special_tokens_mask"], strict=True):
        last = len(tokens) - 1 - special[::-1].index(0)
        alike[len(tokens), min(special.index(0) + article, last), last].append((name, tokens))
    states: dict[str, np.ndarray] = {}
    batches = [(span, batch) for (_, *span), group in alike.items() for batch in chunks(group, NAMES_AT_ONCE)]
    for (first, last), batch in bar("Reading nouns", batches):
        input_ids = torch.tensor([tokens for _, tokens in batch], device=lm.device)
        layers = body(input_ids=input_ids, output_hidden_states=True).hidden_states
        chosen = np.unique(np.linspace(0, len(layers) - 1, LAYERS).round().astype(int))
        parts = [layers[0][:, first : last + 1].mean(1), *(layers[layer][:, last] for layer in chosen[1:])]
        features = torch.cat(parts, 1).float().cpu().numpy()
        if not np.isfinite(features).all():
            raise GroundingError("The model's states are not finite. Its weights are faulty.")
        states.update(zip((name for name, _ in batch), features, strict=True))
    return states


def fit_and_answer(states: dict[str, np.ndarray], train: list[Question], reported: list[Question]) -> list[np.ndarray]:
    """For each reported question, a score for each choice."""
    if reported[0].values:
        return _compare(states, train, reported)
    return _classify(states, train, reported)


def _compare(states: dict[str, np.ndarray], train: list[Question], reported: list[Question]) -> list[np.ndarray]:
    """Learn the objects' ranks on each scale. The object with the higher prediction is the greater."""
    values: dict[str | None, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for question in train:
        for name, value in zip(question.objects, question.values, strict=True):
            values[question.group][name].append(value)
    asked: dict[str | None, dict[str, float]] = defaultdict(dict)
    for question in reported:
        asked[question.group] |= dict.fromkeys(question.objects, 0.0)  # a tie, if nothing teaches the scale
    for scale in asked.keys() & values.keys():
        # Rounded, so that equal ratings stay equal however often they were added up.
        ranks = rankdata([float(f"{sum(seen) / len(seen):.12g}") for seen in values[scale].values()])
        predictions = ridge(_stack(states, values[scale]), ranks[:, None] / len(ranks), _stack(states, asked[scale]))
        asked[scale] = dict(zip(asked[scale], predictions[:, 0].tolist(), strict=True))
    scores = np.zeros((len(reported), 2))
    for row, question in zip(scores, reported, strict=True):
        # The greater object comes first, and the label is the word that says so in the order asked.
        row[question.label], row[1 - question.label] = (asked[question.group][name] for name in question.objects)
    return list(scores)


def _classify(states: dict[str, np.ndarray], train: list[Question], reported: list[Question]) -> list[np.ndarray]:
    """Learn each answer's share of people's ratings, or else the label. Gray and grey are one answer."""
    answers = sorted({_answer_key(choice) for question in train + reported for choice in question.choices})
    columns = {answer: column for column, answer in enumerate(answers)}

    def columns_of(question: Question) -> list[int]:
        return [columns[_answer_key(choice)] for choice in question.choices]

    targets = np.zeros((len(train), len(answers)))
    for row, question in zip(targets, train, strict=True):
        if question.ratings:
            row[columns_of(question)] = question.ratings
        else:
            row[columns_of(question)[question.label]] = 1
    known, asked = (_stack(states, [question.objects[0] for question in part]) for part in (train, reported))
    return [row[columns_of(q)] for row, q in zip(ridge(known, targets, asked), reported, strict=True)]


def _answer_key(choice: str) -> str:
    return object_key(choice) if choice.isalpha() else choice


def _stack(states: dict[str, np.ndarray], names: Iterable[str]) -> np.ndarray:
    return np.stack([states[name] for name in names])


def ridge(known: np.ndarray, targets: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Predictions for `asked`. Features are standardized by the known objects alone."""
    known = known.astype(np.float64)
    mean, deviation = known.mean(0), known.std(0)
    # A feature that varies only by rounding must not be blown up.
    deviation = np.where(deviation > 1e-5 * np.abs(mean), deviation, np.inf)
    known, asked, (count, width) = (known - mean) / deviation, (asked - mean) / deviation, known.shape
    centered = targets - targets.mean(0)
    if count < width:
        weights = known.T @ np.linalg.solve(known @ known.T + PENALTY * width * np.eye(count), centered)
    else:
        weights = np.linalg.solve(known.T @ known + PENALTY * width * np.eye(width), known.T @ centered)
    return asked @ weights + targets.mean(0)
