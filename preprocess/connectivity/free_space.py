"""Generates a building's connectivity graph from its viewpoints' positions and the free space in their depth."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float
from scipy.sparse import csgraph, csr_array
from scipy.spatial import KDTree

from gsvln.preprocess.panorama import Panorama
from gsvln.shared.graphs import Graph

MAX_EDGE_M = 4.0
MAX_BRIDGE_M = 12.0  # An edge longer than MAX_EDGE_M is added only if it joins two connected components.
CANDIDATE_NEIGHBOUR_COUNT = 48
MAX_DETOUR_RATIO = 1.05  # An edge is redundant if a two-edge path is shorter than this multiple of its length.
AGENT_RADIUS_M = 0.15
MAX_STEP_HEIGHT_M = 0.35  # The agent steps over lower obstacles.
HEAD_CLEARANCE_M = 0.1  # Above the camera.
MAX_SLOPE = 1.0  # Rise over run, as on steep stairs.
DEFAULT_CAMERA_HEIGHT_M = 1.5  # Used where no floor is visible.
POINT_CLOUD_FACE_SIZE = 160  # At MAX_BRIDGE_M, a pixel is AGENT_RADIUS_M wide.
MIN_OBSTACLE_POINT_COUNT = 3  # Fewer points are depth noise.

Points = Float[np.ndarray, "point 3"]
"""In metres and world axes, relative to the camera."""
Adjacency = Bool[np.ndarray, "node node"]


def build_walkable_graph(
    graph: Graph, load_points: Callable[[int], Points], floors_m: Float[np.ndarray, " node"]
) -> Graph:
    """Connect nearby viewpoints if the depth at both shows no obstacle on the straight line between them.

    Args:
        graph: The viewpoints and their poses. Its edges are ignored.
        load_points: Returns the point cloud of a node.
        floors_m: The height of every node's floor relative to its camera, or NaN if unknown.

    Returns:
        `graph` with the generated edges.
    """
    positions_m = graph.positions_m
    camera_heights_m = np.nan_to_num(-floors_m, nan=DEFAULT_CAMERA_HEIGHT_M)
    is_candidate = _find_candidate_edges(positions_m)
    is_clear = np.zeros_like(is_candidate)
    for node, position_m in enumerate(positions_m):
        points_m = load_points(node)
        if not len(points_m):  # Without depth, no space is known to be free.
            continue
        for neighbour in np.flatnonzero(is_candidate[node]):
            camera_height_m = max(camera_heights_m[node], camera_heights_m[neighbour])
            is_clear[node, neighbour] = _is_path_clear(points_m, positions_m[neighbour] - position_m, camera_height_m)
    return replace(graph, adjacent=_select_sparse_edges(is_clear & is_clear.T, positions_m))


def compute_surface_points(panorama: Panorama) -> Points:
    """Back-project the measured depth of `panorama` to a point cloud."""
    faces = panorama.resample_faces(POINT_CLOUD_FACE_SIZE)
    points_m = faces.cameras.compute_rays() * faces.depth_m[..., None]  # 6, size, size, 3
    return points_m[faces.depth_m.isfinite()].numpy()


def _find_candidate_edges(positions_m: Float[np.ndarray, "node 3"]) -> Adjacency:
    node_count = len(positions_m)
    ranks = range(1, CANDIDATE_NEIGHBOUR_COUNT + 2)  # The nearest is the node itself.
    _, nearest = KDTree(positions_m).query(positions_m, ranks, distance_upper_bound=MAX_BRIDGE_M)
    is_candidate = np.zeros((node_count, node_count), bool)
    for node, neighbours in enumerate(nearest):
        is_candidate[node, neighbours[neighbours < node_count]] = True  # KDTree pads with node_count.
    return is_candidate | is_candidate.T


def _is_path_clear(points_m: Points, offset_m: Float[np.ndarray, "3"], camera_height_m: float) -> bool:
    """Return whether the volume that the agent sweeps from the camera to `offset_m` is free of `points_m`."""
    x_m, y_m, rise_m = offset_m.tolist()
    run_m = float(np.hypot(x_m, y_m))
    if abs(rise_m) >= MAX_SLOPE * run_m:
        return False
    corridor_m = points_m[np.abs(points_m[:, 0] * y_m - points_m[:, 1] * x_m) < AGENT_RADIUS_M * run_m]
    progress = (corridor_m[:, 0] * x_m + corridor_m[:, 1] * y_m) / run_m**2  # 0 at the start, 1 at the end.
    heights_m = corridor_m[:, 2] - progress * rise_m  # Above the camera's path.
    step_height_m = MAX_STEP_HEIGHT_M + abs(rise_m) / 4  # Stairs with landings deviate from a straight slope.
    is_between = (progress > 0) & (progress < 1)
    is_at_body_height = (heights_m > step_height_m - camera_height_m) & (heights_m < HEAD_CLEARANCE_M)
    return (is_between & is_at_body_height).sum() < MIN_OBSTACLE_POINT_COUNT


def _select_sparse_edges(is_clear: Adjacency, positions_m: Float[np.ndarray, "node 3"]) -> Adjacency:
    """Add non-redundant edges from the shortest up, so that node degree does not grow with viewpoint density."""
    starts, ends = np.triu(is_clear).nonzero()
    lengths_m = np.linalg.norm(positions_m[starts] - positions_m[ends], axis=1)
    is_short = lengths_m <= MAX_EDGE_M
    short_edges = csr_array((np.ones(is_short.sum()), (starts[is_short], ends[is_short])), shape=is_clear.shape)
    _, components = csgraph.connected_components(short_edges, directed=False)
    adjacent = np.zeros_like(is_clear)
    for length_m, start, end in sorted(zip(lengths_m, starts, ends, strict=True)):
        common_neighbours_m = positions_m[adjacent[start] & adjacent[end], None]  # neighbour, 1, 3
        detours_m = np.linalg.norm(common_neighbours_m - positions_m[[start, end]], axis=-1).sum(1)
        is_redundant = (detours_m < MAX_DETOUR_RATIO * length_m).any()
        is_bridge = components[start] != components[end]
        if (length_m <= MAX_EDGE_M and not is_redundant) or is_bridge:
            adjacent[[start, end], [end, start]] = True
            components[components == components[end]] = components[start]
    return adjacent
