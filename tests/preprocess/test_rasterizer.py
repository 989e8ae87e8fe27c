"""Both rasterizer backends against the dense reference, in values and gradients."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gsvln.preprocess.gaussians.backends.projection import project_gaussians
from gsvln.preprocess.gaussians.render import rasterize_splats
from gsvln.shared.rotations import to_quaternions, to_rotation_matrices
from tests.helpers.reference_rasterizer import (
    assert_gradients_close,
    assert_relative_error,
    compute_gradients,
    make_random_scene,
    rasterize_reference,
)

SEEDS = st.integers(0, 10_000)


@given(SEEDS, st.integers(3, 6))
def test_cpu_backend_matches_the_reference_in_values_and_gradients(seed, channel_count):
    splats, cameras = make_random_scene(seed, channel_count=channel_count)
    actual = rasterize_splats(splats, cameras)
    expected = rasterize_reference(splats, cameras)
    assert_relative_error(actual, expected, 2e-4)
    assert_gradients_close(compute_gradients(actual, splats), compute_gradients(expected, splats), 5e-3)


@given(SEEDS)
def test_projection_matches_gsplat_and_culls_no_visible_gaussian(seed):
    from gsplat.cuda._torch_impl import _fully_fused_projection, _quat_scale_to_covar_preci

    splats, cameras = make_random_scene(seed)
    covariances, _ = _quat_scale_to_covar_preci(splats.rotations, splats.scales_m, compute_preci=False)
    radii, centres_px, depths_m, conics, _ = _fully_fused_projection(
        splats.means_m, covariances, cameras.extrinsics, cameras.intrinsics, cameras.width, cameras.height
    )
    projected = project_gaussians(splats, cameras)
    pairs = (projected.camera_indices, projected.gaussian_indices)
    assert_relative_error(projected.centres_px, centres_px[pairs], 1e-3)
    assert_relative_error(projected.depths_m, depths_m[pairs], 1e-3)
    assert_relative_error(projected.conics, conics[pairs], 1e-3)

    radii[pairs] = 0  # Only the culled pairs keep a radius. gsplat rounds radii up, hence the margin of 1 below.
    size = torch.tensor([cameras.width, cameras.height])
    overlaps_image = (centres_px + radii - 1 > 0) & (centres_px - radii + 1 < size) & (radii > 0)
    assert not overlaps_image.all(-1).any()


def test_an_empty_scene_rasterizes_to_zeros():
    splats, cameras = make_random_scene(0, gaussian_count=0)
    assert not rasterize_splats(splats, cameras).any()


@given(SEEDS)
def test_rotation_matrices_round_trip_through_quaternions(seed):
    splats, _ = make_random_scene(seed)
    matrices = to_rotation_matrices(splats.rotations)
    torch.testing.assert_close(to_rotation_matrices(to_quaternions(matrices)), matrices)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_gpu_backend_matches_the_reference(seed):
    cpu_splats, cpu_cameras = make_random_scene(seed)
    gpu_splats, gpu_cameras = make_random_scene(seed, device="cuda")
    actual = rasterize_splats(gpu_splats, gpu_cameras)
    expected = rasterize_reference(cpu_splats, cpu_cameras)
    assert_relative_error(actual.cpu(), expected, 2e-3)
    assert_gradients_close(compute_gradients(actual, gpu_splats), compute_gradients(expected, cpu_splats), 2e-2)


@pytest.mark.gpu
def test_cpu_backend_matches_the_gpu_backend():
    pytest.importorskip("numba")
    cpu_splats, cpu_cameras = make_random_scene(9, gaussian_count=2000)
    gpu_splats, gpu_cameras = make_random_scene(9, gaussian_count=2000, device="cuda")
    actual = rasterize_splats(cpu_splats, cpu_cameras)
    expected = rasterize_splats(gpu_splats, gpu_cameras)
    assert_relative_error(actual, expected.cpu(), 2e-3)
    assert_gradients_close(compute_gradients(actual, cpu_splats), compute_gradients(expected, gpu_splats), 2e-2)
