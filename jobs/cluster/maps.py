"""Runs the maps job's tasks on Ray."""

from collections.abc import Callable, Iterator
from pathlib import Path

from gsvln.jobs.cluster.connect import connect_to_ray
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec, TaskResult, ViewpointTask


def make_ray_executor(
    output_directory: Path, address: str | None = None, worker_count: int | None = None
) -> Callable[[list[ViewpointTask], MapBuildSpec], Iterator[TaskResult]]:
    """Return an executor for `build_maps`. It connects to Ray only when there are tasks to run.

    Args:
        output_directory: The maps directory, which every node must be able to write to.
        address: A running cluster's address, or None to start a local Ray instance.
        worker_count: Maximum number of workers. By default, as many as the nodes can hold.
    """

    def execute_tasks(tasks: list[ViewpointTask], spec: MapBuildSpec) -> Iterator[TaskResult]:
        weight_paths = spec.resolve_weights(tasks)
        with connect_to_ray(address):
            from gsvln.jobs.cluster.actor_pool import run_on_actors
            from gsvln.jobs.cluster.nodes import list_worker_nodes, validate_shared_paths

            nodes = list_worker_nodes()
            sample_entries = {task.files.scan: entry for task in tasks for entry in task.files.entries.values()}
            image_paths = [Path(entry.path) for entry in sample_entries.values()]
            validate_shared_paths(nodes, [*weight_paths, *image_paths], output_directory.absolute())
            yield from run_on_actors(tasks, spec, nodes, worker_count)

    return execute_tasks
