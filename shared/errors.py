"""The exception that users see as a message without a traceback, and functions that validate and format values."""

import math
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

MAX_LISTED_NAMES = 3


class UserError(Exception):
    """An error that the user can fix. Its message names the file or parameter, the cause and the fix."""


def validate_finite_fields(settings: Any, prefix: str = "") -> None:
    """Raise `UserError` if a float field is NaN or infinite. Range checks miss NaN, since its comparisons are false.

    Args:
        settings: A dataclass, whose nested dataclasses are validated too.
        prefix: Prefix of the fields' command-line flags, such as "train.".
    """
    for field in fields(settings):
        value = getattr(settings, field.name)
        flag_name = prefix + field.name.replace("_", "-")
        if is_dataclass(value):
            validate_finite_fields(value, f"{flag_name}.")
        elif isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"--{flag_name} must be a finite number, got {value}.")


def format_truncated_list(names: Sequence[str]) -> str:
    """Join the first few `names` and count the rest, as in "a, b, c and 7 more"."""
    listed_names = ", ".join(names[:MAX_LISTED_NAMES])
    omitted_count = len(names) - MAX_LISTED_NAMES
    return f"{listed_names} and {omitted_count} more" if omitted_count > 0 else listed_names
