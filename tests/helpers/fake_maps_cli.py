"""A script that runs `gsvln maps` with the real job and Ray, but with random records in place of the models'."""

import os
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path

import numpy as np

from gsvln.jobs import cli
from gsvln.jobs.cluster import connect, maps
from gsvln.preprocess.cache_plan.tasks import PARTS, TaskResult
from gsvln.shared.records import TIERS
from gsvln.shared.staleness import describe_stitching
from gsvln.shared.store import TierData, write_shard

TASK_SECONDS = 0.25


def make_fake_runner(spec, device, decoder_count):
    """Return a task runner that appends its pid and viewpoint to $FAKE_MAPS_LOG whenever it starts a task."""
    lock = threading.Lock()

    def run_tasks(tasks):
        [task] = tasks
        with lock:
            with Path(os.environ["FAKE_MAPS_LOG"]).open("a") as log:
                log.write(f"{os.getpid()} {task.viewpoint}\n")
            time.sleep(TASK_SECONDS)
            for name in task.files.entries:
                task.files.read_bytes(name)
            inputs = task.files.get_hashes() | task.hash_other_inputs("tokens")
            inputs |= describe_stitching(inputs)
            rng = np.random.default_rng(list(task.viewpoint.encode()))
            tiers = []
            for tier in PARTS["map"]:
                arrays = [rng.random((36, 64)) for field in fields(TIERS[tier]) if not field.kw_only]
                tiers.append(TierData(spec.get_tier_settings(tier), [TIERS[tier](*arrays)], [{"inputs": inputs}]))
            write_shard(task.output_paths["map"], task.files.scan, [task.viewpoint], np.zeros((1, 3)), *tiers)
        return [TaskResult(task)]

    return run_tasks


@contextmanager
def connect_with_fake_runner(address):
    with connect.connect_to_ray(address):
        from gsvln.jobs.cluster import actor_pool

        actor_pool.run_on_actors = partial(actor_pool.run_on_actors, factory=make_fake_runner)
        yield


if __name__ == "__main__":
    maps.connect_to_ray = connect_with_fake_runner
    sys.exit(cli.main())
