"""HDF5 utilities that write files atomically, with checksums on both data and metadata."""

import io
import math
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gsvln.shared.errors import UserError
from gsvln.shared.files import write_atomically

CHUNK_BYTES = 1 << 16
LIBRARY_VERSIONS = ("v110", "v110")  # This layout checksums the metadata too.


@contextmanager
def write_hdf5(path: Path) -> Iterator[h5py.File]:
    """Yield an in-memory HDF5 file, and write it to `path` atomically on exit."""
    buffer = io.BytesIO()  # HDF5 cannot recover from a write to a full disk.
    with h5py.File(buffer, "w", libver=LIBRARY_VERSIONS) as file:
        yield file
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def stream_hdf5(path: Path, datasets: Iterable[tuple[str, np.ndarray]], attributes: Mapping[str, str]) -> None:
    """Write an HDF5 file atomically, holding only one dataset in memory at a time.

    Args:
        path: File to write. It is unchanged if writing fails or `datasets` raises.
        datasets: The name and values of every dataset.
        attributes: Attributes of the root group.
    """
    # HDF5 calls back into `stream`. Signal handlers run only in the main thread, so in another thread no
    # KeyboardInterrupt is raised inside a callback.
    with (
        write_atomically(path) as temporary_path,
        _DeferredErrorFile(temporary_path, "w+") as stream,
        ThreadPoolExecutor(1) as writer,
    ):
        file = writer.submit(h5py.File, stream, "w", libver=LIBRARY_VERSIONS).result()
        try:
            writer.submit(file.attrs.update, attributes).result()
            for name, values in datasets:
                writer.submit(file.__setitem__, name, values).result()
                stream.raise_deferred_error()
        finally:
            writer.submit(file.close).result()
        stream.raise_deferred_error()


class _DeferredErrorFile(io.FileIO):
    """A file that hides write errors from HDF5, which cannot close a file after one. Failed writes stay in memory."""

    _error: OSError | None = None
    _buffered_writes: tuple[tuple[int, bytes], ...] = ()

    def raise_deferred_error(self) -> None:
        if self._error:
            raise self._error

    def write(self, buffer: Any, /) -> int:
        offset = self.tell()
        content = bytes(buffer)
        with self._defer_error():
            while not self._error and (written_count := self.tell() - offset) < len(content):
                super().write(content[written_count:])
        if self._error:
            self._buffered_writes += ((offset, content),)
            self.seek(offset + len(content))
        return len(content)

    def readinto(self, buffer: Any, /) -> int:
        offset = self.tell()
        content = bytearray(self.read(len(buffer)).ljust(len(buffer), b"\0"))
        for write_offset, written in self._buffered_writes:
            start = max(offset, write_offset)
            end = min(offset + len(content), write_offset + len(written))
            if start < end:
                content[start - offset : end - offset] = written[start - write_offset : end - write_offset]
        memoryview(buffer).cast("B")[:] = content
        return len(content)

    def truncate(self, size: int | None = None, /) -> int:
        with self._defer_error():
            super().truncate(size)
        return self.tell() if size is None else size

    @contextmanager
    def _defer_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = self._error or error


def write_string_attributes(group: h5py.Group, **attributes: str) -> None:
    """Write `attributes` to `group` as fixed-length strings.

    HDF5 stores variable-length strings in a heap that has no checksums, and hangs if that heap is corrupt.
    """
    group.attrs.update({name: np.bytes_(value.encode()) for name, value in attributes.items()})


def decode_string(value: str | bytes) -> str:
    """Return the attribute `value` as `str`. h5py reads a fixed-length string as bytes."""
    return value.decode() if isinstance(value, bytes) else value


def write_array(group: h5py.Group, name: str, array: np.ndarray, compressed: bool = False) -> h5py.Dataset:
    """Write `array` to `group` as the checksummed dataset `name`, with gzip if `compressed`."""
    if not array.size:
        return group.create_dataset(name, data=array)
    # A partial chunk occupies a full chunk's space, so the rows are divided evenly.
    chunk_count = min(len(array), math.ceil(array.nbytes / CHUNK_BYTES))
    chunk_shape = (math.ceil(len(array) / chunk_count), *array.shape[1:])
    filters = {"compression": "gzip", "shuffle": True} if compressed else {}
    return group.create_dataset(name, data=array, chunks=chunk_shape, fletcher32=True, **filters)


def open_hdf5(path: Path) -> h5py.File:
    """Open `path` for reading. File locking fails on network file systems, and atomic writes make it unnecessary."""
    try:
        return h5py.File(path, locking=False)
    except OSError as error:
        if "already open for write" in str(error):
            raise UserError(
                f"{path} is open for writing in another program. Close it there or, if that program crashed, "
                "clear its status flag with HDF5's `h5clear -s`."
            ) from error
        if "locking" not in str(error):
            raise
    return h5py.File(path)  # This process already has it open, and HDF5 requires the same locking flags.
