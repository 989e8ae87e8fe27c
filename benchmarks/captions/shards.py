"""Writes token-only shards whose proxy features are text embeddings of NavGPT's descriptions."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from benchmarks.captions.descriptions import (
    SECTOR_ANGLE,
    SECTOR_COUNT,
    ViewpointDescription,
    normalize_label,
    read_descriptions,
)
from benchmarks.captions.embeddings import TextEmbeddings
from gsvln.preprocess.objects import locate_objects
from gsvln.shared import geometry, records, weights
from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.data import DataDirectory
from gsvln.shared.files import read_json
from gsvln.shared.geometry import normalize_vectors
from gsvln.shared.store import TierData, write_shard
from gsvln.shared.store.directory import get_shard_path

PROXY_SETTING = "stand_in"  # the stored key that records which proxy features a shard has


def write_caption_maps(data: DataDirectory, maps_directory: Path) -> None:
    """Write a shard to `maps_directory` for every scan of `data` that lacks one."""
    scans = [scan for scan in data.scan_ids if not get_shard_path(maps_directory, scan).exists()]
    if not scans:
        return
    boxes = BoxAnnotations(data)
    descriptions = {scan: read_descriptions(data.data, scan) for scan in scans}
    box_labels = {
        (scan, viewpoint): read_box_labels(boxes, scan, viewpoint)
        for scan in scans
        for viewpoint in data.graph(scan).viewpoints
    }
    all_descriptions = [description for scan in scans for description in descriptions[scan].values()]
    captions = {caption for description in all_descriptions for sector in description.captions for caption in sector}
    labels = {nearby.label for description in all_descriptions for nearby in description.objects}
    labels |= {label for labels_by_id in box_labels.values() for label in labels_by_id.values()}
    embeddings = TextEmbeddings.from_texts(captions, labels)

    token_settings = {"clip": {"model": weights.CHECKSUMS[weights.CLIP_B32]}, PROXY_SETTING: "captions"}
    object_settings = token_settings | {PROXY_SETTING: "names (oracle input)"}
    for scan in scans:
        graph = data.graph(scan)
        objects = []
        for viewpoint in graph.viewpoints:
            object_ids, directions, sizes = locate_objects(boxes.read_boxes(scan, viewpoint))
            features = embeddings.lookup_labels(box_labels[scan, viewpoint][object_id] for object_id in object_ids)
            objects.append(records.Objects(object_ids, features, directions, sizes))
        tokens = [_build_tokens(descriptions[scan][viewpoint], embeddings) for viewpoint in graph.viewpoints]
        tiers = [TierData(token_settings, tokens), TierData(object_settings, objects)]
        write_shard(get_shard_path(maps_directory, scan), scan, graph.viewpoints, graph.positions_m, *tiers)


def read_box_labels(boxes: BoxAnnotations, scan: str, viewpoint: str) -> dict[int, str]:
    """Read the labels of REVERIE's `boxes` at `viewpoint` of `scan`, by object id.

    These are oracle input: gsvln itself never reads a box's label.
    """
    path = boxes.directory / "BBox" / f"{scan}_{viewpoint}.json"
    entries = read_json(path)[viewpoint] if path.exists() else {}
    return {int(object_id): normalize_label(entry["name"]) for object_id, entry in entries.items()}


def _build_tokens(description: ViewpointDescription, embeddings: TextEmbeddings) -> records.Tokens:
    """Build the tokens of one viewpoint. All geometry but the instances' range is unknown."""
    # A 2D view interpolates between the captions of the two nearest sectors.
    sector_features = [embeddings.lookup_captions(captions) for captions in description.captions]
    caption_features = np.stack(sector_features, 1)  # (elevation, sector, feature_dim)
    sector_offsets = _compute_heading_offsets(np.arange(SECTOR_COUNT) * SECTOR_ANGLE)[: geometry.HEADING_COUNT]
    sector_weights = (1 - sector_offsets / SECTOR_ANGLE).clip(0)  # (heading, sector)
    view_clip = normalize_vectors(sector_weights @ caption_features).reshape(geometry.VIEW_COUNT, -1)

    # The map's view level adds the objects in the view's direction, as in a real map.
    instance_features = embeddings.lookup_labels(nearby.label for nearby in description.objects)
    headings = np.array([nearby.heading for nearby in description.objects])
    distances_m = np.array([nearby.distance_m for nearby in description.objects])
    sector_counts = np.array([nearby.sector_count for nearby in description.objects])
    is_in_view = _compute_heading_offsets(headings) < SECTOR_ANGLE  # (view, instance)
    view_features = normalize_vectors(view_clip + normalize_vectors(is_in_view @ instance_features))

    directions = geometry.compute_view_rotation(headings, 0.0)[..., 2]
    instance_geometry = np.full((len(instance_features), len(records.INSTANCE_GEOMETRY)), np.nan)
    instance_geometry[:, records.INSTANCE_GEOMETRY.index("range_m")] = distances_m
    return records.Tokens(
        scene_features=normalize_vectors(view_features.mean(0)),
        scene_geometry=np.full(len(records.SCENE_GEOMETRY), np.nan),
        view_clip=view_clip,
        view_features=view_features,
        view_geometry=np.full((geometry.VIEW_COUNT, len(records.VIEW_GEOMETRY)), np.nan),
        instance_features=instance_features,
        instance_directions=directions,
        instance_solid_angles=sector_counts * SECTOR_ANGLE**2,
        instance_centres_m=directions * distances_m[:, None],
        instance_geometry=instance_geometry,
    )


def _compute_heading_offsets(headings: Float[np.ndarray, " heading"]) -> Float[np.ndarray, "36 heading"]:
    """Compute the absolute angles in [0, π] between the 36 views' headings and `headings`."""
    return np.abs((geometry.VIEW_HEADINGS[:, None] - headings + np.pi) % (2 * np.pi) - np.pi)
