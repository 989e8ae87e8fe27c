"""The GPU backend, which rasterizes with gsplat."""

import torch
from jaxtyping import Float
from torch import Tensor

from gsvln.preprocess.cameras import Cameras
from gsvln.preprocess.gaussians.backends import gsplat_build
from gsvln.preprocess.gaussians.splats import Splats


def rasterize_on_gpu(splats: Splats, cameras: Cameras) -> Float[Tensor, "camera height width channel"]:
    """Rasterize `splats` into `cameras`. The channels are the blended colours, depth and alpha, in that order."""
    if not len(splats.means_m):  # gsplat divides by the number of Gaussians, which would end the process with SIGFPE.
        return splats.colours.new_zeros(len(cameras), cameras.height, cameras.width, splats.colours.shape[1] + 2)
    gsplat_build.load_kernels()
    from gsplat import rasterization

    images, alphas, _ = rasterization(
        splats.means_m,
        splats.rotations,
        splats.scales_m,
        splats.opacities,
        splats.colours,
        cameras.extrinsics,
        cameras.intrinsics,
        cameras.width,
        cameras.height,
        render_mode="RGB+D",
        packed=False,  # Packing synchronizes with the device, to save memory that six small faces do not need.
    )
    return torch.cat([images, alphas], -1)
