"""Gaussians with their pooling weights, and the weighted statistics that the map levels compute from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from gsvln.shared import geometry
from gsvln.shared.records.perception import Gaussians, Semantics

FLOOR_QUANTILE = 0.25  # of the heights of horizontal surfaces, which include tables and beds
FLOOR_TOLERANCE_M = 0.1
FLOOR_RADIUS_M = 2.0


@dataclass(frozen=True)
class WeightedGaussians:
    """The input to a level's pooling, which `gsvln.shared.pooling.compute_pooling_weights` builds.

    A Gaussian's weight is the solid angle that it subtends, so that dense detail does not outweigh a plain wall.
    """

    gaussians: Gaussians
    semantics: Semantics
    weights: Float[np.ndarray, " gaussian"]  # in steradians
    instance_weights: Float[np.ndarray, " instance"]  # the sum over an instance's Gaussians
    is_horizontal: Bool[np.ndarray, " gaussian"]  # whether its orientation allows it to be floor or ceiling

    @cached_property
    def appearance(self) -> Float[np.ndarray, "gaussian 4"]:
        """The range in metres and the RGB colour of every Gaussian."""
        ranges_m = np.linalg.norm(self.gaussians.means_m, axis=1)
        return np.column_stack([ranges_m, self.gaussians.colours])

    @cached_property
    def is_floor_candidate(self) -> Bool[np.ndarray, " gaussian"]:
        """Whether a Gaussian is horizontal and below the camera."""
        return self.is_horizontal & (self.gaussians.means_m[:, 2] < 0)

    @cached_property
    def floor_m(self) -> float:
        """The height of the floor within `FLOOR_RADIUS_M`, or beyond it if no nearer floor is visible."""
        x, y, z = self.gaussians.means_m[self.is_floor_candidate].T
        is_far = np.hypot(x, y) > FLOOR_RADIUS_M
        near_m, far_m = estimate_floor_heights(z, self.weights[self.is_floor_candidate], is_far.astype(int), 2)
        return float(far_m if np.isnan(near_m) else near_m)

    @cached_property
    def view_weights(self) -> Float[np.ndarray, "36 gaussian"]:
        """The weight of every Gaussian in every view, which is zero outside the view."""
        return _is_in_view(self.gaussians.means_m) * self.weights

    @cached_property
    def view_instance_weights(self) -> Float[np.ndarray, "36 instance"]:
        """The solid angle of every instance in every view.

        An instance in a depth hole has no Gaussians, so the direction and solid angle of its mask are used.
        """
        instance_ids = self.gaussians.instance_ids
        instance_count = len(self.instance_weights)
        gaussian_sums = np.stack([np.bincount(instance_ids, weights, instance_count) for weights in self.view_weights])
        is_in_depth_hole = self.instance_weights == 0
        mask_weights = _is_in_view(self.semantics.directions) * self.semantics.solid_angles * is_in_depth_hole
        return gaussian_sums + mask_weights


def _is_in_view(vectors: Float[np.ndarray, "vector 3"]) -> Bool[np.ndarray, "36 vector"]:
    """Return which world `vectors` are in the central square crop of a view, which its 2D feature covers."""
    view_axes = geometry.WORLD_FROM_VIEWS.transpose(2, 0, 1).astype(np.float32)  # (view axis, 36, world axis)
    x, y, z = view_axes @ vectors.T.astype(np.float32)  # (36, vector)
    return np.maximum(np.abs(x), np.abs(y)) < geometry.VIEW_TAN_HALF_HEIGHT * z


def compute_weighted_means(
    sums: Float[np.ndarray, "row column"], weights: Float[np.ndarray, " row"]
) -> Float[np.ndarray, "row column"]:
    """Divide the weighted `sums` by their total `weights`. A row without weight becomes NaN."""
    return sums / np.where(weights > 0, weights, np.nan)[:, None]


def compute_quantiles(
    values: Float[np.ndarray, " value"],
    weights: Float[np.ndarray, " value"],
    bin_indices: Int[np.ndarray, " value"],
    bin_count: int,
    quantile: float,
) -> Float[np.ndarray, " bin"]:
    """Compute a weighted quantile per bin, which is NaN for an empty bin.

    Args:
        values: The samples, in any order.
        weights: The weight of every sample.
        bin_indices: The bin of every sample.
        bin_count: Number of bins.
        quantile: The quantile, in [0, 1].
    """
    order = np.lexsort([values, bin_indices])
    bin_weights = np.bincount(bin_indices, weights, bin_count)
    return compute_sorted_quantiles(values[order], weights[order], bin_weights, quantile)


def compute_sorted_quantiles(
    values: Float[np.ndarray, " value"],
    weights: Float[np.ndarray, " value"],
    bin_weights: Float[np.ndarray, " bin"],
    quantile: float,
) -> Float[np.ndarray, " bin"]:
    """Compute a weighted quantile per bin from sorted samples, which is NaN for an empty bin.

    Args:
        values: The samples, sorted by bin and then by value.
        weights: The weight of every sample.
        bin_weights: The total weight of every bin.
        quantile: The quantile, in [0, 1].
    """
    indices = np.searchsorted(weights.cumsum(), bin_weights.cumsum() - (1 - quantile) * bin_weights)
    return np.where(bin_weights > 0, np.append(values, np.nan)[indices], np.nan)


def estimate_floor_heights(
    heights_m: Float[np.ndarray, " value"],
    weights: Float[np.ndarray, " value"],
    bin_indices: Int[np.ndarray, " value"],
    bin_count: int,
) -> Float[np.ndarray, " bin"]:
    """Estimate the floor height per bin from `heights_m`. The other arguments are those of `compute_quantiles`.

    A low quantile locates the floor, but depth noise biases it downwards. The median of its inliers is unbiased.
    """
    initial_heights_m = compute_quantiles(heights_m, weights, bin_indices, bin_count, FLOOR_QUANTILE)
    is_inlier = np.abs(heights_m - initial_heights_m[bin_indices]) < FLOOR_TOLERANCE_M
    return compute_quantiles(heights_m[is_inlier], weights[is_inlier], bin_indices[is_inlier], bin_count, 0.5)
