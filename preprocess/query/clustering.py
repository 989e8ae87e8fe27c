"""Clusters the instances of a scan by view consensus, and merges parts into the objects that they belong to.

The consensus of two clusters is the probability that a viewpoint which sees a point of each assigns both to the same
instance. It joins the sightings of one object, and also fragments that most other viewpoints saw as one.
"""

from typing import Any

import numpy as np
from jaxtyping import Int
from scipy import sparse
from scipy.spatial import KDTree

from gsvln.preprocess.query.object_status import ObjectEvidence
from gsvln.preprocess.query.text_scorer import Features
from gsvln.shared.geometry import normalize_vectors

MERGE_THRESHOLD = 0.64  # On the affinity, consensus + SIMILARITY_WEIGHT · (cosine similarity − 0.5).
SIMILARITY_WEIGHT = 0.45
CANDIDATES_PER_OBJECT = 4  # In one round.
PAIR_BATCH_SIZE = 8192

PART_PADDING_M = np.array([0.04, 0.04, 0.15])  # of the parent's box
MIN_PART_OVERLAP = 0.6  # The fraction of a part's footprint that lies inside its parent's.
MIN_PART_SCORE_RATIO = 0.9  # A part's score for its parent's label over its score for its best label.
MAX_PARENT_SIDE_M = 2.7  # A larger box would contain much of a room.
MAX_PARENT_STRUCTURAL_FRACTION = 0.6
# A cluster that more viewpoints confirm than this is an object of its own.
MAX_PART_CONFIRMATIONS = 1.0
CONFIRMATIONS_PER_CONTRADICTION = 0.2

SparseArray = Any  # SciPy's sparse arrays have no type stubs.
PairIndices = Int[np.ndarray, " pair"]


def cluster_instances(
    votes: SparseArray, nodes: Int[np.ndarray, " instance"], features: Features
) -> Int[np.ndarray, " instance"]:
    """Cluster agglomeratively, merging disjoint pairs of objects in every round, and return the object ids.

    Args:
        votes: The output of `Observations.build_vote_matrix`.
        nodes: The viewpoint of every instance.
        features: Centered instance features, scaled by their weight.
    """
    object_ids = np.arange(len(features))
    overlaps = votes + votes.T  # (object, object)
    viewpoint_votes = votes @ build_assignment_matrix(nodes).T  # (object, viewpoint)
    while True:
        first, second = _select_candidate_pairs(overlaps)  # (pair,)
        unit_features = normalize_vectors(features)
        affinities = np.empty(len(first))
        for start in range(0, len(first), PAIR_BATCH_SIZE):
            batch = slice(start, start + PAIR_BATCH_SIZE)
            same_instance, same_viewpoint = (
                matrix[first[batch]].multiply(matrix[second[batch]]).sum(1) for matrix in (votes, viewpoint_votes)
            )
            similarities = np.einsum("pi,pi->p", unit_features[first[batch]], unit_features[second[batch]])
            affinities[batch] = same_instance / same_viewpoint + SIMILARITY_WEIGHT * (similarities - 0.5)
        accepted = np.flatnonzero(affinities > MERGE_THRESHOLD)
        if not len(accepted):
            return object_ids
        accepted = accepted[(-affinities[accepted]).argsort(kind="stable")]
        new_ids = _match_greedily(first[accepted], second[accepted], len(features))

        assignment = build_assignment_matrix(new_ids)  # (new object, old object)
        object_ids = new_ids[object_ids]
        overlaps = assignment @ overlaps @ assignment.T
        votes = assignment @ votes  # (object, instance)
        viewpoint_votes = assignment @ viewpoint_votes
        features = assignment @ features


def merge_parts(evidence: ObjectEvidence) -> Int[np.ndarray, " object"]:
    """Merge the clusters of `evidence` that are parts into their parents, and return consecutive new ids.

    A part, such as the leg of a table, lies inside, under or on its parent's box, and scores high for its label.
    """
    low_m = evidence.low_m
    high_m = evidence.high_m
    solid_angles = evidence.solid_angles
    label_scores = evidence.label_scores
    can_be_part = (
        evidence.confirmations < MAX_PART_CONFIRMATIONS + CONFIRMATIONS_PER_CONTRADICTION * evidence.contradictions
    )
    sides_m = high_m - low_m  # (object, 3)
    candidate_ids = np.flatnonzero(sides_m.max(1) < MAX_PARENT_SIDE_M)
    centres_m = (low_m + high_m)[candidate_ids, :2] / 2
    radii_m = sides_m[candidate_ids, :2].max(1) / 2 + PART_PADDING_M[0]
    neighbours = KDTree(centres_m).query_ball_point(centres_m, radii_m, p=np.inf)
    score_ratios = label_scores / label_scores.max(1, keepdims=True).clip(min=1e-9)

    targets = np.arange(len(label_scores))
    for index in (-solid_angles[candidate_ids]).argsort(kind="stable"):
        parent = candidate_ids[index]
        if targets[parent] != parent or evidence.structural_fractions[parent] > MAX_PARENT_STRUCTURAL_FRACTION:
            continue
        parts = candidate_ids[neighbours[index]]
        upper_m = np.minimum(high_m[parts], high_m[parent] + PART_PADDING_M)
        overlaps_m = (upper_m - np.maximum(low_m[parts], low_m[parent] - PART_PADDING_M)).clip(0)
        is_stacked = (overlaps_m[:, :2].prod(1) > MIN_PART_OVERLAP * sides_m[parts, :2].prod(1)) & (
            overlaps_m[:, 2] > 0
        )
        is_free = can_be_part[parts] & (targets[parts] == parts) & (solid_angles[parts] < solid_angles[parent])
        matches_label = score_ratios[parts, label_scores[parent].argmax()] > MIN_PART_SCORE_RATIO
        targets[parts[is_stacked & is_free & matches_label]] = parent
    return np.unique(targets, return_inverse=True)[1]


def build_assignment_matrix(group_ids: Int[np.ndarray, " member"]) -> SparseArray:
    """Return the (group, member) matrix whose product with an array sums its rows by `group_ids`."""
    member_count = len(group_ids)
    shape = (group_ids.max(initial=-1) + 1, member_count)
    return sparse.csr_array((np.ones(member_count, np.float32), (group_ids, np.arange(member_count))), shape)


def _select_candidate_pairs(overlaps: SparseArray) -> tuple[PairIndices, PairIndices]:
    """Pair every object with those of highest size-normalized overlap, and return the indices of both."""
    entries = overlaps.tocoo()
    is_off_diagonal = entries.row != entries.col
    first = entries.row[is_off_diagonal]
    second = entries.col[is_off_diagonal]
    order = np.lexsort([-entries.data[is_off_diagonal] / np.sqrt(overlaps.sum(1))[second], first])
    ranks = np.arange(len(order)) - np.searchsorted(first[order], first[order])  # Among the pairs of the same `first`.
    selected = order[ranks < CANDIDATES_PER_OBJECT]
    return first[selected], second[selected]


def _match_greedily(first: PairIndices, second: PairIndices, object_count: int) -> Int[np.ndarray, " object"]:
    """Merge the pairs in order, skipping those with an already merged member, and return consecutive new ids."""
    targets = np.arange(object_count)
    matched: set[int] = set()
    for target, source in zip(first.tolist(), second.tolist(), strict=True):
        if target not in matched and source not in matched:
            targets[source] = target
            matched |= {target, source}
    return np.unique(targets, return_inverse=True)[1]
