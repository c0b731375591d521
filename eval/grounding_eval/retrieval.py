"""Recall@K and median rank in both directions, with any number of captions an image."""

from typing import Any, NamedTuple

import numpy as np

from grounding_datasets.common.errors import GroundingError

RANKS = (1, 5, 10)
TIE_RULE = "Candidates within 1e-6 of the best right one are tied, and count as a random order would on average."
_TIE = 1e-6  # Matrix products can round equal similarities differently.
_SIMILARITIES_AT_ONCE = 2**23
_Z = 1.959964


class Standing(NamedTuple):
    """For each query, the candidates ahead of its best right answer, and those level with it."""

    ahead: np.ndarray
    tied: np.ndarray  # with that answer itself
    wrong_tied: np.ndarray

    def hits(self, rank: int) -> np.ndarray:
        missed = np.ones(len(self.ahead))  # the chance that the places so far hold no right answer
        for place in range(rank):
            drawn = place - self.ahead  # tied candidates that have been placed already
            missed *= np.where(drawn < 0, 1, (self.wrong_tied - drawn).clip(0) / (self.tied - drawn).clip(1))
        return 1 - missed

    def recall(self) -> dict[str, float]:
        return {f"r{rank}": float(self.hits(rank).mean()) for rank in RANKS}

    def median_rank(self) -> float:
        return float(np.median(self.ahead + (self.tied + 1) / (self.tied - self.wrong_tied + 1)))


def retrieval_recall(images: np.ndarray, texts: np.ndarray, image_of_text: np.ndarray) -> dict[str, dict[str, float]]:
    """By cosine similarity. Constant embeddings score chance."""
    return {way: standing.recall() for way, standing in _standings(images, texts, image_of_text).items()}


def retrieval_report(images: np.ndarray, texts: np.ndarray, image_of_text: np.ndarray) -> dict[str, Any]:
    """The 95% intervals are over the queries, for this gallery. The captions of an image count as one cluster."""
    standings = _standings(images, texts, image_of_text)
    clusters = {"text_to_image": image_of_text, "image_to_text": np.arange(len(images))}
    return {
        **{way: standing.recall() | {"median_rank": standing.median_rank()} for way, standing in standings.items()},
        "intervals": {
            way: {f"r{rank}": share_interval(standing.hits(rank), clusters[way]) for rank in RANKS}
            for way, standing in standings.items()
        },
        "images": len(images),
        "captions": len(texts),
        "ties": TIE_RULE,
    }


def share_interval(hits: np.ndarray, clusters: np.ndarray) -> list[float]:
    """Wilson's interval, at the number of independent trials that would vary as much as these clusters do."""
    share, sizes = float(hits.mean()), np.bincount(clusters)
    variance = np.square(np.bincount(clusters, hits) - share * sizes).sum() / len(hits) ** 2
    trials = min(share * (1 - share) / variance, len(hits)) if variance > 1e-18 else len(sizes)
    pull = _Z**2 / trials
    center, half = share + pull / 2, np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return np.clip([(center - half) / (1 + pull), (center + half) / (1 + pull)], 0, 1).tolist()


def unit_length(embeddings: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(embeddings, axis=1, keepdims=True)
    if not np.isfinite(lengths).all() or not lengths.all():
        raise GroundingError(
            "Some embeddings are NaN, infinite or zero, so they cannot be ranked. The model is faulty."
        )
    return embeddings / lengths


def _standings(images: np.ndarray, texts: np.ndarray, image_of_text: np.ndarray) -> dict[str, Standing]:
    images, texts, numbers = unit_length(images), unit_length(texts), np.arange(len(images))
    return {
        "text_to_image": _standing(texts, image_of_text, images, numbers),
        "image_to_text": _standing(images, numbers, texts, image_of_text),
    }


def _standing(queries: np.ndarray, query_ids: np.ndarray, gallery: np.ndarray, gallery_ids: np.ndarray) -> Standing:
    counts, step = [], max(1, _SIMILARITIES_AT_ONCE // len(gallery))
    for first in range(0, len(queries), step):
        similarity = queries[first : first + step] @ gallery.T
        right = query_ids[first : first + step, None] == gallery_ids
        best = similarity.max(1, keepdims=True, where=right, initial=-np.inf)
        ahead = similarity > best + _TIE
        tied = (similarity >= best - _TIE) & ~ahead
        counts.append([ahead.sum(1), tied.sum(1), (tied & ~right).sum(1)])
    return Standing(*np.concatenate(counts, axis=1))
