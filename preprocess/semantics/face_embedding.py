"""Embeddings of the 36 views and of all groups from one encoder pass over the six cube faces.

The 36 views cover the same pixels about six times, so encoding the faces is six times cheaper.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from gsvln.preprocess.panorama import Panorama
from gsvln.preprocess.semantics.grouping.groups import Groups
from gsvln.preprocess.semantics.interfaces import Encoder
from gsvln.shared import geometry

SAMPLES_PER_CELL_SIDE = 4  # for estimating a view's coverage of a cell
SIDE_FACES = slice(1, 5)
POLAR_FACES = slice(0, 6, 5)  # They show mostly the ceiling and the floor, so they get a reduced resolution.
FILL_GRID_SIZE = 7  # cells per side of the grid on which the colour behind the objects is estimated
FILL_PRIOR_WEIGHT = 0.02  # of a face's mean structural colour, in a cell of that grid


def embed_on_faces(
    encoder: Encoder, panoramas: Sequence[Panorama], groups: Sequence[Groups], image_size: int
) -> tuple[Sequence[Float[Tensor, "36 feature_dim"]], Sequence[Float[Tensor, "group feature_dim"]]]:
    """Embed every view and every group as a part of the cube faces that it covers.

    Args:
        encoder: The image encoder.
        panoramas: A batch of panoramas, on the encoder's device.
        groups: The groups of every panorama.
        image_size: The side of a face as the encoder's input, in pixels.

    Returns:
        The unit-length embeddings of the 36 views of every panorama, and those of its groups.
    """

    def compute_coverage(grid_size: int) -> Float[Tensor, "panorama 6 36+group cell"]:
        view_coverage = torch.stack([_compute_view_coverage(panorama, grid_size) for panorama in panoramas])
        return torch.cat([view_coverage, _compute_group_coverage(groups, grid_size)], 2)

    faces = torch.stack([panorama.resize_colour(image_size) for panorama in panoramas])
    embeddings = _embed_parts(encoder, faces, compute_coverage)
    group_embeddings = embeddings[:, geometry.VIEW_COUNT :]
    return (
        embeddings[:, : geometry.VIEW_COUNT].unbind(),
        [rows[: len(panorama_groups)] for rows, panorama_groups in zip(group_embeddings, groups, strict=True)],
    )


def embed_structural_surfaces(
    encoder: Encoder, panoramas: Sequence[Panorama], groups: Sequence[Groups], image_size: int
) -> list[Float[Tensor, "group feature_dim"]]:
    """Embed the walls, floors and ceilings on faces without the objects, so that they do not match those objects.

    The arguments are those of `embed_on_faces`. The embedding of a group that is not structural is zero.
    """
    faces = torch.stack(
        [
            _inpaint_objects(panorama.resize_colour(image_size), panorama_groups)
            for panorama, panorama_groups in zip(panoramas, groups, strict=True)
        ]
    )
    embeddings = _embed_parts(encoder, faces, partial(_compute_group_coverage, groups, structural_only=True))
    return [rows[: len(panorama_groups)] for rows, panorama_groups in zip(embeddings, groups, strict=True)]


def _embed_parts(
    encoder: Encoder,
    faces: Float[Tensor, "panorama 6 3 size size"],
    compute_coverage: Callable[[int], Float[Tensor, "panorama 6 part cell"]],
) -> Float[Tensor, "panorama part feature_dim"]:
    """Return the area-weighted sum of every part's embeddings on `faces`, normalized, or zero for an empty part."""
    side_size = faces.shape[-1]
    sums = []
    for face_indices, size in ((SIDE_FACES, side_size), (POLAR_FACES, encoder.get_reduced_size(side_size))):
        images = F.interpolate(faces[:, face_indices].flatten(0, 1), size, mode="bilinear", antialias=True)
        coverage = compute_coverage(encoder.region_grid(size))[:, face_indices].flatten(0, 1)  # (face, part, cell)
        # Most parts are absent from any one face, so only the visible parts are passed to the encoder.
        areas, part_indices = coverage.mean(2).sort(descending=True, stable=True)
        visible_count = int(areas.count_nonzero(1).max())
        areas = areas[:, :visible_count, None]  # (face, visible, 1)
        part_indices = part_indices[:, :visible_count, None]
        weights = F.normalize(coverage.take_along_dim(part_indices, 1), p=torch.inf, dim=2)
        embeddings = areas * encoder.embed_parts(images, weights)  # (face, visible, feature_dim)

        face_embeddings = embeddings.new_zeros(*coverage.shape[:2], embeddings.shape[2])  # (face, part, feature_dim)
        face_embeddings.scatter_(1, part_indices.expand_as(embeddings), embeddings)
        sums.append(face_embeddings.unflatten(0, (len(faces), -1)).sum(1))
    return F.normalize(sums[0] + sums[1], dim=-1)


def _inpaint_objects(faces: Float[Tensor, "6 3 size size"], groups: Groups) -> Float[Tensor, "6 3 size size"]:
    """Replace the objects on `faces` with the blurred colour of the structural surfaces around them."""
    size = faces.shape[-1]
    weights = F.adaptive_avg_pool2d(groups.is_structural[groups.labels][:, None].float(), size)  # (6, 1, size, size)
    moments = torch.cat([faces * weights, weights], 1)
    moments = F.adaptive_avg_pool2d(moments, FILL_GRID_SIZE) + FILL_PRIOR_WEIGHT * moments.mean((2, 3), keepdim=True)
    fill_colours = F.interpolate(moments[:, :3] / moments[:, 3:].clamp(min=1e-9), size, mode="bilinear")
    return fill_colours.lerp(faces, weights)


def _compute_view_coverage(panorama: Panorama, grid_size: int) -> Float[Tensor, "6 36 cell"]:
    """Return the fraction of every face cell that lies in the central square of every view."""
    rays = panorama.get_cube_cameras(SAMPLES_PER_CELL_SIDE * grid_size).compute_rays()  # (6, side, side, 3)
    world_from_views = rays.new_tensor(geometry.WORLD_FROM_VIEWS)
    view_rays = torch.einsum("fyxi,vij->jfvyx", rays, world_from_views)  # (3, 6, 36, side, side), in view axes
    is_inside = view_rays[:2].abs().amax(0) < geometry.VIEW_TAN_HALF_HEIGHT * view_rays[2]
    return F.avg_pool2d(is_inside.float(), SAMPLES_PER_CELL_SIDE).flatten(2)


def _compute_group_coverage(
    groups: Sequence[Groups], grid_size: int, structural_only: bool = False
) -> Float[Tensor, "panorama 6 group cell"]:
    """Return the fraction of every face cell that every group covers, zero-padded to the largest group count."""
    labels = torch.stack([panorama_groups.labels for panorama_groups in groups]).long()  # (panorama, 6, size, size)
    face_size = labels.shape[-1]
    cell_coordinates = torch.arange(face_size, device=labels.device) * grid_size // face_size
    # A histogram bin for every (group, cell) pair.
    bins = (labels * grid_size**2 + cell_coordinates[:, None] * grid_size + cell_coordinates).flatten(2)
    weights = torch.ones_like(labels)
    if structural_only:
        weights = torch.stack([panorama_groups.is_structural[panorama_groups.labels] for panorama_groups in groups])
    pixel_counts = torch.zeros(len(groups), 6, max(map(len, groups)) * grid_size**2, device=labels.device)
    pixel_counts.scatter_add_(2, bins, weights.flatten(2).float())
    return pixel_counts.unflatten(2, (-1, grid_size**2)) * (grid_size / face_size) ** 2
