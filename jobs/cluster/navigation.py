"""Distributed training with Ray Train, and evaluation on a cluster node."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import ray
import ray.cloudpickle
import torch
from ray.train import LoggingConfig, RunConfig, ScalingConfig, TrainingFailedError, get_context
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer

from gsvln.jobs.cluster.nodes import Node, get_result, list_worker_nodes, make_thread_runtime_env, validate_shared_paths
from gsvln.jobs.process import prepare_process
from gsvln.navigator.evaluation.evaluator import Evaluator
from gsvln.navigator.training.job import TrainingJob
from gsvln.shared.errors import UserError
from gsvln.shared.weights import Weights

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
JOB_FILE = "job"
RENDEZVOUS_FILE = "rendezvous"


class _NoRendezvousBackend(Backend):
    share_cuda_visible_devices = True


class _FileRendezvousConfig(TorchConfig):
    """Disables Ray's rendezvous at a TCPStore, which listens on every interface without authentication."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoRendezvousBackend


def train_distributed(job: TrainingJob, text: Weights, worker_count: int) -> None:
    """Train with data parallelism. After a worker failure, resume from the last checkpoint on the remaining nodes.

    Args:
        job: A job whose run is already recorded.
        text: The text model.
        worker_count: The number of processes.
    """
    input_paths = [text.path.with_name("config.json"), *job.list_input_files()]
    validate_shared_paths(list_worker_nodes(), input_paths, job.run.path)
    for attempt in range(1, MAX_ATTEMPTS + 1):
        scaling_config = _build_scaling_config(list_worker_nodes(), worker_count)
        log.info("Training on %d worker(s).", worker_count)
        try:
            _run_workers(job, text, scaling_config)
            return
        except TrainingFailedError as error:
            for cause in getattr(error, "worker_failures", {}).values():
                if isinstance(cause, UserError):
                    raise cause from None
            if attempt == MAX_ATTEMPTS:
                raise UserError(f"training failed {attempt} times. Repeat the command to resume. {error}") from error
        worker_count = min(worker_count, _count_worker_slots(list_worker_nodes()))
        log.warning("A worker was lost. Resuming from the last checkpoint.")


def evaluate_remotely(evaluator: Evaluator) -> dict[str, Any]:
    """Run `evaluator` on the node with the largest number of cores, and return its result."""
    node = max(list_worker_nodes(), key=lambda node: node.cpu_count)
    validate_shared_paths([node], evaluator.list_input_files(), evaluator.output_directory)
    cpu_count = 1 if node.gpu_count else node.cpu_count
    remote_function = ray.remote(_evaluate_in_worker).options(
        num_cpus=cpu_count,
        num_gpus=min(node.gpu_count, 1),
        scheduling_strategy=node.scheduling_strategy,
        runtime_env=make_thread_runtime_env(cpu_count),
        max_retries=0,
    )
    try:
        return get_result(remote_function.remote(evaluator))
    except ray.exceptions.RayError as error:
        raise UserError(f"node {node.address} could not finish. Repeat the command. {error}") from error


def _run_workers(job: TrainingJob, text: Weights, scaling_config: ScalingConfig) -> None:
    # `lock_directory` deletes `.*.draft`, so the storage of a killed job does not accumulate.
    with tempfile.TemporaryDirectory(".draft", ".ray.", job.run.path, ignore_cleanup_errors=True) as storage:
        # The job includes its validated episodes, which can be too large for Ray's object store.
        Path(storage, JOB_FILE).write_bytes(ray.cloudpickle.dumps(job))
        # Ray's type annotations describe Train v1, which has no logging_config.
        run_options: dict[str, Any] = {"logging_config": LoggingConfig(log_level="ERROR")}
        trainer_options: dict[str, Any] = {
            "train_loop_config": {"storage": Path(storage), "text": text, "use_gpu": scaling_config.use_gpu},
            "torch_config": _FileRendezvousConfig(),
            "scaling_config": scaling_config,
            "run_config": RunConfig("train", storage, **run_options),
        }
        TorchTrainer(_train_in_worker, **trainer_options).fit()


def _count_worker_slots(nodes: list[Node]) -> int:
    """Count the workers that `nodes` can run. A worker needs a core, and a GPU if its node has any."""
    return sum(min(node.gpu_count or node.cpu_count, node.cpu_count) for node in nodes)


def _build_scaling_config(nodes: list[Node], worker_count: int) -> ScalingConfig:
    """Give a GPU worker one core, and a CPU worker as many as still let all workers fit on `nodes`."""
    use_gpu = nodes[0].gpu_count > 0
    slot_count = _count_worker_slots(nodes)
    if worker_count > slot_count:
        resource = "GPUs" if use_gpu else "cores"
        raise UserError(f"--workers is {worker_count}, and there are only {slot_count} {resource}. Ask for fewer.")
    max_core_count = 1 if use_gpu else max(node.cpu_count for node in nodes)
    core_count = max(
        count
        for count in range(1, max_core_count + 1)
        if sum(node.cpu_count // count for node in nodes) >= worker_count
    )
    return ScalingConfig(num_workers=worker_count, use_gpu=use_gpu, resources_per_worker={"CPU": core_count})


def _train_in_worker(arguments: dict[str, Any]) -> None:
    rank = get_context().get_world_rank()
    world_size = get_context().get_world_size()
    prepare_process(quiet=rank > 0)
    store = torch.distributed.FileStore(str(arguments["storage"] / RENDEZVOUS_FILE), world_size)
    backend = "nccl" if arguments["use_gpu"] else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    job = ray.cloudpickle.loads((arguments["storage"] / JOB_FILE).read_bytes())
    job.train_worker(arguments["text"])
    torch.distributed.destroy_process_group()


def _evaluate_in_worker(evaluator: Evaluator) -> dict[str, Any]:
    prepare_process()
    return evaluator.compute_result()
