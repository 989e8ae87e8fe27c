"""Assigns batches of tasks to workers, and retries them after a crash. It does not depend on Ray."""

import logging
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from gsvln.preprocess.cache_plan.tasks import TaskResult, ViewpointTask
from gsvln.shared.errors import UserError

log = logging.getLogger(__name__)

MAX_RETRIES = 2  # For one viewpoint, running alone on its worker.
MAX_CONSECUTIVE_FAILURES = 5  # Beyond this many viewpoints, the cause is the worker and not its inputs.


@dataclass(frozen=True)
class WorkerCrash:
    """The outcome of a call whose worker died or raised an unexpected error."""

    summary: str
    details: str


class WorkerPool(Protocol):
    """Workers that are identified by their index."""

    def __len__(self) -> int: ...

    def get_address(self, worker: int) -> str:
        """Return the address of the node that `worker` runs on."""

    def submit_batch(self, worker: int, tasks: list[ViewpointTask]) -> Hashable:
        """Send `tasks` to `worker` without blocking, and return a handle for the call."""

    def wait_for_any(self, calls: Sequence[Hashable]) -> tuple[Hashable, list[TaskResult] | WorkerCrash]:
        """Block until one of `calls` ends, and return it with its outcome."""

    def restart_worker(self, worker: int) -> bool:
        """Restart `worker`, or return False if its node is lost."""


@dataclass(frozen=True)
class _Batch:
    tasks: list[ViewpointTask]
    retry_count: int = 0  # A retried batch has one task, so that a crash identifies its cause.


_PendingCalls = dict[int, dict[Hashable, _Batch]]
"""For each alive worker, its running batches by call handle."""


def schedule_tasks(
    tasks: list[ViewpointTask], pool: WorkerPool, batch_size: int, concurrency: int
) -> Iterator[TaskResult]:
    """Yield exactly one result for each task. The tasks of a crashed worker are retried one at a time.

    Args:
        tasks: The tasks to run.
        pool: The workers.
        batch_size: Number of tasks in a call.
        concurrency: Maximum number of calls that a worker runs at once.
    """
    queue = deque(_Batch(tasks[start : start + batch_size]) for start in range(0, len(tasks), batch_size))
    pending: _PendingCalls = {worker: {} for worker in range(len(pool))}
    failure_count = 0
    while queue or any(pending.values()):
        _dispatch_batches(queue, pending, pool, concurrency)
        worker_by_call = {call: worker for worker, calls in pending.items() for call in calls}
        call, outcome = pool.wait_for_any(list(worker_by_call))
        worker = worker_by_call[call]
        if not isinstance(outcome, WorkerCrash):
            del pending[worker][call]
            failure_count = 0
            yield from outcome
            continue

        lost_batches = list(pending[worker].values())
        address = pool.get_address(worker)
        if not pool.restart_worker(worker):
            del pending[worker]
            log.warning("Node %s was lost. Continuing with %d worker(s).", address, len(pending))
            if not pending:
                raise UserError("every node was lost. Finished viewpoints are saved: repeat the command.")
            queue.extendleft(lost_batches)
            continue
        pending[worker].clear()
        task_count = sum(len(batch.tasks) for batch in lost_batches)
        log.warning("Restarted a worker on %s, and retrying %d viewpoint(s). %s", address, task_count, outcome.summary)
        for batch in lost_batches:
            if batch.retry_count < MAX_RETRIES:
                queue.extendleft(_Batch([task], batch.retry_count + 1) for task in batch.tasks)
                continue
            [task] = batch.tasks
            failure_count += 1
            if failure_count > MAX_CONSECUTIVE_FAILURES:
                raise UserError(f"every viewpoint crashes its worker: {outcome.details}")
            yield TaskResult(task, f"scan {task.files.scan}: {task.viewpoint} crashed its worker: {outcome.details}")


def _dispatch_batches(queue: deque[_Batch], pending: _PendingCalls, pool: WorkerPool, concurrency: int) -> None:
    """Fill the least loaded workers first. A retry runs alone, and the last batches wait for an idle worker."""
    for load in range(concurrency):
        for worker, calls in pending.items():
            if not queue or len(calls) != load:
                continue
            involves_retry = any(batch.retry_count for batch in (queue[0], *calls.values()))
            if not calls or (len(queue) >= len(pending) and not involves_retry):
                batch = queue.popleft()
                calls[pool.submit_batch(worker, batch.tasks)] = batch
