"""Validation of the arguments of `Environment` and `Agent`, so that a wrong type raises `UserError`."""

import math
import operator
import os
import reprlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gsvln.navigator.data.annotations import parse_integer
from gsvln.navigator.data.episodes import NO_OBJECT
from gsvln.shared.errors import UserError


def make_argument_error(name: str, expected: str, value: Any) -> UserError:
    """Return the error for the parameter `name`, whose `value` does not fit the description `expected`."""
    return UserError(f"{name} must be {expected}, got {reprlib.repr(value)}.")


def parse_path(name: str, value: Any) -> Path:
    """Return the parameter `name` as an absolute path, which stays valid in a process with another directory."""
    if not isinstance(value, str | os.PathLike):
        raise make_argument_error(name, "a path", value)
    return Path(value).absolute()


def parse_optional_path(name: str, value: Any) -> Path | None:
    """Return the parameter `name` as an absolute path, or None if `value` is None or an empty string."""
    if value is None or (isinstance(value, str) and not value):
        return None
    return parse_path(name, value)


def parse_flag(name: str, value: Any) -> bool:
    """Return the parameter `name` as a bool. A string such as "false" is rejected, since it would count as true."""
    if not isinstance(value, int | np.integer | np.bool_ | None):
        raise make_argument_error(name, "True or False", value)
    return bool(value)


def parse_episode_index(value: Any, episode_count: int) -> int:
    """Return `value`, an integer of Python, NumPy or PyTorch, as an index into a list of `episode_count` episodes."""
    with suppress(TypeError):
        if not isinstance(value, bool) and -episode_count <= operator.index(value) < episode_count:
            return operator.index(value)
    raise make_argument_error("episode", f"an episode id or an integer index from 0 to {episode_count - 1}", value)


def parse_action(value: Any) -> str | list[str] | None:
    """Return the action `value` as a viewpoint id, a route of viewpoint ids, or None for STOP."""
    action = value.tolist() if isinstance(value, np.ndarray) else value
    if action is None or isinstance(action, str):
        return action
    if isinstance(action, Sequence) and action and all(isinstance(viewpoint, str) for viewpoint in action):
        return list(action)
    expected = "a viewpoint id such as obs.candidates[0].viewpoint, a non-empty list of viewpoint ids, or None to stop"
    raise make_argument_error("action", expected, value)


def parse_object_id(value: Any) -> int:
    """Return `value` as one of REVERIE's object ids, or NO_OBJECT for None."""
    if value is None:
        return NO_OBJECT
    with suppress(TypeError, ValueError, OverflowError):
        object_id = parse_integer(value.item() if hasattr(value, "item") and len(value.reshape(-1)) == 1 else value)
        if object_id >= NO_OBJECT:
            return object_id
    raise make_argument_error("object_id", "a non-negative integer such as obs.objects.ids[0], or None", value)


def parse_angle(name: str, value: Any) -> float:
    """Return the parameter `name` as a finite float."""
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(value):
            return float(value)
    raise make_argument_error(name, "a finite number in radians", value)


def parse_import_paths(name: str, value: Any) -> tuple[str, ...]:
    """Return the parameter `name`, one import path or a collection of them, as a tuple."""
    import_paths = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(import_path, str) for import_path in import_paths):
        raise make_argument_error(name, 'a list of import paths, such as ["package.module:Name"]', value)
    return import_paths
