"""The paired interval that counts both training noise (seeds) and item noise (clusters). docs/method.md derives it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri, stdtr, stdtrit

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 200
_Z = float(ndtri(1 - ALPHA / 2))
_WIDE = 0.12  # Among a handful of clusters that visibly differ, an interval this wide is not widened for unseen ones.
_SKEW_FACTOR = 2.2  # With it, k clusters that differ among many give nearly Poisson's exact upper limit for k.
# A trained readout also varies with the objects that it learned from, which its rows cannot show.
_TRAINED_VARIANCE = 1.3  # from benchmarks/readout_coverage.py


class Clustering:
    """Which rows are dependent: those that share a cluster. A row about two objects belongs to two."""

    def __init__(self, clusters: Any, partners: Any = None, trained: bool = False) -> None:
        self._inflation = _TRAINED_VARIANCE if trained else 1.0
        _, codes = np.unique(
            np.concatenate([clusters, clusters if partners is None else partners]), return_inverse=True
        )
        # A cell is the rows that belong to exactly the same clusters.
        low, high = np.sort(codes.reshape(2, -1), axis=0)
        self.count = int(codes.max()) + 1
        cells, self._cell_of_row, sizes = np.unique(low * self.count + high, return_inverse=True, return_counts=True)
        self._first, self._second = np.divmod(cells, self.count)
        self._two_sided = self._first != self._second
        self.weights = sizes / sizes.sum()
        self._shares = self._totals(self.weights)
        self.concentration = float((self._shares**2).sum())  # 1 / N for N equal clusters
        # Unequal clusters carry the information of fewer equal ones (Carter, Schnepel and Steigerwald's count).
        self.effective_count = self.concentration**2 / float((self._shares**4).sum())
        # The share of all clusters that a sample of this size misses altogether one time in forty.
        self.unseen = 1 - (ALPHA / 2) ** (self.concentration / float(self._shares.sum()) ** 2)
        self.measurable = len(cells) > 1

    def _totals(self, per_cell: np.ndarray) -> np.ndarray:
        second = np.bincount(self._second, per_cell * self._two_sided, self.count)
        return np.bincount(self._first, per_cell, self.count) + second

    def cell_means(self, per_row: np.ndarray) -> np.ndarray:
        return np.bincount(self._cell_of_row, per_row) / (self.weights * len(per_row))

    def variance_of_mean(self, cell_means: np.ndarray) -> float:
        """Cluster-robust. Residuals are scaled up for their own pull on the mean; with equal clusters, var / N."""
        terms = self.weights * (cell_means - self.weights @ cell_means)
        alone = terms**2 / (1 - self.weights)
        together = self._totals(terms) ** 2 / np.maximum(1 - self._shares, 1e-9)
        # A cell with two clusters was counted in both.
        return self._inflation * float(max(together.sum() - alone[self._two_sided].sum(), alone.sum()))

    def skew_of_mean(self, cell_means: np.ndarray) -> float:
        """The mean's third moment over its second, in size. If a few clusters carry it, one cluster's part."""
        terms = self._totals(self.weights * (cell_means - self.weights @ cell_means))
        squares = terms**2
        return abs(float(squares @ terms)) / float(squares.sum()) if squares.any() else 0.0


@dataclass(frozen=True)
class Noise:
    """The variance of a mean difference, by source. Both of the first two include the residual."""

    from_seeds: float
    from_items: float
    residual: float
    seeds: int
    clusters: float

    @property
    def variance(self) -> float:
        return max(self.from_seeds + self.from_items - self.residual, self.from_seeds, self.from_items)

    @property
    def df(self) -> float:
        """Satterthwaite's rule without its squares. With them, three seeds that agree by luck count for too much."""
        spread = self.from_seeds / max(self.seeds - 1, 1) + self.from_items / max(self.clusters - 1, 1)
        return max(self.variance / spread, 1.0) if spread else math.inf

    @property
    def half_width(self) -> float:
        return float(stdtrit(self.df, 1 - ALPHA / 2)) * math.sqrt(self.variance)

    @property
    def detectable(self) -> float:
        """The smallest true difference that the interval would tell from zero four times in five."""
        return self.half_width + float(stdtrit(self.df, POWER)) * math.sqrt(self.variance)

    def with_seeds(self, seeds: int) -> "Noise":
        scale = self.seeds / seeds
        from_items = max(self.from_items - self.residual, 0) + self.residual * scale
        return Noise(self.from_seeds * scale, from_items, self.residual * scale, seeds, self.clusters)

    def seeds_to_detect(self, effect: float) -> int | None:
        """None if seed noise is unmeasured, or if the items are too few for any number of seeds."""
        if self.seeds < 2 or self.with_seeds(MOST_SEEDS).detectable > effect:
            return None
        return next(seeds for seeds in range(2, MOST_SEEDS + 1) if self.with_seeds(seeds).detectable <= effect)


class Interval(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Estimate:
    delta: float
    half_width: float | None  # None when there is only one cluster
    p: float
    noise: Noise | None  # None when no noise was seen or could be
    unseen: float = 0.0  # the difference that clusters outside the sample could hold

    @property
    def interval(self) -> Interval | None:
        """The 95% interval. An end that is past zero reaches `unseen` at least, so that a finding keeps its sign."""
        if self.half_width is None:
            return None
        low, high = self.delta - self.half_width, self.delta + self.half_width
        return Interval(low if low > 0 else min(low, -self.unseen), high if high < 0 else max(high, self.unseen))


def paired_estimate(differences: np.ndarray, clustering: Clustering, bounded: bool = True) -> Estimate:
    """The mean of `differences` [seeds, rows], with its 95% interval and p-value.

    `bounded` says that they are differences of scores between 0 and 1.
    """
    seeds, delta = len(differences), float(differences.mean())
    if not clustering.measurable:
        return Estimate(delta, None, 1.0, None)
    cells = np.stack([clustering.cell_means(row) for row in differences])
    from_seeds = residual = 0.0
    if seeds > 1:
        from_seeds = float(differences.mean(1).var(ddof=1)) / seeds
        residual = sum(map(clustering.variance_of_mean, cells - cells.mean(0))) / (seeds * (seeds - 1))
    means, unseen = cells.mean(0), clustering.unseen if bounded else 0.0
    noise = Noise(from_seeds, clustering.variance_of_mean(means), residual, seeds, clustering.effective_count)
    if noise.variance <= 1e-20:
        # Every cluster gave the same difference. That is not certainty: an unseen cluster might give another.
        sign_test = min(1.0, 2 * 0.5**clustering.effective_count) if delta else 1.0
        return Estimate(delta, unseen * (1 + abs(delta)) if bounded else None, sign_test, None)
    # The t interval is too narrow for a difference that sits in few clusters.
    error = math.sqrt(noise.variance)
    half_width = max(noise.half_width, _Z * error + _SKEW_FACTOR * clustering.skew_of_mean(means))
    unseen = max(min(unseen, _WIDE), unseen - 2 * half_width)
    return Estimate(delta, half_width, float(2 * stdtr(noise.df, -abs(delta) / error)), noise, unseen)


def share_interval(values: np.ndarray, clustering: Clustering) -> Interval:
    """The 95% interval of a mean score. `values` is [seeds, rows], each from 0 to 1.

    It is Clopper and Pearson's, for the number of independent items that would be as noisy as these (Korn and
    Graubard's method), so it stays between 0 and 1 and is no point at either end.
    """
    mean, noise = float(values.mean()), paired_estimate(values, clustering).noise
    if not clustering.measurable:
        return Interval(0.0, 1.0)
    count = clustering.effective_count
    if noise:
        count = mean * (1 - mean) * (_Z / noise.half_width) ** 2
        count = min(count, values.shape[1])
    right, wrong = count * mean, count * (1 - mean)
    low = float(betaincinv(right, wrong + 1, ALPHA / 2)) if right > 0 else 0.0
    high = float(betaincinv(right + 1, wrong, 1 - ALPHA / 2)) if wrong > 0 else 1.0
    return Interval(min(low, 1 - clustering.unseen), max(high, clustering.unseen))


def score_interval(
    rows: Sequence[Mapping[str, Any]], column: str = "correct", trained: bool = False
) -> Interval | None:
    """The 95% interval `(low, high)` of one model's score on a task. None unless every row has the column."""
    if not rows or any(row.get(column) is None for row in rows):
        return None
    clustering = Clustering(
        [row["cluster"] for row in rows], [row.get("partner") or row["cluster"] for row in rows], trained
    )
    return share_interval(np.array([[row[column] for row in rows]], float), clustering)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values, in the order given."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()


def judge(estimate: Estimate, adjusted_p: float, margin: float) -> str:
    """The word for one contrast, from its numbers alone."""
    if estimate.interval is None:
        return "inconclusive"
    low, high = estimate.interval
    if (low > 0 or high < 0) and adjusted_p < ALPHA:
        return "helps" if estimate.delta > 0 else "hurts"
    return "no effect" if -margin < low and high < margin else "inconclusive"
