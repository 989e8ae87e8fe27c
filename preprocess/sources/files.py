"""An index of one scan's input files, on disk or inside zips, which hashes every file that it reads."""

import hashlib
import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from gsvln.shared.errors import UserError

MAX_FILE_BYTES = 320 << 20  # Exceeds the largest accepted depth image in float32.
MAX_OPEN_ZIPS = 12  # The three download types of four scans.
NO_DEPTH_HINT = "If you have no depth, use `gsvln maps --no-depth`."

ErrorHint = Callable[[str, bool], str]
"""Returns how to repair a file, given its name and whether it is missing. It must be picklable."""


@dataclass(frozen=True)
class FileEntry:
    """A file on disk, or a member of the zip at `path`."""

    path: str
    member: zipfile.ZipInfo | None = None

    def get_stamp(self) -> list[int]:
        """Return the size and the CRC or modification time. A file with an unchanged stamp is not hashed again."""
        if self.member:
            return [self.member.file_size, self.member.CRC]
        status = os.stat(self.path)  # noqa: PTH116 - planning stats 260,000 files, and constructing a Path is slow
        return [status.st_size, status.st_mtime_ns]


class ScanFiles:
    """Reads a scan's files by name. `PanoramaSource.list_files` creates the index.

    Args:
        scan: The scan's id.
        entries: The files, by names of the form `undistorted_depth_images/<viewpoint>_d0_0.png`.
        get_error_hint: Supplies the last sentence of an error message.
    """

    def __init__(self, scan: str, entries: dict[str, FileEntry], get_error_hint: ErrorHint | None = None) -> None:
        self.scan = scan
        self.entries = entries
        self.get_error_hint = get_error_hint
        self.inputs: dict[str, list[int | str]] = {}
        """`[*stamp, hash]` of every file that has been read."""

    @cached_property
    def names_by_directory(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self.entries:
            names[name.partition("/")[0]].append(name)
        return names

    def select_files(self, names: list[str]) -> "ScanFiles":
        """Return a new index of those `names` that exist, which is small enough to send to a worker."""
        entries = {name: self.entries[name] for name in names if name in self.entries}
        return ScanFiles(self.scan, entries, self.get_error_hint)

    def read_bytes(self, name: str) -> bytes:
        """Return the content of the file `name`, and record its stamp and hash in `inputs`."""
        if name not in self.entries:
            raise self.make_error(name, "is missing", is_missing=True)
        entry = self.entries[name]
        try:
            stamp = entry.get_stamp()
            if stamp[0] > MAX_FILE_BYTES:
                raise self.make_error(name, f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
            if entry.member:
                archive = _open_zip(entry.path, *FileEntry(entry.path).get_stamp())
                content = archive.read(entry.member)
            else:
                content = Path(entry.path).read_bytes()
        except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise self.make_error(name, f"cannot be read ({error})") from error
        self.inputs[name] = [*stamp, hashlib.sha256(content).hexdigest()[:16]]
        return content

    def get_hashes(self) -> dict[str, str]:
        """Return the hash of every file that has been read, by name."""
        return {name: str(digest) for name, (*_, digest) in self.inputs.items()}

    def make_error(self, name: str, problem: str, is_missing: bool = False) -> UserError:
        """Return the error "scan <scan>: <name> <problem>. <hint>", with the hint for a file that `is_missing`."""
        hint = f" {self.get_error_hint(name, is_missing)}" if self.get_error_hint else ""
        return UserError(f"scan {self.scan}: {name} {problem}.{hint}")


def list_zip_entries(archive_path: Path, directory_name: str) -> dict[str, FileEntry]:
    """Index the members of a zip as `<directory_name>/<file name>`, ignoring the directories inside it."""
    try:
        with zipfile.ZipFile(archive_path) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile as error:
        raise UserError(f"{archive_path} is truncated or not a zip. Download it again, or delete it.") from error
    return {
        f"{directory_name}/{member.filename.rpartition('/')[2]}": FileEntry(str(archive_path), member)
        for member in members
    }


@lru_cache(MAX_OPEN_ZIPS)
def _open_zip(path: str, size: int, modification_time_ns: int) -> zipfile.ZipFile:
    """Open a zip once for all threads, since opening reads its member list. The stamp invalidates the cache."""
    return zipfile.ZipFile(path)
