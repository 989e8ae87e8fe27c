"""Reads `--config` files: TOML whose keys are the names of a command's flags."""

import difflib
import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from gsvln.jobs.cli.settings import Setting, Values, flatten_sections
from gsvln.jobs.paths import expand_user_path
from gsvln.shared.errors import UserError

OPTIONS_KEY = "model.options"  # A file may give its key=value pairs as a table.
TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", str: "a string", Path: "a path"}


def read_config_text(path: Path) -> str:
    """Return the text of the config file at `path`."""
    if not path.exists() or path.is_dir():
        raise UserError(f"--config must name a TOML file, but there is none at {path}.")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{path} is not TOML in UTF-8 ({error}). Save it as UTF-8.") from error


def parse_config_text(text: str, path: Path, settings: Mapping[str, Setting]) -> Values:
    """Return the typed values in `text`, the contents of the config file `path`, for a command with `settings`."""
    try:
        sections = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not TOML ({error}). Correct that line.") from error
    return convert_sections(sections, path, settings)


def convert_sections(sections: Mapping[str, Any], path: Path, settings: Mapping[str, Setting]) -> Values:
    """Convert nested TOML or JSON data to values of the settings' types.

    Args:
        sections: The data. A boolean may be under its negated key, as in `no_match_words = true`.
        path: The data's source, for error messages.
        settings: The command's settings by key.

    Raises:
        UserError: If a key is unknown or repeated, or a value has the wrong type.
    """
    negated = {setting.negated_key: setting for setting in settings.values() if setting.value_type is bool}
    values = {}
    for key, raw_value in flatten_sections(sections, settings):
        setting = settings.get(key) or negated.get(key)
        if setting is None:
            raise UserError(f"{path}: {key} is not a setting of this command. {_suggest_key(key, settings)}")
        if setting.key in values:
            raise UserError(f"{path}: {setting.key} is set twice, in different spellings. Remove one.")
        try:
            value = convert_value(raw_value, setting)
        except (ValueError, OverflowError) as error:
            actual = json.dumps(raw_value, default=str, ensure_ascii=False)
            raise UserError(f"{path}: {key} must be {describe_type(setting.value_type)}, got {actual}.") from error
        values[setting.key] = value if key == setting.key else not value
    return values


def convert_value(value: Any, setting: Setting) -> Any:
    """Return `value` as an instance of the type of `setting`, or raise ValueError."""
    if setting.key == OPTIONS_KEY and isinstance(value, Mapping):
        return tuple(f"{name}={option!r}" for name, option in value.items())
    if setting.option.comma_separated and isinstance(value, list):
        return ",".join(_convert_to_type(item, str) for item in value)
    return _convert_to_type(value, setting.value_type)


def describe_type(value_type: Any) -> str:
    """Describe the values of `value_type` for an error message or the reference."""
    origin = get_origin(value_type)
    arguments = get_args(value_type)
    if origin in (Union, UnionType):
        return describe_type(arguments[0])
    if origin is tuple:
        return f"a list, each item {describe_type(arguments[0])}"
    if origin is Literal:
        return f"one of {', '.join(arguments)}"
    return TYPE_DESCRIPTIONS[value_type]


def _convert_to_type(value: Any, value_type: Any) -> Any:
    origin = get_origin(value_type)
    arguments = get_args(value_type)
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        # TOML has no null, so a file spells it as the flag does.
        return None if value in (None, "None") else _convert_to_type(value, arguments[0])
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert_to_type(item, arguments[0]) for item in items)
    if isinstance(value, list) and len(value) == 1:
        return _convert_to_type(value[0], value_type)
    if origin is Literal and value in arguments:
        return value
    if isinstance(value, bool):
        if value_type is bool:
            return value
    elif value_type in (int, float) and isinstance(value, int | float | str):
        number = value_type(value)
        if value_type is float or not isinstance(value, float) or number == value:
            return number
    elif value_type in (str, Path) and isinstance(value, str | int | Path):
        return expand_user_path(str(value)) if value_type is Path else str(value)
    raise ValueError(f"expected {value_type}, got {value!r}")


def _suggest_key(key: str, settings: Mapping[str, Setting]) -> str:
    """Suggest the setting with the same name in another section, or else the one with the most similar key."""
    name = key.rpartition(".")[2]
    matches = [known_key for known_key in settings if known_key.rpartition(".")[2] == name]
    matches += difflib.get_close_matches(key, settings, n=1)
    return f"Did you mean {matches[0]}?" if matches else "See the command's --help."
