"""Merges the instances of all viewpoints of a scan into objects, with the evidence for and against every object.

Only queries, the viewer and exports use this. For the navigator it would be pre-exploration.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from gsvln.preprocess.query.clustering import build_assignment_matrix, cluster_instances, merge_parts
from gsvln.preprocess.query.labels import load_default_labels
from gsvln.preprocess.query.object_boxes import Corners, compute_object_boxes
from gsvln.preprocess.query.object_status import ObjectEvidence, judge_objects
from gsvln.preprocess.query.observations import Observations
from gsvln.preprocess.query.text_scorer import PROMPT_TEMPLATE, Features, TextScorer
from gsvln.shared.cache import load_or_compute
from gsvln.shared.geometry import normalize_vectors
from gsvln.shared.records import GroupLabels, Tokens
from gsvln.shared.store import Shard

CACHE_VERSION = 2  # Increment when a code change alters the merged objects.

MAX_WEIGHTED_SOLID_ANGLE = 0.1  # In steradians. A larger instance is not recognized any better.
MIN_RELATIVE_AGREEMENT = 0.3  # A point with less than this fraction of its object's agreement is outside its box.
# Nearby viewpoints make the same errors, so the counts of a scan with more votes per point are scaled down to this.
MAX_INDEPENDENT_VOTES = 4.5


@dataclass(frozen=True)
class ObjectAssignment:
    """The object of every instance of a scan. Objects are numbered by status, then by descending instance count."""

    object_ids: Int[np.ndarray, " instance"]
    low_m: Corners  # Box corners in the world frame. NaN for an object without depth.
    high_m: Corners
    confirmations: Float[np.ndarray, " object"]  # as in `ObjectEvidence`
    structural_fractions: Float[np.ndarray, " object"]
    statuses: Int[np.ndarray, " object"]  # indices into `STATUSES`


def load_merged_objects(shard: Shard, scorer: TextScorer) -> ObjectAssignment:
    """Return `merge_instances(shard, scorer)`, cached on disk."""
    status = shard.path.stat()
    # `cp -p` and rsync restore st_mtime_ns after overwriting a file, but cannot restore st_ctime_ns.
    file_identity = [str(shard.path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    key = [CACHE_VERSION, file_identity, scorer.cache_key, PROMPT_TEMPLATE, load_default_labels()]
    return ObjectAssignment(**load_or_compute("objects", key, lambda: vars(merge_instances(shard, scorer))))


def merge_instances(shard: Shard, scorer: TextScorer) -> ObjectAssignment:
    """Cluster the instances of `shard`, and number the clusters by their status."""
    if not shard.read_array(Tokens.tier, "offsets")[-1]:
        no_ids = np.zeros(0, int)
        return ObjectAssignment(no_ids, np.zeros((0, 3)), np.zeros((0, 3)), np.zeros(0), np.zeros(0), no_ids)
    object_ids, evidence = find_clusters(shard, scorer)
    statuses = judge_objects(evidence)
    order = np.lexsort([-np.bincount(object_ids), statuses])
    return ObjectAssignment(
        object_ids=order.argsort()[object_ids],
        low_m=evidence.low_m[order],
        high_m=evidence.high_m[order],
        confirmations=evidence.confirmations[order],
        structural_fractions=evidence.structural_fractions[order],
        statuses=statuses[order],
    )


def find_clusters(shard: Shard, scorer: TextScorer) -> tuple[Int[np.ndarray, " instance"], ObjectEvidence]:
    """Cluster the instances of `shard` by view consensus, and merge parts into their parents by `scorer`'s labels."""
    observations = Observations.from_shard(shard)
    features = shard.read_array(Tokens.tier, "instance_features").astype(np.float32)
    solid_angles = shard.read_array(Tokens.tier, "instance_solid_angles").astype(np.float32)
    nodes = np.repeat(np.arange(len(shard.viewpoints)), np.diff(shard.read_array(Tokens.tier, "offsets")))
    is_structural = _read_structural_flags(shard, len(features))
    score_std = scorer.estimate_score_std(features)
    votes_per_point = sum(len(votes.weights) for votes in observations.other_votes) / max(len(observations.points_m), 1)
    vote_scale = MAX_INDEPENDENT_VOTES / max(votes_per_point, MAX_INDEPENDENT_VOTES)

    def gather_evidence(object_ids: Int[np.ndarray, " instance"]) -> ObjectEvidence:
        object_count = object_ids.max() + 1
        point_objects = object_ids[observations.points.instance_ids]
        point_weights = observations.points.solid_angles
        totals = np.bincount(point_objects, point_weights, object_count)

        def average_by_object(values: Float[np.ndarray, " point"]) -> Float[np.ndarray, " object"]:
            return np.bincount(point_objects, point_weights * values, object_count) / totals.clip(min=1e-12)

        tally = observations.tally_votes(object_ids, is_structural)
        is_agreed = tally.agreements >= MIN_RELATIVE_AGREEMENT * average_by_object(tally.agreements)[point_objects]
        is_confirmed = (tally.confirmations > 0) & (tally.contradictions == 0)
        low_m, high_m = compute_object_boxes(
            observations.points_m, point_weights * is_agreed, is_confirmed, point_objects, object_count
        )
        return ObjectEvidence(
            low_m=low_m,
            high_m=high_m,
            solid_angles=np.bincount(object_ids, solid_angles),
            label_scores=scorer.score_default_labels(pool_features(object_ids, features, solid_angles)) / score_std,
            confirmations=vote_scale * average_by_object(tally.confirmations),
            contradictions=vote_scale * average_by_object(tally.contradictions),
            structural_fractions=average_by_object(tally.structural_fractions),
        )

    weighted_features = (features - features.mean(0)) * np.sqrt(solid_angles)[:, None]
    object_ids = cluster_instances(observations.build_vote_matrix(len(features)), nodes, weighted_features)
    object_ids = merge_parts(gather_evidence(object_ids))[object_ids]
    return object_ids, gather_evidence(object_ids)


def pool_features(
    object_ids: Int[np.ndarray, " instance"], features: Features, solid_angles: Float[np.ndarray, " instance"]
) -> Float[np.ndarray, "object feature_dim"]:
    """Return the normalized sum of every object's instance `features`, in which near views count more."""
    weights = np.sqrt(solid_angles.astype(np.float32).clip(1e-6, MAX_WEIGHTED_SOLID_ANGLE))
    return normalize_vectors((build_assignment_matrix(object_ids) * weights) @ features.astype(np.float32))


def _read_structural_flags(shard: Shard, instance_count: int) -> Bool[np.ndarray, " instance"]:
    """Return which instances the grouping stage took for a wall, a floor or a ceiling: none, if it did not say."""
    if GroupLabels.tier not in shard.tiers or shard.list_missing_fields(GroupLabels):
        return np.zeros(instance_count, bool)
    return shard.read_array(GroupLabels.tier, "is_room") > 0
