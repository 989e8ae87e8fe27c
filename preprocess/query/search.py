"""Open-vocabulary search: the objects that best match a text, over any number of scans."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float

from gsvln.preprocess.query.confidence import MIN_MATCH_CONFIDENCE, ObjectMatcher
from gsvln.preprocess.query.text_scorer import TextScorer
from gsvln.shared.records import Tokens
from gsvln.shared.records.tokens import InstanceTokens
from gsvln.shared.store import Shard
from gsvln.shared.store.directory import find_viewpoint_scan, open_shard, open_shards

UNMEASURED_RANGE_M = 5.0  # The range assumed for an instance without depth.
MIN_SEARCHED_SCAN_COUNT = 5


@dataclass(frozen=True)
class Match:
    """An object that matches a query, represented by its highest-scoring instance."""

    scan: str
    viewpoint: str
    instance: int  # Index among the viewpoint's instances.
    score: float  # The instance's cosine similarity.
    position: list[float]  # World frame, in metres. Without depth, `UNMEASURED_RANGE_M` along the instance's direction.
    range_m: float | None  # None without depth.
    confidence: float  # The object's.
    good: bool  # Whether the confidence is at least 0.5.
    name: str  # The object's best label, independent of the query.
    object: int | None  # None in a shard without Gaussians, whose instances cannot be merged.


def search_objects(
    maps: Path,
    scans: Sequence[str],
    scorer: TextScorer,
    text: str,
    top_k: int,
    labels: Sequence[str] | None,
    viewpoint: str | None,
) -> list[Match]:
    """Return the `top_k` objects that best match `text`, in descending order of confidence.

    Merging a scan's instances takes seconds, so only the scans with the highest-scoring instances are searched:
    `top_k` of them, and at least `MIN_SEARCHED_SCAN_COUNT`.

    Args:
        maps: Directory of the shards.
        scans: The scans to search.
        scorer: The scorer for the shards' encoder.
        text: The query.
        top_k: Maximum number of matches.
        labels: Candidates for `Match.name`, or None for the default labels.
        viewpoint: If set, only this viewpoint's instances are searched.
    """
    query_vector = scorer.embed_query(text)
    if viewpoint:
        scans = [find_viewpoint_scan(maps, scans, viewpoint)]
    shards = open_shards(maps, scans, [Tokens.tier])
    max_scores = {shard.scan: _compute_max_score(shard, query_vector) for shard in shards}
    matches: list[Match] = []
    for scan in heapq.nlargest(max(top_k, MIN_SEARCHED_SCAN_COUNT), max_scores, max_scores.__getitem__):
        with open_shard(maps, scan) as shard:
            matches += _search_shard(shard, scorer, text, top_k, labels, viewpoint)
    return heapq.nlargest(top_k, matches, key=lambda match: match.confidence)


def _compute_max_score(shard: Shard, query_vector: Float[np.ndarray, " feature_dim"]) -> float:
    """Return the highest score in `shard`, at the precision of the stored features."""
    features = torch.from_numpy(shard.read_array(Tokens.tier, "instance_features"))  # (instance, feature_dim)
    return float((features @ torch.from_numpy(query_vector).to(features.dtype)).max()) if len(features) else -1


def _search_shard(
    shard: Shard, scorer: TextScorer, text: str, top_k: int, labels: Sequence[str] | None, viewpoint: str | None
) -> Iterator[Match]:
    """Yield the `top_k` matches of one shard, in descending order of confidence."""
    offsets = shard.read_array(Tokens.tier, "offsets")
    instances = shard.read_raw_record(InstanceTokens)
    if not len(instances.instance_features):
        return
    scores = scorer.score_text(text, instances.instance_features)
    matcher = ObjectMatcher.from_shard(shard, scorer)
    confidences = matcher.match_text(text)[matcher.object_ids]  # (instance,)

    start, stop = offsets[shard.get_row_index(viewpoint) :][:2] if viewpoint else offsets[[0, -1]]
    rows = start + np.lexsort([-scores[start:stop], -confidences[start:stop]])
    _, best_rank_per_object = np.unique(matcher.object_ids[rows], return_index=True)
    rows = rows[np.sort(best_rank_per_object)[:top_k]]

    best_labels, _ = matcher.classify_objects(labels, matcher.object_ids[rows])
    for row, label in zip(rows, best_labels, strict=True):
        node = np.searchsorted(offsets, row, side="right") - 1
        centre_m = instances.instance_centres_m[row].astype(float)
        has_depth = np.isfinite(centre_m).all()
        offset_m = centre_m if has_depth else UNMEASURED_RANGE_M * instances.instance_directions[row]
        yield Match(
            scan=shard.scan,
            viewpoint=shard.viewpoints[node],
            instance=int(row - offsets[node]),
            score=float(scores[row]),
            position=(shard.positions_m[node] + offset_m).tolist(),
            range_m=float(np.linalg.norm(centre_m)) if has_depth else None,
            confidence=float(confidences[row]),
            good=bool(confidences[row] >= MIN_MATCH_CONFIDENCE),
            name=label,
            object=int(matcher.object_ids[row]) if matcher.merged else None,
        )
