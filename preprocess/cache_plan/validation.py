"""Determines which records of existing shards are valid for the current settings and inputs."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gsvln.preprocess.cache_plan.inputs import ScanInputs
from gsvln.preprocess.cache_plan.stored_settings import StoredTiers
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec, ViewpointTask
from gsvln.shared.errors import UserError
from gsvln.shared.files import diff_settings
from gsvln.shared.records import TIERS, Gaussians, Semantics, Tokens
from gsvln.shared.store import CorruptShardError, Shard
from gsvln.shared.store.directory import open_shard

MAX_REPORTED_CONFLICTS = 4


@dataclass(frozen=True)
class ShardValidator:
    """Compares one scan's shard with what the current job would build."""

    spec: MapBuildSpec
    inputs: ScanInputs
    tasks: Mapping[str, ViewpointTask]
    """The current inputs of every viewpoint, by id."""
    verify_checksums: bool
    """Whether to read every record, and treat a corrupt one as a conflict instead of an error."""
    conflicts: list[str] = field(default_factory=list)
    """The differences that `find_valid_records` detected."""

    def find_valid_records(self, shard_path: Path) -> dict[str, set[str]]:
        """Return, for every tier in the shard at `shard_path`, the viewpoints that this job would build identically."""
        if not shard_path.exists():
            return {}
        try:
            with open_shard(shard_path.parent, self.inputs.files.scan) as shard:
                stored = StoredTiers(shard)
                if set(shard.viewpoints) != self.tasks.keys():
                    self.conflicts.append("the graph has different viewpoints")
                for tier in (Gaussians.tier, Semantics.tier):
                    if not stored.has_tier(tier):
                        self.conflicts.append(f"it contains no {tier}")
                return {tier: self._find_valid_viewpoints(stored, tier) for tier in TIERS if stored.has_tier(tier)}
        except CorruptShardError:
            if not self.verify_checksums:
                raise
            self.conflicts.append("it is corrupt")
            return {}

    def _find_valid_viewpoints(self, stored: StoredTiers, tier: str) -> set[str]:
        if changed_settings := diff_settings(stored.read_settings(tier), self.spec.get_tier_settings(tier)):
            self.conflicts.extend(changed_settings)
            return set()
        valid_viewpoints = set()
        for viewpoint, note in stored.read_notes(tier).items():
            if viewpoint not in self.tasks:
                continue
            if changed_input := self.inputs.find_changed_input(note, tier, self.tasks[viewpoint]):
                self.conflicts.append(f"{changed_input} has changed")
            elif self.verify_checksums and not _is_record_intact(stored, tier, viewpoint):
                self.conflicts.append(f"{viewpoint} is corrupt")
            else:
                valid_viewpoints.add(viewpoint)
        if tier == Tokens.tier and stored.shard.list_missing_fields(Tokens):  # A map level was added since.
            return set()
        return valid_viewpoints


def validate_same_settings(maps_directory: Path, spec: MapBuildSpec, replaced_scans: Collection[str] = ()) -> None:
    """Raise `UserError` if a shard in `maps_directory`, except those of `replaced_scans`, does not match `spec`."""
    for path in sorted(maps_directory.glob("[!.]*.h5")):
        if path.stem in replaced_scans:
            continue
        changed_settings = []
        # An unreadable shard is reported by the code that needs its content.
        with suppress(UserError, OSError), Shard(path) as shard:
            for tier in shard.tiers:
                changed_settings += diff_settings(shard.read_settings(tier), spec.get_tier_settings(tier))
        if changed_settings:
            raise make_conflict_error(path, changed_settings, "--rebuild --scans all")


def make_conflict_error(shard_path: Path, conflicts: list[str], rebuild_flags: str) -> UserError:
    """Return the error for a shard with `conflicts`, which suggests running `gsvln maps` with `rebuild_flags`."""
    distinct_conflicts = list(dict.fromkeys(conflicts))[:MAX_REPORTED_CONFLICTS]
    return UserError(
        f"{shard_path} was built with different settings or inputs: {'; '.join(distinct_conflicts)}. Choose another "
        "output directory, use the original settings and files, or rebuild the affected stages with "
        f"`gsvln maps {rebuild_flags} …`."
    )


def _is_record_intact(stored: StoredTiers, tier: str, viewpoint: str) -> bool:
    try:
        stored.read_record(tier, viewpoint)
    except CorruptShardError:
        return False
    return True
