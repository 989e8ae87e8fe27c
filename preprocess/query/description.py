"""A textual description of a viewpoint, for language-model agents."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gsvln.preprocess.query.confidence import MIN_MATCH_CONFIDENCE, ObjectMatcher
from gsvln.preprocess.query.text_scorer import TextScorer
from gsvln.shared import geometry
from gsvln.shared.records import Objects, Tokens

MAX_INSTANCE_COUNT = 24
STRUCTURAL_LABELS = {"wall", "floor", "ceiling", "skirting board"}  # Present in every room, so uninformative.
AHEAD_TOLERANCE_DEGREES = 10
MAX_LANDMARK_ANGLE = math.radians(25)  # Between a candidate and an instance that it leads towards.
MIN_REPORTED_RISE_M = 0.3


@dataclass(frozen=True)
class VisibleObject:
    """A labelled instance of the map, or one of REVERIE's objects if `object_id` is set."""

    name: str
    heading: float  # World frame, in radians.
    distance_m: float = math.nan  # Horizontal. NaN if unknown.
    object_id: int | None = None


def list_visible_instances(tokens: Tokens, scorer: TextScorer) -> list[VisibleObject]:
    """Return the non-structural instances of `tokens` that `scorer` labels confidently, by descending solid angle."""
    if not len(tokens.instance_features):
        return []
    labels, confidences = ObjectMatcher(
        scorer, tokens.instance_features, tokens.instance_solid_angles
    ).classify_objects()
    headings = geometry.compute_heading(tokens.instance_directions)
    distances_m = np.hypot(tokens.instance_centres_m[:, 0], tokens.instance_centres_m[:, 1])
    rows = (-tokens.instance_solid_angles).argsort(kind="stable")
    instances = [
        VisibleObject(labels[row], float(headings[row]), float(distances_m[row]))
        for row in rows[confidences[rows] >= MIN_MATCH_CONFIDENCE]
        if labels[row] not in STRUCTURAL_LABELS
    ]
    return instances[:MAX_INSTANCE_COUNT]


def list_visible_objects(objects: Objects, scorer: TextScorer | None) -> list[VisibleObject]:
    """Return REVERIE's `objects` with the labels that `scorer` predicts, or as "object" without a scorer.

    The annotated names are never used, since they would leak the ground truth.
    """
    labels = ["object"] * len(objects.ids)
    if scorer and labels:
        labels, _ = scorer.classify_features(objects.features)
    headings = geometry.compute_heading(objects.directions).tolist()
    return [
        VisibleObject(label, heading, object_id=object_id)
        for label, heading, object_id in zip(labels, headings, objects.ids.tolist(), strict=True)
    ]


def describe_surroundings(
    visible_objects: Sequence[VisibleObject], candidates: Sequence[tuple[Sequence[float], bool]], heading: float
) -> str:
    """Describe the visible objects and the candidates relative to the agent.

    Args:
        visible_objects: The instances and REVERIE objects at the viewpoint.
        candidates: For every candidate, its world-frame offset in metres and whether it has been visited.
        heading: The agent's heading in radians.
    """
    left_to_right = sorted(visible_objects, key=lambda item: _compute_relative_heading(item.heading, heading))
    instances = [item for item in left_to_right if item.object_id is None]
    targets = [item for item in left_to_right if item.object_id is not None]
    lines = []
    if instances:
        lines.append("Around you, from left to right:")
        lines += [f"- {item.name}: {_format_location(item.heading, heading, item.distance_m)}" for item in instances]
    if targets:
        lines.append("Objects that you can choose:")
        lines += [f"- {item.object_id}, {item.name}: {_format_location(item.heading, heading)}" for item in targets]
    lines.append("You can go:" if candidates else "You can go nowhere from here.")
    for index, (offset_m, is_visited) in enumerate(candidates):
        lines.append(f"{index}. {_describe_candidate(offset_m, is_visited, instances, heading)}")
    return "\n".join(lines)


def _describe_candidate(
    offset_m: Sequence[float], is_visited: bool, instances: Sequence[VisibleObject], agent_heading: float
) -> str:
    x, y, z = offset_m
    candidate_heading = math.atan2(x, y)
    phrases = [_format_location(candidate_heading, agent_heading, math.hypot(x, y))]
    if abs(z) > MIN_REPORTED_RISE_M:
        phrases.append(f"{abs(z):.1f} m {'up' if z > 0 else 'down'}")
    landmarks = dict.fromkeys(
        instance.name
        for instance in instances
        if abs(_compute_relative_heading(instance.heading, candidate_heading)) < MAX_LANDMARK_ANGLE
    )
    if landmarks:
        phrases.append(f"towards {' and '.join(landmarks)}")
    if is_visited:
        phrases.append("where you have been")
    return ", ".join(phrases)


def _compute_relative_heading(heading: float, reference_heading: float) -> float:
    """Return the angle in [-π, π] from `reference_heading` to `heading`, positive to the right."""
    return math.remainder(heading - reference_heading, math.tau)


def _format_location(heading: float, agent_heading: float, distance_m: float = math.nan) -> str:
    degrees = math.degrees(_compute_relative_heading(heading, agent_heading))
    if abs(degrees) < AHEAD_TOLERANCE_DEGREES:
        direction = "ahead"
    elif abs(degrees) > 180 - AHEAD_TOLERANCE_DEGREES:
        direction = "behind"
    else:
        direction = f"{abs(degrees):.0f}° {'right' if degrees > 0 else 'left'}"
    return direction if math.isnan(distance_m) else f"{direction}, {distance_m:.1f} m"
