"""3D Gaussians as tensors for rendering and optimization."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from gsvln.shared.records import Gaussians


@dataclass(frozen=True)
class Splats:
    """3D Gaussians on a PyTorch device. The `Gaussians` record is their stored NumPy counterpart."""

    means_m: Float[Tensor, "gaussian 3"]
    scales_m: Float[Tensor, "gaussian 3"]
    rotations: Float[Tensor, "gaussian 4"]  # wxyz quaternions, not necessarily normalized
    opacities: Float[Tensor, " gaussian"]
    colours: Float[Tensor, "gaussian channel"]  # RGB, followed by any other attributes to render

    @staticmethod
    def from_record(gaussians: Gaussians, device: torch.device) -> "Splats":
        """Convert the record `gaussians` to tensors on `device`."""
        arrays = [gaussians.means_m, gaussians.scales_m, gaussians.rotations, gaussians.opacities, gaussians.colours]
        return Splats(*(torch.as_tensor(array, device=device) for array in arrays))

    def to_record(self, instance_ids: Int[Tensor, " gaussian"]) -> Gaussians:
        """Return a record of these Gaussians and their `instance_ids`, quantized as a shard stores it."""
        rotations = F.normalize(self.rotations)
        tensors = [self.means_m, self.scales_m, rotations, self.opacities, self.colours[:, :3], instance_ids]
        return Gaussians(*(tensor.numpy(force=True) for tensor in tensors)).round_to_storage()
