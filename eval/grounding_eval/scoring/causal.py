"""Scores under a causal LM. Requests are merged into prefix trees where the architecture allows."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grounding_datasets.common.progress import bar, chunks
from grounding_encoders.text import logits_in_chunks, longest_maskable
from grounding_encoders.tokenization import added_start, start_token
from grounding_encoders.trials import agree, trial_logits, trial_tokens
from grounding_eval.questions import Request, Score
from grounding_eval.scoring.base import (
    REQUESTS_AT_ONCE,
    BaseScorer,
    Parts,
    Result,
    Settings,
    joined,
    scores_agree,
    sum_logprobs,
)
from grounding_eval.scoring.prefix_tree import Tokens, Tree, grow_trees

TREE_SIZE = 384  # Larger trees feed the matrix products better, and pay for it in attention.
LOGITS_AT_ONCE = {"cpu": 2**26, "mps": 2**27, "cuda": 2**29}


class Window(NamedTuple):
    """What the model reads, and the tokens that its last positions should predict."""

    inputs: Tokens
    targets: Tokens


Readers = dict[Tokens, list[Window]]  # the windows that have the same inputs


class CausalScorer(BaseScorer):
    _last: tuple[list[Parts], list[tuple[list[Window], bool]]] = [], []
    _longest_checked = 0

    @cached_property
    def tree_limit(self) -> int:
        return 0 if self.plain else longest_maskable(self.lm)

    def settings(self) -> Settings:
        settings = super().settings()
        settings["adds_start_token"] = bool(added_start(self.tokenizer))
        if self.tree_limit:
            settings["path"] = "prefix tree"
        return settings

    def _score(self, requests: list[Parts]) -> Iterator[Score]:
        if requests != self._last[0]:  # An ablation asks the same again and again.
            self._last = requests, [each for chunk in chunks(requests, REQUESTS_AT_ONCE) for each in self._cut(chunk)]
        results = self._score_windows({window for windows, _ in self._last[1] for window in windows})
        for windows, truncated in self._last[1]:
            yield joined([results[window] for window in windows], truncated)

    def _cut(self, requests: list[Parts]) -> Iterator[tuple[list[Window], bool]]:
        """Each request's windows, and whether it loses some of its context."""
        texts = [(before, choice + after) for before, choice, after in requests]
        for (text, _), (context, continuation) in zip(texts, self._encode(texts), strict=True):
            yield self._windows(context, continuation), bool(text) and len(context + continuation) > self.window + 1

    def _encode(self, requests: list[Request]) -> Iterator[tuple[Tokens, Tokens]]:
        added = tuple(added_start(self.tokenizer))
        start = added or (start_token(self.tokenizer),)
        texts = list(dict.fromkeys(context for context, _ in requests))
        contexts = dict(zip(texts, self._tokens(texts), strict=True))
        for (text, rest), whole in zip(requests, self._tokens([text + rest for text, rest in requests]), strict=True):
            context = contexts[text]
            # If a token spans the join, the continuation is spelled apart, so that all choices share one context.
            continuation = whole[len(context) :] if whole[: len(context)] == context else self._tokens([rest])[0]
            self._require_readable(continuation, text, rest)
            if (added or not context) and context[: len(start)] != start:
                context = start + context
            yield context, continuation

    def _windows(self, context: Tokens, continuation: Tokens) -> list[Window]:
        """A long context is cut on the left. A long continuation is scored a window at a time."""
        tokens, windows = context + continuation, []
        for first in range(len(context), len(tokens), self.window):
            end = min(first + self.window, len(tokens))
            windows.append(Window(tokens[max(0, end - 1 - self.window) : end - 1], tokens[first:end]))
        return windows

    def _score_windows(self, windows: set[Window]) -> dict[Window, Result]:
        by_inputs: Readers = defaultdict(list)
        for window in sorted(windows):
            by_inputs[window.inputs].append(window)
        fitting = [inputs for inputs in by_inputs if len(inputs) <= self.tree_limit]
        trees = list(grow_trees(fitting, TREE_SIZE, self.tree_limit))
        others = [inputs for inputs in by_inputs if len(inputs) > self.tree_limit]
        results: dict[Window, Result] = {}
        with bar("Scoring", total=sum(map(len, trees)) + sum(map(len, others)), unit=" tokens") as progress:
            for batch in self._passes(trees):
                results |= self._tree_pass(batch, by_inputs)
                if not self._holds(batch, by_inputs, results):
                    self.tree_limit = 0
                    return self._score_windows(windows)
                progress.update(sum(map(len, batch)))
            for alike in self._equal_lengths(others):
                results |= self._whole_pass(alike, by_inputs)
                progress.update(sum(map(len, alike)))
        return results

    def _holds(self, trees: list[Tree], by_inputs: Readers, results: dict[Window, Result]) -> bool:
        """Check a pass's longest sequence alone, if it is the longest yet: a short trial misses local attention."""
        longest = max((sequence for tree in trees for sequence in tree.paths), key=len)
        if len(longest) <= self._longest_checked or all(tree.is_chain for tree in trees):
            return True
        self._longest_checked = len(longest)
        alone = self._whole_pass([longest], by_inputs)
        return scores_agree([results[window][0] for window in alone], [logprob for logprob, _ in alone.values()])

    def _passes(self, trees: list[Tree]) -> Iterator[list[Tree]]:
        """Trees of like size share a pass where the device has room."""
        trees = sorted(trees, key=len)
        while trees:
            count = min(len(trees), max(1, self.tokens_per_pass // len(trees[-1])))
            yield [trees.pop() for _ in range(count)]

    def _tree_pass(self, trees: list[Tree], by_inputs: Readers) -> dict[Window, Result]:
        size, device = len(trees[0]), self.lm.device
        inputs = {"input_ids": torch.tensor([tree.tokens + [0] * (size - len(tree)) for tree in trees], device=device)}
        if not all(tree.is_chain for tree in trees):
            visible = torch.from_numpy(np.stack([tree.visibility(size) for tree in trees])).to(device)
            inputs["attention_mask"] = torch.where(visible, 0.0, torch.finfo(torch.float32).min).unsqueeze(1)
            depths = [tree.depths + [0] * (size - len(tree)) for tree in trees]
            inputs["position_ids"] = torch.tensor(depths, device=device)
        windows: list[Window] = []
        nodes: list[int] = []
        for row, tree in enumerate(trees):
            for sequence, path in tree.paths.items():
                for window in by_inputs[sequence]:
                    windows.append(window)
                    nodes += [row * size + node for node in path[-len(window.targets) :]]
        needed, places = np.unique(nodes, return_inverse=True)
        logits = self._narrowed_logits(needed, inputs)
        return dict(zip(windows, sum_logprobs(logits, places, [window.targets for window in windows]), strict=True))

    def _whole_pass(self, batch: list[Tokens], by_inputs: Readers) -> dict[Window, Result]:
        input_ids, length = torch.tensor(batch, device=self.lm.device), len(batch[0])
        windows: list[Window] = []
        nodes: list[int] = []
        for end, inputs in enumerate(batch, start=1):
            for window in by_inputs[inputs]:
                windows.append(window)
                nodes += range(end * length - len(window.targets), end * length)
        needed, places = np.unique(nodes, return_inverse=True)
        if input_ids.numel() > self._places_at_once and self._can_narrow:
            logits = self._narrowed_logits(needed, {"input_ids": input_ids})
        else:
            whole = self.lm(input_ids=input_ids, use_cache=False).logits.flatten(0, 1)
            logits = (whole[rows] for rows in torch.as_tensor(needed).split(self._places_at_once))
        return dict(zip(windows, sum_logprobs(logits, places, [window.targets for window in windows]), strict=True))

    @cached_property
    def _places_at_once(self) -> int:
        """How many places may reach the output layer together."""
        return max(1, LOGITS_AT_ONCE[self.lm.device.type] // len(self.lm.get_input_embeddings().weight))

    def _narrowed_logits(self, nodes: np.ndarray, inputs: dict[str, Tensor]) -> Iterator[Tensor]:
        """The logits at these places, which are counted row by row."""
        flat, length = torch.as_tensor(nodes, device=self.lm.device), inputs["input_ids"].shape[1]
        return logits_in_chunks(self.lm, (flat // length, flat % length), self._places_at_once, **inputs)

    @cached_property
    def _can_narrow(self) -> bool:
        """Whether logits that are computed a chunk at a time are the model's own."""
        tokens = trial_tokens(self.lm)
        rows, columns = torch.ones_like(tokens).nonzero(as_tuple=True)
        try:
            found = torch.cat(list(logits_in_chunks(self.lm, (rows, columns), len(rows) // 2, input_ids=tokens)))
        except Exception:  # An architecture that does not suit the hook can fail in any way.
            return False
        return agree(found, trial_logits(self.lm).flatten(0, 1))
