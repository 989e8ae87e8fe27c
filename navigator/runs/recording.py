"""Creates a run directory, or checks that a command continues the run that is already there."""

import logging
import math
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gsvln.navigator.config import TrainConfig
from gsvln.navigator.runs.compatibility import reject_differences
from gsvln.navigator.runs.directory import TEXT_DIRECTORY, TEXT_METADATA_FILES, RunDirectory
from gsvln.navigator.runs.metadata import METADATA_FILE, CodeVersion, RunMetadata, has_checkpoint, write_metadata
from gsvln.navigator.runs.trust import record_trust
from gsvln.shared.errors import UserError
from gsvln.shared.files import diff_settings, write_atomically
from gsvln.shared.version import format_version, get_code_version

log = logging.getLogger(__name__)

TRAINING_OUTPUTS = ("best.safetensors", "last.safetensors", TEXT_DIRECTORY, "curves")


def read_previous_metadata(run: RunDirectory) -> RunMetadata | None:
    """Return the metadata of `run` if its training has begun. Raise UserError if it holds another tool's files."""
    if (run.path / METADATA_FILE).exists():
        metadata = run.read_metadata()
        return metadata if has_checkpoint(run.path) else None
    for name in TRAINING_OUTPUTS:
        if (run.path / name).exists():
            raise UserError(f"{run.path} has {name} but no run.json, so it is not gsvln's. Name another directory.")
    return None


def record_run(run: RunDirectory, metadata: RunMetadata, text_directory: Path) -> None:
    """Write run.json and the text directory. The caller holds the directory's lock.

    Args:
        run: A new run, or one with the same settings and inputs and no larger a budget.
        metadata: The description of the current command.
        text_directory: The directory with the text model's config and tokenizer.
    """
    if previous := read_previous_metadata(run):
        differences = _list_differences(previous, metadata)
        reject_differences(run.path, differences, "Resume with its settings and data, or name another --run.")
        metadata = _merge_history(previous, metadata, run.has_exhausted_budget(metadata.config.budget))
    write_metadata(run.path, metadata)
    record_trust(run.path, metadata.plugins)
    for name in TEXT_METADATA_FILES:
        with write_atomically(run.path / TEXT_DIRECTORY / name) as temporary_path:
            shutil.copyfile(text_directory / name, temporary_path)


def warn_if_code_changed(run: RunDirectory, is_finished: bool) -> None:
    """Warn if another version of gsvln has trained `run`. `is_finished` says whether any steps remain."""
    earlier_versions = [code for code in run.read_metadata().code if not _is_current_code(code)]
    if earlier_versions:
        log.warning(
            "The code has changed: %s was trained by %s, and this is %s. %s. To retrain, name another directory.",
            run.path,
            format_version(earlier_versions[-1]),
            format_version(get_code_version()),
            "It is finished, so nothing is trained now" if is_finished else "It continues with this code",
        )


def _list_differences(previous: RunMetadata, current: RunMetadata) -> list[str]:
    """List the changes that prevent `current` from continuing `previous`."""
    differences = diff_settings(_get_fixed_settings(previous), _get_fixed_settings(current))
    expected_inputs = previous.inputs.to_dict()
    actual_inputs = current.inputs.to_dict()
    for name in {"graphs", "boxes"} - expected_inputs.keys():  # Format 1 recorded neither.
        actual_inputs.pop(name, None)
    differences += diff_settings(expected_inputs, actual_inputs)
    for name, previous_limit in asdict(previous.config.budget).items():
        limit = getattr(current.config.budget, name)
        if (limit or math.inf) < (previous_limit or math.inf):
            differences.append(f"budget.{name} was {previous_limit or 'unlimited'} and may only grow, got {limit}")
    return differences


def _get_fixed_settings(metadata: RunMetadata) -> dict[str, Any]:
    """Return the settings that cannot change: all but those that only bound memory."""
    settings = metadata.settings
    for name in TrainConfig.BOUND_MEMORY:
        del settings["train"][name]
    return settings | {"plugins": metadata.plugins}


def _merge_history(previous: RunMetadata, current: RunMetadata, is_finished: bool) -> RunMetadata:
    """Return `current` with the code versions, the preset and the budget history of `previous`."""
    code = previous.code
    if not is_finished and not _is_current_code(code[-1]):
        code += (get_code_version(),)
    return replace(
        current,
        code=code,
        arguments=replace(current.arguments, preset=previous.arguments.preset),
        # An extended budget adds validations, and so adds candidates for the best checkpoint.
        budget_extended=previous.budget_extended or previous.config.budget != current.config.budget,
    )


def _is_current_code(code: CodeVersion | None) -> bool:
    return code is not None and code["source"] == get_code_version()["source"]
