"""Correcting a segmenter's masks with depth and colour, and labelling the pixels that no mask covers."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage

from gsvln.preprocess.semantics.grouping.groups import LabelMap, find_connected_components, list_adjacent_pixels
from gsvln.preprocess.semantics.grouping.mask_hierarchy import MAX_PLANAR_OBJECT_SIZE_M, ObjectMasks
from gsvln.preprocess.semantics.grouping.plane_colours import compute_plane_colour_deviations
from gsvln.preprocess.semantics.grouping.region_stats import RegionStats, sum_by_label
from gsvln.preprocess.semantics.grouping.surfaces import Surfaces

FRAME_WIDTH_PX = 5  # A narrower strip between two planar objects is a frame.
MAX_PLANAR_THICKNESS_M = 0.2  # A pixel farther from the plane of a planar mask belongs to another object.
# In a mask that is not entirely planar, a planar pixel of nearly the plane's colour is background.
MAX_SOLID_PLANAR_FRACTION = 0.8
MAX_BACKGROUND_DEVIATION = 0.7
MIN_FLAT_OBJECT_WIDTH_PX = 3  # A thinner strip of deviating colour is a shadow or an outline.


def refine_masks(
    object_masks: ObjectMasks, pixel_stats: Float[np.ndarray, "pixel column"], is_continuous: Bool[np.ndarray, " pair"]
) -> tuple[Int[np.ndarray, " pixel"], Bool[np.ndarray, " pixel"], Bool[np.ndarray, " pixel"]]:
    """Correct the masks, and label all other pixels: by their structural plane, or else by connectivity in depth.

    Args:
        object_masks: The output of `rasterize_object_masks`.
        pixel_stats: The output of `compute_pixel_stats`.
        is_continuous: Which pairs of `list_adjacent_pixels` have no depth discontinuity.

    Returns:
        The label of every pixel, whether it is unmasked (outside all object masks and off the structural planes),
        and whether it belongs to a structural surface.
    """
    surfaces = object_masks.surfaces
    plane_ids = surfaces.plane_ids.numpy()
    is_on_plane = plane_ids > 0
    labels = object_masks.labels
    is_structural_label = object_masks.is_structural

    deviations = compute_plane_colour_deviations(surfaces, is_structural_label[labels])
    mask_stats = sum_by_label(labels.ravel(), pixel_stats, len(is_structural_label))
    is_foreign = _find_foreign_pixels(labels, mask_stats, surfaces, deviations)
    labels = np.where(is_foreign & ~is_structural_label[labels], 0, labels)

    labels = _add_flat_objects(labels, plane_ids * (is_structural_label[labels] & (deviations > 1)), len(mask_stats))
    stats = sum_by_label(labels.ravel(), pixel_stats, max(labels.max() + 1, len(mask_stats)))
    is_structural_label = np.append(is_structural_label, stats.sizes_m[len(mask_stats) :] > MAX_PLANAR_OBJECT_SIZE_M)

    labels = _fill_frames(labels, ~is_structural_label & stats.is_planar, is_structural_label[labels] & is_on_plane)
    # Dilating the structural masks fills the fringes that the segmenter leaves between masks.
    dilated_labels = ndimage.maximum_filter(labels * is_structural_label[labels], (1, FRAME_WIDTH_PX, FRAME_WIDTH_PX))
    labels = np.where((labels == 0) & is_on_plane, dilated_labels, labels)

    is_outside_objects = is_structural_label[labels]
    is_masked_depth_hole = surfaces.points_m[..., 0].isnan().numpy() & (labels > 0)
    is_unmasked = (is_outside_objects & ~is_on_plane & ~is_masked_depth_hole).ravel()
    first_pixels, second_pixels = list_adjacent_pixels(plane_ids.shape[-1])
    is_connected = is_continuous & is_unmasked[first_pixels] & is_unmasked[second_pixels]
    component_ids = find_connected_components(first_pixels[is_connected], second_pixels[is_connected], labels.size)

    # A structural mask is split by plane. The connected components are numbered after all (mask, plane) pairs.
    plane_count = len(surfaces.planes)
    labels = (labels * plane_count + plane_ids * is_outside_objects).ravel()
    labels = np.where(is_unmasked, len(stats) * plane_count + component_ids, labels)
    return labels, is_unmasked, is_outside_objects.ravel() & ~is_unmasked


def _find_foreign_pixels(
    labels: LabelMap, mask_stats: RegionStats, surfaces: Surfaces, deviations: Float[np.ndarray, "6 size size"]
) -> Bool[np.ndarray, "6 size size"]:
    """Return the pixels that do not belong to their mask: the wall behind a rack, or a lamp in front of a window."""
    is_solid = mask_stats.planar_fractions < MAX_SOLID_PLANAR_FRACTION
    is_background = is_solid[labels] & (deviations < MAX_BACKGROUND_DEVIATION)

    planes = surfaces.planes.numpy()
    pair_ids = labels * len(planes) + surfaces.plane_ids.numpy()
    pixel_counts = np.bincount(pair_ids.ravel(), minlength=len(mask_stats) * len(planes)).reshape(-1, len(planes))
    pixel_counts[:, 0] = 0
    # The dominant plane of a planar mask, and the zero plane for any other.
    pixel_planes = planes[pixel_counts.argmax(1) * mask_stats.is_planar][labels]  # (6, size, size, 4)
    distances_m = np.einsum("fyxi,fyxi->fyx", pixel_planes[..., :3], surfaces.points_m.numpy()) + pixel_planes[..., 3]
    return is_background | (np.abs(distances_m) > MAX_PLANAR_THICKNESS_M)


def _add_flat_objects(labels: LabelMap, outlier_plane_ids: LabelMap, first_label: int) -> LabelMap:
    """Label the connected regions of a plane that differ from its colour, such as pictures that the segmenter missed.

    Args:
        labels: The label of every pixel.
        outlier_plane_ids: The plane of every pixel whose colour deviates from it, and 0 elsewhere.
        first_label: The label of the first new region.
    """
    window = (1, MIN_FLAT_OBJECT_WIDTH_PX, MIN_FLAT_OBJECT_WIDTH_PX)
    is_outlier = ndimage.maximum_filter(ndimage.minimum_filter(outlier_plane_ids > 0, window), window)  # opening
    plane_ids = (outlier_plane_ids * is_outlier).ravel()
    first_pixels, second_pixels = list_adjacent_pixels(labels.shape[-1])
    is_connected = (plane_ids[first_pixels] == plane_ids[second_pixels]) & (plane_ids[first_pixels] > 0)
    component_ids = find_connected_components(first_pixels[is_connected], second_pixels[is_connected], labels.size)
    labels = labels.copy()
    labels[is_outlier] = first_label + np.unique(component_ids[is_outlier.ravel()], return_inverse=True)[1]
    return labels


def _fill_frames(
    labels: LabelMap, is_planar_object: Bool[np.ndarray, " label"], is_fillable: Bool[np.ndarray, "6 size size"]
) -> LabelMap:
    """Apply a morphological closing to the planar objects, so that the panes of a window become adjacent."""
    window = (1, FRAME_WIDTH_PX, FRAME_WIDTH_PX)
    dilated_labels = ndimage.maximum_filter(labels * is_planar_object[labels], window)
    is_in_closing = ndimage.minimum_filter(dilated_labels > 0, window)
    return np.where(is_fillable & is_in_closing, dilated_labels, labels)
