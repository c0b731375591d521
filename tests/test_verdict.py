import itertools
import json
import shutil

import numpy as np
import pytest
from scipy import stats

import grounding
from grounding import GroundingError
from grounding.analysis.verdicts import Evidence
from grounding.config.sections.evaluation import Verdict
from grounding_eval.scores import read_scores
from grounding_eval.statistics import Clustering, Noise, holm, paired_estimate, score_interval
from helpers import find, read_rows, write_rows
from interval_coverage import DENSE, simulate


def scores(folder, extra=None, **tasks):
    rows = [
        {"task": task, "item": n, "cluster": n, "prompt": 0, "correct": float(value)} | (extra or {})
        for task, values in tasks.items()
        for n, value in enumerate(values)
    ]
    return write_rows(folder / "scores.jsonl", rows).parent


def flipped(count, total=1000):
    return np.arange(total) < total // 2 + count


def described(folder, **summary):
    (folder / "scores.json").write_text(json.dumps({"format": 1, **summary}))
    return folder


def verdict_of(tmp_path, flips, controls, untouched=(), **doubts):
    """The verdict on the arm g, where each arm has three seeds that answer alike."""
    arms = {name: [read_scores(scores(tmp_path / name, t=flipped(count)))] * 3 for name, count in flips.items()}
    result = Evidence(arms, Verdict(primary="t"), untouched, **doubts).analyze({"g": controls}, untouched)
    return result["verdicts"][0]["verdict"], result["verdicts"][0]["withheld"]


def test_equal_clusters_give_the_crossed_analysis_of_variance():
    rng, seeds, clusters = np.random.default_rng(0), 5, 30
    d = rng.normal(size=(seeds, clusters)) + rng.normal(size=(seeds, 1)) + rng.normal(size=clusters)
    by_seed, by_cluster = d.mean(1).var(ddof=1) / seeds, d.mean(0).var(ddof=1) / clusters
    residual = ((d - d.mean(0) - d.mean(1)[:, None] + d.mean()) ** 2).sum() / (seeds - 1) / (clusters - 1) / d.size
    variance = max(by_seed + by_cluster - residual, by_seed, by_cluster)
    df = variance / (by_seed / (seeds - 1) + by_cluster / (clusters - 1))
    estimate = paired_estimate(np.repeat(d, 3, axis=1), Clustering(np.repeat(np.arange(clusters), 3)))
    assert (estimate.delta, estimate.half_width) == pytest.approx((d.mean(), stats.t.ppf(0.975, df) * variance**0.5))


def test_one_seed_of_symmetric_differences_is_scipys_t_test():
    d = 0.1 + np.repeat([-0.5, 0, 0.5], [50, 100, 50])
    expected, estimate = stats.ttest_1samp(d, 0), paired_estimate(d[None], Clustering(np.arange(200)))
    assert (estimate.p, estimate.delta + estimate.half_width) == pytest.approx(
        (expected.pvalue, expected.confidence_interval().high)
    )


@pytest.mark.parametrize("count", [0, 1, 2, 5, 12, 40])
def test_a_few_differing_items_give_nearly_the_exact_binomial_limit(count):
    estimate = paired_estimate((np.arange(1000) < count)[None] * 1.0, Clustering(np.arange(1000)))
    assert estimate.interval.high == pytest.approx(stats.binomtest(count, 1000).proportion_ci().high, rel=0.08)


@pytest.mark.parametrize("flips", [0, 1, 2, 10])
def test_a_few_flipped_answers_do_not_narrow_the_interval(flips):
    d = np.zeros((1, 900))
    d[0, : 15 * flips : 15] = 1
    estimate = paired_estimate(d, Clustering(np.arange(900) // 15))
    assert estimate.interval.high == pytest.approx(stats.binomtest(0, 60).proportion_ci().high)


def test_a_gain_in_each_of_few_clusters_is_found():
    d = np.random.default_rng(0).normal(0.05, 0.02, (1, 14))
    expected = stats.ttest_1samp(d[0], 0).confidence_interval()
    assert paired_estimate(d, Clustering(np.arange(14))).interval.low == pytest.approx(expected.low, abs=0.003)


def test_four_points_over_250_objects_are_found():
    rng, clustering, found = np.random.default_rng(0), Clustering(np.arange(1500) // 6), 0
    for _ in range(200):
        gain = 0.04 + np.repeat(rng.normal(0, 0.08, 250), 6) + rng.normal(0, 0.005, (5, 1))
        coins = rng.random((5, 1500))
        estimate = paired_estimate((coins < 0.1 + gain / 2) * 1.0 - (coins > 0.9 + gain / 2), clustering)
        found += estimate.interval.low > 0
    assert found >= 190


@pytest.mark.parametrize("right", [0, 3, 150, 299, 300])
def test_a_score_of_independent_items_has_clopper_and_pearsons_interval(right):
    rows = [{"cluster": str(n), "correct": n < right} for n in range(300)]
    assert score_interval(rows) == pytest.approx(tuple(stats.binomtest(right, 300).proportion_ci()), abs=0.001)
    assert score_interval(rows * 5) == pytest.approx(score_interval(rows), abs=0.001)
    assert score_interval(rows, "correct_norm") is None


def test_shares_and_booleans_are_read_in_every_measure(tmp_path, monkeypatch):
    monkeypatch.setattr("grounding_eval.scores._read_loosely", None)
    row = {"task": "t", "cluster": "c", "prompt": "0"}
    rows = [
        row | {"item": f'{n} "correct": true', "correct": v, "correct_x": not v} for n, v in enumerate([True, 0.25])
    ]
    read = read_scores(write_rows(tmp_path / "scores.jsonl", rows).parent)
    assert (read.values("t", "correct").tolist(), read.values("t", "correct_x").tolist()) == ([1, 0.25], [0, 0])
    assert read.tasks["t"]["item"].to_pylist() == [row["item"] for row in rows]


def test_pairs_that_share_an_object_are_not_independent():
    first, second = np.array(list(itertools.combinations(range(20), 2))).T
    effects = np.random.default_rng(0).normal(size=20)
    d = (effects[first] + effects[second])[None]
    shared, naive = (paired_estimate(d, c).half_width for c in (Clustering(first, second), Clustering(np.arange(190))))
    assert shared > 3 * naive
    assert shared == pytest.approx(stats.t.ppf(0.975, 19) * 2 * stats.sem(effects), rel=0.1)


@pytest.mark.parametrize("design", DENSE)
def test_the_interval_covers_the_truth(design):
    (null,) = simulate(design, "seeds and clusters", seeds=5, repeats=1000)
    assert 0.93 <= null.coverage < 0.995 and null.helps <= 0.05


@pytest.mark.parametrize("design", ["30 clusters", "250 clusters", "1000 clusters"])
def test_a_sparse_effect_is_covered_and_not_called_none(design):
    (found,) = simulate(design, "4% of clusters gain all", seeds=3, repeats=500)
    assert found.coverage >= 0.93 and found.no_effect <= 0.03


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])


def test_power_agrees_with_the_noncentral_t():
    noise = Noise(from_seeds=0.04**2 / 10, from_items=0, residual=0, seeds=10, clusters=100)

    def power(effect, seeds):
        return stats.nct.sf(stats.t.ppf(0.975, seeds - 1), seeds - 1, effect / 0.04 * seeds**0.5)

    assert power(noise.detectable, 10) == pytest.approx(0.8, abs=0.01)
    needed = noise.seeds_to_detect(0.02)
    assert power(0.02, needed) >= 0.8 > power(0.02, needed - 1)
    assert Noise(0.001, 0.05**2, 0, 5, 100).seeds_to_detect(0.02) is None


@pytest.mark.parametrize(
    ("flips", "total", "verdict"),
    [
        (12, 1000, "helps"),
        (-12, 1000, "hurts"),
        (1, 1000, "no effect"),
        (0, 1000, "no effect"),
        (1, 20, "inconclusive"),
        (0, 20, "inconclusive"),
    ],
)
def test_verdicts_are_paired(tmp_path, cli, flips, total, verdict):
    arm, control = scores(tmp_path / "a", t=flipped(flips, total)), scores(tmp_path / "b", t=flipped(0, total))
    _, result, _ = cli("compare", "--arm", arm, "--control", control, "--json")
    (contrast,) = result["contrasts"]
    assert (contrast["verdict"], contrast["delta"]) == (verdict, pytest.approx(flips / total))
    assert any("these two models alone" in note for note in result["notes"])


def test_too_little_evidence_is_inconclusive(tmp_path):
    three = grounding.compare(scores(tmp_path / "a", t=[1] * 3), scores(tmp_path / "b", t=[0] * 3))
    one_cluster = grounding.compare(*(scores(tmp_path / f"{n}", {"cluster": "x"}, t=flipped(n)) for n in (300, 0)))
    assert three["contrasts"][0]["verdict"] == one_cluster["contrasts"][0]["verdict"] == "inconclusive"


def test_only_the_primary_task_escapes_correction(tmp_path):
    tasks = {name: flipped(0) for name in "abcdefghijklmnop"}
    folders = scores(tmp_path / "arm", **tasks | {"a": flipped(8)}), scores(tmp_path / "control", **tasks)
    corrected, primary = (grounding.compare(*folders, primary=name)["contrasts"][0] for name in ("b", "a"))
    assert primary["verdict"] == "helps" != corrected["verdict"]
    assert corrected["p_adjusted"] == pytest.approx(15 * primary["p"])


def test_only_the_chosen_subset_escapes_correction(study):
    sides = [sorted((study / "runs" / arm).iterdir()) for arm in ("grounded", "text")]
    contrasts = grounding.compare(*sides, primary="world_color", subset="unstated")["contrasts"]
    others = [row for row in contrasts if (row["task"], row["subset"]) != ("world_color", "unstated")]
    headline = find(contrasts, task="world_color", subset="unstated")
    assert headline["p_adjusted"] == headline["p"] and "verdict" not in headline["logprob"]
    assert [row["p_adjusted"] for row in others] == holm([row["p"] for row in others])


def test_an_arm_must_beat_every_control(tmp_path):
    flips = {"g": 50, "weak": 0, "strong": 49}
    assert verdict_of(tmp_path, flips, ["weak"]) == ("helps", None)
    assert verdict_of(tmp_path, flips, ["weak", "strong"]) == ("inconclusive", None)


@pytest.mark.parametrize("controls", [["text"], ["text", "base"]])
def test_beating_a_damaged_control_is_no_gain(tmp_path, controls):
    damaged, sound = ({"g": 50, "text": 0, "base": base} for base in (50, 0))
    assert verdict_of(tmp_path, damaged, controls, ["base"]) == ("inconclusive", "not above untouched")
    assert verdict_of(tmp_path, sound, controls, ["base"]) == ("helps", None)


def test_a_collapsed_arm_shows_no_lack_of_effect(tmp_path):
    assert verdict_of(tmp_path, {"g": 0, "text": 0}, ["text"]) == ("no effect", None)
    assert verdict_of(tmp_path, {"g": 0, "text": 0}, ["text"], collapsed=["g"]) == ("inconclusive", "collapsed")
    assert verdict_of(tmp_path, {"g": 50, "text": 0}, ["text"], collapsed=["g"]) == ("helps", None)


@pytest.mark.parametrize(("seed", "verdict"), [(None, "helps"), (0, "inconclusive")])
def test_one_seed_of_a_training_gives_no_verdict(tmp_path, seed, verdict):
    arm = described(scores(tmp_path / "a", t=flipped(200)), model="some/model", seed=seed)
    result = grounding.compare(arm, scores(tmp_path / "b", t=flipped(0)))
    assert result["contrasts"][0]["verdict"] == result["verdicts"][0]["verdict"] == verdict
    assert result["names"]["arm"] == "some/model"


def test_the_metric_chooses_the_column_that_decides(tmp_path):
    arm = scores(tmp_path / "a", {"correct_paired": True}, t=flipped(0))
    control = scores(tmp_path / "b", {"correct_paired": 0.5}, t=flipped(0))
    plain, paired = (grounding.compare(arm, control, metric=metric) for metric in ("acc", "acc_paired"))
    assert [(row["delta"], row["verdict"]) for row in plain["contrasts"] + paired["contrasts"]] == [
        (0, "no effect"),
        (0.5, "helps"),
    ]
    for wanted in ({"metric": "acc_norm"}, {"subset": "unstated"}, {"metric": "nonsense"}):
        with pytest.raises(grounding.UsageError, match=next(iter(wanted.values()))):
            grounding.compare(arm, control, **wanted)


def test_compare_uses_the_tasks_of_both_sides(tmp_path):
    arm, control = scores(tmp_path / "a", t=flipped(50), u=[1]), scores(tmp_path / "b", v=[1], t=flipped(0))
    result = grounding.compare(arm, control)
    assert [row["task"] for row in result["contrasts"]] == ["t"] and result["left_out"] == ["u", "v"]


def test_different_models_are_not_pooled_as_seeds(study, tmp_path):
    runs = study / "runs"
    with pytest.raises(GroundingError, match="not seeds of one training"):
        grounding.compare([runs / "grounded/0", runs / "shuffled/1"], [runs / "text/0", runs / "text/1"])
    public = [described(scores(tmp_path / name, t=flipped(0)), model=name, weights=name, seed=None) for name in "abc"]
    with pytest.raises(GroundingError, match="different models"):
        grounding.compare(public[:2], public[2])


def test_compare_gives_unmatched_arms_no_verdict(study, tmp_path):
    runs = shutil.copytree(study / "runs", tmp_path / "runs", ignore=shutil.ignore_patterns("*.safetensors"))
    sides = [sorted((runs / arm).iterdir()) for arm in ("grounded", "text")]
    for run in sides[0]:
        write_rows(run / "scores.jsonl", [row | {"correct": True} for row in read_rows(run / "scores.jsonl")])
    for run in sides[1]:
        write_rows(run / "scores.jsonl", [row | {"correct": False} for row in read_rows(run / "scores.jsonl")])
    assert grounding.compare(*sides)["contrasts"][0]["verdict"] == "helps"
    record = runs / "text/1/model/training.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"tokens_digest": "other"}))
    assert {row["verdict"] for row in grounding.compare(*sides)["contrasts"]} == {"inconclusive"}


@pytest.mark.parametrize(
    ("other", "extra", "why"),
    [
        ({"t": flipped(0, 12)}, {}, "different items"),
        ({"u": flipped(0, 10)}, {}, "no task in common"),
        ({"t": flipped(0, 10)}, {"prompt": 1}, "different prompts"),
        ({"t": flipped(0, 10)}, {"question": "y"}, "other wording"),
        ({"t": flipped(0, 10)}, {"cluster": 1}, "clustered differently"),
        ({"t": flipped(0, 10)}, {"item": 1}, "twice"),
        ({"t": flipped(0, 10)}, {"correct": "yes"}, "line 1"),
        ({"t": flipped(0, 10)}, {"correct": 2}, "from 0 to 1"),
    ],
)
def test_scores_of_different_questions_are_refused(tmp_path, other, extra, why):
    with pytest.raises(GroundingError, match=why):
        grounding.compare(
            scores(tmp_path / "a", {"question": "x"}, t=flipped(0, 10)), scores(tmp_path / "b", extra, **other)
        )


def test_compare_pairs_runs_by_seed_and_counts_none_twice(study, cli):
    runs, where = study / "runs", {"task": "world_color", "subset": "unstated"}
    _, result, _ = cli(
        "compare",
        "--arm",
        runs / "grounded/1",
        runs / "grounded/0",
        "--control",
        runs / "text/0",
        "--control",
        runs / "text/1",
        "--json",
    )
    ours, reported = (
        find(result["contrasts"], **where),
        find(json.loads((study / "report.json").read_text())["contrasts"], **where, control="text"),
    )
    assert (ours["low"], ours["logprob"]["low"]) == pytest.approx((reported["low"], reported["logprob"]["low"]))
    with pytest.raises(GroundingError, match="twice"):
        grounding.compare([runs / "grounded/0"] * 2, [runs / "text/0", runs / "text/1"])
