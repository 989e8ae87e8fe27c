"""Atomic writes and directory locks."""

import pytest

from gsvln.shared.errors import UserError
from gsvln.shared.files import lock_directory, write_atomically


def test_a_failed_write_keeps_the_old_file_and_leaves_no_temporary_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("partial")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_locked_directory_rejects_a_second_writer(tmp_path):
    with lock_directory(tmp_path), pytest.raises(UserError, match="another job"), lock_directory(tmp_path):
        pass


def test_locking_a_directory_deletes_only_temporary_files(tmp_path):
    (tmp_path / ".ray.draft").mkdir()
    for name in (".ray.draft/.state.draft", ".scan.h5.draft", "notes.draft", "scan.h5"):
        (tmp_path / name).touch()
    with lock_directory(tmp_path):
        assert {path.name for path in tmp_path.iterdir()} == {".lock", "notes.draft", "scan.h5"}
