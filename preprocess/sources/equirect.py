"""Resamples equirectangular colour and depth images onto the cube faces of a panorama."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Num
from torch import Tensor

from gsvln.preprocess.cameras import make_cube_cameras
from gsvln.preprocess.config import CAPTURE_UNITS_PER_M, DepthKind
from gsvln.preprocess.panorama import FACE_SIZE, Panorama
from gsvln.preprocess.sources.captures import find_colour_names, find_depth_names
from gsvln.preprocess.sources.files import ScanFiles
from gsvln.preprocess.sources.images import (
    decode_colour,
    decode_equirect_depth,
    get_default_units_per_m,
    is_float_format,
    validate_not_black,
)
from gsvln.preprocess.sources.poses.conventions import compute_range_factors
from gsvln.preprocess.sources.poses.heights import measure_heights
from gsvln.shared.errors import UserError

EQUIRECT_WIDTH = 4 * FACE_SIZE
MAX_RANGE_M = 1000  # Renderers write larger values for the sky.
INTERPOLATION_TOLERANCE = 0.02  # A larger relative deviation from the nearest pixel indicates a depth edge or a hole.
HEIGHT_CHECK_STRIDE = 8


def read_equirect(
    files: ScanFiles,
    viewpoint: str,
    world_from_camera: Float[np.ndarray, "4 4"],
    units_per_m: float | None = None,
    skip_corrupt_depth: bool = False,
    depth_kind: DepthKind = "range",
) -> tuple[Panorama, list[str]]:
    """Decode the colour and range of one viewpoint.

    Args:
        files: The building's files.
        viewpoint: The viewpoint's id.
        world_from_camera: Its pose.
        units_per_m: The depth unit. None assumes the file type's default, and validates it by the camera height.
        skip_corrupt_depth: Treat an undecodable depth image as unmeasured instead of raising `UserError`.
        depth_kind: The distance that the depth image measures.

    Returns:
        The panorama, and the name of the depth image if it was skipped.
    """
    panorama = read_equirect_colour(files, viewpoint, world_from_camera)
    depth_name = _get_single_name(files, find_depth_names(files, viewpoint))
    content = files.read_bytes(depth_name)
    skipped_names = []
    try:
        depth = decode_equirect_depth(files, depth_name, content)
    except UserError as error:
        if not skip_corrupt_depth:
            raise UserError(f"{error} To map only its colour, use `gsvln maps --skip-corrupt-depth`.") from error
        depth = np.zeros((1, 2), np.uint16)
        skipped_names.append(depth_name)
    depth_m = depth / np.float32(units_per_m or get_default_units_per_m(depth_name))
    range_m = _resample_range_m(depth_m, depth_kind)
    if units_per_m is None:
        _validate_camera_height(files, depth_name, replace(panorama, range_m=range_m))
    return replace(panorama, range_m=range_m.where(range_m < MAX_RANGE_M, torch.nan)), skipped_names


def read_equirect_colour(files: ScanFiles, viewpoint: str, world_from_camera: Float[np.ndarray, "4 4"]) -> Panorama:
    """Decode the colour image of `viewpoint`, at the pose `world_from_camera`, without reading depth."""
    name = _get_single_name(files, find_colour_names(files, viewpoint))
    colour = decode_colour(files, name, EQUIRECT_WIDTH, EQUIRECT_WIDTH // 2)
    validate_not_black(files, name, colour)
    return Panorama.from_colour(_resample_to_cube(colour, "bilinear").round().byte(), world_from_camera[:3, :3])


def _get_single_name(files: ScanFiles, names: list[str]) -> str:
    if len(names) > 1:
        raise UserError(f"scan {files.scan} has both {names[0]} and {names[1]}. Keep only the one to be mapped.")
    return names[0]


def _resample_range_m(
    depth_m: Float[np.ndarray, "height width"], depth_kind: DepthKind
) -> Float[Tensor, "6 size size"]:
    """Interpolate bilinearly within surfaces, and by nearest neighbour across depth edges. Holes become NaN."""
    nearest_m = _resample_to_cube(depth_m[..., None], "nearest")[..., 0]
    bilinear_m = _resample_to_cube(depth_m[..., None], "bilinear")[..., 0]
    is_smooth = (bilinear_m - nearest_m).abs() < INTERPOLATION_TOLERANCE * nearest_m
    face_depth_m = bilinear_m.where(is_smooth, nearest_m).where(nearest_m > 0, torch.nan)
    directions = F.normalize(_compute_cube_rays(), dim=-1)
    return face_depth_m * torch.from_numpy(compute_range_factors(directions.numpy(), depth_kind))


def _validate_camera_height(files: ScanFiles, depth_name: str, panorama: Panorama) -> None:
    """Detect a wrong depth unit, which no file records, from the distance to the floor.

    The limits are wide, since furniture may hide much of the floor and a stairwell may lie below it.
    """
    samples = slice(HEIGHT_CHECK_STRIDE // 2, None, HEIGHT_CHECK_STRIDE)
    directions = F.normalize(panorama.get_cube_cameras(FACE_SIZE // HEIGHT_CHECK_STRIDE).compute_rays(), dim=-1)
    points_m = directions * panorama.range_m[:, samples, samples, None]
    heights = measure_heights([points_m.numpy()])
    if heights.has_unusual_floor:
        unit = "metres" if is_float_format(depth_name) else "millimetres"
        raise UserError(
            f"scan {files.scan}: read as {unit}, {depth_name} puts the floor {heights.median_floor_m:.2f} m below the "
            f"camera, so its unit may differ. State it with --depth-units-per-m: {CAPTURE_UNITS_PER_M} for "
            "millimetres, 1 for metres, 4000 for Matterport3D's."
        )


def _compute_cube_rays() -> Float[Tensor, "6 size size 3"]:
    return make_cube_cameras(np.eye(3), FACE_SIZE, torch.device("cpu")).compute_rays()


def _resample_to_cube(
    image: Num[np.ndarray, "height width channel"], mode: str
) -> Float[Tensor, "6 size size channel"]:
    width = image.shape[1]
    wrapped = np.pad(image, ((0, 0), (1, 1), (0, 0)), "wrap")  # Interpolation must cross the seam at ±180°.
    pixels = torch.from_numpy(wrapped).float().permute(2, 0, 1)  # channel, height, width + 2
    x, y, z = _compute_cube_rays().unbind(-1)
    grid_x = torch.atan2(x, z) / torch.pi * width / (width + 2)
    grid_y = torch.atan2(y, torch.hypot(x, z)) * 2 / torch.pi
    grid = torch.stack([grid_x, grid_y], -1).flatten(0, 1)  # 6 * size, size, 2
    faces = F.grid_sample(pixels[None], grid[None], mode, "border", align_corners=False)[0]  # channel, 6 * size, size
    return faces.permute(1, 2, 0).unflatten(0, (6, FACE_SIZE)).contiguous()
