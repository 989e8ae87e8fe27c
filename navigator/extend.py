"""The stable import path of everything that a custom policy, map level or loss needs."""

from gsvln.navigator.config import ModelConfig
from gsvln.navigator.model.embeddings import POSITION_DIM, GaussianNoise, encode_geometry, encode_positions
from gsvln.navigator.model.history import HISTORY_DIM
from gsvln.navigator.model.inputs import NodeSet, PolicyInput, TokenSet
from gsvln.navigator.model.interface import NavigationPolicy
from gsvln.navigator.model.policy import Policy
from gsvln.navigator.model.state import PolicyOutput
from gsvln.navigator.model.text import TextBatch
from gsvln.navigator.training.losses import LossInput
from gsvln.shared.records.base import stored
from gsvln.shared.records.tokens import InstanceTokens, LevelTokens, SceneTokens, Views2d, ViewTokens
from gsvln.shared.records.weighted import WeightedGaussians

__all__ = [
    "HISTORY_DIM",
    "POSITION_DIM",
    "GaussianNoise",
    "InstanceTokens",
    "LevelTokens",
    "LossInput",
    "ModelConfig",
    "NavigationPolicy",
    "NodeSet",
    "Policy",
    "PolicyInput",
    "PolicyOutput",
    "SceneTokens",
    "TextBatch",
    "TokenSet",
    "ViewTokens",
    "Views2d",
    "WeightedGaussians",
    "encode_geometry",
    "encode_positions",
    "stored",
]
