"""Differentiable rendering (equations 3 to 6 and 8), with the backend for the Gaussians' device."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from gsvln.preprocess.cameras import Cameras
from gsvln.preprocess.gaussians.splats import Splats


@dataclass(frozen=True)
class Rendering:
    """Rendered colour, depth and accumulated opacity, per camera."""

    colours: Float[Tensor, "camera height width channel"]  # over a black background
    depth_m: Float[Tensor, "camera height width"]  # along z, normalized by alpha; undefined where alpha is zero
    alpha: Float[Tensor, "camera height width"]


def render_splats(splats: Splats, cameras: Cameras) -> Rendering:
    """Render the colour channels, expected depth and alpha of `splats` from `cameras`."""
    # Arithmetic on a subset of the channels is faster in a channels-first layout.
    channels = rasterize_splats(splats, cameras).movedim(-1, 0).contiguous()  # (channel, camera, height, width)
    colours, weighted_depth_m, alpha = channels.split([splats.colours.shape[1], 1, 1])
    return Rendering(
        colours=colours.movedim(0, -1),
        depth_m=(weighted_depth_m / alpha.clamp(min=1e-3)).squeeze(0),
        alpha=alpha.squeeze(0),
    )


def rasterize_splats(splats: Splats, cameras: Cameras) -> Float[Tensor, "camera height width channel"]:
    """Rasterize `splats` into `cameras`. The channels are the blended colours, depth and alpha, in that order."""
    # The imports are lazy, so that a GPU does not need Numba and a CPU does not need gsplat.
    if splats.means_m.is_cuda:
        from gsvln.preprocess.gaussians.backends.gpu import rasterize_on_gpu

        return rasterize_on_gpu(splats, cameras)
    from gsvln.preprocess.gaussians.backends.cpu import rasterize_on_cpu

    return rasterize_on_cpu(splats, cameras)
