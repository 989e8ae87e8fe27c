"""Renders a synthetic house by casting one ray per pixel against its axis-aligned boxes."""

from dataclasses import dataclass

import numba
import numpy as np
from jaxtyping import Float, Int, Shaped, UInt8

from gsvln.jobs.demo.house import House

AXIS_BRIGHTNESS = np.array([0.82, 0.7, 1.0])  # of a surface whose normal is along x, y or z
MAX_DEPTH_M = 16.0


@dataclass(frozen=True)
class RenderedView:
    """Colour, depth and object index images of one view."""

    colour: UInt8[np.ndarray, "height width 3"]
    depth_m: Float[np.ndarray, "height width"]  # along z
    object_indices: Int[np.ndarray, "height width"]  # −1 on walls and floors


def render_house(
    house: House,
    position_m: Float[np.ndarray, "3"],
    world_from_camera: Float[np.ndarray, "3 3"],
    focal_px: float,
    width: int,
    height: int,
    principal_point_px: tuple[float, float] | None = None,
) -> RenderedView:
    """Ray-cast a pinhole view.

    Args:
        house: The scene.
        position_m: The camera's position.
        world_from_camera: The camera's rotation, with x right, y down and z forward.
        focal_px: The focal length.
        width: The image's width in pixels.
        height: The image's height in pixels.
        principal_point_px: Measured from the top-left corner. By default the image's centre.
    """
    cx, cy = principal_point_px or (width / 2, height / 2)
    x, y = np.meshgrid((np.arange(width) + 0.5 - cx) / focal_px, (np.arange(height) + 0.5 - cy) / focal_px)
    rays = np.stack([x, y, np.ones_like(x)], -1) @ world_from_camera.T  # (height, width, 3)
    boxes = np.array(house.boxes)  # (box, 10): min corner, max corner, RGB, object index
    depth_m, box_indices, normal_axes = _intersect_boxes(rays, boxes[:, :6] - np.tile(position_m, 2))
    points_m = position_m + rays * depth_m[..., None]
    texture = 0.04 * np.sin(points_m @ [9.0, 7.0, 0.0]) * np.sin(points_m @ [2.0, -3.0, 11.0])
    falloff = 0.02 * depth_m * np.linalg.norm(rays, axis=-1)
    brightness = AXIS_BRIGHTNESS[normal_axes] * (1 + texture - falloff)
    colour = (255 * boxes[box_indices, 6:9] * brightness[..., None]).clip(0, 255).astype(np.uint8)
    return RenderedView(colour, depth_m, boxes[box_indices, 9].astype(int))


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _intersect_boxes(
    rays: Float[np.ndarray, "height width 3"], boxes: Float[np.ndarray, "box 6"]
) -> tuple[Shaped[np.ndarray, "height width"], ...]:
    """Return the depth, box index and normal axis of the first hit of every ray from the origin (slab method)."""
    shape = rays.shape[:2]
    depths = np.full(shape, MAX_DEPTH_M)
    box_indices = np.zeros(shape, np.int64)
    normal_axes = np.zeros(shape, np.int64)
    for row, column in np.ndindex(shape):
        inverse_x = 1 / rays[row, column, 0]
        inverse_y = 1 / rays[row, column, 1]
        inverse_z = 1 / rays[row, column, 2]
        for index in range(len(boxes)):
            near_x, far_x = _intersect_slab(boxes[index, 0], boxes[index, 3], inverse_x)
            near_y, far_y = _intersect_slab(boxes[index, 1], boxes[index, 4], inverse_y)
            near_z, far_z = _intersect_slab(boxes[index, 2], boxes[index, 5], inverse_z)
            near = max(near_x, near_y, near_z)
            if 0 < near < depths[row, column] and near <= min(far_x, far_y, far_z):
                depths[row, column] = near
                box_indices[row, column] = index
                normal_axes[row, column] = 0 if near == near_x else 1 if near == near_y else 2
    return depths, box_indices, normal_axes


@numba.njit(inline="always")
def _intersect_slab(low: float, high: float, inverse_direction: float) -> tuple[float, float]:
    """Return the ray parameters at which a ray from the origin enters and leaves [low, high] on one axis."""
    at_low = low * inverse_direction
    at_high = high * inverse_direction
    return min(at_low, at_high), max(at_low, at_high)
