"""Optimizes Gaussians to reproduce a panorama, by differentiable rendering."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gsvln.preprocess.cameras import find_cube_pixels
from gsvln.preprocess.config import FitConfig
from gsvln.preprocess.gaussians.losses import ReconstructionLoss
from gsvln.preprocess.gaussians.render import render_splats
from gsvln.preprocess.gaussians.splats import Splats
from gsvln.preprocess.gaussians.superpixels import find_outline_pixels
from gsvln.preprocess.panorama import CubeFaces

# Offsets of the means are measured in pixels, so that near and far Gaussians move equally fast in the image.
LEARNING_RATES = {"offsets_px": 0.2, "log_scales": 0.1, "rotations": 0.03, "logit_opacities": 0.4, "colours": 0.025}
OUTLINE_OFFSET_SCALE = 0.1  # A Gaussian on an instance's outline moves this much slower, so that it does not cross it.
FINAL_LR_MULTIPLIER = 0.3  # The learning rates decay linearly to this fraction of their initial values.
ADAM_BETAS = (0.5, 0.9)  # The optimization has few steps, so the moment estimates must adapt quickly.


def optimize_gaussians(
    initial_splats: Splats,
    instance_ids: Int[Tensor, " gaussian"],
    faces: CubeFaces,
    labels: Int[Tensor, "6 size size"],
    instance_sigma: Float[Tensor, "instance channel"],
    config: FitConfig,
) -> Splats:
    """Optimize position, scale, rotation, opacity, colour and σ with Adam (equations 13 and 14).

    Args:
        initial_splats: The initial Gaussians, with RGB colours.
        instance_ids: The instance index of every Gaussian.
        faces: The target colour and depth, and their cameras.
        labels: The instance index of every pixel.
        instance_sigma: The target of the semantic attribute σ for every instance.
        config: The number of steps, the face size and the SSIM stride.

    Returns:
        The optimized Gaussians, whose colour channels are RGB followed by σ.
    """
    if not len(initial_splats.means_m):
        return initial_splats
    loss_function = ReconstructionLoss(faces, instance_sigma[labels], config.ssim_stride)
    pixel_size_m = initial_splats.means_m.norm(dim=-1, keepdim=True) / (config.face_size / 2)  # (gaussian, 1)
    is_on_outline = find_outline_pixels(labels).flatten()[find_cube_pixels(initial_splats.means_m, faces.cameras)]
    offset_units_m = pixel_size_m * torch.where(is_on_outline, OUTLINE_OFFSET_SCALE, 1)[:, None]
    parameters = {
        "offsets_px": torch.zeros_like(initial_splats.means_m),
        "log_scales": initial_splats.scales_m.log(),
        "rotations": initial_splats.rotations.clone(),
        "logit_opacities": initial_splats.opacities.logit(),
        "colours": torch.cat([initial_splats.colours, instance_sigma[instance_ids]], -1),
    }

    def build_splats() -> Splats:
        return Splats(
            means_m=initial_splats.means_m + offset_units_m * parameters["offsets_px"],
            opacities=parameters["logit_opacities"].sigmoid(),
            scales_m=parameters["log_scales"].exp(),
            rotations=parameters["rotations"],
            colours=parameters["colours"],
        )

    parameter_groups = [{"params": [parameter.requires_grad_()]} for parameter in parameters.values()]
    optimizer = torch.optim.Adam(parameter_groups, betas=ADAM_BETAS, eps=1e-12, fused=True)
    for lr_multiplier in np.linspace(1, FINAL_LR_MULTIPLIER, config.steps).tolist():
        for name, group in zip(parameters, optimizer.param_groups, strict=True):
            group["lr"] = lr_multiplier * LEARNING_RATES[name]
        optimizer.zero_grad()
        loss_function.compute_loss(render_splats(build_splats(), faces.cameras)).backward()
        optimizer.step()
        parameters["colours"].detach()[:, :3].clamp_(0, 1)
    for parameter in parameters.values():
        parameter.requires_grad_(False)
    return build_splats()
