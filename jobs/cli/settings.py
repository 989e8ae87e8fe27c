"""The settings of a command as a flat table with dotted keys, derived from its dataclass.

A key such as `train.weight_decay` names the flag `--train.weight-decay`, the entry of a config file, and the entry
of the dicts that are merged into the final values. A command's dataclass fields (its paths and its config) add no
prefix to the keys; the sections inside them do.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Collection, Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

type Values = dict[str, Any]
"""Values of settings by dotted key."""


@dataclass(frozen=True)
class Option:
    """`Annotated` metadata that says how a dataclass field appears on the command line."""

    key: str | None = None
    """By default the field's name."""
    help: str | None = None
    """By default the field's docstring."""
    choices: tuple[str, ...] = ()
    positional: bool = False
    comma_separated: bool = False
    """The string holds comma-separated items, so a config file may give it as an array."""
    hidden: bool = False
    """The field is not a setting."""


@dataclass(frozen=True)
class Setting:
    """One flag or positional argument of a command."""

    key: str
    value_type: Any
    default: Any
    """`dataclasses.MISSING` if the setting is required."""
    help: str
    option: Option

    @property
    def flag(self) -> str:
        """Return the flag or, for a positional argument, its name in usage messages."""
        return self.key.upper() if self.option.positional else "--" + self.key.replace("_", "-")

    @property
    def negated_key(self) -> str:
        """Return the key of the flag that turns a boolean setting off, such as `model.no_match_words`."""
        section, dot, name = self.key.rpartition(".")
        return f"{section}{dot}no_{name}"

    @property
    def documented_flag(self) -> str:
        """Return the form of the flag that --help lists: the negated one for a boolean that defaults to true."""
        return "--" + self.negated_key.replace("_", "-") if self.default is True else self.flag


@functools.cache
def get_settings(command_type: type) -> dict[str, Setting]:
    """Return the settings of a command's dataclass by key, in the order of its fields."""
    return {setting.key: setting for setting in _iterate_settings(command_type, None)}


def build_dataclass[T](dataclass_type: type[T], values: Values, prefix: str | None = None, **extra_fields: Any) -> T:
    """Construct a command and its nested dataclasses, which validate themselves.

    Args:
        dataclass_type: The class to construct.
        values: A value for every setting.
        prefix: The prefix of the keys of this class's fields, or None for the command itself.
        **extra_fields: Values of hidden fields.
    """
    arguments = extra_fields
    for field, field_type, option in _iterate_fields(dataclass_type):
        if isinstance(field_type, type) and is_dataclass(field_type):
            arguments[field.name] = build_dataclass(field_type, values, _extend_prefix(prefix, field))
        else:
            arguments[field.name] = values[_make_key(prefix, field, option)]
    return dataclass_type(**arguments)


def flatten_sections(
    sections: Mapping[str, Any], leaf_keys: Collection[str] = (), prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of every entry of nested mappings.

    Args:
        sections: The nested mappings. Hyphens in their keys become underscores.
        leaf_keys: Dotted keys whose values are yielded whole, even if they are mappings.
        prefix: Prepended to every key.
    """
    for name, value in sections.items():
        key = prefix + name.replace("-", "_")
        if isinstance(value, Mapping) and key not in leaf_keys:
            yield from flatten_sections(value, leaf_keys, f"{key}.")
        else:
            yield key, value


def _iterate_settings(dataclass_type: type, prefix: str | None) -> Iterator[Setting]:
    docstrings = _read_field_docstrings(dataclass_type)
    for field, field_type, option in _iterate_fields(dataclass_type):
        if isinstance(field_type, type) and is_dataclass(field_type):
            yield from _iterate_settings(field_type, _extend_prefix(prefix, field))
            continue
        value_type = Literal[option.choices] if option.choices else field_type
        help_text = option.help or docstrings.get(field.name, "")
        yield Setting(_make_key(prefix, field, option), value_type, field.default, help_text, option)


def _iterate_fields(dataclass_type: Any) -> Iterator[tuple[Field[Any], Any, Option]]:
    """Yield every field that is not hidden, with its type and its `Option`."""
    annotations = get_type_hints(dataclass_type, include_extras=True)
    for field in fields(dataclass_type):
        field_type = annotations[field.name]
        option = Option()
        if get_origin(field_type) is Annotated:
            field_type, option = get_args(field_type)
        if not option.hidden:
            yield field, field_type, option


def _make_key(prefix: str | None, field: Field[Any], option: Option) -> str:
    return (prefix or "") + (option.key or field.name)


def _extend_prefix(prefix: str | None, field: Field[Any]) -> str:
    return "" if prefix is None else f"{prefix}{field.name}."


def _read_field_docstrings(dataclass_type: type) -> dict[str, str]:
    """Return the string literal that follows each field in the class's source, on one line."""
    class_node = ast.parse(textwrap.dedent(inspect.getsource(dataclass_type))).body[0]
    docstrings = {}
    for statement, successor in pairwise(ast.iter_child_nodes(class_node)):
        match statement, successor:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings


def get_default_values(command_type: type) -> Values:
    """Return the dataclass default of every setting of `command_type` that has one."""
    settings = get_settings(command_type).values()
    return {setting.key: setting.default for setting in settings if setting.default is not MISSING}
