"""Detects changes in the input files that a tier was built from, and records where those files are."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from gsvln.preprocess.cache_plan.stored_settings import Note
from gsvln.preprocess.cache_plan.tasks import ViewpointTask
from gsvln.preprocess.sources.base import PanoramaSource
from gsvln.preprocess.sources.files import ScanFiles
from gsvln.preprocess.stages import Settings, uses_depth
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError
from gsvln.shared.files import read_json, write_json
from gsvln.shared.staleness import STALE_REASON, has_stale_stitching

IMAGE_PATHS_FILE = ".stamps/.images.json"


def save_image_paths(source: PanoramaSource, maps_directory: Path) -> None:
    """Record where `source` reads its images, for the report. Local paths stay out of shards, which are distributed."""
    paths = {name: str(path.absolute()) for name, path in source.get_image_paths().items()}
    write_json(maps_directory / IMAGE_PATHS_FILE, paths)


def load_image_paths(maps_directory: Path) -> DataDirectory | None:
    """Return the data directory that `save_image_paths` recorded in `maps_directory`, if any."""
    with suppress(OSError, UserError, TypeError, AttributeError):
        return DataDirectory(
            **{name: Path(path) for name, path in read_json(maps_directory / IMAGE_PATHS_FILE).items()}
        )
    return None


class ScanInputs:
    """Compares a scan's files with the hashes in its shard.

    Args:
        source: Selects the files of a viewpoint.
        files: The scan's files.
        stamps_path: A cache of `ScanFiles.inputs`. A file whose stamp matches it is not hashed again.
        settings: The job's settings, which determine the tiers that read depth.
    """

    def __init__(self, source: PanoramaSource, files: ScanFiles, stamps_path: Path, settings: Settings) -> None:
        self.source = source
        self.files = files
        self.stamps_path = stamps_path
        self.settings = settings
        self._hashes: dict[str, str | None] = {}

    def save_stamps(self) -> None:
        """Add the files that this job has read to the cache."""
        if self.files.inputs:
            write_json(self.stamps_path, self._cached_stamps | self.files.inputs, indent=None)

    def find_changed_input(self, note: Note, tier: str, task: ViewpointTask) -> str | None:
        """Compare the recorded inputs of one record with the current ones.

        A deleted file does not count as changed, so finished maps stay valid without their images.

        Args:
            note: The record's stored metadata.
            tier: The record's tier.
            task: The viewpoint's current pose and boxes.

        Returns:
            A description of the first changed input, or None if the record is up to date.
        """
        recorded_hashes: dict[str, str] = note.get("inputs", {})
        for name, digest in task.hash_other_inputs(tier).items():
            if recorded_hashes.get(name) != digest:
                return f"the {name} of {task.viewpoint}"
        entries = self.files.entries
        required_names = self.source.list_input_names(self.files, task.viewpoint, uses_depth(tier, self.settings))
        if has_stale_stitching(recorded_hashes) and all(name in entries for name in required_names):
            return f"the depth stitching (the maps are stale: {STALE_REASON})"

        recorded_names = [name for name in recorded_hashes if "/" in name]
        remaining_names = [name for name in recorded_names if name in entries]
        added_names = {name for name in required_names if name in entries} - set(recorded_names)
        if remaining_names != recorded_names:  # A derived file that is left after its originals is not a new input.
            added_names = {name for name in added_names if not self.source.is_derived_file(name)}
        if added_names:
            return f"the choice of files ({min(added_names)})"
        self._hashes |= {name: self._hash_file(name) for name in remaining_names if name not in self._hashes}
        return next((name for name in remaining_names if self._hashes[name] not in (None, recorded_hashes[name])), None)

    @cached_property
    def _cached_stamps(self) -> dict[str, list[int | str]]:
        with suppress(FileNotFoundError, UserError):  # A missing or corrupt cache only costs time.
            return read_json(self.stamps_path)
        return {}

    def _hash_file(self, name: str) -> str | None:
        """Return the hash of the file `name`, or None if it is a dangling symbolic link."""
        stamp_and_hash = self.files.inputs.get(name) or self._cached_stamps.get(name)
        try:
            if not stamp_and_hash or stamp_and_hash[:2] != self.files.entries[name].get_stamp():
                self.files.read_bytes(name)
                stamp_and_hash = self.files.inputs[name]
        except FileNotFoundError:
            return None
        return str(stamp_and_hash[2])
