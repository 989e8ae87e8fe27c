"""Stitches the 18 depth frames of Matterport3D's raw download into range on the cube faces."""

import numba
import numpy as np
from jaxtyping import Float, UInt16

from gsvln.preprocess.sources.calibration import FrameCalibration
from gsvln.preprocess.sources.images import DEPTH_UNITS_PER_M
from gsvln.shared.geometry import CAMERA_FROM_FACE

BLOCK_WIDTH = 16  # Pixels of a row that are culled together.
MAX_BLOCK_OFFSET = 0.8  # From a frame's centre, as a fraction of its size. The frame itself ends at 0.5.
INITIAL_DEPTH_M = 2.0
MAX_ITERATIONS = 4
RELATIVE_TOLERANCE = 0.02

DepthFrame = tuple[FrameCalibration, UInt16[np.ndarray, "height width"]]


def stitch_depth(
    frames: list[DepthFrame], world_from_camera: Float[np.ndarray, "4 4"], size: int
) -> Float[np.ndarray, "6 size size"]:
    """Reproject depth frames onto a cube. Where frames overlap, the one whose optical axis is nearest is used.

    Args:
        frames: The calibration and planar depth of every frame.
        world_from_camera: The cube's pose.
        size: The side of a face in pixels.

    Returns:
        The range in metres, with NaN where no frame measured it.
    """
    range_m = np.full((6, size, size), np.nan, dtype=np.float32)
    best_cosines = np.zeros_like(range_m)
    world_from_face = world_from_camera[:3, :3] @ CAMERA_FROM_FACE
    for calibration, depth in frames:
        pixel_from_world = calibration.compute_intrinsics(len(depth)) @ calibration.world_from_frame[:3, :3].T
        origin = pixel_from_world @ (world_from_camera[:3, 3] - calibration.world_from_frame[:3, 3])
        for face in range(6):
            _add_frame(range_m[face], best_cosines[face], depth, pixel_from_world @ world_from_face[face], origin)
    return range_m


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _add_frame(
    range_m: Float[np.ndarray, "size size"],
    best_cosines: Float[np.ndarray, "size size"],
    depth: UInt16[np.ndarray, "height width"],
    pixel_from_face: Float[np.ndarray, "3 3"],
    origin: Float[np.ndarray, "3"],
) -> None:
    """Overwrite the pixels of a face whose rays are closer to this frame's optical axis than to earlier frames'.

    `origin` is the cube's centre in the frame's homogeneous pixel coordinates.
    """
    size = len(range_m)
    height, width = depth.shape
    for row in range(size):
        v = (2 * row + 1) / size - 1
        for block_start in range(0, size, BLOCK_WIDTH):
            # A frame covers little of a face, so cull whole blocks by their centre ray.
            x, y, z = _transform_ray(pixel_from_face, (2 * block_start + BLOCK_WIDTH) / size - 1, v)
            if z <= 0 or abs(x / z / width - 0.5) > MAX_BLOCK_OFFSET or abs(y / z / height - 0.5) > MAX_BLOCK_OFFSET:
                continue
            for column in range(block_start, min(block_start + BLOCK_WIDTH, size)):
                u = (2 * column + 1) / size - 1
                x, y, z = _transform_ray(pixel_from_face, u, v)
                ray_length = np.sqrt(u * u + v * v + 1)
                cosine = z / ray_length
                if cosine > best_cosines[row, column]:
                    face_depth_m = _find_surface_depth(depth, x, y, z, origin)
                    if face_depth_m > 0:
                        range_m[row, column] = face_depth_m * ray_length
                        best_cosines[row, column] = cosine


@numba.njit(inline="always")
def _transform_ray(matrix: Float[np.ndarray, "3 3"], u: float, v: float) -> tuple[float, float, float]:
    """Return `matrix @ (u, v, 1)` without allocating an array."""
    x = matrix[0, 0] * u + matrix[0, 1] * v + matrix[0, 2]
    y = matrix[1, 0] * u + matrix[1, 1] * v + matrix[1, 2]
    z = matrix[2, 0] * u + matrix[2, 1] * v + matrix[2, 2]
    return x, y, z


@numba.njit(inline="always", error_model="numpy")
def _find_surface_depth(
    depth: UInt16[np.ndarray, "height width"], x: float, y: float, z: float, origin: Float[np.ndarray, "3"]
) -> float:
    """Return the `t` at which `origin + t * (x, y, z)` intersects the frame's surface, or zero if it does not.

    The frame is offset from the cube's centre, so the pixel to read depends on `t`. Fixed-point iteration converges
    except where the surface is occluded from the frame.
    """
    t = INITIAL_DEPTH_M
    for iteration in range(MAX_ITERATIONS):
        scale = 1 / (t * z + origin[2])
        column = (t * x + origin[0]) * scale
        row = (t * y + origin[1]) * scale
        if not (0 <= column < depth.shape[1] and 0 <= row < depth.shape[0]) or not depth[int(row), int(column)]:
            break
        previous_t = t
        t = (depth[int(row), int(column)] / DEPTH_UNITS_PER_M - origin[2]) / z
        if iteration and abs(t - previous_t) < RELATIVE_TOLERANCE * t:
            return t
    return 0.0
