from collections import Counter
from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from grounding_datasets.sampling import Mixture, permute, source_counts
from grounding_datasets.shards import open_shards
from helpers import pairs, picture, write_tar


def shards_of(folder, sizes, first=0):
    for number, span in enumerate(pairwise(accumulate(sizes, initial=first))):
        write_tar(folder / f"{number:02d}.tar", pairs(range(*span)))
    return open_shards([str(folder)])


def numbers(drawn):
    return [int(pair.captions[0].split()[1]) for pair in drawn]


@given(st.integers(1, 3000), st.integers(0, 2**60))
def test_permute_is_a_permutation_with_an_inverse(size, key):
    forward = permute(np.arange(size), size, key)
    assert sorted(forward) == list(range(size))
    assert (permute(forward, size, key, inverse=True) == np.arange(size)).all()


def test_permute_is_uniform_and_needs_no_table_at_twelve_million():
    drawn = permute(np.arange(7_000_000, 7_020_000), 12_000_000, key=1)
    assert len(set(drawn)) == 20_000 and chisquare(np.bincount(drawn // 12_000)).pvalue > 0.001
    assert abs(np.corrcoef(drawn[:-1], drawn[1:])[0, 1]) < 0.03


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5), st.integers(0, 10**9))
def test_sources_keep_their_shares_and_never_go_back(weights, total):
    counts, later = source_counts(total, weights), source_counts(total + 1, weights)
    assert sum(counts) == total and sorted(np.subtract(later, counts)) == [0] * (len(weights) - 1) + [1]
    assert np.allclose(counts, np.multiply(weights, total) / sum(weights), atol=len(weights), rtol=0)


@pytest.mark.parametrize("sizes", [[20], [3, 50], [4] * 17])
@pytest.mark.parametrize("readers", [1, 2, 4])
def test_each_sample_comes_once_an_epoch_however_many_read_it(tmp_path, sizes, readers):
    """Readers that share nothing but the seed each take a slice of every step."""
    shards, total = shards_of(tmp_path, sizes), sum(sizes)
    each, slices = 8 // readers, [Mixture([shards], [1], 0, False) for _ in range(readers)]
    starts = range(0, 8 * total, each)
    stream = [
        n for turn, start in enumerate(starts) for n in numbers(slices[turn % readers].pairs(start, start + each))
    ]
    assert stream == numbers(Mixture([shards], [1], 0, False).pairs(0, 8 * total))
    assert all(sorted(stream[start : start + total]) == list(range(total)) for start in range(0, len(stream), total))


def test_shards_sorted_by_class_are_mixed_anew_each_epoch_and_seed(tmp_path):
    shards = shards_of(tmp_path, [32] * 8)
    batches = [
        numbers(Mixture([shards], [1], seed, False).pairs(at, at + 32)) for seed, at in ((0, 0), (0, 256), (1, 0))
    ]
    assert all(len({number // 32 for number in batch}) >= 6 for batch in batches)
    assert len({frozenset(batch) for batch in batches}) == 3


def test_shuffling_changes_only_the_images_and_ties_each_to_one_other_sample(tmp_path):
    shards = shards_of(tmp_path, [25] * 4)
    matched, shuffled = (Mixture([shards], [1], 3, shuffle).pairs(0, 200) for shuffle in (False, True))
    assert numbers(matched) == numbers(shuffled)
    ties = {(own.image, other.image) for own, other in zip(matched, shuffled, strict=True)}
    assert len(ties) == len({other for _, other in ties}) == 100 and all(own != other for own, other in ties)
    assert sum(own[0] is other[0] for own, other in ties) < 45  # A shard may be one class.


def test_weighted_sources(tmp_path):
    sources = [shards_of(tmp_path / "a", [5]), shards_of(tmp_path / "b", [50], first=100)]
    assert Counter(n < 100 for n in numbers(Mixture(sources, [3, 1], 0, False).pairs(40, 80))) == {True: 30, False: 10}


def test_an_image_goes_through_all_its_captions(tmp_path):
    shards = open_shards([str(write_tar(tmp_path / "s.tar", [("a.jpg", picture()), ("a.txt", "x\ny\nz")]))])
    assert sorted(pair.captions[0] for pair in Mixture([shards], [1], 0, False).pairs(0, 3)) == ["x", "y", "z"]


def test_an_image_brings_several_captions_in_turn_and_none_twice(tmp_path):
    members = [("a.png", picture(0, format="PNG")), ("a.json", '{"captions": ["v", "w", "x", "y"]}')]
    mixture = Mixture([open_shards([str(write_tar(tmp_path / "s.tar", members + pairs([1])))])], [1], 0, False, 2)
    drawn = sorted(caption for pair in mixture.pairs(0, 4) for caption in pair.captions)
    assert drawn == ["caption 1", "caption 1", "v", "w", "x", "y"]


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_balanced_epoch_holds_each_kind_once_with_its_next_image(tmp_path, shuffled):
    kinds = ["common"] * 12 + ["middling"] * 3 + ["rare"]
    for part in (0, 1):
        members = [((f"{n}.png", picture(n, format="PNG")), (f"{n}.txt", kinds[n])) for n in range(part, 16, 2)]
        write_tar(tmp_path / f"{part}.tar", [member for pair in members for member in pair])
    mixture = Mixture([open_shards([str(tmp_path)])], [1], 0, shuffled, balanced=True)
    drawn = mixture.pairs(0, 36)
    assert all({pair.captions[0] for pair in drawn[first : first + 3]} == set(kinds) for first in range(0, 36, 3))
    assert sorted(Counter(pair.image for pair in drawn).values()) == [1] * 12 + [4] * 3 + [12]
    assert mixture.pairs(7, 20) == drawn[7:20]
    assert all(shard.captions(row) == pair.captions for pair in drawn for shard, row in [pair.image]) != shuffled
