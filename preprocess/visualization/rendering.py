"""Renders stored Gaussians to images, and recolours them by instance, by object or by query confidence.

All rendering is on the CPU, since a few images do not justify compiling gsplat.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, UInt8

from gsvln.preprocess.cameras import Cameras
from gsvln.preprocess.gaussians.backends.projection import BLUR_PX2
from gsvln.preprocess.gaussians.render import render_splats
from gsvln.preprocess.gaussians.splats import Splats
from gsvln.preprocess.query.confidence import MIN_MATCH_CONFIDENCE
from gsvln.preprocess.visualization.scene import select_gaussians
from gsvln.shared.devices import CPU
from gsvln.shared.geometry import VIEW_TAN_HALF_HEIGHT, compute_view_rotation
from gsvln.shared.records import Gaussians
from gsvln.shared.store import Shard

CULLING_MARGIN = np.radians(12)  # Beyond the corners of the image.
TOP_DOWN_ALTITUDE_M = 500.0  # High enough for a nearly orthographic projection.
TOP_DOWN_MAX_SIDE_PX = 1100
TOP_DOWN_MAX_PX_PER_M = 80
MIN_DEPTH_ALPHA = 0.5
PALETTE_SIZE = 4096
MATCH_COLOUR = np.array([1.0, 0.1, 0.45])


@dataclass(frozen=True)
class RenderedImage:
    """An RGB-D image."""

    colour: UInt8[np.ndarray, "height width 3"]
    depth_m: Float[np.ndarray, "height width"]  # Along the optical axis. NaN where the map is empty.


def read_antialiased_gaussians(shard: Shard, viewpoint: str, display_focal_px: float = np.inf) -> Gaussians:
    """Read a viewpoint's Gaussians, dilated by the low-pass filter that they were optimized with.

    Without it, gaps appear between them at resolutions above that of the optimization.

    Args:
        shard: An open shard with Gaussians.
        viewpoint: Viewpoint id.
        display_focal_px: Focal length of the camera that will render them. Its filter is subtracted.
    """
    gaussians = shard.gaussians(viewpoint)
    fit_focal_px = shard.read_settings(Gaussians.tier)["fit"]["face_size"] / 2
    angular_variance = BLUR_PX2 * max(fit_focal_px**-2 - display_focal_px**-2, 0)
    variances_m2 = angular_variance * _compute_squared_ranges(gaussians)[:, None]  # (gaussian, 1)
    return replace(gaussians, scales_m=np.sqrt(gaussians.scales_m**2 + variances_m2))


def render_view(
    gaussians: Gaussians,
    heading: float,
    elevation: float,
    width: int,
    height: int,
    tan_half_height: float = VIEW_TAN_HALF_HEIGHT,
) -> RenderedImage:
    """Render a perspective view from the origin.

    Args:
        gaussians: Gaussians relative to their viewpoint.
        heading: Radians clockwise from +y.
        elevation: Radians above the horizon.
        width: Image width in pixels.
        height: Image height in pixels.
        tan_half_height: Tangent of half the vertical field of view.
    """
    camera = Cameras.from_fov(compute_view_rotation(heading, elevation)[None], tan_half_height, width, height, CPU)
    # Cull Gaussians beside the camera, which the affine projection would spread over the whole image.
    corner_angle = np.arctan(tan_half_height * np.hypot(1, width / height))
    max_angle = min(corner_angle + CULLING_MARGIN, np.pi / 2)
    depths_m = gaussians.means_m @ camera.world_from_camera[0, :, 2].numpy()  # (gaussian,)
    is_visible = depths_m > np.cos(max_angle) * np.sqrt(_compute_squared_ranges(gaussians))
    return _render_image(select_gaussians(gaussians, is_visible), camera)


def render_panorama(gaussians: Gaussians, width: int) -> UInt8[np.ndarray, "height width 3"]:
    """Render `gaussians` to an equirectangular strip `width` pixels wide: headings 0 to 360°, elevations ±45°."""
    face_width = width // 4
    face_height = round(width / 4 * 2**0.5)  # Reaches an elevation of 45° at the left and right edges too.
    faces = [
        render_view(gaussians, (face + 0.5) * np.pi / 2, 0, face_width, face_height, face_height / face_width).colour
        for face in range(4)
    ]
    pixels = torch.from_numpy(np.hstack(faces)).permute(2, 0, 1).float()  # (3, face_height, 4 * face_width)

    # Sampling coordinates in [-1, 1] over the four faces side by side.
    angles = ((np.arange(face_width) + 0.5) / face_width - 0.5) * np.pi / 2
    x = np.concatenate([(np.tan(angles) + 1) / 4 + face / 2 - 1 for face in range(4)])  # (width,)
    y = np.tan(angles)[:, None] / np.tile(np.cos(angles), 4) * face_width / face_height  # (height, width)
    grid = torch.tensor(np.stack(np.broadcast_arrays(x, y), -1), dtype=torch.float32)  # (height, width, 2)
    panorama = F.grid_sample(pixels[None], grid[None], padding_mode="border", align_corners=False)
    return panorama[0].permute(1, 2, 0).round().byte().numpy()


def render_top_down(
    gaussians: Gaussians, low_m: Float[np.ndarray, "2"], high_m: Float[np.ndarray, "2"], z_m: float
) -> RenderedImage:
    """Render a floor plan on a white background, with +y pointing up.

    Args:
        gaussians: Gaussians in the world frame.
        low_m: Minimum x and y of the rendered area.
        high_m: Maximum x and y of the rendered area.
        z_m: The height at which those bounds are exact.
    """
    size_m = high_m - low_m
    px_per_m = min(TOP_DOWN_MAX_SIDE_PX / size_m.max(), TOP_DOWN_MAX_PX_PER_M)
    width, height = np.ceil(size_m * px_per_m).astype(int).tolist()
    rotation = compute_view_rotation(0.0, -np.pi / 2)
    camera = Cameras.from_fov(rotation[None], size_m[1] / 2 / TOP_DOWN_ALTITUDE_M, width, height, CPU)
    x_m, y_m = ((low_m + high_m) / 2).tolist()
    camera = replace(camera, position_m=(x_m, y_m, z_m + TOP_DOWN_ALTITUDE_M))
    return _render_image(gaussians, camera, background=1.0)


def colour_by_instance(gaussians: Gaussians) -> Gaussians:
    """Return `gaussians` with a fixed pseudorandom colour per instance."""
    return replace(gaussians, colours=_lookup_palette(gaussians.instance_ids))


def colour_by_object(gaussians: Gaussians, object_ids: Int[np.ndarray, " instance"]) -> Gaussians:
    """Return `gaussians` with a fixed pseudorandom colour per object, given the `object_ids` of the instances."""
    return replace(gaussians, colours=_lookup_palette(object_ids[gaussians.instance_ids]))


def colour_by_confidence(gaussians: Gaussians, confidences: Float[np.ndarray, " instance"]) -> Gaussians:
    """Return `gaussians` in greyscale, with good matches highlighted in proportion to their `confidences`."""
    weights = (confidences * (confidences >= MIN_MATCH_CONFIDENCE))[gaussians.instance_ids, None]  # (gaussian, 1)
    grey = gaussians.colours.mean(1, keepdims=True)
    return replace(gaussians, colours=(grey + weights * (MATCH_COLOUR - grey)).astype(np.float32))


def _compute_squared_ranges(gaussians: Gaussians) -> Float[np.ndarray, " gaussian"]:
    return np.einsum("gi,gi->g", gaussians.means_m, gaussians.means_m)


def _lookup_palette(ids: Int[np.ndarray, " gaussian"]) -> Float[np.ndarray, "gaussian 3"]:
    palette = np.random.default_rng(0).uniform(0.15, 1, (PALETTE_SIZE, 3)).astype(np.float32)
    return palette[ids % PALETTE_SIZE]


def _render_image(gaussians: Gaussians, camera: Cameras, background: float = 0.0) -> RenderedImage:
    rendering = render_splats(Splats.from_record(gaussians, CPU), camera)
    colour = (rendering.colours[0] + background * (1 - rendering.alpha[0, ..., None])).clamp(0, 1)  # (height, width, 3)
    depth_m = rendering.depth_m.where(rendering.alpha > MIN_DEPTH_ALPHA, torch.nan)[0]  # (height, width)
    return RenderedImage((255 * colour).round().byte().numpy(), depth_m.numpy())
