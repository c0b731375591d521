import itertools
import json

import numpy as np
import pytest
from scipy import stats

import grounding
from grounding import GroundingError
from grounding.analysis.contrasts import analyze
from grounding.config.sections.evaluation import Verdict
from grounding_eval.scores import read_scores
from grounding_eval.statistics import Clustering, Noise, holm, paired_estimate
from helpers import find, write_rows
from interval_coverage import DESIGNS, simulate


def scores(folder, extra=None, **tasks):
    rows = [
        {"task": task, "item": n, "cluster": n, "prompt": 0, "correct": int(value)} | (extra or {})
        for task, values in tasks.items()
        for n, value in enumerate(values)
    ]
    return write_rows(folder / "scores.jsonl", rows).parent


def flipped(count, total=1000):
    return np.arange(total) < total // 2 + count


def test_equal_clusters_give_the_crossed_analysis_of_variance():
    rng, seeds, clusters = np.random.default_rng(0), 5, 30
    d = rng.normal(size=(seeds, clusters)) + rng.normal(size=(seeds, 1)) + rng.normal(size=clusters)
    by_seed, by_cluster = d.mean(1).var(ddof=1) / seeds, d.mean(0).var(ddof=1) / clusters
    residual = ((d - d.mean(0) - d.mean(1)[:, None] + d.mean()) ** 2).sum() / (seeds - 1) / (clusters - 1) / d.size
    variance = max(by_seed + by_cluster - residual, by_seed, by_cluster)
    df = variance / (by_seed / (seeds - 1) + by_cluster / (clusters - 1))
    estimate = paired_estimate(np.repeat(d, 3, axis=1), Clustering(np.repeat(np.arange(clusters), 3)))
    assert (estimate.delta, estimate.half_width) == pytest.approx((d.mean(), stats.t.ppf(0.975, df) * variance**0.5))


def test_one_seed_is_scipys_paired_t_test():
    first, second = np.random.default_rng(0).random((2, 200)) < [[0.6], [0.5]]
    expected = stats.ttest_rel(first * 1.0, second * 1.0)
    estimate = paired_estimate((first * 1.0 - second)[None], Clustering(np.arange(200)))
    assert (estimate.p, estimate.delta + estimate.half_width) == pytest.approx(
        (expected.pvalue, expected.confidence_interval().high)
    )


def test_pairs_that_share_an_object_are_not_independent():
    first, second = np.array(list(itertools.combinations(range(20), 2))).T
    effects = np.random.default_rng(0).normal(size=20)
    d = (effects[first] + effects[second])[None]
    shared, naive = (paired_estimate(d, c).half_width for c in (Clustering(first, second), Clustering(np.arange(190))))
    assert shared > 3 * naive
    assert shared == pytest.approx(stats.t.ppf(0.975, 19) * 2 * stats.sem(effects), rel=0.1)


@pytest.mark.parametrize("design", DESIGNS)
def test_the_interval_covers_the_truth(design):
    coverage, false_helps = simulate(design, "seeds and clusters", seeds=5, repeats=1000)
    assert 0.93 <= coverage < 0.995 and false_helps <= 0.05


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
    assert "unmeasured" in result["notes"][0]


def test_too_little_evidence_is_inconclusive(tmp_path):
    three = grounding.compare(scores(tmp_path / "a", t=[1] * 3), scores(tmp_path / "b", t=[0] * 3))
    one_cluster = grounding.compare(*(scores(tmp_path / f"{n}", {"cluster": "x"}, t=flipped(n)) for n in (300, 0)))
    assert three["contrasts"][0]["verdict"] == one_cluster["contrasts"][0]["verdict"] == "inconclusive"


def test_only_the_primary_task_escapes_correction(tmp_path):
    tasks = {name: flipped(0) for name in "abcde"}
    folders = scores(tmp_path / "arm", **tasks | {"a": flipped(5)}), scores(tmp_path / "control", **tasks)
    corrected, primary = (grounding.compare(*folders, primary=name)["contrasts"][0] for name in ("b", "a"))
    assert primary["verdict"] == "helps" != corrected["verdict"]
    assert corrected["p_adjusted"] == pytest.approx(4 * primary["p"])


def test_an_arm_must_beat_every_control(tmp_path):
    arms = {
        name: [read_scores(scores(tmp_path / name, t=flipped(n)))]
        for name, n in (("g", 50), ("weak", 0), ("strong", 49))
    }
    verdicts = [
        analyze(arms, {"g": controls}, Verdict())["verdicts"][0]["verdict"]
        for controls in (["weak"], ["weak", "strong"])
    ]
    assert verdicts == ["helps", "inconclusive"]


@pytest.mark.parametrize(
    ("other", "extra", "why"),
    [
        ({"t": flipped(0, 12)}, {}, "different items"),
        ({"u": flipped(0, 10)}, {}, "only one has the task"),
        ({"t": flipped(0, 10)}, {"prompt": 1}, "different prompts"),
        ({"t": flipped(0, 10)}, {"question": "y"}, "other wording"),
        ({"t": flipped(0, 10)}, {"cluster": 1}, "clustered differently"),
        ({"t": flipped(0, 10)}, {"item": 1}, "twice"),
        ({"t": flipped(0, 10)}, {"correct": "yes"}, "line 1"),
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
