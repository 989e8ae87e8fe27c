"""Checks that maps have features compatible with those that a run was trained on."""

import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gsvln.navigator.data.feature_store import RecordType
from gsvln.navigator.runs.fingerprints import describe_map_sources
from gsvln.shared.errors import UserError, format_truncated_list
from gsvln.shared.files import diff_settings
from gsvln.shared.records import Objects
from gsvln.shared.records.tokens import Views2d

_warn_once = functools.cache(logging.getLogger(__name__).warning)

MAX_REPORTED_DIFFERENCES = 6

# Every setting that is not listed here defines the feature space, and must match.
INPUT_SETTINGS = ("source", "depth_units_per_m")
QUALITY_SETTINGS = (
    "segment",
    "seed",
    "fit",
    "groups_algorithm",
    "gaussians_algorithm",
    "group.max_instances",
    "group.min_pixels",
    "clip.view_size",
    "clip.crop_size",
    "clip.max_crops",
)
GAUSSIAN_MAP_SETTINGS = ("group", "no_depth")  # irrelevant to a policy that reads only views and objects


def validate_map_settings(
    run_path: Path,
    training_tiers: Mapping[str, Any],
    maps: Path,
    scans: Sequence[str],
    record_types: Sequence[RecordType],
) -> None:
    """Raise UserError if the feature space differs from the training maps', and warn if only the quality does.

    Args:
        run_path: The run, for the message.
        training_tiers: The result of `describe_map_sources` for the training maps.
        maps: The directory of the shards to check, which may be of other buildings.
        scans: The scans to check.
        record_types: The records that the policy reads.
    """
    incompatibilities = []
    differences = []
    for tier, description in describe_map_sources(maps, scans, record_types).items():
        expected = training_tiers.get(tier, {}).get("settings", {})
        actual = description["settings"]
        incompatibilities += diff_settings(
            select_semantic_settings(expected, record_types),
            select_semantic_settings(actual, record_types),
            f"maps.{tier}.",
        )
        differences += diff_settings(drop_settings(expected, INPUT_SETTINGS), drop_settings(actual, INPUT_SETTINGS))
    reject_differences(run_path, incompatibilities, "Name the training maps, as in `gsvln eval --maps DIR`.")
    if differences:
        _warn_once(
            f"Settings in {maps} differ from the training maps ({format_truncated_list(differences)}). "
            "Metrics may be lower."
        )


def reject_differences(run_path: Path, differences: Sequence[str], hint: str) -> None:
    """Raise UserError with `hint` if there are any `differences` from the run in `run_path`."""
    if differences:
        raise UserError(f"the run in {run_path} differs: {'; '.join(differences[:MAX_REPORTED_DIFFERENCES])}. {hint}")


def select_semantic_settings(settings: Mapping[str, Any], record_types: Sequence[RecordType]) -> dict[str, Any]:
    """Return those of a tier's `settings` that define the feature space of `record_types`."""
    unused_names = GAUSSIAN_MAP_SETTINGS if set(record_types) <= {Views2d, Objects} else ()
    return drop_settings(settings, (*INPUT_SETTINGS, *QUALITY_SETTINGS, *unused_names))


def drop_settings(settings: Mapping[str, Any], names: Sequence[str], prefix: str = "") -> dict[str, Any]:
    """Return nested `settings` without `names`, which are sections or dotted keys such as `fit.steps`."""
    return {
        key: drop_settings(value, names, f"{prefix}{key}.") if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if prefix + key not in names
    }
