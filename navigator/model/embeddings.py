"""Input embeddings and encodings of features, geometry and relative positions."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from gsvln.navigator.config import ModelConfig

POSITION_DIM = 12


class GaussianNoise(nn.Module):
    """Additive input noise in training mode. Without it, the policy overfits to the training viewpoints."""

    def __init__(self, std: float) -> None:
        super().__init__()
        self.std = std

    def forward(self, values: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
        """Return `values` in float32, with noise of standard deviation `std` in training mode."""
        if not (self.training and self.std):
            return values.float()
        return torch.randn(values.shape, device=values.device).mul_(self.std).add_(values)


def feature_embedding(config: ModelConfig) -> nn.Module:
    """Build a noisy linear embedding of PCA-reduced features, from `config.components` to `config.width`."""
    return nn.Sequential(GaussianNoise(config.feature_noise), nn.Linear(config.components, config.width))


def build_geometry_embedding(input_dim: int, config: ModelConfig) -> nn.Module:
    """Build a noisy linear embedding of encoded geometry, from `input_dim` to `config.width`."""
    return nn.Sequential(GaussianNoise(config.geometry_noise), nn.Linear(input_dim, config.width))


def encode_geometry(geometry: Float[Tensor, "*batch column"]) -> Float[Tensor, "*batch 2*column"]:
    """Compress the lengths and fractions in `geometry` to about unit scale, and append a mask of missing values."""
    geometry = geometry.float()
    return torch.cat([_compute_symlog(2 * geometry.nan_to_num()), geometry.isnan()], -1)


def encode_positions(
    offsets_m: Float[Tensor, "*batch 3"], orientation: Float[Tensor, "*#batch 2"]
) -> Float[Tensor, "*batch 12"]:
    """Encode positions in the agent's egocentric frame.

    Args:
        offsets_m: Offsets from the agent, in world axes.
        orientation: The agent's heading, and its mirror sign: −1 under horizontal flip, otherwise 1.

    Returns:
        Sines and cosines of the first three harmonics of the relative heading, then six compressed coordinates.
    """
    x, y, z = offsets_m.float().movedim(-1, 0).contiguous()
    ground_distance = torch.hypot(x, y)
    relative_heading = (torch.atan2(x, y) - orientation[..., 0]) * orientation[..., 1]
    harmonics = torch.stack([relative_heading, 2 * relative_heading, 3 * relative_heading])
    bearing = torch.cat([harmonics.sin(), harmonics.cos()]) * (ground_distance > 0)  # [6 *batch]
    coordinates = [
        bearing[0] * ground_distance / 3,  # lateral offset
        bearing[3] * ground_distance / 3,  # forward offset
        ground_distance / 3,
        2 * z,
        3 * torch.atan2(z, ground_distance),  # elevation
        2 * z.abs(),
    ]
    return torch.cat([bearing, _compute_symlog(torch.stack(coordinates))]).movedim(0, -1)


def _compute_symlog(values: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
    """Return sign(x) · log(1 + |x|)."""
    return values.abs().log1p().copysign(values)
