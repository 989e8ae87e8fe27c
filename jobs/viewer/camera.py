"""Positions a client's camera above the scene, or at a viewpoint inside it."""

import numpy as np
import viser

from gsvln.jobs.viewer.data import Points, Vector
from gsvln.shared.geometry import compute_view_rotation

OVERHEAD_FOV = 0.9  # vertical, in radians
INSIDE_FOV = 1.3
INSIDE_ELEVATION = -0.1
ORBIT_RADIUS_M = 0.05  # Dragging orbits the look-at point. At this distance, that turns the camera without moving it.
OVERHEAD_DIRECTION = np.array([0, -0.45, 1.0])  # from the look-at point to the camera


def look_from_above(client: viser.ClientHandle, points_m: Points, margin_m: float) -> None:
    """Move the camera of `client` so that it frames `points_m`, with `margin_m` added to their extent."""
    centre_m = (points_m.min(0) + points_m.max(0)) / 2
    width_m, depth_m, _ = np.ptp(points_m, axis=0) + margin_m
    aspect = min(client.camera.aspect, 1)  # The aspect ratio of a new tab includes the control panel.
    distance_m = 1.1 * max(width_m / aspect, depth_m)
    _move_camera(client, centre_m + distance_m * OVERHEAD_DIRECTION, centre_m, OVERHEAD_FOV)


def look_along_heading(client: viser.ClientHandle, position_m: Vector, heading: float) -> None:
    """Move the camera of `client` to `position_m`, facing `heading`, in radians clockwise from +y."""
    look_along_direction(client, position_m, compute_view_rotation(heading, INSIDE_ELEVATION)[:, 2])


def look_along_direction(client: viser.ClientHandle, position_m: Vector, direction: Vector) -> None:
    """Move the camera of `client` to `position_m`, facing along the unit vector `direction`."""
    _move_camera(client, position_m, position_m + ORBIT_RADIUS_M * direction, INSIDE_FOV)


def _move_camera(client: viser.ClientHandle, position_m: Vector, look_at_m: Vector, fov: float) -> None:
    camera = client.camera
    with client.atomic():
        camera.min_orbit_distance = ORBIT_RADIUS_M / 2
        camera.fov = fov
        camera.position = position_m
        camera.look_at = look_at_m
        camera.up_direction = (0, 0, 1)
