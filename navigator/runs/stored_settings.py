"""A run's recorded settings, named as the `--config` keys of `gsvln train`. Imports no PyTorch."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from gsvln.navigator.runs.metadata import METADATA_FILE, RunMetadata, get_checkpoint_path, has_checkpoint, read_metadata
from gsvln.shared.files import hash_file


def read_stored_settings(run_path: Path) -> dict[str, Any]:
    """Return the settings with which the run in `run_path` resumes, or {} if no training has begun there.

    Paths follow a moved project. A data or map directory that no longer exists is omitted, so that the command's
    default applies; the run's fingerprints then verify its content.
    """
    if not ((run_path / METADATA_FILE).exists() and has_checkpoint(run_path)):
        return {}
    metadata = read_metadata(run_path)
    arguments = metadata.arguments
    directories = metadata.relocate_data_paths(run_path)
    settings = {
        "task": metadata.task_name,
        "preset": arguments.preset,
        **{name: str(path) for name, path in directories.items() if path.exists()},
        "augment": [str(metadata.relocate_path(path, run_path)) for path in arguments.augment],
        "start_from": _find_parent_run(metadata, run_path),
        "clip": arguments.clip,
        "model": _get_model_settings(metadata),
        "train": _convert_section(metadata.config.train),
        "budget": _convert_section(metadata.config.budget),
    }
    return {name: value for name, value in settings.items() if value}


def read_inherited_settings(run_path: Path) -> dict[str, Any]:
    """Return `{"model": ...}`, the settings that a run inherits when it starts from the run in `run_path`."""
    return {"model": _get_model_settings(read_metadata(run_path))}


def _find_parent_run(metadata: RunMetadata, run_path: Path) -> str | None:
    """Return the recorded --start-from, unless it was deleted or retrained and the last checkpoint replaces it."""
    if not metadata.arguments.start_from:
        return None
    parent_path = metadata.relocate_path(metadata.arguments.start_from, run_path)
    checkpoint_path = get_checkpoint_path(parent_path, "best")
    is_unchanged = (
        (parent_path / METADATA_FILE).exists()
        and checkpoint_path.exists()
        and hash_file(checkpoint_path) == metadata.inputs.start_from
    )
    return str(parent_path) if is_unchanged or not get_checkpoint_path(run_path, "last").exists() else None


def _get_model_settings(metadata: RunMetadata) -> dict[str, Any]:
    return _convert_section(metadata.config.model) | {"text_model": metadata.text_model_name}


def _convert_section(section: Any) -> dict[str, Any]:
    """Convert a config dataclass to the types that a TOML file gives."""
    return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(section).items()}
