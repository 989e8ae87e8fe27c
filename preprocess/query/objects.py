"""The labelled list of a scan's objects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gsvln.preprocess.query.confidence import ObjectMatcher
from gsvln.preprocess.query.object_merging import load_merged_objects
from gsvln.preprocess.query.object_status import STATUSES, Status
from gsvln.preprocess.query.text_scorer import TextScorer
from gsvln.shared.records import Tokens
from gsvln.shared.store import Shard


@dataclass(frozen=True)
class MergedObject:
    """An object of a scan, merged from the instances of all viewpoints that see it."""

    id: int
    name: str  # The best label.
    confidence: float  # Of that label.
    low_m: list[float] | None  # Minimum corner of the axis-aligned box in the world frame, or None without depth.
    high_m: list[float] | None  # Maximum corner.
    viewpoints: list[str]
    instances: list[int]  # Rows of the whole scan's instance tokens.
    status: Status


def list_objects(
    shard: Shard, scorer: TextScorer, labels: Sequence[str] | None, include_all: bool
) -> list[MergedObject]:
    """Return the objects of `shard`, in order of their ids.

    Args:
        shard: A shard with Gaussians.
        scorer: The scorer for its encoder.
        labels: The labels to classify into, or None for the default labels.
        include_all: Whether to append the structural surfaces and the unconfirmed fragments.
    """
    merged = load_merged_objects(shard, scorer)
    best_labels, confidences = ObjectMatcher.from_shard(shard, scorer, merged).classify_objects(labels)
    offsets = shard.read_array(Tokens.tier, "offsets")
    rows_by_object = np.split(merged.object_ids.argsort(kind="stable"), np.bincount(merged.object_ids).cumsum())

    objects = []
    for object_id in np.flatnonzero((merged.statuses == STATUSES.index("object")) | include_all).tolist():
        rows = rows_by_object[object_id]
        has_box = np.isfinite(merged.low_m[object_id]).all()
        nodes = np.unique(np.searchsorted(offsets, rows, "right") - 1)
        objects.append(
            MergedObject(
                id=object_id,
                name=best_labels[object_id],
                confidence=float(confidences[object_id]),
                low_m=merged.low_m[object_id].tolist() if has_box else None,
                high_m=merged.high_m[object_id].tolist() if has_box else None,
                viewpoints=[shard.viewpoints[node] for node in nodes],
                instances=rows.tolist(),
                status=STATUSES[merged.statuses[object_id]],
            )
        )
    return objects
