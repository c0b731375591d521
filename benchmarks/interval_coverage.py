"""Does the 95% interval cover the truth, and how often is a verdict false? A seeded simulation with binary scores.

In a dense design, each score is a coin whose probability is 0.5, plus a difficulty that both arms share, plus the
arm's own effects of seed, cluster and their interaction. In a sparse design the arms give the same answers, but for a
few clusters where only the arm is right, and for some answers that flip at random.
"""

import argparse
import itertools
from typing import NamedTuple

import numpy as np

from grounding_eval.statistics import Clustering, Estimate, judge, paired_estimate

MARGIN = 0.02
SEEDS = (3, 5, 10)
# Standard deviations of an arm's accuracy: by seed, by cluster, and by both at once.
DENSE_REGIMES = {
    "coin flips only": (0, 0, 0),
    "seeds dominate": (0.06, 0, 0),
    "clusters dominate": (0, 0.15, 0),
    "interaction dominates": (0, 0, 0.2),
    "seeds and clusters": (0.03, 0.1, 0.05),
    "strong seeds and clusters": (0.1, 0.2, 0),
    "weak seeds": (0.015, 0.03, 0),
}
# The share of clusters that gain, the share of such a cluster's answers that do, and the share that flip at random.
SPARSE_REGIMES = {
    "4% of clusters gain all": (0.04, 1, 0),
    "2% of clusters gain all": (0.02, 1, 0),
    "10% of clusters gain 30%": (0.1, 0.3, 0),
    "4% of clusters gain all, and 2% of answers flip": (0.04, 1, 0.02),
    "1% of answers flip": (0, 0, 0.01),
}
DENSE = ("60 unequal clusters", "12 unequal clusters", "pairs of 25 objects", "1000 stable items")
SPARSE = ("30 clusters", "60 clusters", "250 clusters", "1000 clusters", "100 unequal clusters", "pairs of 60 objects")


class Rates(NamedTuple):
    coverage: float
    helps: float
    no_effect: float
    truth: float


def draw_design(design: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Each row's two clusters, which are the same unless it compares two objects."""
    count = next(int(word) for word in design.split() if word.isdigit())
    if design.startswith("pairs"):
        pairs = np.transpose(np.triu_indices(count, 1))
        probs = rng.lognormal(0, 0.5, count)[pairs].prod(1)
        return tuple(np.repeat(pairs[rng.choice(len(pairs), 6 * count, replace=False, p=probs / probs.sum())], 4, 0).T)
    sizes = np.ceil(rng.lognormal(0, 0.8, count) * 400 / count) if "unequal" in design else max(900 // count, 1)
    clusters = np.repeat(np.arange(count), np.asarray(sizes, int))
    return clusters, clusters


def dense_differences(first, second, regime, seeds, rng, stable):
    """[seeds, rows]. Every effect is symmetric around zero, so the true difference is exactly zero."""
    (by_seed, by_cluster, by_both), count = DENSE_REGIMES[regime], max(first.max(), second.max()) + 1
    effects = rng.normal(0, by_cluster, (2, 1, count)) + rng.normal(0, by_both, (2, seeds, count))
    probs = 0.5 + rng.normal(0, 0.15, len(first)) + rng.normal(0, by_seed, (2, seeds, 1))
    # A fine-tuned model gives most items the same answer under every seed, which leaves little residual noise.
    coins = rng.random((2, 1 if stable else seeds, len(first)))
    scores = coins < probs + (effects[..., first] + effects[..., second]) / 2
    return scores[0] - scores[1].astype(float)


def sparse_differences(first, second, regime, seeds, rng):
    """[seeds, rows]. The same answers gain under every seed."""
    clusters, answers, flips = SPARSE_REGIMES[regime]
    gains = answers * (rng.random(max(first.max(), second.max()) + 1) < clusters)
    gained = rng.random(len(first)) < (gains[first] + gains[second]) / 2
    noise = rng.random((seeds, len(first)))
    return np.where(gained, 1.0, (noise < flips / 2) * 1.0 - (noise > 1 - flips / 2))


def simulate(design: str, regime: str, seeds: int, repeats: int, gain: float = 0) -> list[Rates]:
    """The rates at the regime's own true difference and, for a dense design, with that moved by `gain`."""
    rng = np.random.default_rng([*f"{design} {regime}".encode(), seeds])
    sparse, estimates = regime in SPARSE_REGIMES, []
    truth = SPARSE_REGIMES[regime][0] * SPARSE_REGIMES[regime][1] if sparse else 0
    for _ in range(repeats):
        first, second = draw_design(design, rng)
        if sparse:
            differences = sparse_differences(first, second, regime, seeds, rng)
        else:
            differences = dense_differences(first, second, regime, seeds, rng, "stable" in design)
        clustering = Clustering(first, second)
        estimates.append([paired_estimate(differences + shift, clustering) for shift in sorted({0, gain})])
    return [
        rates(found, truth + shift)
        for shift, found in zip(sorted({0, gain}), zip(*estimates, strict=True), strict=True)
    ]


def rates(estimates: list[Estimate], truth: float) -> Rates:
    verdicts = np.array([judge(estimate, estimate.p, MARGIN) for estimate in estimates])
    covered = np.mean([low <= truth <= high for low, high in (estimate.interval for estimate in estimates)])
    return Rates(covered, np.mean(verdicts == "helps"), np.mean(verdicts == "no effect"), truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2000)
    repeats = parser.parse_args().repeats
    print("| design | effect | coverage | false `helps` | false `no effect` |\n| --- | --- | --: | --: | --: |")
    for effect, designs, regimes, gain in (
        ("dense", DENSE, DENSE_REGIMES, MARGIN),
        ("sparse", SPARSE, SPARSE_REGIMES, 0),
    ):
        for design in designs:
            cells = [
                cell for each in itertools.product(regimes, SEEDS) for cell in simulate(design, *each, repeats, gain)
            ]
            coverage = [cell.coverage for cell in cells]
            helps = max(cell.helps for cell in cells if cell.truth == 0)
            no_effect = max(cell.no_effect for cell in cells if cell.truth >= MARGIN)
            covered = f"{min(coverage):.1%} to {max(coverage):.1%}"
            print(f"| {design} | {effect} | {covered} | {helps:.1%} | {no_effect:.1%} |", flush=True)


if __name__ == "__main__":
    main()
