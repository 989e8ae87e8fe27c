"""A dense reference rasterizer that follows the equations directly, and random scenes to compare backends on."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from gsvln.preprocess.cameras import Cameras
from gsvln.preprocess.gaussians.splats import Splats
from gsvln.shared.geometry import compute_view_rotation


def make_random_scene(seed, gaussian_count=60, channel_count=6, device="cpu"):
    """Return Gaussians and two cameras. Some Gaussians are behind them, cross image borders, or saturate pixels."""
    rng = np.random.default_rng(seed)
    means = rng.normal([0, 1.5, 0], 1.2, (gaussian_count, 3))
    scales = np.exp(rng.uniform(-4, -0.5, (gaussian_count, 3)))
    rotations = rng.normal(size=(gaussian_count, 4))
    opacities = rng.uniform(0, 1.6, gaussian_count).clip(0.002, 1)
    colours = rng.random((gaussian_count, channel_count))
    tensors = [
        torch.tensor(array, dtype=torch.float32, device=device, requires_grad=True)
        for array in (means, scales, rotations, opacities, colours)
    ]
    cameras = Cameras.from_fov(
        compute_view_rotation([0.1, 0.9], [0.0, -0.3]), np.array([0.6, 1.0]), 70, 60, torch.device(device)
    )
    return Splats(*tensors), replace(cameras, position_m=(0.1, -0.2, 0.05))


def compute_gradients(images, splats):
    """Differentiate a fixed random projection of `images` with respect to every field of `splats`."""
    weights = torch.randn(images.shape, generator=torch.Generator().manual_seed(0)).to(images)
    gradients = torch.autograd.grad((images * weights).sum(), list(vars(splats).values()))
    return [gradient.cpu() for gradient in gradients]


def rasterize_reference(splats, cameras):
    """Evaluate every Gaussian of `splats` at every pixel of `cameras` in float64, as colours, depth and alpha."""
    means, scales, rotations, opacities, colours = (tensor.double() for tensor in vars(splats).values())
    real_part, vector_part = F.normalize(rotations).split([1, 3], 1)
    skew = torch.linalg.cross(torch.eye(3).double()[None], vector_part[:, None])
    axes = (torch.eye(3) + 2 * real_part[..., None] * skew + 2 * skew @ skew) * scales[:, None]  # R·S
    size = torch.tensor([cameras.width, cameras.height])
    pixel_centres = torch.cartesian_prod(torch.arange(cameras.height), torch.arange(cameras.width)).flip(1) + 0.5
    images = []
    for extrinsics, focal in zip(cameras.extrinsics.double(), cameras.focal_px.double(), strict=True):
        points = means @ extrinsics[:3, :3].T + extrinsics[:3, 3]
        order = points[:, 2].argsort()
        order = order[points[order, 2] > 0.01]
        z = points[order, 2:]  # (gaussian, 1)
        tangents = points[order, :2] / z

        max_tangents = 1.3 * size / 2 / focal
        clamped_tangents = tangents.clamp(-max_tangents, max_tangents)
        jacobians = torch.cat([torch.eye(2).expand(len(z), 2, 2), -clamped_tangents[..., None]], 2)
        jacobians = jacobians * (focal / z)[..., None]  # (gaussian, 2, 3)
        projected_axes = jacobians @ extrinsics[:3, :3] @ axes[order]
        covariances = projected_axes @ projected_axes.mT + 0.3 * torch.eye(2)

        offsets = pixel_centres[:, None] - (focal * tangents + size / 2)  # (pixel, gaussian, 2)
        squared_distances = torch.einsum("pgi,gij,pgj->pg", offsets, covariances.inverse(), offsets)
        alpha = (opacities[order] * (-squared_distances / 2).exp()).clamp(max=0.999)
        alpha = alpha * (alpha >= 1 / 255)
        transmittance_after = (1 - alpha).cumprod(1)
        weights = alpha * transmittance_after / (1 - alpha) * (transmittance_after > 1e-4)
        images.append(weights @ torch.cat([colours[order], z, torch.ones_like(z)], 1))
    return torch.stack(images).unflatten(1, (cameras.height, cameras.width))


def assert_relative_error(actual, expected, tolerance):
    """Compare by the norm of the whole tensor, since a pixel at the 1/255 alpha threshold may round either way."""
    assert (actual - expected).norm() <= tolerance * expected.norm()


def assert_gradients_close(actual_gradients, expected_gradients, tolerance):
    """Compare two results of `compute_gradients`, field by field."""
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert_relative_error(actual, expected, tolerance)
