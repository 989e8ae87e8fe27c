"""The calibrated probability that an object is what a text describes: the only source of confidences.

It is a logistic regression on the terms of `CONFIDENCE_WEIGHTS`. Scores are in units of their standard deviation over
the default labels, so one set of weights serves every encoder and preset.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.special import expit, logsumexp

from gsvln.preprocess.query.object_merging import ObjectAssignment, load_merged_objects, pool_features
from gsvln.preprocess.query.text_scorer import Features, TextScorer
from gsvln.shared.records import Gaussians, Tokens
from gsvln.shared.store import Shard

MIN_MATCH_CONFIDENCE = 0.5  # The minimum confidence of a good match.
MAX_CONFIDENCE = 0.99  # Scores beyond those that the regression was fitted on do not make a match certain.
COMPETITION_SHARPNESS = 1.5  # of the soft maximum over labels, per standard deviation
REFERENCE_OBJECT_COUNT = 400
SOLID_ANGLE_RANGE = (1e-3, 0.1)  # in steradians

# `make bench-objects ARGS=--tune` fits these.
CONFIDENCE_WEIGHTS = {
    "score": 1.44,  # of the text, for the object's pooled feature
    "competition": -1.07,  # the soft maximum of the default labels' scores, and at least `score`
    "confirmations": 0.69,  # log(1 + the other viewpoints that see this object there)
    "log_solid_angle": 0.34,  # of all its instances together
    "structural_fraction": -0.64,
    "log_object_count": -0.65,  # relative to the reference. The more objects, the more match a text by chance.
    "bias": 0.36,
}

ObjectValues = Float[np.ndarray, " object"]


class ObjectMatcher:
    """Matches texts to the objects of one scan or viewpoint.

    Args:
        scorer: The scorer for the encoder of `features`.
        features: The feature of every instance.
        solid_angles: The solid angle of every instance.
        merged: The objects of those instances. With None, every instance is an object of its own.

    Attributes:
        object_ids: The object of every instance.
        features: The pooled feature of every object.
    """

    def __init__(
        self,
        scorer: TextScorer,
        features: Features,
        solid_angles: Float[np.ndarray, " instance"],
        merged: ObjectAssignment | None = None,
    ) -> None:
        self._scorer = scorer
        self.merged = merged
        self.object_ids = merged.object_ids if merged else np.arange(len(features))
        self.features = pool_features(self.object_ids, features, solid_angles)
        self._solid_angles = np.bincount(self.object_ids, solid_angles)
        self._score_std = scorer.estimate_score_std(features)

    @staticmethod
    def from_shard(shard: Shard, scorer: TextScorer, merged: ObjectAssignment | None = None) -> "ObjectMatcher":
        """Create the matcher for `shard`. Unless `merged` is given, its instances are merged if it has Gaussians."""
        if merged is None and Gaussians.tier in shard.tiers:
            merged = load_merged_objects(shard, scorer)
        features = shard.read_array(Tokens.tier, "instance_features")
        return ObjectMatcher(scorer, features, shard.read_array(Tokens.tier, "instance_solid_angles"), merged)

    def match_text(self, text: str) -> ObjectValues:
        """Return the confidence that `text` describes every object."""
        return self._calibrate_scores(self._scorer.score_text(text, self.features))

    def classify_objects(
        self, labels: Sequence[str] | None = None, object_ids: np.ndarray | slice = slice(None)
    ) -> tuple[list[str], ObjectValues]:
        """Return the best of `labels`, by default those of `labels.txt`, and its confidence, for `object_ids`."""
        best_labels, scores = self._scorer.classify_features(self.features[object_ids], labels)
        return best_labels, self._calibrate_scores(scores, object_ids)

    def compute_terms(
        self, scores: ObjectValues, object_ids: np.ndarray | slice = slice(None)
    ) -> dict[str, ObjectValues]:
        """Return the inputs of the regression, given one text's `scores` for `object_ids`."""
        scores = scores / self._score_std
        label_scores = self._scorer.score_default_labels(self.features[object_ids]) / self._score_std
        competition = logsumexp(COMPETITION_SHARPNESS * label_scores, 1) / COMPETITION_SHARPNESS
        zeros = np.zeros(len(scores))
        merged = self.merged
        return {
            "score": scores,
            "competition": np.maximum(competition, scores),
            "confirmations": np.log1p(merged.confirmations[object_ids]) if merged else zeros,
            "log_solid_angle": np.log(self._solid_angles[object_ids].clip(*SOLID_ANGLE_RANGE)),
            "structural_fraction": merged.structural_fractions[object_ids] if merged else zeros,
            "log_object_count": zeros + np.log(max(len(self.features), 1) / REFERENCE_OBJECT_COUNT),
            "bias": zeros + 1,
        }

    def _calibrate_scores(self, scores: ObjectValues, object_ids: np.ndarray | slice = slice(None)) -> ObjectValues:
        terms = self.compute_terms(scores, object_ids)
        return MAX_CONFIDENCE * expit(sum(weight * terms[name] for name, weight in CONFIDENCE_WEIGHTS.items()))
