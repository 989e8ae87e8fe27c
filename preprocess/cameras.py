"""Pinhole cameras, and the six-camera cube map on which a panorama is stored."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from gsvln.shared.geometry import CAMERA_FROM_FACE


@dataclass(frozen=True)
class Cameras:
    """Pinhole cameras with a common position and image size, square pixels, and axes x right, y down, z forward."""

    world_from_camera: Float[Tensor, "camera 3 3"]
    focal_px: Float[Tensor, " camera"]
    width: int
    height: int
    position_m: tuple[float, float, float] = (0.0, 0.0, 0.0)

    @staticmethod
    def from_fov(
        world_from_camera: Float[np.ndarray, "camera 3 3"],
        tan_half_height: Float[np.ndarray, " camera"] | float,
        width: int,
        height: int,
        device: torch.device,
    ) -> "Cameras":
        """Create cameras at the origin from their rotations and vertical field of view.

        Args:
            world_from_camera: The rotation of every camera.
            tan_half_height: Tangent of half the vertical field of view, per camera or for all.
            width: Image width in pixels.
            height: Image height in pixels.
            device: The device of the cameras' tensors.
        """
        focal_px = np.full(len(world_from_camera), height / 2) / tan_half_height
        return Cameras(
            torch.tensor(world_from_camera, dtype=torch.float32, device=device),
            torch.tensor(focal_px, dtype=torch.float32, device=device),
            width,
            height,
        )

    def __len__(self) -> int:
        return len(self.focal_px)

    def __getitem__(self, indices: Int[Tensor, " index"]) -> "Cameras":
        return replace(self, world_from_camera=self.world_from_camera[indices], focal_px=self.focal_px[indices])

    def compute_rays(self) -> Float[Tensor, "camera height width 3"]:
        """Return the ray through every pixel centre in world axes, scaled to unit depth."""
        device = self.focal_px.device
        x = torch.arange(self.width, device=device) + (1 - self.width) / 2  # pixels from the principal point
        y = torch.arange(self.height, device=device) + (1 - self.height) / 2
        right, down, forward = self.world_from_camera[:, None, None].unbind(-1)  # (camera, 1, 1, 3)
        focal_px = self.focal_px[:, None, None, None]
        return x[:, None] * (right / focal_px) + (y[:, None, None] * (down / focal_px) + forward)

    @cached_property
    def extrinsics(self) -> Float[Tensor, "camera 4 4"]:
        """The extrinsic matrices, which gsplat calls `viewmats`."""
        matrices = torch.eye(4).to(self.focal_px).repeat(len(self), 1, 1)
        matrices[:, :3, :3] = self.world_from_camera.mT
        matrices[:, :3, 3] = -self.world_from_camera.mT @ matrices.new_tensor(self.position_m)
        return matrices

    @cached_property
    def intrinsics(self) -> Float[Tensor, "camera 3 3"]:
        """The intrinsic matrices, with the principal point at the image centre."""
        matrices = torch.eye(3).to(self.focal_px).repeat(len(self), 1, 1)
        matrices[:, 0, 0] = self.focal_px
        matrices[:, 1, 1] = self.focal_px
        matrices[:, 0, 2] = self.width / 2
        matrices[:, 1, 2] = self.height / 2
        return matrices


def make_cube_cameras(world_from_camera: Float[np.ndarray, "3 3"], size: int, device: torch.device) -> Cameras:
    """Create the six 90° cameras of a cube map with orientation `world_from_camera` and faces of `size` pixels."""
    return Cameras.from_fov(world_from_camera @ CAMERA_FROM_FACE, 1.0, size, size, device)


def project_to_cube(
    rays: Float[Tensor, "*batch 3"], cube: Cameras
) -> tuple[Int[Tensor, "*batch"], Float[Tensor, "*batch 2"]]:
    """Intersect `rays`, in world axes, with the faces of `cube`.

    Returns:
        The face index of every ray, and its coordinates on that face: right and down, in [−1, 1].
    """
    forward_axes = cube.world_from_camera[:, :, 2].T  # (3, face)
    image_axes = cube.world_from_camera[:, :, :2].permute(1, 0, 2).reshape(3, 12)  # (3, face × 2)
    depth, face = (rays @ forward_axes).max(-1)
    offsets = (rays @ image_axes).gather(-1, torch.stack([2 * face, 2 * face + 1], -1))  # (*batch, 2)
    return face, offsets / depth[..., None]


def find_cube_pixels(rays: Float[Tensor, "*batch 3"], cube: Cameras) -> Int[Tensor, "*batch"]:
    """Return the pixel of `cube` that every ray in `rays` intersects, as an index into the six flattened faces."""
    face, coordinates = project_to_cube(rays, cube)
    x, y = ((coordinates + 1) * (cube.width / 2)).long().clamp(0, cube.width - 1).unbind(-1)
    return (face * cube.width + y) * cube.width + x


@cache
def get_cube_seams(size: int) -> tuple[Int[np.ndarray, "24 size"], Int[np.ndarray, "24 size"]]:
    """Find the pixels that are adjacent across the edges of a cube map with faces of `size` pixels.

    Returns:
        The flat indices of the pixels along the four borders of the six faces, and those of their neighbours on
        the adjacent faces.
    """
    cube = make_cube_cameras(np.eye(3), size, torch.device("cpu"))
    pixels = np.arange(6 * size**2).reshape(6, size, size)
    border_pixels = np.stack([pixels[:, 0], pixels[:, -1], pixels[:, :, 0], pixels[:, :, -1]], 1)  # (6, 4, size)

    # With one pixel of padding, the outermost rays of a face intersect the adjacent faces.
    rays = Cameras(cube.world_from_camera, cube.focal_px, size + 2, size + 2).compute_rays()
    padding_rays = torch.stack([rays[:, 0, 1:-1], rays[:, -1, 1:-1], rays[:, 1:-1, 0], rays[:, 1:-1, -1]], 1)
    neighbour_pixels = find_cube_pixels(padding_rays, cube).numpy()  # (6, 4, size)
    return border_pixels.reshape(24, size), neighbour_pixels.reshape(24, size)
