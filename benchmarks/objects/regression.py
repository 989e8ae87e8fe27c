"""Fits the weights of the two logistic regressions of `gsvln.preprocess.query` to maps of the tuning set."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import minimize
from scipy.special import expit

from benchmarks.objects import metrics
from benchmarks.objects.sample_house import SCAN, SampleHouse
from gsvln.jobs.api import Maps
from gsvln.preprocess.query.confidence import CONFIDENCE_WEIGHTS, ObjectMatcher
from gsvln.preprocess.query.object_merging import find_clusters
from gsvln.preprocess.query.object_status import compute_objectness_terms
from gsvln.shared.records import Tokens

L2_PENALTY = 0.2
PRESENT_QUERY_REPEATS = 4  # Users ask for what a building has more often than for what it lacks.
TRAINING_MATCH_COUNT = 3  # per text: the matches that a user acts on

Examples = tuple[dict[str, Float[np.ndarray, " example"]], Bool[np.ndarray, " example"]]


def print_fitted_weights(house_maps: Sequence[tuple[Maps, SampleHouse]], absent_labels: list[str]) -> None:
    """Print `OBJECTNESS_WEIGHTS` and `CONFIDENCE_WEIGHTS` as fitted to all `house_maps`."""
    batches = [batch for maps, house in house_maps for batch in list_objectness_examples(maps, house)]
    print("OBJECTNESS_WEIGHTS =", fit_weights(batches, {}))
    batches = [batch for maps, house in house_maps for batch in list_confidence_examples(maps, house, absent_labels)]
    # These scans are all of one size, so they do not determine the weight of the object count.
    print("CONFIDENCE_WEIGHTS =", fit_weights(batches, {"log_object_count": CONFIDENCE_WEIGHTS["log_object_count"]}))


def list_objectness_examples(maps: Maps, house: SampleHouse) -> Iterator[Examples]:
    """Yield the terms of the clusters of `maps` that have a box, and whether each matches a box of `house`."""
    with maps.shard(SCAN) as shard:
        _, evidence = find_clusters(shard, maps.get_text_scorer(SCAN))
    has_box = np.isfinite(evidence.low_m[:, 0])
    boxes = np.stack([evidence.low_m, evidence.high_m], 1)[has_box]
    is_match = np.isin(np.arange(len(boxes)), metrics.match_boxes(metrics.list_house_boxes(house)[0], boxes))
    yield {name: values[has_box] for name, values in compute_objectness_terms(evidence).items()}, is_match


def list_confidence_examples(maps: Maps, house: SampleHouse, absent_labels: list[str]) -> Iterator[Examples]:
    """Yield the terms of every label's best-scoring objects, and whether most of each is of that label's category."""
    scorer = maps.get_text_scorer(SCAN)
    instance_categories = np.array(metrics.match_instances(maps, house)[0])
    with maps.shard(SCAN) as shard:
        matcher = ObjectMatcher.from_shard(shard, scorer)
        solid_angles = shard.read_array(Tokens.tier, "instance_solid_angles")
    for label in PRESENT_QUERY_REPEATS * house.visible_labels + absent_labels:
        signs = np.where(instance_categories == house.category_by_label.get(label, label), 1, -1)
        is_correct = np.bincount(matcher.object_ids, signs * solid_angles) > 0
        scores = scorer.score_text(label, matcher.features)
        object_ids = (-scores).argsort()[:TRAINING_MATCH_COUNT]
        yield matcher.compute_terms(scores[object_ids], object_ids), is_correct[object_ids]


def fit_weights(batches: Sequence[Examples], fixed_weights: dict[str, float]) -> dict[str, float]:
    """Fit a logistic regression to `batches`, and return its weights by name, including `fixed_weights`."""
    terms = {name: np.concatenate([batch[name] for batch, _ in batches]) for name in batches[0][0]}
    targets = np.concatenate([is_positive for _, is_positive in batches])
    offsets = sum(weight * terms.pop(name) for name, weight in fixed_weights.items())
    inputs = np.column_stack(list(terms.values()))  # (example, term)
    penalties = np.array([L2_PENALTY * (name != "bias") for name in terms])

    def compute_loss(weights: Float[np.ndarray, " term"]) -> tuple[float, Float[np.ndarray, " term"]]:
        logits = inputs @ weights + offsets
        loss = np.logaddexp(0, logits).sum() - targets @ logits + penalties @ weights**2
        return loss, (expit(logits) - targets) @ inputs + 2 * penalties * weights

    weights = minimize(compute_loss, np.zeros(len(terms)), jac=True).x
    return dict(zip(terms, weights.round(2).tolist(), strict=True)) | fixed_weights
