"""The base class of the subcommands, and the settings that several of them share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from gsvln.jobs.cli.settings import Option, Values, flatten_sections, get_settings
from gsvln.navigator.config import is_import_path
from gsvln.navigator.environment.tasks import TASKS
from gsvln.shared.errors import UserError

PositionalMaps = Annotated[Path, Option(positional=True, help="Directory of shards.")]
Scans = Annotated[
    str, Option(comma_separated=True, help="all, comma-separated scan ids, or the name of a split such as val_unseen.")
]
TaskName = Annotated[str, Option(choices=tuple(TASKS), help="Dataset and task.")]
Checkpoint = Annotated[
    Literal["best", "last"],
    Option(help="best is selected on val_unseen, so its metrics there are optimistic. last is not selected."),
]
RayAddress = Annotated[
    str | None, Option(help="Join a running Ray cluster from one of its nodes: auto, or the head's host:port.")
]
ClipOverride = Annotated[
    str | None, Option(help="Name or directory of the maps' CLIP model, if it is not where the shards say.")
]
LabelFile = Annotated[Path | None, Option(key="names", help="Text file of candidate object labels, one per line.")]
JsonOutput = Annotated[bool, Option(help="Print the result as JSON.")]
TrustedPlugins = Annotated[
    tuple[str, ...],
    Option(help="Import paths (package.module:Name) of the plugins that someone else's run is allowed to import."),
]


@dataclass(frozen=True, kw_only=True)
class Command(ABC):
    """A subcommand. Its fields are its settings, and its docstring is its help text."""

    PRESETS: ClassVar[Mapping[str, Any]] = {}
    """The configs that --preset selects."""

    explicit_keys: Annotated[frozenset[str], Option(hidden=True)] = field(default=frozenset(), compare=False)
    """Keys of the settings that a flag or a config file gave."""

    @abstractmethod
    def run(self) -> int | None:
        """Execute the command, and return its exit status, or None for success."""

    @classmethod
    def get_preset_values(cls, preset: str | None) -> Values:
        """Return the values of the named preset, or nothing if `preset` is None."""
        return dict(flatten_sections(asdict(cls.PRESETS[preset]))) if preset else {}

    @classmethod
    def read_stored_values(cls, explicit_values: Values) -> Values:
        """Read the settings that the shards or the run named in `explicit_values` recorded."""
        return {}

    def reject_settings(self, *keys: str, reason: str) -> None:
        """Raise UserError if any of `keys` was given explicitly, since the command would ignore it.

        Args:
            *keys: Keys of the settings that have no effect.
            reason: Completes the sentence "--flag has no effect ...".
        """
        for key in keys:
            if key in self.explicit_keys:
                raise UserError(f"{get_settings(type(self))[key].flag} has no effect {reason}. Remove it.")


def validate_count(flag: str, count: int | None) -> None:
    """Raise UserError unless the value `count` of `flag` is None or at least 1."""
    if count is not None and count < 1:
        raise UserError(f"{flag} must be at least 1, got {count}.")


def validate_trusted_plugins(import_paths: tuple[str, ...]) -> None:
    """Raise UserError unless every value of --trust is an import path."""
    for import_path in import_paths:
        if not is_import_path(import_path):
            raise UserError(
                f"--trust takes import paths such as package.module:Name, got {import_path!r}. Give positional "
                "arguments before --trust."
            )


def split_items(text: str | None) -> list[str]:
    """Return the distinct items of the comma-separated setting `text`, in order."""
    return list(dict.fromkeys(re.findall(r"[^,\s]+", text or "")))
