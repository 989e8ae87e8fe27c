"""Image-text embeddings of the 36 views and of every group of a panorama (equation 7)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gsvln.preprocess.cameras import Cameras
from gsvln.preprocess.config import ClipConfig
from gsvln.preprocess.panorama import Panorama
from gsvln.preprocess.semantics.crop_embedding import embed_crops, sample_cell_labels
from gsvln.preprocess.semantics.face_embedding import embed_on_faces, embed_structural_surfaces
from gsvln.preprocess.semantics.grouping.groups import Groups
from gsvln.preprocess.semantics.interfaces import MIN_CELL_COVERAGE, Encoder
from gsvln.shared import geometry
from gsvln.shared.records import Semantics

CROP_WEIGHT = 2.0  # of a crop's embedding, relative to that of the region of a view
# The weights of a group's embeddings on the cube faces and in the emptied room, relative to that of a masked crop.
FULL_WEIGHTS = (0.6, 1.0)
REDUCED_WEIGHTS = (1.0, 0.5)
CONTEXT_FRACTION = 0.4  # of the mean embedding of a panorama's groups, which is subtracted from every one of them

ViewFeatures = Float[Tensor, "36 feature_dim"]
GroupFeatures = Float[Tensor, "group feature_dim"]


def embed_panoramas(
    encoder: Encoder, panoramas: Sequence[Panorama], groups: Sequence[Groups], config: ClipConfig
) -> list[Semantics]:
    """Embed the views and the groups of a batch of panoramas.

    A group's embedding has up to two sources. Its region of a face or of a view has low resolution, but includes the
    context and costs almost nothing. Its crop has high resolution, and costs a forward pass.

        config.instances    region of    crops
        masked              the faces    all objects, masked
        faces               the faces    the `config.max_crops` largest objects, masked, at a reduced resolution
        region              a view       groups without a region
        crop                (none)       all groups
        both                a view       all groups

    Args:
        encoder: The image encoder.
        panoramas: The panoramas, on the encoder's device.
        groups: The groups of every panorama.
        config: The input resolutions and the embedding mode.

    Returns:
        For every panorama, the view embeddings, and the embedding, direction and solid angle of every group.
    """
    embed = _embed_by_masks if config.instances in ("masked", "faces") else _embed_by_views
    view_features, group_features = embed(encoder, panoramas, groups, config)
    return [
        Semantics(
            view_clip=views.numpy(force=True),
            features=features.numpy(force=True),
            directions=panorama_groups.directions.numpy(force=True),
            solid_angles=panorama_groups.solid_angles.numpy(force=True),
        )
        for views, features, panorama_groups in zip(view_features, group_features, groups, strict=True)
    ]


def _embed_by_masks(
    encoder: Encoder, panoramas: Sequence[Panorama], groups: Sequence[Groups], config: ClipConfig
) -> tuple[Sequence[ViewFeatures], Sequence[GroupFeatures]]:
    """Embed every group on the cube faces, and also an object in a crop or a surface in the emptied room."""
    is_reduced = config.instances == "faces"
    view_size = encoder.image_size(config.view_size)
    crop_size = encoder.image_size(config.crop_size)
    room_size = view_size
    view_features, face_features = embed_on_faces(encoder, panoramas, groups, view_size)
    # Groups are in order of decreasing area.
    crop_indices = [(~panorama_groups.is_structural).nonzero()[:, 0] for panorama_groups in groups]
    if is_reduced:
        crop_indices = [indices[: config.max_crops] for indices in crop_indices]
        crop_size = encoder.get_reduced_size(crop_size)
        room_size = encoder.get_reduced_size(view_size)
    else:
        view_features = encoder.embed_images(_render_views(panoramas, view_size)).split(geometry.VIEW_COUNT)
    crop_features = embed_crops(
        encoder, panoramas, groups, crop_indices, crop_size, is_masked=True, has_context=not is_reduced
    )
    face_weight, surface_weight = REDUCED_WEIGHTS if is_reduced else FULL_WEIGHTS
    surface_features = embed_structural_surfaces(encoder, panoramas, groups, room_size)
    group_features = []
    for index, indices in enumerate(crop_indices):
        features = face_weight * _subtract_context(face_features[index]) + surface_weight * surface_features[index]
        group_features.append(F.normalize(features.index_add(0, indices, _subtract_context(crop_features[index]))))
    return view_features, group_features


def _subtract_context(features: GroupFeatures) -> GroupFeatures:
    """Attenuate what all `features` of a panorama have in common: attention mixes the room into every one of them."""
    return features - CONTEXT_FRACTION * features.mean(0)


def _embed_by_views(
    encoder: Encoder, panoramas: Sequence[Panorama], groups: Sequence[Groups], config: ClipConfig
) -> tuple[Sequence[ViewFeatures], Sequence[GroupFeatures]]:
    """Embed the views, and every group as a region of a view, as a plain crop, or both."""
    view_size = encoder.image_size(config.view_size)
    view_features, group_features = _embed_in_views(encoder, panoramas, groups, view_size, config.instances != "crop")
    if config.instances == "region":
        # A group without a region still has a zero embedding.
        crop_indices = [(~features.any(1)).nonzero()[:, 0] for features in group_features]
    else:
        crop_indices = [torch.arange(len(features), device=encoder.device) for features in group_features]
    crop_size = encoder.image_size(config.crop_size)
    crop_features = embed_crops(encoder, panoramas, groups, crop_indices, crop_size, is_masked=False)
    return view_features, [
        F.normalize(features.index_add(0, indices, CROP_WEIGHT * crops))
        for features, indices, crops in zip(group_features, crop_indices, crop_features, strict=True)
    ]


def _make_view_cameras(size: int, device: torch.device) -> Cameras:
    """Create cameras for the central square of the 36 views of 640×480 pixels, like CLIP's centre crop."""
    return Cameras.from_fov(geometry.WORLD_FROM_VIEWS, geometry.VIEW_TAN_HALF_HEIGHT, size, size, device)


def _render_views(panoramas: Sequence[Panorama], size: int) -> Float[Tensor, "view 3 size size"]:
    cameras = _make_view_cameras(size, panoramas[0].colour.device)
    return torch.cat([panorama.sample_colours(cameras) for panorama in panoramas])


@dataclass(frozen=True)
class _ViewAssignment:
    """The assignment of a panorama's groups to regions of its 36 views."""

    regions: Bool[Tensor, "36 region cell"]
    view_indices: Int[Tensor, " group"]
    output_indices: Int[Tensor, " group"]  # into the view's output of `embed_with_regions`; 0 if there is no region


def _embed_in_views(
    encoder: Encoder, panoramas: Sequence[Panorama], groups: Sequence[Groups], size: int, use_regions: bool
) -> tuple[list[ViewFeatures], list[GroupFeatures]]:
    """Embed the views, and every group as a region of its best view. A group without a region gets zeros."""
    cameras = _make_view_cameras(size, encoder.device)
    grid_size = encoder.region_grid(size)
    assignments = [
        _assign_views(panorama, panorama_groups, cameras, grid_size, use_regions)
        for panorama, panorama_groups in zip(panoramas, groups, strict=True)
    ]
    regions = [assignment.regions for assignment in assignments]
    max_region_count = max(tensor.shape[1] for tensor in regions)
    padded_regions = torch.cat([F.pad(tensor, (0, 0, 0, max_region_count - tensor.shape[1])) for tensor in regions])
    outputs = encoder.embed_with_regions(_render_views(panoramas, size), padded_regions)

    view_features = []
    group_features = []
    for features, assignment in zip(outputs.split(geometry.VIEW_COUNT), assignments, strict=True):
        has_region = assignment.output_indices > 0
        view_features.append(features[:, 0])
        group_features.append(features[assignment.view_indices, assignment.output_indices] * has_region[:, None])
    return view_features, group_features


def _assign_views(
    panorama: Panorama, groups: Groups, cameras: Cameras, grid_size: int, use_regions: bool
) -> _ViewAssignment:
    """Assign every group to the view in which its centre-weighted area is largest."""
    labels = sample_cell_labels(panorama, groups, cameras, grid_size)  # (view, cell, sample)
    sample_counts = cameras.focal_px.new_zeros(len(cameras), grid_size**2, len(groups))  # (view, cell, group)
    sample_counts.scatter_add_(2, labels, torch.ones_like(labels).float())
    # Perspective stretches the border of a view, so its centre gets more weight.
    window = torch.hann_window(grid_size + 2, periodic=False, device=labels.device)[1:-1].sqrt()
    cell_weights = (window[:, None] * window).flatten()
    best_areas, view_indices = (cell_weights @ sample_counts).max(0)  # (group,)

    group_indices = torch.arange(len(groups), device=labels.device)
    has_region = (best_areas > 0) & use_regions  # No view contains the zenith or the nadir.
    is_assigned = F.one_hot(view_indices, len(cameras)) * has_region[:, None]  # (group, view)
    output_indices = is_assigned.cumsum(0)[group_indices, view_indices] * has_region
    coverage = sample_counts[view_indices, :, group_indices]  # (group, cell)
    regions = has_region.new_zeros(len(cameras), int(output_indices.max()) + 1, grid_size**2)
    regions[view_indices, output_indices] = coverage >= MIN_CELL_COVERAGE * coverage.amax(1, keepdim=True)
    return _ViewAssignment(regions[:, 1:], view_indices, output_indices)
