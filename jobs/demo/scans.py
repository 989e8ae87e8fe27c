"""Writes a synthetic house in the layout of Matterport3D's raw download, with its graph and REVERIE boxes."""

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Shaped
from PIL import Image

from gsvln.jobs.demo.house import House
from gsvln.jobs.demo.ray_casting import render_house
from gsvln.preprocess.sources import layouts
from gsvln.preprocess.sources.images import DEPTH_UNITS_PER_M
from gsvln.shared import geometry
from gsvln.shared.data import GRAPH_SUFFIX
from gsvln.shared.files import write_json

SKYBOX_PX = 384
# The depth frames have the field of view of the real ones, at a quarter of their resolution.
DEPTH_WIDTH = 320
DEPTH_HEIGHT = 256
DEPTH_FOCAL_PX = 267.0
# One per camera (up, level, down), measured from the top-left corner. The real ones are off-centre too.
PRINCIPAL_POINTS_PX = ((156.0, 123.0), (163.0, 133.0), (158.0, 134.0))
CAMERA_OFFSET_M = 0.03  # from the rotation axis
# Bounding boxes are found in views that are downscaled by this factor.
BOX_DOWNSCALE = 8
MIN_OBJECT_PIXELS = 12
MAX_OBJECT_DEPTH_M = 4.0


def write_house(house: House, data_directory: Path, rng: np.random.Generator) -> None:
    """Write the images, calibration, boxes and graph of `house` to `data_directory`. `rng` draws the headings."""
    scan_directory = data_directory / "scans" / house.scan
    box_directory = data_directory / "annotations" / "BBox"
    nodes = []
    conf_lines = ["dataset matterport", f"n_images {18 * len(house.viewpoints)}"]
    for index, (viewpoint, position_m) in enumerate(zip(house.viewpoints, house.positions_m, strict=True)):
        heading = rng.uniform(0, 2 * np.pi)
        rotation = geometry.compute_view_rotation(heading, 0.0)
        face_rotations = rotation @ geometry.CAMERA_FROM_FACE
        for name, face_rotation in zip(layouts.list_raw_colour_names(viewpoint), face_rotations, strict=True):
            face = render_house(house, position_m, face_rotation, SKYBOX_PX / 2, SKYBOX_PX, SKYBOX_PX)
            _save_image(scan_directory / name, face.colour)
        conf_lines += _write_depth_frames(house, viewpoint, position_m, heading, scan_directory)
        write_json(box_directory / f"{house.scan}_{viewpoint}.json", {viewpoint: _compute_boxes(house, position_m)})
        is_adjacent = [
            (index, neighbour) in house.edges or (neighbour, index) in house.edges
            for neighbour in range(len(house.viewpoints))
        ]
        pose = _flatten_pose(rotation, position_m)
        nodes.append({"image_id": viewpoint, "pose": pose, "included": True, "unobstructed": is_adjacent})
    conf_path = scan_directory / layouts.get_conf_name(house.scan)
    conf_path.parent.mkdir(exist_ok=True)
    conf_path.write_text("\n".join(conf_lines) + "\n")
    write_json(data_directory / "connectivity" / f"{house.scan}{GRAPH_SUFFIX}", nodes, indent=None)


def _write_depth_frames(
    house: House, viewpoint: str, position_m: Float[np.ndarray, "3"], heading: float, scan_directory: Path
) -> list[str]:
    """Write the 18 depth frames of a viewpoint, and return their lines of the `.conf` file."""
    lines = []
    for frame_index, name in enumerate(layouts.list_raw_depth_names(viewpoint)):
        camera_index, yaw_index = divmod(frame_index, 6)
        cx, cy = PRINCIPAL_POINTS_PX[camera_index]
        if yaw_index == 0:
            # A .conf has its origin at the centre of the bottom-left pixel.
            lines.append(
                f"intrinsics_matrix {DEPTH_FOCAL_PX} 0 {cx - 0.5} 0 {DEPTH_FOCAL_PX} {DEPTH_HEIGHT - 0.5 - cy} 0 0 1"
            )
        elevation = np.radians(41 * (1 - camera_index))
        rotation = geometry.compute_view_rotation(heading + yaw_index * np.pi / 3, elevation)
        camera_position_m = position_m + CAMERA_OFFSET_M * rotation[:, 2]
        frame = render_house(house, camera_position_m, rotation, DEPTH_FOCAL_PX, DEPTH_WIDTH, DEPTH_HEIGHT, (cx, cy))
        _save_image(scan_directory / name, np.rint(frame.depth_m * DEPTH_UNITS_PER_M).astype(np.uint16))
        opengl_rotation = rotation * [1, -1, -1]
        pose = " ".join(map(str, _flatten_pose(opengl_rotation, camera_position_m)))
        lines.append(f"scan {Path(name).name} {viewpoint}_i{camera_index}_{yaw_index}.jpg {pose}")
    return lines


def _compute_boxes(house: House, position_m: Float[np.ndarray, "3"]) -> dict[str, Any]:
    """Return the bounding boxes of the nearby objects in the 36 views, in REVERIE's format."""
    width = geometry.VIEW_WIDTH // BOX_DOWNSCALE
    height = geometry.VIEW_HEIGHT // BOX_DOWNSCALE
    focal_px = height / 2 / geometry.VIEW_TAN_HALF_HEIGHT
    objects: dict[str, Any] = {}
    for view_index, rotation in enumerate(geometry.WORLD_FROM_VIEWS):
        view = render_house(house, position_m, rotation, focal_px, width, height)
        for object_index in np.unique(view.object_indices[view.object_indices >= 0]):
            y, x = (view.object_indices == object_index).nonzero()
            if len(x) < MIN_OBJECT_PIXELS or view.depth_m[y, x].mean() >= MAX_OBJECT_DEPTH_M:
                continue
            name = house.objects[object_index].name
            entry = objects.setdefault(str(object_index), {"name": name, "visible_pos": [], "bbox2d": []})
            box = (x.min(), y.min(), np.ptp(x) + 1, np.ptp(y) + 1)
            entry["visible_pos"].append(view_index)
            entry["bbox2d"].append([BOX_DOWNSCALE * int(value) for value in box])
    return objects


def _flatten_pose(rotation: Float[np.ndarray, "3 3"], position_m: Float[np.ndarray, "3"]) -> list[float]:
    """Return the 4 x 4 camera-to-world matrix in row-major order."""
    return [*np.column_stack([rotation, position_m]).ravel().tolist(), 0.0, 0.0, 0.0, 1.0]


def _save_image(path: Path, pixels: Shaped[np.ndarray, "height width *channel"]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=92, compress_level=1)
