"""Bootstrap confidence intervals over both scans and seeds."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

RESAMPLE_COUNT = 10_000

Scores = Float[np.ndarray, "seed episode"]


def compute_interval(scans: Sequence[str], scores: Scores, control_scores: Scores | None = None) -> list[float]:
    """Return the 95% percentile interval of the mean of `scores`, minus that of `control_scores` if given.

    The difference is paired over scans: both groups share every resample of the scans, but not of the seeds.

    Args:
        scans: The scan of every episode.
        scores: One metric, for every seed and episode.
        control_scores: The same metric and episodes for the control group.
    """
    rng = np.random.default_rng(0)
    scan_ids, scan_indices = np.unique(scans, return_inverse=True)
    scan_counts = _sample_counts(rng, len(scan_ids))  # [resample scan]
    episode_counts = scan_counts @ np.bincount(scan_indices)  # [resample]

    def resample_mean(values: Scores) -> Float[np.ndarray, " resample"]:
        scan_totals = np.column_stack([np.bincount(scan_indices, row) for row in values])  # [scan seed]
        seed_totals = scan_counts @ scan_totals  # [resample seed]
        return (seed_totals * _sample_counts(rng, len(values))).mean(1) / episode_counts

    statistics = resample_mean(scores)
    if control_scores is not None:
        statistics = statistics - resample_mean(control_scores)
    return np.percentile(statistics, [2.5, 97.5]).tolist()


def _sample_counts(rng: np.random.Generator, item_count: int) -> Float[np.ndarray, "resample item"]:
    """Sample how often every item occurs in a resample with replacement."""
    return rng.multinomial(item_count, np.full(item_count, 1 / item_count), RESAMPLE_COUNT).astype(float)
