"""Selects the convention under which a capture's poses and depth agree, or rejects the capture."""

from dataclasses import replace

import numpy as np

from gsvln.preprocess.config import CaptureConfig
from gsvln.preprocess.sources.poses import search
from gsvln.preprocess.sources.poses.conventions import Convention, RawPoses, is_right_handed
from gsvln.preprocess.sources.poses.heights import MIN_ROOM_HEIGHT_M, measure_flatness, measure_heights
from gsvln.preprocess.sources.poses.outliers import compare_neighbours
from gsvln.preprocess.sources.poses.reprojection import DepthLoader
from gsvln.shared.errors import UserError, format_truncated_list

CLEAR_SCORE_RATIO = 0.8  # a score below this fraction of another is clearly worse
TIED_SCORE_RATIO = 0.9
MIN_SCORE = 0.2  # a wrong convention can stay within the violation limits without matching any surface closely
EQUIVALENT_SCORE_RATIO = 0.6  # pose noise alone can favour one of two conventions that give nearly the same poses
EQUIVALENCE_TOLERANCE = 0.1  # of relative rotation matrices' entries, and of translations in baselines
SCALE_FACTORS = 2 ** (np.arange(-96, 177) / 16)  # 1/64 to 2048
MIN_SCALE_ERROR = 0.08
# Sensor bias and pose noise can cause a scale error below either of these, so it does not refute a given depth unit.
NOISE_SCALE_ERROR = 0.15
NOISE_DISPLACEMENT_M = 0.16
MAX_LEVEL_TILT_DEG = 5.0
MAX_OUTLIER_TILT_DEG = 60.0
MAX_NEIGHBOUR_RISE_M = 0.5
SKIP_HINT = "If the files are correct as they are, add --capture.skip-check."


class PoseCheck:
    """Checks one building.

    Args:
        poses: The building's pose files.
        loader: Its depth images, of which any or all may be absent.
        config: The parts of the convention that the user stated. Only the others are inferred.
    """

    def __init__(self, poses: RawPoses, loader: DepthLoader, config: CaptureConfig) -> None:
        self.poses = poses
        self.loader = loader
        self.config = config

    def resolve_convention(self) -> tuple[Convention, bool]:
        """Return the convention, and whether reprojection confirmed it.

        Raises:
            UserError: No usual convention fits, several different ones do, or some viewpoints contradict the rest.
        """
        default = search.apply_stated_values(Convention(), self.config)
        if is_right_handed(default.camera_axes) != is_right_handed(default.world_axes):
            raise UserError(
                f"--capture.camera-axes {default.camera_axes} and --capture.world-axes {default.world_axes} must have "
                "the same handedness, since rot.txt holds a rotation. Reverse one horizontal axis of either."
            )
        if self.config.skip_check:
            return default, False
        sample = search.load_sample(self.poses, self.loader)
        convention = self._select_by_reprojection(sample, default)
        if convention is None:
            convention = replace(default, depth_kind=search.list_depth_kinds(sample, self.config)[0])
            if not sample.measure_agreement(convention).is_conflicting.any():
                convention = self._select_by_uprightness(convention)
        self._validate_scale(sample, convention)
        is_confirmed = self._validate_viewpoints(convention)
        self._validate_vertical(sample, convention)
        self._validate_heights(sample, convention)
        return convention, is_confirmed

    def _select_by_reprojection(self, sample: search.Sample, default: Convention) -> Convention | None:
        """Return the simplest convention that fits about as well as any, or None if none fits."""
        if sample.pairs is None:
            return None
        candidates = search.list_candidates(sample, default, self.config, self.loader.units_per_m is not None)
        has_upright_world = search.find_upright_world(self.poses, default, self.config)[0] == default
        agreements = {candidate: sample.measure_agreement(candidate) for candidate in [default, *candidates]}
        scores = {candidate: result.score for candidate, result in agreements.items() if result.is_acceptable}
        if max(scores.values(), default=0) < MIN_SCORE:
            return None
        best = max(scores, key=lambda candidate: scores[candidate])
        ratios = {candidate: score / scores[best] for candidate, score in scores.items()}
        # One wrong pose can make the default unacceptable. It is then named, not explained by a rare convention.
        min_ratio = CLEAR_SCORE_RATIO if default in scores else TIED_SCORE_RATIO
        if agreements[default].score >= min_ratio * scores[best] and has_upright_world:
            return default
        tied = [
            candidate
            for candidate in candidates
            if (ratio := ratios.get(candidate, 0)) >= TIED_SCORE_RATIO
            or (ratio >= EQUIVALENT_SCORE_RATIO and _are_equivalent(sample, candidate, best))
        ]
        if not tied:
            return default
        simplest = min(tied, key=search.compute_complexity)
        max_complexity = search.compute_complexity(simplest) + 1
        rivals = [
            candidate
            for candidate in tied
            if ratios[candidate] >= TIED_SCORE_RATIO
            and search.compute_complexity(candidate) <= max_complexity
            and not _are_equivalent(sample, candidate, simplest)
        ]
        if rivals:
            raise self._make_ambiguity_error("its depth fits several conventions equally well", [simplest, *rivals])
        return simplest

    def _select_by_uprightness(self, default: Convention) -> Convention:
        """Select the world's up axis without overlapping depth, which leaves the cameras' forward axis unknown."""
        upright, tilt_deg = search.find_upright_world(self.poses, default, self.config)
        candidates = search.list_upright_conventions(self.poses, default, self.config)
        candidates.sort(key=search.compute_complexity)
        is_upright = tilt_deg < search.MAX_UPRIGHT_TILT_DEG
        if is_upright and (upright == default or self.config.camera_axes):
            return upright
        if not candidates or (upright == default and len(self.poses.viewpoints) == 1):
            return default
        if len(self.poses.viewpoints) == 1:  # every upright candidate gives the same map, up to a rigid motion
            return candidates[0] if is_upright else default
        if upright == default and tilt_deg < MAX_OUTLIER_TILT_DEG:
            return default
        cause = "its cameras are not upright as rot.txt is read, and no overlapping depth shows the right convention"
        raise self._make_ambiguity_error(cause, candidates)

    def _validate_scale(self, sample: search.Sample, convention: Convention) -> None:
        """Refuse if the depth fits clearly better with the positions at another scale."""
        baseline_m = sample.measure_baseline_m(convention)
        factors = SCALE_FACTORS[baseline_m / SCALE_FACTORS >= search.MIN_BASELINE_M]
        factors = factors[baseline_m / factors <= search.MAX_BASELINE_M]
        if not len(factors):
            return
        scaled = [replace(convention, position_units_per_m=convention.position_units_per_m * f) for f in factors]
        agreements = [sample.measure_agreement(candidate) for candidate in scaled]
        best = int(np.argmax([agreement.score for agreement in agreements]))
        # Similar rooms also agree when their viewpoints collapse to a point, so a maximum at the limit is no evidence.
        if best == len(factors) - 1 or not agreements[best].is_acceptable:
            return
        error = abs(1 / factors[best] - 1)
        is_small = error < NOISE_SCALE_ERROR or error * baseline_m < NOISE_DISPLACEMENT_M
        is_noise = is_small and convention.depth_units_per_m is None
        is_better = sample.measure_agreement(convention).score < CLEAR_SCORE_RATIO * agreements[best].score
        if is_better and error > MIN_SCALE_ERROR and not is_noise:
            depth_units = convention.depth_units_per_m or sample.images[0].units_per_m
            raise self._make_error(
                f"its depth ({depth_units:g} units per metre) and its positions ({convention.position_units_per_m:g}) "
                f"differ in scale by a factor of about {factors[best]:.3g}. State the exact unit of the one that is "
                f"misread: --depth-units-per-m (about {depth_units / factors[best]:.4g}) or "
                f"--capture.position-units-per-m (about {scaled[best].position_units_per_m:.3g}). {SKIP_HINT}"
            )

    def _validate_viewpoints(self, convention: Convention) -> bool:
        """Compare every viewpoint with its neighbours, and return whether any pair overlaps."""
        if len(self.poses.viewpoints) == 1:
            return False
        comparison = compare_neighbours(self.poses, self.loader, convention)
        match_counts = comparison.consistent_counts
        overlap_count = np.count_nonzero(match_counts + comparison.conflicting_counts)
        conflict_count = np.count_nonzero(comparison.conflicting_counts > match_counts)
        outlier_count = len(comparison.outliers)
        if conflict_count > max(2, overlap_count / 2) or outlier_count == len(match_counts):
            raise self._make_error(
                f"the depth of {max(conflict_count, outlier_count)} of its {len(match_counts)} viewpoints disagrees "
                f"with their neighbours' under {convention.format_flags() or 'the documented convention'}, "
                "and no usual convention fits. Check that each rot.txt and tran.txt belongs to its images, or state "
                "the convention (docs/custom-buildings.md) with --capture.camera-axes, --capture.world-axes, "
                "--capture.pose-form, --capture.position-axes, --capture.position-units-per-m and "
                f"--depth-units-per-m. {SKIP_HINT}"
            )
        is_outlier = np.isin(np.arange(len(match_counts)), comparison.outliers)
        self._reject_viewpoints(is_outlier, "disagrees with the depth of the neighbouring viewpoints")
        if not self.config.world_axes:
            tilts_deg = search.measure_tilts_deg(self.poses, convention)
            is_tilted = (tilts_deg > MAX_OUTLIER_TILT_DEG) & (np.median(tilts_deg) < search.MAX_UPRIGHT_TILT_DEG)
            is_doubtful = (match_counts == 0) | (comparison.conflicting_counts > 0)
            self._reject_viewpoints(is_tilted & is_doubtful, "is sideways or upside down, unlike the others")
        is_confirmed = bool(match_counts.any())
        self._validate_positions(convention, is_confirmed)
        return is_confirmed

    def _validate_positions(self, convention: Convention, is_confirmed: bool) -> None:
        """Refuse positions that are too far apart for metres or, unless `is_confirmed`, level along another axis."""
        positions_m = self.poses.convert(convention)[:, :3, 3]
        pairs = search.find_neighbour_pairs(positions_m, np.arange(len(positions_m)), (1,))
        offsets_m = np.abs(positions_m[pairs[:, 0]] - positions_m[pairs[:, 1]])
        distances_m = np.linalg.norm(offsets_m, axis=1)
        if np.median(distances_m) <= search.MAX_BASELINE_M:
            cause = f"is over {search.MAX_BASELINE_M:g} m from every other viewpoint"
            self._reject_viewpoints(distances_m > search.MAX_BASELINE_M, cause)
        elif not self.config.position_units_per_m:
            raise self._make_error(
                f"read as metres, tran.txt puts neighbouring viewpoints {np.median(distances_m):,.0f} m apart. State "
                "the unit with --capture.position-units-per-m: 1000 for millimetres, 100 for centimetres, 1 for metres."
            )
        x_m, y_m, rise_m = np.median(offsets_m, axis=0)
        is_vertical_plane = len(positions_m) > 2 and rise_m > MAX_NEIGHBOUR_RISE_M and min(x_m, y_m) < rise_m / 5
        if is_vertical_plane and not is_confirmed and not self.config.position_axes:
            raise self._make_error(
                f"tran.txt puts neighbouring viewpoints {rise_m:.1f} m above each other in one vertical plane, so its "
                "up axis may differ from rot.txt's. State it with --capture.position-axes: RFU for z up, RUB for y up."
            )

    def _validate_vertical(self, sample: search.Sample, convention: Convention) -> None:
        """Refuse a world whose up axis is not vertical, which reprojection cannot detect."""
        tilt_deg = float(np.median(search.measure_tilts_deg(self.poses, convention)))
        if tilt_deg < MAX_LEVEL_TILT_DEG:
            return
        world_flatness = measure_flatness(sample.compute_point_clouds_m(convention))
        image_flatness = measure_flatness(sample.compute_point_clouds_m(convention, assume_upright=True))
        if image_flatness > search.MIN_FLATNESS and world_flatness < search.MIN_FLATNESS_RATIO * image_flatness:
            raise self._make_error(
                f"its floors are level in the images, but rot.txt tilts them by {tilt_deg:.0f}°. Rotate the poses so "
                f"that one world axis is vertical, and name it with --capture.world-axes. {SKIP_HINT}"
            )
        if search.find_upright_world(self.poses, convention, self.config)[0] != convention:
            raise self._make_error(
                f"rot.txt tilts its cameras by {tilt_deg:.0f}°, so the world's up axis is unknown. State it with "
                "--capture.world-axes: RUB for y up, RFU for z up, RDF for y down."
            )

    def _validate_heights(self, sample: search.Sample, convention: Convention) -> None:
        """Refuse a common scale of depth and positions, which reprojection cannot detect."""
        heights = measure_heights(sample.compute_point_clouds_m(convention))
        if self.loader.units_per_m is not None or not heights.is_unusual:
            return
        units = convention.depth_units_per_m or sample.images[0].units_per_m
        cause = f"puts the floor {heights.median_floor_m:.2f} m below the camera"
        if not heights.has_unusual_floor:
            cause = f"makes the rooms {heights.room_height_m:.2f} m high (expected at least {MIN_ROOM_HEIGHT_M} m)"
        if usual_units := search.list_depth_units(sample, convention):
            cause += f"; {' or '.join(f'{value:g}' for value in usual_units)} would give usual heights"
        raise self._make_error(
            f"read at {units:g} units per metre, its depth {cause}. State the unit with --depth-units-per-m, and that "
            "of any positions not in metres with --capture.position-units-per-m. If the heights are correct, give "
            f"--depth-units-per-m {units:g}."
        )

    def _reject_viewpoints(self, is_rejected: np.ndarray, cause: str) -> None:
        if names := np.array(self.poses.viewpoints)[is_rejected].tolist():
            raise self._make_error(
                f"the pose of {format_truncated_list(names)} {cause}. Correct rot.txt, tran.txt or the depth there, "
                f"or move each such viewpoint out of the building's directory. {SKIP_HINT}"
            )

    def _make_ambiguity_error(self, cause: str, candidates: list[Convention]) -> UserError:
        options = [candidate.format_flags(exhaustive=True) for candidate in candidates[:3]]
        return self._make_error(f"{cause}. State it with one of, for example: {'; '.join(options)}.")

    def _make_error(self, message: str) -> UserError:
        return UserError(f"scan {self.loader.files.scan}: {message}")


def _are_equivalent(sample: search.Sample, first: Convention, second: Convention) -> bool:
    """Return whether both conventions give the same map up to a rigid motion."""
    if (first.depth_kind, first.depth_units_per_m) != (second.depth_kind, second.depth_units_per_m) or not sample.pairs:
        return False
    first_rotations, first_offsets_m = sample.pairs.compute_relative_poses(sample.poses.convert(first))
    second_rotations, second_offsets_m = sample.pairs.compute_relative_poses(sample.poses.convert(second))
    rotation_error = np.abs(first_rotations - second_rotations).max((-2, -1)).mean()
    offset_error_m = np.linalg.norm(first_offsets_m - second_offsets_m, axis=-1).mean()
    tolerance_m = max(EQUIVALENCE_TOLERANCE * sample.measure_baseline_m(first), NOISE_DISPLACEMENT_M)
    return bool(rotation_error < EQUIVALENCE_TOLERANCE and offset_error_m < tolerance_m)
