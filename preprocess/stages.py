"""The dependency graph of a map's stages, and the settings that enter each tier's fingerprint.

colour ─> groups ─┬─> embeddings ─┬─> tokens           colour, boxes ─> objects
depth ────┴───────┴─> gaussians ──┘
"""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import Any

from gsvln.preprocess.config import CAPTURE_UNITS_PER_M, MapConfig
from gsvln.shared.records import Gaussians, GroupLabels, Objects, Semantics, Tokens

Settings = dict[str, Any]
"""Values by dotted name, such as `fit.steps`."""


@dataclass(frozen=True)
class Stage:
    """The computation of one tier."""

    dependencies: tuple[str, ...]
    """The tiers that it reads. Their settings enter its fingerprint too."""
    settings: tuple[str, ...]
    """The dotted names, or whole sections, of the settings that it reads."""
    version: int = 1
    """Increment it when the same settings would give different values, so that old shards are not reused."""


ENCODER_SETTINGS = ("clip.model", "clip.kind", "clip.ls_init_value", "clip.pool_type")
STAGES = {
    GroupLabels.tier: Stage((), ("source", "no_depth", "segment", "group", "fit.face_size"), version=2),
    Semantics.tier: Stage((GroupLabels.tier,), ("clip",), version=2),
    Gaussians.tier: Stage((GroupLabels.tier,), ("seed", "fit"), version=2),
    Tokens.tier: Stage((Semantics.tier, Gaussians.tier), ()),
    Objects.tier: Stage((), ("source", *ENCODER_SETTINGS, "clip.crop_size")),
}
IMAGE_TIERS = (GroupLabels.tier, Semantics.tier, Gaussians.tier)  # Computing these requires the images.
MAP_TIERS = (*IMAGE_TIERS, Tokens.tier)

# Any other setting is recorded only if it differs from its default, so that adding a setting invalidates no shard.
ALWAYS_RECORDED = {
    "segment": ("model", "image_size", "grid", "rounds", "prompts_per_round", "min_quality", "min_stability"),
    "group": ("max_instances", "min_pixels"),
    "clip": ("model", "view_size", "crop_size", "instances"),
    "seed": ("gaussians", "placement"),
    "fit": ("face_size", "steps", "sigma", "ssim_stride"),
}
# The behaviour before these settings existed. It replaces their defaults in the rule above.
IMPLICIT_VALUES = {"group.by": "mask", "seed.outline_weight": 0.0}


def get_recorded_settings(config: MapConfig) -> Settings:
    """Return the settings of `config` that shards record."""
    settings = flatten_settings(asdict(config))
    units_per_m = config.depth_units_per_m
    settings["depth_units_per_m"] = None if units_per_m in (None, CAPTURE_UNITS_PER_M) else float(units_per_m)
    defaults = flatten_settings(asdict(MapConfig())) | IMPLICIT_VALUES
    always_recorded = {f"{section}.{name}" for section, names in ALWAYS_RECORDED.items() for name in names}
    return {name: value for name, value in settings.items() if name in always_recorded or value != defaults[name]}


def build_config(settings: Settings) -> MapConfig:
    """Invert `get_recorded_settings`, ignoring the keys of `settings` that are not config fields."""
    return _build_section(MapConfig, IMPLICIT_VALUES | settings, prefix="")


def find_ancestors(tier: str, settings: Settings) -> set[str]:
    """Return the tiers that `tier` depends on under `settings`, directly or transitively."""
    parents = set(STAGES[tier].dependencies)
    if tier == Gaussians.tier and settings.get("fit.sigma") == "mean":
        parents.add(Semantics.tier)
    return parents.union(*(find_ancestors(parent, settings) for parent in parents))


def uses_depth(tier: str, settings: Settings) -> bool:
    """Return whether the depth images are among the recorded inputs of `tier` under `settings`."""
    if settings.get("no_depth"):
        return False
    groups_by_object = settings.get("group.by") == "object"
    return tier in (Gaussians.tier, Tokens.tier) or (tier == GroupLabels.tier and groups_by_object)


def select_tier_settings(tier: str, settings: Settings) -> dict[str, Any]:
    """Return the `settings` and algorithm versions that determine `tier`, nested by section as a shard stores them."""
    ancestors = find_ancestors(tier, settings)
    stages = (tier, *ancestors)
    relevant_names = {name for stage in stages for name in STAGES[stage].settings}
    if any(uses_depth(stage, settings) for stage in stages):
        relevant_names.add("depth_units_per_m")
    selected = {name: value for name, value in settings.items() if relevant_names & {name, name.partition(".")[0]}}
    for ancestor in ancestors:
        # Version 1 is implicit, except that released tokens record the version of their Gaussians.
        if get_version(ancestor, settings) > 1 or (tier, ancestor) == (Tokens.tier, Gaussians.tier):
            selected[f"{ancestor}_algorithm"] = get_version(ancestor, settings)
    return nest_settings(selected | {"algorithm": get_version(tier, settings)})


def get_version(tier: str, settings: Settings) -> int:
    """Return the version of the algorithm of `tier`: the current one, unless `settings` name that of a shard."""
    return settings.get(f"{tier}_algorithm", STAGES[tier].version)


def select_versions(token_settings: Settings) -> Settings:
    """Return the versions of the `IMAGE_TIERS` from the `token_settings` of a shard, in which 1 is implicit."""
    return {f"{tier}_algorithm": token_settings.get(f"{tier}_algorithm", 1) for tier in IMAGE_TIERS}


def select_stages_to_run(stale_tiers: Collection[str], valid_tiers: Collection[str], settings: Settings) -> set[str]:
    """Return `stale_tiers`, their dependencies outside `valid_tiers`, and all descendants of both under `settings`."""
    dependencies = {dependency for tier in stale_tiers for dependency in STAGES[tier].dependencies}
    stages = set(stale_tiers) | dependencies.difference(valid_tiers)
    return stages | {tier for tier in MAP_TIERS if find_ancestors(tier, settings) & stages}


def flatten_settings(sections: Mapping[str, Any]) -> Settings:
    """Convert one level of nested `sections` to dotted names."""
    settings: Settings = {}
    for name, value in sections.items():
        if isinstance(value, dict):
            settings |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            settings[name] = value
    return settings


def nest_settings(settings: Settings) -> dict[str, Any]:
    """Convert the dotted names of `settings` to one level of nested sections."""
    sections: dict[str, Any] = {}
    for dotted_name, value in settings.items():
        section, _, name = dotted_name.rpartition(".")
        parent = sections.setdefault(section, {}) if section else sections
        parent[name] = value
    return sections


def _build_section(config_class: Any, settings: Settings, prefix: str) -> Any:
    values = {}
    for field in fields(config_class):
        dotted_name = prefix + field.name
        if is_dataclass(field.type):
            values[field.name] = _build_section(field.type, settings, f"{dotted_name}.")
        elif dotted_name in settings:
            values[field.name] = settings[dotted_name]
    return config_class(**values)
