"""Parses a command's flags with tyro, and prints its help.

tyro is given a schema with the command's settings and none of its validation, because flags are only the last of
the layers that make up the final values.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, field, make_dataclass
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, get_origin

import tyro

from gsvln.jobs.cli.settings import Setting, Values, flatten_sections
from gsvln.jobs.paths import PATHS

CONFIG_HELP = (
    "TOML file of any of these settings. Repeatable: later files override earlier ones, and flags override all."
)
# `gsvln submit` adds this undocumented flag: a JSON array with the text of every --config file.
CONFIG_TEXTS_FLAG = "--config-texts"
ABSENT_POSITIONAL = "\0"  # No argument can contain a null character.

type SchemaField = tuple[str, Any, Any]


@dataclass(frozen=True)
class ParsedFlags:
    """What a command line gives explicitly."""

    values: Values
    positionals: list[str]
    config_paths: list[Path]
    config_texts: list[str] | None
    """The contents of `config_paths`, if `gsvln submit` sent them."""


def parse_flags(program: str, settings: Mapping[str, Setting], arguments: Sequence[str]) -> ParsedFlags:
    """Parse `arguments`, or exit with tyro's usage error.

    Args:
        program: The command's name in error messages, such as `gsvln train`.
        settings: The command's settings by key. All are optional here, since a config file may give them.
        arguments: The arguments after the command's name.
    """
    schema_fields = [_make_optional_field(setting) for setting in settings.values()]
    schema_fields.append(("config_texts", str | None, None))
    parsed: Any = tyro.cli(_make_schema(schema_fields), prog=program, args=list(arguments), registry=PATHS)
    values = dict(flatten_sections(asdict(parsed)))

    # tyro does not say which flags were given, and a given flag may equal its default.
    flag_arguments = takewhile(lambda argument: argument != "--", arguments)
    explicit_keys = {text[2:].partition("=")[0].replace("-", "_") for text in flag_arguments if text.startswith("--")}
    flag_values = {}
    positionals: list[str] = []
    for key, setting in settings.items():
        if setting.option.positional:
            positionals += values[key] if isinstance(values[key], tuple) else [values[key]]
        elif key in explicit_keys or setting.negated_key in explicit_keys:
            flag_values[key] = values[key]
    return ParsedFlags(
        values=flag_values,
        positionals=[text for text in positionals if text != ABSENT_POSITIONAL],
        config_paths=list(values["config"]),
        config_texts=values["config_texts"] and json.loads(values["config_texts"]),
    )


def print_help(program: str, description: str, settings: Mapping[str, Setting], defaults: Values) -> None:
    """Print the help of the command `program`, with `defaults` for its `settings`, and exit."""
    schema_fields = [
        _make_field(setting, setting.value_type, defaults.get(key, MISSING)) for key, setting in settings.items()
    ]
    # Both forms of a boolean flag are accepted, but the help lists only the one that changes the default.
    markers = (tyro.conf.FlagCreatePairsOff,)
    schema = _make_schema(schema_fields)
    tyro.cli(schema, prog=program, description=description, args=["--help"], config=markers, registry=PATHS)


def _make_optional_field(setting: Setting) -> SchemaField:
    if not setting.option.positional:
        return _make_field(setting, setting.value_type, None if setting.default is MISSING else setting.default)
    if get_origin(setting.value_type) is tuple:
        return _make_field(setting, tuple[str, ...], ())
    return _make_field(setting, str, ABSENT_POSITIONAL)


def _make_field(setting: Setting, value_type: Any, default: Any) -> SchemaField:
    metadata = [tyro.conf.arg(help=setting.help)]
    if setting.option.positional:
        metadata = [tyro.conf.arg(help=setting.help, metavar=setting.flag), tyro.conf.Positional]
    if default is None:
        value_type = value_type | None
    return setting.key, Annotated[value_type, *metadata], default


def _make_schema(schema_fields: Sequence[SchemaField]) -> type:
    """Return a dataclass with `schema_fields` and --config, and a nested dataclass for every section."""
    fields_by_section = defaultdict(list)
    for key, annotation, default in schema_fields:
        section, _, name = key.rpartition(".")
        fields_by_section[section].append((name, annotation, field(default=default)))
    root_fields = fields_by_section.pop("")
    config_option = tyro.conf.arg(help=CONFIG_HELP, metavar="FILE")
    config_type = Annotated[tuple[Path, ...], tyro.conf.UseAppendAction, config_option]
    root_fields.append(("config", config_type, field(default=())))
    for section, section_fields in fields_by_section.items():
        section_type = make_dataclass(section, section_fields, frozen=True, kw_only=True)
        root_fields.append((section, section_type, field(default=section_type())))
    return make_dataclass("Flags", root_fields, frozen=True, kw_only=True)
