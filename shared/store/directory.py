"""Lists and opens the shards of a maps directory, which contains one `<scan>.h5` per scan."""

import functools
import logging
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from gsvln.shared.data import validate_known_id
from gsvln.shared.errors import UserError
from gsvln.shared.files import diff_settings
from gsvln.shared.staleness import STALE_REASON
from gsvln.shared.store.reader import Shard

log = logging.getLogger(__name__)


def get_shard_path(maps_directory: Path, scan: str) -> Path:
    """Return the path of the shard of `scan` in `maps_directory`."""
    return maps_directory / f"{scan}.h5"


def list_scans(maps_directory: Path, only: str | None = None) -> list[str]:
    """List the scans that have a shard in `maps_directory`, or just the scan `only`, which must have one."""
    scans = sorted(path.stem for path in maps_directory.glob("[!.]*.h5"))
    if not scans:
        raise UserError(
            f"{maps_directory} contains no shards. Check the path, build them with "
            f"`make maps MAPS={shlex.quote(str(maps_directory))}`, or try `make demo`."
        )
    if only is None:
        return scans
    validate_known_id("scan", only, scans, maps_directory)
    return [only]


def find_viewpoint_scan(maps_directory: Path, scans: Sequence[str], viewpoint: str) -> str:
    """Return the scan among `scans` that contains `viewpoint`. Raise `UserError` unless exactly one does."""
    matches = [shard.scan for shard in open_shards(maps_directory, scans, []) if viewpoint in shard.viewpoints]
    if not matches:
        raise UserError(f"no scan searched in {maps_directory} has the viewpoint {viewpoint}. Check the id.")
    if len(matches) > 1:
        raise UserError(f"{matches[0]} and {matches[1]} both have a viewpoint {viewpoint}. Choose one with --scan.")
    return matches[0]


def open_shard(maps_directory: Path, scan: str) -> Shard:
    """Open the shard of `scan`. Raise `UserError` if the file with that name contains another scan."""
    shard = Shard(get_shard_path(maps_directory, scan))
    if shard.scan != scan:
        with shard:
            raise UserError(
                f"{shard.path} contains the scan {shard.scan}. Rename it to {shard.scan}.h5, or move it out of the "
                "maps directory."
            )
    return shard


def open_shards(maps_directory: Path, scans: Sequence[str], tiers: Sequence[str]) -> Iterator[Shard]:
    """Open the shards of `scans` one at a time, and warn if they are stale.

    Args:
        maps_directory: Directory of the shards.
        scans: Scans to open.
        tiers: Tiers that every shard must contain, with identical settings.

    Yields:
        An open shard, which is closed when the iteration continues.

    Raises:
        UserError: A shard is missing, or its settings differ from those of the first.
    """
    missing_scans = [scan for scan in scans if not get_shard_path(maps_directory, scan).exists()]
    if missing_scans:
        command = f"make maps MAPS={shlex.quote(str(maps_directory))} SCANS={shlex.quote(','.join(missing_scans))}"
        raise UserError(
            f"{maps_directory} has no shard for {len(missing_scans)} of the required scans. If the maps have moved, "
            f"pass their new directory. Otherwise run `{command}`, with the data and settings of any existing shards."
        )
    expected_settings = None
    for scan in scans:
        with open_shard(maps_directory, scan) as shard:
            settings = {tier: shard.read_settings(tier) for tier in tiers}
            expected_settings = expected_settings or settings
            if differences := diff_settings(expected_settings, settings):
                raise UserError(
                    f"the settings of {shard.path} differ from those of {get_shard_path(maps_directory, scans[0])} "
                    f"({'; '.join(differences)}). Use a separate maps directory per preset."
                )
            if shard.is_stale:
                warn_about_stale_maps(maps_directory)
            yield shard


@functools.cache
def warn_about_stale_maps(maps_directory: Path) -> None:
    """Warn, once per directory and process, that some shards in `maps_directory` must be rebuilt."""
    log.warning(
        "%s contains stale maps: %s. `gsvln info` lists the scans. To correct them, run "
        "`gsvln maps --rebuild --out %s …` with their images.",
        maps_directory,
        STALE_REASON,
        shlex.quote(str(maps_directory)),
    )
