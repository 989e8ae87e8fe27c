"""`gsvln maps`: the map-building job."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from gsvln.jobs.cli.command import Command, RayAddress, Scans, validate_count
from gsvln.jobs.cli.settings import Option, Values
from gsvln.jobs.cli.stored_values import read_shard_values
from gsvln.preprocess.config import PRESETS, MapConfig
from gsvln.shared.data import DataDirectory

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Maps(Command):
    """Build a shard of maps for each scan. Repeat the command to resume an interrupted job."""

    PRESETS: ClassVar = PRESETS

    data_paths: DataDirectory = DataDirectory()
    output_directory: Annotated[Path, Option(key="out")] = Path("maps")
    """Directory for the shards. If it already has shards, their settings are the defaults."""
    scans: Scans = "all"
    preset: Annotated[str | None, Option(choices=tuple(PRESETS))] = None
    """Defaults of the map settings. Replaces the settings of the existing shards."""
    workers: int | None = None
    """Maximum number of workers. By default one per GPU, or as many as the CPU cores and the memory allow."""
    address: RayAddress = None
    rebuild: bool = False
    """Recompute the stages that were built with other settings or from other files, or are corrupt."""
    skip_corrupt_depth: bool = False
    """Skip a depth frame that cannot be decoded, and record that in the shard."""
    config: MapConfig = MapConfig()

    def __post_init__(self) -> None:
        validate_count("--workers", self.workers)
        if self.config.no_depth and self.skip_corrupt_depth:
            self.reject_settings("skip_corrupt_depth", reason="with --no-depth")

    @classmethod
    def read_stored_values(cls, explicit_values: Values) -> Values:
        return read_shard_values(explicit_values.get("out", cls.output_directory), explicit_values)

    def run(self) -> None:
        from gsvln.jobs.cluster.maps import make_ray_executor
        from gsvln.jobs.scans import select_scans
        from gsvln.preprocess.cache_plan.tasks import MapBuildSpec
        from gsvln.preprocess.job import build_maps, resolve_data_directory

        directory = self.output_directory
        data = resolve_data_directory(self.data_paths, self.config.source)
        scans = select_scans(data, self.scans)
        spec = MapBuildSpec.from_config(self.config, data, self.skip_corrupt_depth, directory)
        execute = make_ray_executor(directory, self.address, self.workers)
        built_count = build_maps(data, scans, spec, directory, execute, self.rebuild)
        log.info("%s is complete for %d scan(s). Viewpoints built now: %d.", directory, len(scans), built_count)
