"""The records that make up a map. Vectors use world axes, with the origin at the viewpoint."""

from gsvln.shared.records.base import Record
from gsvln.shared.records.perception import Gaussians, GroupLabels, Objects, Semantics
from gsvln.shared.records.tokens import INSTANCE_GEOMETRY, SCENE_GEOMETRY, VIEW_GEOMETRY, Tokens

__all__ = [
    "INSTANCE_GEOMETRY",
    "SCENE_GEOMETRY",
    "TIERS",
    "VIEW_GEOMETRY",
    "Gaussians",
    "GroupLabels",
    "Objects",
    "Record",
    "Semantics",
    "Tokens",
]

_TIER_RECORDS: tuple[type[Record], ...] = GroupLabels, Semantics, Gaussians, Tokens, Objects
TIERS = {record_type.tier: record_type for record_type in _TIER_RECORDS}
"""The record class of every tier, by name, in pipeline order."""
