"""Detects maps that an earlier release computed incorrectly."""

import json
from collections.abc import Mapping

STITCHING_KEY = "stitching"
STITCHING_VERSION = "2"
"""Recorded among a viewpoint's input hashes. Version 1, until 0.4.0, recorded nothing and read `cy` from the top."""
STALE_REASON = "gsvln 0.4.0 and earlier stitched raw depth with a wrong principal point"


def describe_stitching(inputs: Mapping[str, object]) -> dict[str, str]:
    """Return the entry to add to a viewpoint's input hashes, which is empty unless they include raw depth."""
    uses_raw_depth = any(name.endswith(".conf") for name in inputs)
    return {STITCHING_KEY: STITCHING_VERSION} if uses_raw_depth else {}


def has_stale_stitching(inputs: Mapping[str, object]) -> bool:
    """Return whether a viewpoint with these recorded input hashes was stitched by an earlier algorithm."""
    return not describe_stitching(inputs).items() <= inputs.items()


def has_stale_notes(notes_json: bytes) -> bool:
    """Return whether any viewpoint in `notes_json`, a tier's serialized notes, has stale stitching."""
    raw_depth_count = notes_json.count(b'.conf":')
    current_version_count = notes_json.count(f'"{STITCHING_KEY}": "{STITCHING_VERSION}"'.encode())
    if raw_depth_count == current_version_count:
        return False  # Counting is faster than parsing, and this runs for every shard of a directory.
    return any(has_stale_stitching(note.get("inputs", {})) for note in json.loads(notes_json))
