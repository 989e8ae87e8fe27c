"""Ray's integration with `uv run` stays off, so workers use the driver's interpreter and no directory is uploaded."""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from gsvln.jobs.cluster.connect import connect_to_ray
from gsvln.jobs.cluster.submit import submit_job

UV_VARIABLE = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
DRIVER = """
import os
from gsvln.jobs.cluster.connect import connect_to_ray
with connect_to_ray(None):
    import ray
    directory = ray.get(ray.remote(lambda: os.getcwd()).remote(), timeout=200)
print(directory)
"""


@pytest.fixture
def mock_ray(monkeypatch):
    ray = MagicMock()
    monkeypatch.setattr(os, "environ", os.environ | {UV_VARIABLE: "1"})
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setitem(sys.modules, "ray.exceptions", ray.exceptions)
    monkeypatch.setitem(sys.modules, "ray.job_submission", ray.job_submission)
    return ray


@pytest.mark.slow
def test_local_workers_run_in_the_drivers_directory_under_uv_run(tmp_path):
    # Ray looks for an ancestor process with the arguments `uv run`. A shell with that name runs the script `run`.
    (tmp_path / "run").write_text(f"{shlex.join([sys.executable, '-c', DRIVER])}\nexit $?\n")
    environment = {name: value for name, value in os.environ.items() if name != UV_VARIABLE}
    process = subprocess.run(
        ["uv", "run", "python"], executable="/bin/sh", cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.stdout == f"{tmp_path}\n", process.stderr


def test_joining_a_cluster_disables_uv_run(mock_ray):
    values_at_init = []
    mock_ray.init.side_effect = lambda *args, **kwargs: values_at_init.append(os.environ[UV_VARIABLE])
    with connect_to_ray("auto"):
        assert values_at_init == ["0"]


def test_a_submitted_job_disables_uv_run(mock_ray):
    client = mock_ray.job_submission.JobSubmissionClient.return_value
    client.get_job_info.return_value.status.__eq__.return_value = True
    submit_job("127.0.0.1:1", ["info", "maps"], Path())
    assert client.submit_job.call_args.kwargs["runtime_env"]["env_vars"][UV_VARIABLE] == "0"
