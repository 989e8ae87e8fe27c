"""The checksummed array cache."""

import errno
from unittest.mock import Mock

import numpy as np
import pytest

from gsvln.shared.cache import load_or_compute

VECTORS = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "gsvln"


def load_vectors(key="key"):
    return load_or_compute("names", key, lambda: {"vectors": VECTORS})["vectors"]


def test_an_intact_entry_is_not_recomputed(cache_directory):
    load_vectors()
    compute = Mock()
    assert np.array_equal(load_or_compute("names", "key", compute)["vectors"], VECTORS)
    compute.assert_not_called()


def test_an_entry_with_any_flipped_or_missing_byte_is_recomputed_and_repaired(cache_directory):
    load_vectors()
    [path] = cache_directory.iterdir()
    content = path.read_bytes()
    for index in range(len(content)):
        flipped = content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]
        for damaged_content in (flipped, content[:index]):
            path.write_bytes(damaged_content)
            assert np.array_equal(load_vectors(), VECTORS)
            assert path.read_bytes() == content


def test_an_entry_of_another_key_is_not_used(cache_directory):
    load_vectors()
    [path] = cache_directory.iterdir()
    load_or_compute("names", "other key", lambda: {"vectors": -VECTORS})
    [other_path] = set(cache_directory.iterdir()) - {path}
    other_path.replace(path)
    assert np.array_equal(load_vectors(), VECTORS)


def test_a_full_disk_does_not_fail_the_computation(cache_directory, monkeypatch):
    monkeypatch.setattr("os.fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    assert np.array_equal(load_vectors(), VECTORS)
