"""Log-probabilities of continuations under a Hugging Face causal language model, in fp32."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from grounding_datasets.errors import GroundingError
from grounding_datasets.progress import bar, chunks
from grounding_encoders.text import context_window, longest_maskable, read_and_predict
from grounding_encoders.tokenization import adds_start, encode_plain, start_token
from grounding_eval.prefix_tree import Tokens, Tree, grow_trees
from grounding_eval.questions import Request, Score

TREE_SIZE = 384  # Larger trees feed the matrix products better, and pay for it in attention.
TOKENS_PER_PASS = {"cpu": 512, "mps": 2048, "cuda": 8192}


class Window(NamedTuple):
    """What the model reads, and the tokens that its last positions should predict."""

    inputs: Tokens
    targets: Tokens


class LanguageModelScorer:
    """With `plain`, each sequence goes through the model alone and whole: the oracle for the fast path."""

    def __init__(self, lm: Any, tokenizer: Any, plain: bool = False, tokens_per_pass: int | None = None) -> None:
        self.lm, self.tokenizer = lm.eval(), tokenizer
        self.window = context_window(lm)
        self.tree_limit = 0 if plain else longest_maskable(lm)
        self.tokens_per_pass = tokens_per_pass or TOKENS_PER_PASS[lm.device.type]
        self.start = start_token(tokenizer)
        self.adds_start = adds_start(tokenizer)

    def settings(self) -> dict[str, Any]:
        return {
            "adds_start_token": self.adds_start,
            "window": self.window,
            "path": "prefix tree" if self.tree_limit else "plain",
            "dtype": str(self.lm.dtype).removeprefix("torch."),
        }

    def word_vectors(self, words: Sequence[str]) -> np.ndarray:
        """The mean input embedding of each word's tokens, as it is spelled inside a sentence."""
        embeddings = self.lm.get_input_embeddings().weight.detach()
        spellings = encode_plain(self.tokenizer, [f" {word}" for word in words])
        return torch.stack([embeddings[tokens].mean(0) for tokens in spellings]).cpu().numpy()

    @torch.inference_mode()
    def score(self, requests: Sequence[Request]) -> list[Score]:
        # Spaces at the end of a context belong to the next word, so "A: " + "x" equals "A:" + " x".
        joined = [(context.rstrip(), context[len(context.rstrip()) :] + rest) for context, rest in requests]
        distinct = list(dict.fromkeys(joined))
        pairs = [pair for chunk in chunks(distinct, 2000) for pair in self._encode(chunk)]
        windows = [self._windows(*pair) for pair in pairs]
        results = self._score_windows({window for parts in windows for window in parts})
        scores = {}
        for request, (context, continuation), parts in zip(distinct, pairs, windows, strict=True):
            logprob = sum(results[window][0] for window in parts)
            if not np.isfinite(logprob):
                raise GroundingError(f"The model gives {logprob} for {request[1][:40]!r}. Its weights are faulty.")
            truncated = bool(request[0]) and len(context) + len(continuation) > self.window + 1
            scores[request] = Score(logprob, all(results[window][1] for window in parts), truncated)
        return [scores[request] for request in joined]

    def _tokens(self, texts: list[str]) -> list[Tokens]:
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False)
        return [tuple(tokens) for tokens in encoded["input_ids"]]

    def _encode(self, requests: list[Request]) -> Iterator[tuple[Tokens, Tokens]]:
        texts = list(dict.fromkeys(context for context, _ in requests))
        contexts = dict(zip(texts, self._tokens(texts), strict=True))
        for (text, rest), whole in zip(requests, self._tokens([text + rest for text, rest in requests]), strict=True):
            context = contexts[text]
            # If a token spans the join, the continuation is spelled apart, so that all choices share one context.
            continuation = whole[len(context) :] if whole[: len(context)] == context else self._tokens([rest])[0]
            if not continuation:
                raise GroundingError(f"The choice {rest!r} after {text[-40:]!r} has no tokens. Give it some text.")
            if (self.adds_start or not context) and context[:1] != (self.start,):
                context = (self.start, *context)
            yield context, continuation

    def _windows(self, context: Tokens, continuation: Tokens) -> list[Window]:
        """A long context is cut on the left. A long continuation is scored a window at a time."""
        tokens, windows = context + continuation, []
        for first in range(len(context), len(tokens), self.window):
            end = min(first + self.window, len(tokens))
            windows.append(Window(tokens[max(0, end - 1 - self.window) : end - 1], tokens[first:end]))
        return windows

    def _score_windows(self, windows: set[Window]) -> dict[Window, tuple[float, bool]]:
        by_inputs: dict[Tokens, list[Window]] = defaultdict(list)
        for window in sorted(windows):
            by_inputs[window.inputs].append(window)
        fitting = [inputs for inputs in by_inputs if len(inputs) <= self.tree_limit]
        trees = list(grow_trees(fitting, TREE_SIZE, self.window))
        others = [inputs for inputs in by_inputs if len(inputs) > self.tree_limit]
        results: dict[Window, tuple[float, bool]] = {}
        with bar("Scoring", total=sum(map(len, trees)) + sum(map(len, others)), unit=" tokens") as progress:
            for batch in self._passes(trees):
                results |= self._tree_pass(batch, by_inputs)
                progress.update(sum(map(len, batch)))
            for inputs in others:
                results |= self._plain_pass(by_inputs[inputs])
                progress.update(len(inputs))
        return results

    def _passes(self, trees: list[Tree]) -> Iterator[list[Tree]]:
        """Trees of like size share a pass where the device has room."""
        trees = sorted(trees, key=len)
        while trees:
            count = min(len(trees), max(1, self.tokens_per_pass // len(trees[-1])))
            yield [trees.pop() for _ in range(count)]

    def _tree_pass(self, trees: list[Tree], by_inputs: dict[Tokens, list[Window]]) -> dict[Window, tuple[float, bool]]:
        size, device = len(trees[0]), self.lm.device
        inputs = {"input_ids": torch.tensor([tree.tokens + [0] * (size - len(tree)) for tree in trees], device=device)}
        if not all(tree.is_chain for tree in trees):
            visible = torch.from_numpy(np.stack([tree.visibility(size) for tree in trees])).to(device)
            inputs["attention_mask"] = torch.where(visible, 0.0, torch.finfo(torch.float32).min).unsqueeze(1)
            depths = [tree.depths + [0] * (size - len(tree)) for tree in trees]
            inputs["position_ids"] = torch.tensor(depths, device=device)
        windows, nodes = [], []
        for row, tree in enumerate(trees):
            for sequence, path in tree.paths.items():
                for window in by_inputs[sequence]:
                    windows.append(window)
                    nodes += [row * size + node for node in path[-len(window.targets) :]]
        needed, places = torch.tensor(nodes, device=device).unique(return_inverse=True)
        _, logits = read_and_predict(self.lm, (needed // size, needed % size), **inputs)
        return _sum_logprobs(logits, places, windows)

    def _plain_pass(self, windows: list[Window]) -> dict[Window, tuple[float, bool]]:
        input_ids = torch.tensor([windows[0].inputs], device=self.lm.device)
        longest = max(len(window.targets) for window in windows)
        logits = self.lm(input_ids=input_ids, use_cache=False).logits[0, -longest:]
        places = [place for window in windows for place in range(longest - len(window.targets), longest)]
        return _sum_logprobs(logits, torch.tensor(places, device=logits.device), windows)


def _sum_logprobs(logits: Tensor, places: Tensor, windows: list[Window]) -> dict[Window, tuple[float, bool]]:
    """`places` gives the row of `logits` for each target of each window. Overwrites `logits`, to save their size."""
    targets = torch.tensor([token for window in windows for token in window.targets], device=logits.device)
    is_first_choice = (logits[places, targets] == logits.amax(-1)[places]).cpu().numpy()
    logprobs = torch.log_softmax(logits, -1, out=logits)[places, targets].cpu().double().numpy()
    starts = np.cumsum([0, *(len(window.targets) for window in windows[:-1])])
    sums, greedy = np.add.reduceat(logprobs, starts), np.logical_and.reduceat(is_first_choice, starts)
    return dict(zip(windows, zip(sums.tolist(), greedy.tolist(), strict=True), strict=True))
