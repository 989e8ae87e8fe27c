"""Initializes Gaussians by back-projecting an RGB-D panorama (equations 1 and 2)."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from gsvln.preprocess.config import SeedConfig
from gsvln.preprocess.gaussians.splats import Splats
from gsvln.preprocess.gaussians.superpixels import DEPTH_EDGE_THRESHOLD, compute_cell_coordinates, compute_superpixels
from gsvln.preprocess.panorama import CubeFaces
from gsvln.shared.rotations import to_quaternions

INITIAL_OPACITY = 0.9
SCALE_MULTIPLIER = 1.9  # a Gaussian's standard deviation over its superpixel's: enough overlap to leave no gaps
THICKNESS_RATIO = 0.1  # a flat Gaussian's scale along its normal over its smaller in-plane scale
R2_INCREMENTS = (0.7548776662, 0.5698402910)  # of the R2 low-discrepancy sequence


def initialize_gaussians(
    faces: CubeFaces, labels: Int[Tensor, "6 size size"], config: SeedConfig
) -> tuple[Splats, Int[Tensor, " gaussian"]]:
    """Initialize Gaussians on the pixels that have valid depth.

    Args:
        faces: Colour and depth of the cube faces, and their cameras.
        labels: The instance index of every pixel.
        config: The number of Gaussians and their placement.

    Returns:
        The Gaussians, and the instance index of every Gaussian.
    """
    if config.placement == "adaptive" and faces.depth_m.isfinite().any():
        splats, pixel_indices = _initialize_from_superpixels(faces, labels, config)
    else:
        splats, pixel_indices = _initialize_uniformly(faces, config.gaussians)
    return splats, labels.flatten()[pixel_indices]


def _initialize_uniformly(faces: CubeFaces, max_count: int) -> tuple[Splats, Int[Tensor, " gaussian"]]:
    """Return isotropic Gaussians on up to `max_count` evenly spaced pixels, and those pixels' indices."""
    size = faces.depth_m.shape[-1]
    flat_depth_m = faces.depth_m.flatten()
    pixel_indices = flat_depth_m.isfinite().nonzero()[:, 0]
    spacing_px = max(len(pixel_indices) / max_count, 1) ** 0.5

    # Any prefix of the pixels, ranked by a low-discrepancy dither pattern, is evenly spaced.
    dither = (pixel_indices % size * R2_INCREMENTS[0] + pixel_indices // size % size * R2_INCREMENTS[1]) % 1
    pixel_indices = pixel_indices[dither.argsort(stable=True)[:max_count]]
    depth_m = flat_depth_m[pixel_indices, None]  # (gaussian, 1)
    splats = Splats(
        means_m=faces.cameras.compute_rays().view(-1, 3)[pixel_indices] * depth_m,
        scales_m=(0.6 * spacing_px * depth_m / (size / 2)).repeat(1, 3),
        rotations=F.pad(torch.ones_like(depth_m), (0, 3)),  # the identity quaternion
        opacities=torch.full_like(depth_m[:, 0], INITIAL_OPACITY),
        colours=faces.colour.view(-1, 3)[pixel_indices],
    )
    return splats, pixel_indices


def _initialize_from_superpixels(
    faces: CubeFaces, labels: Int[Tensor, "6 size size"], config: SeedConfig
) -> tuple[Splats, Int[Tensor, " gaussian"]]:
    """Return one flat Gaussian per superpixel, and the index of one pixel of that superpixel.

    The Gaussian is the superpixel's covariance ellipse in the image, back-projected onto its least-squares plane.
    """
    size = labels.shape[-1]
    superpixels = compute_superpixels(faces, labels, config)
    pixel_indices = superpixels.pixel_indices

    # Average the moments over every superpixel. The inverse depth w of a plane is linear in the image's x and y.
    inverse_depth = 1 / faces.depth_m
    depth_terms = torch.stack(
        [
            inverse_depth,
            compute_inverse_depth_gradient(inverse_depth, 2),
            compute_inverse_depth_gradient(inverse_depth, 1),
        ],
        -1,
    )
    attributes = torch.cat([depth_terms, faces.cameras.compute_rays(), faces.colour], -1)  # (6, size, size, 9)
    attributes = attributes.view(-1, 9)[pixel_indices].T  # (9, pixel)
    x, y = compute_cell_coordinates(pixel_indices, size)
    w = attributes[0]
    moments = torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y, x * w, y * w, *attributes])
    sums = superpixels.sum_values(moments)  # (17, gaussian)
    averages = sums[1:] / sums[0]
    x, y, xx, xy, yy, xw, yw, w, dw_dx, dw_dy = averages[:10]
    rays = averages[10:13].T  # (gaussian, 3)
    colours = averages[13:].T

    # Regress w on x and y. A pixel is a unit square with variance 1/12 and a depth gradient, so the regression
    # is well-posed even for a superpixel that is one pixel wide.
    cov_xx = xx - x * x + 1 / 12
    cov_xy = xy - x * y
    cov_yy = yy - y * y + 1 / 12
    cov_xw = xw - x * w + dw_dx / 12
    cov_yw = yw - y * w + dw_dy / 12
    determinant = cov_xx * cov_yy - cov_xy * cov_xy
    slopes = torch.stack([cov_yy * cov_xw - cov_xy * cov_yw, cov_xx * cov_yw - cov_xy * cov_xw], -1)
    slopes = slopes / determinant[:, None]  # (gaussian, 2)
    relative_slopes = (slopes / w[:, None]).clamp(-DEPTH_EDGE_THRESHOLD, DEPTH_EDGE_THRESHOLD)

    # The plane's tangents are the derivatives of the point `ray / w` with respect to x and y.
    last_pixel_indices = pixel_indices.new_zeros(superpixels.count)
    last_pixel_indices.scatter_reduce_(0, superpixels.assignments, pixel_indices, "amax")
    face_indices = last_pixel_indices // size**2
    ray_jacobians = faces.cameras.world_from_camera[face_indices, :, :2] / (size / 2)  # (gaussian, 3, 2)
    tangents = (ray_jacobians - rays[:, :, None] * relative_slopes[:, None]) / w[:, None, None]
    tangent_x, tangent_y = tangents.unbind(-1)  # (gaussian, 3)

    # Map the Cholesky factor of the 2D covariance through the tangents.
    std_x = cov_xx.sqrt()[:, None]
    residual_std_y = (cov_yy - cov_xy * cov_xy / cov_xx).sqrt()[:, None]
    scales_m, rotations = _compute_principal_axes(
        tangent_x * std_x + tangent_y * cov_xy[:, None] / std_x, tangent_y * residual_std_y
    )
    splats = Splats(
        means_m=rays / w[:, None],
        scales_m=SCALE_MULTIPLIER * scales_m,
        rotations=rotations,
        opacities=torch.full_like(w, INITIAL_OPACITY),
        colours=colours.contiguous(),
    )
    return splats, last_pixel_indices


def compute_inverse_depth_gradient(
    inverse_depth: Float[Tensor, "6 size size"], dim: int
) -> Float[Tensor, "6 size size"]:
    """Differentiate `inverse_depth` along `dim`, per pixel, without crossing depth discontinuities.

    Returns:
        The mean of those of the backward and forward differences that stay on one surface, or 0 if neither does.
    """
    padding = torch.full_like(inverse_depth.narrow(dim, 0, 1), torch.nan)
    differences = torch.stack(
        [inverse_depth.diff(dim=dim, prepend=padding), inverse_depth.diff(dim=dim, append=padding)]
    )
    is_same_surface = differences.abs() < DEPTH_EDGE_THRESHOLD * inverse_depth
    return differences.where(is_same_surface, torch.nan).nanmean(0).nan_to_num()


def _compute_principal_axes(
    u: Float[Tensor, "gaussian 3"], v: Float[Tensor, "gaussian 3"]
) -> tuple[Float[Tensor, "gaussian 3"], Float[Tensor, "gaussian 4"]]:
    """Return the scales and quaternions of the flat Gaussians with covariance u·uᵀ + v·vᵀ."""
    angle = torch.atan2(2 * (u * v).sum(-1), (u * u - v * v).sum(-1))[:, None] / 2
    major_axis = u * angle.cos() + v * angle.sin()
    minor_axis = v * angle.cos() - u * angle.sin()
    minor_scale = minor_axis.norm(dim=-1)
    scales = torch.stack([major_axis.norm(dim=-1), minor_scale, THICKNESS_RATIO * minor_scale], -1)
    major_axis = F.normalize(major_axis)
    minor_axis = F.normalize(minor_axis)
    normal = major_axis.cross(minor_axis, dim=-1)
    return scales, to_quaternions(torch.stack([major_axis, minor_axis, normal], -1))
