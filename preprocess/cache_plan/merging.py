"""Merges a scan's reused records and partial shards into its shard, and pools any tokens that are in neither."""

import logging
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby

from gsvln.preprocess.cache_plan.plan import ScanPlan
from gsvln.preprocess.cache_plan.stored_settings import Note, StoredTiers
from gsvln.preprocess.sources.poses.records import SHARD_KEY
from gsvln.shared.errors import format_truncated_list
from gsvln.shared.records import Gaussians, Record, Tokens
from gsvln.shared.store import Shard, TierData, write_shard

log = logging.getLogger(__name__)


def merge_partial_shards(plan: ScanPlan) -> None:
    """Publish the shard of a `plan` whose tasks are complete, and only then delete its partial shards."""
    if not plan.is_up_to_date:
        _publish_shard(plan)
    shutil.rmtree(plan.partial_directory, ignore_errors=True)
    plan.inputs.save_stamps()


def _publish_shard(plan: ScanPlan) -> None:
    graph = plan.scan.graph
    tiers = {
        tier: _gather_tier(plan, tier)
        for tier, paths in plan.record_paths.items()
        if len(paths) == len(graph.viewpoints) or tier == Tokens.tier
    }
    as_given = plan.spec.as_given
    if plan.scan.capture:
        as_given |= {SHARD_KEY: asdict(plan.scan.capture)}
    write_shard(plan.shard_path, graph.scan, graph.viewpoints, graph.positions_m, *tiers.values(), as_given=as_given)

    notes = zip(graph.viewpoints, tiers[Gaussians.tier].notes or (), strict=True)
    viewpoints_without_depth = [viewpoint for viewpoint, note in notes if note.get("psnr", 0) is None]
    if viewpoints_without_depth and not plan.spec.config.no_depth:
        log.warning(
            "scan %s: %s had no valid depth. The shard has views and instances there, but no Gaussians.",
            graph.scan,
            format_truncated_list(viewpoints_without_depth),
        )


def _gather_tier(plan: ScanPlan, tier: str) -> TierData:
    notes_tier = Gaussians.tier if tier == Tokens.tier else tier  # Tokens have their Gaussians' inputs and quality.
    paths = plan.record_paths[notes_tier]
    notes: dict[str, Note] = {}
    for path in set(paths.values()):
        with Shard(path) as shard:
            stored_notes = StoredTiers(shard).read_notes(notes_tier)
        notes |= {viewpoint: note for viewpoint, note in stored_notes.items() if paths.get(viewpoint) == path}
    ordered_notes = [notes[viewpoint] for viewpoint in plan.scan.graph.viewpoints]
    return TierData(plan.spec.get_tier_settings(tier), _iter_records(plan, tier), ordered_notes)


def _iter_records(plan: ScanPlan, tier: str) -> Iterator[Record]:
    """Yield records lazily, since the decoded records of a large scan take gigabytes."""
    paths = plan.record_paths[tier]
    for path, viewpoints in groupby(plan.scan.graph.viewpoints, lambda name: paths.get(name, plan.shard_path)):
        with Shard(path) as shard:
            for viewpoint in viewpoints:
                if viewpoint in paths:
                    yield StoredTiers(shard).read_record(tier, viewpoint)
                else:
                    yield _pool_tokens(shard, viewpoint)


def _pool_tokens(shard: Shard, viewpoint: str) -> Tokens:
    from gsvln.preprocess.pooling import pool  # Imports PyTorch, which is slow.

    return pool(shard.gaussians(viewpoint), shard.semantics(viewpoint))
