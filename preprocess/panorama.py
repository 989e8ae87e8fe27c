"""One viewpoint's colour and range on six cube faces, from which any perspective view is sampled."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor

from gsvln.preprocess.cameras import Cameras, find_cube_pixels, make_cube_cameras, project_to_cube

FACE_SIZE = 512
MIP_LEVEL_COUNT = 4
INTERPOLATION_TOLERANCE = 0.01  # A larger relative deviation from the nearest pixel indicates a depth edge.


@dataclass(frozen=True)
class CubeFaces:
    """The six posed RGB-D images that the Gaussians are optimized against."""

    cameras: Cameras
    colour: Float[Tensor, "6 size size 3"]  # in [0, 1]
    depth_m: Float[Tensor, "6 size size"]  # along z; NaN where not measured


@dataclass(frozen=True)
class Panorama:
    """An RGB-D cube map centred on a viewpoint."""

    colour: UInt8[Tensor, "6 size size 3"]  # RGB
    range_m: Float[Tensor, "6 size size"]  # along the ray; NaN where not measured
    world_from_camera: Float[np.ndarray, "3 3"]
    """The graph's pose. The 36 views and REVERIE's boxes are defined against it, as in MatterSim."""
    world_from_skybox: Float[np.ndarray, "3 3"] | None = None
    """The faces' calibrated orientation, if it is known. `resample_faces` uses it, and therefore all geometry."""

    @staticmethod
    def from_colour(colour: UInt8[Tensor, "6 size size 3"], world_from_camera: Float[np.ndarray, "3 3"]) -> "Panorama":
        """Return a panorama with the faces `colour`, the orientation `world_from_camera` and no measured range."""
        return Panorama(colour, torch.full(colour.shape[:3], torch.nan), world_from_camera)

    def to(self, device: torch.device) -> "Panorama":
        """Return the panorama with its images on `device`."""
        return replace(self, colour=self.colour.to(device), range_m=self.range_m.to(device))

    def get_cube_cameras(self, size: int) -> Cameras:
        """Return the cameras of the six faces at the graph's pose, with `size` pixels per side."""
        return make_cube_cameras(self.world_from_camera, size, self.colour.device)

    def resize_colour(self, size: int) -> Float[Tensor, "6 3 size size"]:
        """Return the faces in [0, 1], resized with antialiasing to `size` pixels per side."""
        return F.interpolate(self.colour.permute(0, 3, 1, 2) / 255, size, mode="bilinear", antialias=True)

    def resample_faces(self, size: int) -> CubeFaces:
        """Return the faces with `size` pixels per side, with planar depth and calibrated cameras."""
        nearest_m = F.interpolate(self.range_m[None], size, mode="nearest-exact")[0]
        bilinear_m = F.interpolate(self.range_m[None], size, mode="bilinear")[0]
        # Interpolating across a depth edge would create a false surface between its two sides.
        is_smooth = (bilinear_m - nearest_m).abs() < INTERPOLATION_TOLERANCE * nearest_m
        range_m = torch.where(is_smooth, bilinear_m, nearest_m)
        rotation = self.world_from_camera if self.world_from_skybox is None else self.world_from_skybox
        cameras = make_cube_cameras(rotation, size, self.colour.device)
        colour = self.resize_colour(size).permute(0, 2, 3, 1).contiguous()
        return CubeFaces(cameras, colour, range_m / cameras.compute_rays().norm(dim=-1))

    def sample_colours(self, cameras: Cameras) -> Float[Tensor, "camera 3 height width"]:
        """Render `cameras` at the viewpoint in [0, 1], from the mipmap level that matches their focal length."""
        size = self.colour.shape[1]
        # camera, height, width; and camera, height, width, 2 in [-1, 1]
        face_indices, face_coordinates = project_to_cube(cameras.compute_rays(), self.get_cube_cameras(size))
        levels = (size / 2 / cameras.focal_px).log2().round().clamp(0, MIP_LEVEL_COUNT - 1)[:, None, None]
        level_sizes = size / 2**levels  # camera, 1, 1
        # Clamping to the outermost pixel centres keeps bilinear sampling inside one tile of the atlas.
        x, y = (
            ((coordinate + 1) * level_sizes / 2).clamp(min=0.5).minimum(level_sizes - 0.5)
            for coordinate in face_coordinates.unbind(-1)
        )
        grid_x = (x + face_indices * level_sizes) / (3 * size) - 1
        grid_y = (y + 2 * (size - level_sizes)) / size - 1
        grid = torch.stack([grid_x, grid_y], -1)  # camera, height, width, 2
        return F.grid_sample(self._mipmap_atlas.expand(len(cameras), -1, -1, -1), grid, align_corners=False)

    def sample_depths_m(self, cameras: Cameras) -> Float[Tensor, "camera height width"]:
        """Return the planar depth for `cameras` at the viewpoint, by nearest neighbour. NaN where not measured."""
        rays = cameras.compute_rays()
        pixel_indices = find_cube_pixels(rays, self.get_cube_cameras(self.range_m.shape[1]))
        return self.range_m.flatten()[pixel_indices] / rays.norm(dim=-1)

    @cached_property
    def _mipmap_atlas(self) -> Float[Tensor, "1 3 height width"]:
        """A row of six faces for every mipmap level, from the finest at the top to the coarsest."""
        size = self.colour.shape[1]
        strip = self.colour.permute(3, 1, 0, 2).reshape(1, 3, size, 6 * size) / 255
        atlas = strip.new_zeros(1, 3, 2 * size, 6 * size)
        for _ in range(MIP_LEVEL_COUNT):
            level_size = strip.shape[2]
            top = 2 * (size - level_size)
            atlas[:, :, top : top + level_size, : 6 * level_size] = strip
            strip = F.avg_pool2d(strip, 2)
        return atlas
