"""Checks that object features match REVERIE's boxes. An agent can predict only an object that has features."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError, format_truncated_list
from gsvln.shared.records import Objects
from gsvln.shared.store import IMPORTED, Shard
from gsvln.shared.store.directory import open_shards

log = logging.getLogger(__name__)

# Feature files may omit small objects, and REVERIE's two versions differ, so a complete match cannot be required.
# Shifting every id of a real scan by one leaves at most 40% of them matched.
MIN_MATCHED_FRACTION = 0.5

ObjectIds = Mapping[str, Iterable[int]]
"""The ids of the objects that have features, by viewpoint."""


def validate_object_features(maps_directory: Path, data: DataDirectory, scans: Sequence[str]) -> None:
    """Raise a `UserError` if the objects in the shards of `scans` do not match REVERIE's boxes.

    Args:
        maps_directory: Directory of the shards.
        data: Data directory that contains the boxes.
        scans: Scans to train or evaluate on.
    """
    ids_by_scan = {}
    hint = "Repeat the command that built them as `gsvln maps --rebuild …`, with these boxes."
    for shard in open_shards(maps_directory, scans, [Objects.tier]):
        ids_by_scan[shard.scan] = _read_object_ids(shard)
        if IMPORTED in shard.read_settings(Objects.tier):
            hint = "Import the object features of these boxes with `gsvln import --overwrite …`."
    if mismatches := check_object_ids(maps_directory, ids_by_scan, BoxAnnotations(data)):
        raise UserError(f"{format_mismatches(maps_directory, mismatches)} {hint}")


def check_object_ids(source: Path, ids_by_scan: Mapping[str, ObjectIds], boxes: BoxAnnotations) -> dict[str, str]:
    """Return the reason for every scan whose objects are unusable. If there is none, warn about missing objects.

    Args:
        source: File or directory that the ids were read from.
        ids_by_scan: The object ids of every viewpoint, by scan.
        boxes: REVERIE's boxes. If they are not present, only scans without any object are reported.
    """
    mismatches = {}
    missing_counts = {}
    for scan, ids_by_viewpoint in ids_by_scan.items():
        actual = {(viewpoint, int(object_id)) for viewpoint, ids in ids_by_viewpoint.items() for object_id in ids}
        if not boxes.is_present and not actual:
            mismatches[scan] = "no object has features"
        if not boxes.covers_any(scan, ids_by_viewpoint):
            continue
        expected = {
            (viewpoint, box.object_id) for viewpoint in ids_by_viewpoint for box in boxes.read_boxes(scan, viewpoint)
        }
        if reason := _describe_mismatch(actual, expected):
            mismatches[scan] = reason
        elif missing := expected - actual:
            missing_counts[scan] = len(missing)
    if missing_counts and not mismatches:
        log.warning(
            "%s has no features for %d boxed object(s), counted once per viewpoint, in %s. An agent cannot predict "
            "those objects there, which can lower RGS.",
            source,
            sum(missing_counts.values()),
            format_truncated_list(list(missing_counts)),
        )
    return mismatches


def format_mismatches(source: Path, mismatches: Mapping[str, str]) -> str:
    """Return one sentence that names `source` and the scans and reasons of `mismatches`."""
    reasons = [f"{scan} ({reason})" for scan, reason in mismatches.items()]
    return f"{source} does not match REVERIE's boxes in {len(reasons)} scan(s): {format_truncated_list(reasons)}."


def _describe_mismatch(actual: set[tuple[str, int]], expected: set[tuple[str, int]]) -> str | None:
    """Compare the (viewpoint, object id) pairs that have features with those that have boxes."""
    if not expected:
        return None
    if not actual:
        return "no object has features"
    matched = actual & expected
    if len(matched) < MIN_MATCHED_FRACTION * min(len(actual), len(expected)):
        return f"{len(matched)} of {len(actual)} object ids match a box at their viewpoint"
    for offset in (-1, 1):  # Nearby objects have consecutive ids, so shifted ids can match by chance.
        if sum((viewpoint, object_id - offset) in expected for viewpoint, object_id in actual) > len(matched):
            return f"the object ids are offset by {offset:+d}"
    matched_count = len({viewpoint for viewpoint, _ in matched})
    expected_count = len({viewpoint for viewpoint, _ in expected})
    if matched_count < MIN_MATCHED_FRACTION * expected_count:
        return f"{matched_count} of the {expected_count} viewpoints with boxes have object features"
    return None


def _read_object_ids(shard: Shard) -> ObjectIds:
    offsets = shard.read_array(Objects.tier, "offsets")
    return dict(zip(shard.viewpoints, np.split(shard.read_array(Objects.tier, "ids"), offsets[1:-1]), strict=True))
