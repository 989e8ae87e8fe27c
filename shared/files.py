"""File utilities: JSON, atomic writes, locks, hashes and the comparison of recorded settings."""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from gsvln.shared.errors import UserError

MAX_JSON_BYTES = 2 << 30
TEMPORARY_SUFFIX = ".draft"  # `lock_directory` deletes hidden files and directories with this suffix.


def read_json(path: Path) -> Any:
    """Parse the JSON file `path`. Raise `UserError` if it is invalid or larger than `MAX_JSON_BYTES`."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(
            f"{path} is larger than the limit of {MAX_JSON_BYTES >> 30} GiB. Split it, or save it as .jsonl."
        )
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Repair it or download it again.") from error


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    """Write `value` to `path` atomically as JSON, on a single line if `indent` is None."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=indent) + "\n")


def write_atomically(path: Path) -> AbstractContextManager[Path]:
    """Yield a temporary path, which atomically replaces `path` once it is written and synced."""
    return _write_and_rename(path, Path.replace)


def write_new_file(path: Path) -> AbstractContextManager[Path]:
    """Yield a temporary path, which becomes `path` once it is written and synced.

    If `path` exists by then, it is not replaced: the content is saved under another name, which a UserError gives.
    """
    return _write_and_rename(path, _rename_exclusively)


def _rename_exclusively(source: Path, destination: Path) -> None:
    try:
        destination.touch(exist_ok=False)  # Unlike a hard link, exclusive creation works on every file system.
    except FileExistsError as error:
        alternative = source.replace(destination.with_stem(f"{destination.stem}.{uuid.uuid4().hex[:8]}"))
        raise UserError(
            f"{destination} was created by another process during this command, and is unchanged. "
            f"This command's complete output is in {alternative}."
        ) from error
    source.replace(destination)


@contextmanager
def _write_and_rename(path: Path, rename: Callable[[Path, Path], object]) -> Iterator[Path]:
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{TEMPORARY_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        rename(temporary_path, path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(
                f"there is not enough disk space to write {path}. Free some and repeat the command."
            ) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def validate_file_exists(path: Path, flag: str) -> None:
    """Raise UserError unless `path`, the value of the command-line option `flag`, exists and is not a directory."""
    if path.is_dir() or not path.exists():
        problem = "is a directory" if path.is_dir() else "does not exist"
        raise UserError(f"{flag} expects a file, and {path} {problem}. Check the path.")


def is_writable(directory: Path) -> bool:
    """Return whether files can be created in `directory`, after creating the directory itself if necessary."""
    directory = directory.absolute()
    existing_ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    return existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK | os.X_OK)


def validate_writable(directory: Path, hint: str = "Choose another directory.") -> None:
    """Raise `UserError`, ending in `hint`, unless `directory` is writable. Call this before a long computation."""
    if not is_writable(directory):
        raise UserError(f"{directory} is not a writable directory. {hint}")


@contextmanager
def lock_file(path: Path, busy_message: str | None = None) -> Iterator[None]:
    """Hold an exclusive lock between processes.

    Args:
        path: The lock file, which is created if necessary.
        busy_message: The UserError to raise if the lock is held. By default the call blocks instead.
    """
    from filelock import FileLock, Timeout  # It is slow to import, and reading needs no lock.

    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path).acquire(blocking=busy_message is None)
    except Timeout as error:
        raise UserError(busy_message) from error
    with lock:
        yield


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other jobs, and delete the temporary files that a killed job left in it."""
    validate_writable(directory)
    busy_message = f"another job is writing to {directory}. Wait for it to finish, or choose another directory."
    with lock_file(directory / ".lock", busy_message):
        pattern = f".*{TEMPORARY_SUFFIX}"
        temporary_paths = [*directory.glob(pattern), *directory.glob(f".*/{pattern}")]
        for path in reversed(temporary_paths):  # Children precede their parents.
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        yield


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(value: Any) -> str:
    """Return a 16-digit hash of the JSON-serializable `value`, which is independent of the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def diff_settings(expected: Mapping[str, Any], actual: Mapping[str, Any], prefix: str = "") -> list[str]:
    """List the differences between two nested mappings, as in "fit.steps: expected 25, got 60".

    Args:
        expected: The recorded or reference settings.
        actual: The settings to compare with them.
        prefix: Prefix of every key in the result.
    """
    differences = []
    for key in sorted(expected.keys() | actual.keys()):
        expected_value = expected.get(key)
        actual_value = actual.get(key)
        if isinstance(expected_value, Mapping) and isinstance(actual_value, Mapping):
            differences += diff_settings(expected_value, actual_value, f"{prefix}{key}.")
        elif compute_fingerprint(expected_value) != compute_fingerprint(actual_value):
            differences.append(f"{prefix}{key}: expected {expected_value}, got {actual_value}")
    return differences
