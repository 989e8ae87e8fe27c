"""Builds the tiers of an imported shard, and checks whether an existing one is up to date with its inputs."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from gsvln.shared.graphs import Graph
from gsvln.shared.records import Objects, Record, Tokens
from gsvln.shared.records.tokens import Views2d
from gsvln.shared.store import IMPORTED, Shard, TierData

log = logging.getLogger(__name__)


def has_same_graph(shard: Shard, graph: Graph) -> bool:
    """Return whether `shard` has the viewpoints and positions of `graph`, in any order."""
    stored_positions = dict(zip(shard.viewpoints, shard.positions_m.tolist(), strict=True))
    return stored_positions == dict(zip(graph.viewpoints, graph.positions_m.tolist(), strict=True))


def has_same_map(shard: Shard, map_shard: Shard) -> bool:
    """Return whether all that `shard` copied from `map_shard` is still equal to it."""
    if shard.viewpoints != map_shard.viewpoints or not _has_equal_tier(shard, map_shard, Tokens):
        return False
    if _has_imported_objects(shard):  # They come from a separate file, and take precedence over the map's.
        return True
    if Objects.tier in shard.tiers and Objects.tier in map_shard.tiers:
        return _has_equal_tier(shard, map_shard, Objects)
    return Objects.tier not in shard.tiers and Objects.tier not in map_shard.tiers


def join_tokens(
    map_shard: Shard, views: Mapping[str, Float[np.ndarray, "36 width"]], settings: dict[str, Any]
) -> TierData:
    """Return the tokens of `map_shard` in its row order, with the 2D features that `views` has by viewpoint."""
    tokens = [replace(map_shard.tokens(viewpoint), view_clip=views[viewpoint]) for viewpoint in map_shard.viewpoints]
    return TierData(settings, tokens, map_shard.read_notes(Tokens.tier))


def read_objects(shard: Shard, viewpoints: list[str]) -> list[TierData]:
    """Return the objects tier of `shard` with a row per entry of `viewpoints`, or an empty list if it has none."""
    if Objects.tier not in shard.tiers:
        return []
    stored_notes = shard.read_notes(Objects.tier)
    notes = [stored_notes[shard.get_row_index(viewpoint)] for viewpoint in viewpoints]
    records = [shard.objects(viewpoint) for viewpoint in viewpoints]
    return [TierData(shard.read_settings(Objects.tier), records, notes)]


def read_imported_objects(path: Path, viewpoints: list[str]) -> list[TierData]:
    """Return the objects that were imported into the shard at `path`, to keep them when its views are replaced."""
    if not path.exists():
        return []
    with Shard(path) as shard:
        if not _has_imported_objects(shard):
            return []
        if set(viewpoints) <= set(shard.viewpoints):
            return read_objects(shard, viewpoints)
    log.warning("The graph of %s has new viewpoints, so its objects are removed. Import the objects again.", path)
    return []


def _has_imported_objects(shard: Shard) -> bool:
    return Objects.tier in shard.tiers and IMPORTED in shard.read_settings(Objects.tier)


def _has_equal_tier(shard: Shard, map_shard: Shard, record_type: type[Record]) -> bool:
    """Compare the settings, notes and arrays of one tier, except for what belongs to the imported 2D views."""
    tier = record_type.tier
    settings = [source.read_settings(tier) | {IMPORTED: None} for source in (shard, map_shard)]
    if settings[0] != settings[1] or shard.read_notes(tier) != map_shard.read_notes(tier):
        return False
    if shard.list_missing_fields(record_type):
        return False
    names = ["offsets", *(record_type.get_storage_specs().keys() - Views2d.get_storage_specs().keys())]
    return all(
        np.array_equal(shard.read_array(tier, name), map_shard.read_array(tier, name), equal_nan=True) for name in names
    )
