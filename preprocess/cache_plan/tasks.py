"""The messages between the driver and a worker: one build specification, then a task and a result per viewpoint."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gsvln.preprocess.cache_plan.stored_settings import find_recorded_settings, read_directory_settings
from gsvln.preprocess.config import MapConfig
from gsvln.preprocess.models import PretrainedModel
from gsvln.preprocess.sources.base import PosedViewpoint
from gsvln.preprocess.sources.poses.conventions import Convention
from gsvln.preprocess.stages import (
    IMAGE_TIERS,
    MAP_TIERS,
    STAGES,
    Settings,
    get_recorded_settings,
    get_version,
    select_tier_settings,
    select_versions,
)
from gsvln.shared.boxes import Box
from gsvln.shared.data import DataDirectory
from gsvln.shared.files import compute_fingerprint
from gsvln.shared.records import GroupLabels, Objects, Semantics

PARTS = {"map": MAP_TIERS, "objects": (Objects.tier,)}
"""The tiers that a worker writes together to one partial shard, by the name of that part."""


@dataclass(frozen=True)
class MapBuildSpec:
    """The settings and models that are common to all tasks of a job."""

    config: MapConfig
    all_settings: Settings
    """The settings as shards record them, with models identified by the hashes of their weights."""
    segmenter: PretrainedModel
    encoder: PretrainedModel
    skip_corrupt_depth: bool = False
    data: DataDirectory = field(default_factory=DataDirectory)
    """The data directory, for a source that reads more than a task's files, as MatterSim does."""

    @staticmethod
    def from_config(
        config: MapConfig,
        data: DataDirectory | None = None,
        skip_corrupt_depth: bool = False,
        maps_directory: Path | None = None,
    ) -> "MapBuildSpec":
        """Identify the models that `config` names.

        Args:
            config: The map settings.
            data: The data directory.
            skip_corrupt_depth: Whether to build without depth images that cannot be decoded.
            maps_directory: Existing shards. They record their models' hashes, so those weights need not be present.
        """
        stored = read_directory_settings(maps_directory) if maps_directory else []
        segmenter = PretrainedModel(config.segment, find_recorded_settings("segment", config.segment.model, stored))
        encoder = PretrainedModel(config.clip, find_recorded_settings("clip", config.clip.model, stored))
        settings = get_recorded_settings(config) | segmenter.identity | encoder.identity
        paths = (data or DataDirectory()).to_absolute()  # A copy without cached graphs, which workers do not need.
        return MapBuildSpec(config, settings, segmenter, encoder, skip_corrupt_depth, paths)

    def adopt_stored_versions(self, maps_directory: Path) -> "MapBuildSpec":
        """Return this specification with the earlier algorithm versions of the shards in `maps_directory`, if any.

        It finds those shards complete, and can pool their tokens and add their objects. It cannot build a map.
        """
        versions = [select_versions(stored.recorded) for stored in read_directory_settings(maps_directory)]
        return replace(self, all_settings=self.all_settings | versions[0]) if len(versions) == 1 else self

    @property
    def can_build_maps(self) -> bool:
        """Whether this code has the versions of the algorithms that the settings name."""
        return all(get_version(tier, self.all_settings) == STAGES[tier].version for tier in IMAGE_TIERS)

    def get_tier_settings(self, tier: str) -> dict[str, Any]:
        """Return the settings that determine `tier`, as its shard stores them."""
        return select_tier_settings(tier, self.all_settings)

    @property
    def as_given(self) -> Settings:
        """The user's values of the settings that `all_settings` normalizes, which a resumed job defaults to."""
        models = (self.segmenter, self.encoder)
        model_names = {f"{model.section}.model": _make_portable_name(model.config.model) for model in models}
        return model_names | {"depth_units_per_m": self.config.depth_units_per_m}

    def resolve_weights(self, tasks: list["ViewpointTask"]) -> list[Path]:
        """Return the weight files of the models that `tasks` run, downloading them if necessary."""
        stages = {stage for task in tasks for stage in task.stages}
        models = {GroupLabels.tier: self.segmenter, Semantics.tier: self.encoder, Objects.tier: self.encoder}
        return [model.weights.path for stage, model in models.items() if stage in stages]


@dataclass(frozen=True)
class ViewpointTask(PosedViewpoint):
    """The work that remains for one viewpoint."""

    boxes: list[Box] | None
    """REVERIE's bounding boxes, or None if the scan has no box annotations."""
    output_paths: dict[str, Path] = field(default_factory=dict)
    """The single-viewpoint partial shard to write for every key of `PARTS` that must be built."""
    cached_tiers: dict[str, Path] = field(default_factory=dict)
    """The shard that contains each map tier that is reused instead of rebuilt."""

    @property
    def stages(self) -> list[str]:
        """The tiers that the worker computes."""
        return [tier for part in self.output_paths for tier in PARTS[part] if tier not in self.cached_tiers]

    def hash_other_inputs(self, tier: str) -> dict[str, str]:
        """Return the hashes of the inputs of `tier` that are not files: the pose, depth format and boxes."""
        hashes = {"pose": compute_fingerprint(self.world_from_camera.tolist())}
        depth_format = [self.convention.depth_kind, self.convention.depth_units_per_m]
        if depth_format != [Convention.depth_kind, Convention.depth_units_per_m]:
            # Only the current keys are compared, so the pose's hash must show a return to the default format.
            hashes = {
                "depth format": compute_fingerprint(depth_format),
                "pose": compute_fingerprint([hashes["pose"], depth_format]),
            }
        if tier == Objects.tier and self.boxes is not None:
            hashes["boxes"] = compute_fingerprint([vars(box) for box in self.boxes])
        return hashes


@dataclass(frozen=True)
class TaskResult:
    """A completed task, or one that failed with the message `error`."""

    task: ViewpointTask
    """Its `files.inputs` contains the stamps and hashes of the files that the worker read."""
    error: str | None = None


def _make_portable_name(model_name: str) -> str:
    """Make a local model path absolute, with `~` for the home directory, since shards are distributed."""
    path = Path(model_name).expanduser().absolute()
    if not path.exists():
        return model_name
    return str("~" / path.relative_to(Path.home()) if path.is_relative_to(Path.home()) else path)
