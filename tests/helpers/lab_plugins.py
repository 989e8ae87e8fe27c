"""A researcher's map levels and losses. Tests copy this module into a package outside the checkout."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from gsvln.navigator.extend import POSITION_DIM, LevelTokens, ViewTokens, encode_positions, stored


@dataclass(frozen=True)
class LowTokens(LevelTokens):
    """The instances that have Gaussians below the camera."""

    low_features: np.ndarray = stored("f2", offsets="offsets", embedding=True)
    low_directions: np.ndarray = stored("f2", offsets="offsets")

    @staticmethod
    def pool(scene):
        instance_ids = np.unique(scene.gaussians.instance_ids[scene.gaussians.means_m[:, 2] < 0])
        return LowTokens(scene.semantics.features[instance_ids], scene.semantics.directions[instance_ids])


class LowLevel(nn.Module):
    """Sums the embeddings of the low instances, weighted by their alignment with every local action."""

    reads = (LowTokens,)

    def __init__(self, config):
        super().__init__()
        self.embedding = nn.Linear(config.components + POSITION_DIM, config.width)

    def forward(self, intent, obs):
        tokens = obs.features[LowTokens]
        positions = encode_positions(tokens.low_directions, obs.orientation[:, None])
        embeds = self.embedding(torch.cat([tokens.low_features.float(), positions], -1))  # [row instance width]
        cosines = obs.action_directions @ tokens.low_directions.float().mT  # [row action instance]
        return (cosines * obs.features.valid[LowTokens][:, None]) @ embeds


class MeanViewLevel(nn.Module):
    """Gives every local action the mean of a stored record's features."""

    reads = (ViewTokens,)

    def __init__(self, config):
        super().__init__()
        self.embedding = nn.Linear(config.components, config.width)

    def forward(self, intent, obs):
        return self.embedding(obs.features[ViewTokens].view_features.float().mean(1, keepdim=True))


class DistanceLoss(nn.Module):
    """Regresses the distance to the goal from the probability of STOP."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(1))

    def forward(self, inputs):
        predictions = self.scale * (1 - inputs.output.logits.softmax(1)[:, 0])
        return (predictions - inputs.goal_distances_m.log1p()).square()


def compute_entropy_loss(inputs):
    """Return the negative entropy, as a mean over the episodes."""
    log_probabilities = inputs.output.logits.log_softmax(1).where(inputs.action_mask, 0)
    return 0.01 * (log_probabilities.exp() * log_probabilities).sum() / len(inputs.episodes)
