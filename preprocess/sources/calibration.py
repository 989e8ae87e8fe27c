"""The calibration of a raw download's depth frames, from the scan's `.conf`."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from gsvln.preprocess.sources.files import ScanFiles
from gsvln.preprocess.sources.layouts import DEPTH_TYPE, get_conf_name, list_raw_depth_names
from gsvln.shared.geometry import normalize_vectors
from gsvln.shared.graphs import is_rotation

MAX_CAMERA_OFFSET_M = 0.5  # Real cameras are a few centimetres from the panorama's centre.
MAX_TILT_DEGREES = 15
MAX_PRINCIPAL_POINT_OFFSET = 0.1  # From the image's centre, as a fraction of its size. Real ones are within 0.03.
FRAMES_PER_RING = 6


@dataclass(frozen=True)
class FrameCalibration:
    """One depth frame's camera."""

    conf_intrinsics: Float[np.ndarray, "3 3"]  # origin at the centre of the bottom-left pixel
    world_from_frame: Float[np.ndarray, "4 4"]  # x right, y down, z forward

    def compute_intrinsics(self, height: int) -> Float[np.ndarray, "3 3"]:
        """Return the intrinsics with the origin at the top-left corner of an image that is `height` pixels high."""
        intrinsics = self.conf_intrinsics.copy()
        intrinsics[0, 2] += 0.5
        intrinsics[1, 2] = height - 0.5 - intrinsics[1, 2]
        return intrinsics

    def matches_image(self, height: int, width: int) -> bool:
        """Return whether the principal point is near the centre of an image of this size."""
        offsets = self.conf_intrinsics[:2, 2] / [width, height] - 0.5
        return bool((np.abs(offsets) < MAX_PRINCIPAL_POINT_OFFSET).all())


def read_calibration(
    files: ScanFiles, viewpoint: str, position_m: Float[np.ndarray, "3"]
) -> dict[str, FrameCalibration]:
    """Read and validate the calibration of a viewpoint's 18 depth frames.

    Args:
        files: The scan's files.
        viewpoint: The viewpoint's id.
        position_m: The viewpoint's position in the connectivity graph.

    Returns:
        The calibration by depth file name, ring by ring.
    """
    conf_name = get_conf_name(files.scan)
    depth_names = list_raw_depth_names(viewpoint)
    frames = {}
    try:
        intrinsics: list[str] = []
        for line in files.read_bytes(conf_name).decode("utf-8-sig").splitlines():
            words = line.split() if viewpoint in line or "intrinsics" in line else []  # Skips most lines.
            if words[:1] == ["intrinsics_matrix"]:
                intrinsics = words[1:]
            elif words[:1] == ["scan"] and f"{DEPTH_TYPE}/{words[1]}" in depth_names:
                matrix = np.asarray_chkfinite(intrinsics, dtype=float).reshape(3, 3)
                pose = np.array(words[3:], dtype=float).reshape(4, 4) * [1, -1, -1, 1]  # From OpenGL's camera axes.
                frames[f"{DEPTH_TYPE}/{words[1]}"] = FrameCalibration(matrix, pose)
    except (ValueError, IndexError) as error:
        raise files.make_error(conf_name, "is truncated or corrupt") from error
    for name in depth_names:
        if name not in frames:
            raise files.make_error(conf_name, f"has no pose for {name}")
        pose = frames[name].world_from_frame
        if not is_rotation(pose[:3, :3]):
            raise files.make_error(conf_name, f"has a pose for {name} whose rotation is not orthonormal")
        if not np.linalg.norm(pose[:3, 3] - position_m) < MAX_CAMERA_OFFSET_M:
            raise files.make_error(
                conf_name, f"puts {name} more than {MAX_CAMERA_OFFSET_M} m from where the graph has the viewpoint"
            )
    return {name: frames[name] for name in depth_names}


def estimate_skybox_pose(
    files: ScanFiles, frames: Mapping[str, FrameCalibration], world_from_camera: Float[np.ndarray, "4 4"]
) -> Float[np.ndarray, "4 4"]:
    """Tilt the graph's pose so that its vertical is the skybox's, which is the tripod's axis of rotation.

    Args:
        files: The scan's files, for error messages.
        frames: The result of `read_calibration`.
        world_from_camera: The graph's pose, which is that of one camera on the tripod.
    """
    rings = np.stack([frame.world_from_frame[:3, :3] for frame in frames.values()]).reshape(-1, FRAMES_PER_RING, 3, 3)
    # The axis has the same camera coordinates in every frame of a ring, so it is the null vector of their deviations.
    deviations = (rings - rings.mean(1, keepdims=True)).mT.reshape(-1, 3)
    axis = np.linalg.svd(deviations)[2][-1]
    cosine = axis @ normalize_vectors(world_from_camera[:3, 1])
    tilt_degrees = np.degrees(np.arccos(min(abs(cosine), 1)))
    if tilt_degrees > MAX_TILT_DEGREES:
        raise files.make_error(
            get_conf_name(files.scan),
            f"turns {next(iter(frames))} about an axis {tilt_degrees:.0f}° from the vertical of the graph's pose",
        )
    down = axis * np.sign(cosine)
    right = normalize_vectors(np.cross(down, world_from_camera[:3, 2]))
    world_from_skybox = world_from_camera.copy()
    world_from_skybox[:3, :3] = np.column_stack([right, down, np.cross(right, down)])
    return world_from_skybox
