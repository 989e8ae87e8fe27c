"""Decides whether a cluster of instances is an object, a structural surface or an unconfirmed fragment."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit

from gsvln.preprocess.query.labels import load_default_labels
from gsvln.preprocess.query.object_boxes import Corners

Status = Literal["object", "structure", "unconfirmed"]
STATUSES: tuple[Status, ...] = get_args(Status)

STRUCTURAL_LABELS = (
    "wall",
    "floor",
    "ceiling",
    "skirting board",
    "beam",
    "column",
    "hallway",
    "doorway",
    "archway",
    "door frame",
)
MAX_OBJECT_SIDE_M = 3.3
MAX_ELONGATED_WIDTH_M = 0.4  # A wider box is not a strip, however long.
SOLID_ANGLE_RANGE = (1e-4, 0.1)  # in steradians
MAX_LABEL_SCORE = 5.0  # in standard deviations

# The log-odds that a cluster is one whole object. `make bench-objects ARGS=--tune` fits this logistic regression.
OBJECTNESS_WEIGHTS = {
    "confirmations": 1.57,
    "contradictions": -0.62,
    "structural_fraction": -0.16,
    "object_score": 0.31,
    "structure_score": -0.94,
    "is_oversized": -1.33,
    "log_aspect": 0.78,
    "log_solid_angle": 0.48,
    "bias": 2.19,
}
MIN_OBJECTNESS = 0.18  # the probability from which a cluster is listed. An omission is worse than an extra row.


@dataclass(frozen=True)
class ObjectEvidence:
    """What is known of every cluster of instances."""

    low_m: Corners
    high_m: Corners
    solid_angles: Float[np.ndarray, " object"]  # the sum over its instances
    label_scores: Float[np.ndarray, "object label"]  # of the default labels, in standard deviations
    # The mean number of other viewpoints that see this cluster, or another one, at a point of this cluster,
    # discounted in a dense scan.
    confirmations: Float[np.ndarray, " object"]
    contradictions: Float[np.ndarray, " object"]
    structural_fractions: Float[np.ndarray, " object"]  # of the votes on its points


def judge_objects(evidence: ObjectEvidence) -> Int[np.ndarray, " object"]:
    """Return the index into `STATUSES` of every cluster."""
    terms = compute_objectness_terms(evidence)
    is_object = expit(sum(weight * terms[name] for name, weight in OBJECTNESS_WEIGHTS.items())) >= MIN_OBJECTNESS
    # A cluster without depth cannot be merged, so it may duplicate one that has a box.
    has_box = np.isfinite(evidence.low_m[:, 0])
    is_object &= has_box | ~has_box.any()
    is_structure = (evidence.structural_fractions > 0.5) | (terms["structure_score"] > terms["object_score"])
    return np.select([is_object, is_structure], [0, 1], 2)


def compute_objectness_terms(evidence: ObjectEvidence) -> dict[str, Float[np.ndarray, " object"]]:
    """Return the inputs of the logistic regression, by their names in `OBJECTNESS_WEIGHTS`."""
    is_structural_label = np.isin(load_default_labels(), STRUCTURAL_LABELS)
    _, widths_m, lengths_m = np.sort(evidence.high_m - evidence.low_m, 1).T
    aspects = widths_m.clip(max=MAX_ELONGATED_WIDTH_M) / lengths_m.clip(min=MAX_ELONGATED_WIDTH_M)
    return {
        "confirmations": np.log1p(evidence.confirmations),
        "contradictions": np.log1p(evidence.contradictions),
        "structural_fraction": evidence.structural_fractions,
        "object_score": evidence.label_scores[:, ~is_structural_label].max(1).clip(max=MAX_LABEL_SCORE),
        "structure_score": evidence.label_scores[:, is_structural_label].max(1),
        "is_oversized": (lengths_m > MAX_OBJECT_SIDE_M).astype(float),
        "log_aspect": np.nan_to_num(np.log(aspects)),
        "log_solid_angle": np.log(evidence.solid_angles.clip(*SOLID_ANGLE_RANGE)),
        "bias": np.ones(len(lengths_m)),
    }
