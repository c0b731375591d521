import tracemalloc
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from grounding import GroundingError
from grounding_eval.retrieval import RANKS, retrieval_recall, retrieval_report, share_interval, unit_length

OWNERS = np.array([*np.repeat(np.arange(20), 5), 3])


def test_perfect_embeddings_with_unequal_captions():
    recall = retrieval_recall(np.eye(20), np.eye(20)[OWNERS], OWNERS)
    assert recall["text_to_image"]["r1"] == recall["image_to_text"]["r1"] == 1


def test_constant_embeddings_score_chance_and_nan_is_an_error():
    recall = retrieval_recall(np.ones((20, 4)), np.ones((101, 4)), OWNERS)
    assert recall["text_to_image"] == pytest.approx({"r1": 0.05, "r5": 0.25, "r10": 0.5})
    assert recall["image_to_text"]["r1"] == pytest.approx(0.05)
    for value in (np.nan, 0):
        with pytest.raises(GroundingError):
            retrieval_recall(np.full((20, 4), value), np.ones((101, 4)), OWNERS)


@given(st.integers(0, 1000))
def test_recall_equals_a_plain_sort(seed):
    rng = np.random.default_rng(seed)
    images = rng.normal(size=(20, 8))
    texts = images[OWNERS] + rng.normal(size=(101, 8)) * 2
    similarity = (texts / np.linalg.norm(texts, axis=1)[:, None]) @ (images / np.linalg.norm(images, axis=1)[:, None]).T
    recall = retrieval_recall(images, texts, OWNERS)
    for k in (1, 5, 10):
        to_image = [OWNERS[text] in np.argsort(-similarity[text])[:k] for text in range(101)]
        to_text = [image in OWNERS[np.argsort(-similarity[:, image])[:k]] for image in range(20)]
        assert recall["text_to_image"][f"r{k}"] == pytest.approx(np.mean(to_image))
        assert recall["image_to_text"][f"r{k}"] == pytest.approx(np.mean(to_text))


@given(st.integers(0, 1000))
def test_the_median_rank_equals_a_plain_sort_in_chunks_of_any_size(seed):
    rng = np.random.default_rng(seed)
    images, texts = (unit_length(rng.normal(size=(count, 8))) for count in (20, 101))
    with patch("grounding_eval.retrieval._SIMILARITIES_AT_ONCE", 1 + seed):
        report = retrieval_report(images, texts, OWNERS)
    to_image = [list(np.argsort(-images @ texts[text])).index(OWNERS[text]) + 1 for text in range(101)]
    to_text = [list(OWNERS[np.argsort(-texts @ images[image])]).index(image) + 1 for image in range(20)]
    assert [report[way]["median_rank"] for way in report["intervals"]] == [np.median(to_image), np.median(to_text)]


def test_tied_candidates_give_the_middle_rank():
    assert retrieval_report(np.ones((20, 4)), np.ones((101, 4)), OWNERS)["text_to_image"]["median_rank"] == 10.5


@pytest.mark.parametrize("right", [0, 1, 13, 40])
def test_the_interval_is_wilsons_and_copies_of_a_query_do_not_narrow_it(right):
    hits, expected = (np.arange(40) < right).astype(float), binomtest(right, 40).proportion_ci(method="wilson")
    assert share_interval(hits, np.arange(40)) == pytest.approx(expected, abs=1e-6)
    assert share_interval(hits.repeat(5), np.arange(40).repeat(5)) == pytest.approx(expected, abs=1e-6)


def test_memory_does_not_grow_with_the_square_of_the_gallery():
    embeddings = np.random.default_rng(0).normal(size=(12_000, 4)).astype(np.float32)
    tracemalloc.start()
    retrieval_report(embeddings, embeddings, np.arange(12_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12_000**2  # a quarter of the similarities' size


def test_recall_equals_clip_benchmarks_on_the_same_embeddings():
    """The embeddings pass through it as if they were pixels and tokens."""
    peer = pytest.importorskip("clip_benchmark.metrics.zeroshot_retrieval")
    rng = np.random.default_rng(0)
    images = rng.normal(size=(20, 8))
    texts = images[OWNERS] + rng.normal(size=(101, 8)) * 2
    same = SimpleNamespace(encode_image=lambda rows: rows, encode_text=lambda rows: rows)
    batch = torch.from_numpy(images), [list(torch.from_numpy(texts[number == OWNERS])) for number in range(20)]
    theirs, ours = (
        peer.evaluate(same, [batch], torch.stack, "cpu", False, RANKS),
        retrieval_recall(images, texts, OWNERS),
    )
    for way, name in (("text_to_image", "image"), ("image_to_text", "text")):
        assert list(ours[way].values()) == pytest.approx([theirs[f"{name}_retrieval_recall@{k}"] for k in RANKS])
