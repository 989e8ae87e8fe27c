"""Back-projecting a panorama's depth, and detecting its structural planes: walls, floors and ceilings."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gsvln.preprocess.gaussians.initialization import compute_inverse_depth_gradient
from gsvln.preprocess.panorama import CubeFaces

# The inlier threshold on point-to-plane distance grows with the measured depth noise, and with range.
INLIER_DISTANCE_M = 0.012
INLIER_DISTANCE_PER_NOISE = 1.0
INLIER_DISTANCE_PER_RANGE = 0.004
MIN_INLIER_COSINE = 0.85  # between the normals of a point and of its plane, during fitting
# When pixels are assigned to planes, one with a different normal, such as a chair's foot, must lie much closer.
MISALIGNED_COSINE = 0.5
MISALIGNED_PENALTY = 0.7  # in units of the inlier threshold

SMOOTHING_WINDOW_PX = 7
NOISE_QUANTILE = 0.6  # of the differences between the depth and its local mean, which is low enough to exclude edges
MAX_CORRECTION_PER_NOISE = 3.0  # A larger difference is an edge, and is not smoothed.

SAMPLE_STRIDE = 4  # between the pixels that planes are fitted to
MIN_INCIDENCE_COSINE = 0.15  # bounds the surface area of a pixel at a grazing angle
HYPOTHESIS_COUNT = 192
REFINEMENT_STEPS = 2
MIN_HORIZONTAL_NORMAL_Z = 0.7  # |z| of the normal of a floor or a ceiling
MIN_PLANE_AREA_M2 = 2.0
TOP_QUANTILE = 0.97  # of the inliers' heights, as a robust maximum
FLOOR_AREA_PER_HEIGHT = 5  # When selecting the floor, 1 m² of area compensates for 20 cm of height.
MAX_STEP_HEIGHT_M = 0.25  # An upward-facing plane higher above the floor is a bed or a table.
MIN_WALL_HEIGHT_M = 1.75  # A vertical plane that ends lower is the side of a piece of furniture.

Planes = Float[Tensor, "plane 4"]
"""The unit normal n and the offset d of planes n · x + d = 0."""


@dataclass(frozen=True)
class Surfaces:
    """The 3D point, colour and structural plane of every pixel of a cube map."""

    points_m: Float[Tensor, "6 size size 3"]  # world axes, origin at the viewpoint; NaN without depth
    colours: Float[Tensor, "6 size size 3"]
    plane_ids: Int[Tensor, "6 size size"]  # numbered from 1; 0 for a pixel on no structural plane
    planes: Float[Tensor, "1+plane 4"]  # as in `Planes`, indexed by plane id; row 0 is zero
    floor_height_m: float  # −inf if no floor is visible

    @staticmethod
    def from_faces(faces: CubeFaces) -> "Surfaces":
        """Fit structural planes to the depth of `faces`, and assign every pixel to the nearest plane within range."""
        faces, noise_m = _denoise_depth(faces)
        inlier_distance_m = INLIER_DISTANCE_M + INLIER_DISTANCE_PER_NOISE * noise_m
        rays = faces.cameras.compute_rays()  # (6, size, size, 3)
        points_m = rays * faces.depth_m[..., None]
        normals = _estimate_normals(faces)

        # The surface area that a sample of stride × stride pixels represents.
        incidence_cosines = (normals * F.normalize(rays, dim=-1)).sum(-1).abs().clamp(min=MIN_INCIDENCE_COSINE)
        focal_px = rays.shape[1] / 2
        areas_m2 = (SAMPLE_STRIDE * faces.depth_m / focal_px) ** 2 / rays.norm(dim=-1) / incidence_cosines
        tolerances_m = inlier_distance_m + INLIER_DISTANCE_PER_RANGE * points_m.norm(dim=-1, keepdim=True)
        samples = torch.cat([points_m, normals, areas_m2[..., None], tolerances_m], -1)  # (6, size, size, 8)
        samples = samples[:, 1::SAMPLE_STRIDE, 1::SAMPLE_STRIDE].flatten(0, 2)
        samples = samples[samples.isfinite().all(1)]
        planes, floor_height_m = _fit_structural_planes(_Samples(samples[:, :3], samples[:, 3:6], *samples[:, 6:].T))

        is_misaligned = planes[:, :3] @ normals.view(-1, 3).T < MISALIGNED_COSINE  # (plane, pixel)
        residuals = _compute_residuals(planes, points_m.view(-1, 3), tolerances_m.flatten())
        residuals += MISALIGNED_PENALTY * is_misaligned
        # Row 0 holds the inlier threshold, so it is the minimum for outliers and for pixels without depth.
        residuals = F.pad(residuals.nan_to_num(2), (0, 0, 1, 0), value=1)  # (1 + plane, pixel)
        plane_ids = residuals.min(0).indices.view(faces.depth_m.shape)
        return Surfaces(points_m, faces.colour, plane_ids, F.pad(planes, (0, 0, 1, 0)), floor_height_m)

    def to_cpu(self) -> "Surfaces":
        """Return these surfaces with all tensors on the CPU."""
        return Surfaces(
            self.points_m.cpu(), self.colours.cpu(), self.plane_ids.cpu(), self.planes.cpu(), self.floor_height_m
        )


@dataclass(frozen=True)
class _Samples:
    """The surface points to which planes are fitted."""

    points_m: Float[Tensor, "point 3"]
    normals: Float[Tensor, "point 3"]
    areas_m2: Float[Tensor, " point"]
    tolerances_m: Float[Tensor, " point"]  # the inlier threshold on the distance to a plane


def _denoise_depth(faces: CubeFaces) -> tuple[CubeFaces, Float[Tensor, ""]]:
    """Return `faces` with their depth smoothed within its noise, such as quantization steps, and that noise in metres.

    Inverse depth is affine on a plane, so its local mean differs from it only at edges and by noise.
    """
    radius = SMOOTHING_WINDOW_PX // 2
    inverse_depth = F.pad(1 / faces.depth_m, (radius,) * 4, value=torch.nan)
    for window in ((SMOOTHING_WINDOW_PX, 1), (1, SMOOTHING_WINDOW_PX)):
        inverse_depth = F.avg_pool2d(inverse_depth, window, stride=1)
    corrections_m = 1 / inverse_depth - faces.depth_m  # NaN near a hole or a border
    noise_m = corrections_m[:, ::SAMPLE_STRIDE, ::SAMPLE_STRIDE].abs().nanquantile(NOISE_QUANTILE).nan_to_num()
    is_noise = corrections_m.abs() < MAX_CORRECTION_PER_NOISE * noise_m
    return replace(faces, depth_m=faces.depth_m + corrections_m.where(is_noise, 0)), noise_m


def _estimate_normals(faces: CubeFaces) -> Float[Tensor, "6 size size 3"]:
    """Estimate unit normals that face the camera, in world axes.

    On a plane, inverse depth is an affine function of the image coordinates, whose coefficients are the normal.
    """
    inverse_depth = 1 / faces.depth_m
    focal_px = faces.cameras.width / 2
    gradient_x = _blur_gradient(compute_inverse_depth_gradient(inverse_depth, 2)) * focal_px
    gradient_y = _blur_gradient(compute_inverse_depth_gradient(inverse_depth, 1)) * focal_px
    coordinates = (torch.arange(2 * focal_px, device=inverse_depth.device) + 0.5) / focal_px - 1  # in [−1, 1]
    intercept = inverse_depth - gradient_x * coordinates - gradient_y * coordinates[:, None]
    camera_normals = -F.normalize(torch.stack([gradient_x, gradient_y, intercept], -1), dim=-1)
    return camera_normals @ faces.cameras.world_from_camera.mT[:, None]


def _blur_gradient(gradient: Float[Tensor, "6 size size"]) -> Float[Tensor, "6 size size"]:
    return F.avg_pool2d(gradient, kernel_size=3, stride=1, padding=1, count_include_pad=False)


def _compute_residuals(
    planes: Planes, points_m: Float[Tensor, "point 3"], tolerances_m: Float[Tensor, " point"]
) -> Float[Tensor, "plane point"]:
    """Return the point-to-plane distances in units of `tolerances_m`."""
    distances_m = torch.addmm(planes[:, 3:], planes[:, :3], points_m.T).abs_()
    return distances_m.div_(tolerances_m)


def _fit_structural_planes(samples: _Samples) -> tuple[Planes, float]:
    """Return the planes of the walls, floors and ceilings, and the height of the floor."""
    points_m = samples.points_m
    if not len(points_m):
        return points_m.new_zeros(0, 4), -np.inf
    hypotheses = _generate_hypotheses(samples)
    inliers = _find_inliers(hypotheses, samples).float()  # (hypothesis, point)

    # As in sequential RANSAC, repeatedly accept the hypothesis with the largest unassigned inlier area.
    accepted_rows = []
    unassigned_areas_m2 = samples.areas_m2
    while True:
        area_m2, best_index = (inliers @ unassigned_areas_m2).max(0, keepdim=True)
        if area_m2 < MIN_PLANE_AREA_M2:
            break
        inlier_areas_m2 = inliers[best_index][0] * unassigned_areas_m2
        inlier_heights_m = points_m[:, 2].where(inlier_areas_m2 > 0, torch.nan)
        top_height_m = inlier_heights_m.nanquantile(TOP_QUANTILE, keepdim=True, dim=0)
        accepted_rows.append(torch.cat([hypotheses[best_index][0], top_height_m, area_m2]))
        unassigned_areas_m2 = unassigned_areas_m2 - inlier_areas_m2
    accepted = torch.stack(accepted_rows).numpy(force=True) if accepted_rows else np.zeros((0, 6))  # (plane, 6)

    is_upward = accepted[:, 2] > MIN_HORIZONTAL_NORMAL_Z
    top_heights_m = accepted[:, 4]
    floor_scores = accepted[:, 5] - FLOOR_AREA_PER_HEIGHT * top_heights_m  # The floor is large and low.
    floor_height_m = -np.inf
    if is_upward.any():
        floor_height_m = float(top_heights_m[is_upward][floor_scores[is_upward].argmax()])
    is_structural = np.where(
        is_upward,
        top_heights_m < floor_height_m + MAX_STEP_HEIGHT_M,
        top_heights_m > floor_height_m + MIN_WALL_HEIGHT_M,
    )
    return points_m.new_tensor(accepted[is_structural, :4]), floor_height_m


def _generate_hypotheses(samples: _Samples) -> Planes:
    """Initialize horizontal and vertical planes at evenly spaced points, and refit them to their inliers."""
    points_m = samples.points_m
    device = points_m.device
    cumulative_weights = samples.areas_m2.sqrt().cumsum(0)
    quantiles = (torch.arange(HYPOTHESIS_COUNT, device=device) + 0.5) / HYPOTHESIS_COUNT
    anchor_indices = torch.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
    # Snap every normal to the z axis or to the xy plane.
    is_z_axis = torch.arange(3, device=device) == 2
    is_horizontal = samples.normals[anchor_indices, 2:].abs() > MIN_HORIZONTAL_NORMAL_Z  # (hypothesis, 1)
    snapped_normals = F.normalize(samples.normals[anchor_indices] * (is_horizontal == is_z_axis))
    planes = _make_planes(points_m[anchor_indices], snapped_normals)

    outer_products = (points_m[:, :, None] * points_m[:, None]).flatten(1)  # (point, 9)
    for _ in range(REFINEMENT_STEPS):
        weights = F.normalize(_find_inliers(planes, samples) * samples.areas_m2, p=1)  # (hypothesis, point)
        means = weights @ points_m  # (hypothesis, 3)
        covariances = (weights @ outer_products).view(-1, 3, 3) - means[:, :, None] * means[:, None]
        # A step of inverse iteration finds the axis of minimum variance. With few inliers, damping keeps the normal.
        damped_covariances = covariances + 1e-3 * torch.eye(3, device=device)
        refined_normals = F.normalize(torch.linalg.solve_ex(damped_covariances, planes[:, :3]).result)
        planes = _make_planes(means, refined_normals)
    return planes


def _find_inliers(planes: Planes, samples: _Samples) -> Bool[Tensor, "plane point"]:
    """Return which points agree with which planes in both position and normal."""
    is_near = _compute_residuals(planes, samples.points_m, samples.tolerances_m) < 1
    return is_near & (planes[:, :3] @ samples.normals.T > MIN_INLIER_COSINE)


def _make_planes(anchors_m: Float[Tensor, "plane 3"], normals: Float[Tensor, "plane 3"]) -> Planes:
    """Return the planes through `anchors_m` with the unit `normals`."""
    return torch.cat([normals, -(normals * anchors_m).sum(1, keepdim=True)], 1)
