"""An embedding of the 3D instances around each local action: near its endpoint, along its path, and on either side."""

from torch import nn

from gsvln.navigator.config import ModelConfig
from gsvln.navigator.model.embeddings import GaussianNoise
from gsvln.navigator.model.layers import Packed
from gsvln.navigator.model.observation import Observation
from gsvln.navigator.model.zones import INSTANCE_ZONE_COUNT, InstanceZones
from gsvln.shared.records import tokens

CATEGORY_COUNT = 24  # learned without labels
NOISE_MULTIPLIER = 0.4  # Applies to `feature_noise`. Pooling into counts already regularizes the features.


class SurroundingsEmbedding(nn.Module):
    """A soft histogram of learned instance categories in each zone of each local action."""

    reads = (tokens.InstanceTokens,)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        noise = GaussianNoise(NOISE_MULTIPLIER * config.feature_noise)
        self.kinds = nn.Sequential(noise, nn.Linear(config.components, CATEGORY_COUNT))  # the category classifier
        histogram_dim = INSTANCE_ZONE_COUNT * CATEGORY_COUNT
        self.out = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(histogram_dim, config.width))

    def forward(self, obs: Observation, zones: InstanceZones) -> Packed:
        """Embed the category counts of the instances of `obs`, weighted by their membership in `zones`."""
        features = obs.features[tokens.InstanceTokens].instance_features
        categories = self.kinds(features).relu().square()  # [row instance category]
        counts = (zones @ obs.options.each(categories)).flatten(1)  # [token zone*category]
        return self.out(counts.log1p()) * obs.options.each(obs.feature_mask)
