"""Lists a cluster's nodes, and checks that they share the driver's storage."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gsvln.shared.errors import UserError
from gsvln.shared.files import hash_file, write_atomically

PROBE_TIMEOUT_SECONDS = 300
MAX_HASHED_BYTES = 1 << 30  # Larger files, such as zips of images, are compared by size.


@dataclass(frozen=True)
class Node:
    """A cluster node and its total resources."""

    id: str
    address: str
    cpu_count: int
    gpu_count: int
    memory_bytes: float

    @property
    def scheduling_strategy(self) -> NodeAffinitySchedulingStrategy:
        """The Ray strategy that pins a task or an actor to this node."""
        return NodeAffinitySchedulingStrategy(self.id, soft=False)


def list_alive_nodes() -> list[Node]:
    """List the nodes that Ray reports as alive."""
    return [_parse_node(entry) for entry in ray.nodes() if entry["Alive"]]


def _parse_node(entry: dict[str, Any]) -> Node:
    resources = entry["Resources"]
    return Node(
        entry["NodeID"],
        entry["NodeManagerAddress"],
        int(resources.get("CPU", 0)),
        int(resources.get("GPU", 0)),
        resources.get("memory", 0),
    )


def list_worker_nodes() -> list[Node]:
    """List the nodes with a GPU or, if there are none, those with a CPU.

    Jobs size their requests by this list, because Ray lets an infeasible request wait indefinitely.
    """
    nodes = [node for node in list_alive_nodes() if node.cpu_count]
    if not nodes:
        raise UserError("the cluster has no alive node with a CPU. Start a worker node, and repeat the command.")
    return [node for node in nodes if node.gpu_count] or nodes


def make_thread_runtime_env(thread_count: int) -> dict[str, Any]:
    """Return a runtime environment that limits OpenMP, MKL and Numba to `thread_count` threads."""
    return {"env_vars": dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), str(thread_count))}


def get_result(object_ref: Any) -> Any:
    """Return the result of `object_ref`, raising a remote `UserError` or `OSError` without Ray's traceback."""
    try:
        return ray.get(object_ref)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError | OSError):
            raise error.cause from None
        raise


def validate_shared_paths(nodes: Sequence[Node], input_paths: Iterable[Path], output_directory: Path) -> None:
    """Raise a `UserError` that names each node that does not share the driver's storage.

    Args:
        nodes: The nodes to check.
        input_paths: Files that must have the same content on every node.
        output_directory: A directory in which the driver and every node must see each other's writes.
    """
    driver_node_id = ray.get_runtime_context().get_node_id()
    remote_nodes = [node for node in nodes if node.id != driver_node_id]
    if not remote_nodes:
        return
    # The suffix lets the next job delete the markers if this one is killed.
    markers = [output_directory / f".probe.{uuid.uuid4().hex}.draft" for _ in range(1 + len(remote_nodes))]
    driver_marker, *node_markers = markers
    problems = []
    try:
        with write_atomically(driver_marker) as temporary_path:
            temporary_path.write_text(driver_marker.name)
        paths = {driver_marker, *(path.absolute() for path in input_paths)}
        expected_digests = {path: _compute_digest(path) for path in paths}
        probe = ray.remote(num_cpus=0, max_retries=0)(_probe_storage)
        object_refs = [
            probe.options(scheduling_strategy=node.scheduling_strategy).remote(expected_digests, marker)
            for node, marker in zip(remote_nodes, node_markers, strict=True)
        ]
        for node, object_ref, marker in zip(remote_nodes, object_refs, node_markers, strict=True):
            if problem := _wait_for_probe(object_ref, marker):
                problems.append(f"node {node.address} {problem}")
    finally:
        for marker in markers:
            marker.unlink(missing_ok=True)
    if problems:
        raise UserError(
            f"{'; '.join(problems)}. Every node needs gsvln's dependencies, and the data, the models ($HF_HOME) and "
            "the output at the same paths on shared storage. See docs/clusters.md."
        )


def _wait_for_probe(object_ref: Any, marker: Path) -> str | None:
    """Return a description of the node's problem, or None."""
    try:
        problem = ray.get(object_ref, timeout=PROBE_TIMEOUT_SECONDS)
    except ray.exceptions.RayError as error:
        return f"could not run the storage check ({str(error).strip().splitlines()[-1]})"
    if not problem and not marker.exists():
        return f"writes to a {marker.parent} that the driver does not see"
    return problem


def _probe_storage(expected_digests: dict[Path, str | None], marker: Path) -> str | None:
    """Run on a node: compare its files with the driver's, and create `marker`."""
    for path, expected_digest in expected_digests.items():
        digest = _compute_digest(path)
        if digest != expected_digest:
            is_driver_marker = path.parent == marker.parent and path.suffix == marker.suffix
            name = path.parent if is_driver_marker else path
            return f"has a different {name}" if digest else f"does not see {name} as the driver does"
    try:
        marker.touch()
    except OSError as error:
        return f"cannot write to {marker.parent} ({error.strerror})"
    return None


def _compute_digest(path: Path) -> str | None:
    try:
        size = path.stat().st_size
        return hash_file(path) if size < MAX_HASHED_BYTES else str(size)
    except OSError:
        return None
