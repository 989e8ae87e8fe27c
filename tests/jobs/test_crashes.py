"""Recovery of jobs that are killed, interrupted or run out of disk space."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

from gsvln.navigator.runs.checkpoints import read_checkpoint
from gsvln.preprocess.sources import layouts
from gsvln.shared.data import DataDirectory
from gsvln.shared.files import read_json, write_json
from gsvln.shared.store import Shard
from tests.helpers.fakes import assert_same_maps, wait_until

SCAN_COUNT = 16
VIEWPOINT_COUNT = 6
TASK_COUNT = SCAN_COUNT * VIEWPOINT_COUNT
WORKER_COUNT = 2
FAKE_CLI = Path(__file__).parents[1] / "helpers" / "fake_maps_cli.py"
DISK_FULL_MESSAGE = "not enough disk space"


def restore_sigint():
    """Undo the SIGINT mask that a shell gives to tests started with `&`, which child processes would inherit."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class FakeMapsJob:
    """Runs the maps command in a subprocess, with fake models."""

    def __init__(self, data_directory, directory, maps=None):
        self.maps = maps or directory / "maps"
        self.task_log = directory / "tasks.log"
        self.stderr_path = directory / "stderr"
        self.job_id = uuid.uuid4().hex
        self.command = [sys.executable, FAKE_CLI, "maps", "--data", data_directory, "--out", self.maps]
        self.command.append(f"--workers={WORKER_COUNT}")
        self.environment = os.environ | {
            "FAKE_MAPS_LOG": str(self.task_log),
            "TEST_JOB_ID": self.job_id,
            "CUDA_VISIBLE_DEVICES": "",
        }

    @contextmanager
    def start_driver(self):
        """Yield the driver. On exit, check that no process is left and that every shard is valid."""
        self.task_log.touch()
        with self.stderr_path.open("w") as stderr:
            driver = subprocess.Popen(
                self.command, env=self.environment, stderr=stderr, start_new_session=True, preexec_fn=restore_sigint
            )
        try:
            yield driver
            driver.wait(300)
            wait_until(lambda: not self.list_processes())
        finally:
            for process in self.list_processes():
                process.kill()
        assert "Traceback" not in self.stderr_path.read_text()
        for path in self.maps.glob("*.h5"):
            with Shard(path) as shard:
                shard.verify_checksums()
                assert len(shard.viewpoints) == VIEWPOINT_COUNT

    def run_to_exit(self):
        with self.start_driver() as driver:
            pass
        return driver.returncode

    def list_started_tasks(self):
        """Return the worker's pid and the viewpoint of every task that any attempt has started."""
        return [line.split() for line in self.task_log.read_text().splitlines()]

    def count_repeated_tasks(self):
        return len(self.list_started_tasks()) - TASK_COUNT

    def wait_for_next_task(self):
        task_count = len(self.list_started_tasks())
        wait_until(lambda: len(self.list_started_tasks()) > task_count)

    def list_processes(self):
        """Find them by an inherited variable or, since Ray's workers overwrite their environment, by logged pid."""
        worker_pids = {int(pid) for pid, _ in self.list_started_tasks()}
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                belongs_to_job = process.pid in worker_pids or process.environ().get("TEST_JOB_ID") == self.job_id
                if belongs_to_job and process.status() != psutil.STATUS_ZOMBIE:
                    processes.append(process)
        return processes


@pytest.fixture(scope="module")
def data(houses, tmp_path_factory):
    data = DataDirectory(tmp_path_factory.mktemp("fake-scans"))
    node = read_json(houses.get_graph_path("house0"))[0] | {"unobstructed": [False] * VIEWPOINT_COUNT}
    for scan in map("scan{}".format, range(SCAN_COUNT)):
        viewpoints = [f"{scan}view{index}" for index in range(VIEWPOINT_COUNT)]
        write_json(data.get_graph_path(scan), [node | {"image_id": viewpoint} for viewpoint in viewpoints])
        for viewpoint in viewpoints:
            for name in (layouts.get_prepared_colour_name(viewpoint), layouts.get_prepared_depth_name(viewpoint)):
                write_json(data.scans / scan / name, viewpoint)
    return data.data


@pytest.fixture(scope="module")
def expected_maps(data, tmp_path_factory):
    job = FakeMapsJob(data, tmp_path_factory.mktemp("uninterrupted"))
    assert job.run_to_exit() == 0
    assert job.count_repeated_tasks() == 0
    return job.maps


@pytest.mark.slow
def test_twenty_kills_repeat_few_tasks_and_the_same_command_finishes(data, expected_maps, tmp_path):
    job = FakeMapsJob(data, tmp_path)
    rng = random.Random(0)
    driver_kill_count = 0
    worker_kill_count = 0
    for attempt in range(12):
        with job.start_driver() as driver:
            if attempt % 3 == 0:  # Kill the driver while it plans or starts Ray.
                time.sleep(rng.uniform(0.3, 4))
            else:
                job.wait_for_next_task()
                time.sleep(rng.uniform(0, 0.2))
                os.kill(int(job.list_started_tasks()[-1][0]), signal.SIGKILL)
                wait_until(lambda: "Restarted a worker" in job.stderr_path.read_text())
                time.sleep(rng.uniform(0, 0.3))
            driver.kill()
        # Count only the kills that took effect: a job that had already finished would prove nothing.
        driver_kill_count += driver.returncode == -signal.SIGKILL
        worker_kill_count += "Restarted a worker" in job.stderr_path.read_text()
    assert driver_kill_count == 12
    assert worker_kill_count == 8
    assert job.run_to_exit() == 0
    assert job.count_repeated_tasks() <= worker_kill_count + driver_kill_count * WORKER_COUNT
    assert_same_maps(job.maps, expected_maps)
    assert not [*job.maps.rglob("*.draft"), *job.maps.glob(".pieces/*")]


def test_sigterm_and_sigint_stop_the_job_cleanly(data, expected_maps, tmp_path):
    job = FakeMapsJob(data, tmp_path)
    for send_signal, signal_number in ((os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)):
        with job.start_driver() as driver:
            job.wait_for_next_task()
            send_signal(driver.pid, signal_number)
        assert driver.returncode == 130
        assert "repeat the command" in job.stderr_path.read_text().lower()
    assert job.run_to_exit() == 0
    assert job.count_repeated_tasks() <= 2 * WORKER_COUNT
    assert_same_maps(job.maps, expected_maps)


@pytest.fixture
def tmpfs(tmp_path):
    directory = tmp_path / "tmpfs"
    directory.mkdir()
    mount_command = ["mount", "-t", "tmpfs", "tmpfs", directory]
    if not shutil.which("mount") or subprocess.run(mount_command, check=False).returncode:
        pytest.skip("a file system cannot be mounted here")
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


def resize_tmpfs(directory, size):
    subprocess.run(["mount", "-o", f"remount,size={size}", directory], check=True)


def test_maps_resume_after_a_full_disk(data, expected_maps, tmpfs, tmp_path):
    job = FakeMapsJob(data, tmp_path, tmpfs / "maps")
    resize_tmpfs(tmpfs, "1500k")
    assert job.run_to_exit() == 1
    assert DISK_FULL_MESSAGE in job.stderr_path.read_text()
    resize_tmpfs(tmpfs, "100m")
    assert job.run_to_exit() == 0, job.stderr_path.read_text()
    assert job.count_repeated_tasks() <= 2 * WORKER_COUNT
    assert_same_maps(job.maps, expected_maps)


@pytest.mark.skipif(torch.cuda.is_available(), reason="GPU reductions are not deterministic")
def test_training_resumes_after_a_full_disk(command, trained, gsvln, tmpfs):
    resize_tmpfs(tmpfs, int(1.9 * (trained / "last.safetensors").stat().st_size))
    status, _, messages = gsvln(*command(tmpfs))
    assert status == 1
    assert DISK_FULL_MESSAGE in messages
    resize_tmpfs(tmpfs, "1g")
    assert gsvln(*command(tmpfs))[0] == 0
    for name in ("last.safetensors", "best.safetensors"):
        torch.testing.assert_close(read_checkpoint(tmpfs / name), read_checkpoint(trained / name), rtol=0, atol=0)
