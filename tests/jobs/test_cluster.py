"""Jobs on a real multi-node Ray cluster, built from network namespaces on this machine."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from gsvln.navigator.runs.checkpoints import read_state
from gsvln.shared.version import get_code_version
from tests.helpers.fakes import LIGHT_MAP_FLAGS, assert_same_maps, wait_until
from tests.helpers.namespaces import Cluster, find_skip_reason


@pytest.fixture(scope="module")
def cluster():
    if reason := find_skip_reason():
        pytest.skip(f"network namespaces cannot be created here: {reason}")
    with closing(Cluster.create_empty()) as cluster:
        for _ in range(3):
            cluster.add_node()
        yield cluster


def wait_for_job(cluster, job):
    return job.wait(900), cluster.read_output()


@pytest.mark.slow
def test_a_cluster_maps_through_the_loss_of_a_node_then_trains_and_evaluates(
    cluster, houses, house_maps, command, gsvln, tmp_path
):
    maps = tmp_path / "the maps"
    run = tmp_path / "run"
    job = cluster.submit_job("maps", "--data", houses.data, "--out", maps, *LIGHT_MAP_FLAGS)
    wait_until(lambda: len(list(maps.glob(".pieces/*/*.map.*.h5"))) >= 3 or job.poll() is not None)
    cluster.kill_node(2)
    status, output = wait_for_job(cluster, job)
    assert status == 0, output
    assert "Node 10.77.0.3 was lost" in output, output
    assert_same_maps(maps, house_maps)

    status, output = wait_for_job(cluster, cluster.submit_job(*command(run, "--maps", maps, "--workers=2")))
    assert status == 1, output
    assert "--workers is 2, and there are only 1 cores" in output, output
    cluster.add_node()
    status, output = wait_for_job(cluster, cluster.submit_job(*command(run, "--maps", maps, "--workers=2")))
    assert status == 0, output
    assert "Training on 2 worker(s)" in output, output
    assert read_state(run / "last.safetensors")["step"] == 24
    assert json.loads((run / "run.json").read_text())["code"] == [get_code_version()]

    status, output = wait_for_job(cluster, cluster.submit_job("eval", "--run", run))
    assert status == 0, output
    assert "SPL" in output, output
    cluster_predictions = (run / "val_unseen.json").read_text()
    assert gsvln("eval", "--run", run)[0] == 0
    assert json.loads(cluster_predictions) == json.loads((run / "val_unseen.json").read_text())
    assert gsvln(*command(run, "--maps", maps, "--budget.steps=26"))[0] == 0  # One process resumes it.
    assert (cluster.home / "token").read_text() not in output


@pytest.mark.slow
def test_a_node_that_does_not_share_the_output_is_named_before_any_work(cluster, houses, tmp_path):
    node = cluster.add_node(unshared_directory=tmp_path)
    arguments = ["maps", "--data", houses.data, "--out", tmp_path, "--address=10.77.0.1:6379", *LIGHT_MAP_FLAGS]
    status, output = wait_for_job(cluster, cluster.start_process("python", "-m", "gsvln", *arguments))
    assert status == 1, output
    assert f"node 10.77.0.{node + 1} does not see {tmp_path}" in output, output
    assert "Traceback" not in output
    assert not list(tmp_path.rglob("*.h5"))


SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do [[ $1 == --nodelist=* ]] && node=${1##*.}; shift; done
exec ip netns exec "$NAMESPACES-$((node - 1))" "$@"
"""


@pytest.mark.slow
def test_two_slurm_jobs_share_their_nodes_however_their_memory_is_specified(command, tmp_path, pytestconfig):
    if reason := find_skip_reason():
        pytest.skip(f"network namespaces cannot be created here: {reason}")
    for name, script in {"srun": SRUN, "scontrol": "#!/bin/sh\necho 10.77.0.1; echo 10.77.0.2\n"}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    with closing(Cluster.create_empty()) as hosts, ExitStack() as exit_stack:
        hosts.add_host()
        hosts.add_host()
        slurm_variables = {"PATH": f"{tmp_path}:{hosts.environment['PATH']}", "NAMESPACES": hosts.home.name}
        slurm_variables |= {"SLURM_JOB_NODELIST": "both", "SLURM_CPUS_PER_TASK": "1"}
        jobs = {}
        for index, memory in enumerate(("SLURM_MEM_PER_CPU", "SLURM_MEM_PER_NODE")):
            job_id = str(os.getpid() * 100_000 + index * 10_000)  # ports that follow from the id would collide
            exit_stack.callback(shutil.rmtree, f"/tmp/ray-{job_id}", ignore_errors=True)
            script = [
                "bash",
                pytestconfig.rootpath / "cluster/slurm.sh",
                *command(tmp_path / memory, "--budget.steps=4"),
            ]
            environment = hosts.environment | slurm_variables | {memory: "4000", "SLURM_JOB_ID": job_id}
            output = exit_stack.enter_context((tmp_path / f"{memory}.log").open("w"))
            arguments = ["ip", "netns", "exec", hosts.names[0], *script]
            jobs[memory] = subprocess.Popen(arguments, env=environment, stdout=output, stderr=output)
        for memory, job in jobs.items():
            status = job.wait(900)
            output = (tmp_path / f"{memory}.log").read_text()
            assert status == 0, output
            assert "Training on 1 worker(s)" in output, output
            assert "multiple active Ray" not in output, output
        assert not list(hosts.home.glob(".gsvln-token.*"))


def test_a_mistyped_flag_and_a_closed_port_are_refused_at_once(gsvln, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a token for no cluster")
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))  # bound and not listening, so that nothing else can be there
        address = f"http://127.0.0.1:{reserved_socket.getsockname()[1]}"
        with pytest.raises(SystemExit):
            gsvln("submit", "--address", address, "--", "maps", "--scan-ids=all")
        submit = [sys.executable, "-m", "gsvln", "submit", "--address", address, "--", "maps"]
        process = subprocess.run(submit, capture_output=True, text=True, check=False)
    assert process.returncode == 1
    assert "did not accept the job" in process.stderr
    assert "Traceback" not in process.stderr
