"""Expansion of `~` and variables in paths, which a shell omits in `--data=~/vln` and in make's quoted variables."""

import os
from pathlib import Path

from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

PATHS = ConstructorRegistry()
"""Makes `tyro.cli(registry=PATHS)` expand every `Path` argument."""


def expand_user_path(text: str) -> Path:
    """Expand `~` and defined environment variables in `text`, unless a file with that literal name exists."""
    return Path(text if Path(text).exists() else os.path.expanduser(os.path.expandvars(text)))  # noqa: PTH111


@PATHS.primitive_rule
def _make_path_spec(type_info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    if type_info.type is not Path:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="PATH",
        instance_from_str=lambda arguments: expand_user_path(arguments[0]),
        is_instance=lambda value: isinstance(value, Path),
        str_from_instance=lambda path: [str(path)],
    )
