"""Embeddings of groups from upright crops around them."""

from collections.abc import Sequence

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from gsvln.preprocess.cameras import Cameras, find_cube_pixels
from gsvln.preprocess.panorama import Panorama
from gsvln.preprocess.semantics.grouping.groups import Groups
from gsvln.preprocess.semantics.interfaces import Encoder
from gsvln.shared import geometry

SAMPLES_PER_CELL_SIDE = 4  # for estimating a group's coverage of a cell
CROP_MARGIN = 1.15
CONTEXT_SCALE = 1.6  # widens a masked crop at full resolution. The encoder recognizes an object best in its context.
# Bounds on the tangent of half a crop's field of view.
MIN_CROP_TANGENT = 0.06  # A narrower crop has too few pixels to recognize.
MAX_CROP_TANGENT = 1.0  # A wider crop has too much perspective distortion.


def embed_crops(
    encoder: Encoder,
    panoramas: Sequence[Panorama],
    groups: Sequence[Groups],
    crop_indices: Sequence[Int[Tensor, " crop"]],
    size: int,
    is_masked: bool,
    has_context: bool = False,
) -> Sequence[Float[Tensor, "crop feature_dim"]]:
    """Embed a crop of every group that `crop_indices` lists for its panorama.

    Args:
        encoder: The image encoder.
        panoramas: A batch of panoramas, on the encoder's device.
        groups: The groups of every panorama.
        crop_indices: For every panorama, the groups to embed.
        size: The side of a crop in pixels.
        is_masked: Whether only the group's pixels are pooled, and not the whole crop.
        has_context: Whether the crop is widened by `CONTEXT_SCALE`.
    """
    crop_batches = []
    coverage_batches = []
    for panorama, panorama_groups, group_indices in zip(panoramas, groups, crop_indices, strict=True):
        cameras = _make_group_cameras(panorama, panorama_groups, group_indices, size, has_context)
        crop_batches.append(panorama.sample_colours(cameras))
        if is_masked:
            labels = sample_cell_labels(panorama, panorama_groups, cameras, encoder.region_grid(size))
            # The epsilon covers a thin group that every sample misses.
            sample_counts = (labels == group_indices[:, None, None]).sum(2) + 1e-3  # (crop, cell)
            # Squaring discounts the cells that the group shares with its background.
            coverage_batches.append((sample_counts / sample_counts.amax(1, keepdim=True)) ** 2)
    images = torch.cat(crop_batches)
    features = encoder.embed_masked(images, torch.cat(coverage_batches)) if is_masked else encoder.embed_images(images)
    return features.split([len(group_indices) for group_indices in crop_indices])


def make_crop_cameras(
    directions: Float[np.ndarray, "camera 3"],
    tan_half_sizes: Float[np.ndarray, " camera"],
    size: int,
    device: torch.device,
) -> Cameras:
    """Create an upright square camera for every object, which frames the object with a margin.

    Args:
        directions: The direction of every object's centre, in world axes.
        tan_half_sizes: The tangent of half the angular size of every object.
        size: The side of the crops in pixels.
        device: The device of the cameras' tensors.
    """
    tan_half_fov = (CROP_MARGIN * tan_half_sizes).clip(MIN_CROP_TANGENT, MAX_CROP_TANGENT)
    return Cameras.from_fov(_compute_upright_rotations(directions), tan_half_fov, size, size, device)


def sample_cell_labels(
    panorama: Panorama, groups: Groups, cameras: Cameras, grid_size: int
) -> Int[Tensor, "camera cell sample"]:
    """Return the group labels at regular sample points in every grid cell of `cameras`."""
    side = SAMPLES_PER_CELL_SIDE * grid_size
    coarse_cameras = Cameras(cameras.world_from_camera, cameras.focal_px * side / cameras.width, side, side)
    cube = panorama.get_cube_cameras(groups.labels.shape[-1])
    labels = groups.labels.flatten()[find_cube_pixels(coarse_cameras.compute_rays(), cube)]
    return rearrange(labels, "camera (y dy) (x dx) -> camera (y x) (dy dx)", y=grid_size, x=grid_size)


def _make_group_cameras(
    panorama: Panorama, groups: Groups, group_indices: Int[Tensor, " crop"], size: int, has_context: bool
) -> Cameras:
    """Create a camera that frames the bounding box of every group in `group_indices`, even across cube edges."""
    rotations = _compute_upright_rotations(groups.directions.numpy(force=True))  # (group, 3, 3)
    labels = groups.labels.flatten()
    pixel_indices = torch.isin(labels, group_indices).nonzero()[:, 0]
    labels = labels[pixel_indices]
    rays = panorama.get_cube_cameras(groups.labels.shape[-1]).compute_rays().view(-1, 3)[pixel_indices]

    # Project every pixel onto the image plane of a camera that points in its group's direction.
    camera_rays = (rays[:, :, None] * rays.new_tensor(rotations)[labels]).sum(1)  # (pixel, 3)
    tangents = camera_rays[:, :2] / camera_rays[:, 2:].clamp(min=1e-3)
    tangents = tangents.clamp(-MAX_CROP_TANGENT, MAX_CROP_TANGENT)  # (pixel, 2)
    scatter_indices = labels[:, None].expand(-1, 2)
    box_min = rays.new_zeros(len(groups), 2).scatter_reduce_(0, scatter_indices, tangents, "amin").numpy(force=True)
    box_max = rays.new_zeros(len(groups), 2).scatter_reduce_(0, scatter_indices, tangents, "amax").numpy(force=True)

    box_centres = np.column_stack([(box_min + box_max) / 2, np.ones(len(groups))])  # (group, 3), in camera axes
    directions = np.einsum("gij,gj->gi", rotations, box_centres)
    tan_half_sizes = (box_max - box_min).max(1) / 2
    if has_context:
        tan_half_sizes = CONTEXT_SCALE * tan_half_sizes.clip(min=MIN_CROP_TANGENT)
    rows = group_indices.numpy(force=True)
    return make_crop_cameras(directions[rows], tan_half_sizes[rows], size, labels.device)


def _compute_upright_rotations(directions: Float[np.ndarray, "camera 3"]) -> Float[np.ndarray, "camera 3 3"]:
    """Return the world-from-camera rotations of cameras that point along `directions` with zero roll."""
    return geometry.compute_view_rotation(geometry.compute_heading(directions), geometry.compute_elevation(directions))
