"""Reads, validates and writes MatterSim's connectivity files. docs/data.md describes the format."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json, write_atomically
from gsvln.shared.graphs import COLUMN_ORDER_HINT, Graph, is_rotation

MAX_EDGE_M = 50  # The longest edge in Matterport3D is 17 m.


def read_graph(path: Path, scan: str) -> Graph:
    """Read the graph of `scan` from the connectivity file `path`. Raise `UserError` if it is invalid."""
    entries = read_json(path)
    try:
        graph = _parse_graph(entries, scan, path)
        _validate_poses(graph)
        _validate_edges(graph)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        reason = f"a viewpoint has no {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not a connectivity graph: {reason}. docs/data.md describes the format.") from error
    return graph


def write_graph(path: Path, graph: Graph) -> None:
    """Write `graph` to `path` in the hand-editable format: one line per viewpoint, with its neighbours by id."""
    viewpoints = np.array(graph.viewpoints)
    entries = [
        {"image_id": viewpoint, "neighbours": viewpoints[is_neighbour].tolist(), "pose": pose.ravel().tolist()}
        for viewpoint, is_neighbour, pose in zip(graph.viewpoints, graph.adjacent, graph.world_from_camera, strict=True)
    ]
    lines = [json.dumps(entry, ensure_ascii=False) for entry in entries]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("[\n" + ",\n".join(lines) + "\n]\n", "utf-8")


def _parse_graph(entries: Any, scan: str, path: Path) -> Graph:
    """Build the graph of the included viewpoints from the file's JSON `entries`."""
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise ValueError("it is not a list of viewpoints")
    image_ids = [entry["image_id"] for entry in entries]
    is_positional = any("unobstructed" in entry for entry in entries)
    entries = [_to_positional_entry(entry, image_ids) for entry in entries]
    for entry in entries:
        _validate_entry(entry, len(entries))

    included_rows = [row for row, entry in enumerate(entries) if entry["included"]]
    included_entries = [entries[row] for row in included_rows]
    viewpoints = tuple(entry["image_id"] for entry in included_entries)
    if not viewpoints:
        raise ValueError("no viewpoint is included")
    [(viewpoint, occurrence_count)] = Counter(viewpoints).most_common(1)
    if occurrence_count > 1:
        raise ValueError(f"{viewpoint} appears {occurrence_count} times")

    poses = [np.array(entry["pose"], dtype=np.float64) for entry in included_entries]
    is_malformed = [pose.size != 16 or not np.isfinite(pose).all() for pose in poses]
    _raise_if_any(is_malformed, viewpoints, "has no pose of 16 numbers")
    world_from_camera = np.stack([pose.reshape(4, 4) for pose in poses])
    unobstructed = np.array([entry["unobstructed"] for entry in included_entries], dtype=bool)[:, included_rows]
    adjacent = unobstructed & ~np.eye(len(viewpoints), dtype=bool)  # A self-loop is not an edge.
    return Graph(scan, viewpoints, world_from_camera, adjacent, path, unobstructed if is_positional else None)


def _to_positional_entry(entry: dict[str, Any], image_ids: list[str]) -> dict[str, Any]:
    """Convert an entry that lists `neighbours` by id to MatterSim's format, with one boolean per viewpoint."""
    if "unobstructed" in entry or "neighbours" not in entry:
        return entry
    if not isinstance(entry["neighbours"], list):
        raise ValueError(f"the neighbours of {entry['image_id']} are not a list")
    if unknown_ids := [image_id for image_id in entry["neighbours"] if image_id not in image_ids]:
        raise ValueError(
            f"{entry['image_id']} has the neighbour {json.dumps(unknown_ids[0])}, which is not a viewpoint"
        )
    neighbours = set(entry["neighbours"])
    return {"included": True, "unobstructed": [image_id in neighbours for image_id in image_ids]} | entry


def _validate_entry(entry: dict[str, Any], entry_count: int) -> None:
    image_id = entry["image_id"]
    unobstructed = entry["unobstructed"]
    if not (isinstance(image_id, str) and image_id):
        raise ValueError(f"the image_id {image_id!r} is not a non-empty string")
    if not (isinstance(unobstructed, list) and len(unobstructed) == entry_count):
        raise ValueError(
            f"`unobstructed` of {image_id} does not have an entry for each of the {entry_count} viewpoints"
        )
    if non_booleans := {entry["included"], *unobstructed} - {True, False}:
        raise ValueError(
            f"`included` and `unobstructed` must be true or false, and {image_id} has {json.dumps(non_booleans.pop())}"
        )


def _validate_poses(graph: Graph) -> None:
    poses = graph.world_from_camera
    is_transposed = (np.abs(poses[:, 3] - [0, 0, 0, 1]) > 1e-6).any(1)
    _raise_if_any(
        is_transposed, graph.viewpoints, "has a pose that does not end in 0, 0, 0, 1, so it may be transposed"
    )
    rotations = poses[:, :3, :3]
    is_invalid = rotations.any((1, 2)) & ~is_rotation(rotations)  # A matrix of zeros marks a position-only pose.
    _raise_if_any(is_invalid, graph.viewpoints, "has a pose whose rotation is scaled, skewed or mirrored")


def _validate_edges(graph: Graph) -> None:
    sources, targets, lengths_m = graph.list_edges()
    source_ids = np.array(graph.viewpoints)[sources]
    is_one_way = ~graph.adjacent[targets, sources]
    if is_one_way.any():
        target_id = graph.viewpoints[targets[is_one_way][0]]
        hint = "" if graph.unobstructed is None else f". {COLUMN_ORDER_HINT}"
        _raise_if_any(is_one_way, source_ids, f"has an edge that its other end, {target_id}, lacks{hint}")
    _raise_if_any(lengths_m == 0, source_ids, "has the same position as a neighbour")
    is_too_long = lengths_m > MAX_EDGE_M
    _raise_if_any(
        is_too_long, source_ids, f"has an edge longer than {MAX_EDGE_M} m, so the positions are not in metres"
    )


def _raise_if_any(is_invalid: ArrayLike, viewpoints: Sequence[str] | np.ndarray, reason: str) -> None:
    """Raise `ValueError` with the first of `viewpoints` that `is_invalid`, followed by `reason`."""
    if np.any(is_invalid):
        raise ValueError(f"{viewpoints[int(np.argmax(is_invalid))]} {reason}")
