"""Connects to Ray: starts a local instance, or joins a cluster and uploads this package to it."""

import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from tqdm.contrib import DummyTqdmFile

import gsvln
from gsvln.jobs.cluster.local import DRIVER_ENV_VARS, WORKER_ENV_VARS, start_local_ray
from gsvln.shared.errors import UserError
from gsvln.shared.version import CODE_VERSION_ENV_VAR

TOKEN_HINT = "Put the cluster's token in ~/.ray/auth_token or $RAY_AUTH_TOKEN_PATH. See docs/clusters.md."
CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def package_code() -> Iterator[dict[str, list[str]]]:
    """Yield a Ray runtime environment with a copy of the running gsvln package, without any data beside it."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        package_copy = Path(temporary_directory, "gsvln")
        shutil.copytree(Path(gsvln.__file__).parent, package_copy, ignore=shutil.ignore_patterns("__pycache__"))
        yield {"py_modules": [str(package_copy)]}


@contextmanager
def connect_to_ray(address: str | None) -> Iterator[None]:
    """Connect to Ray for the duration of the context.

    Import Ray only inside the context: a local instance must be restricted to loopback before Ray is imported.

    Args:
        address: `auto` or the head's host:port to join a cluster, or None to start a local instance.
    """
    # Without a dashboard, Ray Train logs this harmless message every few seconds.
    os.environ.setdefault("RAY_DEDUP_LOGS_SKIP_REGEX", "Failed to query Ray Train Controller")
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    with _join_cluster(address) if address else start_local_ray():
        signal.signal(signal.SIGTERM, sigterm_handler)  # Ray installs a handler that exits without a message.
        # Ray forwards the workers' output. Send it to stderr, above any progress bar.
        stderr: Any = DummyTqdmFile(sys.stderr)
        with redirect_stdout(stderr), redirect_stderr(stderr):
            yield


@contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    if "://" in address:
        raise UserError(
            f"--address must be auto or the head's host:port, got {address}. For a dashboard URL, use `gsvln submit`."
        )
    os.environ.update(DRIVER_ENV_VARS)
    if address != "auto":
        _validate_reachable(address)
    import ray

    with package_code() as code_runtime_env:
        runtime_env: dict[str, Any] = {"env_vars": WORKER_ENV_VARS}
        if CODE_VERSION_ENV_VAR not in os.environ:  # A submitted job has uploaded its code already.
            runtime_env |= code_runtime_env
        try:
            ray.init(address, runtime_env=runtime_env, logging_level=logging.ERROR)
        except ray.exceptions.AuthenticationError as error:
            raise UserError(f"the token for {address} is missing or wrong. {TOKEN_HINT}") from error
        except ConnectionError as error:
            raise UserError(f"no Ray cluster is running at {address}. Start one: see docs/clusters.md.") from error
    try:
        yield
    finally:
        ray.shutdown()


def _validate_reachable(address: str) -> None:
    """Fail fast on an unreachable address, which Ray would retry for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(
            f"no Ray cluster is running at {address} ({error}). Use auto, or the head's host:port."
        ) from error
