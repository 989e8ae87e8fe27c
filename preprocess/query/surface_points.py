"""Sample points on the instances of a scan, and their projection into the maps of nearby viewpoints."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage
from scipy.spatial import KDTree

from gsvln.shared.pooling import compute_pooling_weights
from gsvln.shared.records import Gaussians, Tokens
from gsvln.shared.store import Shard

# An instance gets this many points per square root of its solid angle in steradians, within the limits.
POINT_DENSITY = 500
MIN_POINT_COUNT = 24
MAX_POINT_COUNT = 256
MAX_OBSERVER_COUNT = 16  # The points of a viewpoint are projected into this many nearest viewpoints.
MAX_GAP = 0.15  # in radians. A direction farther from every Gaussian lies in a depth hole.

Points = Float[np.ndarray, "point 3"]


@dataclass(frozen=True)
class SurfacePoints:
    """Points on every instance of a scan, distributed by solid angle, and sorted by instance."""

    offsets_m: Points  # from the point's viewpoint, in world axes
    instance_ids: Int[np.ndarray, " point"]  # rows of the whole scan's instance tokens
    nodes: Int[np.ndarray, " point"]
    solid_angles: Float[np.ndarray, " point"]  # that the point represents at its viewpoint

    @staticmethod
    def from_shard(shard: Shard) -> "SurfacePoints":
        """Sample the Gaussians of `shard`, reading one viewpoint at a time."""
        instance_offsets = shard.read_array(Tokens.tier, "offsets")
        tables = []
        for node, viewpoint in enumerate(shard.viewpoints):
            scene = compute_pooling_weights(shard.gaussians(viewpoint), shard.semantics(viewpoint))
            totals = scene.instance_weights  # (instance,)
            counts = (POINT_DENSITY * np.sqrt(totals)).clip(MIN_POINT_COUNT, MAX_POINT_COUNT).astype(int) * (totals > 0)
            instance_ids = np.repeat(np.arange(len(counts)), counts)  # (point,)
            solid_angles = totals[instance_ids] / counts[instance_ids]
            # Systematic resampling, along the Gaussians in order of instance.
            order = scene.gaussians.instance_ids.argsort(kind="stable")
            ranks = np.searchsorted(scene.weights[order].cumsum(), solid_angles.cumsum() - solid_angles / 2)
            offsets_m = scene.gaussians.means_m[order[ranks.clip(max=len(order) - 1)]]
            tables.append(
                (offsets_m, instance_ids + instance_offsets[node], np.full_like(instance_ids, node), solid_angles)
            )
        return SurfacePoints(*map(np.concatenate, zip(*tables, strict=True)))


class ViewpointLookup:
    """Finds the Gaussian of one viewpoint's map that is nearest to a direction.

    Attributes:
        means_m, ranges_m, instance_ids: Of every Gaussian. The last row, with NaN and -1, stands for a depth hole.
    """

    def __init__(self, means_m: Points, instance_ids: Int[np.ndarray, " gaussian"], image_height: int) -> None:
        self.means_m = np.vstack([means_m, np.full((1, 3), np.nan, means_m.dtype)])
        self.ranges_m = compute_ranges(self.means_m)
        self.instance_ids = np.append(instance_ids, -1)
        self._height = image_height
        image = np.full(2 * image_height**2, -1, np.int32)  # equirectangular, flattened
        far_to_near = (-self.ranges_m[:-1]).argsort()
        image[self._find_pixels(means_m)[far_to_near]] = far_to_near
        gaps_px, (rows, columns) = ndimage.distance_transform_edt(
            image.reshape(image_height, -1) < 0, return_indices=True
        )
        nearest_indices = image[rows * 2 * image_height + columns]
        self._image = np.where(gaps_px <= MAX_GAP * image_height / np.pi, nearest_indices, -1).ravel()

    def find_gaussians(self, offsets_m: Points) -> Int[np.ndarray, " point"]:
        """Return the index of the Gaussian in the direction of every offset from the viewpoint, or -1 in a hole."""
        return self._image[self._find_pixels(offsets_m)]

    def _find_pixels(self, offsets_m: Points) -> Int[np.ndarray, " point"]:
        x, y, z = np.ascontiguousarray(offsets_m.T, np.float32)
        rows = np.arctan2(np.sqrt(x * x + y * y), z) * (self._height / np.pi)
        columns = (np.arctan2(x, y) + np.pi) * (self._height / np.pi)
        width = 2 * self._height
        return rows.astype(np.int32).clip(0, self._height - 1) * width + columns.astype(np.int32).clip(0, width - 1)


def compute_ranges(offsets_m: Points) -> Float[np.ndarray, " point"]:
    """Return the length of every offset, several times faster than `np.linalg.norm`."""
    return np.sqrt(np.einsum("pi,pi->p", offsets_m, offsets_m))


def iterate_observers(
    shard: Shard, point_nodes: Int[np.ndarray, " point"], image_height: int
) -> Iterator[tuple[int, ViewpointLookup, Int[np.ndarray, " observed"]]]:
    """Yield every node of `shard` with its lookup, and the indices of the nearby nodes' points.

    Args:
        shard: A shard with Gaussians. One viewpoint is in memory at a time.
        point_nodes: The node of every point, in ascending order.
        image_height: The resolution of a lookup, in pixels from zenith to nadir.
    """
    node_count = len(shard.viewpoints)
    instance_offsets = shard.read_array(Tokens.tier, "offsets")
    gaussian_offsets = shard.read_array(Gaussians.tier, "offsets")
    point_ranges = np.split(np.arange(len(point_nodes)), np.searchsorted(point_nodes, np.arange(1, node_count)))
    neighbour_ranks = np.arange(min(MAX_OBSERVER_COUNT + 1, node_count)) + 1
    _, neighbours = KDTree(shard.positions_m).query(shard.positions_m, neighbour_ranks)
    for node in range(node_count):
        source_nodes = [source for source in np.flatnonzero((neighbours == node).any(1)) if source != node]
        rows = slice(*gaussian_offsets[node : node + 2])
        if source_nodes and rows.start < rows.stop:
            means_m = shard.read_array(Gaussians.tier, "means_m", rows).astype(np.float32)
            instance_ids = shard.read_array(Gaussians.tier, "instance_ids", rows).astype(int) + instance_offsets[node]
            yield (
                node,
                ViewpointLookup(means_m, instance_ids, image_height),
                np.concatenate([point_ranges[i] for i in source_nodes]),
            )
