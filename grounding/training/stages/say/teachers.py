"""Teachers. Each sees the training pairs as its arm does, and nothing else: no task's labels, prompts or objects."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, islice

import torch
from torch import Tensor

from grounding.config.sections.training import TeacherKind
from grounding.data.vocabulary import Vocabulary, prominence, sentence
from grounding.model.batch import Collator
from grounding.training.stages.base import Run
from grounding.training.stages.say.pixels import fit_color_names, subject_histograms
from grounding.training.stages.say.probe import fit_probe
from grounding_datasets.common.progress import bar, chunks
from grounding_datasets.sampling import Mixture, Pair
from grounding_encoders.tokenization import encode_plain

MOST_FITTED_IMAGES = 50_000  # of each source
TEXT_PENALTY, IMAGE_PENALTY = 100.0, 1000.0
_AT_ONCE = 128
_ALL_CAPTIONS = 10**6
Measure = Callable[[list[Pair]], Tensor]  # something about each image


class Teacher:
    """Labels the nouns for one property.

    Each kind of evidence is [nouns, values] log-probabilities, up to a constant for each noun.
    """

    def __init__(self, name: str, run: Run, vocabulary: Vocabulary) -> None:
        self.name, self.vocabulary, self.config, self.prepared = name, vocabulary, run.config, run.prepared
        self.model, self.tokenizer = run.model, run.tokenizer
        self.collator = Collator(run.model.text, run.tokenizer, run.config.data.max_caption_tokens)
        self.evidence: dict[TeacherKind, Callable[[], Tensor]] = {
            "text": self.text,
            "pixels": self.pixels,
            "probe": self.probe,
            "contrastive": self.contrastive,
            "head": self.head,
        }

    @torch.no_grad()
    def soft_labels(self) -> Tensor:
        settings = self.vocabulary.settings
        weights = settings.properties[self.name].teachers
        if self.config.arm.images == "none":
            weights = {"text": 1.0}
        evidence = torch.stack([weight * self.evidence[kind]() for kind, weight in weights.items()])
        return (evidence.sum(0) / settings.temperature).softmax(1)

    def text(self) -> Tensor:
        """A probe from a noun's embedding to the words that describe it, so that like nouns inform each other."""
        counts = torch.zeros(len(self._rows), self._size)
        for caption in self.prepared.train.pooled.all_captions():
            for noun, value in self.vocabulary.described(caption, self.name):
                if noun in self._rows:
                    counts[self._rows[noun], value] += 1
        table = self.model.text.get_input_embeddings().weight
        spellings = encode_plain(self.tokenizer, [f" {noun}" for noun in self._rows])
        vectors = torch.stack([table[tokens].mean(0) for tokens in spellings]).float().cpu()
        return fit_probe(vectors, counts, TEXT_PENALTY)(vectors)

    def pixels(self) -> Tensor:
        """The share of the subject's pixels that each word names."""

        def histograms(pairs: list[Pair]) -> Tensor:
            return subject_histograms(self.prepared.small_images.get([pair.image for pair in pairs]))

        names = fit_color_names(*self._examples(histograms))
        return self._mean_of_each_noun(lambda pairs: histograms(pairs) @ names).log()

    def probe(self) -> Tensor:
        """A probe from the vision tower's pooled token to the words that the image's captions use."""

        def pooled(pairs: list[Pair]) -> Tensor:
            return self._tokens(pairs)[:, 0].float().cpu().clone()

        probe = fit_probe(*self._examples(pooled), IMAGE_PENALTY)
        return self._beyond_the_usual(lambda pairs: probe(pooled(pairs)))

    def contrastive(self) -> Tensor:
        """How near each image is, in the joint space, to the captions that use each word."""
        using: list[list[str]] = [[] for _ in range(self._size)]
        for caption in (caption for pair, _ in self._described_pairs for caption in pair.captions):
            for _, value in self.vocabulary.described(caption, self.name):
                using[value].append(caption)
        texts = (
            captions[:_AT_ONCE] or spellings
            for captions, spellings in zip(using, self.vocabulary.values[self.name], strict=True)
        )
        words = self.model.logit_scale * torch.stack(
            [self.model.text_features(self.collator.captions(group)).mean(0) for group in texts]
        )
        return self._beyond_the_usual(lambda pairs: self.model.image_features(self._tokens(pairs)) @ words.T)

    def head(self) -> Tensor:
        """The word that the caption head would go on with, after "A" and after the first frame."""
        model, collator = self.model, self.collator
        text = self.collator.captions(
            ["A", sentence(self.vocabulary.settings.properties[self.name].frames[0], "thing")]
        )
        states = model.encode_text(text)[text.lengths.cumsum(0) - 2]  # before the end token
        tokens, values = map(collator.to_device, self.vocabulary.first_tokens(self.name, self.tokenizer))

        def measure(pairs: list[Pair]) -> Tensor:
            captioned = model.caption_states(
                states.repeat(len(pairs), 1), self._tokens(pairs), collator.image_index([2] * len(pairs))
            )
            logits = model.output_layer.logits(captioned, tokens).unflatten(0, (-1, 2)).mean(1)
            return torch.stack([logits[:, values == value].logsumexp(1) for value in range(self._size)], 1)

        return self._beyond_the_usual(measure)

    def _beyond_the_usual(self, measure: Measure) -> Tensor:
        """Less the average noun's, or the words that captions use most would win everywhere."""
        means = self._mean_of_each_noun(measure)
        return means - means.mean(0)

    def _mean_of_each_noun(self, measure: Measure) -> Tensor:
        """Over all its images, each weighted by how much it is about the noun."""
        sums, totals = torch.zeros(len(self._rows), self._size), torch.zeros(len(self._rows))
        for pairs in bar(f"Looking for {self.name}", chunks(chain(*self._sources()), _AT_ONCE)):
            weights = torch.zeros(len(self._rows), len(pairs))
            for column, pair in enumerate(pairs):
                for noun, weight in prominence(pair.captions, self.vocabulary.words).items():
                    if noun in self._rows:
                        weights[self._rows[noun], column] = weight
            sums, totals = sums + weights @ measure(pairs).float().cpu(), totals + weights.sum(1)
        return sums / totals[:, None]

    def _examples(self, measure: Measure) -> tuple[Tensor, Tensor]:
        """The images whose captions use the property's words, and the counts of those words."""
        pairs, counts = zip(*self._described_pairs, strict=True)
        return torch.cat([measure(part) for part in chunks(pairs, _AT_ONCE)]), torch.tensor(counts).float()

    @cached_property
    def _described_pairs(self) -> list[tuple[Pair, list[int]]]:
        def counts(pair: Pair) -> list[int]:
            values = [value for caption in pair.captions for _, value in self.vocabulary.described(caption, self.name)]
            return [values.count(value) for value in range(self._size)]

        found: list[tuple[Pair, list[int]]] = []
        for source in self._sources():
            found += islice(((pair, used) for pair in source if any(used := counts(pair))), MOST_FITTED_IMAGES)
        return found

    def _sources(self) -> Iterator[Iterator[Pair]]:
        """One epoch of each source, with the pairing that the arm was trained on."""
        train, shuffled = self.prepared.train, self.config.arm.images == "shuffled"
        for order in Mixture(train.sources, train.weights, self.config.seed, shuffled, _ALL_CAPTIONS).orders:
            yield order.pairs(0, order.size)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {noun: row for row, noun in enumerate(self.vocabulary.nouns)}

    @property
    def _size(self) -> int:
        return len(self.vocabulary.values[self.name])

    def _tokens(self, pairs: list[Pair]) -> Tensor:
        return self.model.encode_image(
            self.prepared.images.get([pair.image for pair in pairs]).to(self.model.text.device)
        )
