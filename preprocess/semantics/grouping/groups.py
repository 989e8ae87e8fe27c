"""Partitioning a panorama into groups, from overlapping masks on its six cube faces."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from scipy import ndimage, sparse
from torch import Tensor

from gsvln.preprocess.cameras import Cameras, get_cube_seams
from gsvln.preprocess.config import GroupConfig
from gsvln.preprocess.semantics.interfaces import Masks
from gsvln.shared.records import GroupLabels

MIN_VISIBLE_FRACTION = 0.2  # A mask with less of its area visible is only the outline of the smaller masks over it.
MIN_STUFF_WIDTH_PX = 5  # A narrower gap between masks is their common boundary, not a stuff region.
MIN_SEAM_IOU = 0.5

LabelMap = Int[np.ndarray, "6 size size"]


@dataclass(frozen=True)
class Groups:
    """A partition of a panorama into objects and stuff regions, in order of decreasing area."""

    labels: Int[Tensor, "6 size size"]
    directions: Float[Tensor, "group 3"]  # unit ray of the group's pixel that is nearest to its centroid
    solid_angles: Float[Tensor, " group"]  # in steradians
    is_structural: Bool[Tensor, " group"]  # a wall, a floor or a ceiling; false if unknown

    def __len__(self) -> int:
        return len(self.directions)


def group_by_mask(mask_labels: LabelMap, config: GroupConfig) -> GroupLabels:
    """Make a group of every mask and of every uncovered region, on the CPU.

    Args:
        mask_labels: The output of `rasterize_masks`.
        config: The limits on the number and the area of groups.
    """
    regions = merge_across_seams(_label_stuff_regions(mask_labels))
    return GroupLabels(select_largest_regions(regions, config))


def describe_groups(
    labels: Int[Tensor, "6 size size"], cube: Cameras, is_structural: Int[np.ndarray, " group"] | None = None
) -> Groups:
    """Compute the direction and the solid angle of every group.

    Args:
        labels: The group index of every pixel.
        cube: The cameras of the six faces, at the resolution of `labels`.
        is_structural: Which groups are walls, floors or ceilings, as in `GroupLabels.is_room`. By default none is.
    """
    pixel_labels = labels.flatten()
    group_count = int(labels.max()) + 1
    rays = cube.compute_rays().view(-1, 3)
    ray_lengths = rays.norm(dim=-1)
    rays = rays / ray_lengths[:, None]
    solid_angles = (2 / cube.width) ** 2 / ray_lengths**3  # (pixel,)
    moments = torch.cat([rays.T * solid_angles, solid_angles[None]])  # (4, pixel)
    sums = moments.new_zeros(4, group_count).scatter_add_(1, pixel_labels.expand_as(moments), moments)

    # The centroid of a concave group can lie outside it, so its direction is that of the nearest member pixel.
    alignment = (rays * sums[:3].T[pixel_labels]).sum(-1)  # (pixel,)
    max_alignment = alignment.new_full((group_count,), -torch.inf).scatter_reduce_(0, pixel_labels, alignment, "amax")
    candidates = torch.arange(len(pixel_labels), device=labels.device) * (alignment == max_alignment[pixel_labels])
    centre_pixels = pixel_labels.new_zeros(group_count).scatter_reduce_(0, pixel_labels, candidates, "amax")

    if is_structural is None:
        is_structural = np.zeros(group_count, bool)
    return Groups(
        labels=labels,
        directions=rays[centre_pixels],
        solid_angles=sums[3],
        is_structural=torch.as_tensor(is_structural, dtype=torch.bool, device=labels.device),
    )


def rasterize_masks(masks: Masks, size: int) -> LabelMap:
    """Rasterize the `masks` of six faces to a label map of side `size`, with smaller masks on top.

    Returns:
        A positive label for every visible mask, and 0 at uncovered pixels.
    """
    pixels = masks.smooth_logits().to_binary(size, size).flatten(1)  # (mask, pixel)
    areas = pixels.sum(1)
    # A low-quality mask is drawn over a high-quality mask only if it is much smaller.
    order = (areas / masks.quality**3).argsort(descending=True, stable=True)
    labels = rasterize_top_ranks(pixels, masks.image, order.argsort() + 1).long().view(6, size, size)
    visible_areas = torch.bincount(labels.flatten(), minlength=len(areas) + 1)
    is_visible = visible_areas >= MIN_VISIBLE_FRACTION * F.pad(areas[order], (1, 0))  # (1 + mask,)
    return (labels * is_visible[labels]).numpy(force=True)


def rasterize_top_ranks(
    pixels: Bool[Tensor, "mask pixel"], face_indices: Int[Tensor, " mask"], ranks: Int[Tensor, " mask"]
) -> Int[Tensor, "6 pixel"]:
    """Return the highest rank among the masks that cover every pixel, or 0 where none does.

    Args:
        pixels: The binary masks.
        face_indices: The cube face of every mask.
        ranks: The positive drawing order of every mask.
    """
    pixel_ranks = ranks.short()[:, None] * pixels
    top_ranks = pixel_ranks.new_zeros(6, pixels.shape[1])
    return top_ranks.scatter_reduce_(0, face_indices[:, None].expand_as(pixels), pixel_ranks, "amax")


def _label_stuff_regions(regions: LabelMap) -> LabelMap:
    """Assign a new label to every connected component that no mask covers, such as a blank wall."""
    window = (1, MIN_STUFF_WIDTH_PX, MIN_STUFF_WIDTH_PX)
    is_stuff = ndimage.maximum_filter(ndimage.minimum_filter(regions == 0, window), window)  # morphological opening
    # 4-connectivity within a face, and none along the face axis.
    structure = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))
    stuff_labels, _ = ndimage.label(is_stuff, structure)
    return np.where(is_stuff, stuff_labels + regions.max(), regions)


def merge_across_seams(regions: LabelMap) -> LabelMap:
    """Merge `regions` of adjacent faces whose IoU along the common cube edge is at least `MIN_SEAM_IOU`.

    Returns:
        The new labels. Label 0, which marks unlabelled pixels, is preserved.
    """
    border_pixels, neighbour_pixels = get_cube_seams(regions.shape[-1])
    inner_labels = regions.ravel()[border_pixels]  # (24, size)
    outer_labels = regions.ravel()[neighbour_pixels]
    is_same_inner = inner_labels[:, None] == inner_labels[:, :, None]  # (24, size, size)
    is_same_outer = outer_labels[:, None] == outer_labels[:, :, None]
    iou = (is_same_inner & is_same_outer).sum(-1) / (is_same_inner | is_same_outer).sum(-1)  # (24, size)
    is_merged = (iou >= MIN_SEAM_IOU) & (inner_labels > 0) & (outer_labels > 0)
    # Node 0 has no edges and is visited first, so it becomes component 0.
    return find_connected_components(inner_labels[is_merged], outer_labels[is_merged], regions.max() + 1)[regions]


def find_connected_components(
    sources: Int[np.ndarray, " edge"], targets: Int[np.ndarray, " edge"], node_count: int
) -> Int[np.ndarray, " node"]:
    """Return the connected component of all `node_count` nodes, given undirected edges from `sources` to `targets`."""
    adjacency = sparse.coo_array((np.ones(len(sources), bool), (sources, targets)), (node_count, node_count))
    return sparse.csgraph.connected_components(adjacency, directed=False)[1]


def select_largest_regions(regions: LabelMap, config: GroupConfig) -> LabelMap:
    """Keep the largest regions, and assign every other pixel to the nearest of them.

    Args:
        regions: Positive region labels, and 0 at unlabelled pixels.
        config: The minimum area and the maximum number of regions. At least one region is always kept.

    Returns:
        A label for every pixel, numbered from 0 in order of decreasing area.
    """
    areas = np.bincount(regions.ravel())
    areas[0] = 0
    selected_count = np.clip((areas >= config.min_pixels).sum(), 1, config.max_instances)
    selected_regions = np.argsort(-areas, kind="stable")[:selected_count]
    new_labels = np.full(len(areas), -1)
    new_labels[selected_regions] = np.arange(len(selected_regions))
    labels = new_labels[regions]
    # The large spacing along the face axis makes any pixel of the same face nearer than those of another face.
    spacing = (4 * regions.shape[-1], 1, 1)
    nearest_pixels = ndimage.distance_transform_edt(labels < 0, spacing, return_distances=False, return_indices=True)
    return labels[tuple(nearest_pixels)]


@functools.cache
def list_adjacent_pixels(size: int) -> tuple[Int[np.ndarray, " pair"], Int[np.ndarray, " pair"]]:
    """Return the flat indices of all pairs of adjacent pixels of a cube map: horizontal, vertical and across seams."""
    pixels = np.arange(6 * size**2).reshape(6, size, size)
    border_pixels, neighbour_pixels = get_cube_seams(size)
    is_unique = border_pixels < neighbour_pixels  # Every seam is listed from both of its faces.
    first_pixels = np.concatenate([pixels[:, :, :-1].ravel(), pixels[:, :-1].ravel(), border_pixels[is_unique]])
    second_pixels = np.concatenate([pixels[:, :, 1:].ravel(), pixels[:, 1:].ravel(), neighbour_pixels[is_unique]])
    return first_pixels, second_pixels
