"""A checksummed cache of arrays that are slow to compute, in the user's cache directory. It is safe to delete."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from gsvln.shared.errors import UserError
from gsvln.shared.files import compute_fingerprint, write_atomically

log = logging.getLogger(__name__)

CHECKSUM_BYTES = hashlib.sha256().digest_size

Arrays = dict[str, np.ndarray]


def get_cache_directory() -> Path:
    """Return gsvln's directory under $XDG_CACHE_HOME, or under ~/.cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gsvln"


def load_or_compute(prefix: str, key: Any, compute: Callable[[], Arrays]) -> Arrays:
    """Return the cached arrays, or compute and cache them if the entry is missing or fails its checksum.

    An entry is a SHA-256 checksum followed by the arrays in safetensors format.

    Args:
        prefix: The prefix of the entry's file name.
        key: Every input that determines the result, as a JSON-serializable value.
        compute: The function that computes the arrays.
    """
    directory = get_cache_directory()
    path = directory / f"{prefix}-{compute_fingerprint(key)}.bin"
    with suppress(OSError):
        content = path.read_bytes()
        payload = content[CHECKSUM_BYTES:]
        if content[:CHECKSUM_BYTES] == _compute_checksum(path, payload):
            return load(payload)
        log.warning("The cache entry %s fails its checksum, and is recomputed.", path)
    arrays = {name: np.ascontiguousarray(array) for name, array in compute().items()}
    payload = save(arrays)
    # The directory may be read-only or full.
    with suppress(OSError, UserError), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(_compute_checksum(path, payload) + payload)
    return arrays


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    """Hash the file name too, so that an intact entry under another entry's name is invalid."""
    return hashlib.sha256(path.name.encode() + payload).digest()
