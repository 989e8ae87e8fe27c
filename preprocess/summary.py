"""Summary statistics of a directory of shards, for `gsvln info` and the reports."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from gsvln.shared.files import compute_fingerprint
from gsvln.shared.records import Gaussians, Objects, Tokens
from gsvln.shared.store.directory import list_scans, open_shards


def summarize_maps(maps: Path, scans: Sequence[str] | None = None) -> dict[str, Any]:
    """Return the sizes and reconstruction quality of `scans` (by default, all) in the directory `maps`.

    The result is JSON-serializable. A statistic for which the shards have no data is None.
    """
    scans = scans or list_scans(maps)
    viewpoint_count = 0
    byte_count = 0
    row_counts: dict[str, list[int]] = {tier: [] for tier in (Gaussians.tier, Tokens.tier, Objects.tier)}
    notes = []
    settings = {}
    stale_scans = []
    for shard in open_shards(maps, scans, [Tokens.tier]):
        viewpoint_count += len(shard.viewpoints)
        byte_count += shard.path.stat().st_size
        notes += shard.read_notes(Tokens.tier)
        settings = shard.read_settings(Tokens.tier)  # `open_shards` checks that they are equal in all shards.
        if shard.is_stale:
            stale_scans.append(shard.scan)
        for tier in row_counts.keys() & shard.tiers:
            row_counts[tier] += np.diff(shard.read_array(tier, "offsets")).tolist()
    gaussian_counts = row_counts[Gaussians.tier]
    return {
        "scans": len(scans),
        "viewpoints": viewpoint_count,
        "bytes": byte_count,
        "gaussians_per_viewpoint": _average_values(gaussian_counts),
        "instances_per_viewpoint": _average_values(row_counts[Tokens.tier]),
        "objects_per_viewpoint": _average_values(row_counts[Objects.tier]),
        "viewpoints_without_depth": gaussian_counts.count(0) if gaussian_counts else None,
        "coverage": _average_values([note.get("coverage") for note in notes]),
        "psnr": _average_values([note.get("psnr") for note in notes]),
        "depth_error_m": _average_values([note.get("depth_error_m") for note in notes]),
        "skipped_depth_frames": sum(len(note.get("skipped", ())) for note in notes),
        "stale_scans": stale_scans,
        "fingerprint": compute_fingerprint(settings),
    }


def _average_values(values: Sequence[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if there are none."""
    valid_values = [value for value in values if value is not None]
    return fmean(valid_values) if valid_values else None
