"""Scores of a question's choices that gradients can pass through, for causal, masked and encoder-decoder LMs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grounding_datasets.common.errors import GroundingError
from grounding_encoders.text import CAUSAL, ENCODER_DECODER, MASKED, context_window, family_of, read_and_predict
from grounding_encoders.tokenization import added_start, encode_plain, end_token, mask_token, start_token
from grounding_eval.questions import Question, split_request
from grounding_eval.scoring.prefix_tree import Tokens, grow_trees

TREE_SIZE = 384
CHARACTERS_PER_PASS = {"cpu": 4000, "mps": 8000, "cuda": 32_000}


class Text(NamedTuple):
    inputs: Tokens
    decoder_inputs: Tokens = ()


class Choice(NamedTuple):
    text: Text
    places: range  # where the model predicts the targets
    targets: Tokens
    is_word: bool  # scored by one logit, which spares the product with the whole vocabulary


class ChoiceReader:
    """A question about objects, whose choices are words that begin differently, is decided at their first token.

    Any other choice gets the sum of its tokens' log-probabilities.
    """

    def __init__(self, lm: Any, scorer: Any) -> None:
        self._lm, self._tokenizer = lm, scorer.tokenizer
        self._family, self._window = family_of(lm.config), context_window(lm)
        self._start = tuple(added_start(scorer.tokenizer))
        self._tree_limit = scorer.tree_limit if self._family == CAUSAL else 0
        self._spellings: dict[str, Tokens] = {}

    def parts(self, questions: Sequence[Question], passes: int = 1) -> list[list[Question]]:
        """Runs of questions that are small enough to read at once."""
        parts: list[list[Question]] = []
        room = 0
        for question in questions:
            contexts = {context for context, _ in question.requests}
            size = sum(map(len, contexts)) + sum(len(choice) for _, choice in question.requests)
            if size > room:
                parts.append([])
                room = passes * CHARACTERS_PER_PASS[self._lm.device.type]
            parts[-1].append(question)
            room -= size
        return parts

    def scores(self, questions: Sequence[Question]) -> list[Tensor]:
        choices = [choice for question in questions for choice in self._choices(question)]
        by_text = defaultdict(list)
        for number, choice in enumerate(choices):
            by_text[choice.text].append(number)
        totals = torch.zeros(len(choices), device=self._lm.device)
        for inputs, nodes in self._passes(list(by_text)):
            # Each row: the choice's number, a target's place in the flattened pass, the target, and `is_word`.
            rows = [
                (number, path[place], target, choices[number].is_word)
                for text, path in nodes.items()
                for number in by_text[text]
                for place, target in zip(choices[number].places, choices[number].targets, strict=True)
            ]
            totals = totals + self._read(inputs, torch.tensor(rows, device=totals.device), len(choices))
        return list(totals.split([len(question.choices) for question in questions]))

    def _read(self, inputs: dict[str, Tensor], rows: Tensor, count: int) -> Tensor:
        words, others = rows[rows[:, 3] == 1], rows[rows[:, 3] == 0]
        length = inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1]
        needed, places = others[:, 1].unique(return_inverse=True)
        states, logits = read_and_predict(self._lm, (needed // length, needed % length), **inputs)
        head = self._lm.get_output_embeddings()
        word_logits = (states.flatten(0, 1)[words[:, 1]] * head.weight[words[:, 2]]).sum(1).float()
        if head.bias is not None:
            word_logits = word_logits + head.bias[words[:, 2]]
        totals = word_logits.new_zeros(count).index_add(0, words[:, 0], word_logits)
        return totals.index_add(0, others[:, 0], logits.float().log_softmax(-1)[places, others[:, 2]])

    def _passes(self, texts: list[Text]) -> Iterator[tuple[dict[str, Tensor], dict[Text, Sequence[int]]]]:
        """The model's inputs, and each text's places in them. Nothing is padded."""
        device = self._lm.device
        fitting = [text.inputs for text in texts if len(text.inputs) <= self._tree_limit]
        for tree in grow_trees(fitting, TREE_SIZE, self._tree_limit):
            visible = torch.from_numpy(tree.visibility(len(tree))).to(device)
            mask = torch.where(visible, 0.0, torch.finfo(self._lm.dtype).min).to(self._lm.dtype)
            tokens, depths = (torch.tensor([row], device=device) for row in (tree.tokens, tree.depths))
            inputs = {"input_ids": tokens, "position_ids": depths, "attention_mask": mask[None, None]}
            yield inputs, {Text(sequence): path for sequence, path in tree.paths.items()}
        by_length = defaultdict(list)
        for text in texts:
            if len(text.inputs) > self._tree_limit:
                by_length[len(text.inputs), len(text.decoder_inputs)].append(text)
        for (length, decoder_length), alike in by_length.items():
            inputs = {"input_ids": torch.tensor([text.inputs for text in alike], device=device)}
            if decoder_length:
                inputs["decoder_input_ids"] = torch.tensor([text.decoder_inputs for text in alike], device=device)
            size = decoder_length or length
            yield inputs, {text: range(row * size, (row + 1) * size) for row, text in enumerate(alike)}

    def _choices(self, question: Question) -> list[Choice]:
        requests = [split_request(request) for request in question.requests]
        answers = [self._spell(choice) for _, choice, _ in requests]
        if not all(answers):
            raise GroundingError(f"A choice of {question.choices} has no tokens. Give it some text.")
        are_words = (
            bool(question.objects)
            and len({(before, after) for before, _, after in requests}) == 1
            and all(" " not in choice.strip() for _, choice, _ in requests)
            and len({answer[0] for answer in answers}) == len(answers)
        )
        return [
            self._choice(before, answer[:1] if are_words else answer, after, are_words)
            for (before, _, after), answer in zip(requests, answers, strict=True)
        ]

    def _choice(self, before: str, answer: Tokens, after: str, is_word: bool) -> Choice:
        """A text that is too long for the model loses the start of its context, and then the end of its answer."""
        context, rest, window = self._spell(before), self._spell(after), self._window
        if self._family == MASKED:
            answer, rest = answer[: window // 2], rest[: window // 4]
            context = context[-(window - 2 - len(answer) - len(rest)) :]
            start, mask, end = (token(self._tokenizer) for token in (start_token, mask_token, end_token))
            inputs = (start, *context, *[mask] * len(answer), *rest, end)
            return Choice(Text(inputs), range(1 + len(context), 1 + len(context) + len(answer)), answer, is_word)
        answer = answer if is_word else (answer + rest)[:window]
        if self._family == ENCODER_DECODER:
            inputs = tuple(self._tokenizer(before)["input_ids"][-window:])
            decoder_inputs = (self._lm.config.decoder_start_token_id, *answer[:-1])
            return Choice(Text(inputs, decoder_inputs), range(len(answer)), answer, is_word)
        inputs = ((self._start + context or (start_token(self._tokenizer),)) + answer[:-1])[-window:]
        return Choice(Text(inputs), range(len(inputs) - len(answer), len(inputs)), answer, is_word)

    def _spell(self, text: str) -> Tokens:
        if text not in self._spellings:
            self._spellings[text] = tuple(encode_plain(self._tokenizer, [text])[0])
        return self._spellings[text]
