"""Reads the settings and tiers that existing shards were built with."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gsvln.preprocess.config import MapConfig
from gsvln.preprocess.stages import Settings, build_config, flatten_settings, select_tier_settings, select_versions
from gsvln.shared.errors import UserError
from gsvln.shared.records import TIERS, Record, Semantics, Tokens
from gsvln.shared.store import Shard
from gsvln.shared.weights import PINNED_NAMES

MODEL_SETTINGS = ("segment.model", "clip.model")

Note = dict[str, Any]
"""One viewpoint's metadata in one tier: its input hashes and, for Gaussians and tokens, the quality of the fit."""


@dataclass(frozen=True)
class StoredTiers:
    """Reads a shard by stage. A shard without an embeddings tier supplies the embeddings from its tokens."""

    shard: Shard

    def has_tier(self, tier: str) -> bool:
        """Return whether the records of `tier` can be read."""
        return self._get_storage_tier(tier) in self.shard.tiers

    def read_settings(self, tier: str) -> dict[str, Any]:
        """Return the settings that `tier` was built with."""
        storage_tier = self._get_storage_tier(tier)
        settings = self.shard.read_settings(storage_tier)
        if storage_tier == tier:
            return settings
        return select_tier_settings(tier, flatten_settings(settings) | select_versions(settings))

    def read_notes(self, tier: str) -> dict[str, Note]:
        """Return the notes of `tier` by viewpoint."""
        return dict(zip(self.shard.viewpoints, self.shard.read_notes(self._get_storage_tier(tier)), strict=True))

    def read_record(self, tier: str, viewpoint: str) -> Record:
        """Return the record of `viewpoint` in `tier`."""
        if tier == Semantics.tier:
            return self.shard.semantics(viewpoint)
        return self.shard.read_record(TIERS[tier], viewpoint)

    def _get_storage_tier(self, tier: str) -> str:
        return Tokens.tier if tier == Semantics.tier and tier not in self.shard.tiers else tier


@dataclass(frozen=True)
class StoredBuildSettings:
    """The settings that one or more shards were built with."""

    recorded: Settings
    """Identifies models by the hashes of their weights."""
    config: MapConfig
    """Identifies models by name, or by hash if the shard records no name."""


def read_directory_settings(maps_directory: Path) -> list[StoredBuildSettings]:
    """Return the distinct settings of the shards in `maps_directory`, or else those of its newest partial shard."""
    paths = sorted(maps_directory.glob("[!.]*.h5"))
    if not paths:
        partial_shards = maps_directory.glob(".pieces/*/[!.]*.map.*.h5")
        paths = sorted(partial_shards, key=lambda path: path.stat().st_mtime)[-1:]
    distinct_settings: list[StoredBuildSettings] = []
    for path in paths:
        # An unreadable shard is reported by the code that needs its content.
        with suppress(UserError, OSError, KeyError, TypeError), Shard(path) as shard:
            recorded = flatten_settings(shard.read_settings(Tokens.tier))
            model_names = {name: PINNED_NAMES.get(recorded[name], recorded[name]) for name in MODEL_SETTINGS}
            if all(recorded != settings.recorded for settings in distinct_settings):
                config = build_config(recorded | model_names | shard.as_given)
                distinct_settings.append(StoredBuildSettings(recorded, config))
    return distinct_settings


def find_recorded_settings(section: str, model_name: str, stored: list[StoredBuildSettings]) -> Settings | None:
    """Return the first recorded settings in `stored` whose `<section>.model` was given as `model_name`."""
    for settings in stored:
        if getattr(settings.config, section).model == model_name:
            return settings.recorded
    return None
