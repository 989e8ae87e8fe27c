"""Reprojects one viewpoint's depth into another's, to measure how well their poses and depth agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.ndimage import minimum_filter

from gsvln.preprocess.config import DepthKind
from gsvln.preprocess.sources.captures import find_depth_names
from gsvln.preprocess.sources.files import ScanFiles
from gsvln.preprocess.sources.images import decode_equirect_depth, get_default_units_per_m
from gsvln.preprocess.sources.poses.conventions import Convention, compute_pixel_directions, compute_range_factors
from gsvln.preprocess.sources.poses.heights import Points
from gsvln.shared.errors import UserError

HEIGHT = 128
WIDTH = 256
CACHED_IMAGE_COUNT = 256  # 64 MiB, however many viewpoints a building has
DIRECTIONS = compute_pixel_directions(HEIGHT, WIDTH)

# Floors and ceilings agree under any horizontal error, and walls under any vertical one, so they are counted apart.
WALL_POINT_COUNT = 192
PLANE_POINT_COUNT = 64
ABSOLUTE_TOLERANCE_M = 0.25  # two sensors with 10 cm of error each, and pose noise
RELATIVE_TOLERANCE = 0.03
MIN_OVERLAP_FRACTION = 0.2
MIN_VIOLATION_FRACTION = 0.1
MAX_VIOLATION_RATIO = 0.33  # of the points that are not occluded


@dataclass(frozen=True)
class DepthImage:
    """A downsampled depth image in the file's native unit, with NaN where not measured."""

    values: Float[np.ndarray, "height width"]
    local_minima: Float[np.ndarray, "height width"]
    """Over 3×3 pixels, so that a point beside a depth edge is no free-space violation."""
    units_per_m: float

    def compute_points_m(self, convention: Convention, world_from_camera: Float[np.ndarray, "3 3"]) -> Points:
        """Return a sparse point cloud in world axes, relative to the camera."""
        stride = np.s_[1::3, 1::6]
        ranges = self.values[stride] * _get_range_factors(convention.depth_kind)[stride]
        ranges_m = ranges / (convention.depth_units_per_m or self.units_per_m)
        return (DIRECTIONS[stride] * ranges_m[..., None]) @ world_from_camera.T


class DepthLoader:
    """Loads a building's depth images through a bounded cache."""

    def __init__(self, files: ScanFiles, units_per_m: float | None) -> None:
        self.files = files
        self.units_per_m = units_per_m
        self.load_image = lru_cache(CACHED_IMAGE_COUNT)(partial(_decode_image, files, units_per_m))


def _decode_image(files: ScanFiles, units_per_m: float | None, viewpoint: str) -> DepthImage | None:
    name = find_depth_names(files, viewpoint)[0]
    try:
        image = decode_equirect_depth(files, name, files.read_bytes(name))
    except UserError:  # The worker that builds this viewpoint reports its missing or corrupt depth.
        return None
    rows = (2 * np.arange(HEIGHT) + 1) * image.shape[0] // (2 * HEIGHT)
    columns = (2 * np.arange(WIDTH) + 1) * image.shape[1] // (2 * WIDTH)
    values = image[np.ix_(rows, columns)].astype(np.float32)
    local_minima = minimum_filter(np.where(values > 0, values, np.inf), 3, mode=("nearest", "wrap"))
    values[values == 0] = np.nan
    return DepthImage(values, local_minima, units_per_m or get_default_units_per_m(name))


@dataclass(frozen=True)
class Agreement:
    """The result of reprojection. A pair that is neither consistent nor conflicting does not overlap."""

    score: float
    """Mean similarity of reprojected and measured range in [0, 1]. A common scale does not change it."""
    match_fractions: Float[np.ndarray, "pair 2"]
    """Of the valid points near the horizon, and of those on the floor and ceiling."""
    violation_fractions: Float[np.ndarray, "pair 2"]
    """Of the same points, those that lie in the other viewpoint's free space."""

    def find_violating_pairs(self, min_ratio: float, min_fraction: float) -> Bool[np.ndarray, " pair"]:
        """Return where violations exceed `min_ratio` of the unoccluded points and `min_fraction` of all."""
        exceeds_ratio = self.violation_fractions > min_ratio * (self.match_fractions + self.violation_fractions)
        return (exceeds_ratio & (self.violation_fractions > min_fraction)).any(-1)

    @property
    def is_conflicting(self) -> Bool[np.ndarray, " pair"]:
        return self.find_violating_pairs(MAX_VIOLATION_RATIO, MIN_VIOLATION_FRACTION)

    @property
    def is_consistent(self) -> Bool[np.ndarray, " pair"]:
        return (self.match_fractions[:, 0] > MIN_OVERLAP_FRACTION) & ~self.is_conflicting

    @property
    def net_match_fraction(self) -> float:
        return float((self.match_fractions - self.violation_fractions).sum(-1).mean())

    @property
    def is_acceptable(self) -> bool:
        return bool(self.is_consistent.sum() > 2 * self.is_conflicting.sum())


class ViewpointPairs:
    """Pairs of depth images, compared in both directions under any poses and convention."""

    def __init__(self, images: Sequence[DepthImage], pairs: Int[np.ndarray, "pair 2"]) -> None:
        self.pairs = pairs
        self.values = np.stack([image.values for image in images])
        self.local_minima = np.stack([image.local_minima for image in images])
        self.units_per_m = np.array([image.units_per_m for image in images], np.float32)

    def compute_relative_poses(
        self, world_from_camera: Float[np.ndarray, "image 4 4"]
    ) -> tuple[Float[np.ndarray, "2 pair 3 3"], Float[np.ndarray, "2 pair 3"]]:
        """Return the rotation and translation from source to target camera, for both directions of each pair."""
        sources = world_from_camera[self.pairs.T]
        targets = sources[::-1]
        target_from_world = targets[..., :3, :3].mT
        offsets_m = sources[..., :3, 3:] - targets[..., :3, 3:]
        return target_from_world @ sources[..., :3, :3], (target_from_world @ offsets_m)[..., 0]

    def measure_agreement(self, world_from_camera: Float[np.ndarray, "image 4 4"], convention: Convention) -> Agreement:
        """Reproject sample points between each pair, reading depth as `convention` says."""
        sources = self.pairs.T[..., None]
        targets = sources[::-1]
        factors = _get_range_factors(convention.depth_kind)
        units_per_m = np.broadcast_to(np.float32(convention.depth_units_per_m or self.units_per_m), len(self.values))
        rows, columns = _get_sample_pixels()
        source_ranges_m = self.values[sources, rows, columns] * factors[rows, columns] / units_per_m[sources]
        rotations, translations_m = self.compute_relative_poses(world_from_camera)
        rays = rotations.astype(np.float32) @ DIRECTIONS[rows, columns].T
        points_m = rays * np.nan_to_num(source_ranges_m)[:, :, None] + translations_m[..., None].astype(np.float32)

        x, y, z = np.moveaxis(points_m, 2, 0)
        radii_m = np.sqrt(x * x + z * z)
        rows = ((np.arctan2(y, radii_m) / np.pi + 0.5) * HEIGHT).astype(int).clip(0, HEIGHT - 1)
        columns = ((np.arctan2(x, z) / (2 * np.pi) + 0.5) * WIDTH).astype(int) % WIDTH
        metres_per_unit = factors[rows, columns] / units_per_m[targets]
        measured_m = self.values[targets, rows, columns] * metres_per_unit
        nearest_m = self.local_minima[targets, rows, columns] * metres_per_unit
        expected_m = np.sqrt(radii_m * radii_m + y * y)

        is_valid = np.isfinite(source_ranges_m) & np.isfinite(measured_m)
        tolerance_m = ABSOLUTE_TOLERANCE_M + RELATIVE_TOLERANCE * expected_m
        errors_m = np.abs(expected_m - measured_m)
        similarities = 1 / (1 + (errors_m[is_valid] / (RELATIVE_TOLERANCE * measured_m[is_valid])) ** 2)
        # With a short-range sensor, dividing by either count alone would reward more overlap, or less.
        point_count = np.sqrt(len(similarities) * np.isfinite(source_ranges_m).sum())
        score = float(similarities.sum() / max(point_count, 1))
        # A point behind the target's surface is occluded, which is no evidence. One in front of it is a violation.
        is_violation = is_valid & (expected_m < nearest_m - tolerance_m)
        point_flags = np.stack([is_valid, is_valid & (errors_m <= tolerance_m), is_violation])
        valid_counts, match_counts, violation_counts = np.add.reduceat(point_flags.sum(1), [0, WALL_POINT_COUNT], -1)
        valid_counts = np.maximum(valid_counts, PLANE_POINT_COUNT)  # a few points between large holes decide nothing
        return Agreement(score, match_counts / valid_counts, violation_counts / valid_counts)


@cache
def _get_range_factors(depth_kind: DepthKind) -> Float[np.ndarray, "height width"]:
    return compute_range_factors(DIRECTIONS, depth_kind)


@cache
def _get_sample_pixels() -> tuple[Int[np.ndarray, " point"], Int[np.ndarray, " point"]]:
    """Return the rows and columns of a golden-angle spiral: near the horizon first, then ceiling and floor."""
    steep_deg = np.linspace(35, 60, PLANE_POINT_COUNT // 2)
    elevations_deg = np.concatenate([np.linspace(-15, 20, WALL_POINT_COUNT), steep_deg, -steep_deg])
    turns = np.arange(len(elevations_deg)) * (np.sqrt(5) - 1) / 2 % 1
    return ((0.5 - elevations_deg / 180) * HEIGHT).astype(int), (turns * WIDTH).astype(int)
