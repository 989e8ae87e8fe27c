"""Floor and ceiling measurements, which show a depth image's absolute scale and its vertical."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
from jaxtyping import Float

MIN_CAMERA_HEIGHT_M = 0.8
MAX_CAMERA_HEIGHT_M = 2.6
MIN_ROOM_HEIGHT_M = 1.9
MIN_VERTICAL_COMPONENT = 0.7  # of a unit ray that counts as pointing at the floor or the ceiling
FLATNESS_TOLERANCE = 0.03  # relative to the distance of the plane

Points = Float[np.ndarray, "*point 3"]
"""Relative to the camera, with z up. NaN where not measured."""


@dataclass(frozen=True)
class Heights:
    """Vertical distances from the camera, NaN where not measured. Furniture makes the median an underestimate."""

    median_floor_m: float
    far_floor_m: float
    far_ceiling_m: float

    @property
    def room_height_m(self) -> float:
        return self.far_floor_m + self.far_ceiling_m

    @property
    def has_unusual_floor(self) -> bool:
        return self.far_floor_m < MIN_CAMERA_HEIGHT_M or self.median_floor_m > MAX_CAMERA_HEIGHT_M

    @property
    def is_unusual(self) -> bool:
        return self.has_unusual_floor or self.room_height_m < MIN_ROOM_HEIGHT_M

    def scale(self, factor: float) -> "Heights":
        """Return these heights multiplied by `factor`."""
        return Heights(*(factor * height_m for height_m in astuple(self)))


def measure_heights(point_clouds_m: Sequence[Points]) -> Heights:
    """Return the median over viewpoints of each height, given one point cloud per viewpoint."""
    rows = []
    for points_m in point_clouds_m:
        floor_m, ceiling_m = _split_floor_and_ceiling(points_m)
        rows.append(
            [_compute_quantile(floor_m, 0.5), _compute_quantile(floor_m, 0.9), _compute_quantile(ceiling_m, 0.9)]
        )
    return Heights(*(_compute_quantile(column, 0.5) for column in np.reshape(rows, (-1, 3)).T))


def measure_flatness(point_clouds_m: Sequence[Points]) -> float:
    """Return the mean fraction of the floor's and ceiling's points that lie in one horizontal plane, or 0."""
    fractions = [
        np.mean(np.abs(distances_m / np.median(distances_m) - 1) < FLATNESS_TOLERANCE)
        for points_m in point_clouds_m
        for distances_m in _split_floor_and_ceiling(points_m)
        if len(distances_m)
    ]
    return float(np.mean(fractions)) if fractions else 0.0


def _split_floor_and_ceiling(points_m: Points) -> tuple[Float[np.ndarray, " floor"], Float[np.ndarray, " ceiling"]]:
    z_m = points_m[..., 2]
    threshold_m = MIN_VERTICAL_COMPONENT * np.linalg.norm(points_m, axis=-1)
    return -z_m[z_m < -threshold_m], z_m[z_m > threshold_m]


def _compute_quantile(values: Float[np.ndarray, " value"], quantile: float) -> float:
    finite_values = values[np.isfinite(values)]
    return float(np.quantile(finite_values, quantile)) if len(finite_values) else np.nan
