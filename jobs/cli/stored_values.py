"""The layer of settings that existing shards or an existing run recorded."""

from dataclasses import asdict
from pathlib import Path

from gsvln.jobs.cli.command import Command
from gsvln.jobs.cli.config_file import convert_sections
from gsvln.jobs.cli.settings import Values, flatten_sections, get_settings
from gsvln.shared.errors import UserError, format_truncated_list

DATA_SUBDIRECTORY_KEYS = ("connectivity_dir", "scans_dir", "annotations_dir")


def read_shard_values(directory: Path | None, explicit_values: Values) -> Values:
    """Return the settings that the shards in `directory` were built with, unless an explicit preset replaces them.

    Raises:
        UserError: If the shards differ in a setting that `explicit_values` does not override.
    """
    if directory is None or explicit_values.get("preset"):
        return {}
    from gsvln.preprocess.cache_plan.stored_settings import read_directory_settings

    variants = [dict(flatten_sections(asdict(build.config))) for build in read_directory_settings(directory)]
    if not variants:
        return {}
    conflicting_keys = [
        key for key in variants[0] if key not in explicit_values and len({values[key] for values in variants}) > 1
    ]
    if conflicting_keys:
        raise UserError(
            f"the shards in {directory} were not all built alike: they differ in "
            f"{format_truncated_list(conflicting_keys)}. If a rebuild was interrupted, repeat its command. Otherwise "
            "give the settings with --preset and other flags."
        )
    return variants[0]


def read_run_values(command_type: type[Command], run_path: Path, explicit_values: Values) -> Values:
    """Return the settings that a run resumes with or, for a new run, the model settings of its --start-from run.

    Args:
        command_type: The `train` command.
        run_path: The run directory, which need not exist.
        explicit_values: The values of the flags and config files.

    Raises:
        UserError: If an explicit preset contradicts those settings.
    """
    from gsvln.navigator.runs.stored_settings import read_inherited_settings, read_stored_settings

    settings = get_settings(command_type)
    parent_path = explicit_values.get("start_from")
    if sections := read_stored_settings(run_path):
        source_path = run_path
    elif parent_path:
        source_path = parent_path
        sections = read_inherited_settings(parent_path)
    else:
        return {}
    values = convert_sections(sections, source_path / "run.json", settings)
    # `TrainingJob` checks a recorded preset. Runs of gsvln 0.4.0 and earlier, and inherited settings, have none.
    if "preset" in explicit_values and "preset" not in values:
        _validate_preset(command_type, source_path, values, explicit_values)

    # As in `gsvln eval`, another data directory also replaces the recorded locations of its parts.
    if "data" in explicit_values and explicit_values["data"].absolute() != values.get("data"):
        values = {key: value for key, value in values.items() if key not in DATA_SUBDIRECTORY_KEYS}
    return values


def _validate_preset(command_type: type[Command], run_path: Path, values: Values, explicit_values: Values) -> None:
    """Refuse the explicit preset if the stored `values` are closer to another, and would silently override it."""
    requested_preset = explicit_values["preset"]
    # An exact match cannot be required, because the presets have changed between releases.
    presets = _find_closest_presets(command_type, values, explicit_values)
    if requested_preset not in presets:
        raise UserError(
            f"--preset {requested_preset} contradicts the run in {run_path}, whose settings are closest to "
            f"{' or '.join(presets)}. Remove --preset to use the run's settings, or train a separate run."
        )


def _find_closest_presets(command_type: type[Command], values: Values, explicit_values: Values) -> list[str]:
    """Return the presets that agree with the largest number of the `values` that are not overridden."""
    match_counts = {}
    for name in command_type.PRESETS:
        preset_values = command_type.get_preset_values(name)
        keys = (preset_values.keys() & values.keys()) - explicit_values.keys()
        match_counts[name] = sum(values[key] == preset_values[key] for key in keys)
    return [name for name, count in match_counts.items() if count == max(match_counts.values())]
