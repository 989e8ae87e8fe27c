"""Queries on a map directory that training and evaluation make before they load its features."""

from collections.abc import Sequence
from pathlib import Path

import torch

from gsvln.navigator.data.episodes import Episode
from gsvln.navigator.data.feature_store import FeatureStore, RecordType, load_feature_store
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError, format_truncated_list
from gsvln.shared.records import Objects, Tokens
from gsvln.shared.store import IMPORTED
from gsvln.shared.store.directory import get_shard_path, open_shard, open_shards

SAMPLED_SCAN_COUNT = 15


def validate_shards_exist(maps: Path, episodes: Sequence[Episode], source: str) -> None:
    """Raise UserError unless `maps` has a shard for every scan of `episodes`, whose file or split is `source`."""
    scans = sorted({episode.scan for episode in episodes})
    if missing_scans := [scan for scan in scans if not get_shard_path(maps, scan).exists()]:
        try:
            next(open_shards(maps, missing_scans, []))
        except UserError as error:
            raise UserError(f"{source} has episodes in {format_truncated_list(missing_scans)}, and {error}") from error


def sample_tokens(
    data: DataDirectory, maps: Path, episodes: Sequence[Episode], record_types: Sequence[RecordType]
) -> FeatureStore:
    """Load `record_types` from `maps` onto the CPU for an evenly spaced sample of the scans of `episodes`."""
    scans = sorted({episode.scan for episode in episodes})
    stride = max(len(scans) // SAMPLED_SCAN_COUNT, 1)
    graphs = [data.graph(scan) for scan in scans[::stride]]
    return load_feature_store(maps, graphs, record_types, torch.device("cpu"))


def has_text_encoder(maps: Path, scan: str) -> bool:
    """Return whether the shard of `scan` names a text encoder, which imported features may lack."""
    with open_shard(maps, scan) as shard:
        return "clip" in shard.read_settings(Tokens.tier)


def has_map(maps: Path, scan: str) -> bool:
    """Return whether the shard of `scan` has tokens of a Gaussian map, and not only imported views."""
    with open_shard(maps, scan) as shard:
        return shard.has_map


def list_foreign_fields(maps: Path, scan: str) -> list[str]:
    """List the imported features of `scan` that are not in the embedding space of the maps' text encoder."""
    tiers = {"view_clip": Tokens.tier, "features": Objects.tier}
    with open_shard(maps, scan) as shard:
        encoder = shard.read_settings(Tokens.tier).get("clip", {}).get("model")
        origins = {name: shard.read_settings(tier).get(IMPORTED) for name, tier in tiers.items() if tier in shard.tiers}
    return [name for name, origin in origins.items() if origin and (origin["clip"] or {}).get("model") != encoder]
