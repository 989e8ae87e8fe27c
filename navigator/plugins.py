"""Imports a user's policy, map level or loss by its import path, `package.module:Name`, and hashes its source."""

import ast
import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gsvln.navigator.config import NavigatorConfig, is_import_path
from gsvln.shared.errors import UserError
from gsvln.shared.files import compute_fingerprint

# Base classes from these packages are not the user's code, so upgrading them does not change a source hash.
LIBRARY_PACKAGES = sys.stdlib_module_names | {"gsvln", "torch", "transformers"}
RECORD_ATTRIBUTES = ("reads", "extra_records")  # in which a level and a policy list their record types


def list_import_paths(config: NavigatorConfig) -> list[str]:
    """List the import paths of the policy, the levels and the losses in `config`, without importing them."""
    policies = [config.model.policy] if config.model.policy else []
    levels = filter(is_import_path, config.model.levels)
    return list(dict.fromkeys([*policies, *levels, *config.train.losses]))


def import_plugin(import_path: str) -> Any:
    """Import the class or function at `import_path`, from the installed packages or the working directory.

    Raises:
        UserError: If `import_path` is malformed, its module fails to import, or it names no class or function.
    """
    module_name, _, attribute_name = import_path.partition(":")
    identifiers = [*module_name.split("."), *attribute_name.split(".")]
    if not all(identifier.isidentifier() for identifier in identifiers) or module_name == "__main__":
        raise UserError(f"{import_path} is not an import path. Expected package.module:Name, as in my_lab.model:Duet.")
    # `python -m gsvln` searches the working directory, and the `gsvln` script does not. Ray passes it to its workers.
    working_directory = str(Path.cwd())
    if working_directory not in sys.path:
        sys.path.append(working_directory)
    with _report_errors(import_path, "importing"):
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise  # The module exists, and one of its dependencies is missing.
            raise UserError(
                f"cannot import {import_path}: there is no module {error.name}. Install its package, add its parent "
                "directory to PYTHONPATH, or run the command in that directory."
            ) from error
    try:
        plugin = functools.reduce(getattr, attribute_name.split("."), module)
    except AttributeError as error:
        raise UserError(
            f"cannot import {import_path}: {module!r} does not define {attribute_name}. Check the name."
        ) from error
    if not (inspect.isclass(plugin) or inspect.isfunction(plugin)):
        raise UserError(f"{import_path} must be a class or a function, got an instance of {type(plugin).__name__}.")
    return plugin


def validate_signature(description: str, function: Callable[..., Any], parameter_names: Sequence[str]) -> None:
    """Raise `UserError` unless `function` accepts one positional argument for each of `parameter_names`.

    Args:
        description: The plugin, such as "the level my_lab.model:Near".
        function: Its function or unbound method.
        parameter_names: The parameters of the interface.
    """
    expected = f"{function.__name__}({', '.join(parameter_names)})"
    if function.__name__ == "_forward_unimplemented":  # nn.Module's placeholder
        raise UserError(f"{description} must define forward({', '.join(parameter_names)}).")
    signature = inspect.signature(function)
    try:
        signature.bind(*parameter_names)
    except TypeError as error:
        actual = f"{function.__name__}({', '.join(signature.parameters)})"
        raise UserError(f"{description} must define {expected}, got {actual}.") from error


def construct_plugin(import_path: str, module_class: Any, *arguments: Any) -> Any:
    """Return `module_class(*arguments)`, the `nn.Module` at `import_path`, after checking that it can be trained."""
    from torch.nn.parameter import is_lazy  # The command line imports this module before it needs PyTorch.

    with _report_errors(import_path, "constructing"):
        module = module_class(*arguments)
        lazy_names = [name for name, parameter in module.named_parameters() if is_lazy(parameter)]
    if lazy_names:
        raise UserError(f"{import_path} has the lazy parameter {lazy_names[0]}. Give its layer an explicit input size.")
    return module


@contextmanager
def _report_errors(import_path: str, activity: str) -> Iterator[None]:
    """Convert an exception raised while importing or constructing the plugin at `import_path` to a `UserError`.

    Args:
        import_path: The plugin.
        activity: What the block does with it, such as "importing".
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        user_frames = [
            f" at {frame.f_code.co_filename}:{line_number}"
            for frame, line_number in traceback.walk_tb(error.__traceback__)
            if _is_user_module(frame.f_globals.get("__name__", ""))
        ]
        location = user_frames[-1] if user_frames else ""
        raise UserError(f"{activity} {import_path} raised {type(error).__name__}{location}: {error}") from error


def hash_plugin_source(import_path: str) -> str:
    """Import the plugin at `import_path`, and return its `hash_source`."""
    return hash_source(import_plugin(import_path))


def hash_source(plugin: Any) -> str:
    """Hash the user's modules that define the class or function `plugin`, its base classes and its record types.

    The hash ignores comments, docstrings, formatting, file locations and the Python version.
    """
    definitions = [plugin, inspect.unwrap(plugin)]
    for attribute_name in RECORD_ATTRIBUTES:
        record_types = getattr(plugin, attribute_name, ())
        if isinstance(record_types, (tuple, list)):
            definitions += filter(inspect.isclass, record_types)
    module_names = {base.__module__ for item in definitions for base in getattr(item, "__mro__", [item])}
    return compute_fingerprint(sorted(map(_hash_module, filter(_is_user_module, module_names))))


def _is_user_module(module_name: str) -> bool:
    return module_name.partition(".")[0] not in LIBRARY_PACKAGES


def _hash_module(module_name: str) -> str:
    try:
        source = inspect.getsource(sys.modules[module_name])
    except (KeyError, OSError, TypeError) as error:
        raise UserError(f"the module {module_name} has no source to hash. Define the plugin in a .py file.") from error
    return compute_fingerprint(_serialize_syntax(ast.parse(source)))


def _serialize_syntax(node: Any) -> Any:
    """Convert a syntax tree to JSON. Unlike `ast.dump`, omit the empty fields that new Python versions add."""
    if isinstance(node, list):
        return [_serialize_syntax(child) for child in node if not _is_docstring(child)]
    if isinstance(node, ast.Constant) or not isinstance(node, ast.AST):
        return ascii(node.value if isinstance(node, ast.Constant) else node)
    children = {name: _serialize_syntax(child) for name, child in ast.iter_fields(node) if child}
    return [type(node).__name__, {name: child for name, child in children.items() if child}]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
