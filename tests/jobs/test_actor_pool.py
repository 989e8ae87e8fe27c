"""The actor pool, on a local Ray instance with a fake worker."""

import ipaddress
import os
from pathlib import Path

import psutil
import pytest

from gsvln.jobs.cluster import local
from gsvln.jobs.cluster.scheduler import MAX_RETRIES
from gsvln.jobs.process import prepare_process
from gsvln.preprocess.cache_plan.tasks import ViewpointTask
from gsvln.preprocess.sources.files import ScanFiles
from gsvln.shared.errors import UserError
from tests.helpers.fakes import make_crashing_worker


@pytest.fixture(scope="module")
def actor_pool():
    """The module, which may be imported only after Ray has been restricted to loopback."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)  # For the fake worker.
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        with local.start_local_ray():
            from gsvln.jobs.cluster import actor_pool

            yield actor_pool


def run_viewpoints(actor_pool, *viewpoints):
    tasks = [ViewpointTask(viewpoint, None, ScanFiles("scan", {}), None) for viewpoint in viewpoints]
    results = actor_pool.run_on_actors(tasks, None, actor_pool.list_alive_nodes(), 1, make_crashing_worker)
    return sorted((result.task.viewpoint, result.error) for result in results)


def test_a_viewpoint_that_crashes_its_worker_is_reported_and_the_others_finish(actor_pool, capsys):
    prepare_process()
    *successes, (viewpoint, error) = run_viewpoints(actor_pool, "a", "fatal", "b", "c")
    assert successes == [("a", None), ("b", None), ("c", None)]
    assert viewpoint == "fatal"
    assert "crashed its worker" in error
    assert capsys.readouterr().err.count("Restarted a worker") == 1 + MAX_RETRIES


def test_a_workers_user_error_is_raised_without_its_traceback(actor_pool):
    with pytest.raises(UserError, match=r"^no use$"):
        run_viewpoints(actor_pool, "refused")


def test_ray_uses_loopback_only(actor_pool):
    child_pids = {child.pid for child in psutil.Process().children(recursive=True)}
    connections = [connection for connection in psutil.net_connections() if connection.pid in child_pids]
    addresses = [address for connection in connections for address in (connection.laddr, connection.raddr) if address]
    assert addresses
    assert all(ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback for address in addresses)


def test_worker_counts_follow_gpus_or_cpus_and_memory(actor_pool):
    cpu_node = actor_pool.Node("a", "", 32, 0, 13 << 30)
    second_cpu_node = actor_pool.Node("b", "", 32, 0, 13 << 30)
    gpu_node = actor_pool.Node("c", "", 32, 2, 13 << 30)

    def plan_cpu_counts(nodes, max_worker_count):
        placements = actor_pool.plan_placements(nodes, max_worker_count)
        return [(placement.node.id, placement.cpu_count) for placement in placements]

    assert plan_cpu_counts([gpu_node], 100) == [("c", 16)] * 2
    assert plan_cpu_counts([cpu_node], 100) == [("a", 8)] * 4
    assert plan_cpu_counts([cpu_node, second_cpu_node], 3) == [("a", 16), ("b", 32), ("a", 16)]


def test_only_the_session_directories_of_killed_jobs_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "TEMPORARY_ROOT", tmp_path)
    abandoned_directory = tmp_path / f"{local.SESSION_PREFIX}killed"
    abandoned_directory.mkdir()
    (abandoned_directory / "token").touch()
    with local._create_session_directory() as active_directory:
        Path(active_directory, "token").touch()
        with local._create_session_directory():
            assert Path(active_directory).exists()
            assert not abandoned_directory.exists()
    assert not list(tmp_path.iterdir())


def test_workers_run_at_the_drivers_priority(actor_pool):
    import ray

    assert ray.get(ray.remote(lambda: os.nice(0)).remote()) == os.nice(0)
