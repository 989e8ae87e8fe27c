"""The maps job: plans every scan, executes the remaining tasks, and publishes each shard as soon as it is complete."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from gsvln.preprocess.cache_plan.inputs import save_image_paths
from gsvln.preprocess.cache_plan.merging import merge_partial_shards
from gsvln.preprocess.cache_plan.plan import ScanPlan, plan_scan
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec, TaskResult, ViewpointTask
from gsvln.preprocess.cache_plan.validation import validate_same_settings
from gsvln.preprocess.config import MapConfig, Source
from gsvln.preprocess.connectivity.generated_graphs import read_graph_inputs, update_scan_graph
from gsvln.preprocess.sources.base import PanoramaSource
from gsvln.preprocess.sources.registry import create_source
from gsvln.shared.boxes import BoxAnnotations
from gsvln.shared.data import DataDirectory
from gsvln.shared.errors import UserError, format_truncated_list
from gsvln.shared.files import lock_directory
from gsvln.shared.store.directory import open_shard, warn_about_stale_maps

log = logging.getLogger(__name__)

PLANNING_THREAD_COUNT = 4  # Planning is I/O-bound.

Executor = Callable[[list[ViewpointTask], MapBuildSpec], Iterable[TaskResult]]
"""Runs tasks on `MapWorker`s, and yields one result per task in any order."""


def resolve_data_directory(data: DataDirectory, source_name: Source) -> DataDirectory:
    """Return `data` with absolute paths and the layout of the named source, whose dependencies must be installed."""
    source = create_source(data, MapConfig(source=source_name))
    source.validate_dependencies()
    return source.data.to_absolute()


def build_maps(
    data: DataDirectory,
    scans: list[str],
    spec: MapBuildSpec,
    output_directory: Path,
    execute: Executor,
    rebuild: bool = False,
) -> int:
    """Build the missing maps of `scans`. Repeating an interrupted call resumes it.

    Args:
        data: The data directory.
        scans: The ids of the scans to build.
        spec: The settings and models.
        output_directory: The directory of the shards.
        execute: Runs the tasks. It is not called if there are none.
        rebuild: Rerun the stages that are corrupt or were built with different settings or inputs, or by an
            earlier version of their algorithm.

    Returns:
        The number of viewpoints for which at least one stage ran.

    Raises:
        UserError: Some scan failed. All other scans and viewpoints are built first.
    """
    output_directory = output_directory.absolute()
    source = create_source(data, spec.config)
    with lock_directory(output_directory):
        if not rebuild or not any(source.list_files(scan).entries for scan in scans):
            spec = spec.adopt_stored_versions(output_directory)
        validate_same_settings(output_directory, spec, scans if rebuild else ())
        plans = _plan_scans(source, scans, spec, output_directory, rebuild)
        if any(plan.tasks for plan in plans.values()):
            save_image_paths(source, output_directory)
        previous_graph_inputs = {}
        if source.generates_graph:
            previous_graph_inputs = {scan: read_graph_inputs(plan.shard_path) for scan, plan in plans.items()}

        failed_scans = (set(scans) - plans.keys()) | _execute_plans(plans, spec, execute)
        for scan in sorted(previous_graph_inputs.keys() - failed_scans):
            try:
                update_scan_graph(source, plans[scan], previous_graph_inputs[scan], rebuild)
            except UserError as error:  # The shard is complete, and stays valid without its images.
                log.warning("No new graph was generated: %s", error)
        for scan in plans.keys() - failed_scans:
            with open_shard(output_directory, scan) as shard:
                if shard.is_stale:  # Its images are missing, so it could not be rebuilt.
                    warn_about_stale_maps(output_directory)
    if failed_scans:
        raise UserError(
            f"these scans are incomplete because of the errors above: {format_truncated_list(sorted(failed_scans))}. "
            "All other work is saved. Fix the errors and repeat the command."
        )
    return sum(len({*plan.viewpoints_to_pool, *(task.viewpoint for task in plan.tasks)}) for plan in plans.values())


def _plan_scans(
    source: PanoramaSource, scans: list[str], spec: MapBuildSpec, output_directory: Path, rebuild: bool
) -> dict[str, ScanPlan]:
    """Return the plans by scan. A scan that cannot be planned is logged and omitted, unless no scan remains."""
    boxes = BoxAnnotations(source.data)

    def load_and_plan(scan: str) -> ScanPlan:
        posed_scan = source.load_scan(scan, output_directory, save_record=True)
        if notice := posed_scan.describe_convention():
            log.warning("%s", notice)
        plan = plan_scan(source, posed_scan, boxes, spec, output_directory, verify_checksums=rebuild)
        if not rebuild:
            plan.raise_on_conflicts()
        plan.raise_on_earlier_version()
        return plan

    plans = {}
    missing_scans = []
    errors = []
    thread_pool = ThreadPoolExecutor(PLANNING_THREAD_COUNT)
    try:
        futures = {scan: thread_pool.submit(load_and_plan, scan) for scan in scans}
        for scan, future in futures.items():
            try:
                plan = future.result()
            except (UserError, OSError) as error:
                errors.append(str(error))
                continue
            if plan.tasks and not plan.scan.files.entries:
                missing_scans.append(scan)
            else:
                plans[scan] = plan
    finally:
        thread_pool.shutdown(cancel_futures=True)
    if missing_scans:
        errors.append(source.describe_missing_scans(missing_scans, list(plans)))
    fatal_error = None if plans else errors.pop()
    for message in dict.fromkeys(errors):
        log.error("%s", message)
    if fatal_error:
        raise UserError(fatal_error)
    return plans


def _execute_plans(plans: dict[str, ScanPlan], spec: MapBuildSpec, execute: Executor) -> set[str]:
    """Run all tasks, publish every scan whose tasks succeeded, and return the scans with a failed task."""
    plans_without_tasks = [plan for plan in plans.values() if not plan.tasks]
    needs_pooling = any(plan.viewpoints_to_pool for plan in plans_without_tasks)
    for plan in tqdm(plans_without_tasks, "pooling", unit="scan", disable=not needs_pooling):
        merge_partial_shards(plan)

    tasks = [task for plan in plans.values() for task in plan.tasks]
    if not tasks:
        return set()
    failed_scans = set()
    pending_counts = Counter(task.files.scan for task in tasks)
    # Closing the generator releases the executor's workers if merging raises.
    with closing(result for result in execute(tasks, spec)) as results:
        for result in tqdm(results, "maps", len(tasks), unit="viewpoint", smoothing=0.05):
            scan = result.task.files.scan
            plans[scan].scan.files.inputs |= result.task.files.inputs
            pending_counts[scan] -= 1
            if result.error:
                log.error("%s", result.error)
                failed_scans.add(scan)
            elif not pending_counts[scan] and scan not in failed_scans:
                merge_partial_shards(plans[scan])
    return failed_scans
