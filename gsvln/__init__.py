"""Semantic 3D Gaussian maps for vision-language navigation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gsvln.shared.errors import UserError

if TYPE_CHECKING:
    from gsvln.jobs.api import Agent, Environment, Maps, Observation, TokenDataset
    from gsvln.navigator.extend import NavigationPolicy

__all__ = ["Agent", "Environment", "Maps", "NavigationPolicy", "Observation", "TokenDataset", "UserError"]


def __getattr__(name: str) -> Any:
    """Import a public class on first use, so that the command line starts without PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module 'gsvln' has no attribute {name!r}")
    module_name = "gsvln.navigator.extend" if name == "NavigationPolicy" else "gsvln.jobs.api"
    return getattr(import_module(module_name), name)
