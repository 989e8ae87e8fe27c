"""Writes shards of a ray-cast room of boxes, whose instance features are their labels' text embeddings."""

import numpy as np

from gsvln.shared import weights
from gsvln.shared.geometry import normalize_vectors
from gsvln.shared.pooling import compute_pooling_weights
from gsvln.shared.records import Gaussians, GroupLabels, Semantics, Tokens
from gsvln.shared.store import TierData, write_shard

SETTINGS = {"clip": {"model": weights.CHECKSUMS[weights.CLIP_B32]}, "fit": {"face_size": 64}}
ROOM_BOUNDS_M = np.array([[-2, -4, 0], [5, 4, 2.6]])
RAY_COUNT = 40_000
STRUCTURAL_LABELS = ("wall", "floor", "ceiling")


def build_tokens(gaussians, features, solid_angles=None):
    directions = normalize_vectors(np.ones((len(features), 3)))
    solid_angles = np.full(len(features), 0.1) if solid_angles is None else solid_angles
    semantics = Semantics(np.ones((36, features.shape[1])), features, directions, solid_angles)
    return Tokens.pool(compute_pooling_weights(gaussians, semantics))


def embed_labels(clip, labels):
    return clip.embed_texts([f"a photo of a {label}." for label in labels]).numpy()


def cast_rays(boxes, position_m):
    """Return the offsets from `position_m` of evenly spread hits, and their indices in `boxes`: -1 is the room."""
    indices = np.arange(RAY_COUNT) + 0.5
    z = 1 - 2 * indices / RAY_COUNT
    azimuths = np.pi * (1 + 5**0.5) * indices
    rays = np.column_stack([np.sqrt(1 - z * z) * np.cos(azimuths), np.sqrt(1 - z * z) * np.sin(azimuths), z])
    ranges_m = [((ROOM_BOUNDS_M - position_m)[:, None] / rays).max(0).min(1)]
    for box in boxes:
        crossings_m = (np.array(box) - position_m)[:, None] / rays  # (2, ray, 3)
        entry_m = crossings_m.min(0).max(1)
        ranges_m.append(np.where((entry_m > 0) & (entry_m < crossings_m.max(0).min(1)), entry_m, np.inf))
    return rays * np.min(ranges_m, 0)[:, None], np.argmin(ranges_m, 0) - 1


def build_viewpoint(clip, parts, instances, position_m):
    """Return the groups, Gaussians and tokens of a viewpoint.

    Args:
        parts: The label and the box corners of every part, by name. A part without corners has no depth.
        instances: The names of the parts of every instance. Any other part belongs to the structural surfaces.
    """
    names = [name for name, part in parts.items() if part[1]]
    offsets_m, hit_indices = cast_rays([parts[name][1:] for name in names], position_m)
    heights_m = offsets_m[:, 2] + position_m[2]
    instance_ids = len(instances) + (heights_m < 1e-3) + 2 * (heights_m > ROOM_BOUNDS_M[1, 2] - 1e-3)
    for instance_id, part_names in enumerate(instances):
        instance_ids[np.isin(hit_indices, [names.index(name) for name in part_names if name in names])] = instance_id
    gaussians = Gaussians(
        means_m=offsets_m,
        scales_m=0.01 * np.linalg.norm(offsets_m, axis=1, keepdims=True).repeat(3, 1),
        rotations=np.tile([1.0, 0, 0, 0], (RAY_COUNT, 1)),
        opacities=np.ones(RAY_COUNT),
        colours=np.full((RAY_COUNT, 3), 0.5),
        instance_ids=instance_ids,
    )
    labels = [*(parts[part_names[0]][0] for part_names in instances), *STRUCTURAL_LABELS]
    solid_angles = np.bincount(instance_ids).clip(min=10) * 4 * np.pi / RAY_COUNT
    groups = GroupLabels(np.zeros((6, 2, 2), int), is_room=np.arange(len(labels)) >= len(instances))
    return groups, gaussians, build_tokens(gaussians, embed_labels(clip, labels), solid_angles)


def write_room_shard(clip, directory, parts, segmentations, positions_m, position_errors_m=0):
    """Write the scan "flat", with a viewpoint named by a letter for every entry of `segmentations`."""
    records = [
        build_viewpoint(clip, parts, instances, position_m)
        for instances, position_m in zip(segmentations, positions_m, strict=True)
    ]
    tiers = [TierData(SETTINGS, tier_records) for tier_records in zip(*records, strict=True)]
    viewpoints = [chr(ord("a") + node) for node in range(len(records))]
    write_shard(directory / "flat.h5", "flat", viewpoints, positions_m + position_errors_m, *tiers)
    return directory
