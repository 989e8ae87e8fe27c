"""Runs map tasks on long-lived Ray actors: one for each GPU, or as many as the CPUs and memory allow."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

import ray

from gsvln.jobs.cluster.nodes import Node, get_result, list_alive_nodes, make_thread_runtime_env
from gsvln.jobs.cluster.scheduler import WorkerCrash, schedule_tasks
from gsvln.jobs.process import prepare_process
from gsvln.preprocess.cache_plan.tasks import MapBuildSpec, TaskResult, ViewpointTask
from gsvln.shared.errors import UserError

log = logging.getLogger(__name__)

WORKER_MEMORY_BYTES = 3 << 30
GPU_BATCH_SIZE = 4
MAX_BATCHED_GRID = 8  # With a denser prompt grid, one viewpoint's masks fill a GPU.
# Concurrent calls for each actor, so that decoding and writing overlap the computation.
CPU_CONCURRENCY = 2
GPU_CONCURRENCY = 4

TaskRunner = Callable[[list[ViewpointTask]], list[TaskResult]]
TaskRunnerFactory = Callable[[MapBuildSpec, str, int], TaskRunner]


def make_task_runner(spec: MapBuildSpec, device: str, decoder_count: int) -> TaskRunner:
    """Create a `MapWorker` on `device` with `decoder_count` decoding threads, and return its task method."""
    import torch  # Imported here because the driver does not need it.

    from gsvln.preprocess.worker import MapWorker
    from gsvln.shared.devices import describe_device, select_device

    available_device = select_device()  # Raises if there is a GPU that PyTorch cannot use.
    if device == "cuda" and available_device.type == "cpu":
        raise UserError("Ray assigned a worker a GPU that PyTorch does not see. Check the node with `gsvln doctor`.")
    log.info("A worker builds maps on %s.", describe_device(torch.device(device)))
    return MapWorker(spec, device, decoder_count).run_tasks


@dataclass(frozen=True)
class WorkerPlacement:
    """A worker's node, and the number of its CPUs that the worker reserves."""

    node: Node
    cpu_count: int


def plan_placements(nodes: Sequence[Node], max_worker_count: int) -> list[WorkerPlacement]:
    """Place up to `max_worker_count` workers on `nodes`, round-robin.

    On CPUs, many single-threaded workers are faster than one multi-threaded worker, so memory sets their number.
    """
    capacities = {
        node: max(min(node.gpu_count or int(node.memory_bytes // WORKER_MEMORY_BYTES), node.cpu_count), 1)
        for node in nodes
    }
    slots = [node for index in range(max(capacities.values())) for node in nodes if index < capacities[node]]
    slots = slots[:max_worker_count]
    return [WorkerPlacement(node, node.cpu_count // slots.count(node)) for node in slots]


class _MapActor:
    """Creates its task runner at the first call, so that a failure reaches the driver as an ordinary task error."""

    def __init__(self, factory: TaskRunnerFactory, *factory_arguments: Any) -> None:
        prepare_process()
        self._factory = factory
        self._factory_arguments = factory_arguments
        self._lock = threading.Lock()
        self._runner: TaskRunner | None = None

    def run_tasks(self, tasks: list[ViewpointTask]) -> list[TaskResult]:
        with self._lock:
            self._runner = self._runner or self._factory(*self._factory_arguments)
        return self._runner(tasks)


class ActorPool:
    """The scheduler's `WorkerPool`, implemented with Ray actors."""

    def __init__(
        self, spec: MapBuildSpec, placements: Sequence[WorkerPlacement], concurrency: int, factory: TaskRunnerFactory
    ) -> None:
        self._spec = spec
        self._placements = placements
        self._concurrency = concurrency
        self._factory = factory
        self._actors: list[Any] = []

    def __len__(self) -> int:
        return len(self._actors)

    def start_actors(self) -> Self:
        """Start an actor for each placement."""
        self._actors = [self._start_actor(placement) for placement in self._placements]
        return self

    def get_address(self, worker: int) -> str:
        return self._placements[worker].node.address

    def submit_batch(self, worker: int, tasks: list[ViewpointTask]) -> Any:
        return self._actors[worker].run_tasks.remote(tasks)

    def wait_for_any(self, calls: Sequence[Any]) -> tuple[Any, list[TaskResult] | WorkerCrash]:
        [call], _ = ray.wait(list(calls))
        try:
            return call, get_result(call)
        except ray.exceptions.RayError as error:
            return call, WorkerCrash(_summarize_error(error), str(error))

    def restart_worker(self, worker: int) -> bool:
        ray.kill(self._actors[worker])
        placement = self._placements[worker]
        is_node_alive = placement.node.id in {node.id for node in list_alive_nodes()}
        if is_node_alive:
            self._actors[worker] = self._start_actor(placement)
        return is_node_alive

    def close(self) -> None:
        """Kill every actor."""
        for actor in self._actors:
            ray.kill(actor)

    def _start_actor(self, placement: WorkerPlacement) -> Any:
        uses_gpu = placement.node.gpu_count > 0
        actor_class = ray.remote(_MapActor).options(
            num_cpus=placement.cpu_count,
            num_gpus=int(uses_gpu),
            max_concurrency=self._concurrency,
            scheduling_strategy=placement.node.scheduling_strategy,
            runtime_env=make_thread_runtime_env(1 if uses_gpu else placement.cpu_count),
        )
        return actor_class.remote(self._factory, self._spec, "cuda" if uses_gpu else "cpu", placement.cpu_count)


def run_on_actors(
    tasks: list[ViewpointTask],
    spec: MapBuildSpec,
    nodes: Sequence[Node],
    max_worker_count: int | None = None,
    factory: TaskRunnerFactory = make_task_runner,
) -> Iterator[TaskResult]:
    """Yield a result for each task, in order of completion.

    Args:
        tasks: The viewpoints to build.
        spec: The settings and models, which each actor receives once.
        nodes: Nodes that either all have GPUs or all have none.
        max_worker_count: An upper bound on the number of actors.
        factory: Creates the function that runs tasks inside an actor.
    """
    uses_gpus = nodes[0].gpu_count > 0
    batch_size = GPU_BATCH_SIZE if uses_gpus and spec.config.segment.grid <= MAX_BATCHED_GRID else 1
    concurrency = GPU_CONCURRENCY if uses_gpus else CPU_CONCURRENCY
    placements = plan_placements(nodes, min(max_worker_count or len(tasks), len(tasks)))
    with closing(ActorPool(spec, placements, concurrency, factory).start_actors()) as pool:
        yield from schedule_tasks(tasks, pool, batch_size, concurrency)


def _summarize_error(error: Exception) -> str:
    if cause := getattr(error, "cause", None):
        first_line = str(cause).partition("\n")[0]
        return f"It raised {type(cause).__name__}: {first_line}"
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Its node ran out of memory. Use fewer workers."
    return "Its process crashed or was killed, possibly because memory ran out."
