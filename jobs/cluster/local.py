"""Starts a single-machine Ray instance that listens on loopback and makes no outbound connection."""

import logging
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock

TEMPORARY_ROOT = Path("/tmp")  # $TMPDIR can exceed the length limit of Ray's socket paths.
SESSION_PREFIX = "gsvln-ray-"
OBJECT_STORE_BYTES = 100 << 20  # Maps are exchanged as files, so the object store holds only small messages.
# By default workers run at nice 15, where any other load starves them.
WORKER_ENV_VARS = {"RAY_worker_niceness": "0"}
# Ray reads these when it is imported. Under `uv run` it would otherwise upload the working directory, with any data
# in it, and start each worker through `uv run` in that copy.
DRIVER_ENV_VARS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}


@contextmanager
def start_local_ray() -> Iterator[None]:
    """Run a loopback-only Ray instance for the duration of the context.

    By default Ray listens on the machine's external address and queries cloud metadata services. Preventing both takes
    the environment variables below and a bootstrap config in a private `HOME`.
    """
    os.environ.update(DRIVER_ENV_VARS, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray
    from ray._private import ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("Ray was imported before gsvln could restrict it to loopback")
    user_home = str(Path.home())
    # Workers use the user's caches, and exchange gradients over loopback.
    env_vars = WORKER_ENV_VARS | {"HOME": user_home, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with _create_session_directory() as session_directory:
        Path(session_directory, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        Path(session_directory, "token").write_text(secrets.token_hex(32))
        os.environ.update(HOME=session_directory, RAY_AUTH_TOKEN_PATH=f"{session_directory}/token")
        try:
            ray.init(
                address="local",
                num_cpus=_count_usable_cpus(),
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                runtime_env={"env_vars": env_vars},
                _temp_dir=session_directory,
            )
            os.environ["HOME"] = user_home
            yield
        finally:
            os.environ["HOME"] = user_home
            ray.shutdown()


@contextmanager
def _create_session_directory() -> Iterator[str]:
    """Yield a locked private directory, after deleting the unlocked ones that killed jobs left behind."""
    # A token is written only after the lock is acquired, so a directory that is being created is never deleted.
    for token_path in TEMPORARY_ROOT.glob(f"{SESSION_PREFIX}*/token"):
        with suppress(OSError):  # filelock.Timeout is an OSError.
            if token_path.parent.lstat().st_uid == os.getuid():
                with FileLock(token_path.with_name("lock"), blocking=False):
                    shutil.rmtree(token_path.parent)
    with (
        tempfile.TemporaryDirectory(prefix=SESSION_PREFIX, dir=TEMPORARY_ROOT, ignore_cleanup_errors=True) as directory,
        FileLock(Path(directory, "lock")),
    ):
        yield directory


def _count_usable_cpus() -> int:
    """Combine a container's CPU limit, which Ray detects, with the affinity set by SLURM or taskset."""
    from ray._private.utils import get_num_cpus

    affinity_count = len(psutil.Process().cpu_affinity()) if sys.platform == "linux" else os.cpu_count() or 1
    return min(affinity_count, int(get_num_cpus(override_docker_cpu_warning=True)))
