"""Serializes a scan for the report's episode browser: its graph, a top-down view of every storey, and panoramas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from gsvln.jobs.report.page import encode_jpeg_url
from gsvln.navigator.evaluation.evaluator import Evaluator
from gsvln.preprocess.visualization.rendering import read_antialiased_gaussians, render_panorama, render_top_down
from gsvln.preprocess.visualization.scene import (
    compute_origin_m,
    concatenate_gaussians,
    downsample_gaussians,
    read_world_gaussians,
    select_gaussians,
)
from gsvln.shared.geometry import compute_elevation, compute_heading
from gsvln.shared.records import Gaussians, Tokens
from gsvln.shared.store import Shard
from gsvln.shared.store.directory import open_shard

STOREY_TOLERANCE_M = 0.2  # Viewpoints whose heights differ by less are counted as being at the same height.
MIN_STOREY_SPACING_M = 1.6

# A top-down view is rendered from a horizontal slice of the Gaussians of evenly spaced viewpoints.
TOP_DOWN_MARGIN_M = 3.0
SLICE_BELOW_CAMERA_M = 2.2
SLICE_ABOVE_CAMERA_M = 0.3
SLICE_RADIUS_M = 5.0  # around a viewpoint
MIN_VIEWPOINT_SPACING_M = 2.4
MAX_SLICE_GAUSSIAN_COUNT = 200_000
TOP_DOWN_JPEG_QUALITY = 75

PANORAMA_WIDTH_PX = 720
PANORAMA_JPEG_QUALITY = 65

Positions = Float[np.ndarray, "viewpoint 3"]


def serialize_scan(evaluator: Evaluator, scan: str, panorama_nodes: Sequence[int]) -> dict[str, Any]:
    """Return the JSON object of a scan that drawing.js reads.

    Args:
        evaluator: Provides the graph, the maps and the task.
        scan: The scan's id.
        panorama_nodes: The nodes at which to render a panorama, and to list instances and objects.
    """
    graph = evaluator.data.graph(scan)
    positions_m = graph.positions_m - compute_origin_m(graph.positions_m)
    min_xy_m = positions_m[:, :2].min(0) - TOP_DOWN_MARGIN_M
    max_xy_m = positions_m[:, :2].max(0) + TOP_DOWN_MARGIN_M
    storey_heights_m = _find_storey_heights(positions_m[:, 2])
    storeys = np.abs(positions_m[:, 2:] - storey_heights_m).argmin(1)  # (viewpoint,)
    top_down_images = []
    with open_shard(evaluator.maps, scan) as shard:
        has_gaussians = Gaussians.tier in shard.tiers and bool(shard.read_array(Gaussians.tier, "offsets", -1))
        if has_gaussians:
            for storey, height_m in enumerate(storey_heights_m):
                nodes = _subsample_nodes(positions_m, np.flatnonzero(storeys == storey))
                gaussians = _read_slice(shard, [graph.viewpoints[node] for node in nodes], positions_m[nodes], height_m)
                image = render_top_down(gaussians, min_xy_m, max_xy_m, height_m).colour
                top_down_images.append(encode_jpeg_url(image, TOP_DOWN_JPEG_QUALITY))
        panoramas = {
            node: _serialize_panorama(shard, graph.viewpoints[node], has_gaussians, evaluator.task.has_objects)
            for node in panorama_nodes
        }
    return {
        "bounds": [min_xy_m[0], -max_xy_m[1], *(max_xy_m - min_xy_m)],  # x, y, width and height in SVG, where y is down
        "positions": positions_m.round(2).tolist(),
        "viewpoints": graph.viewpoints,
        "storeys": storeys.tolist(),
        "edges": np.argwhere(np.triu(graph.adjacent)).tolist(),
        "topDownImages": top_down_images,
        "panoramas": panoramas,
    }


def _serialize_panorama(shard: Shard, viewpoint: str, has_gaussians: bool, has_objects: bool) -> dict[str, Any]:
    """Return the image, the instances as (heading, elevation, diameter), and the objects' boxes, in degrees."""
    row = shard.get_row_index(viewpoint)
    instance_rows = slice(*shard.read_array(Tokens.tier, "offsets", slice(row, row + 2)))
    directions = shard.read_array(Tokens.tier, "instance_directions", instance_rows)
    solid_angles = shard.read_array(Tokens.tier, "instance_solid_angles", instance_rows)
    diameters = 2 * np.sqrt(solid_angles[:, None] / np.pi)  # of a disc of that solid angle
    panorama: dict[str, Any] = {"instances": _convert_to_degrees(directions, diameters)}
    if has_gaussians:
        gaussians = read_antialiased_gaussians(shard, viewpoint, PANORAMA_WIDTH_PX / 8)
        panorama["image"] = encode_jpeg_url(render_panorama(gaussians, PANORAMA_WIDTH_PX), PANORAMA_JPEG_QUALITY)
    if has_objects:
        objects = shard.objects(viewpoint)
        boxes = _convert_to_degrees(objects.directions, objects.sizes)
        panorama["objects"] = dict(zip(objects.ids.tolist(), boxes, strict=True))
    return panorama


def _convert_to_degrees(
    directions: Float[np.ndarray, "item 3"], angular_sizes: Float[np.ndarray, "item size"]
) -> list[list[int]]:
    """Return `[heading, elevation, *angular_sizes]` of every item, in whole degrees."""
    angles = np.column_stack([compute_heading(directions), compute_elevation(directions), angular_sizes])
    return np.degrees(angles.astype(float)).round().astype(int).tolist()


def _subsample_nodes(positions_m: Positions, nodes: Int[np.ndarray, " node"]) -> list[int]:
    """Greedily select a subset of `nodes` that are at least MIN_VIEWPOINT_SPACING_M apart."""
    selected_nodes: list[int] = []
    for node in nodes.tolist():
        distances_m = np.linalg.norm(positions_m[selected_nodes] - positions_m[node], axis=1)
        if (distances_m >= MIN_VIEWPOINT_SPACING_M).all():
            selected_nodes.append(node)
    return selected_nodes


def _read_slice(shard: Shard, viewpoints: list[str], positions_m: Positions, height_m: float) -> Gaussians:
    """Read the Gaussians of `viewpoints` that are near their viewpoint and in the slice around `height_m`."""
    parts = []
    for viewpoint, position_m in zip(viewpoints, positions_m, strict=True):
        gaussians = read_world_gaussians(shard, viewpoint, read_antialiased_gaussians)
        x_m, y_m, z_m = (gaussians.means_m - [*position_m[:2], height_m]).T
        is_in_slice = (z_m > -SLICE_BELOW_CAMERA_M) & (z_m < SLICE_ABOVE_CAMERA_M)
        is_in_range = x_m * x_m + y_m * y_m < SLICE_RADIUS_M**2
        parts.append(select_gaussians(gaussians, is_in_slice & is_in_range))
    return downsample_gaussians(concatenate_gaussians(parts), MAX_SLICE_GAUSSIAN_COUNT)


def _find_storey_heights(heights_m: Float[np.ndarray, " viewpoint"]) -> list[float]:
    """Return the modes of the viewpoints' `heights_m` in ascending order, which excludes the heights on stairs."""
    storey_heights_m = []
    while len(heights_m):
        counts = (np.abs(heights_m[:, None] - heights_m) < STOREY_TOLERANCE_M).sum(1)
        mode_m = float(heights_m[counts.argmax()])
        storey_heights_m.append(mode_m)
        heights_m = heights_m[np.abs(heights_m - mode_m) > MIN_STOREY_SPACING_M]
    return sorted(storey_heights_m)
