"""Initialization, optimization and pooling of Gaussians, on a synthetic room with known geometry."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from gsvln.preprocess.config import FitConfig, MapConfig, SeedConfig
from gsvln.preprocess.gaussians.initialization import initialize_gaussians
from gsvln.preprocess.gaussians.losses import Ssim
from gsvln.preprocess.gaussians.superpixels import DEPTH_EDGE_THRESHOLD, compute_superpixels
from gsvln.preprocess.pooling import Semantics, pool
from gsvln.preprocess.semantics.grouping.groups import describe_groups
from gsvln.shared.records import SCENE_GEOMETRY, VIEW_GEOMETRY
from gsvln.shared.rotations import to_rotation_matrices
from tests.helpers.synthetic import build_map_from_groups, make_box_room

FACE_SIZE = 96
CONFIG = MapConfig(seed=SeedConfig(gaussians=4000), fit=FitConfig(face_size=FACE_SIZE, steps=20))
FLOOR_LABEL = 2
POSITIVE_X_WALL_LABEL = 3
CEILING_LABEL = 5
WALL_VIEWS = [12, 15, 18, 21]  # the horizontal views towards +y, +x, −y and −x


def build_map(panorama, labels, config=CONFIG, device="cpu"):
    """Build a map with the ground-truth `labels` as groups and one-hot vectors as embeddings."""
    panorama = panorama.to(torch.device(device))
    groups = describe_groups(labels.to(device), panorama.get_cube_cameras(config.fit.face_size))
    one_hot = torch.eye(40, device=device)
    return build_map_from_groups(panorama, groups, one_hot[:36], one_hot[: len(groups)], config)


@pytest.fixture(scope="module")
def room_map():
    panorama, labels = make_box_room(FitConfig().face_size)
    return build_map(panorama, labels, MapConfig())


@given(st.integers(0, 1000))
def test_no_superpixel_spans_two_instances_or_a_depth_discontinuity(seed):
    generator = torch.Generator().manual_seed(seed)
    depth_noise, hole_noise, label_noise = F.interpolate(torch.rand(3, 6, 7, 7, generator=generator), 32)
    panorama, _ = make_box_room(32)
    faces = panorama.resample_faces(32)
    faces = replace(faces, depth_m=(faces.depth_m * (1 + depth_noise)).where(hole_noise > 0.1, torch.nan))
    labels = (4 * label_noise).long()

    superpixels = compute_superpixels(faces, labels, SeedConfig(2000))

    index_image = torch.full_like(labels, -1)
    index_image.view(-1)[superpixels.pixel_indices] = superpixels.assignments
    assert ((index_image >= 0) == faces.depth_m.isfinite()).all()
    superpixel_label_pairs = superpixels.assignments * 4 + labels.flatten()[superpixels.pixel_indices]
    assert len(superpixel_label_pairs.unique()) == superpixels.count
    assert superpixels.count <= 2000
    for dim in (1, 2):
        is_depth_edge = faces.depth_m.log().diff(dim=dim).abs() > DEPTH_EDGE_THRESHOLD
        assert (index_image.diff(dim=dim)[is_depth_edge] != 0).all()


def test_initial_gaussians_align_with_the_surface_and_are_denser_on_texture():
    panorama, labels = make_box_room(FACE_SIZE)
    panorama.colour[labels == CEILING_LABEL] = 200  # The ceiling becomes uniform, and the floor stays textured.
    splats, instance_ids = initialize_gaussians(panorama.resample_faces(FACE_SIZE), labels, CONFIG.seed)
    is_floor = instance_ids == FLOOR_LABEL
    assert splats.means_m[is_floor, 2].numpy() == pytest.approx(-1.4, abs=0.005)
    assert to_rotation_matrices(splats.rotations)[is_floor, 2, 2].abs().median() > 0.999
    assert is_floor.sum() > 2 * (instance_ids == CEILING_LABEL).sum()


@pytest.mark.parametrize("placement", ["adaptive", "even"])
def test_optimization_raises_psnr_and_does_not_increase_depth_error(placement):
    panorama, labels = make_box_room(FACE_SIZE)
    config = replace(CONFIG, seed=replace(CONFIG.seed, placement=placement))
    initial_quality = build_map(panorama, labels, replace(config, fit=replace(config.fit, steps=0))).quality
    final_quality = build_map(panorama, labels, config).quality
    assert final_quality["psnr"] > initial_quality["psnr"] + 3
    assert final_quality["depth_error_m"] <= initial_quality["depth_error_m"]


def test_ssim_equals_its_definition():
    x, y = torch.rand(2, 3, 1, 30, 30, generator=torch.Generator().manual_seed(0))
    kernel_1d = (-((torch.arange(11.0) - 5) ** 2) / 4.5).softmax(0)
    kernel = (kernel_1d[:, None] * kernel_1d)[None, None]
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = (F.conv2d(image, kernel) for image in (x, y, x * x, y * y, x * y))
    luminance = (2 * mean_x * mean_y + 1e-4) / (mean_x**2 + mean_y**2 + 1e-4)
    structure = (2 * (mean_xy - mean_x * mean_y) + 9e-4) / (mean_xx + mean_yy - mean_x**2 - mean_y**2 + 9e-4)
    expected = (luminance * structure).mean()
    assert float(Ssim(y, stride=1).compute_similarity(x)) == pytest.approx(float(expected), abs=1e-5)


def test_tokens_recover_the_room_geometry(room_map):
    scene = dict(zip(SCENE_GEOMETRY, room_map.tokens.scene_geometry, strict=True))
    assert scene["floor_m"] == pytest.approx(-1.4, abs=0.03)
    assert scene["ceiling_m"] == pytest.approx(1.2, abs=0.03)
    assert scene["measured_share"] > 0.95
    views = dict(zip(VIEW_GEOMETRY, room_map.tokens.view_geometry.T, strict=True))
    assert views["free_space_m"][WALL_VIEWS] == pytest.approx([2.5, 4, 3, 2], abs=0.1)
    assert views["floor_rise_near_m"] == pytest.approx(0, abs=0.04)
    assert room_map.tokens.view_features[WALL_VIEWS].argmax(1).tolist() == [4, 3, 1, 0]


def test_view_tokens_report_a_lowered_floor_only_in_its_direction(room_map):
    means_m = room_map.gaussians.means_m.copy()
    is_lowered = (room_map.gaussians.instance_ids == FLOOR_LABEL) & (means_m[:, 0] > 1.5)
    means_m[is_lowered, 2] -= 0.5
    tokens = pool(replace(room_map.gaussians, means_m=means_m), Semantics.of(room_map.tokens))
    floor_rises_m = tokens.view_geometry[:, VIEW_GEOMETRY.index("floor_rise_middle_m")]
    assert floor_rises_m[[15, 18]] == pytest.approx([-0.5, 0], abs=0.05)


def test_an_instance_without_depth_has_a_direction_and_no_centre():
    panorama, labels = make_box_room(FACE_SIZE)
    panorama.range_m[labels == POSITIVE_X_WALL_LABEL] = torch.nan
    viewpoint_map = build_map(panorama, labels)
    tokens = viewpoint_map.tokens
    assert np.linalg.norm(viewpoint_map.gaussians.means_m, axis=1).min() > 1
    assert np.isnan(tokens.instance_centres_m).any(1).tolist() == [False, False, False, True, False, False]
    assert tokens.instance_directions[POSITIVE_X_WALL_LABEL, 0] > 0.95
    assert tokens.view_features[15, POSITIVE_X_WALL_LABEL] > 0.5


def test_coverage_is_the_fraction_of_directions_with_depth():
    panorama, labels = make_box_room(FACE_SIZE)
    panorama.range_m[[0, 5]] = torch.nan
    assert build_map(panorama, labels).quality["coverage"] == pytest.approx(4 / 6)


def test_a_panorama_without_depth_has_tokens_and_no_gaussians():
    panorama, labels = make_box_room(FACE_SIZE)
    viewpoint_map = build_map(replace(panorama, range_m=panorama.range_m * torch.nan), labels)
    assert len(viewpoint_map.gaussians.means_m) == 0
    assert viewpoint_map.quality["psnr"] is None
    assert viewpoint_map.quality["coverage"] == 0
    assert np.isfinite(viewpoint_map.tokens.view_features).all()


@pytest.mark.gpu
def test_cpu_and_gpu_build_equivalent_maps():
    pytest.importorskip("numba")
    panorama, labels = make_box_room(FACE_SIZE)
    cpu_map = build_map(panorama, labels, device="cpu")
    gpu_map = build_map(panorama, labels, device="cuda")
    assert gpu_map.quality["psnr"] == pytest.approx(cpu_map.quality["psnr"], abs=0.5)
    assert gpu_map.tokens.view_features == pytest.approx(cpu_map.tokens.view_features, abs=0.03)
