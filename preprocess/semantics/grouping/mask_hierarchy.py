"""Classifying a segmenter's nested masks as objects, parts of objects, or structural surfaces."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gsvln.preprocess.semantics.grouping.groups import rasterize_top_ranks
from gsvln.preprocess.semantics.grouping.region_stats import RegionStats, compute_pixel_stats
from gsvln.preprocess.semantics.grouping.surfaces import Surfaces
from gsvln.preprocess.semantics.interfaces import Masks

STATS_STRIDE = 2  # A quarter of the pixels suffices for a mask's statistics.
MIN_VALID_DEPTH_FRACTION = 0.1  # A mask with less has no reliable geometry.
MIN_CONTAINMENT = 0.5  # the fraction of a mask that another mask must cover to contain it

# A mask that exceeds its limit is a structural surface.
MAX_PLANAR_OBJECT_SIZE_M = 2.6
MAX_SOLID_OBJECT_SIZE_M = 5.0
MAX_FACE_FRACTION_WITHOUT_DEPTH = 0.25

# A small object that rests on a large one, such as a cushion on a sofa, is separate if it meets all these limits.
RESTING_MIN_COLOUR_DISTANCE = 0.15
RESTING_MAX_AREA_RATIO = 0.25
RESTING_MIN_SIZE_M = 0.12  # excludes handles
RESTING_MIN_CLEARANCE_M = 0.1  # above the floor, which excludes legs
RESTING_MIN_QUALITY = 0.7

# A mask covers a cluster of separate objects if the masks inside it have a higher quality and are large.
CLUSTER_MIN_QUALITY_MARGIN = 0.1
CLUSTER_MIN_SIZE_M = 0.4

# If this fraction of a mask lies off the structural planes, its pixels on planes behind the object are background.
MIN_FOREGROUND_FRACTION = 0.15
FOREGROUND_RANGE_STDS = 1.3  # from the mean range of the foreground to its far end
BACKGROUND_RANGE_RATIO = 1.03
BACKGROUND_MARGIN_M = 0.15
FLOOR_MARGIN_M = 0.04


@dataclass(frozen=True)
class ObjectMasks:
    """A label map of the six faces, in which every part carries the label of the object mask that contains it."""

    labels: Int[np.ndarray, "6 size size"]  # mask labels from 1; 0 at uncovered pixels
    is_structural: Bool[np.ndarray, " 1+mask"]  # indexed by label; true for label 0
    surfaces: Surfaces  # on the CPU


def rasterize_object_masks(masks: Masks, surfaces: Surfaces) -> ObjectMasks:
    """Merge part masks into the object masks that contain them, and rasterize the result.

    Args:
        masks: The segmenter's masks of the six faces of a panorama.
        surfaces: The geometry of that panorama, which also sets the output resolution.

    Returns:
        The input of `group_by_object`, on the CPU.
    """
    size = surfaces.plane_ids.shape[-1]
    pixels = masks.smooth_logits().to_binary(size, size).flatten(1)  # (mask, pixel)
    order = pixels.sum(1).argsort(descending=True, stable=True)
    pixels = pixels[order]
    face_indices = masks.image[order]
    quality = masks.quality[order].numpy(force=True)

    pixel_stats = compute_pixel_stats(surfaces)[:, ::STATS_STRIDE, ::STATS_STRIDE].flatten(1, 2)  # (6, sample, column)
    sums = pixel_stats.new_zeros(len(pixels), pixel_stats.shape[-1])
    intersections = np.zeros((len(pixels), len(pixels)))
    for face_index in range(6):
        rows = (face_indices == face_index).nonzero()[:, 0]
        face_pixels = _remove_background(pixels[rows], surfaces, face_index)
        pixels[rows] = face_pixels
        samples = face_pixels.view(-1, size, size)[:, ::STATS_STRIDE, ::STATS_STRIDE].flatten(1).float()
        sums[rows] = samples @ pixel_stats[face_index]
        cpu_rows = rows.numpy(force=True)
        intersections[np.ix_(cpu_rows, cpu_rows)] = (samples @ samples.T).numpy(force=True)
    stats = RegionStats(sums.double().numpy(force=True))

    is_structural = _find_structural_masks(stats, samples_per_face=pixel_stats.shape[1])
    # No mask is a part of a structural surface.
    is_separate = _find_separate_objects(stats, quality, surfaces.floor_height_m) | is_structural
    object_indices = _assign_parts(intersections, is_separate, is_structural)

    # Objects are drawn over parts, and parts over structural surfaces. Within a layer, smaller masks are on top.
    is_object = object_indices == np.arange(len(object_indices))
    layers = np.where(is_structural, 0, np.where(is_object, 2, 1))
    draw_order = np.argsort(layers, kind="stable")
    ranks = torch.as_tensor(draw_order.argsort() + 1, device=pixels.device)
    top_ranks = rasterize_top_ranks(pixels, face_indices, ranks).numpy(force=True)  # (6, pixel)
    labels = np.append(0, object_indices[draw_order] + 1)[top_ranks]
    return ObjectMasks(labels.reshape(6, size, size), np.append(True, is_structural), surfaces.to_cpu())


def _remove_background(
    masks: Bool[Tensor, "mask pixel"], surfaces: Surfaces, face_index: int
) -> Bool[Tensor, "mask pixel"]:
    """Remove from `masks` the floor and wall pixels that are visible through an object, such as a chair."""
    points_m = surfaces.points_m[face_index].flatten(0, 1)  # (pixel, 3)
    is_on_plane = surfaces.plane_ids[face_index].flatten() > 0
    ranges_m = points_m.norm(dim=1)
    is_foreground = ranges_m.isfinite() & ~is_on_plane
    moments = torch.stack([torch.ones_like(ranges_m), ranges_m, ranges_m**2], 1).nan_to_num() * is_foreground[:, None]
    foreground_counts, range_sums, squared_range_sums = (masks.float() @ moments).T  # (mask,)
    mean_ranges_m = range_sums / foreground_counts.clamp(min=1)
    range_stds_m = F.relu(squared_range_sums / foreground_counts.clamp(min=1) - mean_ranges_m**2).sqrt()
    far_ranges_m = mean_ranges_m + FOREGROUND_RANGE_STDS * range_stds_m

    is_behind = ranges_m > BACKGROUND_RANGE_RATIO * far_ranges_m[:, None] + BACKGROUND_MARGIN_M  # (mask, pixel)
    is_floor = points_m[:, 2] < surfaces.floor_height_m + FLOOR_MARGIN_M
    has_foreground = foreground_counts > MIN_FOREGROUND_FRACTION * masks.sum(1)
    is_background = (is_behind | is_floor) & is_on_plane & has_foreground[:, None]
    return masks & ~is_background


def _find_structural_masks(stats: RegionStats, samples_per_face: int) -> Bool[np.ndarray, " mask"]:
    """Return which masks are too large to be objects: in metres or, without depth, as a fraction of the face."""
    max_sizes_m = np.where(stats.planar_fractions > 0.5, MAX_PLANAR_OBJECT_SIZE_M, MAX_SOLID_OBJECT_SIZE_M)
    lacks_depth = stats.valid_depth_fractions < MIN_VALID_DEPTH_FRACTION
    is_large_in_image = stats.pixel_counts > MAX_FACE_FRACTION_WITHOUT_DEPTH * samples_per_face
    return (stats.sizes_m > max_sizes_m) | (lacks_depth & is_large_in_image)


def _find_separate_objects(
    stats: RegionStats, quality: Float[np.ndarray, " mask"], floor_height_m: float
) -> Bool[np.ndarray, "inner outer"]:
    """Return, for every pair of masks, whether the inner mask is a separate object and not a part of the outer."""
    colour_distances = np.linalg.norm(stats.colours[:, None] - stats.colours, axis=-1)
    is_above_floor = stats.bottom_heights_m > floor_height_m + RESTING_MIN_CLEARANCE_M
    has_resting_geometry = (stats.sizes_m > RESTING_MIN_SIZE_M) & is_above_floor
    lacks_depth = stats.valid_depth_fractions < MIN_VALID_DEPTH_FRACTION
    can_rest = (quality > RESTING_MIN_QUALITY) & (has_resting_geometry | lacks_depth)  # (inner,)
    is_much_smaller = stats.pixel_counts[:, None] < RESTING_MAX_AREA_RATIO * stats.pixel_counts
    is_resting = (colour_distances > RESTING_MIN_COLOUR_DISTANCE) & is_much_smaller & can_rest[:, None]

    has_higher_quality = quality[:, None] > quality + CLUSTER_MIN_QUALITY_MARGIN
    is_cluster_member = has_higher_quality & (stats.sizes_m > CLUSTER_MIN_SIZE_M)[:, None]
    # The content of a picture or of a window is a part of it.
    are_both_planar = stats.is_planar[:, None] & stats.is_planar
    return (is_resting | is_cluster_member) & ~are_both_planar


def _assign_parts(
    intersections: Float[np.ndarray, "mask mask"],
    is_separate: Bool[np.ndarray, "inner outer"],
    is_structural: Bool[np.ndarray, " mask"],
) -> Int[np.ndarray, " mask"]:
    """Return for every part the index of the smallest object that contains it, and for any other mask its index.

    The masks must be in order of decreasing area.
    """
    object_indices = np.arange(len(intersections))
    for index in np.flatnonzero(~is_structural):
        is_root = object_indices[:index] == np.arange(index)
        contains_mask = intersections[index, :index] > MIN_CONTAINMENT * intersections[index, index]
        containers = np.flatnonzero(is_root & contains_mask)
        if len(containers) and not is_separate[index, containers[-1]]:
            object_indices[index] = containers[-1]
    return object_indices
