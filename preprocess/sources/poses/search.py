"""Enumerates the usual conventions of a capture, and scores them on a bounded sample of viewpoint pairs."""

from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import get_args

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import KDTree

from gsvln.preprocess.config import CaptureConfig, DepthKind, PoseForm
from gsvln.preprocess.sources.poses.conventions import Convention, RawPoses, is_right_handed, parse_axes
from gsvln.preprocess.sources.poses.heights import Points, measure_flatness, measure_heights
from gsvln.preprocess.sources.poses.reprojection import Agreement, DepthImage, DepthLoader, ViewpointPairs

# Each list is in order of preference, which decides between conventions that give the same map.
CAMERA_AXES = ("RUB", "RDF", "FLU", "RFU", "LUF", "FRD", "RUF", "FRU")
WORLD_AXES = ("RUB", "RFU", "RDF", "FRD", "URF", "DFR", "RUF", "FRU", "RDB", "RFD", "UFR", "DRF")
POSITION_AXES = ("RFU", "RUB", "RDF", "RUF", "RBU", "FLU", "LUB")
POSITION_UNITS_PER_M = (1, 100, 1000)
DEPTH_UNITS_PER_M = (1000, 4000, 512, 256, 5000, 6553.5, 2000, 10_000, 100, 1)

ANCHOR_COUNT = 8
NEIGHBOUR_RANKS = (1, 2, 8, 32)  # in a dense capture only the distant neighbours have a useful baseline
MIN_BASELINE_M = 0.25
MAX_BASELINE_M = 50.0
MAX_UPRIGHT_TILT_DEG = 25.0
MIN_FLATNESS = 0.5
MIN_FLATNESS_RATIO = 0.6


@dataclass(frozen=True)
class Sample:
    """Some neighbouring viewpoints of a building that have depth."""

    poses: RawPoses
    images: list[DepthImage]
    pairs: ViewpointPairs | None

    def measure_agreement(self, convention: Convention) -> Agreement:
        """Reproject between the sampled pairs under `convention`."""
        if self.pairs is None:
            return Agreement(0.0, np.zeros((0, 2)), np.zeros((0, 2)))
        return self.pairs.measure_agreement(self.poses.convert(convention), convention)

    def measure_baseline_m(self, convention: Convention) -> float:
        """Return the mean distance within a sampled pair, or 0 without pairs."""
        if self.pairs is None:
            return 0.0
        translations_m = self.pairs.compute_relative_poses(self.poses.convert(convention))[1]
        return float(np.linalg.norm(translations_m, axis=-1).mean())

    def compute_point_clouds_m(self, convention: Convention, assume_upright: bool = False) -> list[Points]:
        """Return each viewpoint's points with z up: the world's z or, with `assume_upright`, the image's vertical."""
        rotations = self.poses.convert(convention)[:, :3, :3]
        if assume_upright:
            rotations[:] = parse_axes("RDF")
        return [image.compute_points_m(convention, rotations[index]) for index, image in enumerate(self.images)]


def load_sample(poses: RawPoses, loader: DepthLoader) -> Sample:
    """Load the depth of up to ANCHOR_COUNT evenly spaced viewpoints and of their neighbours."""
    anchors = np.unique(np.linspace(0, len(poses.viewpoints) - 1, ANCHOR_COUNT).round().astype(int))
    pairs: set[tuple[int, ...]] = set()
    for convention in (Convention(), Convention(pose_form="world-to-camera")):  # these have different neighbours
        neighbour_pairs = find_neighbour_pairs(poses.convert(convention)[:, :3, 3], anchors, NEIGHBOUR_RANKS)
        pairs.update(map(tuple, np.sort(neighbour_pairs).tolist()))
    indices = sorted({*anchors.tolist(), *(index for pair in pairs for index in pair)})
    images = {index: image for index in indices if (image := loader.load_image(poses.viewpoints[index]))}
    rows = {index: row for row, index in enumerate(images)}
    row_pairs = [(rows[first], rows[second]) for first, second in sorted(pairs) if first in rows and second in rows]
    image_pairs = ViewpointPairs(list(images.values()), np.array(row_pairs)) if row_pairs else None
    return Sample(poses.select(list(images)), list(images.values()), image_pairs)


def find_neighbour_pairs(
    positions: Float[np.ndarray, "viewpoint 3"], anchors: Int[np.ndarray, " anchor"], ranks: tuple[int, ...]
) -> Int[np.ndarray, "pair 2"]:
    """Pair each anchor with its neighbours of the given `ranks` by distance, where 1 is the nearest."""
    nearest = KDTree(positions).query(positions[anchors], range(1, min(max(ranks) + 1, len(positions)) + 1))[1]
    pairs = []
    for anchor, indices in zip(anchors, nearest, strict=True):
        neighbours = indices[indices != anchor]
        pairs += [(anchor, neighbours[rank - 1]) for rank in ranks if rank <= len(neighbours)]
    return np.array(pairs, int).reshape(-1, 2)


def apply_stated_values(convention: Convention, config: CaptureConfig) -> Convention:
    """Return `convention` with every field that `config` states."""
    stated = {name: value for name, value in asdict(config).items() if value is not None and name != "skip_check"}
    convention = replace(convention, **stated)
    if config.world_axes is None and not is_right_handed(convention.camera_axes):
        return replace(convention, world_axes="RUF")
    if config.camera_axes is None and not is_right_handed(convention.world_axes):
        return replace(convention, camera_axes="RUF")
    return convention


def measure_tilts_deg(poses: RawPoses, convention: Convention) -> Float[np.ndarray, " viewpoint"]:
    """Return the angle between each image's up direction and the world's."""
    return np.degrees(np.arccos((-poses.convert(convention)[:, 2, 1]).clip(-1, 1)))


def find_upright_world(poses: RawPoses, convention: Convention, config: CaptureConfig) -> tuple[Convention, float]:
    """Return `convention` with the world axes in which the cameras are most upright, and their median tilt."""
    codes = [config.world_axes] if config.world_axes else WORLD_AXES
    handedness = is_right_handed(convention.camera_axes)
    candidates = [replace(convention, world_axes=code) for code in codes if is_right_handed(code) == handedness]
    tilts_deg = {candidate: float(np.median(measure_tilts_deg(poses, candidate))) for candidate in candidates}
    return min(tilts_deg.items(), key=lambda item: item[1], default=(convention, np.inf))


def list_upright_conventions(poses: RawPoses, default: Convention, config: CaptureConfig) -> list[Convention]:
    """List the variants of `default` in pose form, camera axes and world axes whose cameras are upright."""
    forms = [config.pose_form] if config.pose_form else get_args(PoseForm)
    cameras = [config.camera_axes] if config.camera_axes else CAMERA_AXES
    variants = [replace(default, pose_form=form, camera_axes=camera) for form, camera in product(forms, cameras)]
    results = [find_upright_world(poses, variant, config) for variant in variants]
    return [convention for convention, tilt_deg in results if tilt_deg < MAX_UPRIGHT_TILT_DEG]


def list_depth_kinds(sample: Sample, config: CaptureConfig) -> list[DepthKind]:
    """List the depth kinds that remain after excluding those that bend a floor which another one makes flat."""
    if config.depth_kind:
        return [config.depth_kind]
    flatness = {
        kind: measure_flatness(sample.compute_point_clouds_m(Convention(depth_kind=kind), assume_upright=True))
        for kind in get_args(DepthKind)
    }
    best = max(flatness.values())
    return [kind for kind, value in flatness.items() if best < MIN_FLATNESS or value > MIN_FLATNESS_RATIO * best]


def list_depth_units(sample: Sample, convention: Convention) -> list[float]:
    """List the usual depth units, other than the files' default, that give usual floor and ceiling heights."""
    one_unit = replace(convention, depth_units_per_m=1)
    heights = measure_heights(sample.compute_point_clouds_m(one_unit, assume_upright=True))
    default_units = {image.units_per_m for image in sample.images}
    return [u for u in DEPTH_UNITS_PER_M if u not in default_units and not heights.scale(1 / u).is_unusual]


def list_candidates(
    sample: Sample, default: Convention, config: CaptureConfig, is_depth_unit_stated: bool
) -> list[Convention]:
    """List the usual conventions that agree with `config`, with upright cameras and plausible distances."""
    depth_formats = [
        (kind, units)
        for kind in list_depth_kinds(sample, config)
        for units in [None, *([] if is_depth_unit_stated else list_depth_units(sample, Convention(depth_kind=kind)))]
    ]
    position_units = [config.position_units_per_m] if config.position_units_per_m else POSITION_UNITS_PER_M
    candidates = []
    for upright, units in product(list_upright_conventions(sample.poses, default, config), position_units):
        scaled = replace(upright, position_units_per_m=units)
        min_baseline_m = 0 if units == default.position_units_per_m else MIN_BASELINE_M
        if not min_baseline_m <= sample.measure_baseline_m(scaled) <= MAX_BASELINE_M:
            continue
        position_axes = [config.position_axes]
        if not config.position_axes and scaled.pose_form != "world-to-camera" and scaled.camera_axes in CAMERA_AXES[:2]:
            position_axes += [code for code in POSITION_AXES if code != scaled.world_axes]
        candidates += [
            replace(scaled, position_axes=code, depth_kind=kind, depth_units_per_m=depth_units)
            for code, (kind, depth_units) in product(position_axes, depth_formats)
        ]
    return candidates


def compute_complexity(convention: Convention) -> int:
    """Return how unusual `convention` is: 1 for each departure from the documented one, and more for rare axes."""
    is_rare = [
        convention.camera_axes not in CAMERA_AXES[:2],
        convention.world_axes not in WORLD_AXES[:3],
        convention.position_axes is not None,
        convention.position_axes not in (None, *POSITION_AXES[:2]),
    ]
    return len(convention.get_overrides()) + sum(is_rare)
