"""Submits a gsvln command through the Ray Jobs API, together with the running package's code."""

import asyncio
import json
import logging
import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gsvln.jobs.cluster.connect import TOKEN_HINT, package_code
from gsvln.jobs.cluster.local import DRIVER_ENV_VARS
from gsvln.shared.errors import UserError
from gsvln.shared.version import CODE_VERSION_ENV_VAR, get_code_version

log = logging.getLogger(__name__)

SIGNAL_EXIT_OFFSET = 128  # A shell reports signal N as exit status 128 + N.


def submit_job(address: str, arguments: Sequence[str], working_directory: Path) -> int:
    """Submit a command, stream its output, and return its exit status.

    Ctrl-C stops the job. A lost connection does not.

    Args:
        address: The URL of the head's dashboard.
        arguments: The arguments of `gsvln`.
        working_directory: The directory on the cluster against which relative paths are resolved.
    """
    os.environ.update(DRIVER_ENV_VARS)
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # These would override `address`.
        os.environ.pop(name, None)
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    logging.getLogger("ray").setLevel(logging.WARNING)
    env_vars = DRIVER_ENV_VARS | {CODE_VERSION_ENV_VAR: json.dumps(get_code_version())}
    try:
        client = JobSubmissionClient(address if "://" in address else f"http://{address}")
        with package_code() as code_runtime_env:
            job_id = client.submit_job(
                entrypoint=_build_entrypoint(arguments, working_directory),
                runtime_env={"env_vars": env_vars, **code_runtime_env},
            )
    except AuthenticationError as error:
        raise UserError(f"the token for {address} is missing or wrong. {TOKEN_HINT}") from error
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"{address} did not accept the job ({error}). Check the tunnel to the head's dashboard."
        ) from error
    log.info("Submitted as %s.", job_id)
    try:
        return _wait_for_job(client, job_id)
    except KeyboardInterrupt:
        client.stop_job(job_id)
        raise
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"lost the connection to {address} ({error}). The job continues: follow it with `ray job logs -f {job_id}`."
        ) from error


def _build_entrypoint(arguments: Sequence[str], working_directory: Path) -> str:
    message = f"gsvln: the cluster has no directory {working_directory}. Set the working directory with --workdir."
    on_failure = f"{{ {shlex.join(['echo', message])}; exit 1; }}"
    # -P keeps a checkout in the working directory from shadowing the uploaded package.
    command = shlex.join(["exec", "python", "-P", "-m", "gsvln", *arguments])
    return f"cd {shlex.quote(str(working_directory))} 2>/dev/null || {on_failure}; {command}"


def _wait_for_job(client: Any, job_id: str) -> int:
    async def stream_logs() -> None:
        async for text in client.tail_job_logs(job_id):
            print(text, end="", flush=True)

    asyncio.run(stream_logs())
    while not (info := client.get_job_info(job_id)).status.is_terminal():
        time.sleep(1)
    if info.status == "SUCCEEDED":
        return 0
    exit_code = info.driver_exit_code
    if not exit_code:
        raise UserError(f"job {job_id} is {info.status.lower()}: {info.message}")
    return exit_code if exit_code > 0 else SIGNAL_EXIT_OFFSET - exit_code
