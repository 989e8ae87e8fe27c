"""An evaluation's predictions and metrics files, written so that no earlier result is lost."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gsvln.shared.errors import UserError
from gsvln.shared.files import compute_fingerprint, hash_file, lock_file, read_json, write_atomically, write_json

log = logging.getLogger(__name__)

ARCHIVE_DIRECTORY = "replaced"
IDENTITY_KEYS = ("checkpoint_sha256", "inputs")


@dataclass(frozen=True)
class ResultStore:
    """The files `<name>.json` and `<name>.metrics.json` of one run, in a directory that other runs may share."""

    directory: Path
    run_directory: Path
    made_by: dict[str, Any]
    """The fingerprints of the checkpoint, the inputs and the code."""

    def resolve_name(self, name: str) -> str:
        """Return `name` if this run may write those files, and otherwise `name` with a hash of the evaluation."""
        is_unused = not any(path.exists() for path in self._get_paths(name))
        # Another run's directory reserves the plain names for that run.
        if self._belongs_to_run(name) or (is_unused and not (self.directory / "run.json").exists()):
            return name
        return f"{name}.{compute_fingerprint([self.made_by[key] for key in IDENTITY_KEYS])[:8]}"

    def get_predictions_path(self, name: str) -> Path:
        """Return the path of this run's predictions file for `name`."""
        return self._get_paths(self.resolve_name(name))[0]

    def read_run_metrics(self, name: str) -> dict[str, Any]:
        """Return the content of `<name>.metrics.json`, or {} if it is missing, invalid or another run's."""
        return self._read_metrics(name) if self._belongs_to_run(name) else {}

    def load_cached_result(self, name: str) -> dict[str, Any] | None:
        """Return the stored result if its checkpoint, inputs, code and predictions file are all unchanged."""
        predictions_path = self.get_predictions_path(name)
        if not predictions_path.exists():
            return None
        result = self._read_metrics(predictions_path.stem)
        expected = self.made_by | {"predictions_sha256": hash_file(predictions_path)}
        return result if all(result.get(key) == value for key, value in expected.items()) else None

    def save_result(self, name: str, write_predictions: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
        """Write both files under a lock, and archive a different result that they replace.

        Args:
            name: The preferred stem of the files.
            write_predictions: Writes the predictions to the given path and returns their metrics.

        Returns:
            The metrics, with the path and the hash of the predictions file.
        """
        with lock_file(self.directory / ".results.lock"):
            resolved_name = self.resolve_name(name)
            predictions_path, metrics_path = self._get_paths(resolved_name)
            if resolved_name != name:
                log.warning("%s.json is not this run's file, so this result is %s.", name, predictions_path)
            with write_atomically(predictions_path) as temporary_path:
                result = write_predictions(temporary_path) | {"run": str(self.run_directory.resolve())}
                result |= {"predictions": str(predictions_path), "predictions_sha256": hash_file(temporary_path)}
                self._archive_result(resolved_name, result)
            write_json(metrics_path, result)
        return result

    def _archive_result(self, name: str, new_result: dict[str, Any]) -> None:
        """Move the files of `name` to the archive directory, unless `new_result` reproduces them."""
        paths = [path for path in self._get_paths(name) if path.exists()]
        metrics = self._read_metrics(name)
        predictions_path = self._get_paths(name)[0]
        is_reproduced = all(metrics.get(key) == new_result[key] for key in IDENTITY_KEYS) and (
            predictions_path not in paths or hash_file(predictions_path) == new_result["predictions_sha256"]
        )
        if not paths or is_reproduced:
            return
        content_hash = compute_fingerprint([hash_file(path) for path in paths])[:8]
        archive = self.directory / ARCHIVE_DIRECTORY / f"{name}.{content_hash}"
        archive.mkdir(parents=True, exist_ok=True)
        for path in paths:
            path.replace(archive / path.name)
        log.info("Moved the previous %s to %s.", " and ".join(path.name for path in paths), archive)

    def _belongs_to_run(self, name: str) -> bool:
        if self.directory.resolve() == self.run_directory.resolve():
            return True
        metrics = self._read_metrics(name)
        if metrics.get("checkpoint_sha256") == self.made_by["checkpoint_sha256"]:
            return True
        return metrics.get("run") == str(self.run_directory.resolve())

    def _read_metrics(self, name: str) -> dict[str, Any]:
        with suppress(FileNotFoundError, UserError):
            if isinstance(metrics := read_json(self._get_paths(name)[1]), dict):
                return metrics
        return {}

    def _get_paths(self, name: str) -> tuple[Path, Path]:
        return self.directory / f"{name}.json", self.directory / f"{name}.metrics.json"
