"""Grouping by object: merging the regions that masks, depth or cube edges split."""

import numpy as np
from jaxtyping import Bool, Float, Int

from gsvln.preprocess.config import GroupConfig
from gsvln.preprocess.semantics.grouping.groups import (
    list_adjacent_pixels,
    merge_across_seams,
    select_largest_regions,
)
from gsvln.preprocess.semantics.grouping.mask_hierarchy import MAX_PLANAR_OBJECT_SIZE_M, ObjectMasks
from gsvln.preprocess.semantics.grouping.mask_refinement import refine_masks
from gsvln.preprocess.semantics.grouping.region_stats import RegionStats, compute_pixel_stats, sum_by_label
from gsvln.preprocess.semantics.grouping.surfaces import Surfaces
from gsvln.shared.records import GroupLabels

# A larger range difference between adjacent pixels is a depth discontinuity. The threshold grows with range.
DISCONTINUITY_M = 0.07
DISCONTINUITY_PER_RANGE = 0.025

# The maximum colour distance at which two adjacent regions are merged.
STRUCTURAL_COLOUR_DISTANCE = 0.015  # coplanar, and at least one is a structural surface
PLANAR_COLOUR_DISTANCE = 0.08  # coplanar objects, such as the panes of a window
SOLID_COLOUR_DISTANCE = 0.1  # neither is planar

MIN_COPLANAR_COSINE = 0.8
MIN_CONTACT_FRACTION = 0.25  # of the smaller region's perimeter, for two masked regions that are not planar
MAX_FRINGE_WIDTH_PX = 2.5  # A thinner unmasked or structural region is the fringe of its neighbour.
MAX_MERGED_SIZE_M = 3.2
MAX_MERGE_ROUNDS = 8

# The columns that `group_by_object` appends to those of `compute_pixel_stats`.
UNMASKED_COUNT = -2
STRUCTURAL_COUNT = -1


def group_by_object(object_masks: ObjectMasks, config: GroupConfig) -> GroupLabels:
    """Partition a panorama into objects and structural surfaces, on the CPU.

    Args:
        object_masks: The output of `rasterize_object_masks`.
        config: The limits on the number and the area of groups.

    Returns:
        The group of every pixel, and which groups are structural surfaces.
    """
    shape = object_masks.labels.shape
    pixel_stats = compute_pixel_stats(object_masks.surfaces).flatten(0, 2).numpy()  # (pixel, column)
    is_continuous = _find_continuous_pairs(object_masks.surfaces)
    labels, is_unmasked, is_structural = refine_masks(object_masks, pixel_stats, is_continuous)

    regions = merge_across_seams(labels.reshape(shape)).ravel()
    regions = np.cumsum(np.bincount(regions) > 0)[regions] - 1  # consecutive labels from 0
    pixel_stats = np.column_stack([pixel_stats, is_unmasked, is_structural])
    stats = sum_by_label(regions, pixel_stats, regions.max() + 1)
    first_pixels, second_pixels = list_adjacent_pixels(shape[-1])
    is_boundary = regions[first_pixels] != regions[second_pixels]
    boundary_regions = np.stack([regions[first_pixels[is_boundary]], regions[second_pixels[is_boundary]]])
    merged_labels = _merge_regions(stats, boundary_regions, is_continuous[is_boundary])

    groups = select_largest_regions(merged_labels[regions].reshape(shape) + 1, config)
    structural_counts = np.bincount(groups.ravel(), is_structural)
    return GroupLabels(groups, is_room=structural_counts > np.bincount(groups.ravel()) / 2)


def _find_continuous_pairs(surfaces: Surfaces) -> Bool[np.ndarray, " pair"]:
    """Return which pairs of adjacent pixels have no depth discontinuity between them, or both lack depth."""
    ranges_m = surfaces.points_m.norm(dim=-1).numpy().ravel()
    first_pixels, second_pixels = list_adjacent_pixels(surfaces.plane_ids.shape[-1])
    first_ranges_m = ranges_m[first_pixels]
    second_ranges_m = ranges_m[second_pixels]
    thresholds_m = DISCONTINUITY_M + DISCONTINUITY_PER_RANGE * np.minimum(first_ranges_m, second_ranges_m)
    is_in_depth_hole = np.isnan(first_ranges_m) & np.isnan(second_ranges_m)
    return (np.abs(first_ranges_m - second_ranges_m) < thresholds_m) | is_in_depth_hole


def _merge_regions(
    initial_stats: RegionStats, boundary_regions: Int[np.ndarray, "2 pair"], is_continuous: Bool[np.ndarray, " pair"]
) -> Int[np.ndarray, " region"]:
    """Repeatedly merge every region into the compatible larger neighbour with which it has the longest contact.

    Args:
        initial_stats: The statistics of the regions, including `UNMASKED_COUNT` and `STRUCTURAL_COUNT`.
        boundary_regions: The two regions of every pair of adjacent pixels on a region boundary.
        is_continuous: Which of those pairs have no depth discontinuity, and so count as contact.

    Returns:
        The label of every initial region after merging, numbered consecutively from 0.
    """
    labels = np.arange(len(initial_stats))
    for _ in range(MAX_MERGE_ROUNDS):
        region_count = int(labels.max()) + 1
        stats = sum_by_label(labels, initial_stats.sums, region_count)
        pairs = labels[boundary_regions]  # (2, pair)
        is_boundary = pairs[0] != pairs[1]
        perimeters_px = np.bincount(pairs[:, is_boundary].ravel(), minlength=region_count)

        # Order every pair as (smaller, larger), and count the pixels of contact between every two regions.
        area_ranks = stats.pixel_counts.argsort(kind="stable").argsort()
        pairs = np.where(area_ranks[pairs[0]] < area_ranks[pairs[1]], pairs, pairs[::-1])
        pairs = pairs[:, is_boundary & is_continuous]
        edge_ids, contact_px = np.unique(pairs[0] * region_count + pairs[1], return_counts=True)
        smaller, larger = np.divmod(edge_ids, region_count)  # (edge,)
        contact_fractions = contact_px / perimeters_px[smaller]
        merge_edges = np.flatnonzero(_should_merge(stats[smaller], stats[larger], contact_px, contact_fractions))
        if not len(merge_edges):
            break

        # The last assignment to an index takes effect, so sorting selects the neighbour with the longest contact.
        merge_edges = merge_edges[contact_fractions[merge_edges].argsort(kind="stable")]
        targets = np.arange(region_count)
        targets[smaller[merge_edges]] = larger[merge_edges]
        # A region merged in this round cannot also be a merge target.
        targets = np.where(targets[targets] == targets, targets, np.arange(region_count))
        _, new_labels = np.unique(targets, return_inverse=True)
        labels = new_labels[labels]
    return labels


def _should_merge(
    smaller: RegionStats,
    larger: RegionStats,
    contact_px: Int[np.ndarray, " edge"],
    contact_fractions: Float[np.ndarray, " edge"],
) -> Bool[np.ndarray, " edge"]:
    """Return which pairs of adjacent regions belong to the same object or structural surface."""
    is_smaller_unmasked = _has_majority(smaller, UNMASKED_COUNT)
    is_smaller_structural = _has_majority(smaller, STRUCTURAL_COUNT)
    is_larger_structural = _has_majority(larger, STRUCTURAL_COUNT)
    is_either_unmasked = is_smaller_unmasked | _has_majority(larger, UNMASKED_COUNT)
    is_either_structural = is_smaller_structural | is_larger_structural
    colour_distances = np.linalg.norm(smaller.colours - larger.colours, axis=1)
    merged_sizes_m = (smaller + larger).sizes_m
    normal_cosines = (smaller.plane_normals * larger.plane_normals).sum(1)
    is_coplanar = smaller.is_planar & larger.is_planar & (normal_cosines > MIN_COPLANAR_COSINE)
    is_planar_object = is_coplanar & ~is_either_structural & (merged_sizes_m < MAX_PLANAR_OBJECT_SIZE_M)
    is_solid_object = ~smaller.is_planar & ~larger.is_planar & (merged_sizes_m < MAX_MERGED_SIZE_M)
    is_attached = is_either_unmasked | (contact_fractions > MIN_CONTACT_FRACTION)
    is_sliver = is_smaller_structural & is_larger_structural
    is_fringe = (is_smaller_unmasked | is_sliver) & (smaller.pixel_counts < MAX_FRINGE_WIDTH_PX * contact_px)
    return (
        (is_coplanar & is_either_structural & (colour_distances < STRUCTURAL_COLOUR_DISTANCE))
        | (is_planar_object & (colour_distances < PLANAR_COLOUR_DISTANCE))
        | (is_solid_object & is_attached & (colour_distances < SOLID_COLOUR_DISTANCE))
        | (is_fringe & (~is_larger_structural | (colour_distances < SOLID_COLOUR_DISTANCE)))
    )


def _has_majority(stats: RegionStats, column: int) -> Bool[np.ndarray, " region"]:
    """Return whether the count in `column` exceeds half the pixels of every region."""
    return stats.sums[:, column] > stats.pixel_counts / 2
