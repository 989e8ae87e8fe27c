"""Plans the remaining work for a scan from the files on disk, without importing PyTorch.

Every tier of every viewpoint is in one of four states: valid in the scan's shard, complete in a partial shard from an
interrupted job, assigned to a task, or (tokens only) to be pooled again from valid Gaussians and embeddings.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from gsvln.preprocess.cache_plan.inputs import ScanInputs
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec, ViewpointTask
from gsvln.preprocess.cache_plan.validation import ShardValidator, make_conflict_error
from gsvln.preprocess.sources.base import PanoramaSource, PosedScan
from gsvln.preprocess.stages import MAP_TIERS, select_stages_to_run
from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.errors import UserError
from gsvln.shared.files import compute_fingerprint
from gsvln.shared.records import TIERS, Gaussians, GroupLabels, Objects, Tokens
from gsvln.shared.row_order import align_graph
from gsvln.shared.store import Shard
from gsvln.shared.store.directory import get_shard_path

FINGERPRINT_TIERS = {"map": (Gaussians.tier, Tokens.tier), "objects": (Objects.tier,)}
"""The tiers whose settings name the partial shard of each part."""


@dataclass(frozen=True)
class ScanPlan:
    """The tasks that complete one scan's shard, and the location of every record that it will contain."""

    scan: PosedScan
    """Its graph is in the row order of the existing shard."""
    spec: MapBuildSpec
    inputs: ScanInputs
    shard_path: Path
    partial_directory: Path
    conflicts: list[str]
    """The differences between the existing shard and what this job would build."""
    record_paths: dict[str, dict[str, Path]]
    """The file that contains, or will contain, each record, by tier and viewpoint."""
    tasks: list[ViewpointTask]

    @property
    def viewpoints_to_pool(self) -> list[str]:
        """The viewpoints that only need new tokens, which requires no image, model or worker."""
        token_paths = self.record_paths[Tokens.tier]
        return [viewpoint for viewpoint in self.scan.graph.viewpoints if viewpoint not in token_paths]

    @property
    def is_up_to_date(self) -> bool:
        paths = {path for tier_paths in self.record_paths.values() for path in tier_paths.values()}
        return not self.conflicts and not self.viewpoints_to_pool and paths == {self.shard_path}

    def raise_on_conflicts(self) -> None:
        """Raise `UserError` if executing the plan would overwrite records with different settings or inputs."""
        if self.conflicts:
            raise make_conflict_error(self.shard_path, self.conflicts, "--rebuild")

    def raise_on_earlier_version(self) -> None:
        """Raise `UserError` if executing the plan would mix new maps with those of an earlier algorithm."""
        needs_maps = any("map" in task.output_paths for task in self.tasks)
        if needs_maps and self.scan.files.entries and not self.spec.can_build_maps:
            raise UserError(
                f"{self.shard_path.parent} has maps from an earlier gsvln, which cannot be mixed with new ones. Choose "
                "another output directory, or replace them with `gsvln maps --rebuild --scans all …`."
            )


def plan_scan(
    source: PanoramaSource,
    scan: PosedScan,
    boxes: BoxAnnotations,
    spec: MapBuildSpec,
    maps_directory: Path,
    verify_checksums: bool = False,
) -> ScanPlan:
    """Compare a scan's inputs with its shard and partial shards, and return the remaining work.

    Args:
        source: The source that loaded `scan`.
        scan: The scan's files and poses.
        boxes: REVERIE's annotations. The objects tier is built if they cover the scan.
        spec: The settings and models to build with.
        maps_directory: The directory of the shards.
        verify_checksums: Whether to read the whole shard, and rebuild the records that fail their checksums.
    """
    scan = replace(scan, graph=align_graph(scan.graph, maps_directory))
    scan_id = scan.graph.scan
    inputs = ScanInputs(source, scan.files, maps_directory / ".stamps" / f"{scan_id}.json", spec.all_settings)
    tasks = _create_empty_tasks(source, scan, boxes, with_depth=not spec.config.no_depth)
    shard_path = get_shard_path(maps_directory, scan_id)
    validator = ShardValidator(spec, inputs, tasks, verify_checksums)
    valid_records = validator.find_valid_records(shard_path)
    plan = ScanPlan(
        scan=scan,
        spec=spec,
        inputs=inputs,
        shard_path=shard_path,
        partial_directory=maps_directory / ".pieces" / scan_id,
        conflicts=validator.conflicts,
        record_paths={tier: {} for tier in TIERS},
        tasks=[],
    )
    for viewpoint, task in tasks.items():
        valid_tiers = {tier for tier, viewpoints in valid_records.items() if viewpoint in viewpoints}
        _plan_map(plan, task, valid_tiers, has_groups=GroupLabels.tier in valid_records)
        if Objects.tier in valid_tiers:
            plan.record_paths[Objects.tier][viewpoint] = shard_path
        elif task.boxes is not None:
            plan.record_paths[Objects.tier][viewpoint] = _assign_partial_shard(plan, task, "objects")
        if task.output_paths:
            plan.tasks.append(task)
    return plan


def _create_empty_tasks(
    source: PanoramaSource, scan: PosedScan, boxes: BoxAnnotations, with_depth: bool
) -> dict[str, ViewpointTask]:
    """Return a task with inputs but no outputs for every viewpoint."""
    graph = scan.graph
    has_boxes = boxes.covers_scan(graph)
    tasks = {}
    for viewpoint, pose in zip(graph.viewpoints, graph.world_from_camera, strict=True):
        files = scan.files.select_files(source.list_input_names(scan.files, viewpoint, with_depth))
        viewpoint_boxes = boxes.read_boxes(graph.scan, viewpoint) if has_boxes else None
        tasks[viewpoint] = ViewpointTask(viewpoint, pose, files, viewpoint_boxes, convention=scan.convention)
    return tasks


def _plan_map(plan: ScanPlan, task: ViewpointTask, valid_tiers: set[str], has_groups: bool) -> None:
    """Decide which map tiers of the task's viewpoint are reused, and record their locations in `plan`."""
    stale_tiers = set(MAP_TIERS) - valid_tiers
    if not has_groups:  # A shard is complete without groups, which only a new fit or new embeddings require.
        stale_tiers.discard(GroupLabels.tier)
    stages = select_stages_to_run(stale_tiers, valid_tiers, plan.spec.all_settings)
    paths = {tier: plan.shard_path for tier in MAP_TIERS if tier in valid_tiers - stages}
    needs_worker = bool(stages - {Tokens.tier})
    if needs_worker:
        task.cached_tiers.update(paths)
        paths = dict.fromkeys(MAP_TIERS, _assign_partial_shard(plan, task, "map"))
    for tier, path in paths.items():
        plan.record_paths[tier][task.viewpoint] = path


def _assign_partial_shard(plan: ScanPlan, task: ViewpointTask, part: str) -> Path:
    """Return the path of the partial shard of `part`, and add it to the task's outputs unless it is already valid."""
    tiers = FINGERPRINT_TIERS[part]
    fingerprint = compute_fingerprint([plan.spec.get_tier_settings(tier) for tier in tiers])
    path = plan.partial_directory / f"{task.viewpoint}.{part}.{fingerprint}.h5"
    with suppress(FileNotFoundError, UserError), Shard(path) as shard:
        shard.verify_checksums()
        is_complete = part == "objects" or (GroupLabels.tier in shard.tiers and not shard.list_missing_fields(Tokens))
        if is_complete and not plan.inputs.find_changed_input(shard.read_notes(tiers[-1])[0], tiers[-1], task):
            return path
    task.output_paths[part] = path
    return path
