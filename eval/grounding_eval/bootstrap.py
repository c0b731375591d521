"""Intervals for figures that are no share of right answers, such as a perplexity, a correlation or BLEU."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

FEWEST_CLUSTERS = 20  # With fewer, a bootstrap's interval is much too narrow.


def bootstrap_intervals(
    rows: Sequence[Any], clusters: Sequence[str], measures: Mapping[str, Callable[[Any], float]], draws: int = 1000
) -> dict[str, list[float]]:
    """Each measure's 95% percentile interval, as whole clusters of rows are drawn again. Always the same draws."""
    by_cluster = defaultdict(list)
    for row, cluster in zip(rows, clusters, strict=True):
        by_cluster[cluster].append(row)
    groups, rng = list(by_cluster.values()), np.random.default_rng(0)
    if len(groups) < FEWEST_CLUSTERS or not measures:
        return {}
    figures = []
    for _ in range(draws):
        drawn = [row for number in rng.integers(len(groups), size=len(groups)).tolist() for row in groups[number]]
        figures.append([measure(drawn) for measure in measures.values()])
    bounds = np.quantile(figures, [0.025, 0.975], axis=0).T
    return {name: pair.tolist() for name, pair in zip(measures, bounds, strict=True) if np.isfinite(pair).all()}
