"""Projects 3D Gaussians to 2D Gaussians for the CPU rasterizer, with gsplat's conventions."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from gsvln.preprocess.cameras import Cameras
from gsvln.preprocess.gaussians.splats import Splats
from gsvln.shared.rotations import to_rotation_matrices

NEAR_PLANE_M = 0.01
BLUR_PX2 = 0.3  # variance added to every 2D covariance: gsplat's `eps2d`
CUTOFF_STDS = 3.33  # standard deviations at which even an opaque Gaussian has alpha < 1/255
FRUSTUM_MARGIN = 1.3  # The Jacobian is evaluated within this multiple of the image's half-extent.


@dataclass(frozen=True)
class ProjectedGaussians:
    """One 2D Gaussian per pair of a camera and a potentially visible Gaussian, sorted by increasing depth."""

    camera_indices: Int[Tensor, " pair"]
    gaussian_indices: Int[Tensor, " pair"]
    centres_px: Float[Tensor, "pair 2"]
    conics: Float[Tensor, "pair 3"]  # xx, xy and yy of the inverse covariance
    depths_m: Float[Tensor, " pair"]


def project_gaussians(splats: Splats, cameras: Cameras) -> ProjectedGaussians:
    """Project `splats` into `cameras`, differentiably, with the local affine approximation of EWA splatting."""
    means_m = splats.means_m - splats.means_m.new_tensor(cameras.position_m)
    max_scales_m = splats.scales_m.detach().amax(-1)
    camera_indices, gaussian_indices = _find_visible_pairs(means_m.detach(), max_scales_m, cameras)

    # One product rotates the mean (column 0) and the three scaled axes (columns 1 to 3).
    axes = to_rotation_matrices(splats.rotations) * splats.scales_m[:, None]
    world_vectors = torch.cat([means_m[:, :, None], axes], -1).index_select(0, gaussian_indices)  # (pair, 3, 4)
    camera_vectors = cameras.world_from_camera.mT[camera_indices] @ world_vectors
    # Elementwise arithmetic is fastest with the pairs along the last dimension.
    x, y, z = camera_vectors.permute(1, 2, 0).contiguous().unbind()  # (4, pair)
    focal_px = cameras.focal_px[camera_indices]
    depths_m = z[0]

    centres_px = []
    jacobian_axes = []
    for lateral, size in ((x, cameras.width), (y, cameras.height)):
        tangent = lateral[0] / depths_m
        max_tangent = FRUSTUM_MARGIN * size / 2 / focal_px
        centres_px.append(focal_px * tangent + size / 2)
        jacobian_axes.append((lateral[1:] - tangent.clamp(-max_tangent, max_tangent) * z[1:]) * (focal_px / depths_m))
    axes_x, axes_y = jacobian_axes  # (3, pair)

    cov_xx = (axes_x * axes_x).sum(0) + BLUR_PX2
    cov_xy = (axes_x * axes_y).sum(0)
    cov_yy = (axes_y * axes_y).sum(0) + BLUR_PX2
    adjugates = torch.stack([cov_yy, -cov_xy, cov_xx], -1)
    determinants = (cov_xx * cov_yy - cov_xy * cov_xy).clamp(min=1e-10)
    conics = adjugates / determinants[:, None]
    return ProjectedGaussians(camera_indices, gaussian_indices, torch.stack(centres_px, -1), conics, depths_m)


def _find_visible_pairs(
    means_m: Float[Tensor, "gaussian 3"], max_scales_m: Float[Tensor, " gaussian"], cameras: Cameras
) -> tuple[Int[Tensor, " pair"], Int[Tensor, " pair"]]:
    """Return camera and Gaussian indices sorted by depth. Only pairs that cannot cover any pixel are culled."""
    x, y, z = (cameras.world_from_camera.mT @ means_m.T).unbind(1)  # (camera, gaussian)
    focal_px = cameras.focal_px[:, None]
    blur_tangent = CUTOFF_STDS * BLUR_PX2**0.5 / focal_px
    is_visible = z > NEAR_PLANE_M
    for lateral, size in ((x, cameras.width), (y, cameras.height)):
        tan_half_fov = size / 2 / focal_px
        max_std_m = max_scales_m * (1 + (FRUSTUM_MARGIN * tan_half_fov) ** 2).sqrt()
        is_visible &= lateral.abs() < z * (tan_half_fov + blur_tangent) + CUTOFF_STDS * max_std_m
    camera_indices, gaussian_indices = is_visible.nonzero(as_tuple=True)
    order = z[camera_indices, gaussian_indices].argsort(stable=True)
    return camera_indices[order], gaussian_indices[order]
