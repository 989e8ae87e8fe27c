"""Writes a report to a path that the user named, without overwriting any other file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gsvln.shared.errors import UserError
from gsvln.shared.files import compute_fingerprint, write_atomically, write_new_file


@contextmanager
def write_report_file(path: Path, subject: Any) -> Iterator[Path]:
    """Yield a temporary path for the page, and publish it with a trailing comment that identifies `subject`.

    Args:
        path: The output file. If it exists, it must be a report with an equal subject.
        subject: A JSON value that identifies what the report describes.
    """
    marker = f"\n<!-- gsvln report {compute_fingerprint(subject)} -->\n".encode()
    exists = path.exists()
    if exists and not _has_suffix(path, marker):
        raise UserError(
            f"{path} exists, and is not a report of the same directory, split and data. Delete it, or choose another "
            "path with `gsvln report --out`."
        )
    with write_atomically(path) if exists else write_new_file(path) as temporary_path:
        yield temporary_path
        with temporary_path.open("ab") as file:
            file.write(marker)


def _has_suffix(path: Path, suffix: bytes) -> bool:
    if not path.is_file() or path.stat().st_size < len(suffix):
        return False
    with path.open("rb") as file:
        file.seek(-len(suffix), os.SEEK_END)
        return file.read() == suffix
