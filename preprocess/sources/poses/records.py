"""Resolves a capture's convention once, and records it for later commands."""

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from gsvln.preprocess.config import CaptureConfig, MapConfig
from gsvln.preprocess.sources.captures import find_depth_names
from gsvln.preprocess.sources.files import ScanFiles
from gsvln.preprocess.sources.poses.conventions import Convention, RawPoses
from gsvln.shared.errors import UserError
from gsvln.shared.files import compute_fingerprint, read_json, write_json
from gsvln.shared.store import Shard
from gsvln.shared.store.directory import get_shard_path

CHECK_VERSION = 1  # Raise it when the same files could resolve differently.
SHARD_KEY = "capture_record"


@dataclass(frozen=True)
class CaptureRecord:
    """The result of one building's pose check. It is stored in the shard and beside the input stamps."""

    convention: Convention
    is_confirmed: bool
    """Whether overlapping depth confirmed the convention."""
    stated: CaptureConfig
    poses_fingerprint: str
    settings_fingerprint: str

    @staticmethod
    def from_json(values: dict[str, Any]) -> "CaptureRecord":
        """Parse the `values` that `dataclasses.asdict` produced."""
        convention = Convention(**values["convention"])
        stated = CaptureConfig(**values["stated"])
        return replace(CaptureRecord(**values), convention=convention, stated=stated)

    def format_message(self, scan: str, viewpoint_count: int) -> str | None:
        """Return what the user should know about how the scan is read, if anything."""
        flags = self.convention.format_flags()
        if self.stated.skip_check:
            return f"scan {scan}: the poses are not checked, and are read as {flags or 'documented'}."
        if flags:
            evidence = "Its depth confirms that" if self.is_confirmed else "No overlapping depth can confirm that"
            return f"scan {scan} is not in the documented convention, and is read as {flags}. {evidence}."
        if not self.is_confirmed and viewpoint_count > 1:
            return f"scan {scan}: no overlapping depth can confirm its poses, which are read as documented."
        return None


def read_shard_record(shard: Shard) -> CaptureRecord | None:
    """Return the record that `shard` was built with. Shards of 0.4.0 and earlier have none."""
    return CaptureRecord.from_json(shard.as_given[SHARD_KEY]) if SHARD_KEY in shard.as_given else None


def resolve_capture(
    poses: RawPoses, files: ScanFiles, config: MapConfig, maps_directory: Path | None, save: bool = False
) -> CaptureRecord:
    """Return the building's convention, running the pose check only if its inputs have changed.

    Args:
        poses: The building's pose files.
        files: Its images. As for a shard, a deleted depth image does not count as changed.
        config: If it states no convention, the one stated earlier for the same pose files applies.
        maps_directory: The directory whose records are reused.
        save: Whether to record a new result there.
    """
    names = [] if config.no_depth else [find_depth_names(files, viewpoint)[0] for viewpoint in poses.viewpoints]
    stamps = {}
    for name in names:
        with suppress(KeyError, FileNotFoundError):
            stamps[name] = files.entries[name].get_stamp()
    cached, cached_stamps = _read_cache(maps_directory, files.scan) if maps_directory else (None, {})
    previous = cached or (_read_published_record(maps_directory, files.scan) if maps_directory else None)
    if previous and previous.poses_fingerprint != poses.fingerprint:
        previous = None
    stated = previous.stated if previous and config.capture == CaptureConfig() else config.capture
    settings = compute_fingerprint([CHECK_VERSION, asdict(stated), config.depth_units_per_m, config.no_depth])
    if previous and previous.settings_fingerprint == settings:
        is_unchanged = cached is not None and all(cached_stamps.get(name) == stamp for name, stamp in stamps.items())
        # Without the stamps, what remains of the depth may not determine the convention that all of it did.
        if is_unchanged or (cached is None and len(stamps) < len(names)):
            return previous

    from gsvln.preprocess.sources.poses.check import PoseCheck  # Imports SciPy, which is slow.
    from gsvln.preprocess.sources.poses.reprojection import DepthLoader

    loader = DepthLoader(files.select_files(list(stamps)), config.depth_units_per_m)
    convention, is_confirmed = PoseCheck(poses, loader, stated).resolve_convention()
    record = CaptureRecord(convention, is_confirmed, stated, poses.fingerprint, settings)
    if maps_directory and save:
        cache = {"record": asdict(record), "stamps": stamps}
        write_json(_get_cache_path(maps_directory, files.scan), cache, indent=None)
    return record


def _get_cache_path(maps_directory: Path, scan: str) -> Path:
    return maps_directory / ".stamps" / f"{scan}.capture"


def _read_cache(maps_directory: Path, scan: str) -> tuple[CaptureRecord | None, dict[str, list[int]]]:
    with suppress(OSError, UserError, KeyError, TypeError, ValueError):  # A corrupt cache only costs another check.
        cache = read_json(_get_cache_path(maps_directory, scan))
        return CaptureRecord.from_json(cache["record"]), dict(cache["stamps"])
    return None, {}


def _read_published_record(maps_directory: Path, scan: str) -> CaptureRecord | None:
    # Planning reports a corrupt shard.
    with suppress(OSError, UserError), Shard(get_shard_path(maps_directory, scan)) as shard:
        return read_shard_record(shard)
    return None
