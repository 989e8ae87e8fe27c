"""Decodes a panorama from Matterport3D's raw download, or from the strips prepared for MatterSim."""

from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float, UInt8

from gsvln.preprocess.panorama import FACE_SIZE, Panorama
from gsvln.preprocess.sources import layouts
from gsvln.preprocess.sources.calibration import FrameCalibration, estimate_skybox_pose, read_calibration
from gsvln.preprocess.sources.files import ScanFiles
from gsvln.preprocess.sources.images import DEPTH_UNITS_PER_M, decode_colour, decode_depth, validate_not_black
from gsvln.preprocess.sources.stitch import DepthFrame, stitch_depth
from gsvln.shared.errors import UserError


def read_panorama(
    files: ScanFiles, viewpoint: str, world_from_camera: Float[np.ndarray, "4 4"], skip_corrupt_depth: bool = False
) -> tuple[Panorama, list[str]]:
    """Decode the colour and range of one viewpoint.

    Args:
        files: The scan's files.
        viewpoint: The viewpoint's id.
        world_from_camera: Its pose in the connectivity graph.
        skip_corrupt_depth: Omit an undecodable raw depth frame instead of raising `UserError`.

    Returns:
        The panorama, and the names of the skipped depth frames.
    """
    colour = read_skybox(files, layouts.select_colour_names(files, viewpoint))
    rotation = world_from_camera[:3, :3]
    depth_names = layouts.select_depth_names(files, viewpoint)
    if layouts.is_prepared(depth_names[0]):
        return Panorama(colour, read_prepared_range(files, depth_names[0]), rotation), []
    calibrations = read_calibration(files, viewpoint, world_from_camera[:3, 3])
    frames, skipped_names = _read_depth_frames(files, calibrations, skip_corrupt_depth)
    world_from_skybox = estimate_skybox_pose(files, calibrations, world_from_camera)
    range_m = torch.from_numpy(stitch_depth(frames, world_from_skybox, FACE_SIZE))
    return Panorama(colour, range_m, rotation, world_from_skybox[:3, :3]), skipped_names


def read_colour_only(files: ScanFiles, viewpoint: str, world_from_camera: Float[np.ndarray, "4 4"]) -> Panorama:
    """Decode the skybox of `viewpoint`, at the graph's pose `world_from_camera`, without reading depth."""
    colour = read_skybox(files, layouts.select_colour_names(files, viewpoint))
    return Panorama.from_colour(colour, world_from_camera[:3, :3])


def read_skybox(files: ScanFiles, names: list[str]) -> UInt8[torch.Tensor, "6 size size 3"]:
    """Decode the cube faces from `names`, which are six square images or one horizontal strip."""
    image_width = 6 * FACE_SIZE // len(names)
    strip = np.hstack([decode_colour(files, name, image_width, FACE_SIZE) for name in names])  # size, 6 * size, 3
    validate_not_black(files, names[0], strip)
    return torch.from_numpy(np.stack(np.hsplit(strip, 6)))


def read_prepared_range(files: ScanFiles, name: str) -> Float[torch.Tensor, "6 size size"]:
    """Decode the depth strip `name` to range in metres, with NaN where not measured."""
    strip = decode_depth(files, name, files.read_bytes(name))
    height, width = strip.shape
    if width != 6 * height:
        raise files.make_error(name, f"is {width}×{height}, not six squares side by side")
    faces = np.stack(np.hsplit(strip, 6))
    return torch.from_numpy(np.where(faces > 0, faces / np.float32(DEPTH_UNITS_PER_M), np.float32(np.nan)))


def _read_depth_frames(
    files: ScanFiles, calibrations: Mapping[str, FrameCalibration], skip_corrupt_depth: bool
) -> tuple[list[DepthFrame], list[str]]:
    """Return the decoded frames, and the names of the skipped ones. A missing frame is never skipped."""
    frames = []
    skipped_names = []
    for name, calibration in calibrations.items():
        content = files.read_bytes(name)
        try:
            depth = decode_depth(files, name, content)
        except UserError as error:
            if not skip_corrupt_depth:
                hint = "If it is corrupt at its source, use `gsvln maps --skip-corrupt-depth`."
                raise UserError(f"{error} {hint}") from error
            skipped_names.append(name)
            continue
        height, width = depth.shape
        if not calibration.matches_image(height, width):
            cx, cy = calibration.conf_intrinsics[:2, 2]
            raise files.make_error(
                name, f"is {width}×{height}, but its principal point is ({cx:.0f}, {cy:.0f}), so it was resized"
            )
        frames.append((calibration, depth))
    return frames, skipped_names
