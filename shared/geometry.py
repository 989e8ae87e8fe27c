"""Coordinate frames and angles of the world, the 36 standard views and the six cube faces. See docs/conventions.md."""

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

VIEW_COUNT = 36
HEADING_COUNT = 12
VIEW_STEP = np.pi / 6  # radians between adjacent headings, and between adjacent elevations
VIEW_WIDTH = 640
VIEW_HEIGHT = 480
VIEW_TAN_HALF_HEIGHT = float(np.tan(np.pi / 6))
VIEW_FOCAL_PX = VIEW_HEIGHT / 2 / VIEW_TAN_HALF_HEIGHT
VIEW_HEADINGS = np.arange(VIEW_COUNT) % HEADING_COUNT * VIEW_STEP
VIEW_ELEVATIONS = (np.arange(VIEW_COUNT) // HEADING_COUNT - 1) * VIEW_STEP

# The right, down and forward axes of every cube face, in the frame of the viewpoint's pose, which looks at face 3.
CAMERA_FROM_FACE = np.array(
    [
        [[-1, 0, 0], [0, 0, -1], [0, -1, 0]],
        [[-1, 0, 0], [0, 1, 0], [0, 0, -1]],
        [[0, 0, 1], [0, 1, 0], [-1, 0, 0]],
        [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
        [[0, 0, -1], [0, 1, 0], [1, 0, 0]],
        [[-1, 0, 0], [0, 0, 1], [0, 1, 0]],
    ],
    dtype=np.float64,
).swapaxes(1, 2)


def normalize_vectors(vectors: Float[np.ndarray, "*batch size"]) -> Float[np.ndarray, "*batch size"]:
    """Scale `vectors` to unit length along the last axis. A zero vector is unchanged."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def compute_heading(offsets: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch"]:
    """Return the headings of world `offsets` in [0, 2π): zero along +y, increasing clockwise from above."""
    # The second modulo handles a tiny negative angle, which the first rounds up to 2π.
    return np.arctan2(offsets[..., 0], offsets[..., 1]) % (2 * np.pi) % (2 * np.pi)


def compute_elevation(offsets: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch"]:
    """Return the elevations of world `offsets` in radians: zero at the horizon, increasing upwards."""
    return np.arctan2(offsets[..., 2], np.hypot(offsets[..., 0], offsets[..., 1]))


def find_nearest_view(heading: ArrayLike, elevation: ArrayLike) -> Int[np.ndarray, "*batch"]:
    """Return the index of the standard view nearest to `heading` and `elevation`, both in radians."""
    column = np.rint(np.divide(heading, VIEW_STEP)).astype(np.int64) % HEADING_COUNT
    row = np.rint(np.divide(elevation, VIEW_STEP)).astype(np.int64).clip(-1, 1) + 1
    return HEADING_COUNT * row + column


def compute_view_rotation(heading: ArrayLike, elevation: ArrayLike) -> Float[np.ndarray, "*batch 3 3"]:
    """Return the camera-to-world rotation at `heading` and `elevation`, with no roll: x right, y down, z forward."""
    heading, elevation = np.broadcast_arrays(heading, elevation)
    cos_elevation = np.cos(elevation)
    forward = np.stack([np.sin(heading) * cos_elevation, np.cos(heading) * cos_elevation, np.sin(elevation)], axis=-1)
    right = np.stack([np.cos(heading), -np.sin(heading), np.zeros(heading.shape)], axis=-1)
    return np.stack([right, np.cross(forward, right), forward], axis=-1)


WORLD_FROM_VIEWS = compute_view_rotation(VIEW_HEADINGS, VIEW_ELEVATIONS)
