"""Tests of grouping by object in a ray-cast room, with ground-truth masks that are nested like SAM's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from gsvln.preprocess.cameras import make_cube_cameras
from gsvln.preprocess.config import GroupConfig
from gsvln.preprocess.panorama import Panorama
from gsvln.preprocess.semantics.grouping.mask_hierarchy import rasterize_object_masks
from gsvln.preprocess.semantics.grouping.region_merging import group_by_object
from gsvln.preprocess.semantics.grouping.surfaces import Surfaces
from gsvln.preprocess.semantics.interfaces import Masks
from gsvln.shared.geometry import compute_view_rotation

FACE_SIZE = 128
ROTATION = compute_view_rotation(0.0, 0.0)
DEFAULT_CONFIG = GroupConfig()
ROOM_BOUNDS_M = torch.tensor([[-3, -3, -1.4], [3, 3, 1.3]])
WALL_COLOUR = (0.7, 0.7, 0.6)
BROWN = (0.4, 0.2, 0.1)
WHITE = (0.9, 0.9, 0.9)
# The minimum corner, maximum corner and colour of every box.
BOXES = {
    "seat": ((-1, 1.6, -1.3), (1, 2.4, -0.95), BROWN),
    "backrest": ((-1, 2.4, -1.3), (1, 2.6, -0.5), BROWN),
    "cushion": ((0.2, 2.2, -0.95), (0.7, 2.4, -0.6), WHITE),
    "picture": ((2.99, -0.6, -0.3), (3, 0.6, 0.6), (0.1, 0.2, 0.7)),
    "picture_detail": ((2.98, -0.2, 0), (3, 0.2, 0.4), (0.9, 0.8, 0.1)),
    "crate": ((-2, -2, -1.4), (-1.3, -1.3, -0.6), (0.1, 0.5, 0.2)),  # spans a cube edge
}


@pytest.fixture(scope="module")
def scene():
    """Return the panorama, and the ground-truth mask of every box and of the room."""
    rays = F.normalize(make_cube_cameras(ROTATION, FACE_SIZE, torch.device("cpu")).compute_rays(), dim=-1)
    ranges_m = [torch.maximum(ROOM_BOUNDS_M[0] / rays, ROOM_BOUNDS_M[1] / rays).amin(-1)]
    colours = [WALL_COLOUR]
    for min_corner, max_corner, colour in BOXES.values():
        to_min_corner = torch.tensor(min_corner) / rays
        to_max_corner = torch.tensor(max_corner) / rays
        entry_m = torch.minimum(to_min_corner, to_max_corner).amax(-1)
        exit_m = torch.maximum(to_min_corner, to_max_corner).amin(-1)
        ranges_m.append(entry_m.where((entry_m > 0) & (entry_m < exit_m), torch.inf))
        colours.append(colour)
    range_m, hit_indices = torch.stack(ranges_m).min(0)
    masks = {name: hit_indices == index for index, name in enumerate(["room", *BOXES])}
    return Panorama((255 * torch.tensor(colours)[hit_indices]).byte(), range_m, ROTATION), masks


def group_panorama(panorama: Panorama, cube_masks, config=DEFAULT_CONFIG):
    """Group `panorama` by object, with the non-empty faces of `cube_masks` as the segmenter's output."""
    pixels = torch.cat(cube_masks) if cube_masks else torch.zeros(0, FACE_SIZE, FACE_SIZE, dtype=torch.bool)
    rows = pixels.any((1, 2)).nonzero()[:, 0]
    masks = Masks(image=rows % 6, quality=torch.full([len(rows)], 0.9), logits=pixels[rows] * 20.0 - 10)
    surfaces = Surfaces.from_faces(panorama.resample_faces(FACE_SIZE))
    return group_by_object(rasterize_object_masks(masks, surfaces), config)


def compute_iou(groups, expected_mask):
    """Return the IoU between `expected_mask` and the group that overlaps it most."""
    expected_mask = expected_mask.numpy()
    group_mask = groups.labels == np.bincount(groups.labels[expected_mask]).argmax()
    return (group_mask & expected_mask).sum() / (group_mask | expected_mask).sum()


def test_six_structural_planes_are_detected_and_exclude_furniture(scene):
    panorama, masks = scene
    surfaces = Surfaces.from_faces(panorama.resample_faces(FACE_SIZE))
    is_on_plane = surfaces.plane_ids > 0
    assert surfaces.floor_height_m == pytest.approx(-1.4, abs=0.02)
    assert len(surfaces.planes) == 1 + 6
    assert is_on_plane[masks["room"] | masks["picture"]].float().mean() > 0.99
    assert is_on_plane[masks["seat"] | masks["backrest"]].float().mean() < 0.01


def test_parts_merge_into_their_object_while_a_cushion_and_a_picture_stay_separate(scene):
    panorama, masks = scene
    sofa = masks["seat"] | masks["backrest"]
    picture = masks["picture"] | masks["picture_detail"]
    outer_masks = [sofa | masks["cushion"], picture, masks["room"] | picture]
    inner_masks = [masks[name] for name in ("seat", "backrest", "cushion", "picture_detail")]
    groups = group_panorama(panorama, outer_masks + inner_masks)
    assert compute_iou(groups, sofa) > 0.85
    assert compute_iou(groups, picture) > 0.85
    assert compute_iou(groups, masks["cushion"]) > 0.85
    assert groups.is_room[groups.labels[masks["room"]]].mean() > 0.99
    assert groups.is_room[groups.labels[sofa | picture]].mean() <= 0.05


def test_colour_segments_an_unmasked_picture_that_is_flush_with_its_wall(scene):
    panorama, masks = scene
    groups = group_panorama(panorama, [masks["room"] | masks["picture"] | masks["picture_detail"]])
    assert compute_iou(groups, masks["picture"] | masks["picture_detail"]) > 0.9


def test_planes_are_detected_in_quantized_depth(scene):
    panorama, masks = scene
    faces = panorama.resample_faces(FACE_SIZE)
    surfaces = Surfaces.from_faces(replace(faces, depth_m=(faces.depth_m / 0.064).round() * 0.064))
    assert (surfaces.plane_ids[masks["room"]] > 0).float().mean() > 0.95


def test_depth_segments_an_unmasked_object_across_a_cube_edge(scene):
    panorama, masks = scene
    assert masks["crate"].any((1, 2)).sum() > 1
    assert compute_iou(group_panorama(panorama, []), masks["crate"]) > 0.85


def test_floor_pixels_are_removed_from_an_object_mask(scene):
    panorama, masks = scene
    rays = F.normalize(panorama.get_cube_cameras(FACE_SIZE).compute_rays(), dim=-1)
    is_floor = panorama.range_m * rays[..., 2] < -1.39
    dilated_crate = F.max_pool2d(masks["crate"].float(), kernel_size=15, stride=1, padding=7).bool()
    groups = group_panorama(panorama, [masks["crate"] | (is_floor & dilated_crate)])
    assert compute_iou(groups, masks["crate"]) > 0.85


def test_grouping_without_depth_uses_masks_and_colours(scene):
    panorama, masks = scene
    sofa = masks["seat"] | masks["backrest"]
    panorama = replace(panorama, range_m=panorama.range_m * torch.nan)
    groups = group_panorama(panorama, [sofa | masks["cushion"], masks["seat"], masks["cushion"], masks["room"]])
    assert compute_iou(groups, sofa) > 0.85
    assert compute_iou(groups, masks["cushion"]) > 0.85


@given(seed=st.integers(0, 1000), max_instances=st.integers(1, 20))
def test_groups_partition_the_pixels_and_respect_max_instances(scene, seed, max_instances):
    panorama, _ = scene
    noise = torch.rand(4, 6, 4, 4, generator=torch.Generator().manual_seed(seed))
    noise = F.interpolate(noise, FACE_SIZE, mode="bilinear")
    panorama = replace(panorama, range_m=panorama.range_m.where(noise[0] < 0.6, torch.nan))
    groups = group_panorama(panorama, list(noise[1:] > 0.7), GroupConfig(max_instances=max_instances))
    group_count = len(groups.is_room)
    assert np.unique(groups.labels).tolist() == list(range(group_count))
    assert group_count <= max_instances
