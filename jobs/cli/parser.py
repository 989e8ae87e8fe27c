"""Turns a command line into a `Command`.

Settings have one order of precedence, from lowest to highest: the dataclass defaults, the preset, the settings that
the shards or the run recorded, each --config file in order, and the flags.
"""

import argparse
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import get_origin

from gsvln.jobs.cli.command import Command
from gsvln.jobs.cli.config_file import convert_value, parse_config_text, read_config_text
from gsvln.jobs.cli.flags import ParsedFlags, parse_flags, print_help
from gsvln.jobs.cli.settings import Setting, Values, build_dataclass, get_default_values, get_settings
from gsvln.shared.errors import UserError

DESCRIPTION = "Semantic 3D Gaussian maps for vision-language navigation."
HELP_FLAGS = ("-h", "--help")


def parse_command(arguments: Sequence[str], commands: Mapping[str, type[Command]]) -> Command:
    """Return the command that `arguments` name among `commands`, with its settings resolved and validated."""
    command_type, flags = parse_arguments(arguments, commands)
    return resolve_command(command_type, flags, read_config_texts(flags))


def parse_arguments(
    arguments: Sequence[str], commands: Mapping[str, type[Command]]
) -> tuple[type[Command], ParsedFlags]:
    """Return the class that `arguments` name among `commands`, and its flags. Exit on --help or a usage error."""
    name = _parse_command_name(arguments, commands)
    command_type = commands[name]
    settings = get_settings(command_type)
    program = f"gsvln {name}"
    flag_arguments = list(takewhile(lambda argument: argument != "--", arguments[1:]))
    if any(argument in HELP_FLAGS for argument in flag_arguments):
        flags = parse_flags(program, settings, [text for text in flag_arguments if text not in HELP_FLAGS])
        defaults = get_default_values(command_type) | command_type.get_preset_values(flags.values.get("preset"))
        print_help(program, command_type.__doc__ or "", settings, defaults)
    return command_type, parse_flags(program, settings, arguments[1:])


def read_config_texts(flags: ParsedFlags) -> list[str]:
    """Return the text of every --config file in `flags`: as `gsvln submit` sent it, or else from the disk."""
    return flags.config_texts or [read_config_text(path) for path in flags.config_paths]


def resolve_command(
    command_type: type[Command], flags: ParsedFlags, config_texts: Sequence[str], read_stored: bool = True
) -> Command:
    """Merge the layers of settings, and construct the command from the result.

    Args:
        command_type: The command's class.
        flags: Its parsed command line.
        config_texts: The text of every file in `flags.config_paths`.
        read_stored: Whether to read recorded settings. False if the command's paths are on another machine.
    """
    settings = get_settings(command_type)
    file_values: Values = {}
    paths_by_key: dict[str, Path] = {}
    for path, text in zip(flags.config_paths, config_texts, strict=True):
        values = parse_config_text(text, path, settings)
        file_values |= values
        paths_by_key |= dict.fromkeys(values, path)
    flag_values = flags.values | _assign_positionals(flags.positionals, settings, file_values)
    explicit_values = file_values | flag_values

    values = get_default_values(command_type)
    values |= command_type.get_preset_values(explicit_values.get("preset"))
    if read_stored:
        values |= command_type.read_stored_values(explicit_values)
    values |= explicit_values

    for key, setting in settings.items():
        if key not in values:
            raise UserError(f"{setting.flag} is required. {setting.help}")
    try:
        return build_dataclass(command_type, values, explicit_keys=frozenset(explicit_values))
    except UserError as error:
        # Validation names a flag, which the user will not find on the command line if a file set the value.
        named_flags = re.findall(r"--[\w.-]*\w", str(error))
        for key, path in paths_by_key.items():
            if key not in flag_values and settings[key].flag in named_flags:
                raise UserError(f"{error} {path} sets {key}.") from error
        raise


def _parse_command_name(arguments: Sequence[str], commands: Mapping[str, type[Command]]) -> str:
    parser = argparse.ArgumentParser("gsvln", description=DESCRIPTION)
    subparsers = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")
    for name, command_type in commands.items():
        subparsers.add_parser(name, help=command_type.__doc__)
    return parser.parse_args(arguments[:1]).name


def _assign_positionals(arguments: Sequence[str], settings: Mapping[str, Setting], file_values: Values) -> Values:
    """Assign positional `arguments` to all positional settings or, if they are fewer, to those that no file sets."""
    if not arguments:
        return {}
    targets = [setting for setting in settings.values() if setting.option.positional]
    if get_origin(targets[0].value_type) is tuple:
        return {targets[0].key: convert_value(list(arguments), targets[0])}
    unset_targets = [setting for setting in targets if setting.key not in file_values]
    if len(arguments) <= len(unset_targets):
        targets = unset_targets
    elif len(arguments) < len(targets):
        usage = " ".join(setting.flag for setting in targets)
        raise UserError(
            f"the config files set {usage}, so it is ambiguous which of them {' '.join(arguments)!r} replaces. "
            "Give all of them, or none."
        )
    return {setting.key: convert_value(text, setting) for setting, text in zip(targets, arguments, strict=False)}
