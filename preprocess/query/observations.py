"""What the viewpoints of a scan see at the surface points of each other's instances."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from gsvln.preprocess.query.registration import refine_poses
from gsvln.preprocess.query.surface_points import Points, SurfacePoints, compute_ranges, iterate_observers
from gsvln.shared.store import Shard

LOOKUP_HEIGHT = 256
# A viewpoint sees a point if its map has a surface at the same range, within a tolerance that grows with range.
RANGE_TOLERANCE_M = 0.08
RANGE_TOLERANCE_PER_RANGE = 0.03
# A vote's weight is a power of the range, since a near viewpoint resolves more detail.
VOTE_RANGE_EXPONENT = -1.5
MIN_VOTE_RANGE_M = 1.0


@dataclass(frozen=True)
class Votes:
    """The instance to which one or more viewpoints assign every point that they see."""

    point_indices: Int[np.ndarray, " vote"]
    instance_ids: Int[np.ndarray, " vote"]
    weights: Float[np.ndarray, " vote"]

    @staticmethod
    def from_ranges(point_indices: np.ndarray, instance_ids: np.ndarray, ranges_m: np.ndarray) -> "Votes":
        """Return votes that are weighted by `ranges_m`, in compact dtypes: a large scan has tens of millions."""
        weights = ranges_m.clip(min=MIN_VOTE_RANGE_M) ** VOTE_RANGE_EXPONENT
        return Votes(point_indices.astype(np.int32), instance_ids.astype(np.int32), weights.astype(np.float32))


@dataclass(frozen=True)
class Observations:
    """The surface points of a scan's instances, and the votes on them."""

    points: SurfacePoints
    points_m: Points  # in the world frame, after registration
    own_votes: Votes  # of every point's own viewpoint, in the order of the points
    other_votes: list[Votes]  # by observer

    @staticmethod
    def from_shard(shard: Shard) -> "Observations":
        """Sample the instances of `shard`, register its viewpoints, and project the points into the nearby ones."""
        points = SurfacePoints.from_shard(shard)
        poses = refine_poses(shard, points)
        points_m = poses.transform_points(points)
        other_votes = []
        for observer, lookup, indices in iterate_observers(shard, points.nodes, LOOKUP_HEIGHT):
            offsets_m = (points_m[indices] - poses.positions_m[observer]) @ poses.world_from_map[observer]
            offsets_m = offsets_m.astype(np.float32)
            surface_indices = lookup.find_gaussians(offsets_m)
            ranges_m = compute_ranges(offsets_m)
            tolerances_m = RANGE_TOLERANCE_M + RANGE_TOLERANCE_PER_RANGE * ranges_m
            is_seen = np.abs(lookup.ranges_m[surface_indices] - ranges_m) < tolerances_m
            instance_ids = lookup.instance_ids[surface_indices[is_seen]]
            other_votes.append(Votes.from_ranges(indices[is_seen], instance_ids, ranges_m[is_seen]))
        own_ranges_m = compute_ranges(points.offsets_m)
        own_votes = Votes.from_ranges(np.arange(len(points_m)), points.instance_ids, own_ranges_m)
        return Observations(points, points_m, own_votes, other_votes)

    def build_vote_matrix(self, instance_count: int) -> sparse.csr_array:
        """Return the (instance, instance) matrix of the votes for the column's instance on the row's points."""
        # The square root of a point's area keeps a large surface from outvoting the rest of its object.
        point_weights = np.sqrt(self.points.solid_angles) * compute_ranges(self.points.offsets_m)
        shape = (instance_count, instance_count)
        blocks = []
        for votes in (self.own_votes, *self.other_votes):
            coordinates = (self.points.instance_ids[votes.point_indices], votes.instance_ids)
            weights = votes.weights * point_weights[votes.point_indices]
            blocks.append(sparse.csr_array((weights, coordinates), shape).tocoo())  # sums the duplicates
        rows, columns, weights = (
            np.concatenate(arrays) for arrays in zip(*((*b.coords, b.data) for b in blocks), strict=True)
        )
        return sparse.csr_array((weights, (rows, columns)), shape)

    def tally_votes(
        self, object_ids: Int[np.ndarray, " instance"], is_structural: Bool[np.ndarray, " instance"]
    ) -> "Tally":
        """Count the votes on every point, given the object of every instance and which instances are structural."""
        point_objects = object_ids[self.points.instance_ids]
        confirmations, contradictions = np.zeros((2, len(point_objects)), np.float32)
        structural_counts = is_structural[self.points.instance_ids].astype(np.float32)
        agreeing_weights = self.own_votes.weights.copy()
        total_weights = self.own_votes.weights.copy()
        for votes in self.other_votes:
            indices = votes.point_indices.astype(int)  # An observer votes once on a point, so these are unique.
            agrees = object_ids[votes.instance_ids] == point_objects[indices]
            confirmations[indices] += agrees
            contradictions[indices] += ~agrees
            structural_counts[indices] += is_structural[votes.instance_ids]
            agreeing_weights[indices] += agrees * votes.weights
            total_weights[indices] += votes.weights
        structural_fractions = structural_counts / (1 + confirmations + contradictions)
        return Tally(confirmations, contradictions, agreeing_weights / total_weights, structural_fractions)


@dataclass(frozen=True)
class Tally:
    """The votes on every point, relative to the object that the point belongs to."""

    confirmations: Float[np.ndarray, " point"]  # other viewpoints that see that object there
    contradictions: Float[np.ndarray, " point"]  # other viewpoints that see another object there
    agreements: Float[np.ndarray, " point"]  # the weighted fraction of all votes that are for that object
    structural_fractions: Float[np.ndarray, " point"]  # the fraction of all votes that are for a structural surface
