"""Compares every viewpoint with its neighbours, to find single wrong poses among correct ones."""

from dataclasses import dataclass
from itertools import islice, product

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from gsvln.preprocess.sources.poses.conventions import Convention, RawPoses
from gsvln.preprocess.sources.poses.reprojection import Agreement, DepthLoader, ViewpointPairs
from gsvln.preprocess.sources.poses.search import find_neighbour_pairs

NEIGHBOUR_RANKS = (1, 2, 3, 4)
SUSPECT_VIOLATION_RATIO = 0.15
GROSS_VIOLATION_RATIO = 0.5
GROSS_VIOLATION_FRACTION = 0.2
MIN_CORRECTION_GAIN = 0.15  # in Agreement.net_match_fraction
MAX_OUTLIER_COUNT = 32  # the search stops there
TRIAL_OFFSETS_M = np.linspace(-2, 2, 13)
TRIAL_ANGLES_DEG = range(15, 360, 15)


@dataclass(frozen=True)
class NeighbourComparison:
    """For each viewpoint, the number of neighbours whose depth is consistent or conflicting with its own."""

    consistent_counts: Int[np.ndarray, " viewpoint"]
    conflicting_counts: Int[np.ndarray, " viewpoint"]
    outliers: list[int]


def compare_neighbours(poses: RawPoses, loader: DepthLoader, convention: Convention) -> NeighbourComparison:
    """Reproject between all nearest neighbours, in linear time and with a bounded number of images in memory.

    A mirror violates free space as much as a moderate pose error does, but no other pose removes its violations.
    So a viewpoint is an outlier if a corrected pose fits clearly better, or if no mirror could violate as much.
    """
    world_from_camera = poses.convert(convention)
    positions_m = world_from_camera[:, :3, 3]
    anchors = KDTree(positions_m).indices  # in spatial order, so that the loader's cache is effective
    pairs = np.sort(find_neighbour_pairs(positions_m, anchors, NEIGHBOUR_RANKS))
    neighbours: list[list[int]] = [[] for _ in positions_m]
    counts = np.zeros((len(positions_m), 4), int)
    for first, second in dict.fromkeys(map(tuple, pairs.tolist())):
        if image_pair := _load_pairs(poses, loader, [first, second]):
            counts[[first, second]] += _grade_pair(
                image_pair.measure_agreement(world_from_camera[[first, second]], convention)
            )
            neighbours[first].append(second)
            neighbours[second].append(first)
    consistent_counts, conflicting_counts, suspect_counts, gross_counts = counts.T

    def is_outlier(index: int) -> bool:
        if gross_counts[index] > consistent_counts[index]:
            return True
        indices = [index, *neighbours[index][: 2 * len(NEIGHBOUR_RANKS)]]
        image_pairs = _load_pairs(poses, loader, indices)
        return image_pairs is not None and _has_better_pose(image_pairs, world_from_camera[indices], convention)

    suspects = np.flatnonzero(2 * suspect_counts > consistent_counts).tolist()
    outliers = list(islice(filter(is_outlier, suspects), MAX_OUTLIER_COUNT))
    return NeighbourComparison(consistent_counts, conflicting_counts, outliers)


def _load_pairs(poses: RawPoses, loader: DepthLoader, indices: list[int]) -> ViewpointPairs | None:
    """Pair the first of `indices` with each of the others, or return None if any has no depth."""
    images = [image for index in indices if (image := loader.load_image(poses.viewpoints[index]))]
    if len(images) < len(indices):
        return None
    return ViewpointPairs(images, np.array([(0, other) for other in range(1, len(images))]))


def _grade_pair(agreement: Agreement) -> list[bool]:
    """Return whether the only pair is consistent, conflicting, suspect and grossly conflicting."""
    return [
        agreement.is_consistent[0],
        agreement.is_conflicting[0],
        agreement.find_violating_pairs(SUSPECT_VIOLATION_RATIO, SUSPECT_VIOLATION_RATIO / 2)[0],
        agreement.find_violating_pairs(GROSS_VIOLATION_RATIO, GROSS_VIOLATION_FRACTION)[0],
    ]


def _has_better_pose(
    image_pairs: ViewpointPairs, world_from_camera: Float[np.ndarray, "image 4 4"], convention: Convention
) -> bool:
    """Return whether shifting or turning the first camera makes it agree clearly better with the others."""
    offsets_m = [(x, y, 0) for x, y in product(TRIAL_OFFSETS_M, repeat=2)] + [(0, 0, z) for z in TRIAL_OFFSETS_M[::2]]
    trials = [(np.eye(3), np.array(offset_m)) for offset_m in offsets_m]
    for axis, angle_deg in product("xyz", TRIAL_ANGLES_DEG):
        trials.append((Rotation.from_euler(axis, angle_deg, degrees=True).as_matrix(), np.zeros(3)))
    threshold = image_pairs.measure_agreement(world_from_camera, convention).net_match_fraction + MIN_CORRECTION_GAIN
    for rotation, offset_m in trials:
        corrected = world_from_camera.copy()
        corrected[0, :3, :3] = corrected[0, :3, :3] @ rotation
        corrected[0, :3, 3] += offset_m
        agreement = image_pairs.measure_agreement(corrected, convention)
        if agreement.net_match_fraction > threshold and agreement.is_acceptable:
            return True
    return False
