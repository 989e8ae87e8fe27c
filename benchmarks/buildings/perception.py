"""Oracle perception: Gaussians on the visible annotated boxes, with optional noise in the boxes and labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from gsvln.shared.geometry import normalize_vectors
from gsvln.shared.records import Gaussians

GRID_SIZE = 3  # Gaussians along one side of a box's face
THICKNESS_M = 0.002
# In the sample house the default preset segments 73% of the visible objects, and segments and classifies 57%.
# The failure modes of the rest were not counted, so half of them are split here and half are dropped.
SEGMENTATION_RATE = 0.73
LABEL_ACCURACY = 0.57 / SEGMENTATION_RATE


@dataclass(frozen=True)
class Detection:
    """A labelled box, in world axes with the origin at the viewpoint."""

    label: str
    low_m: Float[np.ndarray, "3"]
    high_m: Float[np.ndarray, "3"]


NoiseModel = Callable[[list[Detection], Sequence[str], np.random.Generator], list[Detection]]
"""Corrupts the detections of one viewpoint, given the labels of all objects in the scan."""


def shuffle_labels(
    detections: list[Detection], scan_labels: Sequence[str], rng: np.random.Generator
) -> list[Detection]:
    """Permute the labels of `detections` among their boxes. As a `NoiseModel`, it ignores `scan_labels`."""
    labels = [detections[index].label for index in rng.permutation(len(detections))]
    return [replace(detection, label=label) for detection, label in zip(detections, labels, strict=True)]


def add_perception_noise(
    detections: list[Detection], scan_labels: Sequence[str], rng: np.random.Generator
) -> list[Detection]:
    """Split, drop and mislabel `detections` at the default preset's rates, with wrong labels from `scan_labels`."""
    segmented = []
    for detection, uniform_sample in zip(detections, rng.random(len(detections)), strict=True):
        if uniform_sample < SEGMENTATION_RATE:
            segmented.append(detection)
        elif uniform_sample < (1 + SEGMENTATION_RATE) / 2:
            segmented += _split_box(detection)
    classified = []
    for detection in segmented:
        label = detection.label
        if rng.random() >= LABEL_ACCURACY:
            while label == detection.label:
                label = scan_labels[int(rng.integers(len(scan_labels)))]
        classified.append(replace(detection, label=label))
    return classified


def build_box_gaussians(
    detections: list[Detection],
) -> tuple[Gaussians, Float[np.ndarray, "instance 3"], Float[np.ndarray, " instance"]]:
    """Tile the three camera-facing faces of every box in `detections` with flat grey Gaussians.

    Returns:
        The Gaussians, with one instance per detection, and the instances' directions and solid angles.
    """
    low_m = np.array([detection.low_m for detection in detections]).reshape(-1, 1, 1, 3)
    high_m = np.array([detection.high_m for detection in detections]).reshape(-1, 1, 1, 3)
    cell_centres = (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE
    face_grid = np.stack(np.meshgrid(cell_centres, cell_centres), -1).reshape(-1, 2)  # (cell, 2)
    box_fractions = np.stack([np.insert(face_grid, axis, 0, axis=1) for axis in range(3)])  # (face, cell, 3)
    is_normal_axis = np.eye(3, dtype=bool)[:, None]  # (face, 1, 3)
    near_planes_m = np.where(np.abs(low_m) < np.abs(high_m), low_m, high_m)
    sizes_m = high_m - low_m
    means_m = np.where(is_normal_axis, near_planes_m, low_m + box_fractions * sizes_m)  # (instance, face, cell, 3)

    # The normal axis has size 1, so that the product over the axes is the cell's area.
    cell_sizes_m = np.broadcast_to(np.where(is_normal_axis, 1, sizes_m / GRID_SIZE), means_m.shape)
    tangent_scales_m = np.maximum(cell_sizes_m / np.sqrt(2 * np.pi), 2.6 * THICKNESS_M)
    scales_m = np.where(is_normal_axis, THICKNESS_M, tangent_scales_m)

    ranges_m = np.linalg.norm(means_m, axis=-1).clip(0.3)  # (instance, face, cell)
    plane_distances_m = np.abs(means_m * is_normal_axis).sum(-1)
    cell_solid_angles = cell_sizes_m.prod(-1) * plane_distances_m / ranges_m**3
    solid_angles = cell_solid_angles.sum((1, 2)).clip(1e-4, 2 * np.pi)
    directions = normalize_vectors((low_m + high_m)[:, 0, 0])

    instance_ids = np.arange(len(detections)).repeat(3 * GRID_SIZE**2)
    rotations = np.tile([1.0, 0, 0, 0], (len(instance_ids), 1))
    opacities = np.ones(len(instance_ids))
    colours = np.full((len(instance_ids), 3), 0.5)
    gaussians = Gaussians(means_m.reshape(-1, 3), scales_m.reshape(-1, 3), rotations, opacities, colours, instance_ids)
    return gaussians.round_to_storage(), directions, solid_angles


def _split_box(detection: Detection) -> list[Detection]:
    """Halve the box along its longest axis."""
    is_longest_axis = np.arange(3) == (detection.high_m - detection.low_m).argmax()
    centre_m = (detection.low_m + detection.high_m) / 2
    return [
        replace(detection, high_m=np.where(is_longest_axis, centre_m, detection.high_m)),
        replace(detection, low_m=np.where(is_longest_axis, centre_m, detection.low_m)),
    ]
