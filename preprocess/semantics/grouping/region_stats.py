"""Colour and geometry statistics of pixel regions, stored as sums so that merging regions is an addition."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy import sparse
from torch import Tensor

from gsvln.preprocess.semantics.grouping.surfaces import Surfaces

CHROMA_WEIGHT = 6.0  # in squared colour distances, relative to brightness, which also varies with shading
MIN_PLANAR_FRACTION = 0.6  # A region is planar if more than this fraction of it lies on structural planes.

# The columns of `RegionStats.sums`.
PIXEL_COUNT = 0
VALID_DEPTH_COUNT = 1
PLANAR_COUNT = 2
SQRT_COLOUR = slice(3, 6)
POINT = slice(6, 9)
SQUARED_POINT = slice(9, 12)
PLANE_NORMAL = slice(12, 15)


def compute_pixel_stats(surfaces: Surfaces) -> Float[Tensor, "6 size size column"]:
    """Return the contribution of every pixel of `surfaces` to `RegionStats.sums`."""
    points_m = surfaces.points_m.nan_to_num()
    has_depth = surfaces.points_m[..., 0].isfinite()
    counts = torch.stack([torch.ones_like(has_depth), has_depth, surfaces.plane_ids > 0], -1).float()
    plane_normals = surfaces.planes[surfaces.plane_ids, :3]
    return torch.cat([counts, surfaces.colours.sqrt(), points_m, points_m**2, plane_normals], -1)


def convert_sqrt_colours(sqrt_colours: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch 4"]:
    """Return brightness and chroma, scaled so that Euclidean distance approximates material dissimilarity."""
    brightness = sqrt_colours.mean(-1, keepdims=True)
    return np.concatenate([brightness, CHROMA_WEIGHT**0.5 * (sqrt_colours - brightness)], -1)


@dataclass(frozen=True)
class RegionStats:
    """The sums of `compute_pixel_stats` over every region of a set, and the statistics that follow from them."""

    sums: Float[np.ndarray, "region column"]

    def __len__(self) -> int:
        return len(self.sums)

    def __getitem__(self, indices: np.ndarray) -> "RegionStats":
        return RegionStats(self.sums[indices])

    def __add__(self, other: "RegionStats") -> "RegionStats":
        return RegionStats(self.sums + other.sums)

    @property
    def pixel_counts(self) -> Float[np.ndarray, " region"]:
        """The area in pixels."""
        return self.sums[:, PIXEL_COUNT]

    @property
    def valid_depth_fractions(self) -> Float[np.ndarray, " region"]:
        """The fraction of the pixels that have valid depth."""
        return self.sums[:, VALID_DEPTH_COUNT] / self.pixel_counts.clip(min=1)

    @property
    def planar_fractions(self) -> Float[np.ndarray, " region"]:
        """The fraction of the pixels with valid depth that lie on a wall, a floor or a ceiling."""
        return self.sums[:, PLANAR_COUNT] / self.sums[:, VALID_DEPTH_COUNT].clip(min=1)

    @property
    def is_planar(self) -> Bool[np.ndarray, " region"]:
        """Whether the region lies mostly on structural planes, as a wall, a picture or a rug does."""
        return self.planar_fractions > MIN_PLANAR_FRACTION

    @property
    def plane_normals(self) -> Float[np.ndarray, "region 3"]:
        """The mean normal of the structural planes on which the pixels lie."""
        return self.sums[:, PLANE_NORMAL] / self.sums[:, PLANAR_COUNT, None].clip(min=1)

    @property
    def sizes_m(self) -> Float[np.ndarray, " region"]:
        """The larger of the horizontal and the vertical extent."""
        extents_m = self._estimate_extents_m()
        return np.maximum(np.hypot(extents_m[:, 0], extents_m[:, 1]), extents_m[:, 2])

    @property
    def bottom_heights_m(self) -> Float[np.ndarray, " region"]:
        """The z coordinate of the lower end."""
        return self._average_over_valid_depth(POINT)[:, 2] - self._estimate_extents_m()[:, 2] / 2

    @property
    def colours(self) -> Float[np.ndarray, "region 4"]:
        """The mean colour, as `convert_sqrt_colours` returns it."""
        return convert_sqrt_colours(self.sums[:, SQRT_COLOUR] / self.pixel_counts[:, None].clip(min=1))

    def _estimate_extents_m(self) -> Float[np.ndarray, "region 3"]:
        """Return the extent along every world axis of a uniform distribution with the variance of the points."""
        variances = self._average_over_valid_depth(SQUARED_POINT) - self._average_over_valid_depth(POINT) ** 2
        return np.sqrt(12 * variances.clip(min=0))

    def _average_over_valid_depth(self, columns: slice) -> Float[np.ndarray, "region column"]:
        return self.sums[:, columns] / self.sums[:, VALID_DEPTH_COUNT, None].clip(min=1)


def sum_by_label(labels: Int[np.ndarray, " row"], rows: Float[np.ndarray, "row column"], count: int) -> RegionStats:
    """Sum `rows` into `count` regions according to `labels`."""
    column_offsets = np.arange(len(labels) + 1)
    one_hot = sparse.csc_array((np.ones(len(labels)), labels, column_offsets), (count, len(labels)))
    return RegionStats(one_hot @ rows)
