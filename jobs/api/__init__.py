"""The Python API, which the `gsvln` package exports and docs/python-api.md describes."""

from gsvln.jobs.api.agent import Agent
from gsvln.jobs.api.dataset import TokenDataset
from gsvln.jobs.api.environment import Environment
from gsvln.jobs.api.maps import Maps
from gsvln.jobs.api.observation import Observation

__all__ = ["Agent", "Environment", "Maps", "Observation", "TokenDataset"]
