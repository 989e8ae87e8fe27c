"""Refines the poses of a scan's viewpoints by point-to-plane alignment, so that their maps agree on thin objects.

The refined poses serve only to merge objects. A prior keeps them near the given poses, which fix the world frame.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from gsvln.preprocess.query.surface_points import Points, SurfacePoints, iterate_observers
from gsvln.shared.store import Shard

LOOKUP_HEIGHT = 192  # Any nearby point of the same plane gives the same residual.
POINTS_PER_VIEWPOINT = 600
NORMAL_NEIGHBOUR_COUNT = 12
MAX_FLATNESS = 0.1  # the variance along the normal over that along the next axis
MIN_INCIDENCE_COSINE = 0.2  # between a normal and the direction to the observer
MAX_PAIR_DISTANCE_M = 0.5
RESIDUAL_SCALES_M = (0.16, 0.08, 0.04, 0.02, 0.02)  # of the Cauchy loss, in every round of reweighting
PRIOR_WEIGHTS = (0.5,) * 3 + (10.0,) * 3  # of a translation in metres and a rotation in radians, relative to one pair


@dataclass(frozen=True)
class Poses:
    """The corrected pose of every viewpoint."""

    positions_m: Float[np.ndarray, "node 3"]
    world_from_map: Float[np.ndarray, "node 3 3"]

    def transform_points(self, points: SurfacePoints) -> Points:
        """Return `points` in the world frame."""
        rotations = self.world_from_map.astype(np.float32)[points.nodes]
        return np.einsum("pij,pj->pi", rotations, points.offsets_m) + self.positions_m[points.nodes]


def refine_poses(shard: Shard, points: SurfacePoints) -> Poses:
    """Return the poses of `shard` that best align the planar ones among its `points` with the nearby maps."""
    node_count = len(shard.viewpoints)
    rows, normals = _select_planar_points(points, node_count)
    nodes = points.nodes[rows]
    offsets_m = points.offsets_m[rows]

    jacobians = [sparse.csr_array((0, 6 * node_count))]
    residuals_m = [np.zeros(0)]
    for observer, lookup, indices in iterate_observers(shard, nodes, LOOKUP_HEIGHT):
        observed_m = offsets_m[indices] + shard.positions_m[nodes[indices]] - shard.positions_m[observer]
        surfaces_m = lookup.means_m[lookup.find_gaussians(observed_m)]
        # A normal faces its own viewpoint, so this also excludes the two sides of a wall.
        is_facing = -(normals[indices] * observed_m).sum(1) > MIN_INCIDENCE_COSINE * np.linalg.norm(observed_m, axis=1)
        is_pair = is_facing & (np.linalg.norm(observed_m - surfaces_m, axis=1) < MAX_PAIR_DISTANCE_M)
        indices = indices[is_pair]
        residuals_m.append(((observed_m - surfaces_m)[is_pair] * normals[indices]).sum(1))
        jacobians.append(
            _build_jacobian(nodes[indices], offsets_m[indices], normals[indices], node_count)
            - _build_jacobian(np.full_like(indices, observer), surfaces_m[is_pair], normals[indices], node_count)
        )

    jacobian = sparse.vstack(jacobians, "csr")  # (pair, 6 × node)
    initial_residuals_m = np.concatenate(residuals_m)
    prior = sparse.diags_array(np.tile(PRIOR_WEIGHTS, node_count))
    corrections = np.zeros(6 * node_count)
    for scale_m in RESIDUAL_SCALES_M:
        weights = 1 / (1 + ((initial_residuals_m + jacobian @ corrections) / scale_m) ** 2)
        weighted_transpose = (jacobian * weights[:, None]).T
        corrections = -spsolve(
            (weighted_transpose @ jacobian + prior).tocsc(), weighted_transpose @ initial_residuals_m
        )
    translations_m, rotation_vectors = np.hsplit(corrections.reshape(-1, 6), 2)
    return Poses(shard.positions_m + translations_m, Rotation.from_rotvec(rotation_vectors).as_matrix())


def _select_planar_points(points: SurfacePoints, node_count: int) -> tuple[Int[np.ndarray, " planar"], Points]:
    """Return the ascending indices of some `points` with a flat neighbourhood, and their camera-facing normals."""
    row_batches = [np.zeros(0, int)]
    normal_batches = [np.zeros((0, 3))]
    for node_rows in np.split(np.arange(len(points.nodes)), np.searchsorted(points.nodes, np.arange(1, node_count))):
        # Small instances are sampled densely and with repeats, so the points are thinned to a 10 cm grid.
        _, first_indices = np.unique((10 * points.offsets_m[node_rows]).round() @ [1, 2**12, 2**24], return_index=True)
        node_rows = node_rows[np.sort(first_indices)]
        if len(node_rows) < NORMAL_NEIGHBOUR_COUNT:
            continue
        cloud_m = points.offsets_m[node_rows]
        rows = node_rows[:: len(node_rows) // POINTS_PER_VIEWPOINT + 1]
        neighbours_m = cloud_m[KDTree(cloud_m).query(points.offsets_m[rows], NORMAL_NEIGHBOUR_COUNT)[1]]
        neighbours_m -= neighbours_m.mean(1, keepdims=True)  # (row, neighbour, 3)
        variances, axes = np.linalg.eigh(neighbours_m.mT @ neighbours_m)
        normals = -axes[:, :, 0] * np.sign((axes[:, :, 0] * points.offsets_m[rows]).sum(1, keepdims=True))
        is_flat = variances[:, 0] < MAX_FLATNESS * variances[:, 1]
        row_batches.append(rows[is_flat])
        normal_batches.append(normals[is_flat])
    return np.concatenate(row_batches), np.concatenate(normal_batches)


def _build_jacobian(
    nodes: Int[np.ndarray, " point"], offsets_m: Points, normals: Points, node_count: int
) -> sparse.csr_array:
    """Differentiate the motion of points along their `normals` by the translation and rotation of their `nodes`."""
    values = np.hstack([normals, np.cross(offsets_m, normals)])  # (point, 6)
    columns = 6 * nodes[:, None] + np.arange(6)
    return sparse.csr_array(
        (values.ravel(), columns.ravel(), 6 * np.arange(len(nodes) + 1)), (len(nodes), 6 * node_count)
    )
