"""The scheduler, on an in-memory worker pool."""

from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gsvln.jobs.cluster.scheduler import MAX_RETRIES, WorkerCrash, schedule_tasks
from gsvln.preprocess.cache_plan.tasks import TaskResult, ViewpointTask
from gsvln.preprocess.sources.files import ScanFiles
from gsvln.shared.errors import UserError


class FakePool:
    """`crashing_viewpoints` crash any worker, and `lost_workers` lose their node. `select_call` orders completions."""

    def __init__(self, size, crashing_viewpoints=(), lost_workers=(), select_call=min):
        self.size = size
        self.crashing_viewpoints = set(crashing_viewpoints)
        self.lost_workers = lost_workers
        self.select_call = select_call
        self.calls = {}
        self.call_ids = count()
        self.submissions = []
        self.peak_concurrency = 0

    def __len__(self):
        return self.size

    def get_address(self, worker):
        return f"node{worker}"

    def submit_batch(self, worker, tasks):
        call = next(self.call_ids)
        self.calls[call] = (worker, tasks)
        self.submissions.append((worker, [task.viewpoint for task in tasks]))
        concurrency = sum(assigned_worker == worker for assigned_worker, _ in self.calls.values())
        self.peak_concurrency = max(self.peak_concurrency, concurrency)
        return call

    def wait_for_any(self, calls):
        call = self.select_call(calls)
        worker, tasks = self.calls.pop(call)
        if worker in self.lost_workers or self.crashing_viewpoints & {task.viewpoint for task in tasks}:
            return call, WorkerCrash("It crashed.", "details")
        return call, [TaskResult(task) for task in tasks]

    def restart_worker(self, worker):
        self.calls = {call: assignment for call, assignment in self.calls.items() if assignment[0] != worker}
        return worker not in self.lost_workers


def run_schedule(pool, task_count, batch_size=1, concurrency=2):
    tasks = [ViewpointTask(index, None, ScanFiles("scan", {}), None) for index in range(task_count)]
    results = schedule_tasks(tasks, pool, batch_size, concurrency)
    return sorted((result.task.viewpoint, bool(result.error)) for result in results)


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 4), st.sets(st.integers(0, 19), max_size=3), st.randoms())
def test_every_task_has_one_result_and_only_crashing_tasks_fail(size, batch_size, concurrency, crashing, rng):
    pool = FakePool(1 + size, crashing, lost_workers=[0], select_call=rng.choice)
    assert run_schedule(pool, 20, batch_size, concurrency) == [(index, index in crashing) for index in range(20)]
    assert pool.peak_concurrency <= concurrency


def test_a_crashing_viewpoint_is_retried_alone():
    pool = FakePool(1, crashing_viewpoints=[1])
    run_schedule(pool, 4, batch_size=4)
    assert [batch for _, batch in pool.submissions if 1 in batch] == [[0, 1, 2, 3], *[[1]] * MAX_RETRIES]


def test_the_last_batch_waits_for_an_idle_worker():
    pool = FakePool(2, select_call=max)
    run_schedule(pool, 3)
    assert pool.submissions == [(0, [0]), (1, [1]), (1, [2])]


def test_losing_every_node_is_an_error():
    with pytest.raises(UserError, match="every node was lost"):
        run_schedule(FakePool(2, lost_workers=[0, 1]), 5)


def test_consecutive_crashes_abort_the_job():
    with pytest.raises(UserError, match="every viewpoint crashes"):
        run_schedule(FakePool(2, crashing_viewpoints=range(50)), 50)
