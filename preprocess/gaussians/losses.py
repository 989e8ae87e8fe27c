"""The reconstruction loss (equations 13 and 14) and quality metrics, both over the pixels with valid depth."""

import torch
from jaxtyping import Float
from torch import Tensor

from gsvln.preprocess.gaussians.render import Rendering
from gsvln.preprocess.panorama import CubeFaces

SSIM_WEIGHT = 0.2
DEPTH_WEIGHT = 0.8  # of the relative depth error, so that distant walls do not dominate the loss
SIGMA_WEIGHT = 0.1
SSIM_WINDOW_PX = 11
SSIM_WINDOW_STD_PX = 1.5
SSIM_C1 = 0.01**2
SSIM_C2 = 0.03**2

QualityMetrics = dict[str, float | None]


class ReconstructionLoss:
    """L1 and SSIM of colour, L1 of depth and L1 of σ. Terms that depend only on the targets are precomputed.

    Args:
        faces: The target colour and depth.
        sigma: The target of the semantic attribute σ at every pixel.
        ssim_stride: Pixels between SSIM windows.
    """

    def __init__(self, faces: CubeFaces, sigma: Float[Tensor, "6 size size channel"], ssim_stride: int) -> None:
        is_valid = faces.depth_m.isfinite()
        pixel_weights = is_valid / is_valid.sum().clamp(min=1)  # (6, size, size)
        sigma_dim = sigma.shape[-1]
        channel_weights = [(1 - SSIM_WEIGHT) / 3] * 3 + [SIGMA_WEIGHT / sigma_dim] * sigma_dim
        self.target = torch.cat([faces.colour, sigma], -1).movedim(-1, 0).contiguous()  # (channel, 6, size, size)
        self.weights = pixel_weights * pixel_weights.new_tensor(channel_weights)[:, None, None, None]
        self.target_depth_m = faces.depth_m.nan_to_num(1.0)
        self.depth_weights = DEPTH_WEIGHT * pixel_weights / self.target_depth_m
        self.valid_mask = is_valid.float()
        self.ssim = Ssim(self.target[:3] * self.valid_mask, ssim_stride)

    def compute_loss(self, rendering: Rendering) -> Float[Tensor, ""]:
        """Return the loss of `rendering`, whose colour channels are RGB followed by σ."""
        channels = rendering.colours.movedim(-1, 0)  # (channel, 6, size, size)
        l1_loss = (channels - self.target).abs().flatten() @ self.weights.flatten()
        depth_loss = (rendering.depth_m - self.target_depth_m).abs().flatten() @ self.depth_weights.flatten()
        ssim_loss = 1 - self.ssim.compute_similarity(channels[:3] * self.valid_mask)
        return l1_loss + depth_loss + SSIM_WEIGHT * ssim_loss


class Ssim:
    """Mean structural similarity to fixed images. The Gaussian blur is two matrix products, fast on any device.

    Args:
        target: Square images with values in [0, 1].
        stride: Pixels between windows.
    """

    def __init__(self, target: Float[Tensor, "*batch size size"], stride: int) -> None:
        size = target.shape[-1]
        radius = SSIM_WINDOW_PX // 2
        window_centres = torch.arange(radius, size - radius, stride)
        offsets = (torch.arange(size) - window_centres[:, None]).to(target)  # (window, size)
        log_weights = -(offsets**2) / (2 * SSIM_WINDOW_STD_PX**2)
        self.windows = log_weights.where(offsets.abs() <= radius, -torch.inf).softmax(1)
        self.target = target.contiguous()
        self.target_mean = self._blur_images(self.target)
        self.target_variance = self._blur_images(self.target.square()) - self.target_mean.square()

    def compute_similarity(self, images: Float[Tensor, "*batch size size"]) -> Float[Tensor, ""]:
        """Return the SSIM between `images` and the target, averaged over all windows."""
        mean = self._blur_images(images)  # (*batch, window, window)
        variance = self._blur_images(images * images) - mean * mean
        covariance = self._blur_images(images * self.target) - mean * self.target_mean
        luminance = (2 * mean * self.target_mean + SSIM_C1) / (mean * mean + self.target_mean.square() + SSIM_C1)
        return (luminance * (2 * covariance + SSIM_C2) / (variance + self.target_variance + SSIM_C2)).mean()

    def _blur_images(self, images: Float[Tensor, "*batch size size"]) -> Float[Tensor, "*batch window window"]:
        return (images @ self.windows.T).mT.contiguous() @ self.windows.T


def compute_quality_metrics(rendering: Rendering, faces: CubeFaces) -> QualityMetrics:
    """Compare `rendering` with the ground truth `faces`.

    Returns:
        `coverage`, the fraction of the faces' solid angle that has valid depth. Over those pixels, `psnr` in decibels
        and the median `depth_error_m`, which are None if there are none.
    """
    is_valid = faces.depth_m.isfinite()
    solid_angles = faces.cameras.compute_rays().norm(dim=-1) ** -3  # up to a constant
    coverage = float((solid_angles * is_valid).sum() / solid_angles.sum())
    if not coverage:
        return {"coverage": 0.0, "psnr": None, "depth_error_m": None}
    mean_squared_error = (rendering.colours[..., :3] - faces.colour)[is_valid].square().mean()
    return {
        "coverage": coverage,
        "psnr": float(-10 * mean_squared_error.clamp(min=1e-10).log10()),
        "depth_error_m": float((rendering.depth_m - faces.depth_m)[is_valid].abs().median()),
    }
